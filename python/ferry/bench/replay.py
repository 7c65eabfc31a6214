"""A real model's routing, or its loads, in place of a made-up routing; and a placement to try on it."""

import functools
from dataclasses import dataclass

import numpy as np

from ferry._runtime.arrays import Array
from ferry.placement import Placement


@dataclass(frozen=True, eq=False)
class Replay:
    loads: Array | None = None  # [experts]
    ids: Array | None = None  # [tokens, topk]
    placement: Placement | None = None

    @functools.cached_property
    def most_repeats(self) -> int:
        """How often one token chooses one expert."""
        if self.ids is None:
            return 1
        ids = np.sort(self.ids, 1)
        gaps = range(1, ids.shape[1])
        return 1 + sum(bool(((ids[:, gap:] == ids[:, :-gap]) & (ids[:, gap:] >= 0)).any()) for gap in gaps)

    def choose_experts(self, tokens: int, topk: int, seed: int, rank: int) -> Array | None:
        """Ranks take consecutive runs of a recording, which starts again when it runs out."""
        if self.ids is not None:
            return self.ids[(rank * tokens + np.arange(tokens)) % len(self.ids)]
        if self.loads is not None:
            return _draw(chances(self.loads, topk), tokens, topk, np.random.default_rng([seed, 0, rank]))
        return None


def chances(loads: Array, topk: int) -> Array:
    """That a token chooses each expert: in proportion to its load, but no token chooses one twice."""
    certain = np.zeros(len(loads), bool)
    while (rest := loads[~certain].sum()) > 0:
        result = np.where(certain, 1, loads / rest * (topk - certain.sum()))
        if (result <= 1).all():
            return result
        certain |= result > 1
    return certain.astype(float)


def _draw(chance: Array, tokens: int, topk: int, rng: np.random.Generator) -> Array:
    """Systematic sampling, which keeps to the chances. Drawing one by one would flatten the hot experts."""
    ids = np.empty((tokens, topk), np.int64)
    in_use = np.flatnonzero(chance)
    for row in ids:
        order = rng.permutation(in_use)
        row[:] = order[chance[order].cumsum()[:-1].searchsorted(rng.random() + np.arange(topk), "right")]
    return ids
