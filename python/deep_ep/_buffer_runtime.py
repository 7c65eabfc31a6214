"""The `ferry.Exchange` under a buffer."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

import ferry
from deep_ep import _tensors
from deep_ep._arena import ArenaOutputs, arena_bytes, chosen_bytes
from deep_ep._errors import Error, InvalidType, InvalidValue, rename_arguments, translated
from ferry import _native
from ferry._runtime.agreement import agreement
from ferry._runtime.scope import torch_adapter
from ferry._runtime.stream_scope import Stream
from ferry._runtime.streams import current_stream as current_raw_stream

Method = TypeVar("Method", bound=Callable[..., Any])


def ferry_group(group: Any, comm: Any = None) -> ferry.Group:
    try:
        if group is not None:
            return group if isinstance(group, ferry.Group) else ferry.Group.from_torch(group)
        if comm is not None:
            return ferry.Group.from_mpi(comm)
    except ferry.Error as error:
        raise translated(error) from None
    raise InvalidValue("group is None; pass a torch.distributed process group, or to Buffer an mpi4py comm")


def size_of(group: Any) -> int:
    return group.size if isinstance(group, ferry.Group) else int(torch.distributed.get_world_size(group))


def agree(group: ferry.Group, name: str, settings: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """A constructor's settings, which are the same on all ranks. If any rank's are wrong, every rank raises."""
    try:
        with agreement(group, name, "make it the same on all") as chosen:
            chosen_bytes()
            chosen.update(settings())
    except ferry.Error as error:
        raise translated(error) from None
    return chosen


class _ShrinkingExchange(ferry.Exchange):
    _shrinks = True


class BufferRuntime:
    """Opens on the current GPU if there is one, so that its memory is taken at once. The tensors of its first call
    can still move it to the CPU. `granted` bytes become an arena for dispatch outputs, and `settings` are those of
    `ferry.Exchange`.
    """

    def __init__(
        self,
        group: ferry.Group,
        stream_of: Callable[[int], Stream],
        granted: int | None = None,
        shrinks: bool = False,
        **settings: Any,
    ) -> None:
        self.group = group
        self.shrinks = shrinks
        self.rank, self.ranks = group.rank, group.size
        self.is_settled = not torch.cuda.is_available()
        self._stream_of = stream_of
        self._settings: dict[str, Any] = {"num_experts": group.size, "hidden": 1, "topk": 1, "max_tokens": 0} | settings
        try:
            if self.is_settled or granted is None:
                self._open("cpu" if self.is_settled else "cuda")
            else:
                self._open_with_arena(arena_bytes(granted))
        except ferry.Error as error:
            raise translated(error) from None

    def _open_with_arena(self, size: int) -> None:
        try:
            self._open("cuda", size)
        except ferry.ResourceError as error:
            cure = f". The buffer's bytes ask for an arena of {size:,}; pass fewer, or set FERRY_ARENA_BYTES"
            raise ferry.ResourceError(f"{error}{cure if size else ''}", error.ranks) from None
        # Across nodes all rows are staged, and only an open exchange knows its nodes.
        if max(self.exchange.network.nodes) > 0 and any(self.group.all_gather(b"arena" if size else b"")):
            self.exchange.close()
            self._open("cuda")

    def _open(self, device: str, pooled_bytes: int = 0) -> None:
        settings: dict[str, Any] = {"arena_bytes": pooled_bytes} | self._settings
        self.exchange = (_ShrinkingExchange if self.shrinks else ferry.Exchange)(self.group, device=device, **settings)
        self.native = self.exchange._runtime.native
        self.cuda_index = self.exchange._runtime.cuda_index
        self.device = torch.device(self.exchange.device)
        pool = self.exchange._runtime.arena.open_pool(self.exchange._runtime) if pooled_bytes else None
        own_stream = functools.partial(self._stream_of, self.cuda_index)
        self.arena = None if pool is None else ArenaOutputs(pool, own_stream)
        self.adapter = torch_adapter(_tensors.view, self.cuda_index, is_strict=False)
        self.calls = _native.BufferCalls(
            self.native, self.adapter, translated, self.rank, self.ranks, self.exchange.max_tokens, self.arena
        )
        self._waits: torch.Tensor | None = None

    def wait_nanoseconds(self) -> torch.Tensor:
        if self._waits is None:
            self._waits = torch.as_tensor(self.exchange.wait_nanoseconds, device=self.device)
        return self._waits

    def settle(self, rows: Any) -> None:
        """The barrier finds ranks whose tensors are on another kind of device, which would otherwise wait apart."""
        first = rows[0] if isinstance(rows, tuple | list) and rows else rows
        if not isinstance(first, torch.Tensor):
            return
        if first.is_cpu:
            try:
                self.exchange.barrier()
                self.exchange.check()
            except ferry.PeerRefused:
                raise
            except ferry.Mismatch as error:
                message = (
                    f"rank {self.rank}, call: x is on the CPU, and a peer's is not; use one kind of device on all ranks"
                )
                raise ferry.InvalidValue(message, [self.rank]) from error
            self.exchange.close()
            self._open("cpu")
        self.is_settled = True

    @functools.cached_property
    def communication_stream(self) -> Stream:
        return self._stream_of(self.cuda_index)

    def failure(self, error: Exception, call: str, is_collective: bool = True) -> Exception:
        """What a call raises. If Ferry has not seen the call, the peers are told that this rank will not make it."""
        if isinstance(error, ferry.Error) and not isinstance(error, Error):
            return translated(error, call)
        if is_collective and not getattr(error, "has_begun", False):
            try:
                self.native.refuse(str(error), current_raw_stream(self.cuda_index))
            except ferry.Error as earlier:
                return translated(earlier, call)
        return type(error)(f"rank {self.rank}, {call}: {error}", [self.rank]) if isinstance(error, Error) else error

    def close(self) -> None:
        self._waits = None
        try:
            self.exchange.close()
        except ferry.Error as error:
            raise translated(error) from None


class SleepingBuffer:
    """What every buffer offers to engines that put their model to sleep."""

    _runtime: BufferRuntime
    _low_latency: BufferRuntime | None = None

    def sleep(self) -> None:
        """Frees the buffer's memory until `wake`. Collective. DeepEP has no such method.

        It follows the rules of `ferry.Exchange.sleep`. CUDA graphs stay valid, and so do low-latency handles, but other
        handles do not. Dispatch outputs may lie in the arena, so do not use them during the sleep. All ranks must be
        alive, even with `enable_shrink`.

        A `Buffer` in low-latency mode has an exchange for each mode. If a peer makes a normal-mode call instead of
        sleeping, the two wait for each other until `FERRY_TIMEOUT`.
        """
        self._on_each_exchange(ferry.Exchange.sleep, "sleep")

    def wake(self) -> None:
        """Allocates the buffer's memory again, at the same addresses. Collective. If it raises, call it again."""
        self._on_each_exchange(ferry.Exchange.wake, "wake")

    @property
    def is_asleep(self) -> bool:
        """Whether the buffer needs a `wake`."""
        return any(runtime.exchange.is_asleep for runtime in self._runtimes())

    def _runtimes(self) -> list[BufferRuntime]:
        return [runtime for runtime in (self._low_latency, self._runtime) if runtime is not None]

    def _on_each_exchange(self, method: Callable[[ferry.Exchange], None], name: str) -> None:
        for runtime in self._runtimes():
            try:
                method(runtime.exchange)
            except ferry.Error as error:
                raise translated(error, name) from None


