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
from ferry.torch._sharded_experts import WEIGHTS, own_experts

# A checkpoint has either tensors for each expert, or tensors of all of a layer's experts.
_ONE_EXPERT = re.compile(r"\.experts\.(\d+)\.")
_ALL_EXPERTS = re.compile(r"\.experts\.(gate_up_proj|down_proj)$|\.block_sparse_moe\.(input|output)_linear\.weight$")


def load_own_part(name: Any, group: Group, dtype: Any, revision: str | None, attn_implementation: str | None) -> Any:
    """A model whose expert modules hold only this rank's block, and which cannot run until they are replaced."""
    import transformers

    if not isinstance(name, str | os.PathLike):
        raise InvalidType(f"name is a {type(name).__name__}; pass a model's name on the hub, or a folder")
    name = os.fspath(name)
    config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    check_config(config)
    stock: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    own = own_experts(config.num_local_experts, group)

    def with_own_experts(model: Any, config: Any) -> None:
        stock.__init__(model, config)  # on the meta device
        for experts in stock_experts(model).values():
            for entry in WEIGHTS:
                setattr(experts, entry, torch.nn.Parameter(getattr(experts, entry)[own]))

    # transformers picks its conversions of a checkpoint by a class's name and module.
    smaller: Any = type(stock.__name__, (stock,), {"__init__": with_own_experts, "__module__": stock.__module__})
    model, report = smaller.from_pretrained(
        None,
        config=config,
        state_dict=_own_tensors(_weight_files(name, revision), own),
        dtype=dtype,
        attn_implementation=attn_implementation,
        output_loading_info=True,
    )
    model.__class__ = stock
    if missing := sorted(key for key in report["missing_keys"] if model.state_dict()[key].numel()):
        raise InvalidValue(f"the checkpoint {name!r} lacks {missing[0]}; use a whole one, of a causal language model")
    model.name_or_path = model.config.name_or_path = name
    with contextlib.suppress(OSError):  # the file is optional
        model.generation_config = transformers.GenerationConfig.from_pretrained(name, revision=revision or "main")
    return model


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


def _own_tensors(files: list[Any], own: slice) -> dict[str, torch.Tensor]:
    """Views of the mapped files, so that nothing is read until it is used."""
    from safetensors import safe_open

    tensors = {}
    for file in files:
        with safe_open(file, framework="pt") as opened:
            for key in opened.keys():  # noqa: SIM118 (it is not a dict)
                expert = _ONE_EXPERT.search(key)
                if _ALL_EXPERTS.search(key):
                    tensors[key] = opened.get_slice(key)[:][own]
                elif expert is None or own.start <= int(expert[1]) < own.stop:
                    tensors[key] = opened.get_slice(key)[:]
    return tensors
