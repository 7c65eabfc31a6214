"""Keeps experts' weights and gradients in step with their placement.

Each function is collective, works in place, and takes a tensor of `[local seats, ...]` or several of them.
"""

import contextlib
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ferry._transfer import Transfer, bytes_of_each, check_experts, gather_from_ranks
from ferry.errors import Error, InvalidType, InvalidValue, Mismatch
from ferry.exchange import Exchange
from ferry.placement import EMPTY, Placement

Tensors = torch.Tensor | Iterable[torch.Tensor]
Seat = tuple[int, int]  # a rank, and a place among its seats


def move_experts(ep: Exchange, tensors: Tensors, old: Placement, new: Placement) -> None:
    """Moves weights or optimiser state from one placement to another, in place and bit for bit. Collective.

    Only the seats that get another expert are written, and the host waits until they are. Call `ep.place(new)` too,
    before or after. An error half way, such as a lost rank, leaves some experts moved.

    The call takes any dtype. It moves 128 MiB at a time, and `expert_load` does not count what it sends. The same holds
    for `copy_to_replicas`.

    Args:
        ep: The exchange.
        tensors: A contiguous tensor of `[seats, ...]` on the exchange's device, or several.
        old: The placement that the tensors follow now.
        new: The placement that they will follow. Both must have the exchange's numbers of experts and of seats.

    Raises:
        InvalidValue: An expert of `new` is held only by masked ranks. Load its weights from a checkpoint.
        Mismatch: The ranks differ in the placements, or in the tensors' number, dtypes or sizes. Nothing has moved.
    """
    with _refusing(ep, "move_experts"):
        listed = _listed("tensors", tensors, ep)
        _check_fits("old", old, ep)
        _check_fits("new", new, ep)
        holders, masked = _holders(old, ep.masked), ep.masked
        sources: dict[Seat, Seat] = {}
        for expert, seats in _holders(new, masked).items():
            if expert not in holders:
                raise InvalidValue(f"old has expert {expert} only on masked ranks; load its weights from a checkpoint")
            for turn, seat in enumerate(seat for seat in seats if seat not in holders[expert]):
                nearest = [each for each in holders[expert] if each[0] == seat[0]] or holders[expert]
                sources[seat] = nearest[turn % len(nearest)]
    _require_same(ep, "move_experts", listed, old.seats, new.seats)
    transfer = _transfer(ep, sources, len(ep.local_experts))
    for tensor in listed:
        transfer.fill(tensor, tensor, checks=True)


def copy_to_replicas(ep: Exchange, tensors: Tensors) -> None:
    """Copies each expert's first seat to its replicas, in place and bit for bit. Collective, and the host waits.

    Args:
        ep: The exchange, whose placement says where the replicas are.
        tensors: A contiguous tensor of `[seats, ...]` on the exchange's device, or several.
    """
    with _refusing(ep, "copy_to_replicas"):
        listed = _listed("tensors", tensors, ep)
    _require_same(ep, "copy_to_replicas", listed)
    transfer = _transfer(ep, _first_seats(ep), len(ep.local_experts))
    for tensor in listed:
        transfer.fill(tensor, tensor, checks=True)


def sum_replica_gradients(ep: Exchange, gradients: Tensors) -> None:
    """Gives every replica of an expert the sum of all its replicas' gradients, in place. Collective.

    Call it after the backward pass, so that the optimiser keeps the replicas alike. Experts on a mesh do this
    themselves.

    The sum is made in a fixed order, and the host does not wait. The call moves 128 MiB at a time, and `expert_load`
    does not count what it sends.

    Args:
        ep: The exchange, whose placement says where the replicas are.
        gradients: A contiguous tensor of `[seats, ...]` on the exchange's device, or several. Each is bfloat16, float16
            or float32.
    """
    with _refusing(ep, "sum_replica_gradients"):
        listed = _listed("gradients", gradients, ep, is_summed=True)
    sources = _first_seats(ep)
    # Most experts have no replica, so the others are gathered first.
    packed_replicas, replicas = _packed(ep, sources)
    packed_firsts, firsts = _packed(ep, sources.values())
    packed = {packed_replicas[replica]: packed_firsts[first] for replica, first in sources.items()}
    transfer = _transfer(ep, packed, len(firsts))  # even with no replicas, to meet a peer's refusal
    for gradient in map(torch.detach, listed if sources else ()):
        terms, sums = gradient.index_select(0, replicas), gradient.index_select(0, firsts)
        transfer.add_back(terms, sums)
        transfer.fill(terms, sums)
        gradient.index_copy_(0, replicas, terms).index_copy_(0, firsts, sums)


