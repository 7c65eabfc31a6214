"""The transformers models that can be sharded, and where their experts are."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from typing import Any

import torch

from ferry.errors import InvalidType, InvalidValue, ResourceError
from ferry.torch._sharded_experts import WEIGHTS, ShardedExperts

# The class that holds a layer's experts, by model type. All five compute the same gated MLP.
_EXPERT_CLASSES = {
    "mixtral": "MixtralExperts",
    "qwen3_moe": "Qwen3MoeExperts",
    "olmoe": "OlmoeExperts",
    "granitemoe": "GraniteMoeExperts",
    "deepseek_v3": "DeepseekV3Experts",
}
_SUPPORTED = "Mixtral, Qwen3-MoE, OLMoE, Granite-MoE or DeepSeek-V3"
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_SAMPLES = 1024  # of each weight, to tell two checkpoints apart without reading them


def require_transformers() -> None:
    cure = "run pip install 'transformers>=5.17,<6'"
    try:
        import transformers
    except ImportError as error:
        raise ResourceError(f"transformers cannot be imported ({error}); {cure}") from None
    version = tuple(int(number) for number in re.findall(r"\d+", transformers.__version__)[:2])
    if not (5, 17) <= version < (6, 0):
        raise ResourceError(f"transformers {transformers.__version__} is not supported; {cure}")


def check_config(config: Any) -> None:
    if config.model_type not in _EXPERT_CLASSES:
        raise InvalidValue(f"model is of type {config.model_type!r}, which cannot be sharded; use {_SUPPORTED}")
    if getattr(config, "quantization_config", None) is not None:
        raise InvalidValue("model is quantised; load a checkpoint in bfloat16, float16 or float32")


def stock_experts(model: Any) -> dict[str, Any]:
    """The modules of transformers' own class of experts, by name, in the order of the layers."""
    kind = model.config.model_type
    stock = (f"transformers.models.{kind}.modeling_{kind}", _EXPERT_CLASSES[kind])
    return {name: each for name, each in model.named_modules() if (type(each).__module__, type(each).__name__) == stock}


def find_experts(model: Any) -> dict[str, Any]:
    """As `stock_experts`, having checked that the model can be sharded."""
    from transformers import PreTrainedModel

    if not isinstance(model, PreTrainedModel):
        raise InvalidType(
            f"model is a {type(model).__name__}; pass a transformers model ({_SUPPORTED}), before anything wraps it"
        )
    check_config(model.config)
    if any(isinstance(module, ShardedExperts) for module in model.modules()):
        raise InvalidValue("model is sharded already; to shard it in another way, load it again")
    found = stock_experts(model)
    for name, module in model.named_modules():
        if name.endswith(".experts") and name not in found:
            raise InvalidValue(
                f"model's {name} is a {type(module).__name__}, not transformers' own class; load the model without "
                "quantisation or trust_remote_code, and add adapters after sharding"
            )
    if not found:
        raise InvalidValue("model has no layer with experts; use it without sharding")
    for name, experts in found.items():
        _check_weights(name, experts)
    if len(devices := {str(experts.down_proj.device) for experts in found.values()}) > 1:
        raise InvalidValue(f"model has experts on {' and '.join(sorted(devices))}; load it onto one device")
    return found


def _check_weights(name: str, experts: Any) -> None:
    weights = dict(experts.named_parameters())
    if set(weights) != set(WEIGHTS):
        raise InvalidValue(
            f"model's {name} has the parameters {sorted(weights)}, not {sorted(WEIGHTS)}; load it without quantisation"
        )
    for weight in weights.values():
        if type(weight) is not torch.nn.Parameter or weight.dtype not in _DTYPES:
            raise InvalidValue(
                f"model's {name} holds a {type(weight).__name__} of {weight.dtype}; load it in bfloat16, float16 or "
                "float32, without quantisation or another kind of parallelism"
            )
        if not (weight.is_cpu or weight.is_cuda):
            raise InvalidValue(
                f"model's {name} is on {weight.device}; load it onto the CPU or a GPU, or use ferry.torch.load_sharded"
            )


def traits_of(model: Any, with_experts: bool) -> dict[str, str]:
    """What must be the same on all ranks. Heads and adapters need not be, since they often start at random."""
    found = stock_experts(model)
    blocks = [model.get_submodule(name.removesuffix(".experts")) for name in found]
    weights = [(block.router if hasattr(block, "router") else block.gate).weight for block in blocks]
    if with_experts:
        weights += [weight for experts in found.values() for weight in experts.parameters()]
    first = next(iter(found.values()))
    traits = {
        "the model's type": model.config.model_type,
        "the number of layers with experts": len(found),
        "the number of experts": first.num_experts,
        "the shape of an expert": tuple(first.down_proj.shape[1:]),
        "the experts' dtype": first.down_proj.dtype,
        "hidden_act": model.config.hidden_act,
        "num_experts_per_tok": model.config.num_experts_per_tok,
        "the weights' checksum": _checksum(weights),
    }
    return {trait: str(value) for trait, value in traits.items()}


def _checksum(weights: Iterable[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for weight in weights:
        sample = weight.detach().flatten()[:: weight.numel() // _SAMPLES + 1]
        digest.update(sample.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:12]
