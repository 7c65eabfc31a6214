"""Tells which columns of a table hold ids, and which loads."""

import itertools
import re
from dataclasses import dataclass

from ferry.balance.number_parser import is_number, to_number
from ferry.balance.tables import MISSING, TOTAL, Table
from ferry.errors import InvalidValue

_ID = r"[ _-]?(id|idx|index|no\.?|num|number|name|#)?"
_EXPERT = re.compile(rf"((logical|global)[ _-]?)?experte?s?{_ID}|eid|e")
_LAYER = re.compile(rf"(moe[ _-]?)?(layer|block)s?{_ID}")
_STEP = re.compile(rf"(global[ _-]?)?(step|iter|iteration|batch|epoch|time|timestamp|date|rank|gpu){_ID}")
_INDEX = re.compile(r"|#|unnamed: \d+|index|idx|id|row|level_\d+")


@dataclass
class Columns:
    loads: list[int]
    expert: int | None = None
    layer: int | None = None
    index: int | None = None  # of rows; it gives the experts where no other column does
    has_steps: bool = False  # so rows for the same expert and layer add up


def find_columns(table: Table, experts: int | None, chosen: str | None) -> Columns:
    texts = [index for index in range(table.width) if not any(map(is_number, table.column(index)))]
    columns = _by_name(table, table.header, texts, chosen) if table.header else _by_content(table, texts, experts)
    if not columns.loads:
        raise InvalidValue(f"it has no column of loads: {table.rows[0].place} is {table.rows[0].cells!r:.80}")
    for index in texts:  # such as expert_3, or model.layers.9.mlp
        if columns.expert is None and all("expert" in cell.lower() for cell in table.column(index)):
            columns.expert = index
        elif columns.layer is None and all("layer" in cell.lower() for cell in table.column(index)):
            columns.layer = index
    return columns


def _by_name(table: Table, names: list[str], texts: list[int], chosen: str | None) -> Columns:
    expert, layer, indexes, steps = (
        [index for index, name in enumerate(names) if pattern.fullmatch(name)]
        for pattern in (_EXPERT, _LAYER, _INDEX, _STEP)
    )
    # Text in an expert's column is a fault to report, and not a remark.
    remarks = [index for index in texts if not re.fullmatch(r"[^:]*\d", names[index])]
    loads = sorted(set(range(len(names))) - {*expert, *layer, *indexes, *steps, *remarks})
    loads = [index for index in loads if not TOTAL.match(names[index])] or loads
    if chosen in names:
        loads = [names.index(chosen)]
    elif len(numbered := [index for index in loads if re.search(r"\d", names[index])]) > 1:
        loads = numbered
    elif len(loads) > 1:
        raise InvalidValue(
            f"any of the columns {[names[index] for index in loads]!r:.200} may hold the loads; "
            "choose one with --column"
        )
    has_steps = any(any(table.column(index)) for index in steps)
    return Columns(loads, min(expert, default=None), min(layer, default=None), min(indexes, default=None), has_steps)


def _by_content(table: Table, texts: list[int], experts: int | None) -> Columns:
    """Without a header, ids come first, and show by being text or by how they count."""
    width = table.width
    labels = next(n for n in range(width + 1) if n not in texts or any(map(MISSING.fullmatch, table.column(n))))
    loads = list(range(labels, width))
    if width == 1 or len(table.rows) < 3 or width == experts:
        return Columns(loads)
    first, second = ([plain_label(cell) for cell in table.column(index)] for index in (0, 1))
    if width == 3 and _is_grid(first, second):
        return Columns([2], layer=0, expert=1)
    if width == 2 and all(map(str.isdecimal, first)) and _is_run(sorted(first, key=natural_order)):
        return Columns([1], expert=0)
    if _is_run(first):
        return Columns(loads[1:], index=0)
    if width <= 3 and not labels and len(table.rows) > 2 * width:
        raise InvalidValue(
            f"it has {width} columns and no header; add one, such as {'layer,' * (width - 2)}expert,load,"
            f" or pass --experts {width} if each row is a layer"
        )
    return Columns(loads)


def plain_label(label: str) -> str:
    """3 for 3.0, and for 3.000e+00."""
    number = to_number(label)
    return str(int(number)) if number is not None and number.is_integer() else label


def natural_order(label: str) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", label)]


def _is_run(cells: list[str]) -> bool:
    return bool(re.fullmatch(r"\d{1,3}", cells[0])) and cells == [str(int(cells[0]) + n) for n in range(len(cells))]


def _is_grid(layers: list[str], experts: list[str]) -> bool:
    inner = list(dict.fromkeys(experts))
    grid = itertools.islice(itertools.product(dict.fromkeys(layers), inner), len(layers) + 1)
    return _is_run(inner) and list(zip(layers, experts, strict=True)) == list(grid)
