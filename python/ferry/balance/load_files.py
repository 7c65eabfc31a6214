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
    """What `read_loads` found.

    Attributes:
        layers: float64 `[layers, experts]`: each expert's load.
        notes: A sentence for each assumption that the reader made.
        layer_ids: The model's numbers for the layers, in rising order. None if the file does not give them.
    """

    layers: Floats
    notes: list[str]
    layer_ids: list[int] | None = None


def save_loads(path: AnyPath, loads: Any) -> None:
    """Writes loads in Ferry's format.

    The file is JSON, with a list of numbers for each layer::

        {"format": "ferry-loads", "version": 1, "layers": [
          [120, 7, 33, 40]
        ]}

    Args:
        path: The file to write.
        loads: `[experts]` or `[layers, experts]`, as a list, an array or a tensor.
    """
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
    """Reads each expert's load from a file, or counts it in a recorded routing.

    `ferry balance` and `ferry bench --loads` read their files with this function. A file's content decides how it is
    read, and its name does not. Besides the file that `save_loads` writes, these forms are read.

    **Text**

    - A wide table has a row for each layer and a column for each expert. Under a header such as
      `expert,layer_0,layer_1`, it is the other way round.
    - A long table has one column of loads, alone or beside `expert` and `layer`. With a column such as `step` or
      `rank`, the rows are added up.
    - The encoding is UTF-8, or UTF-16 with a byte order mark. The separator is a comma, a semicolon, a tab, a bar or
      spaces. A header is optional, and a first row of `0,1,2,...` is taken as pandas' header.
    - Titles, lines that start with `#`, blank rows, pandas' index, and rows or columns labelled as totals are skipped.

    **JSON and arrays**

    - JSON may be a list, a list of lists, an object by expert or by layer, records, JSON Lines, or an object that
      holds one of these.
    - `.npy`, `.npz`, `.pt` and safetensors files, and JSON lists, may hold `[experts]`, `[layers, experts]` or
      `[steps, layers, experts]`. Steps are added up.
    - A `.pt` file needs PyTorch 2.6 or later, which restores only tensors and plain values from it.

    **Engines' records**

    An engine records either counts, which are loads, or a routing, which is the experts that each token chose. Where
    each rank writes a file, pass them all.

    - vLLM's routing is `routed_experts`, `[tokens, layers, topk]`. It may be an array or JSON member of that name, or
      the server's responses as JSON or JSON Lines.
    - vLLM's counts are in `expert_counts_dp*.npz`. Decoding and prefill are added up, unless `column` names one.
    - SGLang's counts are in the recorder's dump with `logical_count`, as `.pt` or JSON.
    - SGLang's dumps for each rank hold counts in the mode `per_pass`, and a routing too in the mode `per_token`. They
      count by seat, and Ferry converts them with the placement in the dump. So turn rebalancing off while you record.
    - SGLang's server sends `routed_experts` without its shape, so that is refused. Decode it, and save the array under
      that name with `numpy.savez`.
    - TensorRT-LLM's counts are in `rank*.safetensors`. Record with its load balancer off. Otherwise they count by
      seat, and Ferry cannot tell that from the file.
    - Any records or JSON Lines with `topk_ids` are a routing. A record holds a token or a batch, and may have a
      `layer`. `topk_weights` is ignored.

    **Assumptions**, which are reported in `notes`

    - Experts that are not listed have no load. Experts numbered 1 to n become 0 to n - 1.
    - Layers are counted from 0, in rising order.
    - Without a header, the first columns are ids if they are text, or if they count up through three rows or more.
      The layer comes before the expert.
    - An array with three axes holds loads if its rows, along the last axis, cannot be a token's ids. That is so if
      they have over 32 numbers, or if over 1% of them have a number twice.
    - Otherwise it holds ids if `experts` is larger than a row, or if there are many rows and none has a number twice.
      If only one of its first two axes is longer than 128, that axis is the tokens.
    - In `tokens,layers,topk`, a row that only repeats one id counts for no expert, because vLLM fills the rows of
      dense layers with 0.

    **Limits**

    A file may have 1024 layers and 256 MiB, and a table of text 16 MiB. A compressed file may unpack to 64 numbers for
    each of its bytes, plus about 4 million. If it has more, save it without compression.

    Args:
        path: A file, or a list of files to add up.
        experts: The number of experts, if the file omits the last ones or is ambiguous. A routing does not give the
            number, so without this its highest id decides.
        column: The column, JSON member or array to read, if there are several.
        decimal: `"point"` or `"comma"`, if a number such as 1,234 is ambiguous.
        transpose: The loads are `[experts, layers]`, and no header says so.
        axes: What an array's axes are, if that is ambiguous. For loads, `"layers,experts"` or
            `"steps,layers,experts"`. For a routing, `"tokens,topk"`, `"tokens,layers,topk"` or
            `"layers,tokens,topk"`.

    Returns:
        A `Loads`, whose `layers` is float64 `[layers, experts]`.

    Raises:
        InvalidValue: The file is ambiguous, and the message names the argument to pass. Or it has a missing or
            negative load, a row without its layer or expert, a footnote that is not a comment, a comment before JSON,
            or another encoding. Plain pickles, workbooks and placements are refused too.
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
