"""Opens a user's file as an array, a JSON document or a table of text, whatever its name."""

import codecs
import csv
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferry._files import MAX_FILE_BYTES, AnyPath, read_bytes
from ferry.balance.numerals import is_number
from ferry.errors import InvalidValue

MAX_TEXT_BYTES = 16 * 2**20

TOTAL = re.compile(
    r"(grand |sub-? ?)?(totals?|sums?|summe|gesamt|mean|average|avg|all)\b|\u5408\u8ba1|\u603b\u8ba1", re.I
)
_SEPARATORS = ("\t", ";", "|", ",", " ")
MISSING = re.compile(r"|-+|[+-]?(nan|inf)|n/?a|null|none|#[\w/]+[!?]|#n/a", re.I)


@dataclass
class Row:
    place: str  # for messages
    cells: list[str]


@dataclass
class Table:
    header: list[str] | None  # in lower case
    rows: list[Row]  # all of one width

    @property
    def width(self) -> int:
        return len(self.rows[0].cells)

    def column(self, index: int) -> list[str]:
        return [row.cells[index] for row in self.rows]


def open_data(path: AnyPath) -> bytes:
    content = read_bytes(path)
    if not content.strip():
        raise InvalidValue(f"{path} is empty")
    return content


def parse(content: bytes, key: str | None) -> Any:
    """An array, a `Table`, or what JSON holds. `key` chooses among the arrays of an .npz file."""
    if content.startswith((b"\x93NUMPY", b"PK\x03\x04")):
        return _array(content, key)
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not is_utf16 and (b"\0" in content or content.startswith(b"\x80")):
        raise InvalidValue("it is a pickle, or other binary data; save it as CSV or JSON in UTF-8, or with numpy.save")
    if len(content) > MAX_TEXT_BYTES:
        raise InvalidValue(f"it is longer than the limit for text, {MAX_TEXT_BYTES >> 20} MiB; save it with numpy.save")
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", "replace")
    return _json(text) if re.match(r'\s*(\{|\[\s*([-\d\[\]{"]|null|NaN|true|false))', text) else _table(text)


def _array(content: bytes, key: str | None) -> Any:
    try:
        if content.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
                if not names:
                    raise InvalidValue(
                        "it is a workbook, a PyTorch file or another archive; save it as CSV, JSON or .npy"
                    )
                if key not in names and (key or len(names) > 1):
                    raise InvalidValue(f"it holds the arrays {names!r:.200}; choose one with --column")
                member = archive.getinfo(f"{key or names[0]}.npy")
                if member.file_size > MAX_FILE_BYTES:
                    raise InvalidValue(f"its array is longer than the limit of {MAX_FILE_BYTES >> 20} MiB")
                content = archive.read(member)
        array = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    except InvalidValue:
        raise
    except Exception as error:  # NumPy and zipfile raise a dozen kinds for a damaged file
        raise InvalidValue(f"it is cut short, or holds no plain array ({error}); save an array of numbers") from None
    if array.dtype.kind not in "iuf":
        raise InvalidValue(f"its array is of dtype {array.dtype!s:.80}; save an array of plain numbers")
    return array


def _json(text: str) -> Any:
    try:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
            return [json.loads(line) for line in text.splitlines() if line.strip()]
    except (ValueError, RecursionError) as error:
        raise InvalidValue(f"it starts like JSON, but is not: {error}") from None


def _split(lines: list[str], separator: str) -> Iterator[Row]:
    if separator == " ":
        lines = [" ".join(line.split()) for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cell.strip().strip("-=:") for cell in cells) or cells == ["-"]:  # not blank, nor a rule
                yield Row(f"line {reader.line_num}", [cell.strip() for cell in cells])
    except csv.Error as error:
        raise InvalidValue(f"line {reader.line_num}: {error}; look for a quote that is not closed") from None


def _is_comment(row: Row) -> bool:
    return row.cells[0].startswith("#") and not MISSING.fullmatch(row.cells[0])


def _has_data(row: Row) -> bool:
    """Labels may come before and after the numbers, but a title or a header has few or none."""
    return any(map(is_number, row.cells)) and not _is_comment(row)


def _separator(lines: list[str]) -> str:
    """The first that parts most lines. The comma comes late, because it may be a decimal mark."""
    sample = [line for line in lines if re.search(r"\d", line) and not line.startswith("#")][-200:]
    for separator in _SEPARATORS:
        parted = sum(len(row.cells) > 1 and _has_data(row) for line in sample for row in _split([line], separator))
        if parted and 2 * parted >= len(sample):
            # Spaces in a single column group digits, as in 12 345.
            return "\t" if separator == " " and _is_grouped_column(sample) else separator
    return "\t"


