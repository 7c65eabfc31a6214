"""DeepEP's dispatch and combine, implemented on Ferry.

The package has four generations of the API: `Buffer` (V1), `ElasticBuffer` (2.1), `EPBuffer` (2.5) and
`HybridEPBuffer`. `__version__` is "2.1.0". docs/migrating.md lists the differences from DeepEP that all four share.

In the shapes, `tokens` is the number of this rank's tokens, `received` the number of tokens that came to this rank,
`ranks` the size of the group, and `local_experts` the number of this rank's experts. Expert ids are int64
(`topk_idx_t`) or int32, and come back in the dtype that was given. An id of -1 selects no expert.

These import paths work too:

- `deep_ep.buffer`, and `deep_ep.buffers.legacy`, `.elastic`, `.ep` and `.base`, for their buffers.
- `deep_ep.hybrid_ep_buffer`, which also has `indices_to_map`.
- `deep_ep.utils` and `deep_ep.utils.event`, for the events.
- `deep_ep.utils.envs`, for the domain sizes. Its checks do nothing, and its bandwidths are 0.
- `deep_ep.comm` and `deep_ep.utils.comm`. Their NCCL handles raise `NotImplementedError`.
- `deep_ep._C`, `deep_ep_cpp` and `hybrid_ep_cpp`, for the classes and sizes that frameworks import.
"""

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
