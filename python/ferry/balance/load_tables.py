"""Finds the loads in a table: one row for each expert, or one column."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from ferry.balance.numerals import decimal_mark, is_number, to_number
from ferry.balance.packing import Floats
from ferry.balance.tables import MISSING, TOTAL, Table
from ferry.errors import InvalidValue
from ferry.placement import MAX_SEATS

MAX_LAYERS = 1024

_EXPERT = re.compile(r"((logical|global)[ _-]?)?experte?s?[ _-]?(id|idx|index|no\.?|num|number|name|#)?|eid|e")
_LAYER = re.compile(r"(moe[ _-]?)?(layer|block)s?[ _-]?(id|idx|index|no\.?|num|number|name|#)?")
_INDEX = re.compile(r"|#|unnamed: \d+|index|idx|id|row|level_\d+")
_SAMPLE = re.compile(r"(global[ _-]?)?(step|iter|iteration|batch|epoch|time|timestamp|date|rank|gpu)[ _-]?(id|idx)?")
_LOAD = re.compile(r"load|count|token|hit|freq|rows|value")


class LoadTable:
    """`notes` gathers what a user should know about how the table was read."""

    def __init__(self, table: Table, experts: int | None, column: str | None, mark: str | None) -> None:
        self._table, self._experts, self._column, self._mark = table, experts, column, mark
        self._names = table.header or [""] * table.width
        self.notes: list[str] = []

    def read(self) -> Floats:
        table, names = self._table, self._names
        expert, layer = self._named(_EXPERT), self._named(_LAYER)
        samples = self._named(_SAMPLE)
        texts = self._text_columns()
        indexes = self._named(_INDEX) if table.header else self._unnamed_labels(expert, layer)
        totals = [index for index, name in enumerate(names) if TOTAL.match(name)]
        labels = {*expert, *layer, *samples, *indexes}
        values = [index for index in range(table.width) if index not in labels and index not in texts]
        values = [index for index in values if index not in totals] or values
        if not values:
            raise InvalidValue(f"it has no column of loads: {table.rows[0].place} is {table.rows[0].cells!r:.80}")
        for index in sorted({*texts, *indexes}):
            if not expert and _all_say("expert", table.column(index)):
                expert = [index]
            elif not layer and _all_say("layer", table.column(index)):
                layer = [index]

        numbered = [index for index in values if re.search(r"\d", names[index])]
        if table.header and (len(numbered) < 2 or (expert and self._column in names)):
            values = [self._load_column(values)]
        elif table.header:
            values = numbered
        cells = self._numbers(values)

        if expert or len(values) == 1 or all("layer" in names[index] for index in values):
            # A row for each expert, and a column for each layer if there are several.
            if layer and len(values) > 1:
                raise InvalidValue("it has columns for expert and layer, and several more; choose one with --column")
            if not expert and (layer or samples):
                raise InvalidValue("it has one load a row, and no column of experts; name that column expert")
            by_row = self._expert_ids(table.column([*expert, *indexes][0]) if expert or indexes else len(cells))
            by_column = self._layer_ids([names[index] for index in values]) if len(values) > 1 else [0]
            layers = np.add.outer(self._layer_ids(table.column(layer[0])) if layer else [0] * len(cells), by_column)
            return self._add_up(cells, layers, np.array(by_row)[:, None], bool(samples))

        by_column = self._expert_ids([names[index] for index in values] if table.header else len(values))
        by_row = self._layer_ids(table.column(layer[0])) if layer else [0 if samples else n for n in range(len(cells))]
        return self._add_up(cells, np.array(by_row)[:, None], np.array(by_column), bool(samples))

    def _named(self, pattern: re.Pattern[str]) -> list[int]:
        return [index for index, name in enumerate(self._table.header or []) if pattern.fullmatch(name)]

    def _text_columns(self) -> list[int]:
        """Labels and remarks. Text among the experts' columns is a fault, which `_numbers` reports."""
        table = self._table
        texts = [index for index in range(table.width) if not any(map(is_number, table.column(index)))]
        if table.header:
            return [index for index in texts if not re.fullmatch(r"[^:]*\d", table.header[index])]
        words = [index for index in texts if not any(map(MISSING.fullmatch, table.column(index)))]
        return [index for place, index in enumerate(words) if index == place]

    def _unnamed_labels(self, expert: list[int], layer: list[int]) -> list[int]:
        """Without a header, columns of ids show by how they count. Adds to `expert` and `layer` what it finds."""
        table = self._table
        if table.width == 1 or len(table.rows) < 3 or table.width == self._experts:
            return []
        first, second = ([_plain(cell) for cell in table.column(index)] for index in (0, 1))
        if table.width == 3 and _is_grid(first, second):
            layer.append(0)
            expert.append(1)
        elif table.width == 2 and all(map(str.isdecimal, first)) and _is_run(sorted(first, key=_natural)):
            expert.append(0)
        elif _is_run(first):
            return [0]
        elif table.width <= 3 and all(map(is_number, first)) and len(table.rows) > 2 * table.width:
            header = "layer," * (table.width - 2) + "expert,load"
            raise InvalidValue(
                f"it has {table.width} columns and no header; add one, such as {header},"
                f" or pass --experts {table.width} if each row is a layer"
            )
        return []

    def _load_column(self, candidates: list[int]) -> int:
        names = self._names
        chosen = [index for index in candidates if names[index] == self._column]
        likely = [index for index in candidates if _LOAD.search(names[index])]
        for indexes in (chosen, candidates, likely):
            if len(indexes) == 1 and (indexes is chosen or self._column not in names):
                if len(candidates) > 1:
                    self.notes.append(f"The loads are from the column {names[indexes[0]]!r}.")
                return indexes[0]
        raise InvalidValue(
            f"any of the columns {[names[index] for index in candidates]!r:.200} may hold the loads; "
            "choose one with --column"
        )

    def _numbers(self, columns: list[int]) -> Floats:
        rows = self._table.rows
        mark = self._mark or decimal_mark((row.place, row.cells[index]) for row in rows for index in columns)
        numbers = np.empty((len(rows), len(columns)))
        for row, out in zip(rows, numbers, strict=True):
            values = [to_number(row.cells[index], mark) for index in columns]
            for index, value in zip(columns, values, strict=True):
                if value is None or not 0 <= value < 1e100:
                    raise InvalidValue(
                        f"{row.place}, column {index + 1}: {row.cells[index]!r:.40} is not a load; write a finite "
                        f"number, 0 or more, with {mark!r} for any decimal mark"
                    )
            out[:] = values
        return numbers

    def _expert_ids(self, labels: Sequence[str] | int) -> list[int]:
        if isinstance(labels, int):
            if self._experts not in (None, labels):
                raise InvalidValue(f"it has loads for {labels} experts, not {self._experts}; check --experts")
            return list(range(labels))
        id_of = {label: _expert_id(label) for label in dict.fromkeys(labels)}
        ids = set(id_of.values())
        first = int(min(ids) == 1 and max(ids) == len(ids) and self._experts in (None, len(ids)))
        if first:
            self.notes.append(f"The file's experts 1 to {len(ids)} are taken as 0 to {len(ids) - 1}.")
        count = self._experts or max(ids) + 1 - first
        if max(ids) - first >= count:
            raise InvalidValue(f"it names expert {max(ids)}, but there are {count} experts; check --experts")
        if len(ids) < count:
            self.notes.append(f"{count - len(ids)} of {count} experts are not listed, and are taken to have no load.")
        return [id_of[label] - first for label in labels]

    def _layer_ids(self, labels: Sequence[str]) -> list[int]:
        labels = [_plain(label) for label in labels]
        for index, label in enumerate(labels):
            if not label and index:  # a spreadsheet names a layer only on its first row
                labels[index] = labels[index - 1]
        odd = [label for label in labels if not is_number(label)]
        if odd and (len(odd) < len(labels) or MISSING.fullmatch(odd[0])):
            raise InvalidValue(f"{odd[0]!r:.40} is not a layer's number; number every layer, or name every one")
        ordered = sorted(set(labels), key=_natural)
        if len(ordered) > 1 and [re.sub(r"\D", "", label) for label in ordered] != list(map(str, range(len(ordered)))):
            self.notes.append(f"The file's layers {ordered[0]!r:.40} to {ordered[-1]!r:.40} are counted from 0.")
        id_of = {label: index for index, label in enumerate(ordered)}
        return [id_of[label] for label in labels]

    def _add_up(self, cells: Floats, layers: np.ndarray, experts: np.ndarray, may_repeat: bool) -> Floats:
        layers, experts = np.broadcast_arrays(layers, experts)
        shape = int(layers.max()) + 1, self._experts or int(experts.max()) + 1
        check_size(*shape)
        places = (layers * shape[1] + experts).ravel()
        repeated = np.flatnonzero(np.bincount(places)[places] > 1)
        if len(repeated) and not may_repeat:
            first, again = repeated[places[repeated] == places[repeated[0]]][:2] // cells.shape[1]
            raise InvalidValue(
                f"{self._table.rows[first].place} and {self._table.rows[again].place} give the load of the same "
                "expert; keep one, or add a column named layer or step"
            )
        if len(repeated):
            self.notes.append("Rows for the same expert and layer are added up.")
        return np.bincount(places, cells.ravel(), shape[0] * shape[1]).reshape(shape).astype(np.float64)


