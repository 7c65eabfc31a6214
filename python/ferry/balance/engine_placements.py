"""Writes placements as vLLM, SGLang and TensorRT-LLM load them."""

import io
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ferry._files import AnyPath, as_path, write_atomically
from ferry._runtime.arguments import choice
from ferry.balance.data_files import TENSORRT_LLM_MAP
from ferry.balance.layer_numbers import checked_ids
from ferry.balance.placement_files import SGLANG_MAP, VLLM_MAP
from ferry.errors import InvalidValue
from ferry.placement import EMPTY, Placement, check_placements

Maps = dict[int, list[int]]  # for each layer's number, the expert in each seat, rank after rank


@dataclass(frozen=True)
class Engine:
    name: str
    suffixes: tuple[str, ...]
    content: Callable[[Maps, Placement], bytes]  # the placement is any layer's, for its shape


def _vllm(maps: Maps, shape: Placement) -> bytes:
    arrays = {VLLM_MAP: list(maps.values()), "layer_ids": list(maps), "world_size": shape.ranks}
    file = io.BytesIO()
    np.savez(file, **{name: np.array(value, np.int32) for name, value in arrays.items()})  # type: ignore[arg-type]
    return file.getvalue()


def _sglang(maps: Maps, shape: Placement) -> bytes:
    """SGLang wants a row for dense layers too, and refuses any other member."""
    unplanned = [seat % shape.num_experts for seat in range(sum(map(len, shape.seats)))]
    return json.dumps({SGLANG_MAP: [maps.get(layer, unplanned) for layer in range(max(maps) + 1)]}).encode() + b"\n"


def _tensorrt_llm(maps: Maps, shape: Placement) -> bytes:
    import yaml

    config = {"num_slots": sum(map(len, shape.seats)), "layer_updates_per_iter": 0, TENSORRT_LLM_MAP: maps}
    return yaml.safe_dump(config, default_flow_style=None, sort_keys=False, width=math.inf).encode()


ENGINES = {
    "vllm": Engine("vLLM", (".npz",), _vllm),
    "sglang": Engine("SGLang", (".json",), _sglang),
    "tensorrt-llm": Engine("TensorRT-LLM", (".yaml", ".yml"), _tensorrt_llm),
}


def export_placements(
    path: AnyPath, placements: Sequence[Placement], engine: str, layer_ids: Sequence[int] | None = None
) -> None:
    """Writes a placement for each layer, in an engine's format.

    Every format lists the experts in a layer's seats, rank after rank.

    - `"vllm"` is an `.npz` file with `phys2log` (`[layers, seats]`), `layer_ids` and `world_size`.
    - `"sglang"` is a `.json` file with `physical_to_logical_map` (`[layers, seats]`). SGLang needs a row for every
      layer of the model. Ferry adds a default row for each layer that `layer_ids` skips, but none after the last.
    - `"tensorrt-llm"` is YAML with `num_slots`, and `initial_global_assignments` with a list for each layer.

    Args:
        path: The file to write.
        placements: One for each layer, planned with `equal_shares` and with the same number of seats on every rank.
        engine: `"vllm"`, `"sglang"` or `"tensorrt-llm"`.
        layer_ids: The model's numbers for the layers, with dense layers counted. By default they count from 0.

    Raises:
        InvalidValue: A placement has an empty seat or unequal shares, or its ranks differ in their number of seats.
    """
    choice("engine", engine, list(ENGINES))
    check_placements(placements)
    check_name(path, engine)
    ids = range(len(placements)) if layer_ids is None else checked_ids(layer_ids, len(placements))
    name = ENGINES[engine].name
    maps = {layer: _map(placement, name) for layer, placement in zip(ids, placements, strict=True)}
    if len({(each.num_experts, each.ranks, len(each.seats[0])) for each in placements}) > 1:
        raise InvalidValue(f"{name} needs the same experts, ranks and seats in every layer; plan them all alike")
    write_atomically(path, ENGINES[engine].content(maps, placements[0]))


def check_name(path: AnyPath, engine: str) -> None:
    if engine == "sglang" and as_path(path).suffix != ".json":
        raise InvalidValue(f"SGLang would not read {path} as JSON; end the name with .json")


def _map(placement: Placement, engine: str) -> list[int]:
    seats = [expert for row in placement.seats for expert in row]
    if len(set(map(len, placement.seats))) > 1:
        raise InvalidValue(
            f"{engine} needs as many seats on every rank, and the plan has {len(seats)} on {placement.ranks} ranks; "
            f"plan with --seats {math.ceil(len(seats) / placement.ranks)}, or another number for all"
        )
    if EMPTY in seats:
        raise InvalidValue(
            f"{engine} takes no empty seat, and rank {seats.index(EMPTY) // len(placement.seats[0])} has one; "
            "plan with equal_shares, and only on ranks that get experts"
        )
    if any(set(row) != {1} for row in placement.shares):
        raise InvalidValue(f"{engine} gives replicas equal shares; plan with equal_shares")
    return seats
