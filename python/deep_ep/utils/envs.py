"""What callers ask about the machine."""

from typing import Any

from deep_ep._buffer_runtime import size_of
from deep_ep._domains import domain_size_of


def get_physical_domain_size(group: Any) -> tuple[int, int]:
    """Returns the number of nodes, and of ranks in each. Unequal or interleaved nodes count as one node.

    The first call for a group is collective, unless an `ElasticBuffer` or an `EPBuffer` has been made on it.

    Args:
        group: A process group, or such a buffer.
    """
    return group.get_physical_domain_size() if hasattr(group, "get_physical_domain_size") else domain_size_of(group)


def get_logical_domain_size(group: Any, allow_hybrid_mode: bool | None = None) -> tuple[int, int]:
    """Returns `get_physical_domain_size(group)`, or `(1, ranks)` if `allow_hybrid_mode` is False.

    If `group` is a buffer, its own `allow_hybrid_mode` decides.
    """
    if hasattr(group, "get_logical_domain_size"):
        return group.num_scaleout_ranks, group.num_scaleup_ranks
    return domain_size_of(group) if allow_hybrid_mode is None or allow_hybrid_mode else (1, size_of(group))


def check_nvlink_connections(group: Any) -> None:
    """Does nothing. Creating a buffer checks that the ranks can reach one another."""


def check_torch_deterministic() -> None:
    """Does nothing. Ferry works in PyTorch's deterministic mode."""


def check_fast_rdma_atomic_support(nic_name: str = "") -> bool:
    """Returns False."""
    return False


def get_nvlink_gbs(factor: float = 0.9) -> float:
    """Returns 0, which stands for unknown. Ferry tunes nothing by the speed of a link."""
    return 0.0


def get_rdma_gbs(nic_name: str = "") -> float:
    """Returns 0, which stands for unknown."""
    return 0.0
