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
    """One rank's end of an expert-parallel exchange, much as a communicator is in NCCL.

    Creating one is collective, and allocates all the memory that the exchange needs. All ranks must pass the same
    `num_experts`, `hidden`, `topk`, `max_tokens`, `expert_ranks`, `placement`, `ring_bytes` and `max_ranks`, and the
    same kind of `device`. Use it in a `with` block, or call `close`.

    The arguments `group`, `num_experts`, `hidden`, `topk`, `max_tokens` and `arena_bytes` become attributes.

    Args:
        group: The ranks that take part. The attribute `group` has the size `max_ranks`.
        num_experts: The number of experts on all ranks together.
        hidden: The usual width of a row. A call may use another.
        topk: The usual number of experts for each token. A call may use another.
        max_tokens: The most tokens that a rank may pass to a padded, source or hooked call. With `hidden` and
            `topk`, it sizes the decoding slots: the buffers that peers fill without asking first. Pass 0 if the
            exchange never decodes.
        device: `"cpu"`, `"cuda"`, `"cuda:N"` or a `torch.device`. `"cuda"` is PyTorch's current GPU, which by
            default is that of the local rank; see `Group.from_env`.
        arena_bytes: The size of this rank's arena, the memory that `empty` and `use_arena` allocate from. It is
            0 by default, because it is allocated at once and the right size depends on your batches.
        num_sms: The most SMs that a call uses. `FERRY_MAX_SMS` caps it, and so does the rank's share of a shared
            GPU. The default is 16. But a call through the decoding slots by default takes as many as make it
            quickest: up to 64, and less than half of the GPU. Pass a number if other kernels run beside those calls.
            They stay at 16 across nodes, in a combine with `ready`, and where more than two ranks share a GPU.
        timeout: How long to wait for a live peer while no rank makes progress, in seconds or as a `timedelta`. It
            applies to this constructor too. The default is `FERRY_TIMEOUT`.
        expert_ranks: Each expert's rank. By default the ranks own consecutive blocks of experts, and the first
            `num_experts % group.size` ranks own one more than the rest.
        placement: A `Placement`, in place of `expert_ranks`. It may have replicas and empty seats.
        ring_bytes: The staging memory of calls that do not use the decoding slots. The default is 8 MiB on GPUs and
            3 MiB on CPUs. The minimum is 16 KiB for each rank, counting at least 2 ranks and at most 32.
        auto_mask: If true, a call that finds a rank lost or late calls `mask` for it, and then raises once. Only
            one open exchange in a process may set this.
        max_ranks: The size that the group may grow to. The extra ranks start masked, and `admit` lets them in.
            Each gets as many empty seats as rank 0 has seats, unless `placement` lists all `max_ranks` ranks; the
            first ranks must then hold every expert. The window, the padded layout's default `capacity` and the
            limit on seats all count `max_ranks` ranks.
        across_nodes: Pass true if all ranks are on one host now, but later ones may come from other hosts. The
            ranks then listen on every interface. On GPUs they use the kernels for several nodes, which decode more
            slowly and have no source layout. A `max_ranks` above 72 implies it.

    Raises:
        Mismatch: The ranks' settings differ.
        ResourceError: The machine lacks something that the exchange needs.
        PeerTimeout: A rank did not come in time. With a group from `Group.from_env` or `Group.from_ticket` you may
            try again, though all ranks then get `Mismatch` if the others had just finished waiting. A PyTorch or
            MPI group has its own timeouts and errors.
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
        """The device of all arrays: `"cpu"` or `"cuda:N"`."""
        return "cpu" if self._runtime.cuda_index < 0 else f"cuda:{self._runtime.cuda_index}"

    @property
    def local_experts(self) -> list[int]:
        """The ids of this rank's experts, in the order of their groups in `Dispatched.rows`.

        The ids rise, unless a placement orders them otherwise. A placement may also repeat an id, or have -1 for an
        empty seat.
        """
        return self._runtime.native.local_experts

    @property
    def placement(self) -> Placement:
        """The `Placement` in use, which lists every rank's experts."""
        seats = self._runtime.native.placement
        return Placement(self.num_experts, seats.experts, seats.shares or None)

    @property
    def num_sms(self) -> int:
        """A call's SM budget after its caps, or 0 on CPUs. If you gave no `num_sms`, decoding may take more."""
        return self._runtime.native.num_sms

    @property
    def window_bytes(self) -> int:
        """The size of this rank's window: the device memory that the exchange holds, not counting the arena."""
        return self._runtime.native.window_bytes

    @property
    def name(self) -> str:
        """The exchange's name in `ferry status`. It is the same on all ranks."""
        return self._runtime.native.name

    @property
    def ticket(self) -> str:
        """A secret that lets a new process join as a masked rank; see `Group.from_ticket`. Keep it like a password.

        It is one line of text, the same on all ranks, and begins with its format's version. A `ferry 1` ticket is valid
        while the exchange has a member. An exchange that has spanned nodes, or expects to, has a `ferry 2` ticket. That
        lists the members' addresses, and is valid while one of them is left. `admit` may renew it.
        """
        return self._runtime.native.ticket

    @property
    def masked(self) -> list[int]:
        """The ranks that the exchange goes on without; see `mask`."""
        return self._runtime.native.masked()

    @property
    def network(self) -> Network:
        """A `Network`, which says which ranks share a node and how this rank reaches the other nodes."""
        return Network(*self._runtime.native.network())

    def ping(self, peer: int) -> float:
        """Returns the seconds that a message takes to reach a rank on another node and come back.

        It is not collective: `peer` makes no call for it.

        Raises:
            PeerTimeout: No answer came within 5 s.
        """
        return self._runtime.native.ping(peer)

    @property
    def expert_load(self) -> Array:
        """int64 `[local experts]` on the device: how many rows each local expert has received.

        Every dispatch with `topk_ids` and the exchange's own `num_experts` adds its `counts`, in a graph replay too.
        The array is a live view, so zero it to start again.
        """
        return self._runtime.expert_load()

    @property
    def wait_nanoseconds(self) -> Array:
        """int64 `[ranks]` on the device: how long this rank has waited for each rank.

        It counts waits for a rank to join a call or to free its decoding slots, but not waits for rows. Like
        `expert_load`, it is a live view.
        """
        return self._runtime.arena.view_counters(self._runtime.native.wait_nanoseconds())

    @_collective
    def dispatch(
        self,
        x: Array,
        topk_ids: Array | None = None,
        topk_weights: Array | None = None,
        **options: Unpack[DispatchOptions],
    ) -> Dispatched:
        """Sends each token to the ranks that own its experts. Collective.

        Ranks may have different numbers of tokens, or none. They must agree on `topk`, and on the width and dtype of
        the rows and scales as they are sent.

        The call is differentiable in `x` and `topk_weights`, except in the source layout. Its backward pass is a
        combine, so the ranks must also agree on which inputs require gradients.

        Args:
            x: `[tokens, hidden]` in bfloat16, float16, float32, float8_e4m3fn or uint8.
            topk_ids: `[tokens, topk]` in int32 or int64: each token's experts. -1 means no expert, and an id may
                repeat. Leave it out if you pass `route`.
            topk_weights: `[tokens, topk]` in float32. By default every weight is 1.
            **options: `layout`, `capacity`, `cast`, `route` and the other keywords of `DispatchOptions`.

        Returns:
            A `Dispatched`. By default its `rows` are `[n, hidden]`, grouped by local expert. Pass its `route` to
            `combine`.

        Raises:
            Overflow: Some rank's `capacity` or `out` is too small. No rows are delivered.
        """
        is_plain = not (getattr(x, "requires_grad", False) or getattr(topk_weights, "requires_grad", False))
        if is_compiled_or_autocast() or (not is_plain and has_gradient(x, topk_weights)):
            return cast(Dispatched, _operators().dispatch(self._runtime, x, topk_ids, topk_weights, options))
        return self._runtime.dispatch(x, topk_ids, topk_weights, options)

    @_collective
    def combine(self, rows: Array, route: Route, **options: Unpack[CombineOptions]) -> Array:
        """Sends the experts' outputs back to their tokens' ranks, and sums them for each token. Collective.

        Sums are made in FP32 and in a fixed order: first the biases, then the terms below. A token with no expert gets
        its biases, or zeros.

        - Expert layout: one term from each rank, in rank order. It is the weighted sum of that rank's rows for the
          token, in top-k order, rounded to the dtype of `rows`.
        - Rank and source layouts: one row from each rank, in rank order. Ferry applies no weights, so apply
          `Dispatched.topk_weights` yourself.
        - Padded layout: each row times its weight, in top-k order, with one fused multiply-add each. The sum starts at
          +0 and is rounded once.

        The call is differentiable in `rows`, in `bias`, and in the dispatch's `topk_weights` where it applies them. Its
        backward pass is a dispatch along the route.

        Args:
            rows: The experts' outputs in bfloat16, float16 or float32. They are laid out like `Dispatched.rows`,
                but may have any width.
            route: The `Dispatched.route` of that dispatch.
            **options: `bias`, `weighted`, `out` and the other keywords of `CombineOptions`.

        Returns:
            `[tokens, width of rows]`, in the dtype of `rows` or in `out_dtype`.
        """
        biases = biases_of(options["bias"]) if "bias" in options else ()
        is_plain = route.__class__ is Route and not biases and not getattr(rows, "requires_grad", False)
        if is_compiled_or_autocast() or (not is_plain and has_gradient(rows, getattr(route, "_edge", None), *biases)):
            return _operators().combine(self._runtime, rows, route, options)
        return self._runtime.combine(rows, route, biases, options)

    def combine_buffer(self, route: Route, dtype: Any, hidden: int | None = None) -> Array:
        """Returns memory for the experts' outputs in the source layout, which peers read with no copy.

        Write to it only between the route's dispatch and its combine. `combine` first copies any other array here.

        Args:
            route: The route of a dispatch in the source layout.
            dtype: bfloat16, float16 or float32, as a dtype or a name.
            hidden: The width of a row. The default is the exchange's.

        Returns:
            `[ranks, capacity, hidden]`, a view of the exchange's own memory.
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
        """Runs `dispatch` on the exchange's own stream, so that it overlaps work on the current stream.

        On CPUs the call finishes before it returns. The other arguments are those of `dispatch`.

        Args:
            after: A `torch.cuda.Event` or `Event`. The call starts after that event. By default it starts after
                everything that is queued on the current stream.

        Returns:
            The `Dispatched` and an `Event`. Call `event.wait()` before you use the result or overwrite the inputs.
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
        """Runs `combine` on the exchange's own stream; see `dispatch_async`.

        Returns:
            The `[tokens, hidden]` sums and an `Event`.
        """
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
        """Does only the sending half of `dispatch`, and holds no SM afterwards. `Hook` has the rules.

        It takes the arguments of `dispatch`, in any layout but the source layout. With `topk_ids` in the expert or rank
        layout, it needs `capacity` and cannot drop rows. You may overwrite the inputs at once. Leave `out` and
        `out_scales` alone until the hook.

        Returns:
            The `Dispatched` and a `Hook`. The result, with its route, is valid once you have called `hook()`.
        """
        call = functools.partial(self._runtime.dispatch, x, topk_ids, topk_weights, options)
        return self._runtime.run_with_hook(call, [x, topk_ids, topk_weights, *options.values()], options)

    @_collective
    def combine_with_hook(self, rows: Array, route: Route, **options: Unpack[CombineOptions]) -> tuple[Array, Hook]:
        """Does only the sending half of `combine`, and holds no SM afterwards. `Hook` has the rules.

        You may overwrite `rows` at once. Leave `bias` and `out` alone until the hook.

        Returns:
            The `[tokens, hidden]` sums and a `Hook`. The sums are valid once you have called `hook()`.
        """
        biases = biases_of(options.get("bias"))
        call = functools.partial(self._runtime.combine, rows, route, biases, options)
        return self._runtime.run_with_hook(call, [rows, route, *biases, *options.values()], options)

    @_collective
    def barrier(self) -> None:
        """Makes the current stream (on CPUs, the caller) wait until every rank has reached its barrier. Collective."""
        self._runtime.native.barrier(_native.Gradients.NONE, self._runtime.stream())

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Array:
        """Returns an uninitialised array in the arena, where peers can read and write it directly. Not collective.

        In the rank and padded layouts, pass one as dispatch's `out` or as combine's `rows`. This rank's rows then skip
        the copy through staging memory. With scales, `out_scales` must be in the arena too. These calls accept arena
        arrays, but still stage the rows:

        - Calls in the expert layout, hooked calls, and combines with `ready` or `cast`.
        - All calls of an exchange that spans nodes, or on GPUs of one that ever did.
        - A dispatch through the decoding slots, between two ranks that do not both skip the staging.
        - On GPUs, in the decoding slots: the dispatch of a rank with fewer than 32 tokens, and the combine of one with
          fewer than 4. Staging so few is quicker.
        - On GPUs, any combine, and a dispatch through the decoding slots, if the array's address or strides are not
          multiples of 16 bytes.

        The memory returns to the arena when its last view is dropped, so keep the array while a captured graph or
        another stream needs it. `empty` makes the current stream wait for the other streams that have used the
        exchange. The array may outlive the exchange.

        Args:
            shape: The array's shape.
            dtype: A NumPy or PyTorch dtype, or its name.

        Returns:
            A PyTorch tensor on a GPU or for a PyTorch dtype, and otherwise a NumPy array.

        Raises:
            ResourceError: The arena is full.
        """
        try:
            request = self._runtime.arena.check_empty(shape, dtype)
        except Error as error:
            raise self._runtime.named(error, "empty") from None
        return self._runtime.arena.empty(*request)

    def use_arena(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context manager in which PyTorch allocates this thread's tensors of over 1 MiB in the arena.

        They are ordinary tensors: they can be resized and recorded on streams, and may outlive the exchange. Blocks may
        nest. Put only the operation that makes the experts' outputs in the block. Intermediates, tensors saved for the
        backward pass and cuBLAS's workspace would take room too.

        - The first use takes the arena's largest free range until `close`, so call `empty` before it.
        - A tensor that does not fit gets ordinary memory, which the pool keeps until `close`. Later blocks use the
          ordinary allocator until there is room again. Once such tensors add up to the arena's size, Ferry warns, and
          PyTorch may prefer their memory to the arena's.
        - A backward pass runs on another thread, so it needs a block inside your own `backward`.
        - The block does nothing in a CUDA graph capture, so use arrays that `empty` made beforehand. It does nothing
          inside compiled code either, but it may surround a compiled call.
        - It also does nothing on CPUs, with no arena, during a sleep, while another thread is in such a block, before
          PyTorch 2.11, or with the allocator setting `backend:cudaMallocAsync` or `max_split_size_mb`.
        """
        import torch

        pool = None if torch.compiler.is_compiling() or self.is_asleep else self._runtime.arena.open_pool(self._runtime)
        return contextlib.nullcontext() if pool is None else pool.use()

    def mem_pool(self, num_bytes: int | None = None) -> Any:
        """Returns the `torch.cuda.MemPool` behind `use_arena`, and gives the current stream a share of it.

        PyTorch reuses memory only within a stream, so each stream needs a share of at least 10 MiB. The first stream to
        use the pool takes all of it, unless that stream has called `mem_pool(num_bytes)`. A stream with no share gets
        ordinary memory. This call raises if there can be no pool, or no share.

        PyTorch's statistics count a share as reserved, and for a moment as allocated. Inside any pool, PyTorch does not
        empty its cache before it reports that the GPU is full.

        Args:
            num_bytes: The current stream's share, if it has none yet. The default is all that no other stream has.
        """
        try:
            if self.is_asleep:
                raise InvalidValue("the Exchange is asleep; call wake() on all ranks first")
            return self._runtime.arena.mem_pool(self._runtime, optional_integer("num_bytes", num_bytes))
        except Error as error:
            raise self._runtime.named(error, "mem_pool") from None

    def in_arena(self, array: Array) -> bool:
        """Returns whether `array`, of up to three dimensions, lies in the arena. It works on CPUs too."""
        try:
            view = view_of("array", array.detach() if hasattr(array, "detach") else array)
            if len(view[3]) > 3:
                raise InvalidValue(f"array has shape {list(view[3])}; reshape it to at most three dimensions")
        except Error as error:
            raise self._runtime.named(error, "in_arena") from None
        return self._runtime.native.in_arena(view)

    def check(self) -> None:
        """Waits for this rank's calls and for the current stream, then raises any error that they met.

        It is not collective. For a call whose hook has not run, it waits until the peers have made that call.
        """
        self._runtime.native.check(self._runtime.stream())

    def mask(self, ranks: int | Iterable[int]) -> None:
        """Goes on without some ranks. Collective among the ranks that stay.

        It masks every rank that any caller names, and every rank that has gone. A live rank first gets 1 s to finish
        its call. A masked rank sends no tokens, and its experts contribute nothing unless they have replicas elsewhere.
        The other weights are not rescaled. If a masked rank wakes up, it gets `PeerLost`.

        Earlier routes, open hooks and queued calls become void. CUDA graphs, arena arrays, the counters and
        `local_experts` stay valid. The call needs free memory for a second window, and no other thread may use an arena
        array meanwhile. If the exchange has been captured or has handed out an array, it waits for the whole device.

        Args:
            ranks: A rank or several. A rank that names itself finishes its queued calls and leaves. After a
                `PeerTimeout`, an empty list on all ranks goes on with the late rank still in.

        Raises:
            PeerLost: The masking is done, but it spoilt a call that had not raised yet.
            InvalidValue: `ranks` is invalid. Only this rank raises, and the others go on waiting for it.
        """
        try:
            chosen = [integer("ranks", ranks)] if isinstance(ranks, numbers.Integral) else integers("ranks", ranks)
        except Error as error:
            raise self._runtime.named(error, "mask") from None
        self._runtime.native.mask(chosen, self._runtime.stream())

    @_collective
    def admit(self) -> list[int]:
        """Lets in the processes that are waiting to join as masked ranks; see `Group.from_ticket`. Collective.

        It takes milliseconds and does not wait for anyone to come, so call it between batches while `masked` is not
        empty. If it admits a rank, the effects on routes, graphs and memory are those of `mask`.

        If a newcomer has other settings, dies or stalls, the ranks print a warning and go on without it. A stall delays
        them by at most 20 s. If a newcomer does not answer at all, `admit` waits 1 s for it, at most once every 30 s.

        Returns:
            The ranks that were admitted, or an empty list.
        """
        return self._runtime.native.admit(self._runtime.stream())

    @_collective
    def place(self, placement: Placement) -> None:
        """Changes where later dispatches send their tokens. Collective.

        It waits as `check` does, and all hooks must have been called. CUDA graphs need no new capture, and earlier
        routes still lead to the same seats. It does not move the experts' weights; `ferry.torch.move_experts` does.

        If a rank dies during the call, read `placement` after `mask`. It is the same on all survivors.

        Args:
            placement: The new `Placement`, the same on all ranks. Each rank must keep its number of seats. It may
                not move an expert from a working rank to masked ranks alone.
        """
        try:
            seats = self._seats_of(placement)
        except Error as error:
            self._runtime.refuse(error, "place")
        self._runtime.native.place(seats, self._runtime.stream())
        self._has_replicas = placement.has_replicas

    @_collective
    def sleep(self) -> None:
        """Frees the exchange's memory until `wake`, as between the phases of reinforcement learning. Collective.

        It waits as `check` does, and all hooks must have been called. Until `wake`, every other collective call raises
        `InvalidValue`, and so do `empty`, `mem_pool` and `combine_buffer`.

        On a GPU one page stays, usually 2 MiB. The used part of the arena waits in host memory, and that is all of it
        once `use_arena` has been used. Touching an arena array or replaying a graph before `wake` can end the CUDA
        context. If you close the exchange without waking it, those arrays never come back. On CPUs they stay usable.

        CUDA graphs, arena arrays, the counters and the placement are valid after `wake`. Earlier routes are void, and
        views of the source layout lose their values. A second call does nothing.

        Raises:
            ResourceError: This rank has no host memory for its arena. Its peers raise too, and all stay awake.
        """
        self._runtime.native.sleep(self._runtime.stream())

    def wake(self) -> None:
        """Allocates the exchange's memory again after `sleep`, at the same addresses. Collective.

        It does not use the group, so a process group may have been destroyed meanwhile. It does nothing if the exchange
        is awake.

        Raises:
            ResourceError: This rank lacks the memory. Its peers raise too, and all stay asleep and may try again.
            PeerTimeout: A rank did not come in time. You may try again.
            PeerLost: A rank was lost during the sleep. It is now masked, and the exchange is awake.
        """
        self._runtime.native.wake(self._runtime.stream())

    @property
    def is_asleep(self) -> bool:
        """Whether the exchange is between `sleep` and `wake`."""
        return self._runtime.native.is_asleep

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes every rank's last calls, a dead rank's too, as a timeline that Perfetto opens. Not collective.

        The file is the one that `ferry trace` writes. Call this where you catch an error, before `close`.
        """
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
        """Lets this rank's queued calls finish, frees the exchange's memory, and raises any error not yet raised.

        Ranks may close in any order, and closing twice does nothing. Leaving a `with` block closes the exchange. So
        does garbage collection, which prints the error.

        An arena array or a counter that outlives the exchange keeps the whole window allocated. If `use_arena` was
        used, this calls `torch.cuda.empty_cache()`. A tensor from that pool keeps the window until the first such call
        after it is dropped.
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
