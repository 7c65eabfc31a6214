"""Files of loads: Ferry's own, and whatever a user has saved."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferry._files import AnyPath, check_version, write_layers
from ferry._runtime.arguments import choice
from ferry.balance.axes import ID_AXES, LOAD_AXES, STEPS, check_axes, check_not_ids, holds_ids
from ferry.balance.data_files import open_data
from ferry.balance.documents import as_array, chosen_member, depth, has_format
from ferry.balance.engine_loads import Counted, engine_loads
from ferry.balance.engine_recordings import engine_routing
from ferry.balance.json_reader import json_table
from ferry.balance.layer_numbers import ids_beside, on_layers
from ferry.balance.load_tables import check_size, table_loads
from ferry.balance.packing import Floats
from ferry.balance.placement_files import refuse_placement
from ferry.balance.recordings import plain_routing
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
    layer_ids: list[int] | None = None  # the model's numbers for the layers, in rising order, if the file has them


def save_loads(path: AnyPath, loads: Any) -> None:
    """`loads` is [experts] or [layers, experts]."""
    values = np.atleast_2d(as_loads(loads))
    if values.ndim != 2 or not values.size:
        raise InvalidValue(f"loads has shape {values.shape}; pass [experts] or [layers, experts]")
    layers = [[int(load) if load.is_integer() else load for load in layer] for layer in values.tolist()]
    write_layers(path, {"format": _FORMAT, "version": _VERSION}, layers)


def read_loads(
    path: AnyPath | Sequence[AnyPath],
    *,
    experts: int | None = None,
    column: str | None = None,
    decimal: str | None = None,
    transpose: bool = False,
    axes: str | None = None,
) -> Loads:
    """Reads loads, or counts them in a recorded routing. Several files are added up.

    The options are those of `ferry balance`, for a file that leaves a doubt.
    """
    experts = None if experts is None else in_range("experts", experts, 1, MAX_SEATS)
    choice("decimal", decimal, list(_DECIMALS))
    choice("axes", axes, [None, *LOAD_AXES, *ID_AXES])
    if not isinstance(column, str | None):
        raise InvalidType(f"column is {column!r}; pass a name")
    if axes and transpose:
        raise InvalidValue("axes and transpose both set the order of the axes; pass one of them")
    paths: Sequence[Any] = path if isinstance(path, list | tuple) else [path]
    if not paths:
        raise InvalidValue("path is an empty list; name a file")
    reader = _Reader(experts, column, _DECIMALS[decimal], transpose, axes, [])
    layers, ids = _added_up(paths, [reader.read(each) for each in paths])
    return Loads(layers, list(dict.fromkeys(reader.notes)), ids)


def _added_up(paths: Sequence[AnyPath], files: list[Counted]) -> Counted:
    """The ranks of a pipeline each record their own layers."""
    all_ids = sorted({each for _, ids in files for each in ids or ()})
    parts = [on_layers(loads, ids, all_ids) if ids else loads for loads, ids in files]
    for path, part in zip(paths, parts, strict=True):
        if part.shape != parts[0].shape:
            raise InvalidValue(
                f"{path} has {part.shape} layers and experts, and {paths[0]} has {parts[0].shape}; "
                "pass files of the same model, and --experts if they omit the last ones"
            )
    return np.sum(parts, 0), all_ids or None


@dataclass(frozen=True)
class _Reader:
    experts: int | None
    column: str | None
    mark: str | None
    transpose: bool
    axes: str | None
    notes: list[str]

    def read(self, path: AnyPath) -> Counted:
        with open_data(path) as data:
            if (counted := self._named(data)) and self.transpose:
                raise InvalidValue("its format fixes the order of its axes; drop --transpose")
            layers, ids = counted or self._plain(data)
            name = "draft_layer_ids" if (self.column or "").startswith("draft_") else "layer_ids"
            with contextlib.suppress(InvalidValue, InvalidType):  # in a user's file, the name may mean something else
                ids = ids or ids_beside(data, len(layers), name)
            check_size(*layers.shape)
            if self.experts not in (None, layers.shape[1]):
                hint = "pass --transpose" if self.experts == len(layers) else "check --experts"
                raise InvalidValue(
                    f"it has {len(layers)} layers of {layers.shape[1]} experts, not {self.experts}; {hint}"
                )
        return layers, ids

    def _named(self, data: Any) -> Counted | None:
        """From a file whose names say what it holds."""
        if counted := engine_loads(data, self.column, self.notes):
            return counted
        if routing := engine_routing(data, self.column, self.axes, self.notes):
            return routing.loads(self.experts, self.notes), routing.layer_ids
        refuse_placement(data, self.column, "a file of loads")
        return None

    def _plain(self, opened: Any) -> Counted:
        if has_format(opened, _FORMAT):
            check_version("it", opened, _VERSION)
            layers = _from_array(np.atleast_2d(as_array("layers", opened.get("layers"))), self.notes)
            return layers.T if self.transpose else layers, None
        data = chosen_member(opened, self.column)
        if self.axes not in ID_AXES and depth(data) == 3:
            data = as_array("its list", data)
        is_in_doubt = self.axes is None and not self.transpose
        if self.axes in ID_AXES or (is_in_doubt and depth(data) == 3 and holds_ids(data, self.experts)):
            routing = plain_routing(data, self.column, self.axes, self.notes)
            layers, ids = routing.loads(self.experts, self.notes), routing.layer_ids
        else:
            layers, ids = self._array(data) if isinstance(data, np.ndarray) else self._table(data)
            if is_in_doubt and depth(data) < 3:
                check_not_ids(layers, self.experts, self.notes)
        return (layers.T, None) if self.transpose else (layers, ids)

    def _array(self, array: Any) -> Counted:
        check_axes(self.axes, array.shape)
        return _from_array(array.T if array.shape[1:] == (1,) and not self.axes else array, self.notes), None

    def _table(self, data: Any) -> Counted:
        column, experts = self.column, None if self.transpose else self.experts
        if self.axes == STEPS:
            raise InvalidValue(f"it is a table, which is not [{STEPS}]; drop --axes, and name a column step")
        if isinstance(data, Table):
            if column and column.lower() not in (data.header or []):
                raise InvalidValue(
                    f"it has no column {column!r}, but {data.header or 'no header'!s:.200}; check --column"
                )
            _drop_name_of_series(data, experts)
        table = data if isinstance(data, Table) else json_table(data, column)
        return table_loads(table, experts, column and column.lower(), self.mark, self.notes)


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
