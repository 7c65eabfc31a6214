"""`Exchange.dispatch` and `combine`, where they have gradients or are being compiled."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ferry._arguments import LAYOUTS, OVERFLOWS
from ferry._arrays import has_gradient
from ferry._calls import Call, CombineCall, DispatchCall, biases_in
from ferry._streams import current_stream, keep_for
from ferry.errors import Error, InvalidValue
from ferry.events import CommunicationStream, Event
from ferry.exchange import Exchange
from ferry.results import Dispatched, Route
from ferry.torch import _operators
from ferry.torch._routes import GraphRoute, graph_route

_ROUTING = ("layout", "align", "capacity", "overflow", "num_experts")
_INTEGERS = ("align", "capacity", "num_experts", "num_sms")
_DISPATCH_OPTIONS = (*_ROUTING, "route", "num_sms", "scale_order")
_COMBINE_OPTIONS = ("bias", "weighted", "node_sums", "num_sms")
_ABSENT_IF_NONE = ("scales", "cast", "global_scale", "out", "out_scales", "ready", "block_rows")
_HALVES = (torch.bfloat16, torch.float16)

_outside_graph: Any = torch.compiler.disable


def dispatch(ep: Exchange, x: Any, ids: Any, weights: Any, options: Any) -> Dispatched:
    if _is_autocast(weights) and weights.dtype in _HALVES:
        weights = weights.float()
    if not torch.compiler.is_compiling():
        return _checked_dispatch(ep, x, ids, weights, options)
    if _can_trace_dispatch(x, ids, weights, options):
        return _dispatch(ep, x, ids, weights, options)
    got: Dispatched = _outside_graph(_checked_dispatch)(ep, x, ids, weights, options)
    return got


def combine(ep: Exchange, rows: Any, route: Any, options: Any) -> Any:
    biases = biases_in(options)
    if _is_autocast(rows):
        biases = [each.to(rows.dtype) if _is_autocast(each) else each for each in biases]
    options = {**options, "bias": biases}
    if not torch.compiler.is_compiling():
        return _checked_combine(ep, rows, route, options)
    if _can_trace_combine(rows, route, options):
        return _combine(ep, rows, route, options)
    return _outside_graph(_checked_combine)(ep, rows, route, options)


def presummed_trip(
    ep: Exchange, x: Tensor, ids: Any, weights: Tensor, compute: Callable[[Dispatched], Tensor]
) -> Tensor:
    """Dispatch, `compute` and an unweighted combine, with the combines of both passes as in `_presums`."""
    if not torch.compiler.is_compiling():
        x, weights = _resolved(x), _resolved(weights)
        _check(ep, DispatchCall(x, ids, weights, {}), {}, ())
    got = _dispatch(ep, x, _tensor(ids), weights, {}, presums=True)
    assert isinstance(got.route, GraphRoute)
    out: Tensor = _combine(ep, compute(got), got.route, {"bias": (), "weighted": False})
    return out


def beside(ep: Exchange, call: DispatchCall | CombineCall, after: Any) -> tuple[Any, Event]:
    """Runs an operator on the communication stream, where autograd then runs its backward pass too."""
    if torch.compiler.is_compiling():
        later: tuple[Any, Event] = _outside_graph(beside)(ep, call, after)
        return later

    def run() -> Any:
        if isinstance(call, DispatchCall):
            return dispatch(ep, call.first, call._ids, call._weights, call._options)
        return combine(ep, call.first, call._route, call._options)

    if ep._cuda_index < 0:
        return run(), Event()
    try:
        CommunicationStream.check_after(after)
    except Error as error:
        ep._refuse(error, call.name)
    route = call._route if isinstance(call, CombineCall) else None
    inputs = [*call.inputs(), getattr(route, "_weights", None)]
    # Checkpointing recomputes on the stream of the first node that needs a saved tensor, and tells no other stream.
    overlaps = torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    with ep._communication_stream().as_current(after, inputs, overlaps) as (event, outputs):
        result = run()
        if isinstance(result, Dispatched):
            outputs += [result.rows, result.scales, result.topk_ids, result.topk_weights]
            outputs += [result.route._weights, result.route._summary]
        else:
            outputs.append(result)
    return result, event


def _is_autocast(value: Any) -> bool:
    is_real = isinstance(value, Tensor) and value.is_floating_point()
    return is_real and (value.is_cuda or value.is_cpu) and torch.is_autocast_enabled(value.device.type)


def _others(options: Mapping[str, Any], known: Iterable[str]) -> list[str]:
    return [name for name in options if name not in known and not (name in _ABSENT_IF_NONE and options[name] is None)]


def _has_plain_integers(options: Mapping[str, Any]) -> bool:
    return all(options.get(name) is None or isinstance(options[name], (int, torch.SymInt)) for name in _INTEGERS)


def _can_trace_dispatch(x: Any, ids: Any, weights: Any, options: Any) -> bool:
    """Anything else leaves the graph, and is run or refused as it would be outside one."""
    if not isinstance(x, Tensor) or x.dim() != 2 or _others(options, _DISPATCH_OPTIONS):
        return False
    if not _has_plain_integers(options):
        return False
    route = options.get("route")
    if route is not None:
        fixed = [name for name in _ROUTING if options.get(name) is not None]
        if not isinstance(route, GraphRoute) or ids is not None or weights is not None:
            return False
        return not fixed or (fixed == ["layout"] and options["layout"] == route.layout)
    return (
        isinstance(ids, Tensor)
        and ids.dim() == 2
        and (weights is None or isinstance(weights, Tensor))
        and options.get("layout", "expert") in LAYOUTS
        and options.get("overflow", "error") in OVERFLOWS
        and options.get("align", 1) is not None
        and (options.get("capacity") is None or options["capacity"] >= 0)
    )


def _can_trace_combine(rows: Any, route: Any, options: Any) -> bool:
    return (
        isinstance(route, GraphRoute)
        and all(isinstance(each, Tensor) for each in (rows, *options["bias"]))
        and rows.dim() == len(route._shape) + 1
        and len(options["bias"]) <= 2
        and not _others(options, _COMBINE_OPTIONS)
        and _has_plain_integers(options)
        and all(isinstance(options.get(name, True), bool) for name in ("weighted", "node_sums"))
    )


def _check(ep: Exchange, call: Call[Any], options: Mapping[str, Any], known: Iterable[str]) -> dict[str, Any]:
    """Refuses, so that the peers hear of it, what the operator's schema would reject on this rank alone.

    It also keeps the inputs for the current stream, which the operator does not.
    """
    with torch.no_grad():
        ep._prepare(call)
    if others := _others(options, known):
        problem = f"{others[0]} has no gradient, and an input requires one; drop it, or call under torch.no_grad()"
        ep._refuse(InvalidValue(problem), call.name)
    if not isinstance(call.first, Tensor):
        ep._refuse(InvalidValue("an input requires gradients, and the rows are NumPy's; pass a tensor"), call.name)
    if ep._cuda_index >= 0:
        keep_for(current_stream(ep._cuda_index), ep._cuda_index, call.inputs())
    numbers = {name: operator.index(options[name]) for name in _INTEGERS if options.get(name) is not None}
    return {**options, **numbers}


def _tensor(array: Any) -> Any:
    return torch.from_numpy(array.copy()) if isinstance(array, np.ndarray) else array


def _resolved(array: Any) -> Any:
    """An operator takes a lazily negated tensor, as PyTorch's own do."""
    return array.resolve_neg() if isinstance(array, Tensor) and array.is_neg() else array


