"""DeepEP's dispatch and combine, in every generation of its API, on Ferry. See docs/migrating.md."""

from deep_ep._C import Config, get_num_allocation_alignment, get_num_rdma_alignment, get_num_tma_alignment, topk_idx_t
from deep_ep.buffers.allocator import BufferAllocator
from deep_ep.buffers.base import BufferBase
from deep_ep.buffers.bucket import BucketBuffer, BucketSession
from deep_ep.buffers.elastic import ElasticBuffer, EPHandle
from deep_ep.buffers.engram import EngramBuffer
from deep_ep.buffers.ep import EPBuffer
from deep_ep.buffers.legacy import Buffer
from deep_ep.buffers.pp import PPBuffer
from deep_ep.comm import destroy_all_managed_nccl_comm, get_logical_domain_size, get_physical_domain_size
from deep_ep.hybrid_ep_buffer import HybridEPBuffer, HybridEpConfigInstance
from deep_ep.utils.event import EventHandle, EventOverlap

# The DeepEP release whose API this is. Ferry's own version is `ferry.__version__`.
__version__ = "2.1.0"

__all__ = [
    "BucketBuffer",
    "BucketSession",
    "Buffer",
    "BufferAllocator",
    "BufferBase",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EngramBuffer",
    "EventHandle",
    "EventOverlap",
    "HybridEPBuffer",
    "HybridEpConfigInstance",
    "PPBuffer",
    "destroy_all_managed_nccl_comm",
    "get_logical_domain_size",
    "get_num_allocation_alignment",
    "get_num_rdma_alignment",
    "get_num_tma_alignment",
    "get_physical_domain_size",
    "topk_idx_t",
]
