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
    """Makes a transformers model expert-parallel in place, and frees the other ranks' experts. Collective.

    Each rank keeps a consecutive block of every layer's experts. The first `num_experts % size` ranks hold one expert
    more than the rest, and a rank may hold none. While the call runs, it needs memory for a second copy of this rank's
    experts.

    From then on forward passes and `generate` are collective, and each rank brings its own batch. Shard first, and then
    add adapters, wrap the model or create its optimiser.

    If a plain forward pass raises on one rank before its last experts have run, the other ranks get `PeerRefused`, and
    the model can be used again. That relies on the model's forward hooks. In a compiled model, or one called as
    `model.model.forward(...)`, the others wait until that rank exits, or get `Mismatch` when it starts another pass.

    If this call fails, it raises on every rank and leaves the model as it was.

    Args:
        model: A model whose experts use transformers' experts interface, the same on all ranks. You may move it to
            another device or dtype afterwards.
        group: A `ferry.Group`, a `torch.distributed` process group, or a `DeviceMesh` as for `MoE`. With a mesh, the
            experts are `DTensor` objects on its devices, and FSDP2 can shard the model.
        timeout: The seconds to wait for a live peer, as for `Exchange`.
        num_sms: The most SMs that a call uses, as for `Exchange`.

    Returns:
        `model`, with a `Sharding` as its new attribute `sharding`.

    Raises:
        InvalidType: `model` is not a transformers model. Or `group` is not a group, and then only this rank raises.
        InvalidValue: The experts lack the interface, or the model is quantised, offloaded, on several devices or
            sharded already.
        ResourceError: transformers is missing, or its version is not supported.
        Mismatch: The ranks' models differ in type, shape or dtype, or in a sample of the routers' or experts' weights.
        PeerRefused: Another rank was at fault.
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
    """Loads a transformers model with only this rank's experts, onto the CPU. Collective.

    It loads the causal language model if there is one, and otherwise the class that was saved. The model is sharded as
    by `shard_experts`. The call maps the safetensors files and never reads other ranks' experts, so the whole model
    need not fit in a rank's memory. All the files must still be on disk.

    It raises the errors of `shard_experts`, but compares a sample of the routers' weights only.

    Args:
        name: A model on the Hugging Face hub, or a folder, with safetensors weights.
        group: As for `shard_experts`.
        dtype: As for `from_pretrained`.
        revision: As for `from_pretrained`.
        attn_implementation: As for `from_pretrained`.
        timeout: As for `shard_experts`.
        num_sms: As for `shard_experts`.

    Returns:
        The model, with a `Sharding` as its attribute `sharding`.

    Raises:
        InvalidValue: The checkpoint lacks some weights.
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
