"""Deals expert groups to nodes, so that the nodes' ranks have about the same mean load."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ferry.balance.packing import Floats, Integers


@dataclass(frozen=True)
class GroupPacking:
    """Its methods return *assignments*, which give each group's node."""

    loads: Floats  # by group
    ranks: Integers  # by node, how many it has
    room: Integers  # by node, how many groups it may take
    uses_every_node: bool  # that has room, even at a cost in balance

    def dealt(self, held: Integers | None = None) -> Integers:
        """Groups stay where `held` [groups, nodes] counts most of their experts. The rest go heaviest first."""
        nodes, room = np.full(len(self.loads), -1), self.room.copy()
        if held is not None:
            places = np.argwhere(held)
            for group, node in places[(-held[held > 0]).argsort(kind="stable")].tolist():
                if nodes[group] < 0 and room[node]:
                    nodes[group] = node
                    room[node] -= 1
        totals = np.bincount(nodes[nodes >= 0], self.loads[nodes >= 0], len(room)).astype(np.float64)
        for group in (-self.loads).argsort(kind="stable").tolist():
            if nodes[group] < 0:
                nodes[group] = node = np.where(room > 0, (totals + self.loads[group]) / self.ranks, np.inf).argmin()
                totals[node] += self.loads[group]
                room[node] -= 1
        if self.uses_every_node:
            for node in np.setdiff1d(np.flatnonzero(self.room), nodes):
                nodes[np.where(np.bincount(nodes)[nodes] > 1, self.loads, np.inf).argmin()] = node
        return nodes

    def mean_loads(self, nodes: Integers) -> Floats:
        """Of each node's ranks. No plan brings the node's busiest rank below it."""
        return np.bincount(nodes, self.loads, len(self.ranks)) / self.ranks

    def relieved(self, nodes: Integers) -> Iterator[Integers]:
        """`nodes`, and then what each swap or move makes of it, while one helps the busiest node."""
        for _ in range(len(nodes) + 1):
            yield nodes
            means = self.mean_loads(nodes)
            busiest = means.argmax()
            ours = np.flatnonzero(nodes == busiest)
            # A move is a swap with a free place, which has no load.
            may_move = len(ours) > 1 or not self.uses_every_node
            free = np.flatnonzero((np.bincount(nodes, minlength=len(means)) < self.room) & may_move)
            owners = np.append(nodes, free)
            shed = self.loads[ours, None] - np.append(self.loads, np.zeros(len(free)))
            peaks = np.maximum(means[busiest] - shed / self.ranks[busiest], means[owners] + shed / self.ranks[owners])
            leaving, other = divmod(int(peaks.argmin()), len(owners))
            if peaks[leaving, other] >= means[busiest] * (1 - 1e-9):
                return
            nodes = nodes.copy()
            nodes[ours[leaving]] = owners[other]
            if other < len(nodes):
                nodes[other] = busiest


def proportional_room(seats: Integers, groups: int, least: Integers) -> Integers:
    """Groups for each node in proportion to its seats, which leaves each its part of the spare ones."""
    room = least.copy()
    for _ in range(groups - least.sum()):
        room[(seats / (room + 1)).argmax()] += 1
    return room
