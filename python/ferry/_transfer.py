"""Copies of whole experts between ranks, made of dispatches, and sums of their gradients, made of combines.

They thus need no path of their own, and get the network, the fixed order of sums and the handling of faults.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch

from ferry import _native
from ferry._runtime.arrays import NOT_DENSE, address_of
from ferry.errors import InvalidType, InvalidValue
from ferry.exchange import Exchange
from ferry.results import Route

_MOST_TOPK = _native.MAX_TOPK
_MOST_COLUMNS = _native.MAX_HIDDEN
_STAGED_BYTES = 1 << 27

_SUMMED = (torch.float32, torch.bfloat16, torch.float16)


def check_experts(name: str, tensor: Any, rows: int | None, ep: Exchange, is_summed: bool = False) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        raise InvalidType(f"{name} is a {type(tensor).__name__}; pass a dense torch.Tensor")
    if is_summed and tensor.dtype not in _SUMMED:
        raise InvalidType(f"{name} has dtype {tensor.dtype}; convert it to float32, bfloat16 or float16")
    if tensor.device != torch.device(ep.device):
        raise InvalidValue(f"{name} is on {tensor.device}; move it to {ep.device}")
    if tensor.dim() == 0 or rows not in (None, len(tensor)):
        wanted = "the experts" if rows is None else f"this rank's {rows} seats"
        raise InvalidValue(f"{name} has shape {list(tensor.shape)}; its first dimension must be {wanted}")
    if not tensor.is_contiguous():
        raise InvalidValue(f"{name} is not contiguous, and is changed in place; pass one that is")
    try:
        has_memory = address_of(name, tensor) != 0 or tensor.numel() == 0
    except RuntimeError:
        raise InvalidType(f"{name} {NOT_DENSE}") from None
    if not has_memory:
        raise InvalidValue(f"{name} has no memory; pass a tensor with storage")


def bytes_of_each(tensor: torch.Tensor) -> int:
    return math.prod(tensor.shape[1:]) * tensor.element_size()


def route_to_ranks(ep: Exchange, ranks: torch.Tensor, capacity: int) -> Route:
    """Collective. Each token goes to the ranks in its row of `ranks`."""
    return ep._runtime.dispatch_to_ranks(ranks.new_zeros((len(ranks), 1), dtype=torch.uint8), ranks, capacity).route


def gather_from_ranks(ep: Exchange, value: torch.Tensor) -> torch.Tensor:
    """Collective. Stacks the `value` of every rank that is not masked, and the host does not wait."""
    size = ep.group.size
    route = route_to_ranks(ep, torch.arange(size, device=ep.device)[:, None], size)
    rows = ep.dispatch(value.reshape(1, -1).repeat(size, 1).view(torch.uint8), route=route).rows
    return torch.as_tensor(rows[: size - len(ep.masked)].view(value.dtype).view(-1, *value.shape))


def _as_rows(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    width = bytes_of_each(tensor) // dtype.itemsize
    if tensor.numel() == 0:
        return tensor.new_empty((len(tensor), width), dtype=dtype)
    return tensor.detach().view(-1).view(dtype).view(len(tensor), width)


class Transfer:
    """Which rows of the ranks' originals fill which rows of their copies. All is collective, and no host waits.

    Args:
        wanted: int64 [ranks, first rows of a copy] on the device: the original's rank times `stride`, plus its row.
            -1 leaves a row as it is.
        stride: At least the rows of any rank's original.
        own_rows: The rows of this rank's original.
    """

    def __init__(self, ep: Exchange, wanted: torch.Tensor, stride: int, own_rows: int) -> None:
        self._ep = ep
        rank, (ranks, self._room) = ep.group.rank, wanted.shape
        device = wanted.device

        # An original comes once to a rank, however many rows it fills there, and originals come in rising order.
        own = wanted[rank]
        is_first = ~(own[:, None] == own).tril(-1).any(1) & (own >= 0)
        self._is_filled = (own >= 0)[:, None]
        self._arrival = ((own < own[:, None]) & is_first).sum(1)

        originals = torch.arange(own_rows, device=device) + rank * stride
        goes = (wanted == originals[:, None, None]).any(2)
        targets = torch.where(goes, torch.arange(ranks, device=device), -1)
        targets.masked_fill_(((wanted < -1) | (wanted >= ranks * stride)).any(), ranks)  # fails the dispatch
        self._routes = [route_to_ranks(ep, some, self._room) for some in torch.split(targets, _MOST_TOPK, 1)]
        self._own_route = self._routes[rank // _MOST_TOPK]

    def fill(self, copy: torch.Tensor, original: torch.Tensor, checks: bool = False) -> None:
        """They may be one tensor. With `checks` the host waits, so that a failed call spoils nothing."""
        size = min(copy.element_size(), original.element_size())
        carrier = {1: torch.uint8, 2: torch.bfloat16}.get(size, torch.float32)
        for to, source in self._pieces(_as_rows(copy, carrier)[: self._room], _as_rows(original, carrier)):
            arrivals = [self._ep.dispatch(source, route=route).rows for route in self._routes]
            if checks:
                self._ep.check()
            arrived = arrivals[self._routes.index(self._own_route)].index_select(0, self._arrival[: len(to)])
            torch.where(self._is_filled[: len(to)], arrived, to, out=to)

    def add_back(self, copy: torch.Tensor, original: torch.Tensor) -> None:
        """Adds each row of the copies to its original, by rising rank and row. They may be one tensor."""
        for source, to in self._pieces(_as_rows(copy, copy.dtype), _as_rows(original, original.dtype)):
            rows = source.new_zeros((self._room, source.shape[1]))
            terms = torch.where(self._is_filled[: len(source)], source, 0)
            for arrival, term in zip(self._arrival, terms, strict=False):
                rows.index_add_(0, arrival[None], term[None])  # one at a time, or a GPU would add in any order
            for route in self._routes:
                self._ep.combine(rows, route, bias=to, out=to)

    def _pieces(self, first: torch.Tensor, second: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Few columns at a time, so that little memory is needed beside the experts."""
        columns = min(_MOST_COLUMNS, _STAGED_BYTES // first.element_size() // max(self._room, 1) // 16 * 16)
        for start in range(0, first.shape[1], columns):
            yield first[:, start : start + columns], second[:, start : start + columns]
