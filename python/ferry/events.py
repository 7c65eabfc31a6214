"""Asynchronous calls: the communication stream, and the event that ends each call."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

from ferry._arrays import Array
from ferry._calls import Call
from ferry._launch import Launch
from ferry._streams import keep_for
from ferry.errors import InvalidType


class Event:
    """The end of an asynchronous call. On CPUs the call has ended already, and waiting does nothing.

    The call's inputs may be dropped at once, but not overwritten until after `wait`.
    """

    def __init__(self, done: Any = None, caller_stream: Any = None) -> None:
        self._done = done
        self._caller_stream = caller_stream
        self._in_use: list[Any] = []
        self._outputs: list[Array] = []

    def wait(self) -> None:
        """Makes the current stream, not the host, wait for the call."""
        if self._done is None:
            return
        import torch

        stream = torch.cuda.current_stream(self._caller_stream.device)
        stream.wait_event(self._done)
        if stream == self._caller_stream:
            # Whatever reuses this memory now comes after the call. Unlike record_stream, this frees it at once.
            self._release()
        for output in self._outputs:
            output.record_stream(stream)

    def is_done(self) -> bool:
        return self._done is None or bool(self._done.query())

    def _release(self) -> None:
        self._in_use = []
        self._outputs = []


class CommunicationStream:
    """Runs calls beside the caller's stream, and keeps their tensors alive until that is safe."""

    def __init__(self, cuda_index: int) -> None:
        import torch

        self._stream = torch.cuda.Stream(cuda_index, priority=-1)  # type: ignore[no-untyped-call]
        self._unfinished: collections.deque[Event] = collections.deque()

    @staticmethod
    def check_after(after: Any) -> None:
        import torch

        if after is not None and not isinstance(after, Event | torch.cuda.Event | torch.Event):
            raise InvalidType(f"after is a {type(after).__name__}; pass a torch.cuda.Event or a ferry.Event")

    @contextlib.contextmanager
    def call(self, launch: Launch, after: Any, call: Call[Any]) -> Iterator[Event]:
        import torch

        self._release_finished()
        caller = torch.cuda.current_stream(self._stream.device)
        event = Event(torch.cuda.Event(), caller)  # type: ignore[no-untyped-call]
        launch.stream = self._stream.cuda_stream
        # In deterministic mode an allocation queues a fill, which for the caller's own `out` may follow `after`.
        if after is None or (call.is_given_outputs() and torch.are_deterministic_algorithms_enabled()):
            self._stream.wait_stream(caller)
        if after is None:
            launch.allocation_stream = caller.cuda_stream  # the work follows each output's allocation too
        else:
            launch.output_stream = launch.stream
            if (earlier := after._done if isinstance(after, Event) else after) is not None:
                self._stream.wait_event(earlier)
        try:
            # With `after`, following the caller's allocations would end the overlap, so outputs come from here.
            with contextlib.nullcontext() if after is None else torch.cuda.stream(self._stream):
                yield event
        finally:
            event._done.record(self._stream)
            event._in_use = [*call.inputs(), *launch.outputs]
            self._unfinished.append(event)
            event._outputs = [output for output in launch.outputs if output is not None]
            if after is not None:
                for output in event._outputs:
                    output.record_stream(caller)

    @contextlib.contextmanager
    def as_current(self, after: Any, inputs: list[Any], overlaps: bool) -> Iterator[tuple[Event, list[Any]]]:
        """For a call that autograd records. The body adds what it makes to the list."""
        import torch

        caller = torch.cuda.current_stream(self._stream.device)
        stream = self._stream if overlaps else caller
        event = Event(torch.cuda.Event(), caller)  # type: ignore[no-untyped-call]
        if after is None:
            if overlaps:
                stream.wait_stream(caller)
        elif (earlier := after._done if isinstance(after, Event) else after) is not None:
            stream.wait_event(earlier)
        keep_for(stream.cuda_stream, stream.device.index, inputs)
        outputs: list[Any] = []
        with torch.cuda.stream(stream):
            yield event, outputs
        event._done.record(stream)
        event._outputs = [output for output in outputs if output is not None]
        keep_for(caller.cuda_stream, stream.device.index, event._outputs)

    def _release_finished(self) -> None:
        import torch

        capturing = torch.cuda.is_current_stream_capturing()
        while self._unfinished:
            oldest = self._unfinished[0]
            if oldest._in_use and (capturing or not oldest.is_done()):
                return
            self._unfinished.popleft()._in_use = []
