"""Makes a Hugging Face transformers model expert-parallel. transformers is imported only when that is asked for."""

from __future__ import annotations

import os
from typing import Any, TypeVar

import torch
import wrapt
from torch.distributed.device_mesh import DeviceMesh

from ferry._runtime.agreement import agreement, as_group
from ferry.group import Group
from ferry.torch._architectures import find_experts, require_transformers, traits_of
from ferry.torch._expert_module import ExpertMesh
from ferry.torch._sharded_experts import own_weights
from ferry.torch._sharded_loading import load_own_part
from ferry.torch._sharded_model import Sharding

__all__ = ["Sharding", "load_sharded", "shard_experts"]

Model = TypeVar("Model", bound=torch.nn.Module)


def shard_experts(model: Model, group: Any, *, timeout: float | None = None, num_sms: int | None = None) -> Model:
    """Leaves each rank only its own experts of `model`, and returns `model`. Collective.

    From then on forward passes and `generate` are collective, each rank with its own batch. `model.sharding` is a
    `Sharding`, which saves and closes. If this raises, it does so on every rank, and no model has changed.

    Args:
        model: Any whose experts have transformers' experts interface, the same on all ranks. It may be moved to another
            device or dtype afterwards.
        group: A `ferry.Group` or a `torch.distributed` process group. Or a `DeviceMesh`, as for `MoE`: the experts
            are then `DTensor`s on its devices, and FSDP2 can shard the model.
        timeout: Seconds to wait for a live peer, as for `Exchange`.
        num_sms: The most SMs that a call uses, as for `Exchange`.
    """
    group, mesh = _ranks(group, "shard_experts")
    with agreement(group, "shard_experts") as traits:
        require_transformers()
        counts = {name: len(experts.down_proj) for name, experts in find_experts(model).items()}
        weights = {name: own_weights(model.get_submodule(name), count, group) for name, count in counts.items()}
        traits.update(traits_of(model, counts, with_experts=True))
    Sharding(model, counts, weights, group, mesh, timeout=timeout, num_sms=num_sms)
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
    group, mesh = _ranks(group, "load_sharded")
    with agreement(group, "load_sharded") as traits:
        require_transformers()
        model, counts = load_own_part(name, group, dtype, revision, attn_implementation)
        weights = {name: own_weights(experts, counts[name], group) for name, experts in find_experts(model).items()}
        traits.update(traits_of(model, counts, with_experts=False))
    Sharding(model, counts, weights, group, mesh, timeout=timeout, num_sms=num_sms)
    return model


def _ranks(group: Any, call: str) -> tuple[Group, ExpertMesh | None]:
    mesh = ExpertMesh(group) if isinstance(group, DeviceMesh) else None
    return as_group(group if mesh is None else mesh.ep.get_group(), call), mesh


def _register_implementation(expert_parallel: Any) -> None:
    if hasattr(expert_parallel, "EPImplementationInterface"):
        from ferry.torch._ep_implementation import FerryEP

        expert_parallel.EPImplementationInterface.register("ferry", FerryEP)


wrapt.register_post_import_hook(_register_implementation, "transformers.distributed.expert_parallel")
