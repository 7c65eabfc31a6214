"""Ferry's nodes, as DeepEP's second API counts them."""

import weakref
from typing import Any

import ferry
from deep_ep._buffer_runtime import ferry_group
from deep_ep._errors import translated

_sizes: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()


def remember_domain_size(group: Any, nodes: list[int]) -> tuple[int, int]:
    """Returns the nodes, and the ranks in each. Nodes that are unequal or interleaved count as one."""
    count = max(nodes) + 1
    each = len(nodes) // count
    is_regular = nodes == [node for node in range(count) for _ in range(each)]
    _sizes[group] = (count, each) if is_regular else (1, len(nodes))
    return _sizes[group]


def domain_size_of(group: Any) -> tuple[int, int]:
    """Collective, unless it has been asked before or a buffer has been made on the group."""
    members = ferry_group(group)
    if group in _sizes:
        return _sizes[group]
    try:
        with ferry.Exchange(members, members.size, hidden=1, topk=1, max_tokens=0) as probe:
            return remember_domain_size(group, probe.network.nodes)
    except ferry.Error as error:
        raise translated(error) from None
