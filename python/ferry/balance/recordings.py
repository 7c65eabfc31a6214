"""Files of the experts that real tokens chose."""

import re
from typing import Any

import numpy as np

from ferry._files import AnyPath
from ferry.balance.documents import as_table
from ferry.balance.numerals import is_number
from ferry.balance.packing import Integers
from ferry.balance.tables import Table, open_data, parse
from ferry.errors import InvalidValue
from ferry.placement import MAX_SEATS

_MAX_TOPK = 32
_NOT_AN_ID = re.compile(r"|unnamed: \d+|index|(token|pos|position|step|rank|batch|seq|row)s?[ _]?(id|idx|index)?")
_WEIGHT = re.compile(r"weight|prob|score|gate")


def read_recording(path: AnyPath, column: str | None = None) -> list[Integers]:
    """For each layer, [tokens, topk] ids."""
    content = open_data(path)
    try:
        data = parse(content, column)
        if isinstance(data, dict):
            deep = [value for name, value in data.items() if _depth(value) == 3 and column in (None, name)]
            data = deep[0] if len(deep) == 1 else data
        if _depth(data) == 3:
            layers = [ids for layer in data for ids in _from_table(as_table(layer, column))]
        elif isinstance(data, np.ndarray):
            if data.ndim not in (2, 3) or not data.size:
                raise InvalidValue(f"its array has shape {data.shape}; save [tokens, topk] or [layers, tokens, topk]")
            layers = list(data) if data.ndim == 3 else [data]
        else:
            layers = _from_table(data if isinstance(data, Table) else as_table(data, column))
        return [_checked(ids) for ids in layers]
    except InvalidValue as error:
        raise InvalidValue(f"{path}: {error}") from None


def _depth(value: Any) -> int:
    depth = 0
    while isinstance(value, list) and value:
        depth, value = depth + 1, value[0]
    return depth


def _from_table(table: Table) -> list[Any]:
    names = table.header or ["id"] * table.width
    layer = next((index for index, name in enumerate(names) if name.startswith("layer")), None)
    columns = [
        index
        for index, name in enumerate(names)
        if index != layer
        and not (_NOT_AN_ID.fullmatch(name) or _WEIGHT.search(name))
        and any(map(is_number, table.column(index)))
    ]
    counts_rows = table.column(0) == list(map(str, range(len(table.rows))))
    if table.header is None and table.width > 1 and len(table.rows) > 8 and counts_rows:
        columns.remove(0)
    layers: dict[str, list[list[int]]] = {}
    for row in table.rows:
        ids = []
        for index in columns:
            # numpy.savetxt writes 3 as 3.000000000000000000e+00.
            if not re.fullmatch(r"-?\d{1,9}([.,]0+)?|-?\d\.\d+e\+0\d", cell := row.cells[index]) or (
                number := float(cell.replace(",", "."))
            ) != int(number):
                raise InvalidValue(f"{row.place}, column {index + 1}: {cell!r:.40} is not an expert's id")
            ids.append(int(number))
        layers.setdefault("" if layer is None else row.cells[layer], []).append(ids)
    return [np.array(layers[name]) for name in sorted(layers, key=lambda name: (len(name), name))]


def _checked(ids: Any) -> Integers:
    if not 1 <= ids.shape[1] <= _MAX_TOPK:
        raise InvalidValue(f"it has {ids.shape[1]} ids a token; save a row of 1 to {_MAX_TOPK} for each token")
    if len(wrong := np.argwhere(~((ids >= -1) & (ids < MAX_SEATS) & (ids == np.floor(ids))))):
        token, slot = wrong[0]
        raise InvalidValue(
            f"token {token} chose {ids[token, slot]}; an id is a whole number below {MAX_SEATS}, or -1 for no expert"
        )
    return np.ascontiguousarray(ids, np.int64)
