"""Turns a transformers module of experts into one rank's part of it."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ferry.exchange import Exchange
from ferry.group import Group
from ferry.placement import Placement
from ferry.torch._expert_module import ExpertMesh, ExpertModule
from ferry.torch._experts_interface import row_width, weight_names, weighted_results
from ferry.torch._lockstep import Lockstep
from ferry.torch._lora import accept_adapters, adapters_checksum


def own_experts(num_experts: int, group: Group) -> range:
    """This rank's block of an exchange's default layout."""
    seats = Placement.blocks(num_experts, group.size).seats[group.rank]
    return range(seats[0], seats[-1] + 1) if seats else range(0)


def own_weights(experts: Any, num_experts: int, group: Group) -> dict[str, Tensor]:
    """Leaves the module alone."""
    own = own_experts(num_experts, group)

    def part(weight: Tensor) -> Tensor:
        if len(weight) == len(own):  # a lone rank's, or cut while loading
            return weight
        # A view would keep all of them.
        return weight.detach()[own.start : own.stop].clone().requires_grad_(weight.requires_grad)

    return {name: part(getattr(experts, name)) for name in weight_names(experts)}


class ShardedExperts(ExpertModule):
    """Comes before transformers' own class, whose names, activation and settings it keeps."""

    down_proj: torch.nn.Parameter
    has_replicas = False

    @staticmethod
    def convert(
        model: Any, name: str, num_experts: int, weights: dict[str, Tensor], lockstep: Lockstep, mesh: ExpertMesh | None
    ) -> ShardedExperts:
        experts = model.get_submodule(name)
        experts.__class__ = _sharded_class(experts.__class__)
        experts.lockstep, experts.own = lockstep, own_experts(num_experts, lockstep.group)
        experts._placement = Placement.blocks(num_experts, lockstep.group.size)
        experts.set_seated(weights, lockstep.group, mesh)
        experts._layer = lockstep.add_layer(functools.partial(experts._serve, model, name))
        accept_adapters(experts, experts.placement, lockstep.group.rank)
        model.get_submodule(name.rpartition(".")[0]).register_forward_pre_hook(experts.check_parent)
        converted: ShardedExperts = experts
        return converted

    lockstep: Lockstep
    own: range
    _placement: Placement
    _layer: int

    @property
    def exchange(self) -> Exchange:
        return self.lockstep.exchange

    @property
    def placement(self) -> Placement:
        return self._placement

    @property
    def device(self) -> torch.device:
        """Where the experts run. FSDP may keep them elsewhere meanwhile."""
        return self.down_proj.device if self.mesh is None else torch.device(self.exchange.device)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        # Rows travel in the experts' dtype, which a rank without tokens knows too.
        inputs = hidden_states.to(self.down_proj.dtype), top_k_index, top_k_weights.float()
        compute = functools.partial(weighted_results, self, local=self.local, own=self.own)
        out: Tensor = self.lockstep.run(
            self._layer, self._placement.num_experts, *inputs, compute, adapters_checksum(self)
        )
        return out.to(hidden_states.dtype)

    def extra_repr(self) -> str:
        return f"experts {self.own.start}:{self.own.stop} of {self._placement.num_experts}"

    def _serve(self, model: Any, name: str, topk: int) -> None:
        """By its name, because an adapter may have wrapped this module."""
        x = torch.empty(0, row_width(self), dtype=self.down_proj.dtype, device=self.device)
        model.get_submodule(name)(x, x.new_empty(0, topk, dtype=torch.int64), x.new_empty(0, topk))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Also takes the format in which a rank's experts are stacked, with their ids beside them."""
        if (ids := state_dict.pop(f"{prefix}expert_ids", None)) is not None:
            for key in (prefix + name for name in self.seated if prefix + name in state_dict):
                state_dict[key] = dict(zip(map(str, ids.tolist()), state_dict[key], strict=True))
        super()._load_from_state_dict(state_dict, prefix, *rest)


@functools.cache
def _sharded_class(stock: type) -> type:
    return type(f"Sharded{stock.__name__}", (ShardedExperts, stock), {})
