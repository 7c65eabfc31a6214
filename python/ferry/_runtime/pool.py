"""A `torch.cuda.MemPool` over an arena, whose tensors are PyTorch's own: resizable, and ordered by `record_stream`.

PyTorch never gives back a segment of a live pool, and keeps each for one stream. Segments of the sizes that it asks for
would soon cut the arena to pieces, so a stream gets one large segment, its *share*, before its first tensor.

PyTorch has no call for that, so this file steers its allocator with storages that are never used. tests/python/memory
runs it on the real allocator, with or without a GPU.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

from ferry import _native
from ferry._runtime.arrays import has_operators

MIB = 1 << 20
SMALL_BYTES = MIB  # PyTorch cuts tensors up to this size from small segments of their own
LEAST_SHARE = 10 * MIB  # for anything less, PyTorch asks for a segment of 20 MiB
_SEGMENT_STEP = 2 * MIB

_NO_SEGMENT = _native.ArenaBlock()


@functools.cache
def obstacle() -> str | None:
    """Why this process can have no pool, and the cure."""
    if not has_operators(torch):
        return f"this is PyTorch {torch.__version__}; upgrade it to 2.11 or later"
    torch.cuda.init()  # type: ignore[no-untyped-call]
    if torch.cuda.get_allocator_backend() != "native" or not _native.can_fall_back():
        return "PyTorch is not using its own caching allocator; choose backend:native in PYTORCH_ALLOC_CONF"
    if torch.cuda.memory_stats().get("max_split_size", -1) > 0:
        return "max_split_size_mb keeps PyTorch from cutting up the arena; take it out of PYTORCH_ALLOC_CONF"
    return None


@functools.cache
def _allocator() -> Any:
    return torch._C._cuda_customAllocator(*_native.segment_functions())


class ArenaPool:
    """Wherever it cannot serve, tensors come from the ordinary allocator."""

    def __init__(self, block: _native.ArenaBlock, cuda_index: int, rank: int, vacated: Any = None) -> None:
        """`vacated` is an event that follows all earlier use of `block`."""
        self.bytes = self.unshared = block.bytes // _SEGMENT_STEP * _SEGMENT_STEP
        self.shares: dict[int, int] = {}  # by stream
        self._block, self._index, self._rank = block, cuda_index, rank
        self._vacated = vacated
        self._addresses = range(block.address, block.address + block.bytes)
        self._device = torch.device("cuda", cuda_index)
        self._process = os.getpid()
        self._lock = threading.RLock()  # PyTorch lets one thread at a time into a pool, and only once
        self._depth = 0
        self._fallbacks: dict[int, int] = {}  # sizes by address, of those that are not reserved yet
        self._reservations: list[Any] = []
        self._fallback_bytes = self._needed_room = 0
        self._warnings: set[str] = set()
        with torch.cuda.device(cuda_index):
            self.mem_pool: Any = torch.cuda.MemPool(_allocator())
        self._id = self.mem_pool.id
        # A reference of our own: PyTorch aborts if a `MemPool` drops the last during a capture or inside another pool.
        torch._C._cuda_beginAllocateCurrentThreadToPool(cuda_index, self._id)
        torch._C._cuda_endAllocateToPool(cuda_index, self._id)

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._index)

    def share(self, wanted: int | None = None) -> bool:
        """Gives the current stream a share if it has none, by default all that is left. Says whether it has one."""
        stream = self.stream()
        if stream in self.shares:
            return True
        size = self.unshared if wanted is None else max(LEAST_SHARE, -(-wanted // _SEGMENT_STEP) * _SEGMENT_STEP)
        if not LEAST_SHARE <= size <= self.unshared or self._is_compilers(stream) or not self._enter():
            return False
        try:
            # PyTorch can be set to round requests up to fractions of a power of two.
            for each in (size, 1 << size.bit_length() - 1):
                storage = self._request(each, self._block.part(self.bytes - self.unshared, each))
                if storage is not None and storage.data_ptr() in self._addresses:
                    if self._vacated is not None:
                        self._vacated.wait(torch.cuda.current_stream(self._index))
                    self.shares[stream] = each
                    self.unshared -= each
                    return True
            return False
        finally:
            self._leave()

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
        """A matrix in the current stream's share, if that has room."""
        size = max(shape[0] * strides[0], shape[1] * strides[1]) * dtype.itemsize
        if size > self.shares.get(self.stream(), 0) or not self._enter():
            return None
        try:
            storage = self._find(size)
        finally:
            self._leave()
        if storage is None:
            return None
        return torch.empty_strided((0,), (1,), dtype=dtype, device=self._device).set_(storage, 0, shape, strides)

    @contextlib.contextmanager
    def use(self) -> Iterator[None]:
        """This thread's new tensors come from the pool."""
        if self.unshared < LEAST_SHARE and self.stream() not in self.shares and not self._is_capturing():
            self._warn("share", "other streams have all of the arena, so this one gets ordinary memory")
        is_inside = self.share() and self._enter()
        try:
            if is_inside and self._needed_room and not self._has_room():
                is_inside = False
                self._leave()
            yield
        finally:
            if is_inside:
                self._leave()

    def close(self) -> None:
        """Tensors stay valid. Their segments go at the first `empty_cache` after the last of them."""
        if self.mem_pool is None or self._process != os.getpid():
            return
        self.mem_pool, self._block, self._reservations = None, _NO_SEGMENT, []
        torch._C._cuda_releasePool(self._index, self._id)
        if self.shares:
            torch.cuda.empty_cache()

    def _enter(self) -> bool:
        # A graph's memory must stay its own between replays, which only its own pool ensures.
        if self.mem_pool is None or self._is_capturing() or not self._lock.acquire(blocking=False):
            return False
        try:
            if self._depth == 0:
                # Only an allocation outside all pools takes back the blocks that other streams have finished with.
                torch.UntypedStorage(1, device=self._device)  # type: ignore[no-untyped-call]
                _native.take_fallback_segments()  # of a `MemPool` used by hand
                torch._C._cuda_beginAllocateCurrentThreadToPool(self._index, self._id)
        except RuntimeError:  # it is in use by hand, or there is no memory at all
            self._lock.release()
            return False
        self._depth += 1
        return True

    def _leave(self) -> None:
        try:
            self._depth -= 1
            if self._depth == 0:
                torch._C._cuda_endAllocateToPool(self._index, self._id)
                torch._C._cuda_releasePool(self._index, self._id)
                for address, size in _native.take_fallback_segments():
                    self._note_fallback(address, size)
        finally:
            self._lock.release()

    def _request(self, size: int, source: _native.ArenaBlock = _NO_SEGMENT) -> Any:
        """None if it needs a new segment that `source` cannot give."""
        _native.limit_segments(source)
        try:
            return torch.UntypedStorage(size, device=self._device)  # type: ignore[no-untyped-call]
        except (MemoryError, RuntimeError):
            return None
        finally:
            _native.limit_segments(None)

    def _find(self, size: int) -> Any:
        passed_over = []
        while (storage := self._request(max(size, SMALL_BYTES + 1))) is not None:
            if storage.data_ptr() in self._addresses:
                break
            passed_over.append(storage)
        return storage

    def _note_fallback(self, address: int, size: int) -> None:
        """A *fallback* is an ordinary segment, which the pool got because the arena was full, and keeps."""
        share = self.shares.get(self.stream(), 0)
        if size <= _SEGMENT_STEP:
            return
        self._needed_room = min(size, share // 2)
        if size > share or self._fallback_bytes + size > self.bytes:
            self._warn("fallback", f"a tensor of {size:,} bytes did not fit, and is in ordinary memory")
        else:
            self._fallback_bytes += size
            self._fallbacks[address] = size

    def _has_room(self) -> bool:
        """Without room, the ordinary allocator is better than more fallbacks.

        PyTorch takes the smallest free block that fits, so a free fallback would win over the arena for ever. Each is
        therefore reserved by a storage that is never used, up to as many bytes as the pool has.
        """
        for size in list(self._fallbacks.values()):
            storage = self._request(size)
            if storage is not None and storage.data_ptr() in self._fallbacks:
                del self._fallbacks[storage.data_ptr()]
                self._reservations.append(storage)
        return self._find(self._needed_room) is not None

    def _is_capturing(self) -> bool:
        if torch._C._cuda_getDevice() == self._index:
            return torch._C._cuda_isCurrentStreamCapturing()
        with torch.cuda.device(self._index):
            return torch._C._cuda_isCurrentStreamCapturing()

    def _is_compilers(self, stream: int) -> bool:
        """The compiler warms its CUDA graphs up on a stream of its own, and insists that outputs lie in its pool."""
        trees: Any = sys.modules.get("torch._inductor.cudagraph_trees")
        try:
            return bool(trees.get_manager(self._index, create_if_none_exists=False).stream.cuda_stream == stream)
        except (AssertionError, AttributeError):  # there are no such graphs, or not for this thread
            return False

    def _warn(self, kind: str, problem: str) -> None:
        if kind not in self._warnings:
            self._warnings.add(kind)
            print(
                f"ferry: rank {self._rank}, use_arena: {problem}. The pool has {self.bytes:,} bytes; raise "
                "arena_bytes (for deep_ep, FERRY_ARENA_BYTES), or make fewer tensors there",
                file=sys.stderr,
            )
