"""Where one call runs, and where its outputs come from."""

import enum
import sys
from typing import Any

import numpy as np

from ferry._arrays import NUMPY_DTYPES, Array, torch_dtypes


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


class Launch:
    """The native library reads the attributes, and calls `allocate` for each output.

    Outputs come from the caller's own allocator, so they are ordinary arrays of the same kind as `like`.
    """

    __slots__ = (
        "allocation_stream",
        "caller_stream",
        "clears_rows",
        "hook",
        "like",
        "num_sms",
        "output_stream",
        "outputs",
        "stream",
    )

    def __init__(self, like: Array, stream: int) -> None:
        self.like = like
        self.stream = self.caller_stream = self.output_stream = stream
        self.allocation_stream: int | None = None
        self.clears_rows = False
        self.hook: Any = None
        self.num_sms: int | None = None
        self.outputs: list[Any] = [None] * len(Output)

    def allocate(self, output: int, code: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> int | str:
        """The new output's address, or the reason why there is no memory for it."""
        try:
            if isinstance(self.like, np.ndarray):
                array = self.outputs[output] = _numpy_empty(code, shape, strides)
                return int(array.ctypes.data)
            tensor = self.outputs[output] = sys.modules["torch"].empty_strided(
                shape, strides, dtype=torch_dtypes()[code], device=self.like.device
            )
            if self.clears_rows and output == Output.ROWS:
                tensor.zero_()
            return int(tensor.data_ptr())
        except (MemoryError, RuntimeError) as error:
            return f"no memory for an output of shape {list(shape)}; free some, or send fewer rows: {error}"


def _numpy_empty(code: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    if strides[-1] == 1:
        return np.empty(shape, NUMPY_DTYPES[code])
    *groups, rows, columns = shape
    return np.empty((*groups, columns, strides[-1]), NUMPY_DTYPES[code]).swapaxes(-1, -2)[..., :rows, :]