def _is_grouped_column(lines: list[str]) -> bool:
    numbers = [line.strip() for line in lines if is_number(line.strip())]
    return len(numbers) >= len(lines) - 1 and len({len(line.split()) for line in numbers}) > 1


def _table(text: str) -> Table:
    lines = re.split(r"\r\n|\r|\n", text.rstrip("\x1a"))
    rows = list(_split(lines, _separator(lines)))
    data = [row for row in rows if _has_data(row) and not _is_total(row)]
    if not data:
        raise InvalidValue("it holds no numbers")

    # A title may hold a number too, so the table starts at the first row that is shaped like most.
    def shape(row: Row) -> tuple[bool, ...]:
        return tuple(is_number(cell) or bool(MISSING.fullmatch(cell)) for cell in row.cells)

    usual = Counter(map(shape, data[::-1][:200])).most_common(1)[0][0]
    first = next(row for row in data if shape(row) == usual or not _is_title(row, usual))
    start = next(index for index, row in enumerate(rows) if row is first)
    while start and all(map(MISSING.fullmatch, rows[start - 1].cells)):
        start -= 1
    above, body = rows[:start], rows[start:]
    header = _header(above, len(usual))
    if len(body) > 1 and header is None and _numbers_columns(body[0].cells):
        header = body.pop(0).cells
    body = [row for row in body if row.cells != header and not _is_total(row) and not _is_comment(row)]
    while len(body) > 1 and not _has_data(body[-1]) and sum(map(bool, body[-1].cells)) == 1 < len(usual):
        body.pop()  # a footnote
    return _rectangle(header, body)


def _is_total(row: Row) -> bool:
    return any(TOTAL.match(cell) for cell in row.cells[:3])


def _is_title(row: Row, usual: tuple[bool, ...]) -> bool:
    """Or a header of numbers, as in `layer,0,1,2`. Any other row is data, even with a fault in it."""
    filled = [cell for cell in row.cells if cell]
    return not is_number(filled[0]) and (
        _numbers_columns(row.cells) or len(row.cells) != len(usual) or 2 * len(filled) <= len(usual)
    )


def _numbers_columns(cells: list[str]) -> bool:
    """Whether a row is 0, 1, 2 and so on, as pandas names columns, after any labels."""
    numbers = [cell for cell in cells if is_number(cell)]
    labelled = not is_number(cells[0])
    counts_from = [start for start in (0, 1) if numbers == [str(start + n) for n in range(len(numbers))]]
    if labelled and not re.search(r"\d", cells[0]):
        return bool(numbers and counts_from) and (len(numbers) > 1 or (not cells[0] and counts_from == [0]))
    return not labelled and len(numbers) > 2 and counts_from == [0]


def _header(above: list[Row], width: int) -> list[str] | None:
    """The nearest row above the data that names its columns. A title fills one cell."""
    for row in reversed(above):
        cells = list(row.cells)
        if cells[0] == "#" and len(cells) > width:
            del cells[0]
        if _is_comment(row) and width > 1 and not _names_columns(cells):
            continue
        cells[0] = cells[0].removeprefix("#").strip()  # as numpy.savetxt writes it
        filled = sum(map(bool, cells))
        if filled > 1 and abs(len(cells) - width) <= 1:
            if len(cells) < width and _numbers_columns(cells):
                cells.insert(0, "")
            return cells
        if len(cells) == width <= 2 and cells[-1]:
            return cells
    return None


def _names_columns(comment: list[str]) -> bool:
    """A comment may have as many words as the table has columns by chance."""
    numbered = sum(bool(re.search(r"\d", cell)) for cell in comment)
    ends_with_load = re.search(r"expert.*\t.*(load|count|token)[^\t]*$", "\t".join(comment).strip(), re.I)
    return 2 * numbered > len(comment) or bool(ends_with_load)


def _rectangle(header: list[str] | None, rows: list[Row]) -> Table:
    """Drops empty columns, but not one that stands for an expert: that would renumber the others."""
    if not rows:
        raise InvalidValue("it holds no numbers")
    used = sorted({index for row in rows for index, cell in enumerate(row.cells) if cell})
    if header is None:
        used = list(range(used[0], used[-1] + 1))
    else:
        used = sorted({*used, *(index for index, name in enumerate(header) if re.fullmatch(r"[^:]*\d", name))})
    for row in rows:
        if len(row.cells) <= used[-1]:
            raise InvalidValue(f"{row.place} has {len(row.cells)} cells, of {used[-1] + 1}; give every row them all")
    if header is not None and len(header) <= used[-1]:
        if len(header) < used[-1]:
            raise InvalidValue(f"its header has {len(header)} cells and {rows[0].place} has more; make them agree")
        header = ["", *header]  # as R writes the names of rows
    return Table(
        None if header is None else [" ".join(header[index].lower().split()) for index in used],
        [Row(row.place, [row.cells[index] for index in used]) for row in rows],
    )
