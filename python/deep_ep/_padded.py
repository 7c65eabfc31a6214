"""One low-latency dispatch or combine, in Ferry's padded layout."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from deep_ep._errors import InvalidType, InvalidValue
from deep_ep._flight import RECEIVED, ROW_TOKENS, SENT, SUMMARY, Flight
from deep_ep._sizes import MOST_EXPERTS, MOST_TOPK, LowLatencyRoom, low_latency_bytes
from deep_ep._tensors import NO_CAST, PADDED_LAYOUT, Rows, Tensor, count, experts_on, maybe_view, round_up, view
from ferry import _native
from ferry._arguments import CASTS
from ferry._arrays import View
from ferry.results import COUNTS_AT

FP8, FP8_POW2, FP8_UE8M0, NVFP4 = map(CASTS.index, ("fp8", "fp8_pow2", "fp8_ue8m0", "nvfp4"))

# Source tokens, source ranges, the most tokens a rank, hidden, experts.
Handle = tuple[Tensor, Tensor, int, int, int]

_SWIZZLE_ROWS = 128


class Shapes(NamedTuple):
    """All that a dispatch works out from its sizes. Its small outputs and its route share one block."""

    local_experts: int
    capacity: int
    block_words: int
    counts_at: int
    parts: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def shapes_of(
    room: LowLatencyRoom, rank: int, x: torch.Size, ids: torch.Size, most_tokens: Any, experts: Any
) -> Shapes:
    if len(x) != 2 or len(ids) != 2:
        raise InvalidValue(
            f"x has shape {list(x)} and topk_idx {list(ids)}; reshape them to [tokens, hidden] and [tokens, topk]"
        )
    (tokens, hidden), ranks = x, room.ranks
    topk = count("the width of topk_idx", ids[1], 1, MOST_TOPK)
    experts = count("num_experts", experts, 1, MOST_EXPERTS)
    if tokens > count("num_max_dispatch_tokens_per_rank", most_tokens):
        raise InvalidValue(
            f"x has {tokens} tokens, and num_max_dispatch_tokens_per_rank is {most_tokens}; raise that on every rank"
        )
    if not room.holds(most_tokens, hidden, topk):
        raise InvalidValue(
            f"num_rdma_bytes is {room.num_bytes}, too few for {most_tokens} tokens of {hidden} values; create the "
            f"Buffer with {low_latency_bytes(most_tokens, hidden, ranks, experts)}, the size hint for them"
        )
    local, capacity = experts_on(rank, ranks, experts), ranks * most_tokens
    count("ranks times num_max_dispatch_tokens_per_rank times num_experts", capacity * experts, 0, 2**30 - 1)
    sent, received = _native.padded_words(ranks, experts, local, topk, tokens, capacity, ranks * room.max_tokens)
    parts: list[int] = []
    starts, end = {}, 0
    for output, words in (
        (ROW_TOKENS, local * capacity),
        (SUMMARY, COUNTS_AT + 2 * local + 1),
        (SENT, sent),
        (RECEIVED, received),
    ):
        parts += output, 4 * end, 4 * words
        starts[output], end = end, end + round_up(words, 32)
    return Shapes(local, capacity, end, starts[SUMMARY] + COUNTS_AT, tuple(parts))


def cast_for(use_fp8: Any, round_scale: Any, use_ue8m0: Any, use_nvfp4: Any) -> int:
    if use_nvfp4:
        if use_fp8:
            raise InvalidValue("use_nvfp4 and use_fp8 are both set; pass use_fp8=False")
        return NVFP4
    if use_fp8 and use_ue8m0 and not round_scale:
        raise InvalidValue("use_ue8m0 needs scales that are powers of two; pass round_scale=True")
    return NO_CAST if not use_fp8 else FP8_UE8M0 if use_ue8m0 else FP8_POW2 if round_scale else FP8


def dispatch(
    flight: Flight,
    room: LowLatencyRoom,
    x: Tensor,
    topk_idx: Tensor,
    most_tokens: int,
    experts: int,
    cast: int,
    global_scale: Tensor | None,
    load: Tensor | None,
) -> tuple[Rows, Tensor, Handle, Callable[[], object] | None]:
    """Also returns what is left to do once the rows are in."""
    values, ids = view("x", x), view("topk_idx", topk_idx)
    local, capacity, block_words, counts_at, parts = shapes_of(
        room, flight.link.rank, values[3], ids[3], most_tokens, experts
    )
    hidden = values[3][1]
    block, ranges = flight.empty((block_words,)), flight.empty((local, room.ranks), torch.int64)
    flight.placed = _native.Placed(block.data_ptr(), parts)
    if cast == NVFP4:
        plain_scales, swizzled, finish = _nvfp4_scales(flight, local, capacity, hidden)
        payload = _native.Payload(
            values, None, cast, False, None, view("", plain_scales), None, _first_value(global_scale)
        )
    else:
        finish = None
        payload = _native.Payload(values, None, cast, True, None, None, None, None)
    extras = _native.RoutingExtras.padded(view("", ranges), maybe_view("cumulative_local_expert_recv_stats", load))
    route, _ = flight.dispatch(payload, _native.Routing(ids, None, PADDED_LAYOUT, 1, capacity, False, experts, extras))
    block.untyped_storage().ferry_route = route  # type: ignore[attr-defined]

    rows, scales = flight.outputs[:2]
    handle = block.as_strided((local, capacity), (capacity, 1)), ranges, most_tokens, hidden, experts
    received = (rows.permute(1, 2, 0), swizzled) if cast == NVFP4 else rows if scales is None else (rows, scales)
    return received, block.as_strided((local,), (1,), counts_at), handle, finish


def _first_value(global_scale: Any) -> View:
    if global_scale is None:
        raise InvalidValue("x_global_scale is missing; with use_nvfp4, pass a float32 tensor on the device")
    address, code, index, _, _ = view("x_global_scale", global_scale)
    return address, code, index, (min(1, global_scale.numel()),), (1,)


def _nvfp4_scales(
    flight: Flight, local: int, capacity: int, hidden: int
) -> tuple[Tensor, Tensor, Callable[[], object]]:
    """Ferry's scales by row, the same in the tiles that block-scaled GEMMs read, and the copy between them."""
    tiles, words = round_up(capacity, _SWIZZLE_ROWS) // _SWIZZLE_ROWS, round_up(hidden, 64) // 64
    plain = flight.empty((local, tiles * _SWIZZLE_ROWS, words))
    tiled = flight.empty((local, tiles, words, 32, 4, 4), torch.uint8)

    def finish() -> object:
        return tiled.view(torch.int32).squeeze(-1).copy_(plain.view(local, tiles, 4, 32, words).permute(0, 1, 4, 3, 2))

    return plain, tiled.view(torch.float8_e4m3fn).permute(3, 4, 1, 5, 2, 0), finish


