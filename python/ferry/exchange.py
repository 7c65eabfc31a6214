"""Dispatch and combine."""

from __future__ import annotations

import contextlib
import functools
import numbers
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

from typing_extensions import Self, Unpack

from ferry import _native
from ferry._runtime.arguments import cuda_index, flag, integer, integers, optional_integer, seconds
from ferry._runtime.arrays import Array, has_gradient, is_compiled_or_autocast, view_of
from ferry._runtime.runtime import Runtime, biases_of, named
from ferry._runtime.streams import is_capturing
from ferry.errors import Error, InvalidType, InvalidValue
from ferry.events import Event
from ferry.group import Group
from ferry.hooks import Hook
from ferry.network import Network
from ferry.options import CombineOptions, DispatchOptions
from ferry.placement import Placement
from ferry.recorder import find_exchanges, write_trace
from ferry.results import Dispatched, Route

Method = TypeVar("Method", bound=Callable[..., Any])

_masking: weakref.WeakSet[Runtime] = weakref.WeakSet()


def _operators() -> Any:
    """They need PyTorch."""
    from ferry._operators import calls

    return calls


def _collective(method: Method) -> Method:
    """Python's own error for a missing or surplus argument would leave the peers waiting."""

    @functools.wraps(method)
    def call(self: Exchange, /, *arguments: Any, **options: Any) -> Any:
        try:
            return method(self, *arguments, **options)
        except TypeError as error:
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                raise
            self._runtime.refuse(InvalidType(f"{error}; see help(ferry.Exchange.{method.__name__})"), method.__name__)

    return cast(Method, call)


def _on_card(index: int) -> contextlib.AbstractContextManager[Any]:
    torch = sys.modules.get("torch")
    if torch is None or not 0 <= index < torch.cuda.device_count():
        return contextlib.nullcontext()
    return cast(contextlib.AbstractContextManager[Any], torch.cuda.device(index))


