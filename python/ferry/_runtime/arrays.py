"""NumPy arrays and PyTorch tensors, as the native library sees them. PyTorch is used only if the caller has."""

import functools
import sys
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from ferry import _native
from ferry.errors import InvalidType, InvalidValue

# A NumPy array or a PyTorch tensor.
Array: TypeAlias = Any

# Address, dtype code, CUDA index or -1, shape, strides in elements.
View: TypeAlias = tuple[int, int, int, tuple[int, ...], tuple[int, ...]]

DTYPE_NAMES = _native.DTYPE_NAMES
NUMPY_DTYPES = tuple(np.dtype(getattr(ml_dtypes, name, name)) for name in DTYPE_NAMES)
_NUMPY_CODES = {dtype: code for code, dtype in enumerate(NUMPY_DTYPES)}

Shape: TypeAlias = tuple[int, ...]

NOT_DENSE = "is not a plain dense tensor; convert it to one, or make the call outside torch.func's transforms"

_DTYPE_CURE = "rows are bfloat16, float16, float32 or float8_e4m3fn, ids int32 or int64, and weights float32"


@functools.cache
def torch_dtypes() -> tuple[Any, ...]:
    import torch

    return tuple(getattr(torch, name) for name in DTYPE_NAMES)


@functools.cache
def torch_codes() -> dict[Any, int]:
    return {dtype: code for code, dtype in enumerate(torch_dtypes())}


@functools.cache
def tensor_reader(torch: Any) -> _native.TensorReader:
    return _native.TensorReader(torch, True)


def view_of(name: str, array: Array, is_written: bool = False) -> View:
    if isinstance(array, np.ndarray):
        return _numpy_view(name, array, is_written)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        raise InvalidType(f"{name} is a {type(array).__name__}; pass a NumPy array or a PyTorch tensor")
    code = _code_of(name, array, torch_codes())
    view = tensor_reader(torch).read(array) or unusual_view(name, array, code)
    if array.requires_grad and torch.is_grad_enabled():
        raise InvalidValue(
            f"{name} requires gradients, which this call would lose; detach it, or use dispatch or combine with no "
            "hook, on PyTorch 2.11 or later"
        )
    return view


def _code_of(name: str, array: Array, codes: dict[Any, int]) -> int:
    if array.dtype not in codes:
        raise InvalidType(f"{name} has dtype {array.dtype}; convert it: {_DTYPE_CURE}")
    return codes[array.dtype]


def unusual_view(name: str, tensor: Any, code: int) -> View:
    if not (tensor.is_cuda or tensor.is_cpu):
        raise InvalidValue(f"{name} is on {tensor.device}; move it to the Exchange's device")
    try:
        return address_of(name, tensor), code, tensor.get_device(), tensor.shape, tensor.stride()
    except RuntimeError:
        raise InvalidType(f"{name} {NOT_DENSE}") from None


def address_of(name: str, tensor: Any) -> int:
    """Refuses a tensor whose memory is not all of its value. Returns 0 if it has none, which the library refuses."""
    address: int = tensor.data_ptr()
    if tensor.is_neg():
        raise InvalidValue(f"{name} is negated lazily, as z.conj().imag is; call resolve_neg() on it first")
    check_no_tangent(name, tensor)
    # A view of a zero tensor, of a wrapper or of a freed storage gives its offset as its address.
    if address == tensor.storage_offset() * tensor.element_size():
        return 0
    if type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__:
        raise InvalidType(f"{name} is a {type(tensor).__name__}, which computes its own values; pass a plain tensor")
    return address


def check_no_tangent(name: str, tensor: Any) -> None:
    if tensor.is_floating_point() and sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise InvalidValue(
            f"{name} has a forward-mode tangent, which this call would lose; detach it, or differentiate with backward"
        )


def bump_versions(arrays: tuple[Array | None, ...]) -> None:
    """Tells autograd that a call writes these, so that it refuses a backward pass that needs their old values."""
    if (torch := sys.modules.get("torch")) is not None:
        tensor_reader(torch).bump_versions(arrays)


