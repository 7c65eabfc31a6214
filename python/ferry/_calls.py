"""The arguments of dispatch and combine, and their translation to and from the native library."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict, TypeVar

from ferry import _native
from ferry._arguments import (
    CASTS,
    LAYOUTS,
    NO_CAST,
    OVERFLOWS,
    SCALE_ORDERS,
    choice,
    flag,
    integer,
    optional_integer,
    real,
)
from ferry._arrays import Array, has_gradient, optional_view, output_view, view_of
from ferry._launch import Launch
from ferry._native import Gradients, Output
from ferry.errors import InvalidType, InvalidValue
from ferry.results import Dispatched, Route

Result = TypeVar("Result", covariant=True)

# A list is slow to index with the members of an enum.
_ROWS, _SCALES, _TOPK_IDS, _TOPK_WEIGHTS, _SUMMARY, _SENT, _RECEIVED, *_ = map(int, Output)


class RoutingOptions(TypedDict, total=False):
    layout: Literal["expert", "rank", "padded"]
    """A row for each (token, slot), grouped by local expert (the default); a row for each token; or as "expert",
    with the same room set aside for every expert."""
    align: int
    """Pads each expert's group with zero rows to a multiple of this."""
    capacity: int | None
    """Returns exactly this many rows, so the host does not wait for the counts. In the padded layout it is each
    expert's rows, by default ranks times `max_tokens`."""
    overflow: Literal["error", "drop"]
    """What happens to rows beyond `capacity`."""
    num_experts: int | None
    """For this call, in place of the exchange's."""


class DispatchOptions(RoutingOptions, total=False):
    route: Route | None
    """Sends `x` along an earlier dispatch's route, with no planning and no wait on the host."""
    scales: Array | None
    """[tokens, any] in float32 or int32, which travel with FP8 or uint8 rows."""
    cast: Literal["fp8", "fp8_pow2", "fp8_ue8m0", "mxfp8", "nvfp4"] | None
    """Casts on the way. The first three have a scale for each 128 values: FP32, FP32 powers of two, or packed UE8M0."""
    global_scale: float | Array | None
    """For "nvfp4": a number, or one float32 on the device. By default 1."""
    scale_order: Literal["row", "column"]
    """The memory order of the received scales."""
    out: Array | None
    """Receives the rows, and may have more than are needed."""
    out_scales: Array | None
    """Receives the scales."""
    num_sms: int | None
    """For this call, in place of the exchange's."""


class CombineOptions(TypedDict, total=False):
    bias: Array | Sequence[Array | None] | None
    """[tokens, hidden], or two such, added first."""
    weighted: bool
    """False leaves out the weights, which makes combine the gradient of dispatch."""
    node_sums: bool
    """Across nodes, each node's rows are summed and rounded first. False gives the bits of a single node, and sends
    more over the network."""
    ready: Array | None
    """Padded layout: int32 [local experts], or [local experts, blocks] with `block_rows`. Rows are taken only once
    their signal has reached `ready_threshold`, so the call may start while they are being written."""
    block_rows: int | None
    """The rows of an expert that each signal stands for."""
    ready_threshold: int
    """By default 1."""
    out: Array | None
    """Receives the result."""
    num_sms: int | None
    """For this call, in place of the exchange's."""


_PAYLOAD_OPTIONS = frozenset({"scales", "cast", "global_scale", "scale_order", "out", "out_scales"})
_COMBINE_DEFAULTS = _native.CombineOptions([], True, None, None)


class Call(Protocol[Result]):
    name: str
    first: Array  # outputs are of its kind

    def convert(self, launch: Launch) -> None:
        """Raises for an argument that the native library could not even be shown."""

    def run(self, exchange: _native.Exchange, launch: Launch) -> Result: ...

    def inputs(self) -> list[Any]:
        """Everything whose memory the call uses."""

    def is_given_outputs(self) -> bool: ...


def _check_names(options: Mapping[str, Any], known: frozenset[str]) -> None:
    # Python's own TypeError would leave the peers waiting.
    if not options.keys() <= known:
        unknown = min(options.keys() - known)
        raise InvalidType(f"there is no argument {unknown!r}; the keywords are {', '.join(sorted(known))}")


def _check_route(route: Any) -> Route:
    if not isinstance(route, Route):
        raise InvalidType(f"route is a {type(route).__name__}; pass the .route of what dispatch returned")
    return route


def _first_rows(array: Array, route: Route) -> Array:
    return array[:, : route._native.group_rows] if route.layout == "padded" else array[: route.num_rows]


def biases_in(options: CombineOptions) -> list[Array]:
    bias = options.get("bias")
    if bias is None:
        return []
    return [each for each in (bias if isinstance(bias, (tuple, list)) else [bias]) if each is not None]


