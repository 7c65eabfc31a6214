"""Dispatch and combine as PyTorch operators, with their shapes and gradients.

Which exchanges a backward pass makes never depends on a rank's rows, so a rank that has none joins them all.
"""

from collections.abc import Sequence
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from ferry import _native
from ferry._arrays import check_no_tangent, view_of
from ferry._calls import CombineCall, DispatchCall, DispatchOptions
from ferry._launch import Launch
from ferry._native import Gradients
from ferry.errors import InvalidValue
from ferry.exchange import Exchange, exchanges_by_key
from ferry.results import COUNTS_AT, OVERFLOW_AT, Route
from ferry.torch._library import collective, shapes_of
from ferry.torch._presums import ListingDispatch, await_peers, combine_presummed
from ferry.torch._routes import Held, held_by, hold, new_number


class _ClearingDispatch(DispatchCall):
    """Rows not in use are zero. Whatever lay there before could be NaN, which a weight's gradient would sum."""

    def convert(self, launch: Launch) -> None:
        super().convert(launch)
        launch.clear_rows()


class _CombineWithSide(CombineCall):
    """Unweighted. Each row's value goes home too, to its top-k slot in `home`."""

    def __init__(self, rows: Tensor, values: Tensor, route: Route, num_sms: int | None) -> None:
        super().__init__(rows, route, {"weighted": False, "num_sms": num_sms})
        self._values = values

    def convert(self, launch: Launch) -> None:
        super().convert(launch)
        self._values = self._values.contiguous()
        self.home = self._values.new_empty((self._route.num_tokens, self._route._native.topk))
        extras = _native.CombineExtras(False, view_of("values", self._values), view_of("home", self.home), False)
        self._native = _native.CombineOptions([], False, None, None, extras)


def _exchange(key: str) -> Exchange:
    ep = exchanges_by_key.get(key)
    if ep is None:
        raise InvalidValue("the Exchange that this graph was traced with is gone; keep it for as long as the graph")
    return ep


def _route_on(ep: Exchange, handle: Tensor, call: str) -> Held:
    try:
        return held_by(handle)
    except InvalidValue as error:
        ep._refuse(error, call)


@collective("number_route")
def number_route() -> Tensor:
    """An input of `dispatch`, so that the same inputs give that the same outputs."""
    return new_number()


@shapes_of(number_route)
def _() -> Tensor:
    return torch.empty(1, dtype=torch.int64, device="cpu")


@collective("dispatch")
def dispatch(
    x: Tensor,
    topk_weights: Tensor | None,
    topk_ids: Tensor,
    number: Tensor,
    exchange: str,
    seats: int,
    layout: str,
    align: int,
    capacity: int | None,
    overflow: str,
    num_experts: int | None,
    num_sms: int | None,
    trains: bool,
    trains_weights: bool,
    presums: bool,
) -> list[Tensor]:
    """Returns the rows, their weights and ids (empty where there are none), the summary and the route's handle.

    They are one list, because Inductor finds an unknown size only in the first output of an ordered operator.
    """
    ep = _exchange(exchange)
    routing = {"layout": layout, "align": align, "capacity": capacity, "overflow": overflow}
    options = cast(DispatchOptions, {**routing, "num_experts": num_experts, "num_sms": num_sms})
    kind = ListingDispatch if presums else _ClearingDispatch if trains and capacity is not None else DispatchCall
    call = kind(x, topk_ids, topk_weights, options)
    call.gradients = Gradients.ROWS_AND_WEIGHTS if trains_weights else Gradients.ROWS if trains else Gradients.NONE
    with torch.no_grad():
        got = ep._run_as_operator(call)
        slots = _slots_of_rows(ep, topk_ids, options) if trains_weights and layout == "padded" else None
    got.route._weights = None
    got.route._summary[OVERFLOW_AT + 1 : COUNTS_AT].zero_()  # a gap that nothing writes
    weights = x.new_empty(0, dtype=torch.float32) if got.topk_weights is None else got.topk_weights
    ids = topk_ids.new_empty(0) if got.topk_ids is None else got.topk_ids
    held = Held(ep, got.route, slots, call.places if isinstance(call, ListingDispatch) else None)
    return [got.rows, weights, ids, got.route._summary, hold(number, held)]


def _slots_of_rows(ep: Exchange, ids: Tensor, options: DispatchOptions) -> Tensor:
    """A padded combine carries no side values, so the backward pass must know each row's top-k slot."""
    numbers = torch.arange(ids.shape[1], dtype=torch.float32, device=ids.device).expand(ids.shape)
    again = ep._run_as_operator(DispatchCall(numbers[:, :1], ids, numbers, options))
    if options["num_experts"] in (None, ep.num_experts):
        torch.as_tensor(ep.expert_load, device=ids.device).sub_(again.counts)
    return cast(Tensor, again.topk_weights)


