"""The weights and gradients of redundant experts, which `EPBuffer` moves within each node."""

from collections.abc import Sequence
from typing import Any

import torch

import ferry
from deep_ep._buffer_runtime import BufferRuntime
from deep_ep._errors import InvalidType, InvalidValue, translated
from deep_ep._scope import BufferScope
from deep_ep._tensors import Tensor
from deep_ep.utils.event import EventHandle, EventOverlap
from ferry._transfer import Transfer, bytes_of_each, check_experts

Pair = tuple[Tensor, Tensor]  # the spare slots, and the rank's own experts


def move(
    runtime: BufferRuntime,
    node_ranks: int,
    spares: Any,
    experts: Any,
    mapping: Any,
    previous_event: Any,
    *,
    adds_back: bool,
) -> EventOverlap:
    spares, experts = (list(each) if isinstance(each, Sequence) else [each] for each in (spares, experts))
    with BufferScope(runtime, experts) as scope:
        pairs = _checked(runtime.exchange, node_ranks, spares, experts, mapping, adds_back)
        after = getattr(previous_event, "event", previous_event)
        scope.overlap(True, after or EventHandle())
        scope.has_begun = True
        transfer = _transfer(runtime.exchange, mapping, len(experts[0]))
        for pair in pairs:
            (transfer.add_back if adds_back else transfer.fill)(*pair)
        return scope.end(mapping, *spares, *experts)


def _checked(
    ep: ferry.Exchange, node_ranks: int, spares: list[Any], experts: list[Any], mapping: Any, is_summed: bool
) -> list[Pair]:
    name = "expert_grads" if is_summed else "expert_weights"
    if not experts or len(spares) != len(experts):
        raise InvalidValue(f"redundant_{name} has {len(spares)} tensors and {name} {len(experts)}; pass pairs")
    if not isinstance(mapping, torch.Tensor) or mapping.dtype not in (torch.int32, torch.int64):
        raise InvalidType("redundancy_mapping is no tensor of integers; pass one in int32")
    if mapping.dim() != 2 or len(mapping) != node_ranks:
        raise InvalidValue(
            f"redundancy_mapping has shape {list(mapping.shape)}; it must be [{node_ranks} ranks a node, spare slots]"
        )
    try:
        check_experts(name, experts[0], None, ep, is_summed)
        for spare, own in zip(spares, experts, strict=True):
            check_experts(f"redundant_{name}", spare, mapping.shape[1], ep, is_summed)
            check_experts(name, own, len(experts[0]), ep, is_summed)
    except ferry.Error as error:
        raise translated(error) from None
    for spare, own in zip(spares, experts, strict=True):
        if bytes_of_each(spare) != bytes_of_each(own) or (is_summed and spare.dtype != own.dtype):
            raise InvalidValue(
                f"redundant_{name} has {bytes_of_each(spare)} bytes of {spare.dtype} an expert, and {name} "
                f"{bytes_of_each(own)} of {own.dtype}; make them alike"
            )
    limit = node_ranks * len(experts[0])
    if mapping.is_cpu and ((mapping < -1) | (mapping >= limit)).any():
        raise InvalidValue(f"redundancy_mapping has an id out of range; use 0 to {limit - 1}, or -1 for an empty slot")
    return list(zip(spares, experts, strict=True))


def _transfer(ep: ferry.Exchange, mapping: Tensor, local_experts: int) -> Transfer:
    node_ranks, slots = mapping.shape
    first = ep.group.rank - ep.group.rank % node_ranks
    ids = mapping.to(ep.device, torch.int64)
    wanted = ids.new_full((ep.group.size, slots), -1)
    on_node = torch.where(ids < node_ranks * local_experts, ids + first * local_experts, -2)
    wanted[first : first + node_ranks] = torch.where(ids < 0, ids, on_node)
    return Transfer(ep, wanted, local_experts, local_experts)
