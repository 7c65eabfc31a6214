"""`Exchange.dispatch` and `combine`, where they have gradients or are being compiled."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ferry._operators import definitions
from ferry._operators.library import has_saved_tensor_hooks
from ferry._operators.routes import GraphRoute, graph_route
from ferry._runtime.arguments import CHOICES, dtype_code
from ferry._runtime.arrays import has_gradient, torch_dtypes
from ferry._runtime.runtime import Runtime, biases_of, experts_on
from ferry._runtime.streams import keep_for
from ferry.errors import InvalidValue
from ferry.events import Event
from ferry.results import Dispatched, Route

_ROUTING = ("layout", "align", "capacity", "overflow", "num_experts")
_INTEGERS = ("align", "capacity", "num_experts", "num_sms")
_DISPATCH_OPTIONS = (*_ROUTING, "route", "num_sms", "scale_order")
_COMBINE_OPTIONS = ("bias", "weighted", "node_sums", "num_sms", "out_dtype")
_ABSENT_IF_NONE = ("scales", "cast", "global_scale", "out", "out_scales", "ready", "block_rows")
_LAYOUTS = ("expert", "rank", "padded")  # an operator cannot return the source layout's views
_HALVES = (torch.bfloat16, torch.float16)

_outside_graph: Any = torch.compiler.disable


def dispatch(runtime: Runtime, x: Any, ids: Any, weights: Any, options: Any) -> Dispatched:
    if _is_autocast(weights) and weights.dtype in _HALVES:
        weights = weights.float()
    if not torch.compiler.is_compiling():
        return _checked_dispatch(runtime, x, ids, weights, options)
    if _can_trace_dispatch(x, ids, weights, options):
        return _dispatch(runtime, x, ids, weights, options)
    got: Dispatched = _outside_graph(_checked_dispatch)(runtime, x, ids, weights, options)
    return got


def combine(runtime: Runtime, rows: Any, route: Any, options: Any) -> Any:
    biases = biases_of(options.get("bias"))
    if _is_autocast(rows):
        biases = [each.to(rows.dtype) if _is_autocast(each) else each for each in biases]
    options = {**options, "bias": biases}
    if not torch.compiler.is_compiling():
        return _checked_combine(runtime, rows, route, options)
    if _can_trace_combine(rows, route, options):
        return _combine(runtime, rows, route, options)
    return _outside_graph(_checked_combine)(runtime, rows, route, options)


def round_trip_in_arena(
    runtime: Runtime, x: Tensor, ids: Any, weights: Tensor, compute: Callable[[Dispatched], Tensor]
) -> Tensor:
    """Dispatch, `compute` and an unweighted combine, with the combines of both passes as in `local_reduce`."""
    if not torch.compiler.is_compiling():
        x, weights = _resolved(x), _resolved(weights)
        _check_dispatch(runtime, x, ids, weights, {})
    got = _dispatch(runtime, x, _tensor(ids), weights, {}, reduces_locally=True)
    assert isinstance(got.route, GraphRoute)
    out: Tensor = _combine(runtime, compute(got), got.route, {"bias": (), "weighted": False})
    return out


def run_async(
    runtime: Runtime, name: str, arguments: tuple[Any, ...], inputs: list[Any], after: Any
) -> tuple[Any, Event]:
    """Runs an operator on the communication stream, where autograd then runs its backward pass too."""
    if torch.compiler.is_compiling():
        later: tuple[Any, Event] = _outside_graph(run_async)(runtime, name, arguments, inputs, after)
        return later
    call: Callable[..., Any] = dispatch if name == "dispatch" else combine
    if runtime.cuda_index < 0:
        return call(runtime, *arguments), Event()
    # Checkpointing recomputes on the stream of the first node that needs a saved tensor, and tells no other stream.
    with runtime.communication_stream(name, after).as_current(inputs, after, not has_saved_tensor_hooks()) as event:
        got = call(runtime, *arguments)
        outputs = [got]
        if isinstance(got, Dispatched):
            outputs = [got.rows, got.scales, got.topk_ids, got.topk_weights, got.route._weights, got.route._summary]
        event._outputs.extend(each for each in outputs if each is not None)
    return got, event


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
        and options.get("layout", "expert") in _LAYOUTS
        and options.get("overflow", "error") in CHOICES["overflow"]
        and options.get("align", 1) is not None
        and (options.get("capacity") is None or options["capacity"] >= 0)
    )


def _can_trace_combine(rows: Any, route: Any, options: Any) -> bool:
    return (
        isinstance(route, GraphRoute)
        and all(isinstance(each, Tensor) for each in (rows, *options["bias"]))
        and rows.dim() == len(route._shape) + 1
        and len(options["bias"]) <= 2
        and isinstance(options.get("out_dtype"), torch.dtype | None)
        and not _others(options, _COMBINE_OPTIONS)
        and _has_plain_integers(options)
        and all(isinstance(options.get(name, True), bool) for name in ("weighted", "node_sums"))
    )


def _check(
    runtime: Runtime, call: str, inputs: list[Any], options: Mapping[str, Any], known: Iterable[str]
) -> dict[str, Any]:
    """Refuses, so that the peers hear of it, what the operator's schema would reject on this rank alone.

    It also keeps the inputs for the current stream, which the operator does not.
    """
    if others := _others(options, known):
        cure = f"leave out {others[0]}, or call under torch.no_grad()"
        problem = f"{others[0]} has no gradient, and an input requires one; {cure}"
        runtime.refuse(InvalidValue(problem), call)
    layouts = [
        options.get("layout"),
        *(each.layout for each in (*inputs, options.get("route")) if isinstance(each, Route)),
    ]
    if "source" in layouts:
        problem = 'layout="source" has no gradient, and an input requires one; call under torch.no_grad()'
        runtime.refuse(InvalidValue(f'{problem}, or use layout="rank"'), call)
    if not isinstance(inputs[0], Tensor):
        runtime.refuse(InvalidValue("an input requires gradients, and the rows are NumPy's; pass a tensor"), call)
    if runtime.cuda_index >= 0:
        keep_for(runtime.stream(), runtime.cuda_index, [*inputs, options.get("route")])
    numbers = {name: operator.index(options[name]) for name in _INTEGERS if options.get(name) is not None}
    return {**options, **numbers}


def _check_dispatch(runtime: Runtime, x: Any, ids: Any, weights: Any, options: Any) -> dict[str, Any]:
    with torch.no_grad():
        runtime.check_dispatch(x, ids, weights, options)
    return _check(runtime, "dispatch", [x, ids, weights], options, _DISPATCH_OPTIONS)


def _tensor(array: Any) -> Any:
    return torch.from_numpy(array.copy()) if isinstance(array, np.ndarray) else array


def _resolved(array: Any) -> Any:
    """An operator takes a lazily negated tensor, as PyTorch's own do."""
    return array.resolve_neg() if isinstance(array, Tensor) and array.is_neg() else array