def check_size(layers: int, experts: int) -> None:
    if not (1 <= layers <= MAX_LAYERS and 1 <= experts <= MAX_SEATS):
        raise InvalidValue(
            f"it has {layers} layers of {experts} experts; the limits are 1 to {MAX_LAYERS} layers, "
            f"and 1 to {MAX_SEATS} experts"
        )


def _expert_id(label: str) -> int:
    """From 3, 3.0 or a name such as expert_3."""
    number = to_number(label.replace(",", "."), ".")
    if number is not None and 0 <= number < 1e9 and number.is_integer():
        return int(number)
    if number is None and not MISSING.fullmatch(label) and (digits := re.findall(r"[0-9]{1,9}", label)):
        return int(digits[-1])
    raise InvalidValue(f"{label!r:.40} is not an expert's id; use whole numbers from 0")


def _plain(label: str) -> str:
    """3 for 3.0, and for 3.000e+00."""
    number = to_number(label, ".")
    return str(int(number)) if number is not None and number.is_integer() else label


def _natural(label: str) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", label)]


def _all_say(word: str, cells: list[str]) -> bool:
    return all(word in cell.lower() for cell in cells)


def _is_run(cells: list[str]) -> bool:
    if not (cells[0].isdecimal() and len(cells[0]) < 4):
        return False
    return cells == [str(int(cells[0]) + step) for step in range(len(cells))]


def _is_grid(layers: list[str], experts: list[str]) -> bool:
    inner = list(dict.fromkeys(experts))
    return _is_run(inner) and list(zip(layers, experts, strict=True)) == list(
        itertools.islice(itertools.product(dict.fromkeys(layers), inner), len(layers) + 1)
    )