@contextlib.contextmanager
def _refusing(ep: Exchange, call: str) -> Iterator[None]:
    if not isinstance(ep, Exchange):
        raise InvalidType(f"{call}: ep is a {type(ep).__name__}; pass a ferry.Exchange")
    try:
        yield
    except Error as error:
        ep._runtime.refuse(error, call)


def _listed(name: str, tensors: Any, ep: Exchange, is_summed: bool = False) -> list[torch.Tensor]:
    is_several = isinstance(tensors, Iterable) and not isinstance(tensors, torch.Tensor)
    listed = list(tensors) if is_several else [tensors]
    for index, tensor in enumerate(listed):
        check_experts(f"{name}[{index}]" if is_several else name, tensor, len(ep.local_experts), ep, is_summed)
    return list({id(tensor): tensor for tensor in listed}.values())  # tied weights are moved once


def _check_fits(name: str, placement: Any, ep: Exchange) -> None:
    if not isinstance(placement, Placement):
        raise InvalidType(f"{name} is a {type(placement).__name__}; pass a ferry.Placement")
    given, own = ((each.num_experts, [*map(len, each.seats)]) for each in (placement, ep.placement))
    if given != own:
        raise InvalidValue(
            f"{name} has {given[0]} experts, and by rank {given[1]} seats; give it the Exchange's {own[0]} and {own[1]}"
        )


def _holders(placement: Placement, masked: list[int]) -> dict[int, list[Seat]]:
    holders: dict[int, list[Seat]] = {}
    for rank, experts in enumerate(placement.seats):
        for place, expert in enumerate(experts):
            if expert != EMPTY and rank not in masked:
                holders.setdefault(expert, []).append((rank, place))
    return holders


def _first_seats(ep: Exchange) -> dict[Seat, Seat]:
    return {replica: first for first, *replicas in _holders(ep.placement, ep.masked).values() for replica in replicas}


def _packed(ep: Exchange, seats: Iterable[Seat]) -> tuple[dict[Seat, Seat], torch.Tensor]:
    """Numbers each rank's seats anew, and lists the places that this rank's had."""
    places: list[list[int]] = [[] for _ in range(ep.group.size)]
    for rank, place in sorted(set(seats)):
        places[rank].append(place)
    packed = {(rank, place): (rank, row) for rank, own in enumerate(places) for row, place in enumerate(own)}
    return packed, _on_device(ep, places[ep.group.rank])


def _transfer(ep: Exchange, sources: dict[Seat, Seat], own_rows: int) -> Transfer:
    stride = max(map(len, ep._runtime.native.placement.experts))
    room = max((place + 1 for _, place in sources), default=1)
    wanted = [[-1] * room for _ in range(ep.group.size)]
    for (rank, place), (source_rank, source_place) in sources.items():
        wanted[rank][place] = source_rank * stride + source_place
    return Transfer(ep, _on_device(ep, wanted), stride, own_rows)


def _on_device(ep: Exchange, values: list[Any]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu").to(ep.device, non_blocking=True)


def _require_same(ep: Exchange, call: str, tensors: list[torch.Tensor], *others: Any) -> None:
    """A difference that came to light half way would leave some tensors moved and others not."""
    facts = [[(tensor.dtype, bytes_of_each(tensor)) for tensor in tensors], *others]
    rank, size = ep.group.rank, ep.group.size
    arrived = gather_from_ranks(ep, torch.full((), zlib.crc32(repr(facts).encode()), device=ep.device))
    ep.check()
    members = [member for member in range(size) if member not in ep.masked]
    checksums = arrived.tolist()
    usual = max(checksums, key=checksums.count)
    if odd := [member for member, value in zip(members, checksums, strict=True) if value != usual]:
        raise Mismatch(
            f"rank {rank}, {call}: ranks {odd} passed other placements, or tensors of other number, dtypes or sizes, "
            "than the rest. Nothing was moved. Pass the same on all",
            odd,
        )
