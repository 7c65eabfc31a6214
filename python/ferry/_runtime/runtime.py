"""The one way from an `Exchange`, or from an operator, to the native dispatch and combine."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np

from ferry import _native
from ferry._runtime.arena import Arena
from ferry._runtime.arguments import dtype_code, integer
from ferry._runtime.arrays import Array, SharedVersion, bump_versions, view_of
from ferry._runtime.lifetime import close_with
from ferry._runtime.scope import Adapters, CallScope
from ferry._runtime.streams import current_stream
from ferry._runtime.views import WindowViews
from ferry.errors import Error, InvalidType, InvalidValue
from ferry.events import Event
from ferry.hooks import Hook
from ferry.options import RoutingOptions
from ferry.results import Dispatched, Route

if TYPE_CHECKING:
    from ferry._runtime.async_calls import CommunicationStream

Result = TypeVar("Result")

# An operator takes no objects, so it names its runtime by a key.
runtimes_by_key: weakref.WeakValueDictionary[str, Runtime] = weakref.WeakValueDictionary()
_keys = itertools.count()


def named(error: Error, rank: int, call: str) -> Error:
    return type(error)(f"rank {rank}, {call}: {error}", [rank])


def experts_on(rank: int, ranks: int, experts: int) -> int:
    """Where they are dealt in consecutive blocks."""
    return experts // ranks + (rank < experts % ranks)


def biases_of(bias: Any) -> list[Array]:
    if bias is None:
        return []
    return [each for each in bias if each is not None] if isinstance(bias, (tuple, list)) else [bias]


def _native_of(route: Any) -> _native.Route:
    if not isinstance(route, Route):
        raise InvalidType(f"route is a {type(route).__name__}; pass the .route of what dispatch returned")
    return route._native


def _combined_route(route: Any, options: Any) -> _native.Route:
    native = _native_of(route)
    is_weighted = options.get("weighted", True) and route.layout != "rank"
    if is_weighted and route._edge is not None and route._weights is not None:
        view_of("the dispatch's topk_weights", route._weights)  # their gradient would be lost
    return native


def _dispatch_along(
    adapter: _native.TensorAdapter, x: Array, ids: Any, weights: Any, options: Any
) -> _native.DispatchCall:
    route, given = options["route"], {"topk_ids": ids, "topk_weights": weights, **options}
    native = _native_of(route)
    for name in ("topk_ids", "topk_weights", *RoutingOptions.__optional_keys__):
        if (value := given.pop(name, None)) is not None and not (name == "layout" and value == route.layout):
            raise InvalidValue(f"{name} is given together with route, which fixes it already; drop one of them")
    return _native.DispatchCall(adapter, x, None, None, native, given, None)


def _first_rows(array: Array | None, route: Route) -> Array | None:
    if array is None:
        return None
    return array[:, : route._native.group_rows] if route.layout == "padded" else array[: route.num_rows]


class Runtime:
    """An open exchange, which is closed when this is collected. Its hooks and its operators' routes keep it."""

    def __init__(self, native: _native.Exchange, options: _native.ExchangeOptions, rank: int, ranks: int) -> None:
        self.native, self.rank, self.ranks = native, rank, ranks
        # Plain values, because the compiler cannot ask the native library.
        self.cuda_index, self.num_experts, self.max_tokens = options.cuda_index, options.num_experts, options.max_tokens
        self.seats, self.key = len(native.local_experts), str(next(_keys))
        self.arena = Arena(native, self.cuda_index, rank, options.arena_bytes)
        self._views = WindowViews(self.arena)
        self._load_version = SharedVersion()
        self._adapters = Adapters(self.cuda_index)
        self._hooks: set[weakref.ref[Hook]] = set()  # a `WeakSet` is slow to say that it is empty
        self._communication: CommunicationStream | None = None
        close_with(self, native, self.cuda_index)
        runtimes_by_key[self.key] = self

    def stream(self) -> int:
        return current_stream(self.cuda_index)

    def expert_load(self) -> Array:
        return self._load_version.give_to(self.arena.view_counters(self.native.expert_load()))

    # The host's time is most of a small call, so these two make few Python calls of their own.

    def dispatch(self, x: Array, ids: Any, weights: Any, options: Any, scope: CallScope | None = None) -> Dispatched:
        route = out = out_scales = None
        if options:
            route, out, out_scales = options.get("route"), options.get("out"), options.get("out_scales")
        try:
            adapter = self._adapters[x.__class__]
            if route is None:
                call = _native.DispatchCall(
                    adapter, x, ids, weights, None, options, None if scope is None else scope.extras
                )
            else:
                call = _dispatch_along(adapter, x, ids, weights, options)
        except Exception as error:
            self.refuse(error, "dispatch")
        if out is not None or out_scales is not None or self._load_version.holder is not None:
            bump_versions((out, out_scales, self._load_written(options, scope)))
        _open_hooks = self._hooks and self._keep_hooks(scope)
        outputs, stream, native, host_counts = call.run(self.native, scope)
        if self.cuda_index >= 0:
            self._keep_inputs(scope, stream, (x, ids, weights, *options.values()))
        if scope is not None:
            scope.outputs = outputs
        rows, scales, ids, weights, summary, sent, received, _, _ = outputs
        if rows.__class__ is _native.WindowView:
            is_numpy = isinstance(x, np.ndarray)
            rows, scales, ids, weights = (self._views.array_of(each, is_numpy) for each in outputs[:4])
        route = route or Route(native, (sent, received), summary, host_counts, stream)
        if out_scales is not None:
            scales = _first_rows(out_scales, route)
        if out is not None:  # the others may have been made before the count was known, with as many rows
            rows, ids, weights = _first_rows(out, route), _first_rows(ids, route), _first_rows(weights, route)
        if native is not None:
            route._weights = weights
        return Dispatched(rows, scales, ids, weights, route)

    def combine(
        self, rows: Array, route: Any, biases: Sequence[Array], options: Any, scope: CallScope | None = None
    ) -> Array:
        try:
            native = route._native if route.__class__ is Route else _combined_route(route, options)
            call = _native.CombineCall(
                self._adapters[rows.__class__], rows, native, biases, options, None if scope is None else scope.extras
            )
        except Exception as error:
            self.refuse(error, "combine")
        if (out := options.get("out")) is not None:
            bump_versions((out,))
        _open_hooks = self._hooks and self._keep_hooks(scope)
        sums, stream = call.run(self.native, scope)
        if self.cuda_index >= 0:
            self._keep_inputs(
                scope, stream, (rows, route, *biases, out, options.get("ready")) if options else (rows, route)
            )
        return sums if out is None else out

    def combine_buffer(self, route: Any, dtype: Any, hidden: Any) -> Array:
        try:
            arguments = _native_of(route), dtype_code("dtype", dtype), integer("hidden", hidden)
        except Error as error:
            raise self.named(error, "combine_buffer") from None
        return self._views.array_of(self.native.combine_buffer(*arguments), isinstance(route._summary, np.ndarray))

    def check_dispatch(self, x: Array, ids: Any, weights: Any, options: Any) -> None:
        """Refuses what `dispatch` could not even show to the native library."""
        try:
            if options.get("route") is None:
                _native.DispatchCall(self._adapters[x.__class__], x, ids, weights, None, options, None)
            else:
                _dispatch_along(self._adapters[x.__class__], x, ids, weights, options)
        except Exception as error:
            self.refuse(error, "dispatch")

    def check_combine(self, rows: Array, route: Any, biases: Sequence[Array], options: Any) -> None:
        try:
            _native.CombineCall(self._adapters[rows.__class__], rows, _native_of(route), biases, options, None)
        except Exception as error:
            self.refuse(error, "combine")

    def dispatch_to_ranks(self, x: Array, ranks: Array, capacity: int | None = None) -> Dispatched:
        """Sends each token to the ranks in its row of `ranks`, whatever the placement, and counts no load."""
        scope = CallScope(self.cuda_index)
        scope.extras = _native.RoutingExtras.to_ranks()
        return self.dispatch(x, ranks, None, {"layout": "rank", "capacity": capacity}, scope)

    def run_with_hook(
        self, call: Callable[[CallScope], Result], inputs: list[Any], options: Any
    ) -> tuple[Result, Hook]:
        scope = CallScope(self.cuda_index)
        scope.hook = _native.Hook()
        result = call(scope)
        written: tuple[Any, ...] = (result,)
        if isinstance(result, Dispatched):
            written = result.rows, result.scales, self._load_written(options, scope)
        hook = Hook(functools.partial(self._receive, scope.hook, options.get("num_sms")), scope, inputs, written)
        self._hooks.add(weakref.ref(hook, self._hooks.discard))
        return result, hook

    def run_async(
        self, name: str, call: Callable[[CallScope | None], Result], inputs: list[Any], options: Any, after: Any
    ) -> tuple[Result, Event]:
        if self.cuda_index < 0:
            return call(None), Event()
        is_given_outputs = options.get("out") is not None or options.get("out_scales") is not None
        return self.communication_stream(name, after).run(call, inputs, after, is_given_outputs)

    def communication_stream(self, call: str, after: Any) -> CommunicationStream:
        """Refuses `call` if it cannot wait for `after`."""
        from ferry._runtime import async_calls

        try:
            async_calls.check_after(after)
        except Error as error:
            self.refuse(error, call)
        if self._communication is None:
            self._communication = async_calls.CommunicationStream(self.cuda_index)
        return self._communication

    def refuse(self, error: Exception, call: str) -> NoReturn:
        """Raises `error`, and has the peers' call raise `PeerRefused`."""
        self.native.refuse(str(error), self.stream())
        if isinstance(error, Error):
            raise self.named(error, call) from None
        raise error

    def named(self, error: Error, call: str) -> Error:
        return named(error, self.rank, call)

    def close(self) -> None:
        try:
            self.native.close()
        finally:
            self.arena.close_pool()
            self._views.clear()
            self._communication = None

    def _receive(self, hook: _native.Hook, num_sms: int | None, stream: int) -> None:
        self.native.receive(hook, num_sms, stream)

    def _load_written(self, options: Any, scope: CallScope | None) -> Array | None:
        is_placed = options.get("route") is None and options.get("num_experts") in (None, self.num_experts)
        return (
            self._load_version.holder if is_placed and not (scope and scope.extras and scope.extras.in_blocks) else None
        )

    def _keep_hooks(self, scope: CallScope | None) -> list[Hook]:
        """A call may receive an earlier one. The list keeps another thread from freeing its tensors meanwhile."""
        hooks = [hook for each in self._hooks.copy() if (hook := each()) is not None]
        for hook in hooks:
            hook._keep_for(self.stream() if scope is None else scope.stream)
        return hooks

    def _keep_inputs(self, scope: CallScope | None, stream: int, inputs: tuple[Any, ...]) -> None:
        """An asynchronous call holds its inputs until the caller's stream has waited for it."""
        if scope is not None:
            stream = scope.caller_stream
            inputs = inputs if scope.records_inputs else tuple(each for each in inputs if isinstance(each, Route))
        self.arena.streams.keep_for(stream, inputs)
