"""A handle's tensors that DeepEP's kernels read and Ferry's do not. A change to one is refused, and not ignored."""

import contextlib

import torch

from deep_ep._errors import InvalidValue
from deep_ep._tensors import Tensor
from ferry._runtime.streams import is_capturing


def counting_changes() -> contextlib.AbstractContextManager[object]:
    """For making such tensors. Those made in inference mode have no version."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext()


def is_start_of(part: object, whole: Tensor) -> bool:
    """True for a view of its first rows, through which DeepEP's kernels would read the same memory."""
    return part is whole or (
        isinstance(part, Tensor)
        and (part.dtype, part.shape[1:], part.stride()) == (whole.dtype, whole.shape[1:], whole.stride())
        and (part.untyped_storage(), part.storage_offset()) == (whole.untyped_storage(), whole.storage_offset())
    )


def _version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


class Watched:
    """`copy` has the tensor's values, if the tensor is the caller's own and may share its version with others."""

    __slots__ = ("_copy", "_name", "_tensor", "_version")

    def __init__(self, name: str, tensor: Tensor, copy: Tensor | None = None) -> None:
        self._name, self._tensor, self._copy = name, tensor, copy
        self._version = _version_of(tensor)

    def check(self, given: object) -> None:
        is_intact = _version_of(self._tensor) == self._version
        if is_intact and is_start_of(given, self._tensor):
            return
        # A capture cannot compare values, and the write may have been to another part of the caller's tensor.
        if self._copy is not None and is_start_of(given, self._tensor) and is_capturing(self._tensor.get_device()):
            return
        original = self._tensor if is_intact and self._copy is None else self._copy
        if original is None or not _have_same_values(given, original):
            raise InvalidValue(f"{self._name} has been changed since its dispatch; pass it as dispatch returned it")


def _have_same_values(given: object, original: Tensor) -> bool:
    if (
        not isinstance(given, Tensor)
        or given.shape != original.shape
        or given.untyped_storage().nbytes() < given.nbytes
    ):
        return False
    if is_capturing(original.get_device()):
        return False
    if original.is_cuda:
        torch.cuda.synchronize(original.device)  # the dispatch may have been on any stream
    return torch.equal(given.to(original), original)
