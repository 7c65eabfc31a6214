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
    """DeepEP's second API, in which one dispatch and one combine serve batches of all sizes.

    Creating a buffer is collective, and fixes no shape. If the ranks do not divide the experts evenly, the first ranks
    hold one more each. Rows always come in a fixed order, so `deterministic` is ignored. So are `num_cpu_bytes`,
    `use_fp8_dispatch`, `sl_idx`, `num_allocated_qps` and the two timeouts.

    Args:
        group: A `torch.distributed` group of any backend, or a `ferry.Group`.
        num_bytes: The buffer's memory, a multiple of 2 MiB that is the same on all ranks. The default comes from
            `get_buffer_size_hint`. The bytes beyond 520 MiB become an arena, as `use_arena` describes.
        num_max_tokens_per_rank: The default for `dispatch`.
        hidden: Used only for the default of `num_bytes`.
        num_topk: Used only for the default of `num_bytes`.
        allow_hybrid_mode: If false, the logical domain is one node, and a combine makes no partial sum for each node.
        allow_multiple_reduction: If false, all of a token's expanded rows are added up on the token's own rank, with
            one rounding. The same on all ranks.
        prefer_overlap_with_compute: A call with `num_sms=0` uses 16 SMs, or 64 if this is false.
        explicitly_destroy: Allows `destroy`.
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
        """Sends each token to the ranks that hold its experts. Collective.

        Args:
            x: `[tokens, hidden]`, or a pair of one-byte rows and their scales, `[tokens, scales]`.
            topk_idx: `[tokens, topk]`, each token's experts. Leave it out with `handle`.
            topk_weights: float32 `[tokens, topk]`. With `handle`, they travel in a second call.
            cumulative_local_expert_recv_stats: int32 `[local_experts]`. The call adds its counts to it.
            num_experts: The number of experts on all ranks together.
            num_max_tokens_per_rank: The most tokens that any rank sends. The default is the constructor's.
            expert_alignment: Rounds each expert's count up to a multiple of this. With `do_expand`, each expert's rows
                start at such a multiple.
            num_sms: The most SMs that the call uses. 0 takes the handle's number, or else the buffer's default.
            num_qps: Ignored.
            previous_event: An `EventHandle` or an `EventOverlap`. The call runs on the communication stream, after it.
            previous_event_before_epilogue: Another event. In Ferry the whole call waits for it.
            async_with_compute_stream: The call runs on the communication stream, and the current stream does not wait
                for it. Wait for the returned event before you use the outputs.
            allocate_on_comm_stream: As in `Buffer.dispatch`.
            handle: That of an earlier dispatch, to send `x` the same way.
            do_handle_copy: Gives the handle its own copy of `topk_idx`.
            do_cpu_sync: By default the host waits for the counts, and the outputs have their exact size. If False, they
                have room for the worst case, and the ids past the rows in use are -1.
            do_expand: Returns a row for each token and local expert, grouped by expert, in place of a row for each
                token.
            do_zero_padding: Needs `do_expand`. Ferry zeroes the gaps between experts even without it.
            use_tma_aligned_col_major_sf: Returns the scales in column-major order.

        Returns:
            A tuple of five.

            - The rows, `[received, hidden]`, or with `do_expand` `[expanded rows, hidden]`. They are paired with their
              scales if `x` was a pair.
            - Their ids, `[received, topk]`, counted from this rank's first expert. Other ranks' experts are -1. With
              `do_expand` this is None.
            - Their weights, float32 `[received, topk]` or `[expanded rows]`. None if none were sent.
            - An `EPHandle`.
            - An `EventOverlap`.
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
        """Returns each row to the rank that its token came from, and adds up each token's rows. Collective.

        The arguments from `num_sms` on are those of `dispatch`.

        Args:
            x: `[received, hidden]`, or `[expanded rows, hidden]` for an expanded handle. An expanded `x` may have any
                number of rows, provided that it has those that the handle names.
            handle: From `dispatch`.
            topk_weights: float32, shaped like those that `dispatch` returned. Each goes back to its token's top-k slot,
                and multiplies nothing. This works with either `allow_multiple_reduction`.
            bias: A tensor of `[tokens, hidden]` that is added to the sums, or a tuple or list of two.

        Returns:
            The sums `[tokens, hidden]`, the weights `[tokens, topk]` or None, and an `EventOverlap`.
        """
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
        """Holds up the current stream until every rank has reached its barrier. Collective.

        The barrier follows this buffer's earlier calls on any stream.

        Args:
            use_comm_stream: It also follows the other work on the communication stream.
            with_cpu_sync: The host waits for the GPU before the barrier, and then for the barrier.
            sequential: Ignored.
        """
        self._barrier(use_comm_stream, with_cpu_sync)

    pp_set_config = pp_send = pp_recv = get_pp_buffer_size_hint = staticmethod(_unsupported.pipeline)
    agrs_set_config = agrs_new_session = create_agrs_session = destroy_agrs_session = staticmethod(
        _unsupported.all_gather
    )
    all_gather = agrs_get_inplace_tensor = staticmethod(_unsupported.all_gather)
    get_agrs_num_max_session_bytes = get_agrs_buffer_size_hint = staticmethod(_unsupported.all_gather)
    engram_write = engram_fetch = get_engram_storage_size_hint = staticmethod(_unsupported.engram)
