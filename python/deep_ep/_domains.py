"""Ferry's nodes, as DeepEP's second API counts them."""

import weakref
from typing import Any

import ferry
from deep_ep._buffer_runtime import ferry_group
from deep_ep._errors import translated

_sizes: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()


class DomainSizes:
    """Those of a buffer."""

    num_rdma_ranks: int
    num_nvlink_ranks: int
    num_scaleout_ranks: int
    num_scaleup_ranks: int

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks


def domain_size(nodes: list[int]) -> tuple[int, int]:
    """Nodes, and ranks in each. Nodes that are unequal or interleaved count as one."""
    count = max(nodes) + 1
    each = len(nodes) // count
    return (count, each) if nodes == [node for node in range(count) for _ in range(each)] else (1, len(nodes))


def remember(group: Any, nodes: list[int]) -> tuple[int, int]:
    _sizes[group] = domain_size(nodes)
    return _sizes[group]


def domain_size_of(group: Any) -> tuple[int, int]:
    """Collective, unless it has been asked before or a buffer has been made on the group."""
    members = ferry_group(group)
    if group in _sizes:
        return _sizes[group]
    try:
        with ferry.Exchange(members, members.size, hidden=1, topk=1, max_tokens=0) as probe:
            return remember(group, probe.network.nodes)
    except ferry.Error as error:
        raise translated(error) from None
