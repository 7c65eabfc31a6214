"""Turns every rank's counters, which are by seat, into each expert's load."""

import numpy as np
from numpy.typing import NDArray

from ferry._runtime.arguments import flag
from ferry._runtime.arrays import Array
from ferry.errors import InvalidType
from ferry.exchange import Exchange
from ferry.placement import EMPTY


def gather_loads(ep: Exchange, reset: bool = False) -> NDArray[np.int64]:
    """Returns the number of rows that each expert has received. Collective.

    It sums `ep.expert_load` over all ranks and replicas, and leaves out what masked ranks had counted. It waits as
    `ep.check()` does. The counts travel in a dispatch, so the process group is not needed.

    Args:
        ep: The exchange. Layers that share an exchange share its counters.
        reset: Zeroes the counters afterwards. Counters belong to seats, so reset them when the placement changes.

    Returns:
        A NumPy array, int64 `[num_experts]`, which is the same on all ranks.
    """
    if not isinstance(ep, Exchange):
        raise InvalidType(f"gather_loads: ep is a {type(ep).__name__}; pass a ferry.Exchange")
    reset = flag("reset", reset)
    ep.check()
    counters, ranks = ep.expert_load, ep.group.size
    experts, counts = np.array(ep.local_experts, np.int64), np.array(counters.tolist(), np.int64)
    mine = np.zeros(ep.num_experts, np.int64)
    np.add.at(mine, experts[experts != EMPTY], counts[experts != EMPTY])

    rows = np.tile(mine.view(np.uint8), (ranks, 1))
    got = ep._runtime.dispatch_to_ranks(_put(ep, rows), _put(ep, np.arange(ranks)[:, None]))
    ep.check()
    everyones: NDArray[np.uint8] = got.rows if ep.device == "cpu" else got.rows.cpu().numpy()
    if reset:
        counters[...] = 0
    loads: NDArray[np.int64] = np.ascontiguousarray(everyones).view(np.int64).sum(0)
    return loads


def _put(ep: Exchange, array: Array) -> Array:
    if ep.device == "cpu":
        return array
    import torch

    return torch.from_numpy(array).to(ep.device)
