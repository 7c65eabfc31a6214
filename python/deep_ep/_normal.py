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
        """Counts this rank's tokens for each rank, node and expert, and marks each token's ranks. Not collective."""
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
        """Sends each token to the ranks that `is_token_in_rank` names, or along an earlier dispatch's `handle`.

        Returns the rows, their local ids and weights, a count for each local expert, a handle and an event.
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
        """Sums each token's rows at its home. `topk_weights` multiplies nothing: it is summed in the same way."""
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
