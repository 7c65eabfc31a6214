"""An exchange's window as arrays: those of the arena, PyTorch's pool over it, and the counters."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ferry import _native
from ferry._runtime.arguments import integer, integers
from ferry._runtime.arrays import Array, reinterpret, resolve_dtype
from ferry._runtime.lifetime import pin_with, release_with
from ferry._runtime.streams import ArenaStreams, is_capturing
from ferry.errors import InvalidValue, ResourceError

if TYPE_CHECKING:
    from ferry._runtime.pool import ArenaPool


class Arena:
    def __init__(self, exchange: _native.Exchange, cuda_index: int, rank: int, arena_bytes: int) -> None:
        self._exchange, self._cuda_index, self._rank, self._bytes = exchange, cuda_index, rank, arena_bytes
        self.streams = ArenaStreams(cuda_index)
        self._has_been_used = False
        self._pool: ArenaPool | None = None
        self._close_pool: Callable[[], object] | None = None

    def check_empty(self, shape: Any, dtype: Any) -> tuple[list[int], Any, int]:
        """The arguments of `empty`."""
        sizes = integers("shape", shape) if hasattr(shape, "__len__") else [integer("shape", shape)]
        if any(size < 0 for size in sizes):
            raise InvalidValue(f"shape is {sizes}; no size may be negative")
        dtype = resolve_dtype(dtype, on_gpu=self._cuda_index >= 0)
        return sizes, dtype, integer("the size in bytes", math.prod(sizes) * dtype.itemsize)

    def empty(self, shape: list[int], dtype: Any, num_bytes: int) -> Array:
        block = self._exchange.arena_bytes(num_bytes)
        self._has_been_used = True
        self.streams.follow()
        return self.view(block, dtype, shape)

    def view_counters(self, block: Any) -> Array:
        return self.view(block, resolve_dtype("int64", on_gpu=self._cuda_index >= 0), None)

    def open_pool(self, owner: object) -> ArenaPool | None:
        """None if there can be none just now. It is closed when `owner` is collected, at the latest."""
        if self._pool is not None or self._cuda_index < 0 or not self._bytes or is_capturing(self._cuda_index):
            return self._pool
        from ferry._runtime.pool import LEAST_SHARE, ArenaPool, obstacle

        if obstacle() is None and (block := _native.ArenaBlock.largest_in(self._exchange)).bytes >= LEAST_SHARE:
            vacated = None
            if self._has_been_used:
                self.streams.follow()
                vacated = sys.modules["torch"].cuda.current_stream(self._cuda_index).record_event()
            self._pool = ArenaPool(block, self._cuda_index, self._rank, vacated)
            self._close_pool = release_with(owner, self._pool.close, self._cuda_index)
        return self._pool

    def mem_pool(self, owner: object, wanted: int | None) -> Any:
        if wanted is not None and wanted < 1:
            raise InvalidValue(f"num_bytes is {wanted}; it must be at least 1")
        if self._cuda_index < 0:
            raise InvalidValue("device is cpu, for which PyTorch has no memory pools; use empty()")
        if is_capturing(self._cuda_index):
            raise InvalidValue("a pool cannot be set up during CUDA graph capture; call this beforehand")
        from ferry._runtime.pool import obstacle

        if self._pool is None and (reason := obstacle()):
            raise InvalidValue(reason)
        pool = self.open_pool(owner)
        if pool is None or not pool.share(wanted):
            raise ResourceError(
                f"this stream cannot get its share: the pool has {pool.unshared if pool else 0:,} bytes left, and a "
                "share is at least 10 MiB; raise arena_bytes, or lower the num_bytes of this stream or another"
            )
        return pool.mem_pool

    def close_pool(self) -> None:
        if self._close_pool is not None:
            self._close_pool()
        self._pool = None

    def view(self, block: Any, dtype: Any, shape: list[int] | None) -> Array:
        array = reinterpret(block, dtype, shape)
        if self._cuda_index >= 0:
            pin_with(array.untyped_storage(), self._exchange.wait_nanoseconds(), self._cuda_index)
        return array
