"""Every change that Ferry makes to PyTorch. They are installed with the first module of experts.

PyTorch takes a plain parameter to be the same on all ranks, and has no hook at these places. Each wrapper does what the
original does unless it is given experts. test_meshes.py and test_checkpoints.py fail if one no longer fits.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import wrapt
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from ferry.errors import InvalidValue
from ferry.torch import _optimizer_state, clipping
from ferry.torch._expert_module import HOW_TO_USE_A_MESH, ExpertModule, modules_by_parameter
from ferry.torch._expert_state import collect_expert_keys, with_expert_keys
from ferry.torch.training import adapt_data_parallel

Original = Callable[..., Any]


def patch(owner: Any, name: str, wrapper: Original) -> None:
    """`wrapper` takes the original first. It becomes a plain function, which the compiler can trace."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(owner, name, staticmethod(patched) if isinstance(vars(owner)[name], staticmethod) else patched)


@functools.cache
def install() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_new_child)
    patch(Optimizer, "state_dict", _optimizer_state_dict)
    patch(Optimizer, "load_state_dict", _optimizer_load_state_dict)
    patch(Optimizer, "_group_tensors_by_device_and_dtype", _group_by_mesh_too)
    patch(clip_grad, "_get_total_norm", _total_norm)
    patch(clip_grad, "_clip_grads_with_norm_", _clip_with_norm)
    patch(torch.nn.utils, "get_total_norm", _total_norm)
    patch(torch.nn.utils, "clip_grads_with_norm_", _clip_with_norm)
    wrapt.register_post_import_hook(_patch_state_dicts, "torch.distributed.checkpoint.state_dict")
    wrapt.register_post_import_hook(_patch_zero, "torch.distributed.optim.zero_redundancy_optimizer")


def _patch_state_dicts(module: Any) -> None:
    patch(module, "_get_model_state_dict", _get_model_state_dict)
    patch(module, "_load_model_state_dict", _load_model_state_dict)
    patch(module, "_maybe_full_or_cpu_state_dict", _refuse_full_state_dict)


def _patch_zero(module: Any) -> None:
    patch(module.ZeroRedundancyOptimizer, "add_param_group", _refuse_zero)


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
            raise InvalidValue(
                f"rank {module.group.rank}: {wrapper} would mix the experts of different ranks; {HOW_TO_USE_A_MESH}"
            )


def _optimizer_state_dict(original: Original, optimizer: Optimizer) -> Any:
    return _optimizer_state.by_expert(optimizer, original(optimizer))


def _optimizer_load_state_dict(original: Original, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    original(optimizer, _optimizer_state.by_seat(optimizer, state_dict))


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


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


@torch.no_grad()
def _total_norm(
    original: Original,
    tensors: Any,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *rest: Any,
    **options: Any,
) -> Any:
    if _has_experts(tensors := _listed(tensors)):
        return clipping.total_norm(tensors, norm_type, error_if_nonfinite)
    return original(tensors, norm_type, error_if_nonfinite, *rest, **options)


@torch.no_grad()
def _clip_with_norm(
    original: Original, parameters: Any, max_norm: float, total_norm: Tensor, *rest: Any, **options: Any
) -> Any:
    parameters = _listed(parameters)
    gradients = [each.grad for each in parameters if each.grad is not None]
    if _has_experts(gradients) and not isinstance(total_norm, DTensor):
        return clipping.scale_to_norm(gradients, max_norm, total_norm)
    return original(parameters, max_norm, total_norm, *rest, **options)


def _experts_by_key(info: Any) -> dict[str, ExpertModule]:
    modules = modules_by_parameter()
    named = {key: id(each) for key, each in info.fqn_param_mapping.items() if isinstance(key, str)}
    return {key: modules[each] for key, each in named.items() if each in modules}


def _get_model_state_dict(original: Original, model: nn.Module, info: Any) -> Any:
    """The original needs every key to name a parameter."""
    experts = _experts_by_key(info)
    with contextlib.ExitStack() as stack:
        for module in experts.values():
            module.nests_state = True
            stack.callback(setattr, module, "nests_state", False)
        state = original(model, info)
    for key in [key for key in experts if key in state]:
        state.update(with_expert_keys(key, state.pop(key)))
    return state


def _load_model_state_dict(original: Original, model: nn.Module, state_dict: dict[str, Any], info: Any) -> Any:
    if state_dict and (experts := _experts_by_key(info)):
        state_dict = dict(state_dict)
        for key, module in experts.items():
            collect_expert_keys(state_dict, key, module.placement.num_experts)
    return original(model, state_dict, info)


def _refuse_full_state_dict(original: Original, state: dict[str, Any], info: Any) -> Any:
    for key, module in _experts_by_key(info).items() if info.full_state_dict else ():
        if module.is_opaque and any(key in each for each in (*state, *state.get("state", ()))):
            raise InvalidValue(
                f"rank {module.group.rank}: full_state_dict cannot gather experts that have no mesh; drop it and save "
                "with torch.distributed.checkpoint, or pass a DeviceMesh to MoE(mesh=) or to shard_experts"
            )
    return original(state, info)
