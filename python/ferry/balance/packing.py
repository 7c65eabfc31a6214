"""Puts a given number of replicas of each expert on ranks, so that the busiest has little to do."""

import heapq
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ferry.placement import EMPTY

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

# The busiest rank tries so many of its seats for a swap, spread evenly from its lightest to its heaviest.
_MAX_CANDIDATES = 64


class Seating:
    """A placement under change: the expert in each seat, rank after rank. `loads` has a mean of 1 a rank."""

    def __init__(self, loads: Floats, sizes: Sequence[int], experts: Sequence[int] | Integers) -> None:
        self.loads, self.sizes = loads, sizes
        self.experts = np.array(experts, np.int64)
        self.owners = np.repeat(np.arange(len(sizes)), sizes)
        self.replicas = np.bincount(self.experts[self.experts != EMPTY], minlength=len(loads))
        self.shares = np.append(loads / self.replicas, 0)[self.experts]
        self.rank_loads = np.bincount(self.owners, self.shares, len(sizes)).astype(np.float64)

    @property
    def peak(self) -> float:
        return float(self.rank_loads.max())

    def rows(self) -> list[list[int]]:
        return [row.tolist() for row in np.split(self.experts, np.cumsum(self.sizes)[:-1])]

    def filled(self) -> "Seating":
        """Each empty seat gets the replica that adds least to its rank. One of the rank's own often adds nothing."""
        experts, replicas = self.experts.copy(), self.replicas.copy()
        for seat in np.flatnonzero(experts == EMPTY):
            own = experts[(self.owners == self.owners[seat]) & (experts != EMPTY)]
            here = np.bincount(own, minlength=len(replicas))
            added = self.loads * (replicas - here) / (replicas * (replicas + 1))
            experts[seat] = np.lexsort((replicas, self.loads, here == 0, added))[0]
            replicas[experts[seat]] += 1
        return Seating(self.loads, self.sizes, experts)

    def relieve(self, goal: float, colocate: bool = False) -> "Seating":
        """Swaps seats of the busiest rank with others until it is down to `goal`, or no swap helps.

        `colocate` lets a swap bring two replicas of an expert together.
        """
        held = np.zeros((len(self.sizes), len(self.replicas) + 1), np.int64)  # the last column is for empty seats
        np.add.at(held, (self.owners, self.experts), 1)
        for _ in range(len(self.experts)):
            busiest = int(self.rank_loads.argmax())
            if self.rank_loads[busiest] <= goal:
                break
            candidates = np.flatnonzero(self.owners == busiest)
            if len(candidates) > _MAX_CANDIDATES:
                candidates = candidates[self.shares[candidates].argsort(kind="stable")]
                candidates = candidates[np.linspace(0, len(candidates) - 1, _MAX_CANDIDATES).astype(int)]
            shed = self.shares[candidates, None] - self.shares
            # By how much the busier of the two ranks ends below the present peak.
            gains = np.minimum(shed, self.rank_loads[busiest] - self.rank_loads[self.owners] - shed)
            if not colocate:
                held[:, EMPTY] = 0
                gains[:, held[busiest, self.experts] > 0] = 0
                gains[(held[:, self.experts[candidates]] > 0).T[:, self.owners]] = 0
            ours, theirs = divmod(int(gains.argmax()), len(self.experts))
            if gains[ours, theirs] < 1e-9:
                break
            pair = [candidates[ours], theirs]
            self.rank_loads[self.owners[pair]] += [-shed[ours, theirs], shed[ours, theirs]]
            held[self.owners[pair], self.experts[pair]] -= 1
            self.experts[pair], self.shares[pair] = self.experts[pair[::-1]], self.shares[pair[::-1]]
            held[self.owners[pair], self.experts[pair]] += 1
        return self


def pack(
    loads: Floats,
    sizes: Sequence[int],
    replicas: Integers,
    colocate: bool = False,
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
        keep_apart = not colocate and replicas[expert] > 1
        for _ in range(waiting[expert]):
            passed = []
            while keep_apart and free and expert in rows[free[0][1]]:
                passed.append(heapq.heappop(free))
            if free:
                load, rank = heapq.heappop(free)
                rows[rank].append(expert)
                if len(rows[rank]) < sizes[rank]:
                    passed.append((load + share_of[expert], rank))
            for entry in passed:
                heapq.heappush(free, entry)
    # A replica that found only ranks that hold its expert is left out, and its seat stays empty.
    experts = [expert for row, size in zip(rows, sizes, strict=True) for expert in row + [EMPTY] * (size - len(row))]
    return Seating(loads, sizes, experts)
