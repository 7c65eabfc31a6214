"""The counts that SGLang, TensorRT-LLM and vLLM record."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferry.balance.documents import as_array, depth, holders, is_wanted, records_in
from ferry.balance.layer_numbers import check_layers, checked_ids, ids_beside
from ferry.balance.packing import Floats, Integers
from ferry.errors import InvalidValue
from ferry.placement import MAX_SEATS, as_loads

Counted = tuple[Floats, list[int] | None]  # [layers, experts], and the model's numbers for the layers

SGLANG_SEATS = "last_physical_to_logical_map"
_SGLANG_COUNTS = "logical_count"
_VLLM_COUNTS = ("counts_decode", "counts_prefill")
_ITERATION_AND_LAYER = re.compile(r"\d+_(\d{1,9})")
_ONE_RANK = "{} writes a file for each rank, and only the files given are counted."


def engine_loads(data: Any, column: str | None, notes: list[str]) -> Counted | None:
    """None if `data` is in no engine's format."""
    if is_wanted(_SGLANG_COUNTS, column):
        dumps = [each[_SGLANG_COUNTS] for each in records_in(data, [_SGLANG_COUNTS]) if _SGLANG_COUNTS in each]
        if any(depth(each) > 1 for each in dumps):
            loads = _sglang_stat(dumps)
            return loads, ids_beside(data, len(loads)) or list(range(len(loads)))
    if not isinstance(data, Mapping) or not data or column:
        return None
    if SGLANG_SEATS in data and "records" in data:
        notes.append(_ONE_RANK.format("SGLang"))
        return _sglang_passes(data)
    if all(name in data for name in _VLLM_COUNTS):
        notes += [_ONE_RANK.format("vLLM"), "Decoding and prefill are added up. --column counts_decode reads one."]
        loads = _added_up("its counts", [data[name] for name in _VLLM_COUNTS], 2)
        return loads, ids_beside(data, len(loads))
    if isinstance(data, dict) and all(
        isinstance(counts, np.ndarray) and _ITERATION_AND_LAYER.fullmatch(name) for name, counts in data.items()
    ):
        notes.append(_ONE_RANK.format("TensorRT-LLM"))
        notes.append(
            "The counts are taken as experts'. Record with TensorRT-LLM's load balancer off, or they are seats'."
        )
        return _tensorrt_llm(data)
    return None


def sglang_records(data: Mapping[str, Any], name: str) -> tuple[list[NDArray[Any]], Integers]:
    """This member of each forward pass, and the expert in each seat, [layers, seats]. The records go by seat."""
    seats = as_array(SGLANG_SEATS, data[SGLANG_SEATS])
    if seats.ndim != 2 or not seats.size or seats.dtype.kind == "f" or seats.min() < 0 or seats.max() >= MAX_SEATS:
        raise InvalidValue(f"{SGLANG_SEATS} is not [layers, seats] of experts' ids; pass the dump as SGLang wrote it")
    check_layers(len(seats))
    arrays = [as_array(name, record[name]) for record in holders(data["records"], name)]
    if not arrays:
        raise InvalidValue(f"it has no record with {name}; record in SGLang's mode per_token, while requests run")
    return arrays, seats.astype(np.int64)


def _sglang_stat(dumps: list[Any]) -> Floats:
    """SGLang has a row for every layer of the model, dense ones too."""
    sums = [_added_up(_SGLANG_COUNTS, counts if depth(counts) == 3 else [counts], 2) for counts in dumps]
    return _added_up(_SGLANG_COUNTS, sums, 2)


def _sglang_passes(data: Mapping[str, Any]) -> Counted:
    counts, seats = sglang_records(data, "global_physical_count")
    by_seat = _added_up("global_physical_count", counts, 2)
    if by_seat.shape != seats.shape:
        raise InvalidValue(f"its counts are {by_seat.shape} and its map is {seats.shape}; pass SGLang's dump as it was")
    loads = np.zeros((len(seats), seats.max() + 1))
    np.add.at(loads, (np.arange(len(seats))[:, None], seats), by_seat)
    return loads, list(range(len(loads)))


def _tensorrt_llm(data: Mapping[str, Any]) -> Counted:
    by_layer: dict[int, list[Any]] = {}
    for name, counts in data.items():
        by_layer.setdefault(int(name.partition("_")[2]), []).append(counts)
    ids = checked_ids(sorted(by_layer), len(by_layer))
    return as_array("it", [_added_up(f"layer {layer}", by_layer[layer], 1) for layer in ids]), ids


def _added_up(name: str, steps: Any, axes: int) -> Floats:
    array = as_array(name, steps)
    if array.ndim != axes + 1:
        shape = "[layers, experts]" if axes == 2 else "[experts]"
        raise InvalidValue(f"{name} has shape {array.shape[1:]}, not {shape}; pass the file of counts for each expert")
    total: Floats = as_loads(array).sum(0)
    return total
