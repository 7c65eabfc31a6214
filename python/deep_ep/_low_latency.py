"""The low-latency mode of DeepEP's first API, through Ferry's slots."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

import ferry
from deep_ep import _padded
from deep_ep._buffer_runtime import BufferRuntime, collective
from deep_ep._errors import InvalidValue
from deep_ep._masks import Masks
from deep_ep._padded import Handle
from deep_ep._scope import BufferScope
from deep_ep._sizes import LowLatencyRoom
from deep_ep._tensors import Rows, Tensor, count, shape_of
from deep_ep.utils.event import EventHandle, EventOverlap
from ferry._runtime.stream_scope import current_stream, order

Hook = Callable[[], None]

Step = Callable[[], object]
Dispatched = tuple[Rows, Tensor, Handle, EventOverlap, Hook | None]
Combined = tuple[Tensor, EventOverlap, Hook | None]


def _counting_waits(scope: BufferScope, name: str, waits: Any) -> list[Step]:
    """Returns what is to be done once the rows are in."""
    if waits is None:
        return []
    so_far = scope.runtime.wait_nanoseconds()
    if shape_of(name, waits, "ranks") != so_far.shape or (waits.dtype, waits.device) != (so_far.dtype, so_far.device):
        raise InvalidValue(
            f"{name} is {waits.dtype} {list(waits.shape)}; pass int64 [{len(so_far)}] on {so_far.device}"
        )
    scope.runtime.calls.follow()
    before = scope.keep(so_far.clone())
    return [lambda: waits.add_(so_far - before)]


def _end(
    scope: BufferScope, receiver: Hook | None, steps: list[Step], *inputs: Any
) -> tuple[EventOverlap, Hook | None]:
    """Takes `steps` once the rows are in, on the stream that they came on."""
    scope.has_begun = True
    if receiver is None:
        for step in steps:
            scope.make_current()
            step()
        return scope.end(*inputs, holds=True), None
    index = scope.runtime.cuda_index
    sender = current_stream(index) if index >= 0 else None

    def receive() -> None:
        receiver()
        with torch.cuda.stream(sender) if sender is not None else contextlib.nullcontext():
            while steps:
                steps.pop()()
        if sender is not None and sender is not current_stream(index):
            order(sender, current_stream(index))

    return EventOverlap(), receive


def _ended(asynchronous: Any, hooked: Any) -> tuple[EventOverlap, Hook | None]:
    """For a call that the host has waited for."""
    return EventOverlap(EventHandle() if asynchronous else None), _nothing_to_receive if hooked else None


def _refuse_both() -> NoReturn:
    raise InvalidValue("async_finish and return_recv_hook are both set; choose one")


def _nothing_to_receive() -> None:
    pass


class LowLatencyCalls:
    _low_latency: BufferRuntime | None = None
    _room: LowLatencyRoom
    _masks: Masks | None = None

    _arena: tuple[ferry.Exchange, Tensor] | None = None
    _combine_buffer: Tensor | None = None

    @collective("_low_latency")
    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        x_global_scale: Tensor | None = None,
        use_nvfp4: bool = False,
        use_ue8m0_for_sf: bool = False,
        topk_weights: Tensor | None = None,
    ) -> Dispatched:
        """Sends each token to each of its experts, into outputs of a fixed shape. Collective.

        The host does not wait, so the call can be captured in a CUDA graph. It uses up to 64 SMs. In the shapes,
        `capacity` is `ranks * num_max_dispatch_tokens_per_rank`.

        The handle works on any `Buffer` of the same group and size. Pass it on as it is. The storage of its `src_info`
        carries the route, so a `clone()` is refused. A change to `src_info` or `layout_range` is refused too, if
        PyTorch's version counter shows it. The counter misses writes by your own kernels or through `.data`, and rows
        then still follow the route of the dispatch.

        Args:
            x: bfloat16 `[tokens, hidden]`.
            topk_idx: `[tokens, topk]`, each token's experts. A negative id selects none.
            num_max_dispatch_tokens_per_rank: The most tokens that any rank sends. The same on all ranks.
            num_experts: The number of experts on all ranks together.
            cumulative_local_expert_recv_stats: int32 `[local_experts]`. The call adds its counts to it.
            dispatch_wait_recv_cost_stats: int64 `[ranks]`. The call adds the time that it waited for each rank, in
                nanoseconds where DeepEP adds cycles. Calls in flight together may count one another's waits.
            use_fp8: Casts the rows to FP8 E4M3, with one scale for each 128 values.
            round_scale: Makes the scales powers of two.
            use_ue8m0: Packs four scales' exponents into each int32. It needs `round_scale`.
            async_finish: The call runs on the communication stream. Wait for the returned event before you use the
                outputs.
            return_recv_hook: The call only sends, and the returned hook receives. It excludes `async_finish`. All ranks
                must use a hook for the same calls, and a second send waits until every rank has made the first. If you
                call the hook on another stream, that stream waits for the rows.
            x_global_scale: For `use_nvfp4`, a float32 tensor on the device, the same on all ranks. Its first value
                serves all experts.
            use_nvfp4: Casts the rows to NVFP4, as DeepEP's hybrid branch does. It needs `use_fp8=False`. The rows are
                then uint8 `[capacity, hidden / 2, local_experts]`. One more kernel arranges their scales in the tiles
                that block-scaled GEMMs read, `[32, 4, ceil(capacity / 128), 4, ceil(hidden / 64), local_experts]`.
            use_ue8m0_for_sf: Refused if set.
            topk_weights: Refused if given.

        Returns:
            A tuple of five.

            - The rows, `[local_experts, capacity, hidden]`. After a cast they are paired with their scales. FP8 scales
              are column-major float32 `[local_experts, capacity, hidden / 128]`, or with `use_ue8m0` int32
              `[local_experts, capacity, hidden / 512]`.
            - The counts, int32 `[local_experts]`. Only the first so many rows of each expert are valid.
            - The handle, for `low_latency_combine`.
            - An `EventOverlap`.
            - The hook, or None.
        """
        runtime = self._low_latency or self._require_low_latency("low_latency_dispatch")
        if not runtime.is_settled:
            runtime.settle(x)
        masks = self._masks
        if masks is not None:
            masks.before_call(starts_afresh=True)
        if use_ue8m0_for_sf or topk_weights is not None:
            name = "use_ue8m0_for_sf" if use_ue8m0_for_sf else "topk_weights"
            raise InvalidValue(f"{name} is not offered by Ferry's low-latency dispatch; leave it out")
        if async_finish and return_recv_hook:
            _refuse_both()
        most, experts = _padded.checked_sizes(self._room, x, topk_idx, num_max_dispatch_tokens_per_rank, num_experts)
        cast = _padded.cast_for(use_fp8, round_scale, use_ue8m0, use_nvfp4)
        load, waits = cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats
        if not async_finish and waits is None and not use_nvfp4 and (masks is None or runtime.cuda_index >= 0):
            rows, scales, counts, handle, hook = runtime.calls.dispatch_padded(
                x, topk_idx, most, experts, cast, None, None, load, bool(return_recv_hook), None
            )
            return rows if scales is None else (rows, scales), counts, handle, EventOverlap(), hook

        arguments = runtime, x, topk_idx, most, experts, cast, x_global_scale, waits
        if masks is None or runtime.cuda_index >= 0:
            return self._dispatch(*arguments, load, async_finish, return_recv_hook)
        got = masks.complete(functools.partial(self._dispatch, *arguments, load, False, False))
        return *got[:3], *_ended(async_finish, return_recv_hook)

    @staticmethod
    def _dispatch(
        runtime: BufferRuntime,
        x: Tensor,
        ids: Tensor,
        most: int,
        experts: int,
        cast: int,
        global_scale: Any,
        waits: Any,
        load: Any,
        asynchronous: Any,
        hooked: Any,
    ) -> Dispatched:
        with BufferScope(runtime) as scope:
            steps = _counting_waits(scope, "dispatch_wait_recv_cost_stats", waits)
            scope.overlap(asynchronous)
            first = by_row = swizzled = None
            if cast == _padded.NVFP4:
                first = _padded.first_value(global_scale)
                by_row, swizzled, finish = _padded.nvfp4_scales(scope, experts, most, x.shape[1])
                steps.append(finish)
            rows, scales, counts, handle, receiver = runtime.calls.dispatch_padded(
                x, ids, most, experts, cast, first, by_row, load, bool(hooked), scope
            )
            if swizzled is not None:
                rows, scales = rows.permute(1, 2, 0), swizzled
            ending = _end(scope, receiver, steps, x, ids, first, load, waits)
            return rows if scales is None else (rows, scales), counts, handle, *ending

    @collective("_low_latency")
    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Handle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        *,
        overlap: bool = False,
        src_signals: Tensor | None = None,
        src_signal_expect_value: int = 0,
        packed_recv_count: Tensor | None = None,
        comp_signal: Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int | None = None,
    ) -> Combined:
        """Returns the experts' rows to their tokens' ranks, and makes each token's weighted sum. Collective.

        The sum is made in FP32 and in top-k order. It leaves out the slots whose id is negative.

        Args:
            x: bfloat16 `[local_experts, capacity, hidden]`, in the order of the dispatch.
            topk_idx: `[tokens, topk]`, this rank's ids in the dispatch.
            topk_weights: float32 `[tokens, topk]`.
            handle: From `low_latency_dispatch`.
            use_logfmt: Sends the rows in DeepEP's 10-bit logarithmic format, with the same bits on GPUs and CPUs. Rows
                stay exact if `hidden` is not a multiple of 512. The format saves bytes within a node and none between
                nodes, and makes the kernel slower. On GPUs across nodes, `hidden` may be at most 16,384.
            zero_copy: Takes the rows from `get_next_low_latency_combine_buffer`. `x` must have that shape.
            async_finish: As in `low_latency_dispatch`.
            return_recv_hook: As in `low_latency_dispatch`.
            out: `[tokens, hidden]`, to write the sums into.
            combine_wait_recv_cost_stats: int64 `[ranks]`, like `dispatch_wait_recv_cost_stats`.
            overlap: Reads rows only once their signal has reached its value, so that the experts' GEMM may still be
                running. Pass either `src_signals` or `comp_signal`.
            src_signals: 32-bit integers `[local_experts]`, a signal for each expert.
            src_signal_expect_value: The value that those signals must reach.
            packed_recv_count: Ignored.
            comp_signal: Contiguous 32-bit integers, `ceil(capacity / block_m)` for each local expert.
            block_m: The rows that one element of `comp_signal` stands for.
            threshold: The value that those signals must reach.
            num_sms: With `overlap`, the most SMs that the call uses.

        Returns:
            The sums `[tokens, hidden]`, an `EventOverlap`, and the hook or None.
        """
        runtime = self._low_latency or self._require_low_latency("low_latency_combine")
        if not runtime.is_settled:
            runtime.settle(x)
        masks = self._masks
        if masks is not None:
            masks.before_call(starts_afresh=False)
        if async_finish and return_recv_hook:
            _refuse_both()
        rows = self._zero_copy_rows(x) if zero_copy else x
        ready = sms = None
        if overlap:
            route = runtime.calls.padded_route(handle)
            ready = _padded.gate(route, comp_signal, block_m, threshold, src_signals, src_signal_expect_value)
            sms = None if num_sms is None else count("num_sms", num_sms, 1)
        arguments = rows, topk_idx, topk_weights, handle, bool(use_logfmt), out, ready, sms
        waits = combine_wait_recv_cost_stats
        if not async_finish and waits is None and (masks is None or runtime.cuda_index >= 0):
            combined, hook = runtime.calls.combine_padded(*arguments, bool(return_recv_hook), None)
            return combined, EventOverlap(), hook

        signals = comp_signal if src_signals is None else src_signals
        call = functools.partial(self._combine, runtime, arguments, waits, signals if overlap else None)
        if masks is None or runtime.cuda_index >= 0:
            return call(async_finish, return_recv_hook)
        return masks.complete(functools.partial(call, False, False))[0], *_ended(async_finish, return_recv_hook)

    @staticmethod
    def _combine(
        runtime: BufferRuntime, arguments: tuple[Any, ...], waits: Any, signals: Any, asynchronous: Any, hooked: Any
    ) -> Combined:
        rows, ids, weights, handle, log_format, out, ready, sms = arguments
        with BufferScope(runtime) as scope:
            steps = _counting_waits(scope, "combine_wait_recv_cost_stats", waits)
            scope.overlap(asynchronous)
            combined, receiver = runtime.calls.combine_padded(
                rows, ids, weights, handle, log_format, out, ready, sms, bool(hooked), scope
            )
            return combined, *_end(scope, receiver, steps, rows, ids, weights, handle[0], out, signals, waits)

    def get_next_low_latency_combine_buffer(self, handle: Handle) -> Tensor:
        """Returns the tensor that the next combine with `zero_copy` reads. Write the experts' results into it.

        It is contiguous bfloat16 `[local_experts, capacity, hidden]`, and peers read it in place. If `num_rdma_bytes`
        has no room for it, it is an ordinary tensor, and the combine stages its rows.
        """
        runtime = self._require_low_latency("get_next_low_latency_combine_buffer")
        try:
            if runtime.native.is_asleep:
                raise InvalidValue("the buffer is asleep; call wake() on all ranks first")
            route = runtime.calls.padded_route(handle)
            runtime.calls.follow()  # an earlier combine may be reading it on another stream
        except ferry.Error as error:
            raise runtime.failure(error, "get_next_low_latency_combine_buffer", is_collective=False) from None
        shape = route.local_experts, route.group_rows, handle[3]
        if 2 * shape[0] * shape[1] * shape[2] > self._room.arena_bytes:
            self._combine_buffer = torch.empty(shape, dtype=torch.bfloat16, device=runtime.device)
            return self._combine_buffer
        if self._arena is None or self._arena[0] is not runtime.exchange:
            with torch.inference_mode(False):
                self._arena = runtime.exchange, runtime.exchange.empty(self._room.arena_bytes // 2, torch.bfloat16)
        self._combine_buffer = self._arena[1].detach().as_strided(shape, (shape[1] * shape[2], shape[2], 1))
        return self._combine_buffer

    @collective("_low_latency")
    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int) -> None:
        """Does nothing, because Ferry's buffers never need cleaning.

        With `enable_shrink` the call is collective: it meets the peers, and masks those that do not come.
        """
        runtime = self._require_low_latency("clean_low_latency_buffer")
        if self._masks is not None:
            nothing = torch.empty((0, 1), dtype=torch.bfloat16, device=runtime.device)
            was_settled, runtime.is_settled = runtime.is_settled, True  # only the caller's own rows choose the device
            try:
                self.low_latency_dispatch(nothing, nothing.long(), 0, runtime.ranks, use_fp8=False)
            finally:
                runtime.is_settled = was_settled

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Sets or clears the mask of one rank. It needs `enable_shrink`.

        A mask holds for the whole group, so all the other ranks must make the same change between the same two calls.

        - Setting a mask takes effect in the next call, which first gives a live rank 1 s to finish its own calls.
        - Clearing waits for this rank's calls, and takes effect in the next dispatch or `clean_low_latency_buffer`. It
          needs free memory for a second `num_rdma_bytes`.
        - Once any call has been captured in a graph, both take effect at once, because the host cannot see a replay
          coming. Clearing then waits for the other ranks to clear too.
        - A cleared rank that does not come back counts as late, and is masked again. The wait for it starts anew
          whenever another cleared rank comes back.
        - A handle from before a rank was masked still serves a combine, which leaves that rank out. A handle from
          before a rank came back is refused.

        A masked rank that is still alive asks to rejoin when it clears its own mask, or in its first dispatch after a
        query. That keeps it from meeting the others' first layer with a later one of its own. It then waits up to the
        timeout for the others to clear its mask. A rank that has never made a query asks in its next dispatch, but
        stays out if it has made fewer dispatches than the others had made at their first query.

        Args:
            rank_to_mask: A rank of the group.
            mask: True sets its mask, and False clears it.
        """
        with self._masks_for("low_latency_update_mask_buffer") as masks:
            rank = count("rank_to_mask", rank_to_mask, 0, self._room.ranks - 1)
            if mask:
                masks.mask(rank)
            else:
                masks.clear([rank])

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Writes 1 for each masked rank and 0 for the others. It needs `enable_shrink`.

        Read the mask after each forward pass. If it is clear and no call has raised, the pass was exact. Otherwise the
        pass may lack the masked ranks' experts. To have those ranks back, clear the mask on all ranks and repeat the
        pass. No rank needs to capture its graphs again.

        The low-latency calls of a masked rank raise nothing. They give NaN, unless all their rows had come before the
        mask was set. A rank whose calls give NaN, for whatever reason, finds itself masked.

        The kernels cannot leave out a rank that stops half way through a send, or one that is lost in the first call
        after a call that failed on all ranks. On a GPU the calls then give NaN, a later call raises, and the mask stays
        set until it is cleared. On CPUs the call is repeated without that rank. If some survivors had completed the
        call already, as can happen across nodes, all of them raise instead, and can then repeat the pass.

        Args:
            mask_status: int32 `[ranks]`. It is written in stream order, and the query can be captured in a graph.
        """
        with self._masks_for("low_latency_query_mask_buffer") as masks:
            if shape_of("mask_status", mask_status, "ranks")[0] != self._room.ranks:
                raise InvalidValue(f"mask_status has shape {list(mask_status.shape)}; pass [{self._room.ranks}]")
            masks.query(mask_status)

    def low_latency_clean_mask_buffer(self) -> None:
        """Clears the masks of all ranks, by the rules of `low_latency_update_mask_buffer`."""
        with self._masks_for("low_latency_clean_mask_buffer") as masks:
            masks.clear(range(self._room.ranks))

    def _require_low_latency(self, call: str) -> BufferRuntime:
        if self._low_latency is None:
            raise InvalidValue(f"{call}: the Buffer has no low-latency mode; create it with low_latency_mode=True")
        return self._low_latency

    @contextlib.contextmanager
    def _masks_for(self, call: str) -> Iterator[Masks]:
        if self._masks is None:
            raise InvalidValue(f"{call}: the Buffer has no masks; create it with low_latency_mode and enable_shrink")
        try:
            yield self._masks
        except ferry.Error as error:
            raise self._require_low_latency(call).failure(error, call, is_collective=False) from None

    def _zero_copy_rows(self, x: Any) -> Tensor:
        if self._combine_buffer is None or shape_of("x", x, "experts", "rows", "hidden") != self._combine_buffer.shape:
            raise InvalidValue("zero_copy needs get_next_low_latency_combine_buffer first, and an x of its shape")
        return self._combine_buffer
