"""The sum of each token's rows as one kernel, which reads each row once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit  # type: ignore[untyped-decorator]
def _sum(
    rows: tl.tensor,
    places: tl.tensor,
    sums: tl.tensor,
    places_stride: tl.tensor,
    width: tl.tensor,
    topk: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros((block,), tl.float32)
    for slot in tl.static_range(topk):
        row = tl.load(places + token * places_stride + slot).to(tl.int64)
        total += tl.load(rows + row * width + columns, columns < tl.where(row >= 0, width, 0), 0).to(tl.float32)
    tl.store(sums + token * width + columns, total, columns < width)


def sum_rows(rows: Tensor, places: Tensor, sums: Tensor) -> None:
    """In FP32, in the order of the slots. `rows` and `sums` are contiguous, and so is each row of `places`."""
    tokens, width = sums.shape
    with torch.cuda.device_of(rows):  # type: ignore[no-untyped-call]
        _sum[(tokens, triton.cdiv(width, _BLOCK))](rows, places, sums, places.stride(0), width, places.shape[1], _BLOCK)
