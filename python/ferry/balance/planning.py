"""From each expert's load to a placement."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from ferry._runtime.arguments import integers
from ferry.balance.hierarchy import Hierarchy
from ferry.balance.topology import check_seats_left, nodes_for_groups, usable_ranks
from ferry.errors import InvalidType, InvalidValue
from ferry.placement import MAX_RANKS, MAX_SEATS, Placement, as_loads, in_range

TOLERANCE = 0.005


def plan(
    loads: Any,
    ranks: int | None = None,
    spare: int | None = None,
    *,
    seats: int | Sequence[int] | None = None,
    current: Placement | None = None,
    without: int | Iterable[int] | None = None,
    nodes: int | Sequence[int] | None = None,
    groups: int | None = None,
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
        without: Ranks that are lost or leaving, such as `ep.masked`. Their seats stay empty.
        nodes: Each rank's node, as in `ep.network.nodes`, where -1 is like `without`. Or the number of equal nodes
            of consecutive ranks.
        groups: The experts form so many equal groups of consecutive ids, and each stays within a node.
        tolerance: To move fewer, the busiest rank may carry this fraction more than it would without `current`.
        equal_shares: As other engines need: replicas share tokens equally, and no seat is left empty for balance.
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
    node_of = usable_ranks(len(sizes), without, nodes)
    check_seats_left(len(values), sizes, node_of)
    if groups is None:
        groups, members = 1, [list(node_of)]
    elif nodes is None:
        raise InvalidValue("groups keeps each group within a node; pass nodes too")
    else:
        groups = in_range("groups", groups, 1, len(values))
        members = nodes_for_groups(len(values), groups, sizes, node_of)
    hierarchy = Hierarchy(values, sizes, members, groups, bool(equal_shares))
    return hierarchy.fresh() if current is None else hierarchy.near(current, float(tolerance))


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
