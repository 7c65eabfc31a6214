"""Events. Where CUDA is not in use, calls have ended when they return, and waiting does nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from typing_extensions import Self

from deep_ep._errors import InvalidValue
from ferry._runtime.stream_scope import Stream, current_card, current_stream, mark, recycle, wait


class EventHandle:
    """A CUDA event that is recorded on the current stream when it is created. Without CUDA it does nothing."""

    _event: torch.cuda.Event | None = None

    def __init__(self) -> None:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            self._stream = current_stream(current_card())
            self._event = mark(self._stream)

    def current_stream_wait(self) -> None:
        """Makes the current stream wait for the event. The host does not wait."""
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
    """The event that a call returns. As a context manager, it makes the current stream wait at the end of the block.

    Args:
        event: The end of the call. It is None unless the call was asynchronous.
        extra_tensors: Tensors to keep alive for as long as this object.
    """

    hook_after_wait: Callable[[], Any] | None = None
    _releases_on_exit = False

    def __init__(self, event: EventHandle | None = None, extra_tensors: Sequence[Any] | None = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """Makes the current stream wait for the call, and then runs the hook if there is one.

        Args:
            release_handle: Drops the event afterwards.

        Returns:
            The hook's result, or None. A hook runs only once.

        Raises:
            InvalidValue: The call was not asynchronous, or its event has been dropped.
        """
        if self.event is None:
            raise InvalidValue("there is no event to wait for; make the call asynchronous, or do not wait")
        self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        result = None if hook is None else hook()
        if release_handle:
            self.event = None
        return result

    def wait(self) -> Any:
        """The same as `current_stream_wait()`."""
        return self.current_stream_wait()

    def register_hook_after_wait(self, hook_after_wait: Callable[[], Any]) -> None:
        """Sets a function of no arguments to run after the next wait. An event holds one hook at a time."""
        if self.hook_after_wait is not None:
            raise InvalidValue("the event has a hook already; wait for it before registering another")
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> Self:
        """Returns this object for a `with` block. With `release_handle`, the end of the block also drops the event."""
        self._releases_on_exit = release_handle
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        releases, self._releases_on_exit = self._releases_on_exit, False
        if self.event is not None:
            self.current_stream_wait(releases)
