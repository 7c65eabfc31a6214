"""`DistributedConfig(ep_implementation="ferry")`. transformers shards the weights, and Ferry moves the tokens."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers.distributed import expert_parallel

from ferry.errors import InvalidValue
from ferry.group import Group
from ferry.placement import Placement
from ferry.results import Dispatched
from ferry.torch._architectures import shape_of
from ferry.torch._experts_interface import expert_of_each_row, has_interface, weight_names, weighted_results
from ferry.torch._grouped import DTYPES
from ferry.torch._lockstep import Lockstep
from ferry.torch._lora import accept_adapters, adapters_checksum, has_active_adapters
from ferry.torch._sharded_experts import own_experts

# These differ only in how they multiply, so Ferry's own products stand in for them.
_PLAIN_IMPLEMENTATIONS = (None, "auto", "eager", "grouped_mm", "batched_mm")

# transformers makes new process groups for each model, whose layers then share one exchange.
_locksteps: weakref.WeakValueDictionary[str, Lockstep] = weakref.WeakValueDictionary()


class FerryEP(expert_parallel.EPImplementation):  # type: ignore[misc]
    def __init__(self, experts: Any, ep_mesh: Any, tp_mesh: Any) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        self._experts, self._num_experts = experts, self.num_local_experts * ep_mesh.size()
        self._lockstep = _lockstep_for(ep_mesh, experts, self._num_experts)
        self._layer = self._lockstep.add_layer()
        group = self._lockstep.group
        self._own = own_experts(self._num_experts, group)
        accept_adapters(experts, Placement.blocks(self._num_experts, group.size), group.rank, tp_mesh.size())

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        inputs = map(self._own_tokens, (hidden_states, top_k_index, top_k_weights.float()))
        out: Tensor = self._lockstep.run(
            self._layer, self._num_experts, *inputs, self._compute, adapters_checksum(self._experts)
        )
        if self.tp_mesh.size() == 1:
            return out
        shape = torch.Size((len(hidden_states), out.shape[1]))
        return DTensor.from_local(out, self.tp_mesh, [Shard(0)], shape=shape, stride=(shape[1], 1)).full_tensor()

    def _own_tokens(self, tensor: Tensor) -> Tensor:
        """The ranks of a tensor-parallel group have the same batch, so each sends a part of it."""
        if self.tp_mesh.size() == 1:
            return tensor
        shared = DTensor.from_local(tensor, self.tp_mesh, [Replicate()])
        return shared.redistribute(placements=[Shard(0)]).to_local()

    def _compute(self, got: Dispatched) -> Tensor:
        experts = self._experts
        if self._is_plain():
            return weighted_results(experts, got, functools.partial(getattr, experts), self._own)
        if has_active_adapters(experts):
            raise InvalidValue(
                f"LoRA cannot reach {type(experts).__name__} here; adapt other modules, or load the model unquantised "
                "and with the default experts_implementation"
            )
        assert got.topk_weights is not None
        # One more row keeps transformers' code from an empty batch.
        is_used = (torch.arange(len(got.rows), device=got.rows.device) < got.used)[:, None]
        inputs = (
            torch.where(is_used, got.rows, 0),
            expert_of_each_row(got)[:, None],
            got.topk_weights[:, None] * is_used,
        )
        results: Tensor = self.experts_forward(*(torch.nn.functional.pad(each, (0, 0, 0, 1)) for each in inputs))
        return results[:-1]

    def _is_plain(self) -> bool:
        experts = self._experts
        return (
            has_interface(experts)
            and experts.config._experts_implementation in _PLAIN_IMPLEMENTATIONS
            and sorted(name for name, _ in experts.named_parameters()) == sorted(weight_names(experts))
            and experts.down_proj.dtype in DTYPES
        )


def _lockstep_for(mesh: Any, experts: Any, num_experts: int) -> Lockstep:
    process_group = mesh.get_group()
    lockstep = _locksteps.get(key := f"{process_group.group_name} {id(mesh)}")
    if lockstep is None:
        _locksteps[key] = lockstep = Lockstep(Group.from_torch(process_group), shape_of(experts, num_experts))
        lockstep.open(mesh.device_type)
    return lockstep
