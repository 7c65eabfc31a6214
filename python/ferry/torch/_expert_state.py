"""Converts tensors between the order of the seats, in which they are used, and that of the experts, in which they are
saved. A checkpoint then loads under any placement.

A plain tensor is this rank's `[seats, ...]`. A `DTensor` has every rank's seats, each rank's padded to the same number.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, zeros

from ferry.placement import EMPTY, Placement

# One tensor of `[experts, ...]`, or some experts' tensors by their ids as text.
Saved = Tensor | Mapping[str, Tensor]


def stored(tensor: Tensor) -> Tensor:
    """What this rank stores of a tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def own_part(tensor: Tensor) -> tuple[Tensor, tuple[slice, ...]]:
    """`stored(tensor)`, and where in the tensor that lies."""
    if not isinstance(tensor, DTensor):
        return tensor, tuple(map(slice, tensor.shape))
    [chunk] = tensor.__create_chunk_list__()  # type: ignore[no-untyped-call]
    place = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
    return tensor.to_local(), place


def padded_seats(placement: Placement) -> int:
    return max(map(len, placement.seats))


class SeatOrder:
    """The expert in each row of a tensor, as one rank sees it."""

    def __init__(self, like: Tensor, placement: Placement, rank: int) -> None:
        self.num_experts = placement.num_experts
        most = padded_seats(placement)
        every_rank = [each for seats in placement.seats for each in (*seats, *[EMPTY] * (most - len(seats)))]
        self.experts = every_rank if isinstance(like, DTensor) else list(placement.seats[rank])
        self._earlier = set() if isinstance(like, DTensor) else set(every_rank[: rank * most])
        self.is_by_expert = self.experts == list(range(self.num_experts))

    def own_experts(self, tensor: Tensor) -> list[int]:
        """The expert in each row that this rank stores."""
        return self.experts[own_part(tensor)[1][0]]

    def first_seats(self) -> list[bool]:
        """For each row, whether no earlier seat on any rank has its expert."""
        return [each not in self._earlier and self.experts.index(each) == row for row, each in enumerate(self.experts)]

    @torch.no_grad()
    def fill(self, tensor: Tensor, value_of: Callable[[int], Tensor | None]) -> Tensor:
        """Writes the rows for whose expert there is a value."""
        local, place = own_part(tensor)
        for row, expert in enumerate(self.own_experts(tensor)):
            if expert != EMPTY and (value := value_of(expert)) is not None:
                local[row].copy_(value[place[1:]])
        return tensor

    def saved(self, tensor: Tensor) -> Saved:
        """Views, unless a `DTensor`'s rows are in another order than the experts'. Then this is collective."""
        if not isinstance(tensor, DTensor):
            return {str(expert): tensor[self.experts.index(expert)] for expert in self.experts if expert != EMPTY}
        if self.is_by_expert:
            return tensor
        whole = tensor.detach().full_tensor()  # type: ignore[attr-defined]
        placements = [Replicate() if each.is_replicate() else Shard(0) for each in tensor.placements]
        shape = self.num_experts, *tensor.shape[1:]
        by_expert = zeros(shape, dtype=tensor.dtype, device_mesh=tensor.device_mesh, placements=placements)
        local, place = own_part(by_expert)
        local.copy_(whole[[self.experts.index(expert) for expert in range(self.num_experts)[place[0]]]])
        return by_expert

    def loaded(self, saved: Saved, start: Callable[[], Tensor]) -> Tensor:
        """By seat. `start` makes a tensor with the values for the rows that `saved` lacks."""
        if isinstance(saved, Mapping):
            return self.fill(start(), lambda expert: saved.get(str(expert)))
        if isinstance(saved, DTensor) and self.is_by_expert:
            return saved
        whole: Any = saved.full_tensor() if isinstance(saved, DTensor) else saved
        return self.fill(start(), whole.__getitem__)

    def rows_of(self, saved: Saved) -> Tensor:
        """The whole tensor by seat. With other experts than these it keeps its shape, which loading then reports."""
        if isinstance(saved, Mapping):
            saved = torch.stack(list(saved.values())) if saved else torch.empty(0)
        if self.is_by_expert or len(saved) != self.num_experts:
            return saved
        return torch.stack([torch.zeros_like(saved[0]) if each == EMPTY else saved[each] for each in self.experts])

    def absent(self, saved: Saved, tensor: Tensor) -> list[int]:
        """The experts that this rank needs, and `saved` lacks."""
        needed = sorted(set(self.own_experts(tensor)) - {EMPTY})
        return [expert for expert in needed if isinstance(saved, Mapping) and str(expert) not in saved]


def key_of_expert(key: str, expert: int | str) -> str:
    """`experts.3.down_proj` for `experts.down_proj`."""
    module, dot, name = key.rpartition(".")
    return f"{module}{dot}{expert}.{name}"


def with_expert_keys(key: str, saved: Saved) -> dict[str, Tensor]:
    if isinstance(saved, Mapping):
        return {key_of_expert(key, expert): value for expert, value in saved.items()}
    return {key: saved}


def collect_expert_keys(state: dict[str, Any], key: str, num_experts: int) -> None:
    """Undoes `with_expert_keys` in `state`."""
    keys = {str(expert): key_of_expert(key, expert) for expert in range(num_experts)}
    found = {expert: state.pop(each) for expert, each in keys.items() if each in state}
    state.setdefault(key, found)
