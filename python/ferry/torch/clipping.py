"""The norm of gradients that are spread over ranks."""

import collections
from collections.abc import Hashable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ferry._transfer import gather_from_ranks
from ferry.errors import InvalidValue
from ferry.exchange import Exchange
from ferry.torch._expert_module import ExpertModule, seated_parameters
from ferry.torch._expert_state import own_part, stored


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Clips gradients in place, by the norm that one process with the whole model would find. Collective.

    Args:
        parameters: Any mix of experts, plain tensors, and `DTensor` objects on different meshes. An expert with
            replicas counts once.
        max_norm: The largest norm that the gradients may keep.
        norm_type: The order of the norm: a positive number, or infinity.
        error_if_nonfinite: Raises `RuntimeError` if the norm is NaN or infinite.

    Returns:
        The norm before clipping, as a plain float32 scalar that is the same on all ranks.
    """
    gradients = gradients_of(listed(parameters))
    norm = total_norm(gradients, norm_type, error_if_nonfinite)
    scale_to_norm(gradients, max_norm, norm)
    return norm


def listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [each.grad for each in parameters if each.grad is not None]


def modules_by_gradient() -> dict[int, ExpertModule]:
    """By the `id` of a gradient."""
    return {id(parameter.grad): module for parameter, module in seated_parameters() if parameter.grad is not None}


def total_norm(gradients: list[Tensor], norm_type: float, error_if_nonfinite: bool) -> Tensor:
    if not (norm_type := float(norm_type)) > 0:
        raise InvalidValue(f"norm_type is {norm_type}; pass a positive number, or inf")
    modules = modules_by_gradient()
    parts: dict[Hashable, list[Tensor]] = collections.defaultdict(list)
    for gradient in gradients:
        module = modules.get(id(gradient))
        if isinstance(gradient, DTensor) and any(each.is_partial() for each in gradient.placements):
            gradient = gradient.full_tensor()
        parts[_ranks_holding(gradient, module)].append(_counted_part(gradient, module))
    norms = [_norm_over(ranks, tensors, norm_type) for ranks, tensors in parts.items()]
    norm = _norm_of(norms, norm_type)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"the gradients' norm is {norm.item()}; to scale by it anyway, drop error_if_nonfinite")
    return norm


def norm_over_holders(gradients: list[Tensor], own: list[Tensor], norm_type: float) -> Tensor:
    """Of the tensors `own` of every rank that holds a part of `gradients`."""
    modules, norm = modules_by_gradient(), _norm_of(own, norm_type)
    for ranks in dict.fromkeys(_ranks_holding(each, modules.get(id(each))) for each in gradients):
        norm = _norm_over(ranks, [norm], norm_type)
    return norm


def scale_to_norm(gradients: list[Tensor], max_norm: float, norm: Tensor) -> None:
    factor = (float(max_norm) / (norm + 1e-6)).clamp(max=1)
    for device, tensors in _by_device(map(stored, gradients)):
        torch._foreach_mul_(tensors, factor.to(device))


def _ranks_holding(gradient: Tensor, module: ExpertModule | None) -> Hashable:
    """Those that hold its other parts: an exchange, or the dimensions of a mesh."""
    if isinstance(gradient, DTensor):
        return gradient.device_mesh, tuple(at for at, each in enumerate(gradient.placements) if not each.is_replicate())
    return module.exchange if module is not None and module.is_opaque else None


def _counted_part(gradient: Tensor, module: ExpertModule | None) -> Tensor:
    if module is None or not module.has_replicas:
        return stored(gradient)
    local, place = own_part(gradient)
    order = module.order_of(gradient)
    is_first = order.first_seats()[place[0]]
    return local[[row for row, first in enumerate(is_first) if first]]


def _norm_over(ranks: Any, tensors: list[Tensor], norm_type: float) -> Tensor:
    norms = [
        norm
        for _, alike in _by_device(each for each in tensors if each.numel())
        for norm in torch._foreach_norm(alike, norm_type, dtype=torch.promote_types(alike[0].dtype, torch.float32))
    ]
    norm = _norm_of(norms, norm_type)
    if isinstance(ranks, Exchange):
        return _norm_of([gather_from_ranks(ranks, norm.to(ranks.device))], norm_type)
    if ranks is None:
        return norm
    mesh, dimensions = ranks
    for dimension in dimensions:
        gathered = [torch.empty((), device=mesh.device_type) for _ in range(mesh.size(dimension))]
        dist.all_gather(gathered, norm.to(mesh.device_type), group=mesh.get_group(dimension))
        norm = _norm_of(gathered, norm_type)
    return norm


def _norm_of(norms: list[Tensor], norm_type: float) -> Tensor:
    if not norms:
        return torch.zeros((), dtype=torch.float32)
    device = next((each.device for each in norms if not each.is_cpu), "cpu")
    norm: Tensor = torch.linalg.vector_norm(torch.stack([each.to(device) for each in norms]), norm_type)
    return norm.float()


def _by_device(tensors: Iterable[Tensor]) -> list[tuple[torch.device, list[Tensor]]]:
    """And by dtype."""
    alike = collections.defaultdict(list)
    for tensor in tensors:
        alike[tensor.device, tensor.dtype].append(tensor)
    return [(device, each) for (device, _), each in alike.items()]
