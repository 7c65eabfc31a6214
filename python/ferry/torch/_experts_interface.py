"""Runs the experts of any module that has transformers' experts interface, on the rows of the expert layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ferry.results import Dispatched
from ferry.torch._grouped import grouped_linear
from ferry.torch._lora import low_rank_terms
from ferry.torch._swiglu import weighted_swiglu


def has_interface(module: Any) -> bool:
    """`use_experts_implementation` gives a module these."""
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "_apply_gate"))


def weight_names(experts: Any) -> list[str]:
    """The parameters that are [experts, ...]."""
    matrices = ["gate_up_proj" if experts.has_gate else "up_proj", "down_proj"]
    return matrices + [f"{name}_bias" for name in matrices if experts.has_bias]


def row_width(experts: Any) -> int:
    return int(experts.down_proj.shape[2 if experts.is_transposed else 1])


def expert_of_each_row(got: Dispatched) -> Tensor:
    """Local numbers. Rows beyond the last group count as the last expert's."""
    rows = torch.arange(len(got.rows), dtype=torch.int32, device=got.rows.device)
    return torch.searchsorted(got.offsets[1:-1], rows, right=True)


def weighted_results(experts: Any, got: Dispatched, local: Callable[[str], Tensor], own: range) -> Tensor:
    """`local` gives this rank's part of a parameter, which has the experts `own`."""
    assert got.topk_weights is not None
    kind, ends = got.rows.device.type, got.offsets[1:]
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else got.rows.dtype
    has_norm = getattr(experts, "has_post_expert_norm", False)
    ids = expert_of_each_row(got) if experts.has_bias or has_norm else None

    def product(rows: Tensor, weights: Tensor) -> Tensor:
        return grouped_linear(rows.to(dtype), weights.to(dtype), ends, not experts.is_transposed)

    def linear(rows: Tensor, name: str) -> Tensor:
        out = product(rows, local(name))
        for left, right, scale in low_rank_terms(experts, name, own):
            first, second = (left, right) if experts.is_transposed else (right, left)
            out = out.add(product(product(rows, first), second), alpha=scale)
        return out + local(f"{name}_bias")[ids].to(dtype) if experts.has_bias else out

    inner = linear(got.rows, weight_names(experts)[0])
    if ids is None and _is_swiglu(experts):
        return linear(weighted_swiglu(inner, got.topk_weights), "down_proj")
    results = linear(experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner), "down_proj")
    if has_norm and ids is not None:
        results = experts._apply_post_expert_norm(results, ids + own.start)
    weighted: Tensor = results * got.topk_weights[:, None]
    return weighted


def _is_swiglu(experts: Any) -> bool:
    from transformers.activations import SiLUActivation
    from transformers.integrations.moe import _default_apply_gate

    is_silu = type(getattr(experts, "act_fn", None)) in (SiLUActivation, torch.nn.SiLU)
    return bool(experts.has_gate) and is_silu and type(experts)._apply_gate is _default_apply_gate