def route_of(handle: Any) -> _native.Route:
    try:
        route: _native.Route = handle[0].untyped_storage().ferry_route
    except (AttributeError, IndexError, TypeError):
        raise InvalidType(
            "handle is not one of a low-latency dispatch, or its first tensor is a copy; pass it as it was returned"
        ) from None
    return route


def gate(
    route: _native.Route, comp_signal: Any, block_m: Any, threshold: Any, src_signals: Any, expected: Any
) -> _native.ReadySignals:
    """From the signals of either branch of DeepEP that lets a combine overlap with the experts' GEMM."""
    if (comp_signal is None) == (src_signals is None):
        raise InvalidValue("overlap is set; pass either comp_signal or src_signals")
    if src_signals is not None:
        return _native.ReadySignals(view("src_signals", src_signals), None, count("src_signal_expect_value", expected))
    block_rows = count("block_m", block_m, 1)
    blocks = round_up(route.group_rows, block_rows) // block_rows
    address, code, index, _, _ = view("comp_signal", comp_signal)
    if comp_signal.numel() < route.local_experts * blocks or not comp_signal.is_contiguous():
        raise InvalidValue(
            f"comp_signal has shape {list(comp_signal.shape)}; pass {blocks} contiguous signals for each of "
            f"{route.local_experts} local experts"
        )
    signals = address, code, index, (route.local_experts, blocks), (blocks, 1)
    return _native.ReadySignals(signals, block_rows, count("threshold", threshold))
