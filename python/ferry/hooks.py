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

    __slots__ = ("__weakref__", "_cuda_index", "_exchange", "_in_use", "_launch")

    def __init__(self, exchange: _native.Exchange, cuda_index: int, launch: Launch, inputs: list[Any]) -> None:
        self._exchange = exchange
        self._cuda_index = cuda_index
        self._launch: Launch | None = launch
        self._in_use = [*inputs, *launch.outputs]

    def __call__(self) -> None:
        if self._launch is None:
            return
        launch, send_stream = self._launch, self._launch.stream
        launch.stream = current_stream(self._cuda_index)
        try:
            self._exchange.receive(launch)
        finally:
            if launch.stream != send_stream:
                self._keep_for_current_stream()
            self._launch, self._in_use = None, []

    def _keep_for_current_stream(self) -> None:
        """Or the allocator could give their memory to the sender's stream while the receive still uses it."""
        import torch

        stream = torch.cuda.current_stream(self._cuda_index)
        for each in self._in_use:
            for tensor in each._tables if isinstance(each, Route) else [each]:
                if isinstance(tensor, torch.Tensor):
                    tensor.record_stream(stream)
