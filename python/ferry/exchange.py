"""Dispatch and combine."""

from __future__ import annotations

import contextlib
import functools
import itertools
import numbers
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

from typing_extensions import Self, Unpack

from ferry import _native
from ferry._arena import Arena
from ferry._arguments import cuda_index, flag, integer, integers, optional_integer, seconds
from ferry._arrays import Array, has_gradient, is_compiled_or_autocast, view_of
from ferry._calls import Call, CombineCall, CombineOptions, DispatchCall, DispatchOptions, Result
from ferry._launch import Launch
from ferry._lifetime import close_with
from ferry._plain_calls import PlainCalls
from ferry._streams import current_stream, is_capturing
from ferry.errors import Error, InvalidType, InvalidValue
from ferry.events import CommunicationStream, Event
from ferry.group import Group
from ferry.hooks import Hook
from ferry.network import Network
from ferry.placement import Placement
from ferry.recorder import find_exchanges, write_trace
from ferry.results import Dispatched, Route

if TYPE_CHECKING:
    from ferry._pool import ArenaPool

Method = TypeVar("Method", bound=Callable[..., Any])

_masking_exchanges: weakref.WeakSet[Exchange] = weakref.WeakSet()

# An operator takes no objects, so it names its exchange by a key.
exchanges_by_key: weakref.WeakValueDictionary[str, Exchange] = weakref.WeakValueDictionary()
_keys = itertools.count()


def _with_operators() -> Any:
    from ferry.torch import _calls

    return _calls


def _collective(method: Method) -> Method:
    """Python's own error for a missing or surplus argument would leave the peers waiting."""

    @functools.wraps(method)
    def call(self: Exchange, /, *arguments: Any, **options: Any) -> Any:
        try:
            return method(self, *arguments, **options)
        except TypeError as error:
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                raise
            self._refuse(InvalidType(f"{error}; see help(ferry.Exchange.{method.__name__})"), method.__name__)

    return cast(Method, call)


