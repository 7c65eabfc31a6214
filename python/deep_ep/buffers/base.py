"""What the buffers of DeepEP's second API share."""

from typing import Any

import torch

import ferry
from deep_ep._buffer_runtime import BufferRuntime, BufferWithRuntime, agree, ferry_group, size_of
from deep_ep._domains import remember_domain_size
from deep_ep._errors import InvalidValue
from deep_ep._scope import BufferScope
from deep_ep._sizes import aligned_bytes, elastic_arena_bytes, elastic_bytes, elastic_settings
from deep_ep._tensors import count
from deep_ep.utils.event import EventHandle
from ferry._runtime.stream_scope import current_stream, order, shared_communication_stream

_SMS_BESIDE_COMPUTE = 16
_SMS_ALONE = 64
_USUAL_QPS = 17


class BufferBase(BufferWithRuntime):
    """The methods that `ElasticBuffer` and `EPBuffer` share."""

    explicitly_destroy = False
    prefer_overlap_with_compute = True

    def _open(
        self,
        group: Any,
        num_bytes: int | None,
        shape: tuple[int, int, int],
        allow_hybrid_mode: bool,
        allow_multiple_reduction: bool,
        num_allocated_qps: int,
    ) -> None:
        """`shape` is the most tokens a rank, hidden and top-k."""
        members = ferry_group(group)

        def settings() -> dict[str, Any]:
            size = (
                elastic_bytes(members.size, *shape) if num_bytes is None else aligned_bytes("num_bytes", num_bytes, 1)
            )
            return {"num_bytes": size, "allow_multiple_reduction": bool(allow_multiple_reduction)}

        self._allocate(members, agree(members, type(self).__name__, settings)["num_bytes"])
        self.group = group
        self.rank_idx, self.num_ranks = members.rank, members.size
        self.num_max_tokens_per_rank = shape[0]
        self.allow_multiple_reduction = allow_multiple_reduction
        self.num_allocated_qps = num_allocated_qps or _USUAL_QPS
        physical = remember_domain_size(group, self._runtime.exchange.network.nodes)
        self.num_rdma_ranks, self.num_nvlink_ranks = physical
        self.num_scaleout_ranks, self.num_scaleup_ranks = physical if allow_hybrid_mode else (1, members.size)
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(members.rank, self.num_scaleup_ranks)
        self.nccl_comm_handle: object | None = members

    def _allocate(self, members: ferry.Group, num_bytes: int) -> None:
        slots, spare = elastic_settings(members.size, num_bytes), elastic_arena_bytes(num_bytes)
        self._runtime = BufferRuntime(members, shared_communication_stream, spare, **slots)
        self.runtime: object | None = self._runtime
        self.num_bytes = num_bytes

    def destroy(self) -> None:
        """Frees the memory, as `Buffer.destroy` does. The buffer must have been made with `explicitly_destroy`."""
        if not self.explicitly_destroy:
            raise InvalidValue(
                "destroy: the buffer is freed when it is dropped; or create it with explicitly_destroy=True"
            )
        self.runtime = self.nccl_comm_handle = None
        self._runtime.close()

    @property
    def main_context(self) -> object | None:
        """An opaque object, or None after `destroy`."""
        return self.runtime

    context = main_context

    def get_physical_domain_size(self) -> tuple[int, int]:
        """Returns the number of nodes, and of ranks in each. Unequal or interleaved nodes count as one node."""
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        """Returns the physical sizes, or `(1, ranks)` if the buffer was made without `allow_hybrid_mode`."""
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def print_memory_usage(self) -> None:
        """Prints the bytes that this rank's buffer holds, with its arena, and their device."""
        exchange = self._runtime.exchange
        size = exchange.window_bytes + exchange.arena_bytes
        print(f"{type(self).__name__} of rank {self.rank_idx}: {size:,} bytes on {exchange.device}")

    @staticmethod
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """Returns a `num_bytes` with which batches of up to 256 tokens take Ferry's low-latency path.

        The size only affects speed: a call of any size works in a buffer of any size. It depends on the size of
        `group`, on `hidden` and on `num_topk`. `num_max_tokens_per_rank` must be at least 1.
        """
        return elastic_bytes(size_of(group), num_max_tokens_per_rank, hidden, num_topk)

    @staticmethod
    def capture() -> EventHandle:
        """Returns an event that follows all work queued on the current stream, to pass as `previous_event`."""
        return EventHandle()

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 0,
        sm_write_gbs: float = 0,
    ) -> int:
        """Returns 16, or 64 if `prefer_overlap_with_compute` is false. Ferry ignores the arguments."""
        return self._default_sms

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """Returns `num_sms`, kept between 1 and `num_allocated_qps`. Ferry's calls ignore `num_qps`."""
        return max(1, min(num_sms, self.num_allocated_qps))

    def _sms(self, num_sms: Any, handle: Any) -> int:
        return count("num_sms", num_sms) or getattr(handle, "num_sms", 0) or self._default_sms

    @property
    def _default_sms(self) -> int:
        return _SMS_BESIDE_COMPUTE if self.prefer_overlap_with_compute else _SMS_ALONE

    def _barrier(self, after_communication: bool, with_cpu_sync: bool) -> None:
        runtime = self._runtime
        with BufferScope(runtime) as scope:
            scope.has_begun = True
            if runtime.cuda_index >= 0 and with_cpu_sync:
                torch.cuda.synchronize(runtime.device)
            elif runtime.cuda_index >= 0 and after_communication and not torch.cuda.is_current_stream_capturing():
                order(runtime.communication_stream, current_stream(runtime.cuda_index))
            runtime.exchange.barrier()
            if with_cpu_sync:
                runtime.exchange.check()
