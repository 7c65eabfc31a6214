"""Every change that Ferry makes to PyTorch. They are installed with the first module of experts.

PyTorch takes a plain parameter to be the same on all ranks, and has no hook at these places. Each wrapper does what the
original does unless it is given experts. test_meshes.py and test_checkpoints.py fail if one no longer fits.
"""

import math
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from ferry.errors import InvalidValue
from ferry.torch import _optimizer_state, clipping
from ferry.torch._expert_module import ExpertModule, StateForm, modules_by_parameter, state_form
from ferry.torch._expert_state import collect_expert_keys, stored, with_expert_keys
from ferry.torch._patching import Original, installer, patch, patch_on_import
from ferry.torch.training import adapt_data_parallel


@installer
def _install() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_new_child)
    patch(Optimizer, "state_dict", _optimizer_state.state_dict_by_expert)
    patch(Optimizer, "load_state_dict", _optimizer_state.load_state_dict_by_expert)
    patch(Optimizer, "_group_tensors_by_device_and_dtype", _group_by_mesh_too)
    patch(clip_grad, "_get_total_norm", _total_norm)
    patch(clip_grad, "_clip_grads_with_norm_", _clip_with_norm)
    patch(torch.nn.utils, "get_total_norm", _total_norm)
    patch(torch.nn.utils, "clip_grads_with_norm_", _clip_with_norm)
    patch(GradScaler, "_unscale_grads_", _unscale)
    patch_on_import("torch.distributed.fsdp._fully_shard._fsdp_param", "FSDPParam.__init__", _shard_parameter)
    zero = "torch.distributed.optim.zero_redundancy_optimizer"
    patch_on_import(zero, "ZeroRedundancyOptimizer.add_param_group", _refuse_zero)
    state_dicts = "torch.distributed.checkpoint.state_dict"
    patch_on_import(state_dicts, "_get_model_state_dict", _get_model_state_dict)
    patch_on_import(state_dicts, "_load_model_state_dict", _load_model_state_dict)
    patch_on_import(state_dicts, "_maybe_full_or_cpu_state_dict", _refuse_full_state_dict)


def _shard_parameter(
    original: Original, sharded: Any, param: Tensor, module_info: Any, mesh_info: Any, *rest: Any, **options: Any
) -> None:
    """FSDP tells a module nothing."""
    module = module_info.module
    if is_seated := isinstance(module, ExpertModule) and module_info.param_name in module.seated:
        module.check_fsdp(mesh_info.mesh)
    original(sharded, param, module_info, mesh_info, *rest, **options)
    module._ferry_fsdp_ranks = sharded.sharded_param.device_mesh.size()
    if is_seated:
        module.fsdp_parameters = (*module.fsdp_parameters, sharded)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """DistributedDataParallel takes its module before it touches any parameter."""
    if isinstance(parent, DistributedDataParallel) and name == "module":
        adapt_data_parallel(parent, child)
    elif name == "_fsdp_wrapped_module" and child is not None:
        _refuse("FullyShardedDataParallel", child.modules())


def _refuse_zero(original: Original, optimizer: Any, group: dict[str, Any]) -> None:
    original(optimizer, group)
    _refuse("ZeroRedundancyOptimizer", map(modules_by_parameter().get, map(id, group["params"])))


def _refuse(wrapper: str, modules: Iterable[nn.Module | None]) -> None:
    for module in modules:
        if isinstance(module, ExpertModule) and module.group.size > 1:
            module.ask_for_a_mesh(f"{wrapper} would mix the experts of different ranks")


def _group_by_mesh_too(original: Original, tensorlistlist: list[list[Any]], with_indices: bool = False) -> Any:
    """A foreach or fused kernel takes no mix of plain tensors and `DTensor`s."""
    meshes = [each.device_mesh if isinstance(each, DTensor) else None for each in tensorlistlist[0]]
    if torch.compiler.is_compiling() or len(set(meshes)) < 2:
        return original(tensorlistlist, with_indices)
    groups = {}
    for mesh in dict.fromkeys(meshes):
        places = [at for at, each in enumerate(meshes) if each == mesh]
        lists = [[tensors[at] for at in places] if tensors else [] for tensors in tensorlistlist]
        for (device, dtype), (tensors, indices) in original(lists, with_indices).items():
            groups[device, (dtype, mesh)] = tensors, [places[at] for at in indices]
    return groups


