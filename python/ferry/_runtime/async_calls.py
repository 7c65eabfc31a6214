"""The communication stream of `ferry.Exchange`."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from ferry._runtime.stream_scope import StreamScope, current_stream, new_communication_stream, order
from ferry._runtime.streams import keep_for
from ferry.errors import InvalidType
from ferry.events import Event

Result = TypeVar("Result")


def check_after(after: Any) -> None:
    if after is not None and not isinstance(after, Event | torch.cuda.Event | torch.Event):
        raise InvalidType(f"after is a {type(after).__name__}; pass a torch.cuda.Event or a ferry.Event")


def _new_event(caller: Any) -> Event:
    return Event(torch.cuda.Event(), caller)  # type: ignore[no-untyped-call]


def _order(after: Any, caller: Any, stream: Any) -> None:
    if after is None:
        if stream is not caller:
            order(caller, stream)
    elif (earlier := after._done if isinstance(after, Event) else after) is not None:
        stream.wait_event(earlier)


class CommunicationStream:
    """Runs calls that overlap with the caller's stream, and keeps their tensors alive until that is safe."""

    def __init__(self, cuda_index: int) -> None:
        self._cuda_index, self._stream = cuda_index, new_communication_stream(cuda_index)
        self._unfinished: collections.deque[Event] = collections.deque()

    def run(
        self, call: Callable[[StreamScope], Result], inputs: list[Any], after: Any, is_given_outputs: bool
    ) -> tuple[Result, Event]:
        self._release_finished()
        with StreamScope(self._cuda_index) as scope:
            scope.fork(self._stream, follows_caller=after is None)
            _order(after, scope.caller, self._stream)
            # In deterministic mode an allocation queues a fill, which for the caller's own `out` may follow `after`.
            if after is not None and is_given_outputs and torch.are_deterministic_algorithms_enabled():
                _order(None, scope.caller, self._stream)
            try:
                result, event = call(scope), _new_event(scope.caller)
            except BaseException:
                keep_for(scope.stream, self._cuda_index, inputs)  # some of its kernels may have been queued
                raise
            event._done.record(self._stream)
            scope.join()
        event._in_use, event._outputs = [*inputs, *scope.made], scope.made
        self._unfinished.append(event)
        return result, event

    @contextlib.contextmanager
    def as_current(self, inputs: list[Any], after: Any, overlaps: bool) -> Iterator[Event]:
        """For a call that autograd records. The body adds what it makes to the event's `_outputs`."""
        caller = current_stream(self._cuda_index)
        stream, event = self._stream if overlaps else caller, _new_event(caller)
        with StreamScope(self._cuda_index) as scope:
            scope.fork(stream, follows_caller=False)
            _order(after, caller, stream)
            keep_for(scope.stream, self._cuda_index, inputs)
            event._outputs = scope.made
            yield event
            event._done.record(stream)
            scope.join()

    def _release_finished(self) -> None:
        capturing = torch.cuda.is_current_stream_capturing()
        while self._unfinished:
            oldest = self._unfinished[0]
            if oldest._in_use and (capturing or not oldest.is_done()):
                return
            self._unfinished.popleft()._in_use = []