@shapes_of(dispatch)
def _(
    x: Tensor,
    topk_weights: Tensor | None,
    topk_ids: Tensor,
    number: Tensor,
    exchange: str,
    seats: int,
    layout: str,
    align: int,
    capacity: int | None,
    *_: Any,
) -> list[Tensor]:
    count: Any = torch.library.get_ctx().new_dynamic_size() if capacity is None else capacity
    rows = (seats, count) if layout == "padded" else (count,)
    slots = (count, topk_ids.shape[-1]) if layout == "rank" else rows
    return [
        x.new_empty((*rows, x.shape[-1])),
        x.new_empty((0,) if topk_weights is None else slots, dtype=torch.float32),
        topk_ids.new_empty(slots if layout == "rank" else (0,)),
        x.new_empty(COUNTS_AT + 2 * seats + 1, dtype=torch.int32),
        torch.empty_like(number),
    ]


def _remember(ctx: Any, exchange: str, handle: Tensor, num_sms: int | None, *saved: Tensor | None) -> None:
    # Checkpointing recomputes from the first use of a saved tensor to the last save, and so alike on all ranks.
    ctx.save_for_backward(handle, *saved)
    ctx.handle = handle  # a saved-tensor hook may keep only a copy
    ctx.exchange, ctx.num_sms = exchange, num_sms


def _recall(ctx: Any, call: str, *gradients: Tensor) -> Any:
    """The saved tensors. If this rank's backward pass cannot make `call`, its peers are told."""
    try:
        for gradient in gradients:
            check_no_tangent("a gradient", gradient)
    except InvalidValue as error:
        _exchange(ctx.exchange)._refuse(error, call)
    try:
        return ctx.saved_tensors
    except RuntimeError as error:
        if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
            raise  # from a checkpoint's recomputation, whose own calls have told the peers
        _exchange(ctx.exchange)._refuse(error, call)


