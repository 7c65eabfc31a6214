"""Loads a transformers checkpoint without the experts of other ranks."""

from __future__ import annotations

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

import torch

from ferry.errors import InvalidType, InvalidValue
from ferry.group import Group
from ferry.torch._architectures import check_config, stock_experts
from ferry.torch._experts_interface import weight_names
from ferry.torch._sharded_experts import own_experts

# A checkpoint has either tensors for each expert, or tensors of all of a layer's experts.
_ONE_EXPERT = re.compile(r"experts\.(\d+)\.")


def load_own_part(
    name: Any, group: Group, dtype: Any, revision: str | None, attn_implementation: str | None
) -> tuple[Any, dict[str, int]]:
    """A model with only this rank's block of experts, which cannot run yet; and each module's number of experts."""
    import transformers

    if not isinstance(name, str | os.PathLike):
        raise InvalidType(f"name is a {type(name).__name__}; pass a model's name on the hub, or a folder")
    name = os.fspath(name)
    config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    check_config(config)
    stock, config = _class_for(config)
    tensors = _mapped_tensors(_weight_files(name, revision))
    counts: dict[str, int] = {}

    def with_own_experts(model: Any, config: Any) -> None:
        stock.__init__(model, config)  # on the meta device, and before transformers looks at the tensors
        blocks = {}
        for module, experts in stock_experts(model).items():
            counts[module] = len(experts.down_proj)
            own = own_experts(counts[module], group)
            for entry in weight_names(experts):
                setattr(experts, entry, torch.nn.Parameter(getattr(experts, entry)[own.start : own.stop]))
                blocks[f"{module}.{entry}"] = own
        _keep_own(tensors, model, blocks)

    # transformers picks its conversions of a checkpoint by a class's name and module.
    smaller: Any = type(stock.__name__, (stock,), {"__init__": with_own_experts, "__module__": stock.__module__})
    model, report = smaller.from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=dtype,
        attn_implementation=attn_implementation,
        output_loading_info=True,
    )
    model.__class__ = stock
    if missing := sorted(key for key in report["missing_keys"] if model.state_dict()[key].numel()):
        raise InvalidValue(f"the checkpoint {name!r} lacks {missing[0]}; use a whole one")
    model.name_or_path = model.config.name_or_path = name
    with contextlib.suppress(OSError):  # the file is optional
        model.generation_config = transformers.GenerationConfig.from_pretrained(name, revision=revision or "main")
    return model, counts


def _class_for(config: Any) -> tuple[Any, Any]:
    """The causal language model and its config; or, where there is none, the class that was saved."""
    import transformers

    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        stock = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        return stock, config if isinstance(config, stock.config_class) else config.get_text_config()
    if stock := getattr(transformers, (config.architectures or [""])[0], None):
        return stock, config
    raise InvalidValue(f"the checkpoint names no class of transformers, but {config.architectures}; use shard_experts")


def _weight_files(name: str, revision: str | None) -> list[Any]:
    from transformers.utils.hub import cached_file

    def find(file: str) -> str | None:
        path: str | None = cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
        return path

    if single := find("model.safetensors"):
        return [single]
    if index := find("model.safetensors.index.json"):
        files = set(json.loads(Path(index).read_bytes())["weight_map"].values())
        return [cached_file(name, file, revision=revision) for file in sorted(files)]
    raise InvalidValue(f"the checkpoint {name!r} has no safetensors weights; use from_pretrained and shard_experts")


def _mapped_tensors(files: list[Any]) -> dict[str, torch.Tensor]:
    """Views of the mapped files, so that nothing is read until it is used."""
    from safetensors import safe_open

    tensors: dict[str, torch.Tensor] = {}
    for file in files:
        with safe_open(file, framework="pt") as opened:
            tensors |= {key: opened.get_slice(key)[:] for key in opened.keys()}  # noqa: SIM118 (it is not a dict)
    return tensors


def _keep_own(tensors: dict[str, torch.Tensor], model: Any, blocks: dict[str, range]) -> None:
    """`blocks` has this rank's experts, by the name of a parameter. transformers knows which tensors make each."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    mapping, parameters = get_model_conversion_mapping(model), model.state_dict()
    rules = [[each for each in mapping if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)]
    for key in list(tensors):
        target, _ = rename_source_key(key, *rules, model.base_model_prefix, parameters)
        if (own := blocks.get(target, blocks.get(key))) is None:
            continue
        if (expert := _ONE_EXPERT.search(key)) is None:
            tensors[key] = tensors[key][own.start : own.stop]
        elif int(expert[1]) not in own:
            del tensors[key]
