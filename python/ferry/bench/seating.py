"""Where a placement sends each top-k slot, worked out apart from the library that the benchmark checks."""

import numpy as np

from ferry._runtime.arrays import Array
from ferry.placement import EMPTY, Placement

# As in src/ops/moe/plan/placement.h.
_TOKEN_STEP, _RANK_STEP = 0x9E37_79B9, 0x6A09_E667


def owners_of_seats(placement: Placement) -> Array:
    """Seats are numbered rank after rank. A last entry, which is no rank, is the owner of seat -1."""
    return np.append(np.repeat(np.arange(placement.ranks), [len(row) for row in placement.seats]), placement.ranks)


def seats_chosen(placement: Placement, ids: Array, source: int) -> Array:
    """Like `ids`, with -1 for no expert."""
    experts = np.array([expert for row in placement.seats for expert in row])
    shares = np.array([share for row in placement.shares for share in row])
    taken = np.repeat(np.arange(len(experts)), shares * (experts != EMPTY))
    by_expert, replicas = taken[experts[taken].argsort(kind="stable")], np.bincount(experts[taken])
    points = (np.arange(len(ids))[:, None] * _TOKEN_STEP + source * _RANK_STEP) % 2**32
    seats = by_expert[(replicas.cumsum() - replicas)[ids] + (points * replicas[ids] >> 32)]
    return np.where(ids < 0, -1, seats)
