"""Where one call runs, and where its outputs come from."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ferry._arrays import NUMPY_DTYPES, Array, bump_versions, torch_dtypes
from ferry._native import Output, TensorAdapter

Shape = tuple[int, ...]

_OUTPUTS = len(Output)


class Launch:
    """A `_native.Scope`. Outputs are ordinary arrays of the same kind as `like`."""

    __slots__ = (
        "adapter",
        "allocation_stream",
        "caller_stream",
        "gradients",
        "hook",
        "like",
        "num_sms",
        "output_stream",
        "outputs",
        "stream",
        "supply",
        "written",
    )

    arena = made = None

    def __init__(self, like: Array, stream: int, adapter: TensorAdapter | None) -> None:
        """`adapter` is None unless `like` is PyTorch's."""
        self.like = like
        self.adapter = adapter
        self.supply: Callable[[int, int, Shape, Shape], tuple[Array, int] | None] | None = (
            None if adapter else _numpy_output
        )
        self.stream = self.caller_stream = self.output_stream = stream
        self.allocation_stream: int | None = None
        self.gradients = 0
        self.hook: Any = None
        self.num_sms: int | None = None
        self.outputs: list[Any] = [None] * _OUTPUTS
        self.written: tuple[Array | None, ...] = ()

    def will_write(self, *arrays: Array | None) -> None:
        """For the caller's own arrays. A hook bumps their versions again."""
        self.written += arrays
        bump_versions(arrays)

    def clear_rows(self) -> None:
        torch, device = sys.modules["torch"], self.like.device

        def cleared(output: int, code: int, shape: Shape, _: Shape) -> tuple[Array, int] | None:
            if output != Output.ROWS:
                return None
            rows = torch.zeros(shape, dtype=torch_dtypes()[code], device=device)
            return rows, rows.data_ptr()

        self.supply = cleared


def _numpy_output(_: int, code: int, shape: Shape, strides: Shape) -> tuple[Array, int]:
    if strides[-1] == 1:
        array = np.empty(shape, NUMPY_DTYPES[code])
    else:
        *groups, rows, columns = shape
        array = np.zeros((*groups, columns, strides[-1]), NUMPY_DTYPES[code]).swapaxes(-1, -2)[..., :rows, :]
    return array, array.ctypes.data
