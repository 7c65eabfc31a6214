"""One rank's part of one layer's experts, in the place of transformers' module."""

from __future__ import annotations

from typing import Any

import torch

from ferry.exchange import Exchange
from ferry.group import Group
from ferry.placement import Placement
from ferry.results import Dispatched
from ferry.torch._grouped import grouped_linear
from ferry.torch._lockstep import Lockstep

WEIGHTS = ("gate_up_proj", "down_proj")
IDS = "expert_ids"  # in the state dict, so that one rank's cannot pass for another's


def own_experts(num_experts: int, group: Group) -> slice:
    """This rank's block of an exchange's default layout."""
    seats = Placement.blocks(num_experts, group.size).seats[group.rank]
    return slice(seats[0], seats[-1] + 1) if seats else slice(0, 0)


class ShardedExperts(torch.nn.Module):
    """Has the parameters of transformers' module, under their names, with only this rank's experts in them."""

    def __init__(self, experts: Any, own: slice, lockstep: Lockstep) -> None:
        super().__init__()
        self.num_experts: int = experts.num_experts
        self.gate_up_proj = _part(experts.gate_up_proj, own)
        self.down_proj = _part(experts.down_proj, own)
        self.act_fn = experts.act_fn
        self.train(experts.training)
        self.lockstep = lockstep
        self.local_experts = list(range(own.start, own.stop))
        self._own = own
        self._layer = len(lockstep.layers)
        lockstep.layers.append(self)
        # Roll calls are not for tracing. A decorator would make every import of this file import the compiler.
        self._run = torch.compiler.disable(lockstep.run)  # type: ignore[no-untyped-call]

    @property
    def exchange(self) -> Exchange:
        """By this, `expert_parameters` and `data_parallel` know a module of experts."""
        return self.lockstep.exchange

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        # Rows travel in the experts' dtype, which a rank without tokens knows too.
        tokens = hidden_states.to(self.down_proj.dtype)
        return self._run(self._layer, tokens, top_k_index, top_k_weights.float()).to(hidden_states.dtype)

    def run(self, ep: Exchange, tokens: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """If this raises, it does so on every rank."""
        got = ep.dispatch(tokens, ids, weights)
        try:
            rows = self._compute(got).to(tokens.dtype)
        except Exception as error:  # out of memory, say: the peers must not wait for these rows
            ep._refuse(error, "combine")
        out: torch.Tensor = ep.combine(rows, got.route)
        return out

    def serve(self, ep: Exchange) -> None:
        """Runs the layer for the other ranks alone."""
        ids = self.down_proj.new_empty(0, ep.topk, dtype=torch.int64)
        self.run(ep, self.down_proj.new_empty(0, ep.hidden), ids, ids.float())

    def extra_repr(self) -> str:
        return f"experts {self._own.start}:{self._own.stop} of {self.num_experts}"

    def _compute(self, got: Dispatched) -> torch.Tensor:
        kind, ends = got.rows.device.type, got.offsets[1:]
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else got.rows.dtype
        gate, up = grouped_linear(got.rows.to(dtype), self.gate_up_proj.to(dtype), ends).chunk(2, dim=-1)
        return grouped_linear((self.act_fn(gate) * up).to(dtype), self.down_proj.to(dtype), ends)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + IDS] = torch.tensor(self.local_experts, dtype=torch.int64)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes this rank's own state dict, or an unsharded model's."""
        ids = state_dict.pop(prefix + IDS, None)
        if ids is None:
            for key in (prefix + name for name in WEIGHTS):
                if key in state_dict and len(state_dict[key]) == self.num_experts:
                    state_dict[key] = state_dict[key][self._own].clone()
        elif ids.tolist() != self.local_experts:
            errors = rest[-1]
            errors.append(
                f"{prefix.rstrip('.')} holds experts {ids.tolist()} in the state dict, but rank "
                f"{self.lockstep.group.rank} has {self.local_experts}; load its own, or an unsharded model's"
            )
            return
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _part(weight: torch.nn.Parameter, own: slice) -> torch.nn.Parameter:
    if len(weight) == own.stop - own.start:  # a lone rank's, or cut while loading
        return weight
    return torch.nn.Parameter(weight.detach()[own].clone(), weight.requires_grad)  # a view would keep all of them
