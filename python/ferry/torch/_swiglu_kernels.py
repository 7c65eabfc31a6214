"""`weighted_swiglu` as one kernel each way, which moves a third of the bytes that PyTorch's operations do."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit  # type: ignore[untyped-decorator]
def _forward(gate_up: tl.tensor, weights: tl.tensor, out: tl.tensor, width: tl.tensor, block: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    weight = tl.load(weights + row)
    for first in tl.range(0, width, block):
        columns = first + tl.arange(0, block)
        inside = columns < width
        gate = tl.load(gate_up + 2 * row * width + columns, inside).to(tl.float32)
        up = tl.load(gate_up + (2 * row + 1) * width + columns, inside).to(tl.float32)
        tl.store(out + row * width + columns, gate * tl.sigmoid(gate) * up * weight, inside)


@triton.jit  # type: ignore[untyped-decorator]
def _backward(
    gate_up: tl.tensor,
    weights: tl.tensor,
    of_out: tl.tensor,
    of_gate_up: tl.tensor,
    of_weights: tl.tensor,
    width: tl.tensor,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    weight = tl.load(weights + row)
    of_weight = tl.zeros((block,), tl.float32)
    for first in tl.range(0, width, block):
        columns = first + tl.arange(0, block)
        inside = columns < width
        gates, ups = 2 * row * width + columns, (2 * row + 1) * width + columns
        gate = tl.load(gate_up + gates, inside, 0).to(tl.float32)
        up = tl.load(gate_up + ups, inside, 0).to(tl.float32)
        slope = tl.load(of_out + row * width + columns, inside, 0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        of_weight += slope * gate * sigmoid * up
        tl.store(of_gate_up + gates, slope * weight * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)
        tl.store(of_gate_up + ups, slope * weight * gate * sigmoid, inside)
    tl.store(of_weights + row, tl.sum(of_weight))


def _launch(kernel: Any, gate_up: Tensor, *others: Tensor) -> None:
    if len(gate_up):
        with torch.cuda.device_of(gate_up):  # type: ignore[no-untyped-call]
            kernel[(len(gate_up),)](gate_up, *others, gate_up.shape[1] // 2, _BLOCK, enable_fp_fusion=True)


class FusedSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, weights: Tensor, unfused: Any) -> Tensor:
        ctx.save_for_backward(gate_up, weights)
        ctx.unfused = unfused
        out = gate_up.new_empty((len(gate_up), gate_up.shape[1] // 2))
        _launch(_forward, gate_up, weights, out)
        return out

    @staticmethod
    def backward(ctx: Any, of_out: Tensor) -> tuple[Tensor | None, ...]:
        gate_up, weights = ctx.saved_tensors
        if torch.is_grad_enabled():  # `create_graph`: the kernel's results could not be differentiated again
            inputs = [each.view_as(each).requires_grad_() for each in (gate_up, weights)]
            return *torch.autograd.grad(ctx.unfused(*inputs), inputs, of_out, create_graph=True), None
        gradients = torch.empty_like(gate_up), torch.empty_like(weights)
        _launch(_backward, gate_up, weights, of_out.contiguous(), *gradients)
        return *gradients, None
