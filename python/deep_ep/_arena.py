"""Dispatch outputs in the arena, where peers write them directly."""

import os
from collections.abc import Callable

from deep_ep._errors import InvalidValue
from deep_ep._tensors import DTYPES, Tensor
from ferry._runtime.arrays import Shape
from ferry._runtime.pool import LEAST_SHARE, MIB, ArenaPool, obstacle
from ferry._runtime.stream_scope import Stream


def chosen_bytes() -> int | None:
    text = os.environ.get("FERRY_ARENA_BYTES", "")
    if text and not (text.isdecimal() and int(text) < 1 << 50):
        raise InvalidValue(f"FERRY_ARENA_BYTES is {text!r}; set it to a number of bytes, or to 0 for no arena")
    return int(text) if text else None


def arena_bytes(granted: int) -> int:
    """On a GPU."""
    chosen = chosen_bytes()
    size = granted if chosen is None else chosen
    return size if size >= LEAST_SHARE and obstacle() is None else 0


class ArenaOutputs:
    """Makes a dispatch's rows and scales on the current stream, or returns None."""

    least_bytes = 16 * MIB  # of rows; below this, the host's extra microseconds outweigh the copy that is saved

    def __init__(self, pool: ArenaPool, communication_stream: Callable[[], Stream]) -> None:
        self._pool, self._communication_stream = pool, communication_stream

    def __call__(self, _output: int, code: int, shape: Shape, strides: Shape) -> tuple[Tensor, int] | None:
        pool, dtype = self._pool, DTYPES[code]
        if pool.stream() not in pool.shares and (size := shape[0] * shape[1] * dtype.itemsize) <= pool.unshared:
            pool.share(self._share_for(size))
        tensor = pool.empty(shape, strides, dtype)
        return None if tensor is None else (tensor, tensor.data_ptr())

    def _share_for(self, size: int) -> int | None:
        """The communication stream leaves half for the experts' results, which gain more, if it can."""
        half = self._pool.bytes // 2
        is_own = self._pool.stream() == self._communication_stream().cuda_stream
        return half if is_own and max(size, LEAST_SHARE) <= half < self._pool.unshared else None
