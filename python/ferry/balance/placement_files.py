"""Reads the placements of Ferry, vLLM, SGLang and TensorRT-LLM."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferry._files import AnyPath
from ferry.balance.data_files import TENSORRT_LLM_MAP, open_data
from ferry.balance.documents import as_array, has_format, holders, is_wanted
from ferry.balance.layer_numbers import check_layers, checked_ids, ids_beside
from ferry.errors import InvalidValue
from ferry.placement import FORMAT, MAX_RANKS, Placement, in_range, placements_in

VLLM_MAP, SGLANG_MAP = "phys2log", "physical_to_logical_map"
_MAPS = (VLLM_MAP, SGLANG_MAP, TENSORRT_LLM_MAP)


@dataclass(frozen=True)
class Placements:
    """What `read_placements` found.

    Attributes:
        layers: The placement of each layer.
        layer_ids: The model's numbers for the layers, in rising order. None for Ferry's own format.
    """

    layers: list[Placement]
    layer_ids: list[int] | None


def read_placements(path: AnyPath, ranks: int | None = None) -> Placements:
    """Reads placements in Ferry's format, or in that of vLLM, SGLang or TensorRT-LLM.

    `save_placements` and `export_placements` describe the formats. SGLang's may also be a `.pt` file. YAML may have
    anchors, but not the merge key `<<`.

    Args:
        path: The file to read.
        ranks: The number of ranks, for a file that does not give it as `world_size` or `ep_size`.

    Returns:
        A `Placements`, with a `Placement` for each layer.

    Raises:
        InvalidValue: The file holds no valid placement, or `ranks` is needed.
    """
    ranks = None if ranks is None else in_range("ranks", ranks, 1, MAX_RANKS)
    with open_data(path) as data:
        if has_format(data, FORMAT):
            return Placements(placements_in(data), None)
        found = [(name, members) for name in _MAPS for members in holders(data, name)]
        if len(found) > 1:
            raise InvalidValue(f"it holds {len(found)} placements; keep one")
        if not found:
            raise InvalidValue(
                f"it is not a placement file; pass one that `ferry balance` wrote, or one with {' or '.join(_MAPS)}"
            )
        return _from_map(*found[0], ranks)


def refuse_placement(data: Any, column: str | None, instead: str) -> None:
    if has_format(data, FORMAT) or any(is_wanted(name, column) and any(holders(data, name)) for name in _MAPS):
        raise InvalidValue(f"it is a placement; pass {instead}, and give this one to --current or --placement")


def _from_map(name: str, members: Mapping[str, Any], ranks: int | None) -> Placements:
    """Every engine lists a layer's seats rank after rank, and gives each rank as many."""
    rows, ids = members[name], None
    if isinstance(rows, dict):
        ids = checked_ids([int(key) if re.fullmatch(r"\d{1,9}", key) else key[:40] for key in rows], len(rows))
        rows = list(rows.values())
    seats = as_array(name, rows)
    if seats.ndim != 2 or not seats.size or seats.dtype.kind == "f":
        raise InvalidValue(f"{name} is {seats.dtype} {seats.shape}; save integers, with a row for each layer")
    check_layers(len(seats))
    ids = ids or ids_beside(members, len(seats)) or list(range(len(seats)))
    count = seats.shape[1]
    if _number(members, "num_slots") not in (None, count):
        raise InvalidValue(f"num_slots is {members['num_slots']}, but a layer has {count} seats; make them agree")
    ranks = _number(members, "world_size") or _number(members, "ep_size") or ranks
    if ranks is None:
        raise InvalidValue(f"it does not say how many ranks share its {count} seats; pass --ranks")
    if count % ranks:
        raise InvalidValue(f"its {count} seats do not divide among {ranks} ranks; pass the engine's number of ranks")
    layers = []
    for index in np.argsort(ids):
        try:
            layers.append(Placement(int(seats.max()) + 1, seats[index].reshape(ranks, -1).tolist()))
        except InvalidValue as error:
            raise InvalidValue(f"layer {ids[index]}: {error}") from None
    return Placements(layers, sorted(ids))


def _number(members: Mapping[str, Any], name: str) -> int | None:
    value = members.get(name)
    return None if value is None else in_range(name, value, 1, 2**31)