class Exchange:
    """One rank's end of an expert-parallel exchange.

    Construction, `dispatch` and `combine` are collective, and all ranks make them in the same order. All memory
    that the exchange needs is taken here.

    Args:
        group: The ranks that take part: up to 256, with at most 72 on one node.
        num_experts: Experts on all ranks together, up to 4096.
        hidden: The usual width of a row. A call may bring any other.
        topk: The usual number of experts a token, up to 32. A call may bring any other.
        max_tokens: The most tokens in a padded, source or hooked call; the same on all ranks.
        device: "cpu", "cuda" (PyTorch's current card) or "cuda:N".
        arena_bytes: Room for `empty` and `use_arena`.
        num_sms: The most SMs that a call uses. By default 16, and up to 64 in decoding. FERRY_MAX_SMS caps it.
        timeout: Seconds to wait for a live peer; by default FERRY_TIMEOUT, or 1800.
        expert_ranks: Each expert's rank. By default ranks own consecutive blocks.
        placement: In place of `expert_ranks`: any map of experts to ranks, with replicas and empty seats.
        ring_bytes: Staging memory. The default suits the device's cache.
        auto_mask: The call that finds a rank lost or late masks it, raises once, and the exchange goes on.
            For one open exchange in a process.
        max_ranks: Room for more ranks than the group has. They start masked, and `admit` lets them in.
        across_nodes: Ranks may come from other hosts later, though all are on one now.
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
        max_ranks: int | None = None,
        across_nodes: bool = False,
    ) -> None:
        if not isinstance(group, Group):
            raise InvalidType(
                f"Exchange: group is a {type(group).__name__}; pass a ferry.Group, "
                "from Group.from_env(), Group.from_torch(process_group) or Group.from_mpi(comm)"
            )
        options = _native.ExchangeOptions()
        try:
            options.num_experts = self.num_experts = integer("num_experts", num_experts)
            options.hidden = self.hidden = integer("hidden", hidden)
            options.topk = self.topk = integer("topk", topk)
            options.max_tokens = self.max_tokens = integer("max_tokens", max_tokens)
            options.cuda_index = cuda_index(device)
            options.arena_bytes = self.arena_bytes = integer("arena_bytes", arena_bytes)
            options.num_sms = optional_integer("num_sms", num_sms)
            options.timeout_seconds = seconds("timeout", timeout)
            options.expert_ranks = [] if expert_ranks is None else integers("expert_ranks", expert_ranks)
            if placement is not None:
                options.placement = self._seats_of(placement)
            options.ring_bytes = optional_integer("ring_bytes", ring_bytes)
            options.auto_mask = flag("auto_mask", auto_mask)
            options.max_ranks = optional_integer("max_ranks", max_ranks)
            options.across_nodes = flag("across_nodes", across_nodes)
            options.shrink = self._shrinks
            if auto_mask and _masking:
                raise InvalidValue(
                    "auto_mask is on in another open Exchange of this process, and ranks that met a loss in different "
                    "ones would wait for each other; close that one, or call mask() on each yourself, in one order"
                )
            if is_capturing(options.cuda_index):
                raise InvalidValue("an Exchange cannot be created during CUDA graph capture; create it beforehand")
        except Error as error:
            options.refusal = str(error)
            if not (group._gathers_on_gpu and is_capturing(0)):
                with contextlib.suppress(InvalidValue):
                    _native.Exchange(group, options)  # fails on every rank, so that no peer waits for this one
            raise named(error, group.rank, "Exchange") from None
        with _on_card(options.cuda_index):  # NCCL gathers on the current card
            native = _native.Exchange(group, options)
        self.group = group._with_room_for(options.max_ranks or group.size)
        self._runtime = Runtime(native, options, group.rank, self.group.size)
        if auto_mask:
            _masking.add(self._runtime)
        self._has_replicas = placement is not None and placement.has_replicas

    @property
    def device(self) -> str:
        return "cpu" if self._runtime.cuda_index < 0 else f"cuda:{self._runtime.cuda_index}"

    @property
    def local_experts(self) -> list[int]:
        """The ids of this rank's experts, in the order of their groups and counts. -1 is an empty seat."""
        return self._runtime.native.local_experts

    @property
    def placement(self) -> Placement:
        """Every rank's experts."""
        seats = self._runtime.native.placement
        return Placement(self.num_experts, seats.experts, seats.shares or None)

    @property
    def num_sms(self) -> int:
        """The SMs of a call that asks for no other number; 0 on CPUs. If none was given, decoding may take more."""
        return self._runtime.native.num_sms

    @property
    def window_bytes(self) -> int:
        """The device memory that this rank holds, the arena aside."""
        return self._runtime.native.window_bytes

    @property
    def name(self) -> str:
        """As `ferry status` shows it; the same on all ranks."""
        return self._runtime.native.name

    @property
    def ticket(self) -> str:
        """A secret that lets a process replace a masked rank; see `Group.from_ticket`. The same on all ranks."""
        return self._runtime.native.ticket

    @property
    def masked(self) -> list[int]:
        """The ranks that the exchange goes on without. Their experts contribute nothing."""
        return self._runtime.native.masked()

    @property
    def network(self) -> Network:
        """Which ranks share memory, and what this one has sent to the others."""
        return Network(*self._runtime.native.network())

    def ping(self, peer: int) -> float:
        """The seconds that a message takes to a rank on another node and back. That rank makes no call for it."""
        return self._runtime.native.ping(peer)

    @property
    def expert_load(self) -> Array:
        """int64 [local experts] on the device: the rows each has received. A live view; zero it to start afresh."""
        return self._runtime.expert_load()

    @property
    def wait_nanoseconds(self) -> Array:
        """int64 [ranks] on the device: how long this rank has waited for each to join a call. A live view too."""
        return self._runtime.arena.view_counters(self._runtime.native.wait_nanoseconds())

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
        is_plain = not (getattr(x, "requires_grad", False) or getattr(topk_weights, "requires_grad", False))
        if is_compiled_or_autocast() or (not is_plain and has_gradient(x, topk_weights)):
            return cast(Dispatched, _operators().dispatch(self._runtime, x, topk_ids, topk_weights, options))
        return self._runtime.dispatch(x, topk_ids, topk_weights, options)

    @_collective
    def combine(self, rows: Array, route: Route, **options: Unpack[CombineOptions]) -> Array:
        """Returns the experts' rows to their tokens and sums them into [tokens, hidden].

        Args:
            rows: Laid out as dispatch returned them, of any width, in bfloat16, float16 or float32.
            route: From that dispatch.
            **options: See `CombineOptions`.
        """
        biases = biases_of(options["bias"]) if "bias" in options else ()
        is_plain = route.__class__ is Route and not biases and not getattr(rows, "requires_grad", False)
        if is_compiled_or_autocast() or (not is_plain and has_gradient(rows, getattr(route, "_edge", None), *biases)):
            return _operators().combine(self._runtime, rows, route, options)
        return self._runtime.combine(rows, route, biases, options)

    def combine_buffer(self, route: Route, dtype: Any, hidden: int | None = None) -> Array:
        """[ranks, capacity, hidden] in the window, for the experts' results in the source layout.

        `combine` reads it with no copy. Write it only between the route's dispatch and its combine. `hidden` is by
        default the exchange's.
        """
        return self._runtime.combine_buffer(route, dtype, self.hidden if hidden is None else hidden)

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
        arguments, inputs = (x, topk_ids, topk_weights, options), [x, topk_ids, topk_weights, *options.values()]
        if has_gradient(x, topk_weights):
            return cast(
                tuple[Dispatched, Event], _operators().run_async(self._runtime, "dispatch", arguments, inputs, after)
            )
        call = functools.partial(self._runtime.dispatch, *arguments)
        return self._runtime.run_async("dispatch", call, inputs, options, after)

    @_collective
    def combine_async(
        self, rows: Array, route: Route, *, after: Any = None, **options: Unpack[CombineOptions]
    ) -> tuple[Array, Event]:
        """`combine` on the communication stream; see `dispatch_async`."""
        biases = biases_of(options.get("bias"))
        inputs = [rows, route, *biases, *options.values()]
        if has_gradient(rows, getattr(route, "_edge", None), *biases):
            inputs.append(getattr(route, "_weights", None))
            return cast(
                tuple[Array, Event],
                _operators().run_async(self._runtime, "combine", (rows, route, options), inputs, after),
            )
        call = functools.partial(self._runtime.combine, rows, route, biases, options)
        return self._runtime.run_async("combine", call, inputs, options, after)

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
        call = functools.partial(self._runtime.dispatch, x, topk_ids, topk_weights, options)
        return self._runtime.run_with_hook(call, [x, topk_ids, topk_weights, *options.values()], options)

    @_collective
    def combine_with_hook(self, rows: Array, route: Route, **options: Unpack[CombineOptions]) -> tuple[Array, Hook]:
        """See `dispatch_with_hook`. `rows` may be overwritten at once; leave `bias` and `out` alone until the hook."""
        biases = biases_of(options.get("bias"))
        call = functools.partial(self._runtime.combine, rows, route, biases, options)
        return self._runtime.run_with_hook(call, [rows, route, *biases, *options.values()], options)

    @_collective
    def barrier(self) -> None:
        """Holds up the current stream (on CPUs, the caller) until every rank has reached its barrier."""
        self._runtime.native.barrier(_native.Gradients.NONE, self._runtime.stream())

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Array:
        """An uninitialised array in the arena, which peers can reach. It may outlive the exchange.

        In the rank and padded layouts, pass one as dispatch's `out` or as combine's `rows`, and nothing is staged.
        The result is a PyTorch tensor on a GPU or for a PyTorch dtype, and otherwise a NumPy array.
        """
        try:
            request = self._runtime.arena.check_empty(shape, dtype)
        except Error as error:
            raise self._runtime.named(error, "empty") from None
        return self._runtime.arena.empty(*request)

    def use_arena(self) -> contextlib.AbstractContextManager[None]:
        """In this block, the large tensors that PyTorch makes on this thread lie in the arena while it has room.

        The first use takes the arena's largest free stretch for good, so call `empty` before. It does nothing on CPUs,
        with no arena, in a CUDA graph capture, in compiled code, or while another thread is in such a block.
        """
        import torch

        pool = None if torch.compiler.is_compiling() else self._runtime.arena.open_pool(self._runtime)
        return contextlib.nullcontext() if pool is None else pool.use()

    def mem_pool(self, num_bytes: int | None = None) -> Any:
        """The `torch.cuda.MemPool` behind `use_arena`.

        If the current stream has no share of it yet, it gets `num_bytes`: by default, all that no stream has.
        """
        try:
            return self._runtime.arena.mem_pool(self._runtime, optional_integer("num_bytes", num_bytes))
        except Error as error:
            raise self._runtime.named(error, "mem_pool") from None

    def in_arena(self, array: Array) -> bool:
        """Whether `array` lies in the arena."""
        try:
            view = view_of("array", array.detach() if hasattr(array, "detach") else array)
            if len(view[3]) > 3:
                raise InvalidValue(f"array has shape {list(view[3])}; reshape it to at most three dimensions")
        except Error as error:
            raise self._runtime.named(error, "in_arena") from None
        return self._runtime.native.in_arena(view)

    def check(self) -> None:
        """Waits for this rank's calls and for the current stream, then raises any error that they met."""
        self._runtime.native.check(self._runtime.stream())

    def mask(self, ranks: int | Iterable[int]) -> None:
        """Goes on without `ranks`, and without any rank that has gone. Collective among the ranks that stay.

        A rank that names itself leaves. Earlier routes become void; arena tensors and CUDA graphs stay valid.
        If a call had not ended and is spoilt, this raises `PeerLost` once the masking is done.
        """
        try:
            chosen = [integer("ranks", ranks)] if isinstance(ranks, numbers.Integral) else integers("ranks", ranks)
        except Error as error:
            raise self._runtime.named(error, "mask") from None
        self._runtime.native.mask(chosen, self._runtime.stream())

    @_collective
    def admit(self) -> list[int]:
        """Lets in the processes that are waiting to replace masked ranks, and returns their ranks. Collective.

        It does not wait for any to come, and one that fails costs only a warning. If it admits one,
        earlier routes become void, as after `mask`.
        """
        return self._runtime.native.admit(self._runtime.stream())

    @_collective
    def place(self, placement: Placement) -> None:
        """Sends the tokens of later dispatches, replayed ones too, by `placement`. Collective; waits as `check` does.

        Each rank keeps its number of seats, and earlier routes still lead to the same seats. The weights are the
        caller's to move; see `ferry.torch.move_experts`.
        """
        try:
            seats = self._seats_of(placement)
        except Error as error:
            self._runtime.refuse(error, "place")
        self._runtime.native.place(seats, self._runtime.stream())
        self._has_replicas = placement.has_replicas

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes every rank's last calls and steps, a dead rank's too, as a timeline that Perfetto opens."""
        if not isinstance(path, str | os.PathLike) or "\0" in str(path):
            raise self._runtime.named(
                InvalidType(f"path is {path!r}; pass a file's name, as a str or a Path"), "save_trace"
            )
        exchanges = find_exchanges(os.getpid(), self.name)
        if not exchanges:
            raise self._runtime.named(
                InvalidValue("the Exchange is closed; save the trace before closing it"), "save_trace"
            )
        write_trace(exchanges, path)

    def close(self) -> None:
        """Lets this rank's queued calls finish, frees everything, and raises any error not yet raised.

        Idempotent. Ranks may close in any order.
        """
        _masking.discard(self._runtime)
        self._runtime.close()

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

    def _seats_of(self, placement: Any) -> _native.Seats:
        if not isinstance(placement, Placement):
            raise InvalidType(f"placement is a {type(placement).__name__}; pass a ferry.Placement")
        if placement.num_experts != self.num_experts:
            raise InvalidValue(
                f"placement is for {placement.num_experts} experts, and num_experts is {self.num_experts}; "
                "make one for that many"
            )
        return _native.Seats(placement.seats, placement.shares)
