"""The low-latency mode of DeepEP's first API, through Ferry's slots."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import ferry
from deep_ep import _padded
from deep_ep._errors import InvalidValue, translated
from deep_ep._flight import Flight
from deep_ep._link import Link, collective
from deep_ep._masks import Masks
from deep_ep._padded import Handle
from deep_ep._sizes import LowLatencyRoom
from deep_ep._streams import current_stream, mark, set_stream
from deep_ep._tensors import Rows, Tensor, count, maybe_view, shape_of, view
from deep_ep.utils.event import CallEnd, EventHandle, EventOverlap
from ferry import _native
from ferry._streams import is_capturing

Hook = Callable[[], None]

_LOG_BLOCK = 512


class _Receive:
    """Receives on the stream of the call that sent, which the current stream then follows."""

    __slots__ = ("_flight", "_inputs", "_sender", "_then")

    def __init__(self, flight: Flight, inputs: Sequence[Any], then: Sequence[Callable[[], object]]) -> None:
        self._flight: Flight | None = flight
        self._inputs, self._then = inputs, then
        self._sender = current_stream(flight.link.cuda_index) if flight.link.cuda_index >= 0 else None

    def __call__(self) -> None:
        flight, sender = self._flight, self._sender
        if flight is None:
            return
        caller = None if sender is None else current_stream(flight.link.cuda_index)
        try:
            flight.link.native.receive(flight)
            if flight.link.cuda_index < 0:
                flight.link.native.check(0)
        except ferry.Error as error:
            raise translated(error) from None
        if caller is not sender:
            set_stream(sender)
        try:
            for step in self._then:
                step()
        finally:
            if caller is not sender and caller is not None and sender is not None:
                set_stream(caller)
                mark(sender).wait(caller)
        self._flight, self._inputs, self._then = None, (), ()


def _nothing_to_receive() -> None:
    pass


class LowLatencyCalls:
    _slots: Link | None = None
    _room: LowLatencyRoom
    _masks: Masks | None = None

    _arena: tuple[ferry.Exchange, Tensor] | None = None
    _combine_buffer: Tensor | None = None
    _arena_reader: EventHandle | None = None

    @collective("_slots")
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
    ) -> tuple[Rows, Tensor, Handle, EventOverlap, Hook | None]:
        """Sends a row to each of a token's experts, cast to FP8 by default, and never makes the host wait.

        Returns the rows as [local experts, ranks times the most tokens, hidden], their counts, a handle, an event
        and the hook that receives, if one is asked for.
        """

        def call(
            asynchronous: Any, hooked: Any, load: Tensor | None
        ) -> tuple[Rows, Tensor, Handle, EventOverlap, Hook | None]:
            with self._flight("low_latency_dispatch", x) as flight:
                if use_ue8m0_for_sf or topk_weights is not None:
                    name = "use_ue8m0_for_sf" if use_ue8m0_for_sf else "topk_weights"
                    raise InvalidValue(f"{name} is not offered by Ferry's low-latency dispatch; leave it out")
                cast = _padded.cast_for(use_fp8, round_scale, use_ue8m0, use_nvfp4)
                then = self._start(flight, asynchronous, hooked, dispatch_wait_recv_cost_stats)
                rows, counts, handle, finish = _padded.dispatch(
                    flight,
                    self._room,
                    x,
                    topk_idx,
                    num_max_dispatch_tokens_per_rank,
                    num_experts,
                    cast,
                    x_global_scale,
                    load,
                )
                if finish is not None:
                    then.append(finish)
                return rows, counts, handle, *self._end(flight, (x, topk_idx, x_global_scale, load), then)

        load = cumulative_local_expert_recv_stats
        if self._masks is None or self._is_capturing():
            return call(async_finish, return_recv_hook, load)
        # An attempt that fails may have counted already.
        trial_loads: list[Any] = []

        def attempt() -> tuple[Rows, Tensor, Handle, EventOverlap, Hook | None]:
            trial_loads.append(torch.zeros_like(load) if isinstance(load, Tensor) else load)
            return call(False, False, trial_loads[-1])

        rows, counts, handle, *_ = self._masks.complete(attempt)
        if load is not None:
            load += trial_loads[-1]
        return rows, counts, handle, *self._ended(async_finish, return_recv_hook)

    @collective("_slots")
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
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Sums each token's rows with its weights, in FP32 and in top-k order, leaving out slots with a negative id.

        With `overlap`, rows are taken only once their signal has reached its value.
        """

        def call(asynchronous: Any, hooked: Any) -> tuple[Tensor, EventOverlap, Hook | None]:
            with self._flight("low_latency_combine", x) as flight:
                route, ready = _padded.route_of(handle), None
                rows = self._zero_copy_rows(x) if zero_copy else x
                values = view("x", rows)
                if overlap:
                    ready = _padded.gate(route, comp_signal, block_m, threshold, src_signals, src_signal_expect_value)
                    flight.num_sms = None if num_sms is None else count("num_sms", num_sms, 1)
                logarithmic = bool(use_logfmt) and len(values[3]) == 3 and values[3][2] % _LOG_BLOCK == 0
                extras = _native.CombineExtras.padded(
                    view("topk_idx", topk_idx), view("topk_weights", topk_weights), logarithmic
                )
                options = _native.CombineOptions((), True, maybe_view("out", out), ready, extras)
                then = self._start(flight, asynchronous, hooked, combine_wait_recv_cost_stats)
                combined = flight.combine(values, route, options)
                inputs = rows, topk_idx, topk_weights, handle[0], out, comp_signal, src_signals
                event, hook = self._end(flight, inputs, then)
                if rows is self._combine_buffer:
                    self._arena_reader = event.event
                return combined if out is None else out, event, hook

        # The host cannot wait for a call whose signals it may be yet to set.
        if self._masks is None or overlap or self._is_capturing():
            return call(async_finish, return_recv_hook)
        return self._masks.complete(lambda: call(False, False))[0], *self._ended(async_finish, return_recv_hook)

    def get_next_low_latency_combine_buffer(self, handle: Handle) -> Tensor:
        """The rows that the next combine with `zero_copy` takes. Peers read them in place, if the buffer has room."""
        link = self._link_for_slots("get_next_low_latency_combine_buffer")
        route = _padded.route_of(handle)
        shape = route.local_experts, route.group_rows, handle[3]
        if isinstance(self._arena_reader, CallEnd) and not self._arena_reader.is_awaited:
            self._arena_reader.current_stream_wait()
        self._arena_reader = None
        if 2 * shape[0] * shape[1] * shape[2] > self._room.arena_bytes:
            self._combine_buffer = torch.empty(shape, dtype=torch.bfloat16, device=link.device)
            return self._combine_buffer
        if self._arena is None or self._arena[0] is not link.exchange:
            with torch.inference_mode(False):
                self._arena = link.exchange, link.exchange.empty(self._room.arena_bytes // 2, torch.bfloat16)
        self._combine_buffer = self._arena[1].detach().as_strided(shape, (shape[1] * shape[2], shape[2], 1))
        return self._combine_buffer

    @collective("_slots")
    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int) -> None:
        """Nothing needs cleaning. With `enable_shrink`, it meets the peers and masks those that do not come."""
        self._link_for_slots("clean_low_latency_buffer")
        if self._masks is not None and not self._is_capturing():
            self._masks.complete(_nothing_to_receive)

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Sets or clears a rank's mask, from the next call that is not a graph replay. All other ranks do the same."""
        masks = self._masks_for("low_latency_update_mask_buffer")
        rank = count("rank_to_mask", rank_to_mask, 0, self._room.ranks - 1)
        (masks.wanted.add if mask else masks.wanted.discard)(rank)

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Fills a tensor that has an element for each rank with 1 for a masked rank, and 0 for the others."""
        masks = self._masks_for("low_latency_query_mask_buffer")
        ranks = self._room.ranks
        if shape_of("mask_status", mask_status, "ranks")[0] != ranks or self._is_capturing():
            raise InvalidValue(f"mask_status must have {ranks} elements, and be filled outside a CUDA graph capture")
        masks.refresh()
        mask_status.copy_(torch.tensor([rank in masks.wanted for rank in range(ranks)], device="cpu"))

    def low_latency_clean_mask_buffer(self) -> None:
        self._masks_for("low_latency_clean_mask_buffer").wanted.clear()

    def _link_for_slots(self, call: str) -> Link:
        if self._slots is None:
            raise InvalidValue(f"{call}: the Buffer has no low-latency mode; create it with low_latency_mode=True")
        return self._slots

    def _masks_for(self, call: str) -> Masks:
        if self._masks is None:
            raise InvalidValue(f"{call}: the Buffer has no masks; create it with low_latency_mode and enable_shrink")
        return self._masks

    def _is_capturing(self) -> bool:
        return self._slots is not None and is_capturing(self._slots.cuda_index)

    def _flight(self, call: str, rows: Any) -> Flight:
        return Flight(self._slots or self._link_for_slots(call), call, rows)

    def _zero_copy_rows(self, x: Any) -> Tensor:
        if self._combine_buffer is None or shape_of("x", x, "experts", "rows", "hidden") != self._combine_buffer.shape:
            raise InvalidValue("zero_copy needs get_next_low_latency_combine_buffer first, and an x of its shape")
        return self._combine_buffer

    @staticmethod
    def _start(flight: Flight, asynchronous: Any, hooked: Any, waits: Tensor | None) -> list[Callable[[], object]]:
        """Returns what is to be done once the rows are in."""
        if hooked and asynchronous:
            raise InvalidValue("async_finish and return_recv_hook are both set; choose one")
        then: list[Callable[[], object]] = []
        if waits is not None:
            so_far = flight.link.wait_nanoseconds()
            if shape_of("the statistics of waits", waits, "ranks") != so_far.shape or waits.dtype != so_far.dtype:
                raise InvalidValue(f"the statistics of waits must be int64 [{flight.link.ranks}]")
            before = flight.keep(so_far.clone())
            then.append(lambda: waits.add_(so_far - before))
        if hooked:
            flight.hook = _native.Hook()
        elif asynchronous:
            flight.detour(True)
        return then

    @staticmethod
    def _end(
        flight: Flight, inputs: Sequence[Any], then: Sequence[Callable[[], object]]
    ) -> tuple[EventOverlap, Hook | None]:
        if flight.hook is not None:
            return EventOverlap(), _Receive(flight, inputs, then)
        for step in then:
            flight.run_torch_in_order()
            step()
        return flight.land(inputs, holds=True), None

    @staticmethod
    def _ended(asynchronous: Any, hooked: Any) -> tuple[EventOverlap, Hook | None]:
        return EventOverlap(EventHandle() if asynchronous else None), _nothing_to_receive if hooked else None
