"""The receiving half of a call that has only sent."""

from collections.abc import Callable
from typing import Any

from ferry._runtime.arrays import bump_versions
from ferry._runtime.scope import CallScope
from ferry._runtime.streams import current_stream, keep_for


class Hook:
    """Call it to receive, in the current stream's order. The call's results are valid only after that.

    Calling it again does nothing. Dropping it uncalled gives up the results, and holds up no rank.
    """

    # Slots are cleared in the order of their names. Until `_receive` has gone, another thread may write the tensors.
    __slots__ = ("__weakref__", "_cuda_index", "_receive", "_send_stream", "_used", "_written")

    def __init__(
        self, receive: Callable[[int], None], scope: CallScope, inputs: list[Any], written: tuple[Any, ...]
    ) -> None:
        self._receive: Callable[[int], None] | None = receive
        self._cuda_index, self._send_stream = scope.cuda_index, scope.stream
        self._used, self._written = [*inputs, *scope.made], written

    def __call__(self) -> None:
        if self._receive is None:
            return
        stream = current_stream(self._cuda_index)
        self._keep_for(stream)
        self._receive(stream)
        self._receive, self._used, self._written = None, [], ()

    def _keep_for(self, stream: int) -> None:
        """Before a receive on `stream`: keeps the allocator from reusing the call's tensors, and tells autograd."""
        bump_versions(self._written)
        if stream != self._send_stream:
            keep_for(stream, self._cuda_index, self._used)
