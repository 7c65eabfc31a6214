"""The model's own numbers for a file's layers. Engines need them, and they skip dense layers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ferry._runtime.arguments import integers
from ferry.balance.columns import natural_order, plain_label
from ferry.balance.packing import Floats
from ferry.errors import InvalidValue
from ferry.placement import in_range

MAX_LAYERS = 1024


def check_layers(count: int) -> None:
    if count > MAX_LAYERS:
        raise InvalidValue(f"it has {count:,} layers, and the limit is {MAX_LAYERS}; check which axis is the layers")


def numbers_in(labels: Iterable[str] | None) -> list[int] | None:
    """In rising order, from labels such as 3 or model.layers.3.mlp. None unless each has one number of its own."""
    ordered = sorted({plain_label(label) for label in set(labels or ())}, key=natural_order)
    numbers = [int(found[1]) for label in ordered if (found := re.fullmatch(r"[^\d-]*(\d{1,4})\D*", label))]
    is_sound = len(numbers) == len(ordered) and numbers == sorted(set(numbers))
    return numbers if numbers and is_sound and numbers[-1] < MAX_LAYERS else None


def checked_ids(layer_ids: Any, layers: int) -> list[int]:
    ids = [in_range("a layer in layer_ids", each, 0, MAX_LAYERS - 1) for each in integers("layer_ids", layer_ids)]
    if len(ids) != layers or len(set(ids)) != layers:
        raise InvalidValue(f"layer_ids is {ids!r:.80}, for {layers} layers; give each layer a number of its own")
    return ids


def ids_beside(members: Any, layers: int, name: str = "layer_ids") -> list[int] | None:
    """vLLM saves them as an array beside the data."""
    return checked_ids(members[name], layers) if isinstance(members, Mapping) and name in members else None


def on_layers(loads: Floats, ids: Sequence[int], all_ids: Sequence[int]) -> Floats:
    """A row for each of `all_ids`. Those that are not among `ids` have no load."""
    rows = np.zeros((len(all_ids), loads.shape[1]))
    rows[[all_ids.index(each) for each in ids]] = loads
    return rows
