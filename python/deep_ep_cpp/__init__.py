"""The top-level name of the first DeepEP's native module."""

from deep_ep._C import Buffer, Config, EventHandle, get_low_latency_rdma_size_hint, is_sm90_compiled, topk_idx_t

__all__ = ["Buffer", "Config", "EventHandle", "get_low_latency_rdma_size_hint", "is_sm90_compiled", "topk_idx_t"]