class SharedVersion:
    """One version counter for all the tensors that are made over the same memory, at different times."""

    def __init__(self) -> None:
        self.holder: Any = None  # a tensor with that counter and no memory, once there is need of one

    def give_to(self, array: Array) -> Array:
        if isinstance(array, np.ndarray):
            return array
        torch = sys.modules["torch"]
        with torch.inference_mode(False):
            if self.holder is None:
                self.holder = torch.empty(0, dtype=array.dtype, device=array.device)
            alias = self.holder.detach()
            alias.data = alias.new_empty(0).set_(array)  # which leaves the alias its counter, unchanged
        return alias


def has_operators(torch: Any) -> bool:
    """An older PyTorch gets calls without gradients."""
    major, minor, *_ = str(torch.__version__).split(".")
    return (int(major), int(minor)) >= (2, 11)


def has_gradient(*arrays: Any) -> bool:
    """Whether autograd would record a call on these."""
    for array in arrays:
        if getattr(array, "requires_grad", False):
            torch = sys.modules["torch"]
            return bool(torch.is_grad_enabled()) and has_operators(torch)
    return False


def is_compiled_or_autocast() -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not (torch.compiler.is_compiling() or torch._C._is_any_autocast_enabled()):
        return False
    return has_operators(torch)


def _numpy_view(name: str, array: Array, is_written: bool) -> View:
    if is_written and not array.flags.writeable:
        raise InvalidValue(f"{name} is read-only; pass an array that can be written")
    code = _code_of(name, array, _NUMPY_CODES)
    size = array.itemsize
    if any(stride % size for stride in array.strides):
        raise InvalidValue(f"{name} has elements that are not aligned; pass a copy")
    return array.ctypes.data, code, -1, array.shape, tuple(stride // size for stride in array.strides)


def numpy_output(_cuda_index: int, code: int, shape: Shape, strides: Shape) -> tuple[Array, int]:
    if strides[-1] == 1:
        array = np.empty(shape, NUMPY_DTYPES[code])
    else:
        *groups, rows, columns = shape
        array = np.zeros((*groups, columns, strides[-1]), NUMPY_DTYPES[code]).swapaxes(-1, -2)[..., :rows, :]
    return array, array.ctypes.data


def torch_output(cuda_index: int, code: int, shape: Shape, strides: Shape) -> tuple[Array, int]:
    torch = sys.modules["torch"]
    dtype, device = torch.bool if code < 0 else torch_dtypes()[code], "cpu" if cuda_index < 0 else f"cuda:{cuda_index}"
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return tensor, tensor.data_ptr()


def code_of_dtype(dtype: Any) -> int | None:
    """For PyTorch's dtypes, NumPy's, and their names. None if Ferry has no such type."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(dtype, torch.dtype):
        return torch_codes().get(dtype)
    try:
        return _NUMPY_CODES.get(np.dtype(dtype))
    except TypeError:
        return None


def resolve_dtype(dtype: Any, on_gpu: bool) -> Any:
    """A PyTorch dtype if `dtype` is one or the memory is on a GPU; otherwise a NumPy dtype."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(dtype, torch.dtype):
        return dtype
    if (code := code_of_dtype(dtype)) is None:
        raise InvalidType(f"dtype is {dtype!r}; use one of {', '.join(DTYPE_NAMES)}")
    return torch_dtypes()[code] if on_gpu else NUMPY_DTYPES[code]


def reinterpret(block: Any, dtype: Any, shape: list[int] | None) -> Array:
    """Views bytes of the window as an array of the kind that `dtype` belongs to; with no shape, a flat one."""
    if isinstance(dtype, np.dtype):
        return block.view(dtype).reshape(-1 if shape is None else shape)
    import torch

    flat = torch.from_numpy(block) if isinstance(block, np.ndarray) else torch.utils.dlpack.from_dlpack(block)
    shape = [len(flat) // dtype.itemsize] if shape is None else shape
    return flat.view(dtype).view(shape) if len(flat) else flat.new_empty(shape, dtype=dtype)
