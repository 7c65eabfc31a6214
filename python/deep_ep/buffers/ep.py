"""`EPBuffer`, which is `ElasticBuffer` under DeepEP 2.5's name and signatures."""

from collections.abc import Sequence
from typing import Any

import torch

from deep_ep import _elastic_calls as calls
from deep_ep import _redundancy
from deep_ep._buffer_runtime import agree, collective
from deep_ep._errors import InvalidValue
from deep_ep._handle import EPHandle
from deep_ep._scope import BufferScope
from deep_ep._sizes import aligned_bytes
from deep_ep._tensors import Payload, Rows, Tensor
from deep_ep.buffers.allocator import BufferAllocator
from deep_ep.buffers.base import BufferBase
from deep_ep.utils.event import EventHandle, EventOverlap
from ferry._runtime.runtime import biases_of

__all__ = ["EPBuffer", "EPHandle"]


def _check_deferral(defer_epilogue: Any, asynchronous: Any) -> None:
    if defer_epilogue and not asynchronous:
        raise InvalidValue("defer_epilogue needs an event to wait for; set async_with_compute_stream too")


def _deferred(results: tuple[Any, ...]) -> EventOverlap:
    event: EventOverlap = results[-1]
    others = results[:-1]
    event.register_hook_after_wait(lambda: others)
    return event


