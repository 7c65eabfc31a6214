"""The receiving half of a call that has only sent."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ferry._arrays import bump_versions
from ferry._launch import Launch
from ferry._streams import current_stream, keep_for

if TYPE_CHECKING:
    from ferry.exchange import Exchange


class Hook:
    """Call it to receive, in the current stream's order. The call's results are valid only after that.

    Calling it again does nothing. Dropping it uncalled gives up the results, and holds up no rank.
    """

    __slots__ = ("__weakref__", "_exchange", "_in_use", "_launch", "_send_stream", "_written")

    def __init__(self, exchange: Exchange, launch: Launch, inputs: list[Any]) -> None:
        self._exchange = exchange
        self._launch: Launch | None = launch
        self._send_stream = launch.stream
        self._in_use = [*inputs, *launch.outputs]
        self._written = (*launch.written, launch.outputs[0], launch.outputs[1])  # the rows and scales

    def __call__(self) -> None:
        if self._launch is None:
            return
        self._launch.stream = current_stream(self._exchange._cuda_index)
        self._keep_for(self._launch.stream)
        self._exchange._native.receive(self._launch)
        self._launch, self._in_use, self._written = None, [], ()

    def _keep_for(self, stream: int) -> None:
        """Before a receive on `stream`: keeps the allocator from reusing the call's tensors, and tells autograd."""
        bump_versions(self._written)
        if stream != self._send_stream:
            keep_for(stream, self._exchange._cuda_index, self._in_use)
