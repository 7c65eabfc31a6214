"""The receiving half of a call that has only sent."""

from collections.abc import Callable
from typing import Any

from ferry._runtime.arrays import bump_versions
from ferry._runtime.scope import CallScope
from ferry._runtime.streams import current_stream, keep_for


class Hook:
    """The receiving half of `Exchange.dispatch_with_hook` or `Exchange.combine_with_hook`.

    `hook()` receives on the current stream, and only then is the call's result valid. Calling it again does nothing.

    - All ranks must use a hook for the same calls, but each calls its hooks when it likes.
    - Two hooked calls may be open at once, and their hooks may be called in either order.
    - A hooked call takes at most `max_tokens` tokens on a rank, and has no gradients.
    - Other calls may come between a send and its hook. The next call first waits until every rank has joined the hooked
      one. The second call that uses the decoding slots receives the hooked one early, and its hook then does nothing.
    - A send waits only until the peers have received the hooked call two before it in the slots. After an error or a
      call in the source layout, it also waits for them to join.
    - Dropping a hook without calling it gives up the result, and holds up no rank. Ferry frees its slots in the next
      call or `Exchange.check`.
    - An overflow, a bad id or a mismatch is raised by the hook, or by the next call, `Exchange.check` or
      `Exchange.close`. If another call has raised it first, the hook raises it again.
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
