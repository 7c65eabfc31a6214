"""One rank's SwiGLU experts, and the shared expert that every rank holds."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ferry.exchange import Exchange
from ferry.placement import EMPTY
from ferry.torch._expert_module import ExpertMesh, ExpertModule
from ferry.torch._grouped import grouped_linear
from ferry.torch._initial_values import draw_uniform, reset_uniform
from ferry.torch._swiglu import weighted_swiglu


class Experts(ExpertModule):
    """SwiGLU experts without biases, one for each of `exchange.local_experts`.

    `gate_up_proj` is [seats, 2 * intermediate, hidden], the gate first, and `down_proj` [seats, hidden, intermediate].
    The state dict has `<expert id>.gate_up_proj` and `<expert id>.down_proj` for the experts held here. With a `mesh`,
    both parameters are `DTensor`s of all ranks' seats, and the state dict has each as [experts, ...].
    """

    def __init__(
        self,
        exchange: Exchange,
        intermediate: int,
        device: Any = None,
        dtype: Any = None,
        *,
        mesh: DeviceMesh | None = None,
    ) -> None:
        super().__init__()
        self._exchange = exchange
        on_mesh = None if mesh is None else ExpertMesh(mesh)
        if on_mesh is not None:
            on_mesh.check(exchange.group)
        seats, hidden = len(exchange.local_experts), exchange.hidden
        empty = functools.partial(torch.empty, device=device, dtype=dtype, requires_grad=True)
        tensors = {
            "gate_up_proj": empty(seats, 2 * intermediate, hidden),
            "down_proj": empty(seats, hidden, intermediate),
        }
        self.set_seated(tensors, exchange.group, on_mesh)
        self.reset_parameters()

    gate_up_proj: nn.Parameter
    down_proj: nn.Parameter

    @property
    def exchange(self) -> Exchange:
        return self._exchange

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """An expert's values depend on PyTorch's seed and on its id, and not on where it sits."""
        if self.down_proj.is_meta:
            return
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        generator = torch.Generator(self.down_proj.device)
        parts = [(each.zero_(), self.order_of(each)) for each in (self.gate_up_proj, self.down_proj)]
        for expert in {expert for each, order in parts for expert in order.own_experts(each)} - {EMPTY}:
            generator.manual_seed(seed + expert)
            for each, order in parts:
                order.fill(each, {expert: draw_uniform(each, each.shape[1:], generator)}.get)

    def forward(self, rows: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
        """Takes `rows`, `offsets` and `topk_weights` of the expert layout. The results are weighted already."""
        ends = offsets[1:]
        gate_up = grouped_linear(rows, self.local("gate_up_proj").to(rows.dtype), ends)
        # Weighting here spares the backward pass two readings of the wider results, and their memory.
        activations = weighted_swiglu(gate_up, weights.float())  # FSDP may have cast them
        return grouped_linear(activations, self.local("down_proj").to(rows.dtype), ends)

    def extra_repr(self) -> str:
        _, hidden, intermediate = self.down_proj.shape
        return f"seats={self._seats}, hidden={hidden}, intermediate={intermediate}"


class SharedExpert(nn.Module):
    """A SwiGLU network that takes every token. Every rank holds all of it."""

    def __init__(self, hidden: int, intermediate: int, device: Any = None, dtype: Any = None) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.empty(2 * intermediate, hidden, device=device, dtype=dtype))
        self.down_proj = nn.Parameter(torch.empty(hidden, intermediate, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_uniform(self.gate_up_proj)
        reset_uniform(self.down_proj)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = nn.functional.linear(x, self.gate_up_proj).chunk(2, dim=-1)
        return nn.functional.linear(nn.functional.silu(gate) * up, self.down_proj)
