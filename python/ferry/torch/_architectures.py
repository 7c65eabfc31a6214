"""Finds the experts of a transformers model, and checks that they can be sharded."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from typing import Any

import torch

from ferry.errors import InvalidType, InvalidValue, ResourceError
from ferry.torch._experts_interface import has_interface, row_width, weight_names
from ferry.torch._grouped import DTYPES
from ferry.torch._sharded_experts import ShardedExperts

_SAMPLES = 1024  # of each weight, to tell two checkpoints apart without reading them
_USUAL_TOPK = 8


def require_transformers() -> None:
    remedy = "run pip install 'transformers>=5.17,<6'"
    try:
        import transformers
    except ImportError as error:
        raise ResourceError(f"transformers cannot be imported ({error}); {remedy}") from None
    version = tuple(int(number) for number in re.findall(r"\d+", transformers.__version__)[:2])
    if not (5, 17) <= version < (6, 0):
        raise ResourceError(f"transformers {transformers.__version__} is not supported; {remedy}")


def check_config(config: Any) -> None:
    if getattr(config, "quantization_config", None) is not None:
        raise InvalidValue("model is quantised; load a checkpoint in bfloat16, float16 or float32")


def stock_experts(model: Any) -> dict[str, Any]:
    """The modules that have transformers' experts interface, by name, in the order of the layers."""
    return {name: each for name, each in model.named_modules() if has_interface(each)}


def find_experts(model: Any) -> dict[str, Any]:
    """As `stock_experts`, having checked that the model can be sharded."""
    from transformers import PreTrainedModel

    if not isinstance(model, PreTrainedModel):
        raise InvalidType(f"model is a {type(model).__name__}; pass a transformers model, before anything wraps it")
    check_config(model.config)
    if any(isinstance(module, ShardedExperts) for module in model.modules()):
        raise InvalidValue("model is sharded already; to shard it in another way, load it again")
    found = stock_experts(model)
    if not found:
        raise InvalidValue(
            f"model, of type {model.config.model_type!r}, has no layer with experts that use transformers' experts "
            "interface (use_experts_implementation); use it without sharding, or load it without trust_remote_code"
        )
    for name, module in model.named_modules():
        if name.endswith(".experts") and name not in found:
            raise InvalidValue(
                f"model's {name} is a {type(module).__name__}, which lacks transformers' experts interface; load the "
                "model without quantisation or trust_remote_code, and add adapters after sharding"
            )
    for name, experts in found.items():
        _check_weights(name, experts)
    if len(devices := {str(experts.down_proj.device) for experts in found.values()}) > 1:
        raise InvalidValue(f"model has experts on {' and '.join(sorted(devices))}; load it onto one device")
    return found


def _check_weights(name: str, experts: Any) -> None:
    weights = dict(experts.named_parameters(recurse=False))
    if set(weights) != set(usual := weight_names(experts)):
        raise InvalidValue(
            f"model's {name} has the parameters {sorted(weights)}, not {sorted(usual)}; load it without quantisation"
        )
    for weight in weights.values():
        if type(weight) is not torch.nn.Parameter or weight.dtype not in DTYPES:
            raise InvalidValue(
                f"model's {name} holds a {type(weight).__name__} of {weight.dtype}; load it in bfloat16, float16 or "
                "float32, without quantisation or another kind of parallelism"
            )
        if not (weight.is_cpu or weight.is_cuda):
            raise InvalidValue(
                f"model's {name} is on {weight.device}; load it onto the CPU or a GPU, or use ferry.torch.load_sharded"
            )


def shape_of(experts: Any, num_experts: int) -> tuple[int, int, int]:
    """For an exchange, which takes any other top-k too: a module's config has no one name for it."""
    topk = getattr(experts.config, "num_experts_per_tok", None)
    return num_experts, row_width(experts), topk if isinstance(topk, int) else min(_USUAL_TOPK, num_experts)


def traits_of(model: Any, counts: dict[str, int], with_experts: bool) -> dict[str, str]:
    """What must be the same on all ranks. Heads and adapters need not be, since they often start at random."""
    found = stock_experts(model)
    own = {id(weight) for experts in found.values() for weight in experts.parameters(recurse=False)}
    blocks = [model.get_submodule(name.rpartition(".")[0]) for name in found]
    weights = [each for block in blocks for each in block.parameters() if with_experts or id(each) not in own]
    name, first = next(iter(found.items()))
    traits = {
        "the model's type": model.config.model_type,
        "the number of layers with experts": len(found),
        "the number of experts": counts[name],
        "the shape of an expert": tuple(first.down_proj.shape[1:]),
        "the experts' dtype": first.down_proj.dtype,
        "the experts' activation": type(getattr(first, "act_fn", None)).__name__,
        "num_experts_per_tok": shape_of(first, counts[name])[2],
        "the weights' checksum": _checksum(weights),
    }
    return {trait: str(value) for trait, value in traits.items()}


def _checksum(weights: Iterable[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for weight in weights:
        sample = weight.detach().flatten()[:: weight.numel() // _SAMPLES + 1]
        digest.update(sample.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:12]