def _remember_dispatch(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _, _, ids, _, exchange, *_, num_sms, _, ctx.trains_weights, _ = inputs
    ctx.tokens, ctx.topk = ids.shape[0], ids.shape[-1]
    _remember(ctx, exchange, output[-1], num_sms)


def _dispatch_gradients(ctx: Any, outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
    rows, weights, *_ = outputs
    (route,) = _recall(ctx, "combine", rows, weights)
    if ctx.trains_weights:
        x, topk_weights = dispatch_backward(rows, weights, route, ctx.exchange, ctx.tokens, ctx.topk, ctx.num_sms)
    else:
        x, topk_weights = _sum_at_home(ctx, rows, route), None
    return x, topk_weights, *[None] * 13


def _sum_at_home(ctx: Any, rows: Tensor, route: Tensor) -> Tensor:
    sums = combine(rows, None, None, None, None, route, ctx.exchange, ctx.tokens, False, True, ctx.num_sms, True)
    return cast(Tensor, sums)


dispatch.register_autograd(_dispatch_gradients, setup_context=_remember_dispatch)


@collective("dispatch_backward")
def dispatch_backward(
    rows: Tensor, weights: Tensor, route: Tensor, exchange: str, tokens: int, topk: int, num_sms: int | None
) -> tuple[Tensor, Tensor]:
    """Sums the rows' gradients at their tokens, and returns each weight's to its top-k slot."""
    ep = _exchange(exchange)
    held = _route_on(ep, route, "combine")
    with torch.no_grad():
        if held.places is not None:
            # Side values would have the rows staged, so they go with one column, in a call of their own.
            options = {"weighted": False, "num_sms": num_sms}
            x = combine_presummed(ep, rows, held.route, held.places, options, awaits_peers=True)
            call = _CombineWithSide(rows[:, :1], weights, held.route, num_sms)
            ep._run_as_operator(call)
            return x, call.home
        await_peers(ep)
        if held.slots is None:
            call = _CombineWithSide(rows, weights, held.route, num_sms)
            return ep._run_as_operator(call), call.home
        in_own_column = torch.where(
            held.slots[..., None] == torch.arange(topk, device=rows.device), weights[..., None], 0
        )
        x, topk_weights = (
            ep._run_as_operator(CombineCall(each, held.route, {"weighted": False, "num_sms": num_sms}))
            for each in (rows, in_own_column)
        )
    return x, topk_weights


@shapes_of(dispatch_backward)
def _(
    rows: Tensor, weights: Tensor, route: Tensor, exchange: str, tokens: int, topk: int, num_sms: int | None
) -> tuple[Tensor, Tensor]:
    return rows.new_empty((tokens, rows.shape[-1])), weights.new_empty((tokens, topk))


def _remember_exchange(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.exchange = inputs[3]


def _refuse_second_derivative(ctx: Any, *_: Tensor) -> NoReturn:
    problem = "topk_weights requires gradients, so the dispatch has no second derivative; detach the weights"
    _exchange(ctx.exchange)._refuse(InvalidValue(problem), "dispatch")


dispatch_backward.register_autograd(_refuse_second_derivative, setup_context=_remember_exchange)


@collective("dispatch_along")
def dispatch_along(
    x: Tensor, route: Tensor, exchange: str, shape: Sequence[int], num_sms: int | None, trains: bool
) -> Tensor:
    """`shape` is that of the route's rows, less their width."""
    ep = _exchange(exchange)
    plan = _route_on(ep, route, "dispatch").route
    kind = _ClearingDispatch if trains and plan._host_counts is None else DispatchCall
    call = kind(x, None, None, {"route": plan, "num_sms": num_sms})
    call.gradients = Gradients.ROWS if trains else Gradients.NONE
    with torch.no_grad():
        return cast(Tensor, ep._run_as_operator(call).rows)


@shapes_of(dispatch_along)
def _(x: Tensor, route: Tensor, exchange: str, shape: Sequence[int], num_sms: int | None, trains: bool) -> Tensor:
    return x.new_empty((*shape, x.shape[-1]))


def _remember_dispatch_along(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, route, exchange, _, num_sms, _ = inputs
    ctx.tokens = x.shape[0]
    _remember(ctx, exchange, route, num_sms)


def _dispatch_along_gradients(ctx: Any, rows: Tensor) -> tuple[Tensor | None, ...]:
    return _sum_at_home(ctx, rows, *_recall(ctx, "combine", rows)), *[None] * 5


dispatch_along.register_autograd(_dispatch_along_gradients, setup_context=_remember_dispatch_along)


@collective("combine")
def combine(
    rows: Tensor,
    weights: Tensor | None,
    bias: Tensor | None,
    second_bias: Tensor | None,
    link: Tensor | None,
    route: Tensor,
    exchange: str,
    tokens: int,
    weighted: bool,
    node_sums: bool,
    num_sms: int | None,
    trains: bool,
) -> Tensor:
    """`weights` are those that `dispatch` returned. The sum takes the route's own copy; these take the gradient.

    `link` is those too, even if empty. It leads the backward pass there even if `rows` were made from nothing.
    """
    ep = _exchange(exchange)
    held = _route_on(ep, route, "combine")
    options: Any = {"bias": (bias, second_bias), "weighted": weighted, "node_sums": node_sums, "num_sms": num_sms}
    with torch.no_grad():
        if held.places is not None and not weighted:
            return combine_presummed(ep, rows, held.route, held.places, options, awaits_peers=trains)
        if trains:
            await_peers(ep)
        return cast(Tensor, ep._run_as_operator(CombineCall(rows, held.route, options)))


@shapes_of(combine)
def _(
    rows: Tensor,
    weights: Tensor | None,
    bias: Tensor | None,
    second_bias: Tensor | None,
    link: Tensor | None,
    route: Tensor,
    exchange: str,
    tokens: int,
    *_: Any,
) -> Tensor:
    return rows.new_empty((tokens, rows.shape[-1]))


def _remember_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weights, _, _, link, route, exchange, _, weighted, _, num_sms, _ = inputs
    ctx.shape, ctx.link_shape = rows.shape[:-1], None if link is None else link.shape
    factors = weights if weighted else None
    _remember(ctx, exchange, route, num_sms, factors, rows if factors is not None and factors.requires_grad else None)


def _combine_gradients(ctx: Any, sums: Tensor) -> tuple[Tensor | None, ...]:
    route, weights, rows = _recall(ctx, "dispatch", sums)
    arrived = dispatch_along(sums, route, ctx.exchange, ctx.shape, ctx.num_sms, True)
    dots = None if rows is None else _dot_each_row(arrived, rows)
    if weights is not None:
        # In place, the product is made in FP32 and needs no memory.
        factors = weights[..., None]
        arrived = (arrived * factors).to(sums.dtype) if torch.is_grad_enabled() else arrived.mul_(factors)
    biases = [sums if is_needed else None for is_needed in ctx.needs_input_grad[2:4]]
    # With no gradient at all, the dispatch's turn would come on the CPU's thread, out of order with the GPU's.
    link = sums.new_zeros(ctx.link_shape, dtype=torch.float32) if ctx.needs_input_grad[4] else None
    return arrived, dots, *biases, link, *[None] * 7


def _dot_each_row(first: Tensor, second: Tensor) -> Tensor:
    if first.dtype == torch.float16:  # a scaled loss would overflow the products
        first = first.float()
    return (first * second).sum(-1, dtype=torch.float32)


combine.register_autograd(_combine_gradients, setup_context=_remember_combine)
