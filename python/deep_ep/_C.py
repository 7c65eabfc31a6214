"""The names that callers take from DeepEP's native module."""

import torch

from deep_ep._config import Config
from deep_ep._sizes import ELASTIC_ALIGNMENT
from deep_ep.buffers import legacy
from deep_ep.buffers.legacy import Runtime as Buffer
from deep_ep.utils.event import EventHandle

__all__ = [
    "Buffer",
    "Config",
    "EventHandle",
    "get_elastic_buffer_alignment",
    "get_low_latency_rdma_size_hint",
    "get_num_allocation_alignment",
    "get_num_rdma_alignment",
    "get_num_tma_alignment",
    "is_sm90_compiled",
    "topk_idx_t",
]

# Calls take int32 too, and return ids in the dtype that they were given.
topk_idx_t = torch.int64

is_sm90_compiled = legacy.Buffer.is_sm90_compiled
get_low_latency_rdma_size_hint = legacy.Buffer.get_low_latency_rdma_size_hint


def get_elastic_buffer_alignment() -> int:
    """Returns 2 MiB. The `num_bytes` of an `ElasticBuffer` or an `EPBuffer` must be a multiple of it."""
    return ELASTIC_ALIGNMENT


def get_num_tma_alignment() -> int:
    """Returns 32, for callers that align their own tensors to that many bytes."""
    return 32


def get_num_rdma_alignment() -> int:
    """Returns 64, for callers that align their own tensors to that many bytes."""
    return 64


get_num_allocation_alignment = get_elastic_buffer_alignment
