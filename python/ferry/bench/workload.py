"""Every library's inputs, and the outputs that it must give. Any rank can make any other's from the seed."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import ferry
from ferry._runtime.arrays import Array
from ferry.bench import settings as names
from ferry.bench.driver import Driver
from ferry.bench.replay import Replay
from ferry.bench.seating import owners_of_seats, seats_chosen
from ferry.bench.settings import Layout, Routing, Settings, Setup
from ferry.placement import Placement

# As in DeepSeek-V3: a token's experts come from half of eight groups.
_GROUPS = 8


def choose_experts(settings: Settings, replay: Replay, tokens: int, rank: int) -> Array:
    """[tokens, topk] ids, distinct unless they were recorded."""
    experts, topk = settings.experts, settings.topk
    if (replayed := replay.choose_experts(tokens, topk, settings.seed, rank)) is not None:
        return replayed
    scores = np.random.default_rng([settings.seed, 0, rank]).gumbel(size=(tokens, experts))
    if settings.routing == Routing.SKEWED:
        # The n-th most popular expert is chosen in proportion to 1 / n^0.7, and all ranks favour the same ones.
        scores -= 0.7 * np.log(1 + np.random.default_rng([settings.seed, 1]).permutation(experts))
    elif settings.routing == Routing.GROUPED:
        groups = min(_GROUPS, experts)
        group_of = np.arange(experts) * groups // experts
        best = np.stack([scores[:, group_of == group].max(1) for group in range(groups)], 1)
        group_order = (-best).argsort(1).argsort(1)
        scores -= 1000 * (group_order >= max(1, groups // 2))[:, group_of]
    return np.ascontiguousarray((-scores).argsort(1)[:, :topk])


def _kept_in_focus(ids: Array, to_first_rank: Array) -> Array:
    """The slots that go to rank 0, of the tokens that have any."""
    return np.where(to_first_rank, ids, -1)[to_first_rank.any(1)]


def is_near_sum(settings: Settings, got: Array, exact: Array) -> bool:
    """Libraries round at different points, so each value may be off by a BF16 rounding for each term."""
    tolerance = (min(settings.topk, settings.ranks) + 1) * 2.0**-8
    return bool((abs(got - exact) <= tolerance * abs(exact)).all())


class Workload:
    """Its checks of plain and FP8 rows also take PyTorch tensors."""

    def __init__(
        self, driver: Driver, settings: Settings, replay: Replay, tokens: int, layout: str, placed: bool = False
    ) -> None:
        hardware, rank = driver.hardware, driver.group.rank
        self.settings, self.hardware, self.rank, self.tokens = settings, hardware, rank, tokens
        self._group = driver.group
        self.xp: Any = hardware.xp
        self.by_expert = layout != Layout.RANK
        self.placement = replay.placement if placed else None
        placement = self.placement or Placement.blocks(settings.experts, settings.ranks)
        self.local_experts = len(placement.seats[rank])
        self.rank_of = owners_of_seats(placement)  # in blocks, an expert's id is its seat
        self.all_ids = [choose_experts(settings, replay, tokens, source) for source in range(settings.ranks)]
        if settings.setup == Setup.FOCUS:
            self.all_ids[1:] = [_kept_in_focus(ids, self.rank_of[ids] == 0) for ids in self.all_ids[1:]]
        self._all_seats = [seats_chosen(placement, ids, source) for source, ids in enumerate(self.all_ids)]
        self.most_repeats = replay.most_repeats
        owners = self.rank_of[np.concatenate(self._all_seats)]
        self.rank_slots = np.bincount(owners.ravel(), minlength=settings.ranks + 1)[:-1]

        rng = np.random.default_rng([settings.seed, 2])
        self.values = hardware.convert(
            hardware.put(rng.standard_normal((tokens, settings.hidden), np.float32)), "bfloat16"
        )
        self._scales = hardware.put(rng.random((tokens, -(-settings.hidden // 128)), np.float32))
        own = slice(len(self.all_ids[rank]))
        self._weights = rng.random((tokens, settings.topk), np.float32)[own]

        self.x = self._rows_of(rank)[own]
        self.x_fp8 = hardware.convert(self.x, "float8_e4m3fn")
        self.scales = self._scales[own] + rank
        self.ids = hardware.put(self.all_ids[rank])
        self.weights = hardware.put(self._weights)

        arrivals = [self._arrivals(source) for source in range(settings.ranks)]
        self._source_tokens = [hardware.put(tokens) for tokens, _ in arrivals]
        groups = np.concatenate([experts for _, experts in arrivals])
        self._order, self._groups = hardware.put(groups.argsort(kind="stable")), np.sort(groups)
        self.num_rows = len(groups)

    def open_exchange(self, arena_rows: int | None = None) -> ferry.Exchange:
        """For each row, the arena holds a BF16 output, an FP8 one with its scales, and an expert's result."""
        settings = self.settings
        shape = settings.experts, settings.hidden, settings.topk, settings.max_tokens
        arena = 0 if arena_rows is None else arena_rows * (6 * settings.hidden + 8) + 4096
        return ferry.Exchange(self._group, *shape, self.hardware.device, arena_bytes=arena, placement=self.placement)

    def torch_inputs(self) -> list[Any]:
        """The rows, ids and weights."""
        return [self.hardware.to_torch(each) for each in (self.x, self.ids, self.weights)]

    def in_source_order(self, sources: Array) -> Array:
        """The indices that sort each group's rows, given a number for each row that rises with (rank, token)."""
        return self.hardware.put(np.lexsort((sources, self._groups)))

    def scatter_results(self, rows: Array, indices: Array) -> Array:
        """Fills `rows` with what the experts give back for the tokens at `indices`."""
        rows[...] = 0
        rows.reshape(-1, rows.shape[-1])[indices] = self.expert_rows
        return rows

    def _rows_of(self, source: int) -> Array:
        return self.xp.roll(self.values, source, 1)

    def _arrivals(self, source: int) -> tuple[Array, Array]:
        """The tokens that fill this rank's rows, and the groups that they join."""
        seats = self._all_seats[source]
        here = self.rank_of[seats] == self.rank
        tokens = np.nonzero(here if self.by_expert else here.any(1))[0].copy()
        return tokens, seats[here] if self.by_expert else np.zeros_like(tokens)

    def _arranged(self, rows_of: Any) -> Array:
        parts = [rows_of(source)[tokens] for source, tokens in enumerate(self._source_tokens)]
        return self.xp.concatenate(parts)[self._order]

    @functools.cached_property
    def _received(self) -> Array:
        return self._arranged(self._rows_of)

    @functools.cached_property
    def expert_rows(self) -> Array:
        """Each rank's experts multiply by their rank's number plus one."""
        return self._times(self._received, self.rank + 1)

    def _times(self, rows: Array, factor: int) -> Array:
        return self.hardware.convert(self.hardware.convert(rows, "float32") * factor, "bfloat16")

    def _same_bits(self, got: Array, expected: Array) -> bool:
        got, as_bytes = self.hardware.from_torch(got), self.hardware.dtype("uint8")
        return bool(got.shape == expected.shape and (got.view(as_bytes) == expected.view(as_bytes)).all())

    def is_dispatched(self, rows: Array) -> bool:
        return self._same_bits(rows, self._received)

    def is_dispatched_fp8(self, rows: Array, scales: Array) -> bool:
        return self._same_bits(rows, self.hardware.convert(self._received, "float8_e4m3fn")) and self._same_bits(
            scales, self._arranged(lambda source: self._scales + source)
        )

    def is_dispatched_cast(self, rows: Array, scales: Array, indices: Array) -> bool:
        """E4M3 keeps four significant bits, down to 2^-6 of a scale."""
        convert, hidden = self.hardware.convert, self.settings.hidden
        if len(indices) != self.num_rows:
            return False
        if not self.num_rows:
            return True
        values = rows.view(self.hardware.dtype("uint8")).reshape(-1, hidden)[indices].view(rows.dtype)
        scale = scales.reshape(-1, scales.shape[-1])[indices][:, self.hardware.put(np.arange(hidden) // 128)]
        expected = convert(self._received, "float32")
        return bool((abs(convert(values, "float32") * scale - expected) <= abs(expected) / 15 + scale / 500).all())

    @functools.cached_property
    def _combined(self) -> Array:
        total = self.hardware.convert(self.x, "float32") * 0
        for owner in range(self.settings.ranks):
            there = self.rank_of[self._all_seats[self.rank]] == owner
            share = (there * self._weights).sum(1) if self.by_expert else there.any(1).astype(np.float32)
            total += self.hardware.put(share)[:, None] * self.hardware.convert(
                self._times(self.x, owner + 1), "float32"
            )
        return total

    def is_combined(self, out: Array) -> bool:
        got = self.hardware.convert(self.hardware.from_torch(out), "float32")
        return is_near_sum(self.settings, got, self._combined)

    def row_bytes(self, call: str) -> tuple[int, int]:
        """Of a row on its way to the experts, and on its way back."""
        plain = 2 * self.settings.hidden
        cast = self.settings.hidden + 4 * self._scales.shape[1]
        in_fp8 = call in (names.DISPATCH_FP8, names.DISPATCH_CAST, names.ROUND_TRIP_FP8, names.ROUND_TRIP_CAST)
        there, returns = cast if in_fp8 else plain, call in (names.COMBINE, *names.ROUND_TRIPS)
        return 0 if call in (names.COMBINE, names.BARRIER) else there, plain if returns else 0

    def least_bytes(self, call: str) -> int:
        """What this rank must read and write, if each input is read once and each output written once."""
        there, back = self.row_bytes(call)
        read = 2 * self.settings.hidden if call in (names.DISPATCH_CAST, names.ROUND_TRIP_CAST) else there
        return len(self.x) * (read + back) + self.num_rows * (there + back)

    def bytes_crossed(self, call: str, slots_out: bool = False, slots_back: bool = False) -> int:
        """Each way, a row crosses for each (token, other rank), or for each top-k slot that is on another rank."""
        away = [
            self.rank_of[seats] == owner
            for source, seats in enumerate(self._all_seats)
            for owner in range(self.settings.ranks)
            if owner != source
        ]
        pairs, slots = sum(int(each.any(1).sum()) for each in away), sum(int(each.sum()) for each in away)
        there, back = self.row_bytes(call)
        return there * (slots if slots_out else pairs) + back * (slots if slots_back else pairs)


# Gives the workload for a number of tokens and a layout; with `placed=True`, under the user's placement.
Workloads = Callable[..., Workload]
