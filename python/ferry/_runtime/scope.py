"""Where one call runs, and where its outputs come from."""

import sys
from collections.abc import Callable
from typing import Any

from ferry import _native
from ferry._runtime import arrays
from ferry._runtime.arrays import Array, Shape
from ferry._runtime.streams import current_stream

# Is shown an output's number, dtype code, shape and strides. It may return an array for it, and its address.
Supplier = Callable[[int, int, Shape, Shape], tuple[Array, int] | None]


class CallScope:
    """For a call that needs more than the current stream and ordinary outputs. bindings/call_launch.cc reads it."""

    allocation_stream: int | None = None  # of the outputs, if that is not `stream`; the work then follows them
    gradients = 0  # a `_native.Gradients`
    hook: _native.Hook | None = None
    extras: Any = None  # a `_native.RoutingExtras` or `CombineExtras`
    records_inputs = True  # on the caller's stream
    outputs: list[Any]  # of the last dispatch, by `_native.Output`
    supply: Supplier | None = None  # for any output
    arena: Supplier | None = None  # for rows of at least its `least_bytes`, and their scales

    def __init__(self, cuda_index: int) -> None:
        self.cuda_index = cuda_index
        self.stream = self.caller_stream = current_stream(cuda_index)
        self.made: list[Any] = []  # gains every array that the call makes


def torch_adapter(
    view: Callable[[str, Any, bool], arrays.View], cuda_index: int, is_strict: bool
) -> _native.TensorAdapter:
    torch = sys.modules["torch"]
    stream = None if cuda_index < 0 else torch._C._cuda_getCurrentRawStream
    return _native.TensorAdapter(view, arrays.torch_output, stream, cuda_index, arrays.tensor_reader(torch), is_strict)


class Adapters(dict[type, _native.TensorAdapter]):
    """By the class of a call's rows. Its outputs are PyTorch's tensors if those are, and otherwise NumPy's arrays."""

    def __init__(self, cuda_index: int) -> None:
        self._cuda_index = cuda_index

    def __missing__(self, kind: type) -> _native.TensorAdapter:
        if (torch := sys.modules.get("torch")) is not None and issubclass(kind, torch.Tensor):
            return self.setdefault(kind, torch_adapter(arrays.view_of, self._cuda_index, True))
        adapter = _native.TensorAdapter(
            arrays.view_of, arrays.numpy_output, current_stream, self._cuda_index, None, True
        )
        return self.setdefault(kind, adapter)