def _checked_dispatch(ep: Exchange, x: Any, ids: Any, weights: Any, options: Any) -> Dispatched:
    if not has_gradient(x, weights):
        return ep._run(DispatchCall(x, ids, weights, options))
    x, weights = _resolved(x), _resolved(weights)
    options = _check(ep, DispatchCall(x, ids, weights, options), options, _DISPATCH_OPTIONS)
    if options.get("route") is not None:
        options["route"] = graph_route(ep, options["route"])
    return _dispatch(ep, x, _tensor(ids), _tensor(weights), options)


def _checked_combine(ep: Exchange, rows: Any, route: Any, options: Any) -> Any:
    call = CombineCall(rows, route, options)
    if not call.has_gradient():
        return ep._run(call)
    rows, options = _resolved(rows), {**options, "bias": [*map(_resolved, options["bias"])]}
    options = _check(ep, CombineCall(rows, route, options), options, _COMBINE_OPTIONS)
    if len(options["bias"]) > 2 or not all(isinstance(each, Tensor) for each in options["bias"]):
        ep._refuse(InvalidValue("bias must be one or two tensors where an input requires gradients"), call.name)
    if _applies_weights(route, options) and _has_overwritten_weights(route):
        problem = "the dispatch's topk_weights were changed in place, and the gradient needs them; change a copy"
        ep._refuse(InvalidValue(problem), call.name)
    return _combine(ep, rows, graph_route(ep, route), options)


