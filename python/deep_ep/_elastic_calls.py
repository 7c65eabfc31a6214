"""Dispatch and combine of DeepEP's second API, which `ElasticBuffer` and `EPBuffer` share."""

from typing import Any, NamedTuple

import torch
from ferry._native import MAX_EXPERTS

from deep_ep._errors import InvalidType, InvalidValue
from deep_ep._handle import EPHandle, keep_plan, kept_in
from deep_ep._plan import Plan, combine_unweighted
from deep_ep._scope import ARRIVALS, RECEIVED, ROWS, SCALES, SENT, SUMMARY, TOPK_IDS, TOPK_WEIGHTS, BufferScope
from deep_ep._tensors import Payload, Rows, Tensor, check_readable, count, maybe_view, round_up, shape_of, view
from deep_ep._watched import counting_changes
from deep_ep.utils.event import EventOverlap
from ferry import _native
from ferry._runtime.arrays import bump_versions
from ferry._runtime.runtime import biases_of, experts_on
from ferry.results import COUNTS_AT

Dispatched = tuple[Rows, Tensor | None, Tensor | None, EPHandle, EventOverlap]
Combined = tuple[Tensor, Tensor | None, EventOverlap]


class Routing(NamedTuple):
    """The arguments of `dispatch` that a handle replaces."""

    topk_idx: Any
    statistics: Any
    num_experts: Any
    num_max_tokens_per_rank: Any
    expert_alignment: Any
    do_cpu_sync: Any


def dispatch(
    scope: BufferScope,
    payload: Payload,
    weights: Any,
    routing: Routing,
    handle: EPHandle | None,
    do_expand: Any,
    do_zero_padding: Any,
    do_handle_copy: Any,
) -> Dispatched:
    if do_zero_padding and not do_expand:
        raise InvalidValue("do_zero_padding clears the gaps between experts; set do_expand too, or drop it")
    if not do_expand:
        scope.arena = scope.runtime.arena
    if handle is None:
        return _plan_and_dispatch(scope, payload, weights, routing, bool(do_expand), do_handle_copy)
    return _dispatch_again(scope, payload, weights, routing, bool(do_expand), handle)


def _plan_and_dispatch(
    scope: BufferScope, payload: Payload, weights: Any, routing: Routing, expands: bool, copies_ids: bool
) -> Dispatched:
    runtime, ids = scope.runtime, routing.topk_idx
    tokens, topk = shape_of("topk_idx", ids, "tokens", "topk")
    experts = count("num_experts", routing.num_experts, 1, MAX_EXPERTS)
    most_tokens = count("num_max_tokens_per_rank", routing.num_max_tokens_per_rank)
    alignment = 1 if routing.expert_alignment is None else count("expert_alignment", routing.expert_alignment, 1)
    if tokens > most_tokens:
        raise InvalidValue(
            f"x has {tokens} tokens, and num_max_tokens_per_rank is {most_tokens}; raise that on every rank"
        )
    local = experts_on(runtime.rank, runtime.ranks, experts)
    arrivals = runtime.ranks * most_tokens
    expanded_rows = round_up(arrivals * min(topk, local) + (alignment - 1) * local, alignment)
    syncs = routing.do_cpu_sync is None or routing.do_cpu_sync

    view("topk_idx", ids)  # before a copy is made in its dtype
    with counting_changes():
        source_ends, expert_ends = scope.empty((runtime.ranks,)), scope.empty((local,))
        copy = scope.empty((tokens, topk), ids.dtype)
    extras = _native.RoutingExtras.listed(
        True,
        most_tokens,
        view("", source_ends),
        view("", expert_ends),
        alignment,
        maybe_view("cumulative_local_expert_recv_stats", routing.statistics),
        view("", copy),
    )
    if routing.statistics is not None:
        bump_versions((routing.statistics,))
    layout, align, capacity = ("expert", alignment, expanded_rows) if expands else ("rank", 1, arrivals)
    route, counts = scope.dispatch(
        payload,
        ids,
        weights,
        extras,
        layout=layout,
        align=align,
        capacity=None if syncs else capacity,
        num_experts=experts,
    )

    made = scope.outputs
    metadata = made[ARRIVALS]
    padded_counts = [round_up(each, alignment) for each in counts or ()]
    handle = EPHandle(
        expands,
        experts,
        alignment,
        most_tokens,
        scope.num_sms or 0,
        copy if copies_ids else ids,
        metadata.shape[0],
        sum(padded_counts) if syncs else expanded_rows,
        padded_counts,
        source_ends,
        expert_ends,
        made[SUMMARY][COUNTS_AT : COUNTS_AT + local],
        metadata,
        scope.empty((0,)),
    )
    own_ends = made[SUMMARY][COUNTS_AT + local + 1 :] if expands else expert_ends  # which no caller can change
    keep_plan(handle, Plan(route, made[SENT], made[RECEIVED], metadata, own_ends), copy)
    event = scope.end(*payload.tensors, ids, weights, routing.statistics)
    return payload.received(made[ROWS], made[SCALES]), made[TOPK_IDS], made[TOPK_WEIGHTS], handle, event


