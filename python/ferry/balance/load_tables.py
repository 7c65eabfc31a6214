"""Turns a table, wide or long, into loads of [layers, experts]. `notes` gathers what was taken for granted."""

import re

import numpy as np

from ferry._native import MAX_TOPK
from ferry.balance.axes import ONE_LAYER
from ferry.balance.columns import find_columns, natural_order, plain_label
from ferry.balance.layer_numbers import MAX_LAYERS, numbers_in
from ferry.balance.number_parser import decimal_mark, is_number, to_number
from ferry.balance.packing import Floats
from ferry.balance.tables import MISSING, Table
from ferry.errors import InvalidValue
from ferry.placement import MAX_SEATS


def table_loads(
    table: Table, experts: int | None, column: str | None, mark: str | None, notes: list[str]
) -> tuple[Floats, list[int] | None]:
    """Also returns the model's numbers for the layers, if the table has them."""
    columns = find_columns(table, experts, column)
    names = [table.header[index] for index in columns.loads] if table.header else None
    loads = _numbers(table, columns.loads, mark)
    height, width = loads.shape
    if names is None and width < table.width:
        notes.append(f"There is no header, and the columns before column {columns.loads[0] + 1} are taken as ids.")
    layer_labels = None if columns.layer is None else table.column(columns.layer)

    if columns.expert is not None or width == 1 or (names and all("layer" in name for name in names)):
        # A row for each expert, and a column for each layer if there are several.
        if layer_labels and width > 1:
            raise InvalidValue("it has columns for expert and layer, and several more; choose one with --column")
        if columns.expert is None and (layer_labels or columns.has_steps):
            raise InvalidValue("it has one load a row, and no column of experts; name that column expert")
        ids = columns.index if columns.expert is None else columns.expert
        by_row, count = _expert_ids(None if ids is None else table.column(ids), height, experts, notes)
        expert_of = by_row[:, None]
        by_column = layer_indices(names if width > 1 else None, width, notes)
        layer_of = layer_indices(layer_labels, height, notes)[:, None] if layer_labels else by_column
        layer_labels = names if width > 1 else layer_labels
    else:
        expert_of, count = _expert_ids(names, width, experts, notes)
        layer_of = layer_indices(layer_labels, 1 if columns.has_steps else height, notes)[:, None]

    layers = int(layer_of.max()) + 1
    check_size(layers, count)
    places = np.broadcast_to(layer_of * count + expert_of, loads.shape).ravel()
    if len(repeated := np.flatnonzero(np.bincount(places)[places] > 1)):
        if not columns.has_steps:
            first, again = (table.rows[n // width].place for n in np.flatnonzero(places == places[repeated[0]])[:2])
            raise InvalidValue(
                f"{first} and {again} give the load of the same expert; keep one, or add a column named layer or step"
            )
        notes.append("Rows for the same expert and layer are added up.")
    summed = np.bincount(places, loads.ravel(), layers * count).reshape(layers, count)
    return summed.astype(np.float64), numbers_in(layer_labels)


def check_size(layers: int, experts: int) -> None:
    if not (1 <= layers <= MAX_LAYERS and 1 <= experts <= MAX_SEATS):
        hint = f". If its rows are tokens, pass --axes {ONE_LAYER}" * (layers > 0 and 0 < experts <= MAX_TOPK)
        raise InvalidValue(
            f"it has {layers} layers of {experts} experts; the limits are 1 to {MAX_LAYERS} layers, "
            f"and 1 to {MAX_SEATS} experts{hint}"
        )


def _numbers(table: Table, columns: list[int], mark: str | None) -> Floats:
    mark = mark or decimal_mark((row.place, row.cells[index]) for row in table.rows for index in columns)
    numbers = np.array([[to_number(row.cells[index], mark) for index in columns] for row in table.rows], np.float64)
    if len(wrong := np.argwhere(~((numbers >= 0) & (numbers < 1e100)))):
        row, index = table.rows[wrong[0, 0]], columns[wrong[0, 1]]
        raise InvalidValue(
            f"{row.place}, column {index + 1}: {row.cells[index]!r:.40} is not a load; write a finite number, "
            f"0 or more, with {mark!r} for any decimal mark"
        )
    return numbers


def _expert_ids(labels: list[str] | None, size: int, experts: int | None, notes: list[str]) -> tuple[np.ndarray, int]:
    """Each label's expert, and the number of experts. Without labels, `size` experts come in order."""
    if labels is None:
        return np.arange(size), size
    id_of = {label: _expert_id(label) for label in dict.fromkeys(labels)}
    ids = set(id_of.values())
    first = int(min(ids) == 1 and max(ids) == len(ids) and experts in (None, len(ids)))
    if first:
        notes.append(f"The file's experts 1 to {len(ids)} are taken as 0 to {len(ids) - 1}.")
    count = experts or max(ids) + 1 - first
    if max(ids) - first >= count:
        raise InvalidValue(f"it names expert {max(ids)}, but there are {count} experts; check --experts")
    if len(ids) < count:
        notes.append(f"{count - len(ids)} of {count} experts are not listed, and are taken to have no load.")
    return np.array([id_of[label] - first for label in labels]), count


def _expert_id(label: str) -> int:
    """From 3, 3.0 or a name such as expert_3."""
    number = to_number(label.replace(",", "."))
    if number is not None and 0 <= number < 1e9 and number.is_integer():
        return int(number)
    if number is None and not MISSING.fullmatch(label) and (digits := re.findall(r"[0-9]{1,9}", label)):
        return int(digits[-1])
    raise InvalidValue(f"{label!r:.40} is not an expert's id; use whole numbers from 0")


def layer_indices(labels: list[str] | None, size: int, notes: list[str]) -> np.ndarray:
    """Each label's layer. Without labels, `size` layers come in order."""
    if labels is None:
        return np.arange(size)
    plain = {label: plain_label(label) for label in set(labels)}
    ordered = sorted(set(plain.values()), key=natural_order)
    named = [label for label in ordered if not is_number(label)]
    if wrong := named if len(named) < len(ordered) else list(filter(MISSING.fullmatch, named)):
        raise InvalidValue(f"{wrong[0]!r:.40} is not a layer's number; give every row its layer's number, or its name")
    if len(ordered) > 1 and [re.sub(r"\D", "", label) for label in ordered] != list(map(str, range(len(ordered)))):
        notes.append(f"The file's layers {ordered[0]!r:.40} to {ordered[-1]!r:.40} are counted from 0.")
    id_of = {label: index for index, label in enumerate(ordered)}
    return np.array([id_of[plain[label]] for label in labels])
