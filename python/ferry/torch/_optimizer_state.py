"""An optimiser's state dict by expert, as the model's is."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ferry.errors import InvalidValue
from ferry.torch._expert_module import ExpertModule, modules_by_parameter
from ferry.torch._patching import Original


def state_dict_by_expert(original: Original, optimizer: Optimizer) -> dict[str, Any]:
    return _converted(optimizer, original(optimizer), _saved)


def load_state_dict_by_expert(original: Original, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    original(optimizer, _converted(optimizer, state_dict, _loaded))


def _converted(
    optimizer: Optimizer, state_dict: dict[str, Any], convert: Callable[[Any, Tensor, ExpertModule], Any]
) -> dict[str, Any]:
    modules = modules_by_parameter()
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    if not any(id(each) in modules for each in parameters):
        return state_dict
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    state = dict(state_dict["state"])
    for key, parameter in zip(keys, parameters, strict=False):  # the optimiser itself reports other lengths
        if key in state and (module := modules.get(id(parameter))) is not None:
            state[key] = {name: convert(value, parameter, module) for name, value in state[key].items()}
    return {**state_dict, "state": state}


def _has_rows(value: Any, count: int) -> bool:
    """Steps and other scalars have none."""
    return isinstance(value, Tensor) and value.dim() > 1 and len(value) == count


def _saved(value: Any, parameter: Tensor, module: ExpertModule) -> Any:
    return module.order_of(value).saved(value) if _has_rows(value, len(parameter)) else value


def _loaded(value: Any, parameter: Tensor, module: ExpertModule) -> Any:
    order = module.order_of(parameter)
    if isinstance(value, Mapping) and all(isinstance(key, str) and key.isdecimal() for key in value):
        if absent := order.absent(value, parameter):
            raise InvalidValue(
                f"rank {module.group.rank}: the optimiser's state lacks expert {absent[0]}; load this rank's own, or "
                "save and load it with torch.distributed.checkpoint"
            )
        shape = next((each.shape for each in value.values()), parameter.shape[1:])
    elif _has_rows(value, order.num_experts) and (isinstance(parameter, DTensor) or len(value) != len(parameter)):
        shape = value.shape[1:]
    else:
        return value  # which may be by seat already
    return order.loaded(value, functools.partial(_zeros, parameter, shape))


def _zeros(parameter: Tensor, shape: torch.Size) -> Tensor:
    return torch.zeros_like(parameter) if shape == parameter.shape[1:] else parameter.new_zeros(len(parameter), *shape)
