"""Plans in two levels: expert groups go to nodes, and each node balances its own over its ranks."""

import dataclasses
import math

import numpy as np

from ferry.balance.group_packing import GroupPacking, proportional_room
from ferry.balance.minimal_migration import matched, moves
from ferry.balance.node_plan import NodePlan
from ferry.balance.packing import Floats, Integers
from ferry.placement import EMPTY, MOST_SHARES, Placement


class Hierarchy:
    """A layer with no groups is planned as one group, on one node of all ranks.

    Args:
        sizes: The seats of every rank.
        nodes: The ranks of each node. A rank in none gets no expert.
    """

    def __init__(self, loads: Floats, sizes: list[int], nodes: list[list[int]], groups: int, equal_shares: bool):
        self._loads, self._sizes, self._nodes, self._equal_shares = loads, sizes, nodes, equal_shares
        self._experts = np.arange(len(loads)).reshape(groups, -1)
        self._seats = np.array([sum(sizes[rank] for rank in ranks) for ranks in nodes])
        self._planned: dict[tuple[int, bytes], NodePlan] = {}

        # A layer with no load is planned as if its loads were even.
        group_loads = loads[self._experts].sum(1) if loads.any() else np.ones(groups)
        widths = np.array([sum(sizes[rank] > 0 for rank in ranks) for ranks in nodes])
        room = self._seats // self._experts.shape[1]
        # Equal shares promise full seats, and a node with no group has nothing to fill its own with.
        self._packing = GroupPacking(group_loads, widths, room, uses_every_node=equal_shares)
        # A further group may even out the nodes, but takes seats from replicas. Only the whole plans tell.
        fair_room = proportional_room(self._seats, groups, least=room.clip(max=int(equal_shares)))
        packings = dataclasses.replace(self._packing, room=fair_room), self._packing
        self._best = min((list(each.relieved(each.dealt()))[-1] for each in packings), key=self._peak)

    def fresh(self) -> Placement:
        return self._placement(self._best, self._peak(self._best), None)

    def near(self, current: Placement, tolerance: float) -> Placement:
        """Within `tolerance` of the fresh plan's balance, with few moves from `current`."""
        limit = self._peak(self._best) * (1 + tolerance + 1e-9) or math.inf
        held = [{expert for rank in ranks for expert in current.seats[rank]} - {EMPTY} for ranks in self._nodes]
        counts = np.array([np.isin(self._experts, list(experts)).sum(1) for experts in held]).T
        candidates = []
        for assignment in self._packing.relieved(self._packing.dealt(counts)):
            may_reach = self._packing.mean_loads(assignment).max() <= limit
            if may_reach and all(each.reaches(limit, current) for each in self._plans(assignment)):
                candidates.append(assignment)
                break

        # Nodes with the same seats can trade their parts of the fresh plan.
        parts = [self._experts[self._best == node].ravel().tolist() for node in range(len(self._nodes))]
        kinds = [tuple(self._sizes[rank] for rank in ranks) for ranks in self._nodes]
        traded = np.argsort(matched(held, parts, kinds))[self._best]
        if not (candidates and np.array_equal(candidates[0], traded)):
            candidates.append(traded)
        return min((self._placement(each, limit, current) for each in candidates), key=lambda new: moves(current, new))

    def _plans(self, assignment: Integers) -> list[NodePlan]:
        plans = []
        for node in np.unique(assignment).tolist():
            experts = self._experts[assignment == node].ravel()
            if (key := (node, experts.tobytes())) not in self._planned:
                most_shares = int(MOST_SHARES * self._seats[node] // self._seats.sum())
                self._planned[key] = NodePlan(
                    self._loads, experts, self._sizes, self._nodes[node], self._equal_shares, most_shares
                )
            plans.append(self._planned[key])
        return plans

    def _peak(self, assignment: Integers) -> float:
        return max(each.peak for each in self._plans(assignment))

    def _placement(self, assignment: Integers, limit: float, current: Placement | None) -> Placement:
        seats, shares = [[EMPTY] * size for size in self._sizes], [(1,) * size for size in self._sizes]
        for plan in self._plans(assignment):
            for rank, row in zip(plan.ranks, plan.rows(limit, current), strict=True):
                seats[rank], shares[rank] = row
        return Placement(len(self._loads), seats, shares)
