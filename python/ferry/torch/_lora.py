"""PEFT's LoRA on sharded experts.

An adapter is whole on every rank, as any other parameter is, so it is averaged, clipped and saved as usual. A rank uses
only its own experts' part, and the gradient of that part covers all ranks' tokens.
"""

import contextlib
import functools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ferry.placement import Placement
from ferry.torch._expert_module import DividedGradient
from ferry.torch._expert_state import SeatOrder
from ferry.torch._patching import Original, patch_on_import

Term = tuple[Tensor, Tensor, float]  # adds `scale * left @ right` to each expert's weight


@dataclass
class _Adaptable:
    placement: Placement
    rank: int
    ranks_a_batch: int
    active: dict[tuple[str, str], Term] = field(default_factory=dict)  # by the parameter's name and the adapter's


def accept_adapters(experts: Any, placement: Placement, rank: int, ranks_a_batch: int = 1) -> None:
    """`ranks_a_batch` is the size of a tensor-parallel group."""
    experts._ferry_adapters = _Adaptable(placement, rank, ranks_a_batch)
    _install()


def has_active_adapters(experts: Any) -> bool:
    return bool(experts._ferry_adapters.active)


def low_rank_terms(experts: Any, name: str, own: range) -> list[Term]:
    adapters = experts._ferry_adapters

    def part(factor: Tensor) -> Tensor:
        # Ranks with the same batch each bring a part of the gradient, and it will be averaged over all of them.
        rows: Tensor = factor[own.start : own.stop]
        return rows if adapters.ranks_a_batch == 1 else DividedGradient.apply(rows, 1 / adapters.ranks_a_batch)

    terms = (term for (parameter, _), term in adapters.active.items() if parameter == name)
    return [(part(left), part(right), scale) for left, right, scale in terms]


def adapters_checksum(experts: Any) -> int:
    """A rank's experts take other ranks' tokens, so all must run with the same adapters."""
    return zlib.crc32(repr(sorted(experts._ferry_adapters.active)).encode()) >> 1


@functools.cache
def _install() -> None:
    """PEFT would size an adapter by this rank's experts, and add it to a weight that it takes for whole."""
    layers = "peft.tuners.lora.layer"
    patch_on_import(layers, "ParamWrapper._get_in_out_features", _count_all_experts)
    patch_on_import(layers, "ParamWrapper._activate_lora", _activate)
    patch_on_import(layers, "ParamWrapper.get_delta_weight", _own_delta)


def _sharded(wrapper: Any) -> _Adaptable | None:
    return getattr(wrapper.get_base_layer(), "_ferry_adapters", None)


def _count_all_experts(original: Original, wrapper: Any, module: Any) -> Any:
    features = original(wrapper, module)
    if experts := _sharded(wrapper):
        if wrapper.get_param().dim() != 3 or not hasattr(wrapper, "get_delta_factors"):
            raise ValueError("LoRA on sharded experts needs peft 0.22 or later, and adapts only their matrices")
        wrapper.num_experts = experts.placement.num_experts
    return features


@contextlib.contextmanager
def _activate(original: Original, wrapper: Any, adapters: list[str]) -> Iterator[None]:
    if not (experts := _sharded(wrapper)):
        with original(wrapper, adapters):
            yield
        return
    earlier, name = experts.active, wrapper.parameter_name
    own = {(name, each): wrapper.get_delta_factors(each) for each in adapters if each in wrapper.lora_A}
    experts.active = earlier | own
    try:
        yield
    finally:
        experts.active = earlier


def _own_delta(original: Original, wrapper: Any, adapter: str, *rest: Any, **options: Any) -> Any:
    """For merging."""
    if not (experts := _sharded(wrapper)):
        return original(wrapper, adapter, *rest, **options)
    weight = wrapper.get_param()
    left, right, scale = wrapper.get_delta_factors(adapter)
    order = SeatOrder(weight, experts.placement, experts.rank)
    return order.fill(torch.zeros_like(weight), lambda each: scale * left[each] @ right[each])
