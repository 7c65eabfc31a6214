"""What DeepEP's second API and HybridEP must give, computed for all ranks at once in NumPy and with no code of Ferry's.

`finish` and `refuses` are checks that the tests of both share.
"""

import numpy as np

import ferry
from support import internals
from support.faults import blames
from support.reference import BF16


def round_up(value, multiple):
    return -(-value // multiple) * multiple


def any_bits(rng, rows, columns, dtype):
    return rng.integers(0, 256, (rows, columns * np.dtype(dtype).itemsize), np.uint8).view(dtype)


def summands(rng, rows, columns):
    """Every other column has large values that cancel, so its sum depends on the order of the terms."""
    values = rng.standard_normal((rows, columns), np.float32)
    large = rng.integers(-1, 2, values[:, ::2].shape, np.int8) * np.float32(2**26)
    values[:, ::2] = np.where(large == 0, values[:, ::2], large)
    return values.astype(BF16)


def distinct_ids(rng, tokens, topk, experts, holes=0.2):
    """Some slots, and some whole tokens, have no expert."""
    ids = rng.random((tokens, experts)).argsort(1)[:, :topk].copy()
    ids[(rng.random(ids.shape) < holes) | (rng.random((tokens, 1)) < holes / 2)] = -1
    return ids


class Arrivals:
    """One rank's expert side. Tokens are numbered through all ranks."""

    def __init__(self, ids, rank, local_experts, alignment, most_rows):
        here = ids // local_experts == rank
        self.tokens = np.flatnonzero(here.any(1))
        self.local_ids = np.where(here, ids - rank * local_experts, -1)[self.tokens].astype(ids.dtype)
        chosen = [np.nonzero(self.local_ids == expert) for expert in range(local_experts)]
        self.counts = np.array([len(arrivals) for arrivals, _ in chosen], np.int32)
        self.padded = round_up(self.counts, alignment)
        self.starts = np.cumsum(self.padded, dtype=np.int32) - self.padded
        self.needed = int(self.padded.sum())
        self.places = np.full(self.local_ids.shape, -1, np.int32)  # the expanded row of each arrival's slots
        for start, count, cells in zip(self.starts, self.counts, chosen, strict=True):
            self.places[cells] = start + np.arange(count)

        self.rows = self.needed if most_rows is None else min(most_rows, self.needed)
        self.places[self.places >= self.rows] = -1
        room = np.maximum(self.rows - self.starts, 0)
        self.counts, self.padded = np.minimum(self.counts, room), np.minimum(self.padded, room)
        self.kept = self.places >= 0
        self.real_rows = self.places[self.kept]

    def expand(self, values):
        """A row for each token and local expert, from one for each token of all ranks. Gaps are zeros."""
        result = np.zeros((self.rows, values.shape[1]), values.dtype)
        result[self.real_rows] = values[self.tokens[np.nonzero(self.kept)[0]]]
        return result

    def expand_slots(self, values):
        result = np.zeros(self.rows, values.dtype)
        result[self.real_rows] = values[self.tokens][self.kept]
        return result

    def with_nan_in_gaps(self, values):
        result = np.full_like(values, np.nan)
        result[self.real_rows] = values[self.real_rows]
        return result


class Routing:
    """`ids` holds each rank's [tokens, slots]. Expanded rows from `most_rows` on are dropped."""

    def __init__(self, ids, experts, alignment=1, most_rows=None):
        self.ids, self.experts, self.alignment = np.concatenate(ids), experts, alignment
        self.tokens = [len(each) for each in ids]
        self.ranks, self.local_experts = len(ids), experts // len(ids)
        self.source = np.repeat(np.arange(self.ranks), self.tokens)
        self.index = np.concatenate([np.arange(count) for count in self.tokens])
        self.sides = [Arrivals(self.ids, rank, self.local_experts, alignment, most_rows) for rank in range(self.ranks)]

    def own(self, rank, values):
        return values[self.source == rank]

    def slots_on(self, rank):
        return self.ids // self.local_experts == rank

    def last_slot_on(self, rank):
        """-1 for a token with no expert there."""
        return np.where(self.slots_on(rank), np.arange(self.ids.shape[1]), -1).max(1)

    def _add_slot(self, totals, rank, rows, slot):
        side = self.sides[rank]
        kept = side.kept[:, slot]
        totals[side.tokens[kept]] += rows[side.places[kept, slot]].astype(np.float32)

    def _start(self, width, biases=()):
        totals = np.zeros((len(self.ids), width), np.float32)
        for bias in biases:
            totals += bias.astype(np.float32)
        return totals

    def sum_on_each_rank(self, expanded):
        """A row for each arrival: its expanded rows, summed in slot order."""
        terms = []
        for rank, rows in enumerate(expanded):
            totals = self._start(rows.shape[1])
            for slot in range(self.ids.shape[1]):
                self._add_slot(totals, rank, rows, slot)
            terms.append(totals[self.sides[rank].tokens].astype(BF16))
        return terms

    def sum_by_last_slot(self, terms, biases=(), nodes=None):
        return self._sum_in_order(terms, [self.last_slot_on(rank) for rank in range(self.ranks)], biases, nodes)

    def sum_by_rank(self, terms, nodes=None):
        return self._sum_in_order(terms, [np.full(len(self.ids), rank) for rank in range(self.ranks)], (), nodes)

    def _sum_in_order(self, terms, places, biases, nodes):
        """`places` orders each rank's term of each token. On several `nodes`, each one's sum is rounded first."""
        dtype, rows, turns = terms[0].dtype, [], []
        for side, given, place in zip(self.sides, terms, places, strict=True):
            rows.append(self._start(given.shape[1]))
            rows[-1][side.tokens] = given
            turns.append(np.full(len(self.ids), -1))
            turns[-1][side.tokens] = place[side.tokens]

        def add(ranks, totals):
            for turn in range(max(self.ranks, self.ids.shape[1])):
                for rank in ranks:
                    totals[turns[rank] == turn] += rows[rank][turns[rank] == turn].astype(np.float32)
            return totals.astype(dtype)

        if nodes is not None and max(nodes) > 0:
            members = [[rank for rank, own in enumerate(nodes) if own == node] for node in set(nodes)]
            rows = [add(ranks, self._start(terms[0].shape[1])) for ranks in members]
            turns = [np.max([turns[rank] for rank in ranks], axis=0) for ranks in members]
        return add(range(len(rows)), self._start(terms[0].shape[1], biases))

    def sum_at_home(self, expanded, biases=()):
        """All expanded rows in slot order, with one rounding."""
        totals = self._start(expanded[0].shape[1], biases)
        for slot in range(self.ids.shape[1]):
            for rank, rows in enumerate(expanded):
                self._add_slot(totals, rank, rows, slot)
        return totals.astype(BF16)

    def from_owners(self, weights):
        """What each slot's owner gave, by expanded row or by arrival and slot. 0 for a slot with no row."""
        result = np.zeros(self.ids.shape, np.float32)
        for side, given in zip(self.sides, weights, strict=True):
            arrivals, slots = np.nonzero(side.kept)
            result[side.tokens[arrivals], slots] = given[side.real_rows] if given.ndim == 1 else given[side.kept]
        return result


def with_unused_rows(values, rows):
    """`values`, and then NaN up to so many rows."""
    return np.concatenate([values, np.full((rows - len(values), *values.shape[1:]), np.nan, values.dtype)])


def finish(buffer):
    """Raises the error of an earlier call. On a GPU, a call that does not wait leaves that to a later one."""
    internals.check_as_deep_ep(buffer.runtime.exchange)


def refuses(me, buffer, name, good, bad, words):
    """Rank 1 changes some arguments of a good call."""

    def attempt():
        getattr(buffer, name)(**(good | bad if me.rank == 1 else good))
        finish(buffer)

    kinds = (ferry.InvalidValue, ferry.InvalidType) if me.rank == 1 else ferry.PeerRefused
    with blames(kinds, [1], words if me.rank == 1 else None) as caught:
        attempt()
    assert isinstance(caught.value, RuntimeError)
    assert "rank 1" in str(caught.value)
