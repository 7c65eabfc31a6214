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
        """Sends a row to each of a token's experts, cast to FP8 by default, and never makes the host wait.

        Returns the rows as [local experts, ranks times the most tokens, hidden], their counts, a handle, an event
        and the hook that receives, if one is asked for.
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
        """Sums each token's rows with its weights, in FP32 and in top-k order, leaving out slots with a negative id.

        With `overlap`, rows are taken only once their signal has reached its value.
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
        """The rows that the next combine with `zero_copy` takes. Peers read them in place, if the buffer has room."""
        runtime = self._require_low_latency("get_next_low_latency_combine_buffer")
        try:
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
        """Nothing needs cleaning. With `enable_shrink`, it meets the peers and masks those that do not come."""
        runtime = self._require_low_latency("clean_low_latency_buffer")
        if self._masks is not None:
            nothing = torch.empty((0, 1), dtype=torch.bfloat16, device=runtime.device)
            was_settled, runtime.is_settled = runtime.is_settled, True  # only the caller's own rows choose the device
            try:
                self.low_latency_dispatch(nothing, nothing.long(), 0, runtime.ranks, use_fp8=False)
            finally:
                runtime.is_settled = was_settled

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Sets or clears a rank's mask. All other ranks do the same, between the same two calls."""
        with self._masks_for("low_latency_update_mask_buffer") as masks:
            rank = count("rank_to_mask", rank_to_mask, 0, self._room.ranks - 1)
            if mask:
                masks.mask(rank)
            else:
                masks.clear([rank])

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """In the stream's order, fills a tensor that has an element for each rank with 1 for a masked rank, and 0 for
        the others. A rank whose own results are void finds itself masked.
        """
        with self._masks_for("low_latency_query_mask_buffer") as masks:
            if shape_of("mask_status", mask_status, "ranks")[0] != self._room.ranks:
                raise InvalidValue(f"mask_status has shape {list(mask_status.shape)}; pass [{self._room.ranks}]")
            masks.query(mask_status)

    def low_latency_clean_mask_buffer(self) -> None:
        """Clears every mask. All ranks do the same, between the same two calls."""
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
