"""`ElasticBuffer`, DeepEP's second API."""

from typing import Any

from deep_ep import _elastic_calls as calls
from deep_ep import _unsupported
from deep_ep._buffer_runtime import collective
from deep_ep._handle import EPHandle
from deep_ep._scope import BufferScope
from deep_ep._tensors import Payload, Rows, Tensor
from deep_ep.buffers.base import BufferBase
from deep_ep.utils.event import EventHandle

__all__ = ["EPHandle", "ElasticBuffer"]


class ElasticBuffer(BufferBase):
    """One rank's end of an expert-parallel exchange. Construction is collective, and fixes no shape.

    Args:
        group: A `torch.distributed` group of any backend.
        num_bytes: By default `get_buffer_size_hint` of `num_max_tokens_per_rank`, `hidden` and `num_topk`.
        num_max_tokens_per_rank: The default of `dispatch`.
        allow_multiple_reduction: False sums all of a token's expanded rows at its home, with one rounding.
        explicitly_destroy: Allows `destroy`.

    The other arguments change nothing. Rows always come in the order of `deterministic`.
    """

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        self.deterministic, self.allow_hybrid_mode = deterministic, allow_hybrid_mode
        self.prefer_overlap_with_compute, self.explicitly_destroy = prefer_overlap_with_compute, explicitly_destroy
        shape = num_max_tokens_per_rank, hidden, num_topk
        self._open(group, num_bytes, shape, allow_hybrid_mode, allow_multiple_reduction, num_allocated_qps)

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
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> calls.Dispatched:
        """Sends each token to its experts' ranks, or along an earlier dispatch's `handle`.

        Returns a row for each token, or with `do_expand` for each token and local expert; then their local ids and
        weights, a handle and an event. Gaps between experts are always zeros.
        """
        with BufferScope(self._runtime, x) as scope:
            scope.num_sms = self._sms(num_sms, handle)
            scope.overlap(async_with_compute_stream, previous_event, allocate_on_comm_stream)
            if previous_event_before_epilogue is not None:
                scope.follow("previous_event_before_epilogue", previous_event_before_epilogue)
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
            return calls.dispatch(
                scope, payload, topk_weights, routing, handle, do_expand, do_zero_padding, do_handle_copy
            )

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
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> calls.Combined:
        """Sums each token's rows at its home. `topk_weights` multiplies nothing: each goes back to its slot."""
        with BufferScope(self._runtime, x) as scope:
            scope.num_sms = self._sms(num_sms, handle)
            scope.overlap(async_with_compute_stream, previous_event, allocate_on_comm_stream)
            if previous_event_before_epilogue is not None:
                scope.follow("previous_event_before_epilogue", previous_event_before_epilogue)
            return calls.combine(
                scope, x, handle, topk_weights, bias, self.allow_multiple_reduction, self.num_scaleout_ranks
            )

    @collective("_runtime")
    def barrier(self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True) -> None:
        """Holds up the current stream until every rank has reached its barrier and ended its earlier calls."""
        self._barrier(use_comm_stream, with_cpu_sync)

    pp_set_config = pp_send = pp_recv = get_pp_buffer_size_hint = staticmethod(_unsupported.pipeline)
    agrs_set_config = agrs_new_session = create_agrs_session = destroy_agrs_session = staticmethod(
        _unsupported.all_gather
    )
    all_gather = agrs_get_inplace_tensor = staticmethod(_unsupported.all_gather)
    get_agrs_num_max_session_bytes = get_agrs_buffer_size_hint = staticmethod(_unsupported.all_gather)
    engram_write = engram_fetch = get_engram_storage_size_hint = staticmethod(_unsupported.engram)
