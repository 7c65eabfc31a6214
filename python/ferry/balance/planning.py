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
    """Plans a placement for one layer, so that the busiest rank has little more than the mean load.

    The same arguments always give the same plan, so every rank can make the call for itself.

    The planner replicates the heaviest experts, deals them out heaviest first, and swaps seats to relieve the busiest
    rank. If that rank is still 0.5% over the mean, it tries other numbers of replicas. It may leave a seat empty, or
    put two replicas of an expert on one rank. It gives replicas unequal shares only where that gains more than 2%.
    Such a plan takes a spare seat for all ranks but one, and moves most experts.

    Args:
        loads: `[experts]`, in any unit, as a list, an array or a tensor.
        ranks: The number of ranks. It is not needed with `current`, or with a list of `seats`.
        spare: The number of seats for replicas, on all ranks together; by default 0. If the seats do not divide
            evenly, the first ranks get one more.
        seats: In place of `spare`: the number of seats on every rank, or a list with the number on each.
        current: The placement in use. Each rank keeps its number of seats, few experts move, and those that stay
            keep their seats.
        without: Ranks that are lost or leaving, such as `ep.masked`. Their seats stay empty.
        nodes: A list with each rank's node, such as `ep.network.nodes`, where -1 leaves a rank out. Or the number of
            nodes, if they hold equal runs of consecutive ranks.
        groups: The number of expert groups, which are equal runs of consecutive ids. Each group stays within one
            node, so this needs `nodes`. Without it, an expert may go to any node. A node with more ranks or seats may
            get more groups. A node may get none if that balances as well, except with `equal_shares`. With
            `current`, a group changes its node only if it no longer fits, or to meet `tolerance`.
        tolerance: With `current`, the busiest rank may carry this fraction more than in a fresh plan. A larger value
            moves fewer experts.
        equal_shares: Keeps all shares at 1 and fills every seat, as other engines need. Some loads cannot be balanced
            that way.

    Returns:
        The new `Placement`.

    Raises:
        InvalidValue: There are too few seats for the experts or for whole groups, or fewer groups than nodes.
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
