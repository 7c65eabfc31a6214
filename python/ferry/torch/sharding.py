"""Makes a Hugging Face transformers model expert-parallel. transformers is imported only when that is asked for."""

from __future__ import annotations

import os
from typing import Any, TypeVar

import torch

from ferry.group import Group
from ferry.torch._agreement import agreement, as_group
from ferry.torch._architectures import find_experts, require_transformers, traits_of
from ferry.torch._lockstep import Lockstep
from ferry.torch._sharded_experts import ShardedExperts, own_experts
from ferry.torch._sharded_loading import load_own_part
from ferry.torch._sharded_model import Sharding

__all__ = ["Sharding", "load_sharded", "shard_experts"]

Model = TypeVar("Model", bound=torch.nn.Module)


def shard_experts(model: Model, group: Any, *, timeout: float | None = None, num_sms: int | None = None) -> Model:
    """Leaves each rank only its own experts of `model`, and returns `model`. Collective.

    From then on forward passes and `generate` are collective, each rank with its own batch. `model.sharding` is a
    `Sharding`, which saves and closes. If this raises, it does so on every rank, and no model has changed.

    Args:
        model: A Mixtral, Qwen3-MoE, OLMoE, Granite-MoE or DeepSeek-V3 model, the same on all ranks. It may be moved to
            another device or dtype afterwards.
        group: A `ferry.Group`, or a `torch.distributed` process group.
        timeout: Seconds to wait for a live peer, as for `Exchange`.
        num_sms: The most SMs that a call uses, as for `Exchange`.
    """
    group = as_group(group, "shard_experts")
    with agreement(group, "shard_experts") as traits:
        require_transformers()
        layers = _cut(model, group, timeout, num_sms)
        traits.update(traits_of(model, with_experts=True))
    Sharding(model, layers)
    return model


def load_sharded(
    name: str | os.PathLike[str],
    group: Any,
    *,
    dtype: torch.dtype | str = "auto",
    revision: str | None = None,
    attn_implementation: str | None = None,
    timeout: float | None = None,
    num_sms: int | None = None,
) -> Any:
    """`shard_experts(AutoModelForCausalLM.from_pretrained(name), group)` that never reads other ranks' experts.

    Collective. The model is on the CPU, and needs only the memory of this rank's part.

    Args:
        name: A model on the Hugging Face hub, or a folder, with safetensors weights.
        group: As for `shard_experts`, like `timeout` and `num_sms`.
        dtype: As for `from_pretrained`, like `revision` and `attn_implementation`.
    """
    group = as_group(group, "load_sharded")
    with agreement(group, "load_sharded") as traits:
        require_transformers()
        model = load_own_part(name, group, dtype, revision, attn_implementation)
        layers = _cut(model, group, timeout, num_sms)
        traits.update(traits_of(model, with_experts=False))
    Sharding(model, layers)
    return model


def _cut(model: Any, group: Group, timeout: float | None, num_sms: int | None) -> dict[str, ShardedExperts]:
    """What will replace each layer's experts, by the name of their module. The model is left alone."""
    found = find_experts(model)
    num_experts = next(iter(found.values())).num_experts
    config = model.config
    lockstep = Lockstep(group, num_experts, config.hidden_size, config.num_experts_per_tok, timeout, num_sms)
    own = own_experts(num_experts, group)
    return {name: ShardedExperts(experts, own, lockstep) for name, experts in found.items()}
