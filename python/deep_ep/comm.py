"""Groups and streams, under DeepEP 2.5's module name."""

from typing import Any

import torch

from deep_ep.utils.comm import NCCLCommHandle, destroy_all_managed_nccl_comm, get_nccl_comm_handle
from deep_ep.utils.envs import get_logical_domain_size, get_physical_domain_size
from ferry._runtime.stream_scope import shared_communication_stream

__all__ = [
    "NCCLCommHandle",
    "barrier",
    "destroy_all_managed_nccl_comm",
    "get_comm_stream",
    "get_logical_domain_size",
    "get_nccl_comm_handle",
    "get_physical_domain_size",
]


def get_comm_stream(buffer: Any = None) -> Any:
    """Returns the stream of `buffer`, or else the one that every `ElasticBuffer` and `EPBuffer` on this GPU uses."""
    if buffer is not None:
        return buffer.get_comm_stream()
    return (
        shared_communication_stream(torch.cuda.current_device())
        if torch.cuda.is_available()
        else torch.cpu.current_stream()
    )


def barrier(buffer: Any, wait_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True) -> None:
    """Calls `buffer.barrier` with these arguments. Collective."""
    buffer.barrier(wait_comm_stream, with_cpu_sync, sequential)
