"""Tensors and numbers as the native library takes them. As in DeepEP, a tensor that requires gradients is only read."""

from typing import Any

import torch

import ferry
from deep_ep._errors import InvalidType, InvalidValue, translated
from ferry._runtime.arrays import View, address_of, tensor_reader, torch_codes, torch_dtypes, unusual_view

Tensor = torch.Tensor

# One tensor of rows, or cast rows with their scales.
Rows = Tensor | tuple[Tensor, Tensor]

DTYPES = torch_dtypes()
_CODES = torch_codes() | {torch.bool: torch_codes()[torch.uint8], torch.uint32: torch_codes()[torch.int32]}

# The names that the native calls give to arguments, and DeepEP's.
_NAMES = {"rows": "x", "scales": "the scales of x", "topk_ids": "topk_idx", "": "an output"}

_read = tensor_reader(torch).read

_SEQUENCES = (tuple, list)
_ROW_DTYPES = frozenset({torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.uint8})


def view(name: str, tensor: Any, _is_written: bool = False) -> View:
    if (usual := _read(tensor)) is not None:
        return usual
    name = _NAMES.get(name, name)
    if not isinstance(tensor, Tensor):
        raise InvalidType(f"{name} is a {type(tensor).__name__}; pass a dense torch.Tensor")
    if tensor.dtype not in _CODES:
        raise InvalidType(
            f"{name} has dtype {tensor.dtype}; convert it: rows are bfloat16, ids int64 or int32, and weights float32"
        )
    try:
        return unusual_view(name, tensor, _CODES[tensor.dtype])
    except ferry.Error as error:
        raise translated(error) from None


def check_readable(name: str, tensor: Tensor) -> None:
    """For a tensor that travels after the rows, when it is too late to refuse the call."""
    if view(name, tensor)[0] == 0 and tensor.numel() > 0:
        raise InvalidValue(f"{name} has no memory; pass a tensor with storage")


def maybe_view(name: str, tensor: Any) -> View | None:
    return None if tensor is None else view(name, tensor)


def shape_of(name: str, tensor: Any, *dimensions: str) -> torch.Size:
    if not isinstance(tensor, Tensor):
        raise InvalidType(f"{name} is {'missing' if tensor is None else f'a {type(tensor).__name__}'}; pass a tensor")
    shape = tensor.shape
    if len(shape) != len(dimensions):
        raise InvalidValue(f"{name} has shape {list(shape)}; reshape it to [{', '.join(dimensions)}]")
    return shape


def count(name: str, value: Any, least: int = 0, most: int = 2**31 - 1) -> int:
    try:
        number: int = value if type(value) is int else value.__index__()
    except (AttributeError, TypeError):
        raise InvalidType(f"{name} is {value!r}; pass an integer") from None
    if not least <= number <= most:
        raise InvalidValue(f"{name} is {number}; it must be from {least} to {most}")
    return number


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def split(x: Any) -> tuple[Any, Any]:
    """The values and scales of `x`. Dtypes that Ferry does not know travel as bytes."""
    scales = None
    if isinstance(x, _SEQUENCES):
        if len(x) != 2:
            raise InvalidValue(f"x is a tuple of {len(x)}; pass a tensor, or one-byte values and their scales")
        x, scales = x
    if not isinstance(x, Tensor) or x.dtype in _ROW_DTYPES:
        return x, scales
    hidden = shape_of("x", x, "tokens", "hidden")[1]
    if x.element_size() > 1 and x.stride(1) != 1:
        raise InvalidValue(f"x has dtype {x.dtype} and {hidden} strided columns; pass a contiguous tensor")
    try:
        address_of("x", x)  # as bytes it would no longer show a tangent
    except ferry.Error as error:
        raise translated(error) from None
    return x.detach().view(torch.uint8), scales


def like(x: Any, values: Tensor, scales: Tensor | None) -> Rows:
    """Received rows in the form of those sent."""
    if scales is None:
        dtype = (x[0] if isinstance(x, _SEQUENCES) else x).dtype
        return values if values.dtype is dtype else values.view(dtype)
    return _as(values, x[0].dtype), _as(scales, x[1].dtype)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


class Payload:
    """What a dispatch sends."""

    __slots__ = ("given", "scale_order", "tensors")

    def __init__(self, x: Any, column_major_scales: bool = False) -> None:
        self.given, self.tensors, self.scale_order = x, split(x), "column" if column_major_scales else "row"

    def received(self, values: Tensor, scales: Tensor | None) -> Rows:
        return like(self.given, values, scales)
