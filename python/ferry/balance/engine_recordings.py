"""The routings that vLLM and SGLang record, and logs with a record for each token or batch."""

import base64
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ferry.balance.archives import NPY_MAGIC, read_npy
from ferry.balance.axes import LAYERS_FIRST, ONE_LAYER, TOKENS_FIRST
from ferry.balance.documents import as_array, depth, holders, is_wanted, records_in
from ferry.balance.engine_loads import SGLANG_SEATS, sglang_records
from ferry.balance.layer_numbers import ids_beside
from ferry.balance.packing import Integers
from ferry.balance.routings import Routing, by_label, by_layer
from ferry.errors import InvalidValue

_ROUTED = "routed_experts"
_ID_NAMES = ("topk_ids", "topk_idx", "topk_indices", "topk_experts", "selected_experts", _ROUTED)
_LAYER = re.compile(r"(moe_?)?layer_?(ids?|idx|index|no|num|number|name)?", re.I)


def engine_routing(data: Any, column: str | None, axes: str | None, notes: list[str]) -> Routing | None:
    """None if no name in `data` says that it holds experts' ids."""
    if isinstance(data, Mapping) and SGLANG_SEATS in data and "records" in data:
        return _sglang_tokens(data)
    requests = [each[_ROUTED] for each in holders(data, _ROUTED)] if is_wanted(_ROUTED, column) else []
    if any(isinstance(each, str) or depth(each) == 3 for each in requests):
        layers = _vllm(requests, axes, notes)
        return Routing(layers, ids_beside(data, len(layers)) or list(range(len(layers))))
    records = records_in(data, _ID_NAMES)
    for name in _ID_NAMES:
        if is_wanted(name, column) and any(name in each and depth(each[name]) for each in records):
            return _logged(records, name, axes, notes)
    return None


def _sglang_tokens(data: Mapping[str, Any]) -> Routing:
    passes, seats = sglang_records(data, "topk_ids_of_layer")
    chosen = _joined([by_layer(each, LAYERS_FIRST, []) for each in passes if each.size]).layers
    if len(chosen) != len(seats) or max(each.max() for each in chosen) >= seats.shape[1]:
        raise InvalidValue(f"its ids do not fit its map of shape {seats.shape}; pass the dump as SGLang wrote it")
    layers = [np.append(experts, -1)[ids] for experts, ids in zip(seats, chosen, strict=True)]
    return Routing(layers, list(range(len(layers))))


def _vllm(requests: list[Any], axes: str | None, notes: list[str]) -> list[Integers]:
    """An array for each request, with a row for every layer of the model."""
    arrays = [as_array(_ROUTED, _decoded(each)) for each in requests if depth(each) or each]
    arrays = [each for each in arrays if each.size]
    if len(arrays) < len(requests):
        notes.append(f"{len(requests) - len(arrays)} of {len(requests)} requests have no {_ROUTED}, and are left out.")
    return _joined([by_layer(each, axes or TOKENS_FIRST, notes) for each in arrays]).layers


def _decoded(value: Any) -> Any:
    """vLLM's server sends a .npy file in Base64. SGLang's sends the bare numbers."""
    if not isinstance(value, str):
        return value
    try:
        content = base64.b64decode(value, validate=True)
    except ValueError:
        raise InvalidValue(f"{_ROUTED} is text, but not whole Base64; save the response as it came") from None
    if not content.startswith(NPY_MAGIC):
        raise InvalidValue(
            f"{_ROUTED} does not say its shape; decode it as int32 [tokens, layers, topk], and save that with "
            f"numpy.savez under the name {_ROUTED}"
        )
    return read_npy(content, len(content))


def _logged(records: list[Mapping[str, Any]], name: str, axes: str | None, notes: list[str]) -> Routing:
    routes = [each for each in records if name in each]
    if len(routes) < len(records):
        notes.append(f"{len(records) - len(routes)} of {len(records):,} records have no {name}, and are left out.")
    routes = [each for each in routes if not (isinstance(each[name], list) and not each[name])]
    if not routes:
        raise InvalidValue(f"every {name} in it is empty; record while the model runs")
    most_axes = max(depth(each[name]) for each in routes)
    if most_axes <= 2 and (layer := _layer_member(routes)):
        return _by_layer_member(routes, name, layer, notes)

    values = [each[name] for each in routes]
    if most_axes == 1:
        notes.append("The records have no member named layer, and are taken as the tokens of one layer.")
        return by_layer(as_array(name, values), axes, notes)
    if len(values) > 1 and axes is None:
        raise InvalidValue(
            f"its records have several rows of {name}, and no member named layer; what are the rows? "
            f"Pass --axes {ONE_LAYER}, --axes {TOKENS_FIRST} or --axes {LAYERS_FIRST}"
        )
    if len(values) > 1 and most_axes == 2 and axes != ONE_LAYER:
        values = [values]
    return _joined([by_layer(as_array(name, each), axes, notes) for each in values])


def _layer_member(routes: list[Mapping[str, Any]]) -> str | None:
    members = dict.fromkeys(member for each in routes for member in each if "layer" in member.lower())
    if named := next(filter(_LAYER.fullmatch, members), None):
        return named
    for member in members:
        values = [each[member] for each in routes if member in each]
        if depth(values[0]) or len(set(map(str, values))) > 1:
            raise InvalidValue(f"its records have {member!r:.40}; name it layer if it is the layer, or else remove it")
    return None


def _by_layer_member(routes: list[Mapping[str, Any]], name: str, layer: str, notes: list[str]) -> Routing:
    """A record has one token or several, and one layer for them all or one for each."""
    rows: list[Any] = []
    labels: list[Any] = []
    for route in routes:
        ids, label = route[name], route.get(layer, "")
        rows.extend(ids if depth(ids) == 2 else [ids])
        labels.extend(label if depth(label) else [label] * (len(rows) - len(labels)))
        if len(labels) != len(rows):
            raise InvalidValue(f"a record has a list for {layer} that is not as long as its {name}; make them agree")
    return by_label(as_array(name, rows), list(map(str, labels)), notes)


def _joined(parts: list[Routing]) -> Routing:
    """The tokens of one part after those of another."""
    if not parts:
        raise InvalidValue("it holds no token; record while the model runs")
    if len(shapes := {(len(part.layers), part.layers[0].shape[1]) for part in parts}) > 1:
        raise InvalidValue(f"its records differ in their layers and top-k, {sorted(shapes)!r:.80}; keep one model's")
    return Routing([np.concatenate(layer) for layer in zip(*(part.layers for part in parts), strict=True)])
