"""Keeps memory from being used again while a call on another stream still needs it."""

import functools
import sys
from collections.abc import Iterable
from typing import Any

from ferry.results import Route


def current_stream(cuda_index: int) -> int:
    torch = sys.modules.get("torch")
    if cuda_index < 0 or torch is None:
        return 0
    # The public call builds a Stream object, which takes longer than launching a kernel.
    return int(torch._C._cuda_getCurrentRawStream(cuda_index))


def is_capturing(cuda_index: int) -> bool:
    torch = sys.modules.get("torch")
    if cuda_index < 0 or torch is None or not torch.cuda.is_initialized():
        return False
    return bool(torch.cuda.is_current_stream_capturing())


@functools.lru_cache(maxsize=256)
def _stream_object(stream: int, cuda_index: int) -> Any:
    cuda = sys.modules["torch"].cuda
    return cuda.ExternalStream(stream, cuda_index) if stream else cuda.default_stream(cuda_index)


def keep_for(stream: int, cuda_index: int, used: Iterable[Any]) -> None:
    """Tells PyTorch's allocator that `stream` uses these tensors and routes. It ignores those made on `stream`."""
    tensor_type = sys.modules["torch"].Tensor
    user = _stream_object(stream, cuda_index)
    for each in used:
        if isinstance(each, Route):
            if each._stream != stream:
                keep_for(stream, cuda_index, each._tables)
        elif isinstance(each, tensor_type):
            try:  # noqa: SIM105 - contextlib.suppress would double the cost
                each.record_stream(user)
            except RuntimeError:
                pass  # the cudaMallocAsync backend objects to memory that is not its own, such as the arena's


class ArenaStreams:
    """The streams that may still be using a block which the arena has taken back."""

    def __init__(self, cuda_index: int) -> None:
        self._cuda_index = cuda_index
        self._streams: set[int] = set()

    def keep_for(self, stream: int, used: Iterable[Any]) -> None:
        """After a call on `stream`: keeps both PyTorch's allocator and the arena from reusing its inputs early."""
        if self._cuda_index < 0:
            return
        keep_for(stream, self._cuda_index, used)
        if stream not in self._streams and not is_capturing(self._cuda_index):
            self._streams.add(stream)

    def follow(self) -> None:
        """Before a block is handed out: orders the current stream after them."""
        if is_capturing(self._cuda_index):
            return
        current = current_stream(self._cuda_index)
        others, self._streams = self._streams - {current}, {current}
        for other in others:
            _stream_object(current, self._cuda_index).wait_stream(_stream_object(other, self._cuda_index))
