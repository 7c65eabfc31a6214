"""Tensors and numbers as the native library takes them. As in DeepEP, a tensor that requires gradients is only read."""

from typing import Any

import torch

from deep_ep._errors import InvalidType, InvalidValue
from ferry import _native
from ferry._arguments import CASTS, LAYOUTS
from ferry._arrays import View, torch_dtypes

Tensor = torch.Tensor

# One tensor of rows, or cast rows with their scales.
Rows = Tensor | tuple[Tensor, Tensor]

EXPERT_LAYOUT, RANK_LAYOUT, PADDED_LAYOUT = map(LAYOUTS.index, ("expert", "rank", "padded"))
NO_CAST = CASTS.index(None)

DTYPES = torch_dtypes()
CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
CODES[torch.bool] = CODES[torch.uint8]
CODES[torch.uint32] = INT32 = CODES[torch.int32]

_ROW_DTYPES = frozenset({torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.uint8})


def view(name: str, tensor: Any) -> View:
    try:
        return tensor.data_ptr(), CODES[tensor.dtype], tensor.get_device(), tensor.shape, tensor.stride()
    except (AttributeError, RuntimeError):
        raise InvalidType(f"{name} is a {type(tensor).__name__}; pass a dense torch.Tensor") from None
    except KeyError:
        raise InvalidType(
            f"{name} has dtype {tensor.dtype}; convert it: rows are bfloat16, ids int64 or int32, and weights float32"
        ) from None


def maybe_view(name: str, tensor: Any) -> View | None:
    return None if tensor is None else view(name, tensor)


def shape_of(name: str, tensor: Any, *dimensions: str) -> torch.Size:
    if not isinstance(tensor, Tensor):
        raise InvalidType(f"{name} is {'missing' if tensor is None else f'a {type(tensor).__name__}'}; pass a tensor")
    if tensor.dim() != len(dimensions):
        raise InvalidValue(f"{name} has shape {list(tensor.shape)}; reshape it to [{', '.join(dimensions)}]")
    return tensor.shape


def count(name: str, value: Any, least: int = 0, most: int = 2**31 - 1) -> int:
    try:
        number: int = value.__index__()
    except (AttributeError, TypeError):
        raise InvalidType(f"{name} is {value!r}; pass an integer") from None
    if not least <= number <= most:
        raise InvalidValue(f"{name} is {number}; it must be from {least} to {most}")
    return number


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def experts_on(rank: int, ranks: int, experts: int) -> int:
    return experts // ranks + (rank < experts % ranks)


def biases_of(bias: Any) -> list[Any]:
    if bias is None:
        return []
    return [each for each in bias if each is not None] if isinstance(bias, tuple | list) else [bias]


class Payload:
    """Rows of any dtype, perhaps with scales. Dtypes that Ferry does not know travel as bytes."""

    __slots__ = ("_foreign_dtype", "native", "tensors")

    def __init__(self, x: Any, column_major_scales: bool = False) -> None:
        if not isinstance(x, tuple | list):
            x = (x,)
        elif len(x) != 2:
            raise InvalidValue(f"x is a tuple of {len(x)}; pass a tensor, or one-byte values and their scales")
        self.tensors = x
        self._foreign_dtype: torch.dtype | None = None
        rows = x[0]
        scales = view("the scales of x", x[1]) if len(x) == 2 else None
        if getattr(rows, "dtype", None) in _ROW_DTYPES or not isinstance(rows, Tensor):
            values = view("x", rows)
        else:
            values = self._bytes_of(rows)
        self.native = _native.Payload(values, scales, NO_CAST, column_major_scales, None, None, None, None)

    def _bytes_of(self, rows: Tensor) -> View:
        tokens, hidden = shape_of("x", rows, "tokens", "hidden")
        size = rows.element_size()
        if size > 1 and hidden > 1 and tokens > 0 and rows.stride(1) != 1:
            raise InvalidValue(f"x has dtype {rows.dtype} and strided columns; pass a contiguous tensor")
        self._foreign_dtype = rows.dtype
        strides = (rows.stride(0) * size, rows.stride(1) if size == 1 else 1)
        return rows.data_ptr(), CODES[torch.uint8], rows.get_device(), (tokens, hidden * size), strides

    def received(self, rows: Tensor, scales: Tensor | None) -> Rows:
        """In the form of what was sent."""
        if self._foreign_dtype is not None:
            rows = rows.view(self._foreign_dtype)
        if scales is None:
            return rows
        dtype = self.tensors[1].dtype
        return rows, scales if scales.dtype == dtype else scales.view(dtype)