def _applies_weights(route: Route, options: Mapping[str, Any]) -> bool:
    return bool(options.get("weighted", True)) and route.layout != "rank"


def _has_overwritten_weights(route: Route) -> bool:
    """A plain dispatch spares the copy, and gives its caller the weights that the route keeps."""
    weights = route._weights
    if isinstance(route, GraphRoute) or not isinstance(weights, Tensor) or weights.is_inference():
        return False
    return weights._version > 0


def _seats(ep: Exchange, num_experts: int | None) -> int:
    if num_experts is None or num_experts == ep.num_experts:
        return ep._seats
    return max(0, num_experts // ep.group.size + (ep.group.rank < num_experts % ep.group.size))


def _dispatch(
    ep: Exchange, x: Tensor, ids: Any, weights: Tensor | None, options: Any, presums: bool = False
) -> Dispatched:
    route, num_sms = options.get("route"), options.get("num_sms")
    trains_weights = torch.is_grad_enabled() and weights is not None and weights.requires_grad
    trains = trains_weights or (torch.is_grad_enabled() and x.requires_grad)
    if route is not None:
        rows = _operators.dispatch_along(x, route._handle, ep._key, route._shape, num_sms, trains)
        return Dispatched(rows, None, None, None, route.linked_to(rows) if trains else route)

    layout, capacity, num_experts = options.get("layout", "expert"), options.get("capacity"), options.get("num_experts")
    if layout == "padded" and capacity is None:
        capacity = ep.group.size * ep.max_tokens
    rows, row_weights, row_ids, summary, handle = _operators.dispatch(
        x,
        weights,
        ids,
        _operators.number_route(),
        ep._key,
        _seats(ep, num_experts),
        layout,
        options.get("align", 1),
        capacity,
        options.get("overflow", "error"),
        num_experts,
        num_sms,
        trains,
        trains_weights,
        presums,
    )
    # An operator's outputs all require gradients if one input does.
    kept = None if weights is None else row_weights if trains_weights else row_weights.detach()
    shape = tuple(rows.shape[:-1])
    route = GraphRoute(handle, kept, row_weights, summary, layout, x.shape[0], shape, capacity is None)
    given = None if kept is None else kept.clone()  # the caller may change these in place
    return Dispatched(rows, None, row_ids if layout == "rank" else None, given, route)


def _combine(ep: Exchange, rows: Tensor, route: GraphRoute, options: Any) -> Any:
    bias, second_bias = [*options["bias"], None, None][:2]
    return _operators.combine(
        rows,
        route._weights if _applies_weights(route, options) else None,
        bias,
        second_bias,
        route._link_for_all if rows.requires_grad else route._link,
        route._handle,
        ep._key,
        route.num_tokens,
        bool(options.get("weighted", True)),
        bool(options.get("node_sums", True)),
        options.get("num_sms"),
        has_gradient(rows, route._link, bias, second_bias),
    )
