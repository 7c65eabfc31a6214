"""The arrays of the source layout, which are views of an exchange's window."""

import contextlib
import sys
from typing import Any

from ferry import _native
from ferry._runtime.arena import Arena
from ferry._runtime.arrays import NUMPY_DTYPES, Array, torch_dtypes


class WindowViews:
    """Making an array takes several times as long as the call, so each is kept for the next call of its shape."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._made: dict[tuple[Any, bool], Array] = {}

    def array_of(self, view: _native.WindowView | None, is_numpy: bool) -> Array | None:
        if view is None:
            return None
        key = view.key, is_numpy
        if (made := self._made.get(key)) is None:
            made = self._made[key] = self._make(view, is_numpy)
        return made[...]  # the caller may change its shape in place

    def clear(self) -> None:
        self._made.clear()

    def _make(self, view: _native.WindowView, is_numpy: bool) -> Array:
        _, code, *shape = view.key
        dtype = NUMPY_DTYPES[code] if is_numpy else torch_dtypes()[code]
        # A tensor from inference mode could not be written outside it.
        with contextlib.nullcontext() if is_numpy else sys.modules["torch"].inference_mode(False):
            return self._arena.view(view.bytes(), dtype, shape)
