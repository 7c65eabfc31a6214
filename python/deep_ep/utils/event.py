"""Events. Where CUDA is not in use, calls have ended when they return, and waiting does nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from typing_extensions import Self

from deep_ep._errors import InvalidValue
from ferry._runtime.stream_scope import Stream, current_card, current_stream, mark, recycle, wait


class EventHandle:
    """Marks all that is queued on the current stream."""

    _event: torch.cuda.Event | None = None

    def __init__(self) -> None:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            self._stream = current_stream(current_card())
            self._event = mark(self._stream)

    def current_stream_wait(self) -> None:
        """Makes the current stream, not the host, wait for the mark."""
        if self._event is not None:
            wait(self._event, current_stream(current_card()))

    def __del__(self, recycle: Callable[[torch.cuda.Event, int], None] = recycle) -> None:
        if self._event is not None:
            recycle(self._event, self._stream.device_index)


class CallEnd(EventHandle):
    """The end of a call on the communication stream, which may keep that call's tensors from being reused.

    Holding them frees them sooner than `record_stream` would, which in a graph capture means never.
    """

    def __init__(self, stream: Stream, caller: Stream, held: Sequence[torch.Tensor | None]) -> None:
        self._held = held
        self._stream = stream
        self._caller = caller
        self._event = mark(stream)

    def current_stream_wait(self) -> None:
        stream = current_stream(self._caller.device_index)
        wait(self._event, stream)  # type: ignore[arg-type]
        if stream is self._caller:
            self._held = ()

    def __del__(self, recycle: Callable[[torch.cuda.Event, int], None] = recycle) -> None:
        for tensor in self._held:
            if tensor is not None:
                tensor.record_stream(self._stream)
        recycle(self._event, self._stream.device_index)  # type: ignore[arg-type]


class EventOverlap:
    """What every call returns. `event` is None unless the call is asynchronous."""

    hook_after_wait: Callable[[], Any] | None = None
    _releases_on_exit = False

    def __init__(self, event: EventHandle | None = None, extra_tensors: Sequence[Any] | None = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """Makes the current stream wait, then runs the hook once, and returns its result."""
        if self.event is None:
            raise InvalidValue("there is no event to wait for; make the call asynchronous, or do not wait")
        self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        result = None if hook is None else hook()
        if release_handle:
            self.event = None
        return result

    def wait(self) -> Any:
        return self.current_stream_wait()

    def register_hook_after_wait(self, hook_after_wait: Callable[[], Any]) -> None:
        if self.hook_after_wait is not None:
            raise InvalidValue("the event has a hook already; wait for it before registering another")
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> Self:
        self._releases_on_exit = release_handle
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        releases, self._releases_on_exit = self._releases_on_exit, False
        if self.event is not None:
            self.current_stream_wait(releases)