def _has_experts(gradients: list[Any]) -> bool:
    modules = {} if torch.compiler.is_compiling() else clipping.modules_by_gradient()
    return any(id(each) in modules for each in gradients)


@torch.no_grad()
def _total_norm(
    original: Original,
    tensors: Any,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *rest: Any,
    **options: Any,
) -> Any:
    if _has_experts(tensors := clipping.listed(tensors)):
        return clipping.total_norm(tensors, norm_type, error_if_nonfinite)
    return original(tensors, norm_type, error_if_nonfinite, *rest, **options)


@torch.no_grad()
def _clip_with_norm(
    original: Original, parameters: Any, max_norm: float, total_norm: Tensor, *rest: Any, **options: Any
) -> Any:
    parameters = clipping.listed(parameters)
    gradients = clipping.gradients_of(parameters)
    if _has_experts(gradients) and not isinstance(total_norm, DTensor):
        return clipping.scale_to_norm(gradients, max_norm, total_norm)
    return original(parameters, max_norm, total_norm, *rest, **options)


def _unscale(original: Original, scaler: GradScaler, optimizer: Optimizer, *rest: Any, **options: Any) -> Any:
    """All ranks must skip the same steps, though only one may have an infinite gradient."""
    gradients = clipping.gradients_of(each for group in optimizer.param_groups for each in group["params"])
    if not _has_experts(gradients):
        return original(scaler, optimizer, *rest, **options)
    holders = [stored(each).detach() for each in gradients]
    for holder in holders:
        holder.grad = holder.detach()
    found = original(scaler, types.SimpleNamespace(param_groups=[{"params": holders}]), *rest, **options)
    anywhere = clipping.norm_over_holders(gradients, list(found.values()), math.inf)
    return {device: each.copy_(anywhere) for device, each in found.items()}


def _experts_by_key(info: Any) -> dict[str, ExpertModule]:
    modules = modules_by_parameter()
    named = {key: id(each) for key, each in info.fqn_param_mapping.items() if isinstance(key, str)}
    return {key: modules[each] for key, each in named.items() if each in modules}


def _get_model_state_dict(original: Original, model: nn.Module, info: Any) -> Any:
    """The original needs every key to name a parameter."""
    experts = _experts_by_key(info)
    with state_form(experts.values(), StateForm.NESTED):
        state = original(model, info)
    for key in [key for key in experts if key in state]:
        state.update(with_expert_keys(key, state.pop(key)))
    return state


def _load_model_state_dict(original: Original, model: nn.Module, state_dict: dict[str, Any], info: Any) -> Any:
    experts, by_seat = _experts_by_key(info), []
    state_dict = dict(state_dict) if experts else state_dict
    for key, module in experts.items():
        weight = info.fqn_param_mapping[key]
        if state_dict:
            collect_expert_keys(state_dict, key, module.placement.num_experts)
        # The original would cut a whole tensor as the parameter is cut, whatever the order of its rows.
        saved, is_cut = state_dict.get(key), info.full_state_dict and isinstance(weight, DTensor)
        if is_cut and info.broadcast_from_rank0:
            by_seat.append(module)
            if saved is not None:
                state_dict[key] = module.order_of(weight).rows_of(saved)
        elif is_cut and isinstance(saved, Tensor) and len(saved) == module.placement.num_experts:
            state_dict[key] = {str(expert): each for expert, each in enumerate(saved)}
    with state_form(by_seat, StateForm.BY_SEAT):
        return original(model, state_dict, info)


def _refuse_full_state_dict(original: Original, state: dict[str, Any], info: Any) -> Any:
    for key, module in _experts_by_key(info).items() if info.full_state_dict else ():
        if module.is_opaque and any(key in each for each in (*state, *state.get("state", ()))):
            raise InvalidValue(
                f"rank {module.group.rank}: full_state_dict cannot gather experts that have no mesh; drop it and save "
                "with torch.distributed.checkpoint, or pass a DeviceMesh to MoE(mesh=) or to shard_experts"
            )
    return original(state, info)
