"""Ferry's nodes, as DeepEP's second API counts them."""

from typing import Any

import ferry
from deep_ep._errors import translated
from deep_ep._link import ferry_group


def domain_size(nodes: list[int]) -> tuple[int, int]:
    """Nodes, and ranks in each. Nodes that are unequal or interleaved count as one."""
    count = max(nodes) + 1
    each = len(nodes) // count
    return (count, each) if nodes == [node for node in range(count) for _ in range(each)] else (1, len(nodes))


def remember(group: Any, nodes: list[int]) -> tuple[int, int]:
    size: tuple[int, int] = domain_size(nodes)
    group._ferry_domain_size = size
    return size


def domain_size_of(group: Any) -> tuple[int, int]:
    """Collective, unless it has been asked before or a buffer has been made on the group."""
    size: tuple[int, int] | None = getattr(group, "_ferry_domain_size", None)
    if size is not None:
        return size
    members = ferry_group(group)
    try:
        with ferry.Exchange(members, members.size, hidden=1, topk=1, max_tokens=0) as probe:
            return remember(group, probe.network.nodes)
    except ferry.Error as error:
        raise translated(error) from None
