"""One rank's experts: stored by seat, and saved by expert id."""

from typing import Any

import torch
from torch import Tensor, nn

from ferry.exchange import Exchange
from ferry.placement import EMPTY
from ferry.torch._grouped import grouped_linear
from ferry.torch._swiglu import weighted_swiglu


class Experts(nn.Module):
    """SwiGLU experts without biases, one for each of `exchange.local_experts`.

    `gate_up_proj` is [seats, 2 * intermediate, hidden], the gate first, and `down_proj` [seats, hidden, intermediate].
    The state dict has `<expert id>.gate_up_proj` and `<expert id>.down_proj` for the experts held here. Loading takes
    those, and passes over other ranks' experts.
    """

    def __init__(self, exchange: Exchange, intermediate: int, device: Any = None, dtype: Any = None) -> None:
        super().__init__()
        self.exchange = exchange
        seats, hidden = len(exchange.local_experts), exchange.hidden
        self.gate_up_proj = nn.Parameter(torch.empty(seats, 2 * intermediate, hidden, device=device, dtype=dtype))
        self.down_proj = nn.Parameter(torch.empty(seats, hidden, intermediate, device=device, dtype=dtype))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """An expert's values depend on PyTorch's seed and on its id, and not on where it sits."""
        if self.down_proj.is_meta:
            return
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        generator = torch.Generator(self.down_proj.device)
        for seat, expert in enumerate(self.exchange.local_experts):
            generator.manual_seed(seed + expert)
            for weights in (self.gate_up_proj[seat], self.down_proj[seat]):
                bound = 0 if expert == EMPTY else weights.shape[1] ** -0.5
                weights.uniform_(-bound, bound, generator=generator)

    def forward(self, rows: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
        """Takes `rows`, `offsets` and `topk_weights` of the expert layout. The results are weighted already."""
        ends = offsets[1:]
        gate_up = grouped_linear(rows, self.gate_up_proj.to(rows.dtype), ends)
        # Weighting here spares the backward pass two readings of the wider results, and their memory.
        activations = weighted_swiglu(gate_up, weights)
        return grouped_linear(activations, self.down_proj.to(rows.dtype), ends)

    def extra_repr(self) -> str:
        seats, hidden, intermediate = self.down_proj.shape
        return f"seats={seats}, hidden={hidden}, intermediate={intermediate}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for seat, expert in enumerate(self.exchange.local_experts):
            for name, weights in self.named_parameters(recurse=False) if expert != EMPTY else ():
                destination.setdefault(f"{prefix}{expert}.{name}", (weights if keep_vars else weights.detach())[seat])

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        known = set()
        for name, weights in list(self.named_parameters(recurse=False)):
            keys = [f"{prefix}{expert}.{name}" for expert in range(self.exchange.num_experts)]
            known.update(keys)
            found = {}
            for seat, expert in enumerate(self.exchange.local_experts):
                if expert == EMPTY:
                    continue
                if (key := keys[expert]) not in state_dict:
                    missing_keys.append(key)
                elif (shape := getattr(state_dict[key], "shape", None)) != weights.shape[1:]:
                    error_msgs.append(f"size mismatch for {key}: it has shape {shape}, and needs {weights.shape[1:]}")
                else:
                    found[seat] = state_dict[key]
            self._fill(name, found, assigns=local_metadata.get("assign_to_params_buffers", False))
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in known]

    @torch.no_grad()
    def _fill(self, name: str, by_seat: dict[int, Tensor], assigns: bool) -> None:
        weights = getattr(self, name)
        if assigns and weights.is_meta:
            room = torch.zeros_like(weights, device=self.exchange.device)
            setattr(self, name, weights := nn.Parameter(room, weights.requires_grad))
        # After a change of placement, a state dict may hold views of the very seats that are written.
        own = weights.untyped_storage().data_ptr()
        sources = {
            seat: each.clone() if each.untyped_storage().data_ptr() == own else each for seat, each in by_seat.items()
        }
        for seat, source in sources.items():
            weights[seat].copy_(source)