def _checked_dispatch(runtime: Runtime, x: Any, ids: Any, weights: Any, options: Any) -> Dispatched:
    if not has_gradient(x, weights):
        return runtime.dispatch(x, ids, weights, options)
    x, weights = _resolved(x), _resolved(weights)
    options = _check_dispatch(runtime, x, ids, weights, options)
    if options.get("route") is not None:
        options["route"] = graph_route(runtime, options["route"])
    return _dispatch(runtime, x, _tensor(ids), _tensor(weights), options)


def _checked_combine(runtime: Runtime, rows: Any, route: Any, options: Any) -> Any:
    if not has_gradient(rows, getattr(route, "_edge", None), *options["bias"]):
        return runtime.combine(rows, route, options["bias"], options)
    rows, options = _resolved(rows), {**options, "bias": [*map(_resolved, options["bias"])]}
    with torch.no_grad():
        runtime.check_combine(rows, route, options["bias"], options)
    options = _check(runtime, "combine", [rows, route, *options["bias"]], options, _COMBINE_OPTIONS)
    if len(options["bias"]) > 2 or not all(isinstance(each, Tensor) for each in options["bias"]):
        runtime.refuse(InvalidValue("bias must be one or two tensors where an input requires gradients"), "combine")
    if _applies_weights(route, options) and _has_overwritten_weights(route):
        problem = "the dispatch's topk_weights were changed in place, and the gradient needs them; change a copy"
        runtime.refuse(InvalidValue(problem), "combine")
    if options.get("out_dtype") is not None:
        options["out_dtype"] = torch_dtypes()[dtype_code("out_dtype", options["out_dtype"])]
    return _combine(runtime, rows, graph_route(runtime, route), options)


