"""The normal mode of DeepEP's first API: a row for each token and rank, through Ferry's rings."""

from typing import Any

from ferry._native import MAX_EXPERTS

import ferry
from deep_ep._buffer_runtime import BufferWithRuntime, collective
from deep_ep._config import Config
from deep_ep._errors import InvalidType, InvalidValue
from deep_ep._scope import BufferScope
from deep_ep._tensors import Rows, Tensor, count, like, split
from deep_ep.utils.event import EventHandle, EventOverlap
from ferry._runtime.runtime import biases_of

Handle = tuple[Tensor, ...]
Bias = Tensor | tuple[Tensor | None, Tensor | None] | None


class NormalCalls(BufferWithRuntime):
    """A handle is only tensors. Fields 1 and 2 are the route's tables."""

    num_sms: int = 20

    _nodes: int

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Works out where this rank's tokens go, in the form that `dispatch` takes. It is not collective.

        Args:
            topk_idx: `[tokens, topk]`, each token's experts.
            num_experts: The number of experts on all ranks together.
            previous_event: As in `dispatch`.
            async_finish: As in `dispatch`.
            allocate_on_comm_stream: As in `dispatch`.

        Returns:
            A tuple of five.

            - `num_tokens_per_rank`, int32 `[ranks]`.
            - `num_tokens_per_rdma_rank`, int32 `[ranks / 8]` if the ranks are a multiple of 8 above 8, or else None.
            - `num_tokens_per_expert`, int32 `[num_experts]`.
            - `is_token_in_rank`, bool `[tokens, ranks]`.
            - An `EventOverlap`.
        """
        runtime = self._runtime
        try:
            experts = count("num_experts", num_experts, 1, MAX_EXPERTS)
            if not async_finish and previous_event is None:
                return *runtime.calls.survey(topk_idx, experts, self._nodes, None), EventOverlap()
            if isinstance(topk_idx, Tensor) and topk_idx.is_cpu:
                event = EventOverlap(EventHandle() if async_finish else None)
                return *runtime.calls.survey(topk_idx, experts, self._nodes, None), event
            with BufferScope(runtime) as scope:
                scope.overlap(async_finish, previous_event, allocate_on_comm_stream)
                return *runtime.calls.survey(topk_idx, experts, self._nodes, scope), scope.end(topk_idx)
        except ferry.Error as error:
            raise runtime.failure(error, "get_dispatch_layout", is_collective=False) from None

    @collective("_runtime")
    def dispatch(
        self,
        x: Rows,
        handle: Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Handle | None, EventOverlap]:
        """Sends one copy of each token to every rank that it chose. Collective.

        Rows arrive ordered by source rank, then by token. `internode_dispatch` is the same call.

        The handle holds only tensors, so a copy of it works too, on any `Buffer` of the group. It has ten fields if the
        ranks are a multiple of 8 above 8, and otherwise six. The fields of DeepEP's queues hold Ferry's route, or
        nothing. In a handle of six fields, only this rank's column of `rank_prefix_matrix` is written and read, and a
        combine does not read `is_token_in_rank`.

        Do not change the handle. A small kernel checks the values that a call would read, and the call fails on all
        ranks if one has changed. On a GPU, a later call raises that error.

        Args:
            x: `[tokens, hidden]`, or a pair of one-byte rows and their scales, `[tokens, scales]`. The three-tensor
                form of DeepEP's hybrid branch is refused.
            handle: That of an earlier dispatch, to send `x` the same way. Leave out the routing arguments then.
            num_tokens_per_rank: Ignored.
            num_tokens_per_rdma_rank: Ignored.
            is_token_in_rank: bool `[tokens, ranks]`, from `get_dispatch_layout`. A token may go to at most 32 ranks.
            num_tokens_per_expert: int32 `[num_experts]`, from `get_dispatch_layout`.
            topk_idx: `[tokens, topk]`. Pass both this and `topk_weights`, or neither.
            topk_weights: float32 `[tokens, topk]`.
            expert_alignment: Rounds each returned count up to a multiple of this.
            num_worst_tokens: If not 0, the outputs have this many rows, and the host does not wait for the counts.
            config: Limits the SMs. The default limit is that of `set_num_sms`.
            previous_event: The call runs on the communication stream, after this event.
            async_finish: The call runs on the communication stream, and the current stream does not wait for it. Wait
                for the returned event before you use the outputs.
            allocate_on_comm_stream: The outputs belong to the communication stream. `previous_event` implies this, and
                a call that runs on the current stream ignores it.

        Returns:
            A tuple of six. With `handle`, the middle four are None.

            - The rows, `[received, hidden]`, paired with their scales if `x` was a pair.
            - Their ids, `[received, topk]`, counted from this rank's first expert. Other ranks' experts are -1.
            - Their weights, float32 `[received, topk]`. The ids and weights are None if none were sent.
            - A list of the number of tokens for each local expert. It is empty with `num_worst_tokens`.
            - The handle, for `combine`.
            - An `EventOverlap`.

        Raises:
            Overflow: More than `num_worst_tokens` rows came. On a GPU, a later call raises this.
        """
        runtime, sms = self._runtime, self._sms(config)
        if not runtime.is_settled:
            runtime.settle(x)
        values, scales = split(x)
        if (topk_idx is None) != (topk_weights is None) or (handle is not None and topk_idx is not None):
            raise InvalidValue("topk_idx and topk_weights go together, and not with handle; pass both or neither")
        is_plain = not async_finish and previous_event is None
        if handle is not None:
            if is_plain:
                rows, event = runtime.calls.dispatch_along(values, scales, handle, sms, None), EventOverlap()
            else:
                with BufferScope(runtime) as scope:
                    scope.overlap(async_finish, previous_event, allocate_on_comm_stream)
                    rows = runtime.calls.dispatch_along(values, scales, handle, sms, scope)
                    event = scope.end(values, scales, *handle)
            return like(x, *rows), None, None, None, None, event

        alignment = count("expert_alignment", expert_alignment, 1)
        inputs = values, scales, is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights
        settings = count("num_worst_tokens", num_worst_tokens) or None, self._nodes > 1, sms
        if is_plain:
            got, event = runtime.calls.dispatch(*inputs, *settings, None), EventOverlap()
        else:
            with BufferScope(runtime) as scope:
                scope.overlap(async_finish, previous_event, allocate_on_comm_stream)
                got, event = runtime.calls.dispatch(*inputs, *settings, scope), scope.end(*inputs)
        values, scales, ids, weights, counts, handle = got
        if alignment > 1:
            counts = [-(-each // alignment) * alignment for each in counts]
        return like(x, values, scales), ids, weights, counts, handle, event

    @collective("_runtime")
    def combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Returns each row to the rank that its token came from, and adds up each token's rows. Collective.

        With a handle of ten fields, the sum is rounded once for each 8 ranks. `internode_combine` is the same call.

        Args:
            x: `[received, hidden]`, in the order of the dispatch. Ferry takes float16 and float32 as well as bfloat16.
            handle: From `dispatch`.
            topk_weights: float32 `[received, topk]`. These are added up like the rows. They do not multiply them.
            bias: One or two tensors of `[tokens, hidden]` that are added to the sums.
            config: As in `dispatch`.
            previous_event: As in `dispatch`.
            async_finish: As in `dispatch`.
            allocate_on_comm_stream: As in `dispatch`.

        Returns:
            The sums `[tokens, hidden]`, the summed weights `[tokens, topk]` or None, and an `EventOverlap`.
        """
        runtime, sms, biases = self._runtime, self._sms(config), biases_of(bias)
        if not runtime.is_settled:
            runtime.settle(x)
        if not async_finish and previous_event is None:
            return *runtime.calls.combine(x, handle, topk_weights, biases, sms, None), EventOverlap()
        with BufferScope(runtime) as scope:
            scope.overlap(async_finish, previous_event, allocate_on_comm_stream)
            sums = runtime.calls.combine(x, handle, topk_weights, biases, sms, scope)
            return *sums, scope.end(x, topk_weights, *handle, *biases)

    internode_dispatch = dispatch
    internode_combine = combine

    def _sms(self, config: Any) -> int | None:
        if config is None:
            return self.num_sms or None
        if not isinstance(config, Config):
            raise InvalidType(f"config is a {type(config).__name__}; pass a deep_ep.Config, or None")
        return config.num_sms or None
