"""Files of the experts that real tokens chose."""

import re
from typing import Any

import numpy as np

from ferry._files import AnyPath
from ferry.balance.axes import LAYERS_FIRST, LOAD_AXES, ONE_LAYER
from ferry.balance.data_files import open_data
from ferry.balance.documents import as_array, chosen_member, depth
from ferry.balance.engine_loads import engine_loads
from ferry.balance.engine_recordings import engine_routing
from ferry.balance.json_reader import json_table
from ferry.balance.number_parser import to_number
from ferry.balance.packing import Integers
from ferry.balance.placement_files import refuse_placement
from ferry.balance.routings import Routing, by_label, by_layer, checked
from ferry.balance.tables import Row, Table
from ferry.errors import InvalidValue

_NOT_AN_ID = re.compile(
    r"|unnamed: \d+|index|(token|pos|position|step|rank|batch|seq|row)s?[ _]?(id|idx|index)?"
    r"|.*(weight|prob|score|gate).*"
)


def read_recording(path: AnyPath, column: str | None, notes: list[str], axes: str | None = None) -> list[Integers]:
    """For each layer, [tokens, topk] ids. `notes` gathers what was taken for granted."""
    with open_data(path) as data:
        if routing := engine_routing(data, column, axes, notes):
            return routing.layers
        if axes in LOAD_AXES or engine_loads(data, column, []):
            raise InvalidValue("it holds loads, and not the ids that tokens chose; pass it to --loads")
        refuse_placement(data, column, "a recording")
        return plain_routing(chosen_member(data, column), column, axes, notes).layers


def plain_routing(data: Any, column: str | None, axes: str | None, notes: list[str]) -> Routing:
    """From an array, a `Table` or JSON's lists, in no engine's format."""
    if isinstance(data, np.ndarray):
        return by_layer(data, axes, notes)
    if depth(data) == 3:
        # Every token has all the layers, so lists of different lengths are layers.
        if axes in (None, LAYERS_FIRST) and len({len(each) for each in data if isinstance(each, list)}) > 1:
            return Routing([checked(as_array("a layer", layer)) for layer in data])
        return by_layer(as_array("its list", data), axes, notes)
    if axes not in (None, ONE_LAYER):
        raise InvalidValue(f"it is a table, which is not [{axes}]; pass --axes {ONE_LAYER} if its rows are tokens")
    if isinstance(data, Table) and data.header == list(map(str, range(data.width))):
        notes.append(
            f"Each row of {','.join(data.header)} is taken as pandas' header, and left out. If such rows are "
            "tokens, begin the file with a header of names, such as id0,id1 and so on."
        )
    return _from_table(data if isinstance(data, Table) else json_table(data, column), notes)


def _from_table(table: Table, notes: list[str]) -> Routing:
    names = table.header or ["id"] * table.width
    layer = next((index for index, name in enumerate(names) if name.startswith("layer")), None)
    columns = [index for index, name in enumerate(names) if index != layer and not _NOT_AN_ID.fullmatch(name)]
    counts_rows = table.column(0) == list(map(str, range(len(table.rows))))
    if table.header is None and table.width > 1 and len(table.rows) > 8 and counts_rows:
        columns.remove(0)
    ids = np.array([[_id(row, index) for index in columns] for row in table.rows])
    return Routing([checked(ids)]) if layer is None else by_label(ids, table.column(layer), notes)


def _id(row: Row, index: int) -> int:
    number = to_number(row.cells[index].replace(",", "."))  # numpy.savetxt writes 3 as 3.000e+00
    if number is None or not (number.is_integer() and abs(number) < 1e9):
        raise InvalidValue(
            f"{row.place}, column {index + 1}: {row.cells[index]!r:.40} is not an expert's id; "
            "keep only whole numbers, and perhaps a column named layer"
        )
    return int(number)
