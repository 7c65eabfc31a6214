"""The receiving half of a call that has only sent."""

from __future__ import annotations

from typing import Any

from ferry import _native
from ferry._launch import Launch, current_stream
from ferry.results import Route


class Hook:
    """Call it to receive, in the current stream's order. The call's results are valid only after that.

    Calling it again does nothing. Dropping it uncalled gives up the results, and holds up no rank.
    """

    __slots__ = ("__weakref__", "_cuda_index", "_exchange", "_in_use", "_launch", "_send_stream")

    def __init__(self, exchange: _native.Exchange, cuda_index: int, launch: Launch, inputs: list[Any]) -> None:
        self._exchange = exchange
        self._cuda_index = cuda_index
        self._launch: Launch | None = launch
        self._send_stream = launch.stream
        self._in_use = [*inputs, *launch.outputs]

    def __call__(self) -> None:
        if self._launch is None:
            return
        self._launch.stream = current_stream(self._cuda_index)
        self._keep_for(self._launch.stream)
        self._exchange.receive(self._launch)
        self._launch, self._in_use = None, []

    def _keep_for(self, stream: int) -> None:
        """Keeps the allocator from reusing the call's tensors while a receive on `stream` may be using them."""
        if stream == self._send_stream or not self._in_use:
            return
        import torch

        cuda: Any = torch.cuda
        receiver = cuda.ExternalStream(stream, self._cuda_index) if stream else cuda.default_stream(self._cuda_index)
        for each in self._in_use:
            for tensor in each._tables if isinstance(each, Route) else [each]:
                if isinstance(tensor, torch.Tensor):
                    tensor.record_stream(receiver)
