"""The normal mode of DeepEP's first API: a row for each token and rank, through Ferry's rings."""

from typing import Any

import ferry
from deep_ep._config import Config
from deep_ep._errors import InvalidType, InvalidValue
from deep_ep._flight import Flight
from deep_ep._link import LinkedBuffer, collective
from deep_ep._sizes import MOST_EXPERTS
from deep_ep._tensors import (
    Rows,
    Tensor,
    biases_of,
    count,
    like,
    split,
)
from deep_ep.utils.event import EventHandle, EventOverlap

Handle = tuple[Tensor, ...]
Bias = Tensor | tuple[Tensor | None, Tensor | None] | None


class NormalCalls(LinkedBuffer):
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
        link = self._link
        try:
            experts = count("num_experts", num_experts, 1, MOST_EXPERTS)
            if not async_finish and previous_event is None:
                return *link.calls.survey(topk_idx, experts, self._nodes, None), EventOverlap()
            if isinstance(topk_idx, Tensor) and topk_idx.is_cpu:
                event = EventOverlap(EventHandle() if async_finish else None)
                return *link.calls.survey(topk_idx, experts, self._nodes, None), event
            with Flight(link) as flight:
                flight.detour(async_finish, previous_event, allocate_on_comm_stream)
                return *link.calls.survey(topk_idx, experts, self._nodes, flight), flight.land(topk_idx)
        except ferry.Error as error:
            raise link.failure(error, "get_dispatch_layout", is_collective=False) from None

    @collective("_link")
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
        link, sms = self._link, self._sms(config)
        if not link.is_settled:
            link.settle(x)
        values, scales = split(x)
        if (topk_idx is None) != (topk_weights is None) or (handle is not None and topk_idx is not None):
            raise InvalidValue("topk_idx and topk_weights go together, and not with handle; pass both or neither")
        is_plain = not async_finish and previous_event is None
        if handle is not None:
            if is_plain:
                rows, event = link.calls.dispatch_along(values, scales, handle, sms, None), EventOverlap()
            else:
                with Flight(link) as flight:
                    flight.detour(async_finish, previous_event, allocate_on_comm_stream)
                    rows = link.calls.dispatch_along(values, scales, handle, sms, flight)
                    event = flight.land(values, scales, *handle)
            return like(x, *rows), None, None, None, None, event

        alignment = count("expert_alignment", expert_alignment, 1)
        inputs = values, scales, is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights
        settings = count("num_worst_tokens", num_worst_tokens) or None, self._nodes > 1, sms
        if is_plain:
            got, event = link.calls.dispatch(*inputs, *settings, None), EventOverlap()
        else:
            with Flight(link) as flight:
                flight.detour(async_finish, previous_event, allocate_on_comm_stream)
                got, event = link.calls.dispatch(*inputs, *settings, flight), flight.land(*inputs)
        values, scales, ids, weights, counts, handle = got
        if alignment > 1:
            counts = [-(-each // alignment) * alignment for each in counts]
        return like(x, values, scales), ids, weights, counts, handle, event

    @collective("_link")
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
        link, sms, biases = self._link, self._sms(config), biases_of(bias)
        if not link.is_settled:
            link.settle(x)
        if not async_finish and previous_event is None:
            return *link.calls.combine(x, handle, topk_weights, biases, sms, None), EventOverlap()
        with Flight(link) as flight:
            flight.detour(async_finish, previous_event, allocate_on_comm_stream)
            sums = link.calls.combine(x, handle, topk_weights, biases, sms, flight)
            return *sums, flight.land(x, topk_weights, *handle, *biases)

    internode_dispatch = dispatch
    internode_combine = combine

    def _sms(self, config: Any) -> int | None:
        if config is None:
            return self.num_sms or None
        if not isinstance(config, Config):
            raise InvalidType(f"config is a {type(config).__name__}; pass a deep_ep.Config, or None")
        return config.num_sms or None