class Exchange:
    """One rank's end of an expert-parallel exchange.

    Construction, `dispatch` and `combine` are collective, and all ranks make them in the same order. All memory
    that the exchange needs is taken here.

    Args:
        group: The ranks that take part: up to 256, with at most 72 on one node.
        num_experts: Experts on all ranks together, up to 4096.
        hidden: The usual width of a row. A call may bring any other.
        topk: The usual number of experts a token, up to 32. A call may bring any other.
        max_tokens: The most tokens in a padded or hooked call; the same on all ranks. Other calls take any number.
        device: "cpu", "cuda" (PyTorch's current card) or "cuda:N".
        arena_bytes: Room for `empty` and `use_arena`.
        num_sms: The most SMs that a call uses; 16 by default. FERRY_MAX_SMS caps it.
        timeout: Seconds to wait for a live peer; by default FERRY_TIMEOUT, or 1800.
        expert_ranks: Each expert's rank. By default ranks own consecutive blocks.
        placement: In place of `expert_ranks`: any map of experts to ranks, with replicas and empty seats.
        ring_bytes: Staging memory. The default suits the device's cache.
        auto_mask: The call that finds a rank lost or late masks it, raises once, and the exchange goes on.
            For one open exchange in a process.
    """

    _shrinks = False  # `ExchangeOptions::shrink`, which `deep_ep` sets in a subclass

    def __init__(
        self,
        group: Group,
        num_experts: int,
        hidden: int,
        topk: int,
        max_tokens: int = 128,
        device: Any = "cpu",
        *,
        arena_bytes: int = 0,
        num_sms: int | None = None,
        timeout: float | None = None,
        expert_ranks: Sequence[int] | None = None,
        placement: Placement | None = None,
        ring_bytes: int | None = None,
        auto_mask: bool = False,
    ) -> None:
        if not isinstance(group, Group):
            raise InvalidType(
                f"Exchange: group is a {type(group).__name__}; pass a ferry.Group, "
                "from Group.from_env(), Group.from_torch(process_group) or Group.from_mpi(comm)"
            )
        self.group = group
        options = _native.ExchangeOptions()
        try:
            options.num_experts = self.num_experts = integer("num_experts", num_experts)
            options.hidden = self.hidden = integer("hidden", hidden)
            options.topk = self.topk = integer("topk", topk)
            options.max_tokens = self.max_tokens = integer("max_tokens", max_tokens)
            options.cuda_index = self._cuda_index = cuda_index(device)
            options.arena_bytes = self.arena_bytes = integer("arena_bytes", arena_bytes)
            options.num_sms = optional_integer("num_sms", num_sms)
            options.timeout_seconds = seconds("timeout", timeout)
            options.expert_ranks = [] if expert_ranks is None else integers("expert_ranks", expert_ranks)
            if placement is not None:
                options.placement = self._seats_of(placement)
            options.ring_bytes = optional_integer("ring_bytes", ring_bytes)
            options.auto_mask = flag("auto_mask", auto_mask)
            options.shrink = self._shrinks
            if auto_mask and _masking_exchanges:
                raise InvalidValue(
                    "auto_mask is on in another open Exchange of this process, and ranks that met a loss in different "
                    "ones would wait for each other; close that one, or call mask() on each yourself, in one order"
                )
            if is_capturing(self._cuda_index):
                raise InvalidValue("an Exchange cannot be created during CUDA graph capture; create it beforehand")
        except Error as error:
            options.refusal = str(error)
            if not (group._gathers_on_gpu and is_capturing(0)):
                with contextlib.suppress(InvalidValue):
                    _native.Exchange(group, options)  # fails on every rank, so that no peer waits for this one
            raise self._named(error, "Exchange") from None
        with self._on_own_card():  # NCCL gathers on the current card
            self._native = _native.Exchange(group, options)
        close_with(self, self._native, self._cuda_index)
        if auto_mask:
            _masking_exchanges.add(self)
        self._arena = Arena(self._native, self._cuda_index, group.rank, arena_bytes=self.arena_bytes)
        self._plain = PlainCalls(self._native, self._cuda_index, self._arena.streams)
        self._communication: CommunicationStream | None = None
        self._hooks: weakref.WeakSet[Hook] = weakref.WeakSet()
        self._seats = len(self._native.local_experts)  # the compiler cannot ask the native library
        self._has_replicas = placement is not None and placement.has_replicas
        self._key = str(next(_keys))
        exchanges_by_key[self._key] = self

    @property
    def device(self) -> str:
        return "cpu" if self._cuda_index < 0 else f"cuda:{self._cuda_index}"

    @property
    def local_experts(self) -> list[int]:
        """The ids of this rank's experts, in the order of their groups and counts. -1 is an empty seat."""
        return self._native.local_experts

    @property
    def placement(self) -> Placement:
        """Every rank's experts."""
        seats = self._native.placement
        return Placement(self.num_experts, seats.experts, seats.shares or None)

    @property
    def num_sms(self) -> int:
        """The SMs that a call uses unless it asks for another number; 0 on CPUs."""
        return self._native.num_sms

    @property
    def window_bytes(self) -> int:
        """The device memory that this rank holds, the arena aside."""
        return self._native.window_bytes

    @property
    def name(self) -> str:
        """As `ferry status` shows it; the same on all ranks."""
        return self._native.name

    @property
    def ticket(self) -> str:
        """A secret that lets a process replace a masked rank; see `Group.from_ticket`. The same on all ranks."""
        return self._native.ticket

    @property
    def masked(self) -> list[int]:
        """The ranks that the exchange goes on without. Their experts contribute nothing."""
        return self._native.masked()

    @property
    def network(self) -> Network:
        """Which ranks share memory, and what this one has sent to the others."""
        return Network(*self._native.network())

    @property
    def expert_load(self) -> Array:
        """int64 [local experts] on the device: the rows each has received. A live view; zero it to start afresh."""
        return self._plain.load_version.give_to(self._arena.lend_counters(self._native.expert_load()))

    @property
    def wait_nanoseconds(self) -> Array:
        """int64 [ranks] on the device: how long this rank has waited for each to join a call. A live view too."""
        return self._arena.lend_counters(self._native.wait_nanoseconds())

    @_collective
    def dispatch(
        self,
        x: Array,
        topk_ids: Array | None = None,
        topk_weights: Array | None = None,
        **options: Unpack[DispatchOptions],
    ) -> Dispatched:
        """Carries each token to the ranks that own its experts, in the current stream's order.

        Differentiable in `x` and `topk_weights`, as `combine` is in its rows and biases. The backward pass is
        collective too.

        Args:
            x: [tokens, hidden] in bfloat16, float16, float32, float8_e4m3fn or uint8, with any strides.
            topk_ids: [tokens, topk] in int32 or int64; -1 is no expert. Left out when `route` is given.
            topk_weights: [tokens, topk] in float32. Without them every weight is 1.
            **options: See `DispatchOptions`.
        """
        if is_compiled_or_autocast() or has_gradient(x, topk_weights):
            return cast(Dispatched, _with_operators().dispatch(self, x, topk_ids, topk_weights, options))
        got = None if self._hooks else self._plain.dispatch(x, topk_ids, topk_weights, options)
        return got or self._run(DispatchCall(x, topk_ids, topk_weights, options))

    @_collective
    def combine(self, rows: Array, route: Route, **options: Unpack[CombineOptions]) -> Array:
        """Returns the experts' rows to their tokens and sums them into [tokens, hidden].

        Args:
            rows: Laid out as dispatch returned them, of any width, in bfloat16, float16 or float32.
            route: From that dispatch.
            **options: See `CombineOptions`.
        """
        if not is_compiled_or_autocast():
            sums = None if self._hooks or has_gradient(rows) else self._plain.combine(rows, route, options)
            if sums is not None:
                return sums
            call = CombineCall(rows, route, options)
            if not call.has_gradient():
                return self._run(call)
        return _with_operators().combine(self, rows, route, options)

    @_collective
    def dispatch_async(
        self,
        x: Array,
        topk_ids: Array | None = None,
        topk_weights: Array | None = None,
        *,
        after: Any = None,
        **options: Unpack[DispatchOptions],
    ) -> tuple[Dispatched, Event]:
        """`dispatch` on the communication stream. Use the result only after `event.wait()`.

        The work follows what is queued on the current stream, or, if `after` is an event, that event alone.
        """
        call = DispatchCall(x, topk_ids, topk_weights, options)
        if has_gradient(x, topk_weights):
            return cast(tuple[Dispatched, Event], _with_operators().beside(self, call, after))
        return self._run_async(call, after)

    @_collective
    def combine_async(
        self, rows: Array, route: Route, *, after: Any = None, **options: Unpack[CombineOptions]
    ) -> tuple[Array, Event]:
        """`combine` on the communication stream; see `dispatch_async`."""
        call = CombineCall(rows, route, options)
        if call.has_gradient():
            return cast(tuple[Array, Event], _with_operators().beside(self, call, after))
        return self._run_async(call, after)

    @_collective
    def dispatch_with_hook(
        self,
        x: Array,
        topk_ids: Array | None = None,
        topk_weights: Array | None = None,
        **options: Unpack[DispatchOptions],
    ) -> tuple[Dispatched, Hook]:
        """Only sends, and holds no SM afterwards. The result is valid once `hook()` has been called.

        All ranks must use a hook for the same calls, and at most two may be open. Inputs may be overwritten at once.
        """
        return self._run_with_hook(DispatchCall(x, topk_ids, topk_weights, options))

    @_collective
    def combine_with_hook(self, rows: Array, route: Route, **options: Unpack[CombineOptions]) -> tuple[Array, Hook]:
        """See `dispatch_with_hook`. `rows` may be overwritten at once; leave `bias` and `out` alone until the hook."""
        return self._run_with_hook(CombineCall(rows, route, options))

    @_collective
    def barrier(self) -> None:
        """Holds up the current stream (on CPUs, the caller) until every rank has reached its barrier."""
        self._native.barrier(current_stream(self._cuda_index))

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Array:
        """An uninitialised array in the arena, which peers can reach. It may outlive the exchange.

        In the rank and padded layouts, pass one as dispatch's `out` or as combine's `rows`, and nothing is staged.
        The result is a PyTorch tensor on a GPU or for a PyTorch dtype, and otherwise a NumPy array.
        """
        try:
            request = self._arena.check_empty(shape, dtype)
        except Error as error:
            raise self._named(error, "empty") from None
        return self._arena.empty(*request)

    def use_arena(self) -> contextlib.AbstractContextManager[None]:
        """In this block, the large tensors that PyTorch makes on this thread lie in the arena while it has room.

        The first use takes the arena's largest free stretch for good, so call `empty` before. It does nothing on CPUs,
        with no arena, in a CUDA graph capture, in compiled code, or while another thread is in such a block.
        """
        import torch

        pool = None if torch.compiler.is_compiling() else self._open_pool()
        return contextlib.nullcontext() if pool is None else pool.use()

    def mem_pool(self, num_bytes: int | None = None) -> Any:
        """The `torch.cuda.MemPool` behind `use_arena`.

        If the current stream has no share of it yet, it gets `num_bytes`: by default, all that no stream has.
        """
        try:
            return self._arena.mem_pool(self, optional_integer("num_bytes", num_bytes))
        except Error as error:
            raise self._named(error, "mem_pool") from None

    def in_arena(self, array: Array) -> bool:
        """Whether `array` lies in the arena."""
        try:
            view = view_of("array", array.detach() if hasattr(array, "detach") else array)
            if len(view[3]) > 3:
                raise InvalidValue(f"array has shape {list(view[3])}; reshape it to at most three dimensions")
        except Error as error:
            raise self._named(error, "in_arena") from None
        return self._native.in_arena(view)

    def check(self) -> None:
        """Waits for this rank's calls and for the current stream, then raises any error that they met."""
        self._native.check(current_stream(self._cuda_index))

    def mask(self, ranks: int | Iterable[int]) -> None:
        """Goes on without `ranks`, and without any rank that has gone. Collective among the ranks that stay.

        A rank that names itself leaves. Earlier routes become void; arena tensors and CUDA graphs stay valid.
        If a call had not ended and is spoilt, this raises `PeerLost` once the masking is done.
        """
        try:
            chosen = [integer("ranks", ranks)] if isinstance(ranks, numbers.Integral) else integers("ranks", ranks)
        except Error as error:
            raise self._named(error, "mask") from None
        self._native.mask(chosen, current_stream(self._cuda_index))

    @_collective
    def admit(self) -> list[int]:
        """Lets in the processes that are waiting to replace masked ranks, and returns their ranks. Collective.

        It does not wait for any to come, and one that fails costs only a warning. If it admits one,
        earlier routes become void, as after `mask`.
        """
        return self._native.admit(current_stream(self._cuda_index))

    @_collective
    def place(self, placement: Placement) -> None:
        """Sends the tokens of later dispatches, replayed ones too, by `placement`. Collective; waits as `check` does.

        Each rank keeps its number of seats, and earlier routes still lead to the same seats. The weights are the
        caller's to move; see `ferry.torch.move_experts`.
        """
        try:
            seats = self._seats_of(placement)
        except Error as error:
            self._refuse(error, "place")
        self._native.place(seats, current_stream(self._cuda_index))
        self._has_replicas = placement.has_replicas

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes every rank's last calls and steps, a dead rank's too, as a timeline that Perfetto opens."""
        if not isinstance(path, str | os.PathLike) or "\0" in str(path):
            raise self._named(InvalidType(f"path is {path!r}; pass a file's name, as a str or a Path"), "save_trace")
        exchanges = find_exchanges(os.getpid(), self.name)
        if not exchanges:
            raise self._named(InvalidValue("the Exchange is closed; save the trace before closing it"), "save_trace")
        write_trace(exchanges, path)

    def close(self) -> None:
        """Lets this rank's queued calls finish, frees everything, and raises any error not yet raised.

        Idempotent. Ranks may close in any order.
        """
        _masking_exchanges.discard(self)
        try:
            self._native.close()
        finally:
            self._arena.close_pool()
            self._communication = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with contextlib.nullcontext() if kind is None else contextlib.suppress(Error):
            self.close()

    def __deepcopy__(self, _: object) -> Self:
        """A copy of a model shares the exchange."""
        return self

    def __repr__(self) -> str:
        return (
            f"ferry.Exchange({self.group!r}, num_experts={self.num_experts}, hidden={self.hidden}, "
            f"topk={self.topk}, max_tokens={self.max_tokens}, device={self.device!r})"
        )

    def _run(self, call: Call[Result]) -> Result:
        return self._launch(call, self._prepare(call))

    def _run_as_operator(self, call: Call[Result]) -> Result:
        """Its tensors may be those of the compiler's CUDA graphs, which fail if one is recorded on a stream."""
        return self._launch(call, self._prepare(call), [each for each in call.inputs() if isinstance(each, Route)])

    def _launch(self, call: Call[Result], launch: Launch, kept: list[Route] | None = None) -> Result:
        # A call may receive an earlier one. The list keeps another thread from freeing its tensors meanwhile.
        open_hooks = list(self._hooks) if self._hooks else ()
        for hook in open_hooks:
            hook._keep_for(launch.stream)
        load = self._plain.load_version.holder
        if load is not None and isinstance(call, DispatchCall) and call.adds_to_load(self.num_experts):
            launch.will_write(load)
        result = call.run(self._native, launch)
        # An asynchronous call holds its inputs until the caller's stream has waited for it.
        self._arena.streams.keep_for(launch.caller_stream, call.inputs() if kept is None else kept)
        return result

    def _run_with_hook(self, call: Call[Result]) -> tuple[Result, Hook]:
        launch = self._prepare(call)
        launch.hook = _native.Hook()
        result = self._launch(call, launch)
        hook = Hook(self, launch, call.inputs())
        self._hooks.add(hook)
        return result, hook

    def _run_async(self, call: Call[Result], after: Any) -> tuple[Result, Event]:
        if self._cuda_index < 0:
            return self._run(call), Event()
        launch = self._prepare(call, after)
        with self._communication_stream().call(launch, after, call) as event:
            return self._launch(call, launch), event

    def _communication_stream(self) -> CommunicationStream:
        if self._communication is None:
            self._communication = CommunicationStream(self._cuda_index)
        return self._communication

    def _prepare(self, call: Call[Any], after: Any = None) -> Launch:
        launch = Launch(call.first, current_stream(self._cuda_index), self._plain.adapter_for(call.first))
        try:
            call.convert(launch)
            if after is not None:
                CommunicationStream.check_after(after)
        except Exception as error:
            self._refuse(error, call.name)
        return launch

    def _refuse(self, error: Exception, call: str) -> NoReturn:
        self._native.refuse(str(error), current_stream(self._cuda_index))
        if isinstance(error, Error):
            raise self._named(error, call) from None
        raise error

    @functools.cached_property
    def _ids_a_rank(self) -> int:
        """With so many experts on each rank, a dispatch ignores the placement, and `expert_load` does not count it."""
        own = self.num_experts, sum(map(len, self._native.placement.experts))
        return next(each for each in (1, 2, 3) if each * self.group.size not in own)

    def _seats_of(self, placement: Any) -> _native.Seats:
        if not isinstance(placement, Placement):
            raise InvalidType(f"placement is a {type(placement).__name__}; pass a ferry.Placement")
        if placement.num_experts != self.num_experts:
            raise InvalidValue(
                f"placement is for {placement.num_experts} experts, and num_experts is {self.num_experts}; "
                "make one for that many"
            )
        return _native.Seats(placement.seats, placement.shares)

    def _open_pool(self) -> ArenaPool | None:
        return self._arena.open_pool(self)

    def _named(self, error: Error, call: str) -> Error:
        return type(error)(f"rank {self.group.rank}, {call}: {error}", [self.group.rank])

    def _on_own_card(self) -> contextlib.AbstractContextManager[Any]:
        torch = sys.modules.get("torch")
        if torch is None or not 0 <= self._cuda_index < torch.cuda.device_count():
            return contextlib.nullcontext()
        card: contextlib.AbstractContextManager[Any] = torch.cuda.device(self._cuda_index)
        return card