class EPBuffer(BufferBase):
    """`ElasticBuffer` under the name and signatures of DeepEP 2.5, with transfers for redundant experts.

    The other arguments are those of `ElasticBuffer`.

    Args:
        lb_allocation_plan_or_num_bytes: A `BufferAllocator`, whose tensors are allocated now. A number of bytes is only
            reported back, as `num_lb_bytes`.
    """

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        lb_allocation_plan_or_num_bytes: Any = 0,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = None,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        self.deterministic, self.allow_hybrid_mode = deterministic, allow_hybrid_mode
        self.prefer_overlap_with_compute, self.explicitly_destroy = prefer_overlap_with_compute, explicitly_destroy
        shape = num_max_tokens_per_rank, hidden, num_topk
        self._open(group, num_bytes, shape, allow_hybrid_mode, allow_multiple_reduction, num_allocated_qps)
        self._lb_storage = torch.zeros(0, dtype=torch.uint8)
        self._take_plan(lb_allocation_plan_or_num_bytes, self._storage_for(lb_allocation_plan_or_num_bytes))

    def resize(self, num_bytes: int, lb_allocation_plan_or_num_bytes: Any = 0) -> None:
        """Finishes the calls in flight, and allocates the buffer anew. Collective, and the host waits.

        Earlier handles and CUDA graphs become void. The old and the new buffer must fit in memory together. If an
        argument is refused on any rank, all ranks raise and nothing changes.

        Args:
            num_bytes: The new size, a positive multiple of 2 MiB.
            lb_allocation_plan_or_num_bytes: A new `BufferAllocator`, or a multiple of 2 MiB. The new plan's tensors
                start with the bytes of the old plan's, as far as those fit.
        """
        old, plan, storage = self._runtime, lb_allocation_plan_or_num_bytes, self._lb_storage

        def settings() -> dict[str, Any]:
            nonlocal storage
            size = aligned_bytes("num_bytes", num_bytes, 1)
            if self.runtime is None or old.exchange.is_asleep:
                raise InvalidValue("the buffer is destroyed or asleep; resize one that is in use")
            if not isinstance(plan, BufferAllocator):
                aligned_bytes("lb_allocation_plan_or_num_bytes", plan, 0)
            elif plan.materialized:
                raise InvalidValue("lb_allocation_plan_or_num_bytes is in use already; make a new BufferAllocator")
            if old.cuda_index >= 0:
                torch.cuda.synchronize(old.device)
            old.exchange.check()
            storage = self._storage_for(plan)
            return {"num_bytes": size}

        self._allocate(old.group, agree(old.group, "resize", settings)["num_bytes"])
        self._take_plan(plan, storage)
        old.close()

    def _storage_for(self, plan: Any) -> Tensor:
        """With no plan nothing can reach the storage, so it holds only the bytes that a later plan may inherit."""
        kept = self._lb_storage
        size = plan.num_bytes if isinstance(plan, BufferAllocator) else len(kept) and min(plan, len(kept))
        storage = torch.zeros(size, dtype=torch.uint8, device=self._runtime.device)
        storage[: len(kept)] = kept[:size]
        return storage

    def _take_plan(self, plan: Any, storage: Tensor) -> None:
        self._lb_storage = storage
        self.num_lb_bytes: int = plan.num_bytes if isinstance(plan, BufferAllocator) else plan
        if isinstance(plan, BufferAllocator):
            plan.materialize(storage)

    @collective("_runtime")
    def dispatch(
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = False,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
    ) -> calls.Dispatched | EventOverlap:
        """Sends each token to the ranks that hold its experts. Collective.

        The shapes, the results and the other arguments are those of `ElasticBuffer.dispatch`.

        Args:
            do_handle_copy: Refused if set.
            defer_epilogue: Returns only an `EventOverlap`, whose first wait returns the other four results. It needs
                `async_with_compute_stream`. With `do_cpu_sync`, the host still waits for the counts in this call.
        """
        with BufferScope(self._runtime, x) as scope:
            _check_deferral(defer_epilogue, async_with_compute_stream)
            if do_handle_copy:
                raise InvalidValue("do_handle_copy is not offered by EPBuffer; drop it")
            scope.num_sms = self._sms(num_sms, handle)
            scope.overlap(async_with_compute_stream, previous_event, allocate_on_comm_stream)
            if num_max_tokens_per_rank is None and handle is None:
                num_max_tokens_per_rank = self.num_max_tokens_per_rank
            routing = calls.Routing(
                topk_idx,
                cumulative_local_expert_recv_stats,
                num_experts,
                num_max_tokens_per_rank,
                expert_alignment,
                do_cpu_sync,
            )
            payload = Payload(x, bool(use_tma_aligned_col_major_sf))
            results = calls.dispatch(scope, payload, topk_weights, routing, handle, do_expand, do_zero_padding, False)
        return _deferred(results) if defer_epilogue else results

    @collective("_runtime")
    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
    ) -> calls.Combined | EventOverlap:
        """Returns each row to the rank that its token came from, and adds up each token's rows. Collective.

        The shapes, the results and the other arguments are those of `ElasticBuffer.combine`.

        Args:
            defer_epilogue: Returns only an `EventOverlap`, whose first wait returns the sums and the weights. It needs
                `async_with_compute_stream`. A `bias` is not read until that wait. Sums start from the bias, so with one
                the whole call takes place there.
        """
        if defer_epilogue and async_with_compute_stream and biases_of(bias):
            event = EventOverlap(getattr(previous_event, "event", previous_event) or EventHandle())
            event.register_hook_after_wait(
                lambda: self.combine(x, handle, topk_weights, bias, num_sms)[:2]  # type: ignore[index]
            )
            return event
        with BufferScope(self._runtime, x) as scope:
            _check_deferral(defer_epilogue, async_with_compute_stream)
            scope.num_sms = self._sms(num_sms, handle)
            scope.overlap(async_with_compute_stream, previous_event, allocate_on_comm_stream)
            results = calls.combine(
                scope, x, handle, topk_weights, bias, self.allow_multiple_reduction, self.num_scaleout_ranks
            )
        return _deferred(results) if defer_epilogue else results

    @collective("_runtime")
    def barrier(self, wait_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True) -> None:
        """The same as `ElasticBuffer.barrier`, with `wait_comm_stream` for its `use_comm_stream`."""
        self._barrier(wait_comm_stream, with_cpu_sync)

    @collective("_runtime")
    def lb_prefetch_weights(
        self,
        redundant_expert_weights: Sequence[Tensor] | Tensor,
        expert_weights: Sequence[Tensor] | Tensor,
        redundancy_mapping: Tensor,
        num_sms: int = 0,
        previous_event: EventHandle | None = None,
    ) -> EventOverlap:
        """Copies experts' weights into the spare slots of ranks on the same node.

        All ranks of the group make this call, not only those of one node. It runs on the communication stream.

        Args:
            redundant_expert_weights: The spare slots to write, `[slots, ...]`, or a list of such tensors. Any
                contiguous tensors of any size will do. They need not come from a `BufferAllocator`.
            expert_weights: This rank's experts, `[local_experts, ...]`, or a list of as many tensors.
            redundancy_mapping: int32 or int64 `[ranks in a node, slots]`. Each slot's expert, counted from the node's
                first, or -1 for none. On a GPU, an id out of range raises in a later call.
            num_sms: Ignored.
            previous_event: The event to start after. By default the call follows the current stream.

        Returns:
            The event to wait for.
        """
        tensors = redundant_expert_weights, expert_weights, redundancy_mapping
        return _redundancy.move(self._runtime, self.num_nvlink_ranks, *tensors, previous_event, adds_back=False)

    @collective("_runtime")
    def lb_reduce_grads(
        self,
        redundant_expert_grads: Tensor,
        expert_grads: Tensor,
        redundancy_mapping: Tensor,
        num_sms: int = 0,
        previous_event: EventHandle | None = None,
    ) -> EventOverlap:
        """Adds the gradients of the spare slots to those of the experts that they copy, in order of rank.

        All ranks of the group make this call. The other arguments are those of `lb_prefetch_weights`.

        Args:
            redundant_expert_grads: `[slots, ...]`, in float32, bfloat16 or float16.
            expert_grads: `[local_experts, ...]`, in the same dtype. The call adds to it in place.

        Returns:
            The event to wait for.
        """
        tensors = redundant_expert_grads, expert_grads, redundancy_mapping
        return _redundancy.move(self._runtime, self.num_nvlink_ranks, *tensors, previous_event, adds_back=True)

    def lb_get_theoretical_num_sms(self) -> int:
        """Returns the same number as `get_theoretical_num_sms`."""
        return self._sms(0, None)
