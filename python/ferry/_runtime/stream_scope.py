"""Moves a call to a communication stream and back, by calls of PyTorch's that cost less than its public ones."""

import collections
import functools
from typing import Any

import torch
from typing_extensions import Self

from ferry._runtime.scope import CallScope

Stream = torch.cuda.Stream

_record = getattr(torch._C._CudaEventBase, "record", torch.cuda.Event.record)
wait = getattr(torch._C._CudaEventBase, "wait", torch.cuda.Event.wait)
current_card = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


@functools.cache
def _stream_object(stream_id: int, device_index: int, device_type: int) -> Stream:
    return Stream(stream_id=stream_id, device_index=device_index, device_type=device_type)  # type: ignore[no-untyped-call]


def current_stream(cuda_index: int) -> Stream:
    return _stream_object(*torch._C._cuda_getCurrentStream(cuda_index))


def _set_stream(stream: Any) -> None:
    torch._C._cuda_setStream(stream.stream_id, stream.device_index, stream.device_type)


def new_communication_stream(cuda_index: int) -> Stream:
    return Stream(cuda_index, priority=-1)  # type: ignore[no-untyped-call]


@functools.cache
def shared_communication_stream(cuda_index: int) -> Stream:
    return new_communication_stream(cuda_index)


_spare_events: dict[int, list[torch.cuda.Event]] = collections.defaultdict(list)


def mark(stream: Stream) -> torch.cuda.Event:
    spare = _spare_events[stream.device_index]
    event = spare.pop() if spare else torch.cuda.Event()  # type: ignore[no-untyped-call]
    _record(event, stream)
    return event


def recycle(event: torch.cuda.Event, cuda_index: int) -> None:
    """Making an event costs more than recording one. Waits that are queued already keep the old mark."""
    _spare_events[cuda_index].append(event)


def order(earlier: Stream, later: Stream) -> None:
    event = mark(earlier)
    wait(event, later)
    recycle(event, earlier.device_index)


class StreamScope(CallScope):
    """A context around a call, whose work runs on the current stream unless `fork` moves it."""

    caller: Stream | None = None  # from `fork` to `join`
    _own_from: int | None = None  # outputs from this one on were made with the communication stream current

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and (caller := self.caller) is not None:
            order(caller, self.forked)  # which may not have joined a capture yet
            self.join()
            order(self.forked, caller)

    def fork(self, stream: Stream, follows_caller: bool) -> None:
        """Comes before any output. Work that does not follow the caller's stream cannot take blocks from its pool."""
        self.caller, self.forked = current_stream(self.cuda_index), stream
        self.stream = stream.cuda_stream
        if follows_caller:
            self.allocation_stream = self.caller_stream
        else:
            self.make_current()

    def make_current(self) -> None:
        """PyTorch's operations and allocations from here on are part of the call."""
        if self.caller is not None and self._own_from is None:
            self._callers_card, self._own_from = current_card(), len(self.made)
            _set_stream(self.forked)

    def join(self) -> list[Any]:
        """Makes the caller's stream current again, and does not wait. Returns the outputs from that stream's pool."""
        caller, self.caller = self.caller, None
        if caller is not None and self._own_from is not None:
            _set_stream(caller)
            if self._callers_card != self.cuda_index:
                torch.cuda.set_device(self._callers_card)
            for tensor in self.made[self._own_from :]:
                tensor.record_stream(caller)
        return self.made[: self._own_from]
