"""Matrix products in which each group of rows has its own expert's weights.

They are operators of their own because PyTorch's grouped GEMM takes only some dtypes, GPUs and sizes, and the
compiler cannot choose by a number of rows that it does not know.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor

from ferry._runtime.arrays import check_no_tangent
from ferry.errors import InvalidValue

DTYPES = (torch.bfloat16, torch.float16, torch.float32)

_MOST_GROUPS = 1023
_HOPPER, _BLACKWELL = 9, 10


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor, transposes: bool = True) -> Tensor:
    """[n, in] by [groups, out, in], or by [groups, in, out] without `transposes`.

    `ends` is int32, and rows past the last are not read or written.
    """
    if not torch.compiler.is_compiling():  # the operator would drop a tangent
        check_no_tangent("the experts' input", rows)
        check_no_tangent("an expert's weight", weights)
    return cast(Tensor, grouped_product(rows, weights, ends, transposes))


@functools.cache
def _generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


def _has_kernel(first: Tensor, second: Tensor, ends: Tensor) -> bool:
    sizes = (first.shape[1], *second.shape[1:])
    return (
        _generation(first.device) in (_HOPPER, _BLACKWELL)
        and first.dtype == torch.bfloat16
        and 0 < len(ends) <= _MOST_GROUPS
        and all(size % 8 == 0 for size in sizes)
    )


def _aligned(tensor: Tensor) -> Tensor:
    tensor = tensor.contiguous()
    return tensor if tensor.data_ptr() % 16 == 0 else tensor.clone()


def _groups(ends: Tensor) -> Iterator[slice]:
    if ends.is_cuda and torch.cuda.is_current_stream_capturing():
        raise InvalidValue(
            "these experts run in a loop that waits for the counts, which a CUDA graph cannot; use bfloat16, sizes "
            "that are multiples of 8, and a GPU of compute capability 9 or 10"
        )
    return itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))


@torch.library.custom_op("ferry::grouped_product", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def grouped_product(rows: Tensor, weights: Tensor, ends: Tensor, transposes: bool) -> Tensor:
    if len(rows) and _has_kernel(rows, weights, ends):
        weights = _aligned(weights)
        return torch._grouped_mm(_aligned(rows), weights.mT if transposes else weights, ends)
    weights = weights.mT if transposes else weights
    products = rows.new_zeros((len(rows), weights.shape[2]))
    for group, own in zip(_groups(ends) if len(rows) else (), weights, strict=False):
        torch.mm(rows[group], own, out=products[group])
    return products


@grouped_product.register_fake
def _(rows: Tensor, weights: Tensor, ends: Tensor, transposes: bool) -> Tensor:
    return rows.new_empty((rows.shape[0], weights.shape[1 if transposes else 2]))


@torch.library.custom_op("ferry::grouped_outer", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def grouped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """[groups, left's width, right's width]: each group's sum of outer products; zeros if it has no rows."""
    shape = (len(ends), left.shape[1], right.shape[1])
    if len(left) == 0:
        return left.new_zeros(shape)
    if _has_kernel(left, right, ends):
        sums = torch._grouped_mm(_aligned(left).T, _aligned(right), ends)
        if _generation(left.device) != _HOPPER:  # elsewhere the kernel leaves an empty group's sum undefined
            sums.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
        return sums
    sums = left.new_empty(shape)
    for group, own in zip(_groups(ends), sums, strict=True):
        torch.mm(left[group].T, right[group], out=own)
    return sums


@grouped_outer.register_fake
def _(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty((ends.shape[0], left.shape[1], right.shape[1]))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weights, ends, ctx.transposes = inputs
    ctx.save_for_backward(rows if weights.requires_grad else None, weights, ends)


def _gradients(ctx: Any, products: Tensor) -> tuple[Tensor | None, ...]:
    check_no_tangent("a gradient", products)
    rows, weights, ends = ctx.saved_tensors
    of_rows = grouped_product(products, weights, ends, not ctx.transposes) if ctx.needs_input_grad[0] else None
    sides = (products, rows) if ctx.transposes else (rows, products)
    return of_rows, grouped_outer(*sides, ends) if ctx.needs_input_grad[1] else None, None, None


grouped_product.register_autograd(_gradients, setup_context=_remember)
