"""Puts a given number of replicas of each expert on ranks, so that the busiest has little to do."""

import heapq
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ferry.placement import EMPTY

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

# The busiest rank offers so many of its seats for a swap, spread evenly from its lightest to its heaviest.
_MOST_OFFERS = 64


class Seating:
    """A placement under change: the expert in each seat, rank after rank. `loads` has a mean of 1 a rank."""

    def __init__(self, loads: Floats, sizes: Sequence[int], experts: Sequence[int] | Integers) -> None:
        self.sizes = sizes
        self.experts = np.array(experts, np.int64)
        self.owners = np.repeat(np.arange(len(sizes)), sizes)
        self.replicas = np.bincount(self.experts[self.experts != EMPTY], minlength=len(loads))
        self.shares = np.append(loads / self.replicas, 0)[self.experts]
        self.rank_loads = np.bincount(self.owners, self.shares, len(sizes))

    @property
    def peak(self) -> float:
        return float(self.rank_loads.max())

    def rows(self) -> list[list[int]]:
        return [row.tolist() for row in np.split(self.experts, np.cumsum(self.sizes)[:-1])]

    def relieve(self, goal: float, twins: bool = False) -> "Seating":
        """Swaps seats of the busiest rank with others until it is down to `goal`, or no swap helps.

        `twins` lets a swap bring two replicas of an expert together.
        """
        held = np.zeros((len(self.sizes), len(self.replicas) + 1), np.int64)  # the last column is for empty seats
        np.add.at(held, (self.owners, self.experts), 1)
        for _ in range(len(self.experts)):
            busiest = int(self.rank_loads.argmax())
            if self.rank_loads[busiest] <= goal:
                break
            offers = np.flatnonzero(self.owners == busiest)
            if len(offers) > _MOST_OFFERS:
                offers = offers[self.shares[offers].argsort(kind="stable")]
                offers = offers[np.linspace(0, len(offers) - 1, _MOST_OFFERS).astype(int)]
            shed = self.shares[offers, None] - self.shares
            # By how much the busier of the two ranks ends below the present peak.
            gains = np.minimum(shed, self.rank_loads[busiest] - self.rank_loads[self.owners] - shed)
            if not twins:
                held[:, EMPTY] = 0
                gains[:, held[busiest, self.experts] > 0] = 0
                gains[(held[:, self.experts[offers]] > 0).T[:, self.owners]] = 0
            offer, theirs = divmod(int(gains.argmax()), len(self.experts))
            if gains[offer, theirs] < 1e-9:
                break
            pair = [offers[offer], theirs]
            self.rank_loads[self.owners[pair]] += [-shed[offer, theirs], shed[offer, theirs]]
            held[self.owners[pair], self.experts[pair]] -= 1
            self.experts[pair], self.shares[pair] = self.experts[pair[::-1]], self.shares[pair[::-1]]
            held[self.owners[pair], self.experts[pair]] += 1
        return self


def pack(
    loads: Floats,
    sizes: Sequence[int],
    replicas: Integers,
    twins: bool = False,
    seated: Sequence[Sequence[int]] | None = None,
) -> Seating:
    """Heaviest first, each replica goes to the idlest rank with a free seat. Those in `seated` stay where they are."""
    shares = loads / replicas
    share_of, waiting = shares.tolist(), replicas.tolist()
    rows = [list(row) for row in seated] if seated else [[] for _ in sizes]
    for row in rows:
        for expert in row:
            waiting[expert] -= 1
    free = [(sum(share_of[each] for each in row), rank) for rank, row in enumerate(rows) if len(row) < sizes[rank]]
    heapq.heapify(free)
    for expert in (-shares).argsort(kind="stable").tolist():
        may_meet_itself = not twins and replicas[expert] > 1
        for _ in range(waiting[expert]):
            passed = []
            while may_meet_itself and free and expert in rows[free[0][1]]:
                passed.append(heapq.heappop(free))
            if free:
                load, rank = heapq.heappop(free)
                rows[rank].append(expert)
                if len(rows[rank]) < sizes[rank]:
                    passed.append((load + share_of[expert], rank))
            for entry in passed:
                heapq.heappush(free, entry)
    # A replica that found only ranks with a twin is left out, and its seat stays empty.
    experts = [expert for row, size in zip(rows, sizes, strict=True) for expert in row + [EMPTY] * (size - len(row))]
    return Seating(loads, sizes, experts)
