"""The normal mode of DeepEP's first API: a row for each token and rank, through Ferry's rings."""

from typing import Any

import torch

import ferry
from deep_ep._config import NODE_RANKS, Config, nodes_of
from deep_ep._errors import InvalidType, InvalidValue, translated
from deep_ep._flight import RECEIVED, ROW_TOKENS, ROWS, SCALES, SENT, TOPK_IDS, TOPK_WEIGHTS, Flight, Shape
from deep_ep._link import Link, collective
from deep_ep._sizes import MOST_EXPERTS
from deep_ep._tensors import (
    INT32,
    RANK_LAYOUT,
    Payload,
    Rows,
    Tensor,
    biases_of,
    count,
    experts_on,
    maybe_view,
    shape_of,
    view,
)
from deep_ep.utils.event import EventOverlap
from ferry import _native

Handle = tuple[Tensor, ...]
Bias = Tensor | tuple[Tensor | None, Tensor | None] | None


class NormalCalls:
    """A handle is only tensors. Fields 1 and 2 are the route's tables, and the first one's shape has its settings."""

    num_sms: int = 20

    _link: Link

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
            tokens, _ = shape_of("topk_idx", topk_idx, "tokens", "topk")
            ids, experts = view("topk_idx", topk_idx), count("num_experts", num_experts, 1, MOST_EXPERTS)
        except ferry.Error as error:
            raise translated(link.named(error, "get_dispatch_layout")) from None
        with Flight(link, "get_dispatch_layout") as flight:
            flight.has_begun = True
            if topk_idx.is_cpu:
                flight.device = topk_idx.device
            flight.detour(async_finish, previous_event, allocate_on_comm_stream)
            nodes = nodes_of(link.ranks)
            per_node = flight.empty((nodes,)) if nodes > 1 else None
            per_rank, per_expert = flight.empty((link.ranks,)), flight.empty((experts,))
            in_rank = flight.empty((tokens, link.ranks), torch.bool)
            link.native.survey(
                ids, view("", in_rank), view("", per_rank), view("", per_expert), maybe_view("", per_node), flight
            )
            return per_rank, per_node, per_expert, in_rank, flight.land((topk_idx,))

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
        with Flight(self._link, "dispatch", x) as flight:
            flight.num_sms = self._sms(config)
            payload = Payload(x)
            if (topk_idx is None) != (topk_weights is None) or (handle is not None and topk_idx is not None):
                raise InvalidValue("topk_idx and topk_weights go together, and not with handle; pass both or neither")
            flight.detour(async_finish, previous_event, allocate_on_comm_stream)
            if handle is not None:
                rows = payload.received(*flight.dispatch_along(payload.native, self._route_of(handle)))
                return rows, None, None, None, None, flight.land((*payload.tensors, handle[1], handle[2]))

            alignment = count("expert_alignment", expert_alignment, 1)
            capacity = count("num_worst_tokens", num_worst_tokens) or None
            counts, handle = self._plan_and_dispatch(
                flight, payload, is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights, capacity
            )
            if alignment > 1:
                counts = [-(-each // alignment) * alignment for each in counts]
            made = flight.outputs
            event = flight.land((*payload.tensors, is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights))
            return payload.received(made[ROWS], made[SCALES]), made[TOPK_IDS], made[TOPK_WEIGHTS], counts, handle, event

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
        with Flight(self._link, "combine", x) as flight:
            flight.num_sms = self._sms(config)
            route, biases = self._route_of(handle), biases_of(bias)
            flight.detour(async_finish, previous_event, allocate_on_comm_stream)
            weights = extras = None
            if topk_weights is not None:
                weights = flight.empty(
                    (route.tokens, shape_of("topk_weights", topk_weights, "rows", "topk")[1]), torch.float32
                )
            if weights is not None or len(handle) == 10:
                extras = _native.CombineExtras.unweighted(
                    False,
                    NODE_RANKS if len(handle) == 10 else 0,
                    maybe_view("topk_weights", topk_weights),
                    maybe_view("", weights),
                    False,
                )
            options = _native.CombineOptions([view("bias", each) for each in biases], False, None, None, extras)
            combined = flight.combine(view("x", x), route, options)
            return combined, weights, flight.land((x, topk_weights, handle[1], handle[2], *biases))

    internode_dispatch = dispatch
    internode_combine = combine

    def _sms(self, config: Any) -> int | None:
        if config is None:
            return self.num_sms or None
        if not isinstance(config, Config):
            raise InvalidType(f"config is a {type(config).__name__}; pass a deep_ep.Config, or None")
        return config.num_sms or None

    def _plan_and_dispatch(
        self,
        flight: Flight,
        payload: Payload,
        in_rank: Any,
        per_expert: Any,
        ids: Any,
        weights: Any,
        capacity: int | None,
    ) -> tuple[list[int], Handle]:
        link = self._link
        ranks, index = link.ranks, link.cuda_index
        tokens, _ = shape_of("is_token_in_rank", in_rank, "tokens", "ranks")
        (experts,) = shape_of("num_tokens_per_expert", per_expert, "experts")
        topk = 0 if ids is None else shape_of("topk_idx", ids, "tokens", "topk")[1]
        if (rows := shape_of("x", payload.tensors[0], "tokens", "hidden")[0]) != tokens:
            raise InvalidValue(f"is_token_in_rank has {tokens} rows and x has {rows}; give both a row for each token")

        def with_settings(output: int, shape: Shape) -> Shape:
            return (-(-shape[0] // (experts * (topk + 1))), experts, topk + 1) if output == SENT else shape

        flight.reshape = with_settings
        if nodes_of(ranks) > 1:
            prefix_sums, token_rows = flight.empty((ranks,)), None
            source_ends = view("", prefix_sums)
        else:
            prefix_sums, token_rows = flight.empty((ranks, ranks)), flight.empty((tokens, ranks))
            source_ends = prefix_sums.data_ptr() + 4 * link.rank, INT32, index, (ranks,), (ranks,)
        extras = _native.RoutingExtras.by_ranks(
            view("is_token_in_rank", in_rank),
            view("num_tokens_per_expert", per_expert),
            source_ends,
            maybe_view("", token_rows),
            True,
        )
        id_view = (0, INT32, index, (tokens, 0), (0, 1)) if ids is None else view("topk_idx", ids)
        routing = _native.Routing(
            id_view, maybe_view("topk_weights", weights), RANK_LAYOUT, 1, capacity, False, experts, extras
        )
        counts = flight.dispatch(payload.native, routing)[1] or []
        sent, received, row_tokens = flight.outputs[SENT], flight.outputs[RECEIVED], flight.outputs[ROW_TOKENS]
        if token_rows is None:
            unused = prefix_sums[:0]
            return counts, (in_rank, sent, received, unused, unused, unused, prefix_sums, row_tokens, unused, unused)
        return counts, (prefix_sums, sent, received, row_tokens, in_rank, token_rows)

    def _route_of(self, handle: Any) -> _native.Route:
        link = self._link
        try:
            in_rank, row_tokens = (handle[0], handle[7]) if len(handle) == 10 else (handle[4], handle[3])
            (tokens, ranks), (rows,), (_, experts, topk) = in_rank.shape, row_tokens.shape, handle[1].shape
        except (AttributeError, IndexError, TypeError, ValueError):
            raise InvalidType("handle is not one of a normal dispatch; pass what dispatch returned") from None
        local = experts_on(link.rank, link.ranks, experts)
        tables = view("handle[1]", handle[1]), view("handle[2]", handle[2])
        return _native.Route.by_ranks(link.rank, ranks, experts, local, topk - 1, tokens, rows, *tables)
