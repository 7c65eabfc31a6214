"""Training with a batch on each rank: experts stay where they are, and all else is averaged."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ferry.errors import InvalidType, InvalidValue
from ferry.exchange import Exchange


def expert_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """The parameters that are [local seats, ...]: those of the modules that have an `exchange`."""
    for module in _expert_modules(model):
        yield from module.parameters(recurse=False)


def data_parallel(model: nn.Module, **options: Any) -> DistributedDataParallel:
    """Wraps `model` in DistributedDataParallel, with `options`, over the ranks that share its experts.

    An expert's gradient already sums all ranks' tokens, so it is only divided by their number. Every gradient is then
    that of the mean of the ranks' losses.
    """
    modules = _expert_modules(model)
    if options.get("process_group") is None and not dist.is_initialized():
        raise InvalidValue("data_parallel: call torch.distributed.init_process_group first")
    ranks = dist.get_world_size(options.get("process_group"))
    for group in (module.exchange.group for module in modules):
        if group.size != ranks:
            raise InvalidValue(
                f"rank {group.rank}, data_parallel: the experts are spread over {group.size} ranks, and process_group "
                f"has {ranks}; pass the group that the Exchange was made from"
            )
    experts = set(expert_parameters(model))
    names = [name for name, each in model.named_parameters(remove_duplicate=False) if each in experts]
    names += getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    names += [f".{name}" for name in names]  # as DistributedDataParallel spells the root's own
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)  # type: ignore[no-untyped-call]
    wrapped = DistributedDataParallel(model, **options)
    for parameter in experts:
        if earlier := getattr(parameter, "_ferry_mean", None):
            earlier.remove()
        if parameter.requires_grad:
            parameter._ferry_mean = parameter.register_hook(lambda total: total / ranks)  # type: ignore[attr-defined, no-untyped-call]
    return wrapped


def _expert_modules(model: Any) -> list[Any]:
    if not isinstance(model, nn.Module):
        raise InvalidType(f"model is a {type(model).__name__}; pass a torch.nn.Module")
    return [module for module in model.modules() if isinstance(getattr(module, "exchange", None), Exchange)]
