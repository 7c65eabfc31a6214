"""Minimal migration: reaches a balance from the current placement, so that few weights have to move."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from ferry.balance.packing import Floats, Seating, pack
from ferry.placement import EMPTY, Placement

Rows = Sequence[Sequence[int]]


def with_fewest_moves(current: Rows, fresh: Seating, goal: float, fill: bool) -> list[list[int]]:
    """Of several ways to bring the busiest rank down to `goal`, the one that moves least. `fresh` is one.

    Some experts may have no seat in `current`. With `fill`, the result has no empty seat.
    """

    def relieved(seating: Seating) -> Seating:
        seating.relieve(goal)
        return seating.filled().relieve(goal, colocate=True) if fill else seating

    rehosted = _rehosted(fresh.loads, current)
    starts = [rehosted]
    if rehosted.peak > goal:
        seated = _without_surplus(current, rehosted.rank_loads, fresh)
        starts.append(pack(fresh.loads, fresh.sizes, fresh.replicas, seated=seated))
    candidates = [each.rows() for each in map(relieved, starts) if each.peak <= goal]
    fresh_rows = fresh.rows()
    candidates.append([fresh_rows[rank] for rank in matched(current, fresh_rows, fresh.sizes)])
    rows = min(candidates, key=lambda each: _count_moves(current, each))
    return [_in_old_seats(old, new) for old, new in zip(current, rows, strict=True)]


def rearranged(fresh: Placement, current: Rows) -> Placement:
    """`fresh`, which has no expert twice on a rank, with its ranks and seats in the order that moves least."""
    seats, shares = [], []
    for old, rank in zip(current, matched(current, fresh.seats, [*map(len, current)]), strict=True):
        share_of = dict(zip(fresh.seats[rank], fresh.shares[rank], strict=True))
        seats.append(_in_old_seats(old, fresh.seats[rank]))
        shares.append([share_of[expert] for expert in seats[-1]])
    return Placement(fresh.num_experts, seats, shares)


def moves(old: Placement, new: Placement) -> int:
    """Returns how many copies of experts' weights it takes to get from placement `old` to `new`.

    An expert counts once for each rank that holds it in `new` and did not in `old`.
    """
    return _count_moves(old.seats, new.seats)


def _count_moves(old: Sequence[Collection[int]], new: Rows) -> int:
    return sum(len({*after} - {*before, EMPTY}) for before, after in zip(old, new, strict=True))


def _rehosted(loads: Floats, current: Rows) -> Seating:
    """Experts without a seat take empty ones, and then those of the replicas that are needed least."""
    sizes = [len(row) for row in current]
    rows = [[expert for expert in row if expert != EMPTY] for row in current]
    replicas = np.bincount(np.array([expert for row in rows for expert in row], int), minlength=len(loads)).clip(1)
    for _ in range(replicas.sum() - sum(sizes)):
        split = np.flatnonzero(replicas > 1)
        expert = split[(loads[split] / (replicas[split] - 1)).argmin()]
        shares = loads / replicas
        max((row for row in rows if expert in row), key=lambda row: shares[row].sum()).remove(expert)
        replicas[expert] -= 1
    return pack(loads, sizes, replicas, seated=rows)


def _without_surplus(current: Rows, rank_loads: Floats, fresh: Seating) -> Rows:
    """An expert with more replicas than `fresh` gives it keeps those on the idlest ranks."""
    wanted = fresh.replicas.tolist()
    rows: list[list[int]] = [[] for _ in current]
    for rank in rank_loads.argsort(kind="stable").tolist():
        for expert in dict.fromkeys(current[rank]):
            if expert != EMPTY and wanted[expert]:
                wanted[expert] -= 1
                rows[rank].append(expert)
    return rows


def matched(current: Sequence[Collection[int]], rows: Rows, kinds: Sequence[object]) -> list[int]:
    """For each old rank or node a new one of its kind, those with the most experts in common first."""
    olds, news = ([set(row) - {EMPTY} for row in each] for each in (current, rows))
    common = np.array([[len(old & new) for new in news] for old in olds])
    kind_ids = np.array([kinds.index(kind) for kind in kinds])
    common[kind_ids[:, None] != kind_ids] = -1
    order = [0] * len(rows)
    for _ in rows:
        old, new = divmod(int(common.argmax()), len(rows))
        order[old] = new
        common[old, :] = common[:, new] = -1
    # A greedy match can be worse than none.
    return min(order, list(range(len(rows))), key=lambda each: _count_moves(current, [rows[n] for n in each]))


def _in_old_seats(old: Sequence[int], new: Sequence[int]) -> list[int]:
    unseated = Counter(new)
    row: list[int | None] = []
    for expert in old:
        row.append(expert if unseated[expert] > 0 else None)
        unseated[expert] -= 1
    incoming = unseated.elements()
    return [next(incoming) if expert is None else expert for expert in row]
