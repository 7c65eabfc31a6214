"""The end of an asynchronous call."""

from typing import Any


class Event:
    """Marks the end of `Exchange.dispatch_async` or `Exchange.combine_async`.

    Until you call `wait`, do not use the call's result or overwrite its inputs. Dropping the inputs is safe. On CPUs
    the call has ended already, and waiting does nothing.
    """

    def __init__(self, done: Any = None, caller_stream: Any = None) -> None:
        self._done = done
        self._caller_stream = caller_stream
        self._in_use: list[Any] = []
        self._outputs: list[Any] = []

    def wait(self) -> None:
        """Makes the current stream wait for the call. The host does not wait."""
        if self._done is None:
            return
        import torch

        stream = torch.cuda.current_stream(self._caller_stream.device)
        stream.wait_event(self._done)
        if stream == self._caller_stream:
            # Whatever reuses this memory now comes after the call. Unlike record_stream, this frees it at once.
            self._in_use, self._outputs = [], []
        for output in self._outputs:
            output.record_stream(stream)

    def is_done(self) -> bool:
        """Returns whether the call has ended, without waiting."""
        return self._done is None or bool(self._done.query())
