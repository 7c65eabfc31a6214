"""Where one call runs, and where its outputs come from."""

import enum
import sys
from typing import Any

import numpy as np

from ferry._arrays import NUMPY_DTYPES, Array, bump_versions, torch_dtypes


class Output(enum.IntEnum):
    """In the order of the C++ enum."""

    ROWS = 0
    SCALES = 1
    TOPK_IDS = 2
    TOPK_WEIGHTS = 3
    SUMMARY = 4
    SENT = 5
    RECEIVED = 6
    ROW_TOKENS = 7
    ARRIVALS = 8


class Gradients(enum.IntEnum):
    """What a backward pass will differentiate, in the order of the C++ enum. The ranks must agree on it."""

    NONE = 0
    ROWS = 1
    ROWS_AND_WEIGHTS = 2


_OUTPUTS = len(Output)


class Launch:
    """The native library reads the attributes, and calls `allocate` for each output.

    Outputs come from the caller's own allocator, so they are ordinary arrays of the same kind as `like`. If
    `torch_outputs` is set, the native library may make them itself, which is quicker, and shorten them.
    """

    __slots__ = (
        "_clears_rows",
        "allocation_stream",
        "caller_stream",
        "gradients",
        "hook",
        "like",
        "num_sms",
        "output_stream",
        "outputs",
        "stream",
        "torch_outputs",
        "written",
    )

    def __init__(self, like: Array, stream: int) -> None:
        self.like = like
        self.stream = self.caller_stream = self.output_stream = stream
        self.allocation_stream: int | None = None
        self._clears_rows = False
        self.gradients = 0
        self.hook: Any = None
        self.num_sms: int | None = None
        self.outputs: list[Any] = [None] * _OUTPUTS
        self.torch_outputs = None if isinstance(like, np.ndarray) else self.outputs
        self.written: tuple[Array | None, ...] = ()

    def will_write(self, *arrays: Array | None) -> None:
        """For the caller's own arrays. A hook bumps their versions again."""
        self.written += arrays
        bump_versions(arrays)

    def clear_rows(self) -> None:
        self._clears_rows, self.torch_outputs = True, None

    def allocate(self, output: int, code: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> int | str:
        """The new output's address, or the reason why there is no memory for it."""
        try:
            if isinstance(self.like, np.ndarray):
                array = self.outputs[output] = _numpy_empty(code, shape, strides)
                return int(array.ctypes.data)
            tensor = self.outputs[output] = sys.modules["torch"].empty_strided(
                shape, strides, dtype=torch_dtypes()[code], device=self.like.device
            )
            if self._clears_rows and output == Output.ROWS:
                tensor.zero_()
            return int(tensor.data_ptr())
        except (MemoryError, RuntimeError) as error:
            return f"no memory for an output of shape {list(shape)}; free some, or send fewer rows: {error}"


def _numpy_empty(code: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    if strides[-1] == 1:
        return np.empty(shape, NUMPY_DTYPES[code])
    *groups, rows, columns = shape
    return np.zeros((*groups, columns, strides[-1]), NUMPY_DTYPES[code]).swapaxes(-1, -2)[..., :rows, :]