def _dispatch_again(
    scope: BufferScope, payload: Payload, weights: Any, routing: Routing, expands: bool, handle: EPHandle
) -> Dispatched:
    kept = kept_in(handle, dispatches=True)
    plan = kept.plan_for_dispatch(handle)
    _check_against(handle, routing)
    if expands and not plan.is_expanded:
        raise InvalidValue("do_expand is set, and handle is from a dispatch without it; use an expanded handle")
    if weights is not None:
        if shape_of("topk_weights", weights, "tokens", "topk") != (plan.route.tokens, plan.route.topk):
            raise InvalidValue(f"topk_weights has shape {list(weights.shape)}; it must be like the handle's topk_idx")
        if weights.dtype != torch.float32:
            raise InvalidType(f"topk_weights has dtype {weights.dtype}; convert it to float32")
        check_readable("topk_weights", weights)
    rows = payload.received(*scope.dispatch_along(payload, kept.route_for(handle, expands)))
    received_weights = ids = None
    if weights is not None:
        received_weights = plan.send_weights(scope, Payload(weights), plan.route.rows if expands else None)
    if not expands:
        scope.make_current()
        local_experts = plan.local_experts()
        ids = scope.empty(local_experts.shape, handle.topk_idx.dtype).copy_(local_experts)
    event = scope.end(*payload.tensors, weights, handle.recv_src_metadata, *plan[1:])
    return rows, ids, received_weights, handle, event


def _check_against(handle: EPHandle, routing: Routing) -> None:
    if routing.topk_idx is not None or routing.statistics is not None or routing.do_cpu_sync:
        raise InvalidValue(
            "topk_idx, do_cpu_sync or cumulative_local_expert_recv_stats is given together with handle; drop it"
        )
    for name in "num_experts", "num_max_tokens_per_rank", "expert_alignment":
        if getattr(routing, name) not in (None, getattr(handle, name)):
            raise InvalidValue(
                f"{name} is {getattr(routing, name)}, and the handle's is {getattr(handle, name)}; drop it"
            )


def combine(
    scope: BufferScope, x: Any, handle: EPHandle, weights: Any, bias: Any, sums_on_each_rank: bool, nodes: int
) -> Combined:
    kept, biases = kept_in(handle, dispatches=False), biases_of(bias)
    plan, expands = kept.plan, bool(handle.do_expand)
    if expands and not plan.is_expanded:
        raise InvalidValue("handle.do_expand is set, and its dispatch did not expand; pass it as dispatch returned it")
    rows = count("the number of rows in x", shape_of("x", x, "rows", "hidden")[0])
    route = kept.route_for(handle, expands)
    if expands:
        # The device checks that the table names no other rows.
        is_alike = weights is None or shape_of("topk_weights", weights, "rows")[0] == rows
        route.rows = rows if is_alike else min(rows, route.rows)
    combined, combined_weights = combine_unweighted(
        scope,
        route,
        x,
        weights,
        biases,
        expands and not sums_on_each_rank,
        node_sums=nodes > 1 and bool(sums_on_each_rank),
    )
    return combined, combined_weights, scope.end(x, weights, handle.recv_src_metadata, *plan[1:], *biases)
