"""The plan for some experts on some ranks: a node's share of a layer, or all of it."""

import collections
import math
from collections.abc import Sequence

import numpy as np

from ferry.balance.minimal_migration import rearranged, with_fewest_moves
from ferry.balance.packing import Floats, Integers
from ferry.balance.replicas import best_seating
from ferry.balance.water_filling import water_fill
from ferry.placement import EMPTY, Placement

# Equal shares suit any engine, and a change of loads can keep more of their seats, so they may be this much worse.
_WORTH_UNEQUAL_SHARES = 0.02


class NodePlan:
    """Balances `experts` over `ranks`. Inside, both are numbered from 0, and the loads have a mean of 1 a rank.

    Args:
        loads: Of all the layer's experts. `peak` and the limits are in their unit.
        sizes: The seats of all ranks.
        most_shares: This node's part of the limit on the sum of replicas' shares.
    """

    def __init__(
        self,
        loads: Floats,
        experts: Integers,
        sizes: Sequence[int],
        ranks: list[int],
        equal_shares: bool,
        most_shares: int,
    ) -> None:
        self.ranks = ranks
        self._experts, self._equal_shares, self._most_shares = experts, equal_shares, most_shares
        self._mean = float(loads[experts].sum()) / len(ranks)
        own_loads = loads[experts] if self._mean else np.ones(len(experts))
        self._loads = own_loads / own_loads.sum() * len(ranks)
        own_sizes = [sizes[rank] for rank in ranks]

        self._equal = best_seating(self._loads, own_sizes)
        if equal_shares:
            self._equal = self._equal.filled().relieve(self._equal.peak, colocate=True)
        self._unequal, peak = None, self._equal.peak
        if peak > 1 + _WORTH_UNEQUAL_SHARES and not equal_shares:
            unequal = water_fill(self._loads, own_sizes, most_shares)
            if unequal and (lower := unequal.rank_loads(self._loads).max()) < peak - _WORTH_UNEQUAL_SHARES:
                self._unequal, peak = unequal, lower
        self.peak = peak * self._mean

    def reaches(self, limit: float, current: Placement) -> bool:
        return self.peak <= limit or self._unchanged(limit, current) is not None

    def rows(self, limit: float, current: Placement | None) -> list[tuple[list[int], tuple[int, ...]]]:
        """Each rank's seats and shares. No rank carries more than `limit`, which the plan must reach."""
        own = (current and self._unchanged(limit, current)) or self._changed(limit, current)
        ids = np.append(self._experts, EMPTY)
        return [(ids[list(row)].tolist(), shares) for row, shares in zip(own.seats, own.shares, strict=True)]

    def _goal(self, limit: float) -> float:
        return limit / self._mean + 1e-9 if self._mean else math.inf

    def _own_seats(self, current: Placement) -> list[list[int]]:
        """Seats of other nodes' experts count as empty."""
        own_id = {expert: index for index, expert in enumerate(self._experts.tolist())}
        return [[own_id.get(expert, EMPTY) for expert in current.seats[rank]] for rank in self.ranks]

    def _unchanged(self, limit: float, current: Placement) -> Placement | None:
        """The ranks' part of `current` with its shares, if that will do."""
        seats, shares = self._own_seats(current), [current.shares[rank] for rank in self.ranks]
        held = [expert for row in seats for expert in row]
        replicas = collections.Counter(expert for expert in held if expert != EMPTY)
        used = sum(share for expert, share in zip(held, np.concatenate(shares), strict=True) if replicas[expert] > 1)
        if self._equal_shares or len(replicas) < len(self._experts) or used > self._most_shares:
            return None
        own = Placement(len(self._experts), seats, shares)
        return own if own.rank_loads(self._loads).max() <= self._goal(limit) else None

    def _changed(self, limit: float, current: Placement | None) -> Placement:
        goal = self._goal(limit)
        if self._unequal and self._equal.peak > goal:
            return rearranged(self._unequal, self._own_seats(current)) if current else self._unequal
        if current:
            rows = with_fewest_moves(self._own_seats(current), self._equal, goal, fill=self._equal_shares)
        else:
            rows = [sorted(row, key=lambda each: (each == EMPTY, each)) for row in self._equal.rows()]
        return Placement(len(self._experts), rows)
