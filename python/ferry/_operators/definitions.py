"""Dispatch and combine as PyTorch operators, with their shapes and gradients.

Which exchanges a backward pass makes never depends on a rank's rows, so a rank that has none joins them all.
"""

from collections.abc import Sequence
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from ferry import _native
from ferry._native import Gradients, Output
from ferry._operators.library import Collective, shapes_of
from ferry._operators.local_reduce import reduce_locally
from ferry._operators.routes import Held, held_by, hold, new_number
from ferry._runtime.arrays import Shape, check_no_tangent, torch_dtypes, view_of
from ferry._runtime.runtime import Runtime, biases_of, runtimes_by_key
from ferry._runtime.scope import CallScope
from ferry.errors import InvalidValue
from ferry.results import COUNTS_AT, OVERFLOW_AT, Route


class _OperatorScope(CallScope):
    records_inputs = False  # they may be tensors of the compiler's CUDA graphs, which fail if one is recorded

    def __init__(self, runtime: Runtime, gradients: int = 0, extras: Any = None) -> None:
        super().__init__(runtime.cuda_index)
        self.gradients, self.extras = gradients, extras

    def clear_rows(self, device: torch.device) -> None:
        """Rows not in use are zero. Whatever lay there before could be NaN, which a weight's gradient would sum."""

        def cleared(output: int, code: int, shape: Shape, _: Shape) -> tuple[Tensor, int] | None:
            if output != Output.ROWS:
                return None
            rows = torch.zeros(shape, dtype=torch_dtypes()[code], device=device)
            return rows, rows.data_ptr()

        self.supply = cleared


def _run_combine(runtime: Runtime, rows: Tensor, route: Route, options: Any, extras: Any = None) -> Tensor:
    scope = _OperatorScope(runtime, extras=extras)
    return cast(Tensor, runtime.combine(rows, route, biases_of(options.get("bias")), options, scope))


def _combine_with_side(
    runtime: Runtime, rows: Tensor, values: Tensor, route: Route, options: Any
) -> tuple[Tensor, Tensor]:
    """Each row's value goes home too, to its top-k slot in the second result."""
    try:
        values, home = values.contiguous(), values.new_empty((route.num_tokens, route._native.topk))
        extras = _native.CombineExtras(False, view_of("values", values), view_of("home", home), False)
    except Exception as error:
        runtime.refuse(error, "combine")
    return _run_combine(runtime, rows, route, options, extras), home


def _await_peers(runtime: Runtime) -> None:
    """Ranks end their experts at different times. A barrier waits for the last on one SM, and a call on all of its.

    On an H100, this makes a layer with `overlap=True` a quarter quicker. One without it may be 1 to 5% slower.
    """
    runtime.native.barrier(Gradients.ROWS, runtime.stream())


def _runtime(key: str) -> Runtime:
    runtime = runtimes_by_key.get(key)
    if runtime is None:
        raise InvalidValue("the Exchange that this graph was traced with is gone; keep it for as long as the graph")
    return runtime


def _route_on(runtime: Runtime, handle: Tensor, call: str) -> Held:
    try:
        return held_by(handle)
    except InvalidValue as error:
        runtime.refuse(error, call)


@Collective
def number_route() -> Tensor:
    """An input of `dispatch`, so that the same inputs give that the same outputs."""
    return new_number()


@shapes_of(number_route)
def _() -> Tensor:
    return torch.empty(1, dtype=torch.int64, device="cpu")


@Collective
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
    reduces_locally: bool,
) -> list[Tensor]:
    """Returns the rows, their weights and ids (empty where there are none), the summary and the route's handle.

    They are one list, because Inductor finds an unknown size only in the first output of an ordered operator.
    """
    runtime = _runtime(exchange)
    routing = {"layout": layout, "align": align, "capacity": capacity, "overflow": overflow}
    options = {**routing, "num_experts": num_experts, "num_sms": num_sms}
    gradients = Gradients.ROWS_AND_WEIGHTS if trains_weights else Gradients.ROWS if trains else Gradients.NONE
    scope = _OperatorScope(runtime, gradients, _native.RoutingExtras.with_arrivals() if reduces_locally else None)
    if trains and capacity is not None:
        scope.clear_rows(x.device)
    with torch.no_grad():
        got = runtime.dispatch(x, topk_ids, topk_weights, options, scope)
        slots = _slots_of_rows(runtime, topk_ids, options) if trains_weights and layout == "padded" else None
    got.route._weights = None
    got.route._summary[OVERFLOW_AT + 1 : COUNTS_AT].zero_()  # a gap that nothing writes
    weights = x.new_empty(0, dtype=torch.float32) if got.topk_weights is None else got.topk_weights
    ids = topk_ids.new_empty(0) if got.topk_ids is None else got.topk_ids
    held = Held(runtime, got.route, slots, scope.outputs[Output.ARRIVALS])
    return [got.rows, weights, ids, got.route._summary, hold(number, held)]


def _slots_of_rows(runtime: Runtime, ids: Tensor, options: Any) -> Tensor:
    """A padded combine carries no side values, so the backward pass must know each row's top-k slot."""
    numbers = torch.arange(ids.shape[1], dtype=torch.float32, device=ids.device).expand(ids.shape)
    again = runtime.dispatch(numbers[:, :1], ids, numbers, options, _OperatorScope(runtime))
    if options["num_experts"] in (None, runtime.num_experts):
        torch.as_tensor(runtime.expert_load(), device=ids.device).sub_(again.counts)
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
        _runtime(ctx.exchange).refuse(error, call)
    try:
        return ctx.saved_tensors
    except RuntimeError as error:
        if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
            raise  # from a checkpoint's recomputation, whose own calls have told the peers
        _runtime(ctx.exchange).refuse(error, call)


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
    sums = combine(rows, None, None, None, None, route, ctx.exchange, ctx.tokens, False, True, ctx.num_sms, True, None)
    return cast(Tensor, sums)


