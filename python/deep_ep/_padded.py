"""The arguments of low-latency calls, as Ferry's padded layout takes them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from ferry._native import MAX_EXPERTS, MAX_TOPK

from deep_ep._errors import InvalidValue
from deep_ep._scope import BufferScope
from deep_ep._sizes import LowLatencyRoom, low_latency_bytes
from deep_ep._tensors import Tensor, count, round_up, shape_of, view
from ferry import _native
from ferry._runtime.runtime import experts_on

NO_CAST, FP8, FP8_POW2, FP8_UE8M0, NVFP4 = map(_native.CASTS.index, (None, "fp8", "fp8_pow2", "fp8_ue8m0", "nvfp4"))

# Source tokens, source ranges, the most tokens a rank, hidden, experts.
Handle = tuple[Tensor, Tensor, int, int, int]

_SWIZZLE_ROWS = 128


@functools.lru_cache(maxsize=1024)
def _checked_sizes(
    room: LowLatencyRoom, x: torch.Size, ids: torch.Size, most_tokens: Any, experts: Any
) -> tuple[int, int]:
    if len(x) != 2 or len(ids) != 2:
        raise InvalidValue(
            f"x has shape {list(x)} and topk_idx {list(ids)}; reshape them to [tokens, hidden] and [tokens, topk]"
        )
    (tokens, hidden), ranks = x, room.ranks
    topk = count("the width of topk_idx", ids[1], 1, MAX_TOPK)
    most_tokens = count("num_max_dispatch_tokens_per_rank", most_tokens)
    experts = count("num_experts", experts, 1, MAX_EXPERTS)
    if tokens > most_tokens:
        raise InvalidValue(
            f"x has {tokens} tokens, and num_max_dispatch_tokens_per_rank is {most_tokens}; raise that on every rank"
        )
    if not room.holds(most_tokens, hidden, topk):
        raise InvalidValue(
            f"num_rdma_bytes is {room.num_bytes}, too few for {most_tokens} tokens of {hidden} values; create the "
            f"Buffer with {low_latency_bytes(most_tokens, hidden, ranks, experts)}, the size hint for them"
        )
    count("ranks times num_max_dispatch_tokens_per_rank times num_experts", ranks * most_tokens * experts, 0, 2**30 - 1)
    return most_tokens, experts


def checked_sizes(room: LowLatencyRoom, x: Any, ids: Any, most_tokens: Any, experts: Any) -> tuple[int, int]:
    """The last two as ints."""
    if type(most_tokens) is int and type(experts) is int and isinstance(x, Tensor) and isinstance(ids, Tensor):
        return _checked_sizes(room, x.shape, ids.shape, most_tokens, experts)
    shapes = shape_of("x", x, "tokens", "hidden"), shape_of("topk_idx", ids, "tokens", "topk")
    return _checked_sizes.__wrapped__(room, *shapes, most_tokens, experts)


def cast_for(use_fp8: Any, round_scale: Any, use_ue8m0: Any, use_nvfp4: Any) -> int:
    if use_nvfp4:
        if use_fp8:
            raise InvalidValue("use_nvfp4 and use_fp8 are both set; pass use_fp8=False")
        return NVFP4
    if use_fp8 and use_ue8m0 and not round_scale:
        raise InvalidValue("use_ue8m0 needs scales that are powers of two; pass round_scale=True")
    return NO_CAST if not use_fp8 else FP8_UE8M0 if use_ue8m0 else FP8_POW2 if round_scale else FP8


def first_value(global_scale: Any) -> Tensor:
    """As in DeepEP, the first of several scales serves all experts."""
    if not isinstance(global_scale, Tensor):
        raise InvalidValue("x_global_scale is missing; with use_nvfp4, pass a float32 tensor on the device")
    return global_scale.as_strided((min(1, global_scale.numel()),), (1,))


def nvfp4_scales(
    scope: BufferScope, experts: int, most_tokens: int, hidden: int
) -> tuple[Tensor, Tensor, Callable[[], object]]:
    """Ferry's scales by row, the same in the tiles that block-scaled GEMMs read, and the copy between them."""
    runtime = scope.runtime
    local = experts_on(runtime.rank, runtime.ranks, experts)
    tiles, words = round_up(runtime.ranks * most_tokens, _SWIZZLE_ROWS) // _SWIZZLE_ROWS, round_up(hidden, 64) // 64
    plain, tiled = (scope.empty((local * tiles * _SWIZZLE_ROWS * words,)) for _ in range(2))

    def finish() -> object:
        by_row = plain.view(local, tiles, 4, 32, words)
        return tiled.view(local, tiles, words, 32, 4).copy_(by_row.permute(0, 1, 4, 3, 2))

    swizzled = tiled.view(torch.float8_e4m3fn).view(local, tiles, words, 32, 4, 4).permute(3, 4, 1, 5, 2, 0)
    return plain.view(local, tiles * _SWIZZLE_ROWS, words), swizzled, finish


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
