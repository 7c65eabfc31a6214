"""From each expert's load to a placement."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from ferry._runtime.arguments import integers
from ferry.balance.minimal_migration import rearranged, with_fewest_moves
from ferry.balance.replicas import best_seating
from ferry.balance.water_filling import water_fill
from ferry.errors import InvalidType, InvalidValue
from ferry.placement import EMPTY, MAX_RANKS, MAX_SEATS, Placement, as_loads, in_range

TOLERANCE = 0.005

# Equal shares suit any engine, and a change of loads can keep more of their seats, so they may be this much worse.
_WORTH_UNEQUAL_SHARES = 0.02


def plan(
    loads: Any,
    ranks: int | None = None,
    spare: int | None = None,
    *,
    seats: int | Sequence[int] | None = None,
    current: Placement | None = None,
    tolerance: float = TOLERANCE,
    equal_shares: bool = False,
) -> Placement:
    """A placement whose busiest rank has little more than the mean load. The same arguments give the same one.

    Args:
        loads: A number for each expert of one layer, in any unit.
        ranks: Not needed with `current`, or with a list of `seats`.
        spare: Seats for replicas, on all ranks together. Where the seats do not divide, the first ranks get one more.
        seats: In place of `spare`: the seats on every rank, or on each.
        current: The result has the same number of seats on each rank, and moves few experts.
        tolerance: To move fewer, the busiest rank may carry this fraction more than it would without `current`.
        equal_shares: An expert's replicas share its tokens equally, even where other shares would balance better.
    """
    values = as_loads(loads)
    if values.ndim != 1 or not 1 <= len(values) <= MAX_SEATS:
        raise InvalidValue(
            f"loads has shape {values.shape}; pass one layer, with a number for each of 1 to {MAX_SEATS} experts"
        )
    if not isinstance(tolerance, numbers.Real):
        raise InvalidType(f"tolerance is {tolerance!r}; pass a fraction, such as 0.01")
    if not 0 <= tolerance <= 1:
        raise InvalidValue(f"tolerance is {tolerance}; pass a fraction from 0 to 1, such as 0.01")
    sizes = _seats_by_rank(len(values), ranks, spare, seats, current)
    if not values.any():
        if current is not None:
            return current
        values = np.ones_like(values)
    values = values / values.sum() * len(sizes)
    fresh = best_seating(values, sizes)
    unequal = water_fill(values, sizes) if fresh.peak > 1 + _WORTH_UNEQUAL_SHARES and not equal_shares else None
    peak = fresh.peak if unequal is None else unequal.rank_loads(values).max()
    if peak >= fresh.peak - _WORTH_UNEQUAL_SHARES:
        unequal, peak = None, fresh.peak
    limit = peak * (1 + float(tolerance)) + 1e-9
    if current is not None and not equal_shares and current.rank_loads(values).max() <= limit:
        return current
    if unequal is not None:
        return unequal if current is None else rearranged(unequal, current)
    if current is not None:
        return Placement(len(values), with_fewest_moves(values, current, fresh, limit))
    return Placement(len(values), [sorted(row, key=lambda each: (each == EMPTY, each)) for row in fresh.rows()])


def _seats_by_rank(
    experts: int, ranks: int | None, spare: int | None, seats: int | Sequence[int] | None, current: Placement | None
) -> list[int]:
    if spare is not None and seats is not None:
        raise InvalidValue("spare and seats both set the number of seats; pass one of them")
    if current is not None and not isinstance(current, Placement):
        raise InvalidType(f"current is a {type(current).__name__}; pass a ferry.Placement")
    if current is not None and current.num_experts != experts:
        raise InvalidValue(
            f"current has {current.num_experts} experts and loads has {experts}; pass those of one layer"
        )
    held = None if current is None else [len(row) for row in current.seats]
    listed = None if seats is None or isinstance(seats, numbers.Integral) else integers("seats", seats)
    if ranks is None and listed is None and held is None:
        raise InvalidValue("ranks is missing; pass it, or current, or a list of seats")
    ranks = in_range("ranks", len(listed or held or ()) if ranks is None else ranks, 1, MAX_RANKS)

    if seats is not None:
        sizes = [in_range("seats", size, 0, MAX_SEATS) for size in ([seats] * ranks if listed is None else listed)]
    elif held is not None and (spare is None or spare == sum(held) - experts):
        sizes = held
    else:
        each, more = divmod(experts + in_range("spare", 0 if spare is None else spare, 0, MAX_SEATS - experts), ranks)
        sizes = [each + (rank < more) for rank in range(ranks)]

    if len(sizes) != ranks:
        raise InvalidValue(
            f"ranks is {ranks}, but {'seats' if listed else 'current'} has {len(sizes)}; leave ranks out"
        )
    if held is not None and sizes != held:
        raise InvalidValue(
            f"current has {sum(held)} seats on {len(held)} ranks, and each rank must keep its number; "
            "leave out ranks, spare and seats"
        )
    if not experts <= sum(sizes) <= MAX_SEATS:
        raise InvalidValue(f"seats gives {sum(sizes)} in all, for {experts} experts; give {experts} to {MAX_SEATS}")
    return sizes
