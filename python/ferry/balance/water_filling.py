"""Water-filling: unequal shares of replicas fill each rank exactly. It takes a spare seat for all ranks but one."""

import bisect
import collections

import numpy as np
from numpy.typing import NDArray

from ferry.placement import EMPTY, MOST_SHARES, Placement

Piece = tuple[float, int]  # a load, and its expert


def water_fill(loads: NDArray[np.float64], sizes: list[int], most_shares: int = MOST_SHARES) -> Placement | None:
    """None if there are too few spare seats."""
    *ranks, last = (rank for rank, size in enumerate(sizes) if size > 0)
    empty_seats = sum(sizes) - len(loads) - len(ranks)
    if empty_seats < 0:
        return None
    left = sorted([(float(load), expert) for expert, load in enumerate(loads)] + [(0.0, EMPTY)] * empty_seats)
    rows: list[list[Piece]] = [[] for _ in sizes]
    for done, rank in enumerate(ranks):
        rows[rank] = _take(left, sizes[rank], sum(load for load, _ in left) / (len(ranks) + 1 - done))
    rows[last] = left
    return _with_whole_shares(len(loads), rows, most_shares)


def _take(left: list[Piece], seats: int, capacity: float) -> list[Piece]:
    """The lightest run of `left` that the heaviest expert can top up, and that much of the heaviest."""
    heaviest, expert = left.pop()
    sums = np.cumsum([0, *(load for load, _ in left)])
    runs = sums[seats - 1 :] - sums[: len(sums) - seats + 1]
    first = min(int(np.searchsorted(runs, capacity - heaviest)), len(runs) - 1)
    taken, left[first : first + seats - 1] = left[first : first + seats - 1], []
    part = min(max(capacity - float(runs[first]), 0), heaviest)
    bisect.insort(left, (heaviest - part, expert))
    return [*taken, (part, expert if part > 0 else EMPTY)]


def _with_whole_shares(experts: int, rows: list[list[Piece]], most_shares: int) -> Placement:
    seats = collections.Counter(expert for row in rows for _, expert in row if expert != EMPTY)
    split = [load for row in rows for load, expert in row if seats[expert] > 1]
    unit = sum(split) / max(most_shares - len(split), 1) or 1
    rows = [sorted(row, key=lambda piece: (piece[1] == EMPTY, piece[1])) for row in rows]
    shares = [[max(1, round(load / unit)) if seats[expert] > 1 else 1 for load, expert in row] for row in rows]
    return Placement(experts, [[expert for _, expert in row] for row in rows], shares)
