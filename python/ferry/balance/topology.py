"""Checks which ranks a plan may use, and which of them share a node."""

import numbers
from collections.abc import Iterable, Sequence

from ferry._runtime.arguments import integers
from ferry.errors import InvalidValue
from ferry.placement import MAX_RANKS, in_range

_MASKED = -1  # as in `Network.nodes`


def usable_ranks(ranks: int, without: int | Iterable[int] | None, nodes: int | Sequence[int] | None) -> dict[int, int]:
    """Each rank that may hold experts, with its node."""
    listed = () if without is None else [without] if isinstance(without, numbers.Integral) else without
    left_out = [in_range("a rank in without", rank, 0, ranks - 1) for rank in integers("without", listed)]
    if len(left_out) == ranks > len(set(left_out)) and max(left_out) <= 1:
        raise InvalidValue(f"without is {left_out!r:.80}, which looks like a mask; list the ranks' numbers")
    if nodes is None or isinstance(nodes, numbers.Integral):
        count = in_range("nodes", 1 if nodes is None else nodes, 1, ranks)
        if ranks % count:
            raise InvalidValue(f"nodes is {count}, which does not divide {ranks} ranks; list each rank's node")
        nodes = [rank * count // ranks for rank in range(ranks)]
    node_of = [in_range("a node in nodes", node, _MASKED, MAX_RANKS - 1) for node in integers("nodes", nodes)]
    if len(node_of) != ranks:
        raise InvalidValue(f"nodes has {len(node_of)} entries, for {ranks} ranks; list each rank's node")
    return {rank: node for rank, node in enumerate(node_of) if node != _MASKED and rank not in left_out}


def check_seats_left(experts: int, sizes: list[int], usable: Iterable[int]) -> None:
    if (left := sum(sizes[rank] for rank in usable)) < experts:
        raise InvalidValue(
            f"without ranks {sorted(set(range(len(sizes))).difference(usable))}, {left} seats are left for {experts} "
            "experts; leave out fewer ranks, or give the others more seats from the start"
        )


def nodes_for_groups(experts: int, groups: int, sizes: list[int], node_of: dict[int, int]) -> list[list[int]]:
    """The ranks of each node that has seats."""
    if experts % groups:
        raise InvalidValue(f"groups is {groups}, which does not divide {experts} experts; pass the model's number")
    with_seats = dict.fromkeys(node for rank, node in node_of.items() if sizes[rank])
    nodes = [[rank for rank in node_of if node_of[rank] == node] for node in with_seats]
    if groups < len(nodes):
        raise InvalidValue(f"groups is {groups}, so some of the {len(nodes)} nodes would be idle; leave groups out")
    seats = [sum(sizes[rank] for rank in ranks) for ranks in nodes]
    if (room := sum(each // (experts // groups) for each in seats)) < groups:
        raise InvalidValue(
            f"groups is {groups}, but nodes with {seats} seats hold only {room} whole groups of {experts // groups} "
            "experts; leave groups out, or give the ranks more seats"
        )
    return nodes
