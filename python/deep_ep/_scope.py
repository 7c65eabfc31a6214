"""One call: its stream, its outputs, and what becomes of its errors."""

import os
from collections.abc import Callable
from typing import Any

import torch

from deep_ep._buffer_runtime import BufferRuntime
from deep_ep._errors import InvalidType
from deep_ep._tensors import DTYPES, Payload, Tensor
from deep_ep._watched import counting_changes
from deep_ep.utils.event import CallEnd, EventHandle, EventOverlap
from ferry import _native
from ferry._runtime.arrays import Shape
from ferry._runtime.stream_scope import StreamScope, current_stream, order, wait

ROWS, SCALES, TOPK_IDS, TOPK_WEIGHTS, SUMMARY, SENT, RECEIVED, ROW_TOKENS, ARRIVALS = map(int, _native.Output)

_AVOIDS_RECORD_STREAM = os.environ.get("EP_AVOID_RECORD_STREAM", "0") not in ("", "0")


def _event_of(name: str, given: Any) -> torch.cuda.Event | None:
    """An `EventOverlap` with no event counts as none."""
    handle = given if isinstance(given, EventHandle) else getattr(given, "event", None)
    if handle is not None and not isinstance(handle, EventHandle):
        raise InvalidType(f"{name} holds a {type(handle).__name__}; pass what capture() or an earlier call returned")
    return None if handle is None else handle._event


class BufferScope(StreamScope):
    num_sms: int | None = None
    reshape: Callable[[int, Shape], Shape] | None = None  # may give an output more room than it needs
    has_begun = False  # the peers have seen the call, so an error is no longer a refusal

    _asynchronous = False

    def __init__(self, runtime: BufferRuntime, rows: Any = None) -> None:
        if not runtime.is_settled:
            runtime.settle(rows)
        self.runtime = runtime
        StreamScope.__init__(self, runtime.cuda_index)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            error.has_begun = self.has_begun  # type: ignore[attr-defined]
            super().__exit__(kind, error, traceback)

    def overlap(self, asynchronous: Any, previous_event: Any = None, own_pool: Any = False) -> None:
        """Moves the work to the communication stream if it is to overlap with anything. Comes before any output."""
        self._asynchronous = asynchronous
        after = None if previous_event is None else _event_of("previous_event", previous_event)
        if (after is None and not asynchronous) or self.cuda_index < 0:
            return
        self.fork(self.runtime.communication_stream, follows_caller=after is None)
        if after is not None:
            wait(after, self.forked)
        elif own_pool:
            self.make_current()

    def follow(self, name: str, event: Any) -> None:
        after = _event_of(name, event)
        if after is not None and self.cuda_index >= 0:
            wait(after, current_stream(self.cuda_index) if self.caller is None else self.forked)

    def end(self, *inputs: Any, holds: bool = _AVOIDS_RECORD_STREAM) -> EventOverlap:
        """The event keeps the call's outputs alive, and if it `holds`, its inputs too."""
        if (caller := self.caller) is None:
            return EventOverlap(EventHandle() if self._asynchronous else None)
        of_callers_pool = self.join()
        if not self._asynchronous:
            order(self.forked, caller)
            return EventOverlap()
        if holds:
            used = (*inputs, *self.made)
            return EventOverlap(CallEnd(self.forked, caller, used), used)
        # Holding would not do for inputs, whose storage callers free with `resize_(0)`.
        for tensor in inputs:
            if tensor is not None:
                tensor.record_stream(self.forked)
        return EventOverlap(CallEnd(self.forked, caller, of_callers_pool))

    def empty(self, shape: Shape, dtype: torch.dtype = torch.int32) -> Tensor:
        """Of one or two dimensions. Strides make PyTorch quicker to parse the call."""
        return self.keep(torch.empty_strided(shape, (*shape[1:], 1), dtype=dtype, device=self.runtime.device))

    def keep(self, tensor: Tensor) -> Tensor:
        """For an output that PyTorch made."""
        self.made.append(tensor)
        return tensor

    def supply(self, output: int, code: int, shape: Shape, strides: Shape) -> tuple[Tensor, int] | None:
        if self.reshape is not None and (roomier := self.reshape(output, shape)) is not shape:
            tensor = torch.empty(roomier, dtype=DTYPES[code], device=self.runtime.device)
        elif output == ARRIVALS:
            with counting_changes():
                tensor = torch.empty_strided(shape, strides, dtype=DTYPES[code], device=self.runtime.device)
        else:
            return None
        return tensor, tensor.data_ptr()

    def dispatch(
        self, payload: Payload, ids: Any, weights: Any, extras: _native.RoutingExtras, **routing: Any
    ) -> tuple[_native.Route, list[int] | None]:
        route, counts = self._dispatch(payload, ids, weights, None, routing, extras)
        if counts is None and self.cuda_index < 0:
            self.runtime.native.check(0)  # Ferry would put an overflow off until the next call
        return route, counts

    def dispatch_along(self, payload: Payload, route: _native.Route) -> tuple[Tensor, Tensor | None]:
        self._dispatch(payload, None, None, route, {}, None)
        return self.outputs[ROWS], self.outputs[SCALES]

    def _dispatch(
        self, payload: Payload, ids: Any, weights: Any, route: Any, options: Any, extras: Any
    ) -> tuple[Any, Any]:
        values, options["scales"] = payload.tensors
        options["scale_order"], options["num_sms"] = payload.scale_order, self.num_sms
        call = _native.DispatchCall(self.runtime.adapter, values, ids, weights, route, options, extras)
        self.has_begun = True
        self.outputs, _, route, counts = call.run(self.runtime.native, self)
        return route, counts

    def combine(
        self, rows: Any, route: _native.Route, biases: list[Any], extras: Any = None, node_sums: bool = True
    ) -> Tensor:
        """Unweighted."""
        options = {"weighted": False, "node_sums": node_sums, "num_sms": self.num_sms}
        call = _native.CombineCall(self.runtime.adapter, rows, route, biases, options, extras)
        self.has_begun = True
        sums: Tensor = call.run(self.runtime.native, self)[0]
        return sums
