"""Training with a batch on each rank: experts stay where they are, and all else is averaged."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ferry._transfer import gather_from_ranks
from ferry.errors import InvalidType, InvalidValue
from ferry.exchange import Exchange
from ferry.torch._expert_module import ExpertModule, modules_by_parameter
from ferry.torch._expert_state import stored
from ferry.torch.moe import MoE
from ferry.torch.router import Router


def expert_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """Yields the parameters of `model` that hold experts. With no mesh, each is `[seats, ...]`.

    These are the weights of Ferry's own experts, and the direct parameters of any module of yours that has a
    `ferry.Exchange` as its attribute `exchange`.
    """
    for module in _modules_of(model):
        if isinstance(module, ExpertModule):
            yield from (getattr(module, name) for name in module.seated)
        elif _has_exchange(module):
            yield from module.parameters(recurse=False)


def data_parallel(model: nn.Module, **options: Any) -> DistributedDataParallel:
    """Wraps `model` in `DistributedDataParallel`, and keeps expert modules of your own out of the all-reduce.

    A module counts as experts if it has a `ferry.Exchange` as its attribute `exchange`. An expert's gradient already
    sums all ranks' tokens, so it is only divided by the number of ranks. Every gradient is then that of the mean of the
    ranks' losses. Ferry's own experts get this treatment from plain `DistributedDataParallel` too.

    Args:
        model: Any module.
        **options: Passed to `DistributedDataParallel`.

    Raises:
        InvalidValue: The process group differs in size from the experts' group.
    """
    own_kind = [each for each in _modules_of(model) if _has_exchange(each) and not isinstance(each, ExpertModule)]
    if options.get("process_group") is None and not dist.is_initialized():
        raise InvalidValue("data_parallel: call torch.distributed.init_process_group first")
    ranks = dist.get_world_size(options.get("process_group"))
    for module in own_kind:
        _check_ranks(module.exchange.group.rank, module.exchange.group.size, ranks)
    experts = {each for module in own_kind for each in module.parameters(recurse=False)}
    names = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *_names_of(model, set(map(id, experts)))]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)  # type: ignore[no-untyped-call]
    wrapped = DistributedDataParallel(model, **options)
    for parameter in experts:
        if earlier := getattr(parameter, "_ferry_mean", None):
            earlier.remove()
        if parameter.requires_grad:
            parameter._ferry_mean = parameter.register_hook(lambda total: total / ranks)
    return wrapped


def adapt_data_parallel(wrapper: DistributedDataParallel, model: Any) -> None:
    """Makes any `DistributedDataParallel` leave Ferry's experts alone, and the experts average their gradients."""
    modules = {at: each for at, each in modules_by_parameter().items() if each.group.size > 1 or each.mesh is not None}
    found = [(each, modules[id(each)]) for each in model.parameters() if id(each) in modules]
    for parameter, module in found:
        if parameter.requires_grad:
            _check_ranks(module.group.rank, module.ranks_served, wrapper.process_group.size())
        module.averages = True
        for copies in () if module.mesh is None else module.mesh.copies:
            dist.broadcast(stored(parameter.detach()), group=copies, group_src=0)
    ignored = wrapper.parameters_to_ignore
    ignored.update(_names_of(model, {id(each) for each, _ in found}))
    if found and not any(each.requires_grad and name not in ignored for name, each in model.named_parameters()):
        raise InvalidValue(
            f"rank {found[0][1].group.rank}, DistributedDataParallel: only the experts train, so there is nothing to "
            "average; give MoE(mesh=) or shard_experts a DeviceMesh, and use no wrapper"
        )


@torch.no_grad()
def update_router_biases(model: nn.Module, rate: float = 1e-3) -> None:
    """Moves the routers' biases towards even loads. Call it on all ranks, after each optimiser step.

    It counts all ranks' tokens since its last call, in training mode only. It lowers the bias of each expert that got
    more tokens than the average, and raises the bias of each that got fewer.

    Args:
        model: A module that holds at least one `MoE` whose `Router` has `balance_bias`.
        rate: How far a bias moves in one call.
    """
    layers = [each for each in _modules_of(model) if isinstance(each, MoE)]
    biased = [(each.router, each.experts) for each in layers if isinstance(each.router, Router)]
    biased = [(router, experts) for router, experts in biased if router.bias is not None]
    if not biased:
        raise InvalidValue("update_router_biases: model has no MoE with a bias; pass router=Router(balance_bias=True)")
    for router, experts in biased:
        assert router.bias is not None
        load = gather_from_ranks(experts.exchange, router.load()).sum(0)
        if experts.mesh is not None:
            experts.mesh.sum_over_copies(load)
        router.bias.add_((load.sum() - load * len(load)).sign(), alpha=rate)
        router.load().zero_()


def _check_ranks(rank: int, ranks: int, wrapped_ranks: int) -> None:
    if ranks != wrapped_ranks:
        raise InvalidValue(
            f"rank {rank}, DistributedDataParallel: the experts are spread over {ranks} ranks, and process_group has "
            f"{wrapped_ranks}; pass the experts' group, or give MoE(mesh=) or shard_experts a DeviceMesh of all ranks"
        )


def _names_of(model: nn.Module, ids: set[int]) -> list[str]:
    names = [name for name, each in model.named_parameters(remove_duplicate=False) if id(each) in ids]
    return names + [f".{name}" for name in names]  # as DistributedDataParallel spells the root's own


def _has_exchange(module: nn.Module) -> bool:
    return isinstance(getattr(module, "exchange", None), Exchange)


def _modules_of(model: Any) -> list[Any]:
    if not isinstance(model, nn.Module):
        raise InvalidType(f"model is a {type(model).__name__}; pass a torch.nn.Module")
    return list(model.modules())
