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
    """This rank's SwiGLU experts, with no biases, in the order of `exchange.local_experts`.

    With no mesh, the parameters are plain tensors. The state dict then has `<id>.gate_up_proj` and `<id>.down_proj` for
    each expert on this rank. An optimiser's state, such as `exp_avg`, is saved as a dict of those experts, keyed by
    their ids as text.

    On a mesh, each parameter is a `DTensor` of all ranks' seats in turn. Each rank's seats are padded with zeros to the
    same number, so 8 experts on 3 ranks make 9 rows. The state dicts of the model and its optimiser hold a `DTensor` of
    `[experts, ...]` in the order of the ids. If the placement or the padding puts the rows in another order, making or
    loading a state dict is collective, and each rank holds one whole parameter for a moment.

    The experts run as PyTorch's grouped GEMM if the rows are bfloat16, both widths are multiples of 8, the rank has
    fewer than 1024 seats, and the GPU's compute capability is 9 or 10. Otherwise they run in a loop. On a GPU that loop
    waits for the counts even with a capacity, and cannot be captured in a graph. If Triton and a C compiler are
    installed, the activation is one kernel in each pass, which is compiled at its first use.

    Args:
        exchange: Gives the hidden size and this rank's seats.
        intermediate: The width inside an expert.
        device: The parameters' device.
        dtype: The parameters' dtype.
        mesh: As for `MoE`.

    Attributes:
        gate_up_proj: `[seats, 2 * intermediate, hidden]`, with the gate first.
        down_proj: `[seats, hidden, intermediate]`.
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
        """The exchange whose placement these experts follow."""
        return self._exchange

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws new weights. An expert's values depend on PyTorch's seed and on its id, not on its rank or seat."""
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
        """Runs each expert on its rows from a dispatch in the expert layout.

        An expert that gets no rows has a gradient of zeros.

        Args:
            rows: `[rows, hidden]`, the dispatch's `rows`.
            offsets: int32 `[seats + 1]`, its `offsets`.
            weights: `[rows]`, its `topk_weights`.

        Returns:
            `[rows, hidden]`, already multiplied by `weights`. Combine them with `weighted=False`.
        """
        ends = offsets[1:]
        gate_up = grouped_linear(rows, self.local("gate_up_proj").to(rows.dtype), ends)
        # Weighting here spares the backward pass two readings of the wider results, and their memory.
        activations = weighted_swiglu(gate_up, weights.float())  # FSDP may have cast them
        return grouped_linear(activations, self.local("down_proj").to(rows.dtype), ends)

    def extra_repr(self) -> str:
        """Returns the sizes that `print(experts)` shows."""
        _, hidden, intermediate = self.down_proj.shape
        return f"seats={self._seats}, hidden={hidden}, intermediate={intermediate}"


class SharedExpert(nn.Module):
    """A SwiGLU network that takes every token. `MoE` makes one for its `shared_experts`, whole on every rank.

    `gate_up_proj` is `[2 * intermediate, hidden]`, with the gate first, and `down_proj` is `[hidden, intermediate]`.
    """

    def __init__(self, hidden: int, intermediate: int, device: Any = None, dtype: Any = None) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.empty(2 * intermediate, hidden, device=device, dtype=dtype))
        self.down_proj = nn.Parameter(torch.empty(hidden, intermediate, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws new weights."""
        reset_uniform(self.gate_up_proj)
        reset_uniform(self.down_proj)

    def forward(self, x: Tensor) -> Tensor:
        """Takes and returns `[..., hidden]`."""
        gate, up = nn.functional.linear(x, self.gate_up_proj).chunk(2, dim=-1)
        return nn.functional.linear(nn.functional.silu(gate) * up, self.down_proj)
