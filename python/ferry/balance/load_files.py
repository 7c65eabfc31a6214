"""Files of loads: Ferry's own, and whatever a user has saved."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ferry import placement
from ferry._files import AnyPath, check_version, write_layers
from ferry._runtime.arguments import choice
from ferry.balance.data_files import open_data
from ferry.balance.json_reader import json_table
from ferry.balance.load_tables import check_size, table_loads
from ferry.balance.packing import Floats
from ferry.balance.tables import Table
from ferry.errors import InvalidType, InvalidValue
from ferry.placement import MAX_SEATS, as_loads, in_range

_FORMAT = "ferry-loads"
_VERSION = 1
_DECIMALS = {None: None, "point": ".", "comma": ","}


@dataclass(frozen=True)
class Loads:
    layers: Floats  # [layers, experts]
    notes: list[str]  # what the reader took for granted


def save_loads(path: AnyPath, loads: Any) -> None:
    """`loads` is [experts] or [layers, experts]."""
    values = np.atleast_2d(as_loads(loads))
    if values.ndim != 2 or not values.size:
        raise InvalidValue(f"loads has shape {values.shape}; pass [experts] or [layers, experts]")
    layers = [[int(load) if load.is_integer() else load for load in layer] for layer in values.tolist()]
    write_layers(path, {"format": _FORMAT, "version": _VERSION}, layers)


def read_loads(
    path: AnyPath,
    *,
    experts: int | None = None,
    column: str | None = None,
    decimal: str | None = None,
    transpose: bool = False,
) -> Loads:
    """Reads CSV, JSON, .npy or .npz. The options are those of `ferry balance`, for a file that leaves a doubt."""
    experts = None if experts is None else in_range("experts", experts, 1, MAX_SEATS)
    choice("decimal", decimal, list(_DECIMALS))
    if not isinstance(column, str | None):
        raise InvalidType(f"column is {column!r}; pass a name")
    notes: list[str] = []
    with open_data(path, column) as data:
        layers = _read(data, None if transpose else experts, column, _DECIMALS[decimal], notes)
        layers = layers.T if transpose else layers
        check_size(*layers.shape)
        if experts not in (None, layers.shape[1]):
            hint = "pass --transpose" if experts == len(layers) else "check --experts"
            raise InvalidValue(f"it has {len(layers)} layers of {layers.shape[1]} experts, not {experts}; {hint}")
    return Loads(layers, notes)


def _read(data: Any, experts: int | None, column: str | None, mark: str | None, notes: list[str]) -> Floats:
    if isinstance(data, dict) and data.get("format") == placement.FORMAT:
        raise InvalidValue("it is a placement; pass a file of loads")
    if isinstance(data, dict) and data.get("format") == _FORMAT:
        check_version("it", data, _VERSION)
        return _from_array(np.atleast_2d(as_loads(data.get("layers"))), notes)
    if isinstance(data, np.ndarray):
        return _from_array(data.T if data.shape[1:] == (1,) else data, notes)
    if isinstance(data, Table):
        if column and column.lower() not in (data.header or []):
            raise InvalidValue(f"it has no column {column!r}, but {data.header or 'no header'!s:.200}; check --column")
        _drop_name_of_series(data, experts)
    table = data if isinstance(data, Table) else json_table(data, column)
    return table_loads(table, experts, column and column.lower(), mark, notes)


def _from_array(array: Any, notes: list[str]) -> Floats:
    if array.ndim not in (1, 2, 3):
        raise InvalidValue(f"its array has shape {array.shape}; save [experts] or [layers, experts]")
    check_size(array.shape[-2] if array.ndim > 1 else 1, array.shape[-1])
    loads = as_loads(array)
    if array.ndim == 3:
        notes.append(f"The array is taken as {len(array)} steps of [layers, experts], which are added up.")
    return np.atleast_2d(loads.sum(0) if array.ndim == 3 else loads)


def _drop_name_of_series(table: Table, experts: int | None) -> None:
    """pandas heads a column that has no name with 0, which looks like a load."""
    count = len(table.rows) - 1
    if table.header is None and table.rows[0].cells == ["0"] and count:
        if experts == count:
            del table.rows[0]
        elif experts is None and count % 4 == 0:
            raise InvalidValue(
                f"its first line, 0, may be a header or a load; pass --experts {count} or --experts {count + 1}"
            )
