"""Files of the experts that real tokens chose."""

import re
from typing import Any

import numpy as np

from ferry._files import AnyPath
from ferry._native import MAX_TOPK
from ferry.balance.data_files import open_data
from ferry.balance.json_reader import json_table, unwrap
from ferry.balance.load_tables import layer_ids
from ferry.balance.number_parser import to_number
from ferry.balance.packing import Integers
from ferry.balance.tables import Row, Table
from ferry.errors import InvalidValue
from ferry.placement import MAX_SEATS

_NOT_AN_ID = re.compile(
    r"|unnamed: \d+|index|(token|pos|position|step|rank|batch|seq|row)s?[ _]?(id|idx|index)?"
    r"|.*(weight|prob|score|gate).*"
)


def read_recording(path: AnyPath, column: str | None, notes: list[str]) -> list[Integers]:
    """For each layer, [tokens, topk] ids. `notes` gathers what was taken for granted."""
    with open_data(path, column) as opened:
        data = unwrap(opened, column)
        if isinstance(data, np.ndarray):
            if data.ndim not in (2, 3) or not data.size:
                raise InvalidValue(f"its array has shape {data.shape}; save [tokens, topk] or [layers, tokens, topk]")
            return [_checked(ids) for ids in (data if data.ndim == 3 else [data])]
        if isinstance(data, Table):
            tables = [data]
            if data.header == list(map(str, range(data.width))):
                notes.append(
                    f"Each row of {','.join(data.header)} is taken as pandas' header, and left out. If such rows are "
                    "tokens, begin the file with a header of names, such as id0,id1 and so on."
                )
        else:
            tables = [json_table(layer, column) for layer in (data if _depth(data) == 3 else [data])]
        return [_checked(ids) for table in tables for ids in _from_table(table)]


def _depth(value: Any) -> int:
    depth = 0
    while isinstance(value, list) and value:
        depth, value = depth + 1, value[0]
    return depth


def _from_table(table: Table) -> list[Any]:
    names = table.header or ["id"] * table.width
    layer = next((index for index, name in enumerate(names) if name.startswith("layer")), None)
    columns = [index for index, name in enumerate(names) if index != layer and not _NOT_AN_ID.fullmatch(name)]
    counts_rows = table.column(0) == list(map(str, range(len(table.rows))))
    if table.header is None and table.width > 1 and len(table.rows) > 8 and counts_rows:
        columns.remove(0)
    ids = np.array([[_id(row, index) for index in columns] for row in table.rows])
    if layer is None:
        return [ids]
    layer_of = layer_ids(table.column(layer), len(ids), notes=[])
    return [ids[layer_of == each] for each in range(layer_of.max() + 1)]


def _id(row: Row, index: int) -> int:
    number = to_number(row.cells[index].replace(",", "."))  # numpy.savetxt writes 3 as 3.000e+00
    if number is None or not (number.is_integer() and abs(number) < 1e9):
        raise InvalidValue(
            f"{row.place}, column {index + 1}: {row.cells[index]!r:.40} is not an expert's id; "
            "keep only whole numbers, and perhaps a column named layer"
        )
    return int(number)


def _checked(ids: Any) -> Integers:
    if not 1 <= ids.shape[1] <= MAX_TOPK:
        raise InvalidValue(f"it has {ids.shape[1]} ids a token; save a row of 1 to {MAX_TOPK} for each token")
    if len(wrong := np.argwhere(~((ids >= -1) & (ids < MAX_SEATS) & (ids == np.floor(ids))))):
        token, slot = wrong[0]
        raise InvalidValue(
            f"token {token} chose {ids[token, slot]}; an id is a whole number below {MAX_SEATS}, or -1 for no expert"
        )
    return np.ascontiguousarray(ids, np.int64)