def _applies_weights(route: Route, options: Mapping[str, Any]) -> bool:
    return bool(options.get("weighted", True)) and route.layout != "rank"


def _has_overwritten_weights(route: Route) -> bool:
    """A plain dispatch spares the copy, and gives its caller the weights that the route keeps."""
    weights = route._weights
    if isinstance(route, GraphRoute) or not isinstance(weights, Tensor) or weights.is_inference():
        return False
    return weights._version > 0


def _seats(runtime: Runtime, num_experts: int | None) -> int:
    if num_experts is None or num_experts == runtime.num_experts:
        return runtime.seats
    return max(0, experts_on(runtime.rank, runtime.ranks, num_experts))


def _dispatch(
    runtime: Runtime, x: Tensor, ids: Any, weights: Tensor | None, options: Any, reduces_locally: bool = False
) -> Dispatched:
    route, num_sms = options.get("route"), options.get("num_sms")
    trains_weights = torch.is_grad_enabled() and weights is not None and weights.requires_grad
    trains = trains_weights or (torch.is_grad_enabled() and x.requires_grad)
    if route is not None:
        rows = definitions.dispatch_along(x, route._handle, runtime.key, route._shape, num_sms, trains)
        return Dispatched(rows, None, None, None, route.with_edge_to(rows) if trains else route)

    layout, capacity, num_experts = options.get("layout", "expert"), options.get("capacity"), options.get("num_experts")
    if layout == "padded" and capacity is None:
        capacity = runtime.ranks * runtime.max_tokens
    rows, row_weights, row_ids, summary, handle = definitions.dispatch(
        x,
        weights,
        ids,
        definitions.number_route(),
        runtime.key,
        _seats(runtime, num_experts),
        layout,
        options.get("align", 1),
        capacity,
        options.get("overflow", "error"),
        num_experts,
        num_sms,
        trains,
        trains_weights,
        reduces_locally,
    )
    # An operator's outputs all require gradients if one input does.
    kept = None if weights is None else row_weights if trains_weights else row_weights.detach()
    shape = tuple(rows.shape[:-1])
    route = GraphRoute(handle, kept, row_weights, summary, layout, x.shape[0], shape, capacity is None)
    given = None if kept is None else kept.clone()  # the caller may change these in place
    return Dispatched(rows, None, row_ids if layout == "rank" else None, given, route)


def _combine(runtime: Runtime, rows: Tensor, route: GraphRoute, options: Any) -> Any:
    bias, second_bias = [*options["bias"], None, None][:2]
    return definitions.combine(
        rows,
        route._weights if _applies_weights(route, options) else None,
        bias,
        second_bias,
        route._edge_for_all if rows.requires_grad else route._edge,
        route._handle,
        runtime.key,
        route.num_tokens,
        bool(options.get("weighted", True)),
        bool(options.get("node_sums", True)),
        options.get("num_sms"),
        has_gradient(rows, route._edge, bias, second_bias),
        options.get("out_dtype"),
    )
