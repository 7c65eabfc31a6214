"""One call: its stream, its outputs, and what becomes of its errors."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
from typing_extensions import Self

from deep_ep._arena import ArenaOutputs
from deep_ep._errors import InvalidType
from deep_ep._link import Link
from deep_ep._streams import Stream, current_stream, order, set_stream, wait
from deep_ep._tensors import DTYPES, Tensor
from deep_ep._watched import counting_changes
from deep_ep.utils.event import CallEnd, EventHandle, EventOverlap
from ferry import _native
from ferry._arrays import View
from ferry._native import Output

ROWS, SCALES, TOPK_IDS, TOPK_WEIGHTS, SUMMARY, SENT, RECEIVED, ROW_TOKENS, ARRIVALS = map(int, Output)

_OUTPUTS = len(Output)

Shape = tuple[int, ...]

_AVOIDS_RECORD_STREAM = os.environ.get("EP_AVOID_RECORD_STREAM", "0") not in ("", "0")


def _event_of(name: str, given: Any) -> torch.cuda.Event | None:
    """An `EventOverlap` with no event counts as none."""
    handle = given if isinstance(given, EventHandle) else getattr(given, "event", None)
    if handle is not None and not isinstance(handle, EventHandle):
        raise InvalidType(f"{name} holds a {type(handle).__name__}; pass what capture() or an earlier call returned")
    return None if handle is None else handle._event


class Flight:
    """A context around a call's native calls, which take it as their `_native.Scope`.

    The work runs on the current stream unless `detour` moves it.
    """

    allocation_stream: int | None = None
    arena: ArenaOutputs | None = None  # if set, large rows and their scales come from it while it has room
    gradients = 0
    hook = None
    num_sms: int | None = None
    reshape: Callable[[int, Shape], Shape] | None = None  # may give an output more room than it needs
    has_begun = False  # the peers have seen the call, so an error is no longer a refusal

    _caller: Stream | None = None
    _own_pool_from: int | None = None  # outputs from this one on were made with the communication stream current
    _asynchronous = False

    def __init__(self, link: Link, rows: Any = None) -> None:
        if not link.is_settled:
            link.settle(rows)
        self.link, self.adapter = link, link.adapter
        self.stream = torch._C._cuda_getCurrentRawStream(link.cuda_index) if link.cuda_index >= 0 else 0
        self.outputs: list[Any] = [None] * _OUTPUTS
        self.made: list[Any] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        error.has_begun = self.has_begun  # type: ignore[attr-defined]
        if self._caller is not None:
            order(self._caller, self.link.communication_stream)  # which may not have joined a capture yet
            self._asynchronous = False
            self.land()

    def detour(self, asynchronous: Any, previous_event: Any = None, own_pool: Any = False) -> None:
        """Moves the work to the communication stream if it is to overlap with anything. Comes before any output."""
        self._asynchronous = asynchronous
        after = None if previous_event is None else _event_of("previous_event", previous_event)
        if (after is None and not asynchronous) or self.link.cuda_index < 0:
            return
        own = self.link.communication_stream
        self._caller = current_stream(self.link.cuda_index)
        if after is None:
            self.allocation_stream = self.stream  # the work follows each output's allocation too
        else:
            wait(after, own)
        self.stream = own.cuda_stream
        # A block of the caller's pool may still be in use by kernels that were queued after the event.
        if own_pool or after is not None:
            self._use_own_stream()

    def follow(self, name: str, event: Any) -> None:
        after = _event_of(name, event)
        if after is not None and self.link.cuda_index >= 0:
            wait(
                after, current_stream(self.link.cuda_index) if self._caller is None else self.link.communication_stream
            )

    def run_torch_in_order(self) -> None:
        """PyTorch's operations from here on are part of the call. Only for use after a native call."""
        if self._caller is not None and self._own_pool_from is None:
            self._use_own_stream()

    def _use_own_stream(self) -> None:
        self._callers_card = torch._C._cuda_getDevice()
        set_stream(self.link.communication_stream)
        self._own_pool_from = len(self.made)

    def land(self, *inputs: Any, holds: bool = _AVOIDS_RECORD_STREAM) -> EventOverlap:
        """Ends the call. The event keeps its outputs alive, and if it `holds`, its inputs too."""
        caller, self._caller = self._caller, None
        if caller is None:
            return EventOverlap(EventHandle() if self._asynchronous else None)
        own = self.link.communication_stream
        if self._own_pool_from is not None:
            set_stream(caller)
            if self._callers_card != self.link.cuda_index:
                torch.cuda.set_device(self._callers_card)
            for tensor in self.made[self._own_pool_from :]:
                tensor.record_stream(caller)
        if not self._asynchronous:
            order(own, caller)
            return EventOverlap()
        if holds:
            used = (*inputs, *self.made)
            return EventOverlap(CallEnd(own, caller, used), used)
        # Holding would not do for inputs, whose storage callers free with `resize_(0)`.
        for tensor in inputs:
            if tensor is not None:
                tensor.record_stream(own)
        return EventOverlap(CallEnd(own, caller, self.made[: self._own_pool_from]))

    def empty(self, shape: Shape, dtype: torch.dtype = torch.int32) -> Tensor:
        """Of one or two dimensions. Strides make PyTorch quicker to parse the call."""
        tensor = torch.empty_strided(shape, (*shape[1:], 1), dtype=dtype, device=self.link.device)
        self.made.append(tensor)
        return tensor

    def keep(self, tensor: Tensor) -> Tensor:
        """For an output that PyTorch made."""
        self.made.append(tensor)
        return tensor

    def supply(self, output: int, code: int, shape: Shape, strides: Shape) -> tuple[Tensor, int] | None:
        if self.reshape is not None and (roomier := self.reshape(output, shape)) is not shape:
            tensor = torch.empty(roomier, dtype=DTYPES[code], device=self.link.device)
        elif output == ARRIVALS:
            with counting_changes():
                tensor = torch.empty_strided(shape, strides, dtype=DTYPES[code], device=self.link.device)
        else:
            return None
        return tensor, tensor.data_ptr()

    def dispatch(self, payload: _native.Payload, routing: _native.Routing) -> tuple[_native.Route, list[int] | None]:
        self.has_begun = True
        planned = self.link.native.dispatch(payload, routing, self)
        if planned[1] is None and self.link.cuda_index < 0:
            self.link.native.check(0)  # Ferry would put an overflow off until the next call
        return planned

    def dispatch_along(self, payload: _native.Payload, route: _native.Route) -> tuple[Tensor, Tensor | None]:
        self.has_begun = True
        self.outputs[SCALES] = None
        self.link.native.dispatch_along(payload, route, self)
        return self.outputs[ROWS], self.outputs[SCALES]

    def combine(self, rows: View, route: _native.Route, options: _native.CombineOptions) -> Any:
        self.has_begun = True
        self.link.native.combine(rows, route, options, self)
        return self.outputs[ROWS]