class DispatchCall:
    name = "dispatch"
    gradients = int(Gradients.NONE)

    def __init__(self, x: Array, ids: Array | None, weights: Array | None, options: DispatchOptions) -> None:
        self.first = x
        self._ids = ids
        self._weights = weights
        self._options = options

    def convert(self, launch: Launch) -> None:
        options = self._options
        _check_names(options, DispatchOptions.__optional_keys__)
        launch.num_sms = optional_integer("num_sms", options.get("num_sms"))
        launch.gradients = self.gradients
        self._payload = self._convert_payload()
        route = options.get("route")
        self._plan = self._routing() if route is None else self._reused(_check_route(route))

    def _convert_payload(self) -> _native.Payload:
        options, x = self._options, view_of("x", self.first)
        if _PAYLOAD_OPTIONS.isdisjoint(options):  # the host's time is most of a small call
            return _native.Payload(x, None, NO_CAST, False, None, None, None, None)
        global_scale = options.get("global_scale")
        is_number = global_scale is not None and isinstance(global_scale, numbers.Real)
        return _native.Payload(
            x,
            optional_view("scales", options.get("scales")),
            choice("cast", options.get("cast"), CASTS),
            choice("scale_order", options.get("scale_order", "row"), SCALE_ORDERS) == 1,
            output_view("out", options.get("out")),
            output_view("out_scales", options.get("out_scales")),
            real("global_scale", global_scale) if is_number else None,
            None if is_number else optional_view("global_scale", global_scale),
        )

    def _routing(self) -> _native.Routing:
        if self._ids is None:
            raise InvalidValue("topk_ids is missing; pass it, or route= from an earlier dispatch")
        options = self._options
        return _native.Routing(
            view_of("topk_ids", self._ids),
            optional_view("topk_weights", self._weights),
            choice("layout", options.get("layout", "expert"), LAYOUTS),
            integer("align", options.get("align", 1)),
            optional_integer("capacity", options.get("capacity")),
            choice("overflow", options.get("overflow", "error"), OVERFLOWS) == 1,
            optional_integer("num_experts", options.get("num_experts")),
            self._extras(),
        )

    def _extras(self) -> _native.RoutingExtras | None:
        return None

    def _reused(self, route: Route) -> Route:
        given: dict[str, Any] = {"topk_ids": self._ids, "topk_weights": self._weights, **self._options}
        for name in ("topk_ids", "topk_weights", *RoutingOptions.__optional_keys__):
            if given.get(name) is not None and not (name == "layout" and given[name] == route.layout):
                raise InvalidValue(f"{name} is given together with route, which fixes it already; drop one of them")
        return route

    def run(self, exchange: _native.Exchange, launch: Launch) -> Dispatched:
        made = launch.outputs
        out, out_scales = self._options.get("out"), self._options.get("out_scales")
        if out is not None or out_scales is not None:
            launch.will_write(out, out_scales)
        if isinstance(self._plan, Route):
            route = self._plan
            exchange.dispatch_along(self._payload, route._native, launch)
        else:
            native, host_counts = exchange.dispatch(self._payload, self._plan, launch)
            tables = made[_SENT], made[_RECEIVED]
            route = Route(native, tables, made[_SUMMARY], host_counts, launch.output_stream)
            route._weights = made[_TOPK_WEIGHTS]
        scales = made[_SCALES] if out_scales is None else _first_rows(out_scales, route)
        ids, weights = made[_TOPK_IDS], made[_TOPK_WEIGHTS]
        if out is None:
            return Dispatched(made[_ROWS], scales, ids, weights, route)
        # These may have been made before the count was known, with as many rows as `out`.
        rows, ids, weights = (None if each is None else _first_rows(each, route) for each in (out, ids, weights))
        if weights is not None:
            route._weights = weights
        return Dispatched(rows, scales, ids, weights, route)

    def adds_to_load(self, num_experts: int) -> bool:
        return self._ids is not None and self._options.get("num_experts") in (None, num_experts)

    def inputs(self) -> list[Any]:
        return [self.first, self._ids, self._weights, *self._options.values()]

    def is_given_outputs(self) -> bool:
        return self._options.get("out") is not None or self._options.get("out_scales") is not None


class CombineCall:
    name = "combine"

    def __init__(self, rows: Array, route: Route, options: CombineOptions) -> None:
        self.first = rows
        self._route = route
        self._options = options
        self._biases = biases_in(options)

    def has_gradient(self) -> bool:
        return has_gradient(self.first, getattr(self._route, "_link", None), *self._biases)

    def convert(self, launch: Launch) -> None:
        _check_names(self._options, CombineOptions.__optional_keys__)
        route = _check_route(self._route)
        if route._link is not None and route.layout != "rank" and self._options.get("weighted", True):
            optional_view("the dispatch's topk_weights", route._weights)  # their gradient would be lost
        launch.num_sms = optional_integer("num_sms", self._options.get("num_sms"))
        self._rows = view_of("rows", self.first)
        self._native = _COMBINE_DEFAULTS if self._options.keys() <= {"num_sms"} else self._chosen_options()

    def _chosen_options(self) -> _native.CombineOptions:
        return _native.CombineOptions(
            [view_of("bias", bias) for bias in self._biases],
            flag("weighted", self._options.get("weighted", True)),
            output_view("out", self._options.get("out")),
            self._ready_signals(),
            None,
            flag("node_sums", self._options.get("node_sums", True)),
        )

    def _ready_signals(self) -> _native.ReadySignals | None:
        options = self._options
        if options.get("ready") is None:
            if options.get("block_rows") is not None or "ready_threshold" in options:
                raise InvalidValue("block_rows and ready_threshold describe ready; pass that too, or drop them")
            return None
        return _native.ReadySignals(
            view_of("ready", options["ready"]),
            optional_integer("block_rows", options.get("block_rows")),
            integer("ready_threshold", options.get("ready_threshold", 1)),
        )

    def run(self, exchange: _native.Exchange, launch: Launch) -> Array:
        out = self._options.get("out")
        if out is not None:
            launch.will_write(out)
        exchange.combine(self._rows, self._route._native, self._native, launch)
        return launch.outputs[_ROWS] if out is None else out

    def inputs(self) -> list[Any]:
        return [self.first, self._route, *self._biases, self._options.get("out"), self._options.get("ready")]

    def is_given_outputs(self) -> bool:
        return self._options.get("out") is not None
