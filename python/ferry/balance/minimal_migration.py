"""Minimal migration: reaches a balance from the current placement, so that few weights have to move."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ferry.balance.packing import Floats, Seating, pack
from ferry.placement import EMPTY, Placement

Rows = Sequence[Sequence[int]]


def with_fewest_moves(loads: Floats, current: Placement, fresh: Seating, goal: float) -> list[list[int]]:
    """Of several ways to bring the busiest rank down to `goal`, the one that moves least. `fresh` is one."""
    unchanged = Seating(loads, fresh.sizes, [expert for row in current.seats for expert in row])
    if unchanged.peak <= goal:
        return unchanged.rows()
    repacked = pack(loads, fresh.sizes, fresh.replicas, seated=_without_surplus(loads, current, fresh))
    candidates = [each.rows() for each in (unchanged.relieve(goal), repacked.relieve(goal)) if each.peak <= goal]
    fresh_rows = fresh.rows()
    candidates.append([fresh_rows[rank] for rank in _matched_ranks(current, fresh_rows)])
    rows = min(candidates, key=lambda each: _count_moves(current.seats, each))
    return [_in_old_seats(old, new) for old, new in zip(current.seats, rows, strict=True)]


def rearranged(fresh: Placement, current: Placement) -> Placement:
    """`fresh`, which has no expert twice on a rank, with its ranks and seats in the order that moves least."""
    seats, shares = [], []
    for old, rank in zip(current.seats, _matched_ranks(current, fresh.seats), strict=True):
        share_of = dict(zip(fresh.seats[rank], fresh.shares[rank], strict=True))
        seats.append(_in_old_seats(old, fresh.seats[rank]))
        shares.append([share_of[expert] for expert in seats[-1]])
    return Placement(fresh.num_experts, seats, shares)


def moves(old: Placement, new: Placement) -> int:
    """How many experts' weights must reach a rank that did not have them."""
    return _count_moves(old.seats, new.seats)


def _count_moves(old: Rows, new: Rows) -> int:
    return sum(len({*after} - {*before, EMPTY}) for before, after in zip(old, new, strict=True))


def _without_surplus(loads: Floats, current: Placement, fresh: Seating) -> Rows:
    """An expert with more replicas than `fresh` gives it keeps those on the idlest ranks."""
    wanted = fresh.replicas.tolist()
    rows: list[list[int]] = [[] for _ in current.seats]
    for rank in current.rank_loads(loads).argsort(kind="stable").tolist():
        for expert in dict.fromkeys(current.seats[rank]):
            if expert != EMPTY and wanted[expert]:
                wanted[expert] -= 1
                rows[rank].append(expert)
    return rows


def _matched_ranks(current: Placement, rows: Rows) -> list[int]:
    """For each old rank a new one of its size, those with the most experts in common first."""
    olds, news = ([set(row) - {EMPTY} for row in each] for each in (current.seats, rows))
    common = np.array([[len(old & new) for new in news] for old in olds])
    sizes = np.array([len(row) for row in rows])
    common[sizes[:, None] != sizes] = -1
    matched = [0] * len(rows)
    for _ in rows:
        old, new = divmod(int(common.argmax()), len(rows))
        matched[old] = new
        common[old, :] = common[:, new] = -1
    # A greedy match can be worse than none.
    return min(matched, list(range(len(rows))), key=lambda order: _count_moves(current.seats, [rows[n] for n in order]))


def _in_old_seats(old: Sequence[int], new: Sequence[int]) -> list[int]:
    unseated = Counter(new)
    row: list[int | None] = []
    for expert in old:
        row.append(expert if unseated[expert] > 0 else None)
        unseated[expert] -= 1
    incoming = unseated.elements()
    return [next(incoming) if expert is None else expert for expert in row]
