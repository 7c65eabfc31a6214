"""Plans the tensors for redundant experts before their buffer exists."""

from collections.abc import Sequence

import torch

from deep_ep._errors import InvalidType, InvalidValue
from deep_ep._sizes import ELASTIC_ALIGNMENT
from deep_ep._tensors import Tensor, round_up

_TENSOR_ALIGNMENT = 256


class BufferAllocator:
    """Plans the tensors of redundant experts before their `EPBuffer` exists.

    Each tensor is on the meta device until you pass the plan to the buffer's constructor. The same object then becomes
    an ordinary tensor of zeros, on the current GPU if there is one.
    """

    def __init__(self) -> None:
        self.materialized = False
        self._planned: list[tuple[Tensor, int]] = []
        self._end = 0

    @property
    def num_bytes(self) -> int:
        """The size of the tensors planned so far, rounded up to 2 MiB."""
        return round_up(self._end, ELASTIC_ALIGNMENT)

    def allocate(self, shape: int | Sequence[int], dtype: torch.dtype) -> Tensor:
        """Adds a tensor of this shape and dtype to the plan, and returns it on the meta device."""
        self._check_open("allocate")
        try:
            tensor = torch.empty(shape if isinstance(shape, Sequence) else [shape], dtype=dtype, device="meta")
        except (TypeError, RuntimeError):
            raise InvalidType(
                f"allocate: shape and dtype are {shape!r} and {dtype!r}; pass sizes and a dtype"
            ) from None
        self._planned.append((tensor, self._end))
        self._end += round_up(tensor.nbytes, _TENSOR_ALIGNMENT)
        return tensor

    def materialize(self, storage: Tensor) -> None:
        """Turns the planned tensors into views of `storage`, a contiguous tensor of `num_bytes`."""
        self._check_open("materialize")
        if not isinstance(storage, torch.Tensor) or not storage.is_contiguous() or storage.nbytes < self._end:
            raise InvalidValue(f"materialize: storage must be a contiguous tensor of {self.num_bytes} bytes")
        memory = storage.view(-1).view(torch.uint8)
        for tensor, start in self._planned:
            real = memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            # Unlike `detach`, `data` gives each tensor a version of its own.
            torch.utils.swap_tensors(tensor, real.data)  # type: ignore[no-untyped-call]
        self.materialized, self._planned = True, []

    def _check_open(self, call: str) -> None:
        if self.materialized:
            raise InvalidValue(f"{call}: this plan has been given to a buffer already; make a new BufferAllocator")