class BufferWithRuntime(SleepingBuffer):
    """What the buffers of the first and second APIs both offer of their runtime."""

    def get_comm_stream(self) -> Any:
        """Returns the stream that asynchronous calls run on. On CPUs, it returns PyTorch's CPU stream."""
        return torch.cpu.current_stream() if self._runtime.cuda_index < 0 else self._runtime.communication_stream

    def use_arena(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which PyTorch allocates tensors of more than 1 MiB in this buffer's arena.

        DeepEP has no such method. The arena is memory that peers can reach. `combine` reads an `x` that lies there in
        place, and copies any other through a staging buffer. Put only the experts' last operation in the block, which
        follows the rules of `ferry.Exchange.use_arena`.

        The arena also holds the rows and scales of a dispatch, with no change to your code, if they take 16 MiB or more
        and there is room. That applies to `Buffer.dispatch`, and to `ElasticBuffer` and `EPBuffer` without `do_expand`.
        You may overwrite those rows and pass them to `combine`.

        - The constructor allocates the arena. Its size is `num_nvl_bytes` less 8 MiB, or `num_bytes` less 520 MiB.
          `FERRY_ARENA_BYTES` overrides both, and 0 turns the arena off.
        - There is no arena below 10 MiB, across nodes, on CPUs, or where PyTorch's allocator can have no memory pool.
        - The first stream that allocates takes the whole arena. The exception is the communication stream, which
          allocates in calls with `previous_event` or `allocate_on_comm_stream`. It leaves half for the next stream, if
          its first output fits in the other half.
        - In a CUDA graph capture, outputs come from the graph's own pool and are staged.
        - A combine with `topk_weights` is staged wherever `x` lies.
        - Low-latency calls have a separate arena for `zero_copy`, which works in graphs too.
        """
        return self._runtime.exchange.use_arena()

    def in_arena(self, tensor: torch.Tensor) -> bool:
        """Returns whether `tensor` lies in this buffer's arena. DeepEP has no such method."""
        return self._runtime.exchange.in_arena(tensor)


def collective(runtime_name: str, renames: dict[str, str] | None = None) -> Callable[[Method], Method]:
    """Keeps any error of this rank, even Python's own for a wrong keyword, from leaving the peers waiting.

    `renames` has the call's own names for arguments that errors may name.
    """

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(self: Any, /, *arguments: Any, **options: Any) -> Any:
            try:
                return method(self, *arguments, **options)
            except Exception as error:
                runtime, cause = getattr(self, runtime_name), error
                if runtime is None:
                    raise
                if isinstance(error, TypeError) and error.__traceback__ and not error.__traceback__.tb_next:
                    cause = InvalidType(f"{error}; see its signature")
                    if runtime.shrinks:  # the method has not begun
                        try:
                            self._masks.before_call(starts_afresh=method.__name__ != "low_latency_combine")
                        except ferry.Error as earlier:
                            cause = earlier
                failure = runtime.failure(cause, method.__name__)
                if failure is error:
                    raise
                rename_arguments(failure, renames or {})
                raise failure.with_traceback(error.__traceback__) from None

        return cast(Method, call)

    return decorate