dispatch.register_autograd(_dispatch_gradients, setup_context=_remember_dispatch)


@Collective
def dispatch_backward(
    rows: Tensor, weights: Tensor, route: Tensor, exchange: str, tokens: int, topk: int, num_sms: int | None
) -> tuple[Tensor, Tensor]:
    """Sums the rows' gradients at their tokens, and returns each weight's to its top-k slot."""
    runtime = _runtime(exchange)
    held = _route_on(runtime, route, "combine")
    options = {"weighted": False, "num_sms": num_sms}
    with torch.no_grad():
        if held.arrivals is not None:
            # Side values would have the rows staged, so they go with one column, in a call of their own.
            sums, by_token = reduce_locally(runtime, rows, held.route, held.arrivals)
            _await_peers(runtime)
            x = _run_combine(runtime, sums, by_token, options)
            return x, _combine_with_side(runtime, rows[:, :1], weights, held.route, options)[1]
        _await_peers(runtime)
        if held.slots is None:
            return _combine_with_side(runtime, rows, weights, held.route, options)
        in_own_column = torch.where(
            held.slots[..., None] == torch.arange(topk, device=rows.device), weights[..., None], 0
        )
        x, topk_weights = (_run_combine(runtime, each, held.route, options) for each in (rows, in_own_column))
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
    _runtime(ctx.exchange).refuse(InvalidValue(problem), "dispatch")


dispatch_backward.register_autograd(_refuse_second_derivative, setup_context=_remember_exchange)


@Collective
def dispatch_along(
    x: Tensor, route: Tensor, exchange: str, shape: Sequence[int], num_sms: int | None, trains: bool
) -> Tensor:
    """`shape` is that of the route's rows, less their width."""
    runtime = _runtime(exchange)
    plan = _route_on(runtime, route, "dispatch").route
    scope = _OperatorScope(runtime, Gradients.ROWS if trains else Gradients.NONE)
    if trains and plan._host_counts is None:
        scope.clear_rows(x.device)
    with torch.no_grad():
        return cast(Tensor, runtime.dispatch(x, None, None, {"route": plan, "num_sms": num_sms}, scope).rows)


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


@Collective
def combine(
    rows: Tensor,
    weights: Tensor | None,
    bias: Tensor | None,
    second_bias: Tensor | None,
    edge: Tensor | None,
    route: Tensor,
    exchange: str,
    tokens: int,
    weighted: bool,
    node_sums: bool,
    num_sms: int | None,
    trains: bool,
    out_dtype: torch.dtype | None,
) -> Tensor:
    """`weights` are those that `dispatch` returned. The sum takes the route's own copy; these take the gradient.

    `edge` is those too, even if empty. It leads the backward pass there even if `rows` were made from nothing.
    """
    runtime = _runtime(exchange)
    held = _route_on(runtime, route, "combine")
    options: Any = {"bias": (bias, second_bias), "weighted": weighted, "node_sums": node_sums, "num_sms": num_sms}
    options["out_dtype"] = out_dtype
    with torch.no_grad():
        plan = held.route
        if held.arrivals is not None and not weighted:
            rows, plan = reduce_locally(runtime, rows, plan, held.arrivals)
        if trains:
            _await_peers(runtime)
        return _run_combine(runtime, rows, plan, options)


@shapes_of(combine)
def _(
    rows: Tensor,
    weights: Tensor | None,
    bias: Tensor | None,
    second_bias: Tensor | None,
    edge: Tensor | None,
    route: Tensor,
    exchange: str,
    tokens: int,
    weighted: bool,
    node_sums: bool,
    num_sms: int | None,
    trains: bool,
    out_dtype: torch.dtype | None,
) -> Tensor:
    return rows.new_empty((tokens, rows.shape[-1]), dtype=out_dtype)


def _remember_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weights, _, _, edge, route, exchange, _, weighted, _, num_sms, *_ = inputs
    ctx.dtype, ctx.shape, ctx.edge_shape = rows.dtype, rows.shape[:-1], None if edge is None else edge.shape
    factors = weights if weighted else None
    _remember(ctx, exchange, route, num_sms, factors, rows if factors is not None and factors.requires_grad else None)


def _combine_gradients(ctx: Any, sums: Tensor) -> tuple[Tensor | None, ...]:
    route, weights, rows = _recall(ctx, "dispatch", sums)
    sums = sums.to(ctx.dtype)
    arrived = dispatch_along(sums, route, ctx.exchange, ctx.shape, ctx.num_sms, True)
    dots = None if rows is None else _dot_each_row(arrived, rows)
    if weights is not None:
        # In place, the product is made in FP32 and needs no memory.
        factors = weights[..., None]
        arrived = (arrived * factors).to(sums.dtype) if torch.is_grad_enabled() else arrived.mul_(factors)
    biases = [sums if is_needed else None for is_needed in ctx.needs_input_grad[2:4]]
    # With no gradient at all, the dispatch's turn would come on the CPU's thread, out of order with the GPU's.
    edge = sums.new_zeros(ctx.edge_shape, dtype=torch.float32) if ctx.needs_input_grad[4] else None
    return arrived, dots, *biases, edge, *[None] * 8


def _dot_each_row(first: Tensor, second: Tensor) -> Tensor:
    if first.dtype == torch.float16:  # a scaled loss would overflow the products
        first = first.float()
    return (first * second).sum(-1, dtype=torch.float32)


combine.register_autograd(_combine_gradients, setup_context=_remember_combine)
