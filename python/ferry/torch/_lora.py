"""PEFT's LoRA on sharded experts.

An adapter is whole on every rank, as any other parameter is, so it is averaged, clipped and saved as usual. A rank uses
only its own experts' part, and the gradient of that part covers all ranks' tokens.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import wrapt
from torch import Tensor

from ferry.torch._expert_state import SeatOrder
from ferry.torch._patches import Original, patch

Term = tuple[Tensor, Tensor, float]  # adds `scale * left @ right` to each expert's weight


@dataclass
class _Adaptable:
    num_experts: int
    order_of: Callable[[Tensor], SeatOrder]
    active: dict[str, list[Term]] = field(default_factory=dict)


def accept_adapters(experts: Any, num_experts: int, order_of: Callable[[Tensor], SeatOrder]) -> None:
    experts._ferry_adapters = _Adaptable(num_experts, order_of)
    _install()


def has_active_adapters(experts: Any) -> bool:
    return any(experts._ferry_adapters.active.values())


def low_rank_terms(experts: Any, name: str, own: range) -> list[Term]:
    part = slice(own.start, own.stop)
    return [(left[part], right[part], scale) for left, right, scale in experts._ferry_adapters.active.get(name, ())]


@functools.cache
def _install() -> None:
    wrapt.register_post_import_hook(_patch_peft, "peft.tuners.lora.layer")


def _patch_peft(module: Any) -> None:
    """PEFT would size an adapter by this rank's experts, and add it to a weight that it takes for whole."""
    if wrapper := getattr(module, "ParamWrapper", None):
        patch(wrapper, "_get_in_out_features", _count_all_experts)
        patch(wrapper, "_activate_lora", _activate)
        patch(wrapper, "get_delta_weight", _own_delta)


def _sharded(wrapper: Any) -> _Adaptable | None:
    return getattr(wrapper.get_base_layer(), "_ferry_adapters", None)


def _count_all_experts(original: Original, wrapper: Any, module: Any) -> Any:
    features = original(wrapper, module)
    if experts := _sharded(wrapper):
        if wrapper.get_param().dim() != 3 or not hasattr(wrapper, "get_delta_factors"):
            raise ValueError("LoRA on sharded experts needs peft 0.22 or later, and adapts only their matrices")
        wrapper.num_experts = experts.num_experts
    return features


@contextlib.contextmanager
def _activate(original: Original, wrapper: Any, adapters: list[str]) -> Iterator[None]:
    if not (experts := _sharded(wrapper)):
        with original(wrapper, adapters):
            yield
        return
    name = wrapper.parameter_name
    earlier = experts.active.get(name, [])
    experts.active[name] = [*earlier, *(wrapper.get_delta_factors(each) for each in adapters if each in wrapper.lora_A)]
    try:
        yield
    finally:
        experts.active[name] = earlier


def _own_delta(original: Original, wrapper: Any, adapter: str, *rest: Any, **options: Any) -> Any:
    """For merging."""
    if not (experts := _sharded(wrapper)):
        return original(wrapper, adapter, *rest, **options)
    weight = wrapper.get_param()
    left, right, scale = wrapper.get_delta_factors(adapter)
    return experts.order_of(weight).fill(torch.zeros_like(weight), lambda each: scale * left[each] @ right[each])
