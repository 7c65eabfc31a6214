"""Reads delimited text: any titles, perhaps a header, and then rows of numbers to the end."""

import csv
import itertools
import re
from collections.abc import Iterator

from ferry.balance.number_parser import is_number
from ferry.balance.tables import MISSING, TOTAL, Row, Table
from ferry.errors import InvalidValue

_SEPARATORS = "\t;|, "  # the comma comes late, because it may be a decimal mark
_LONG_HEADER = re.compile(r"(expert.*\t.*(load|count|token)|^((layer|step|rank|expert)(_id)?\t){2,})[^\t]*$", re.I)


def text_table(text: str) -> Table:
    lines = text.splitlines()
    rows = list(_split(lines, _separator(lines)))
    last = next((row.cells for row in reversed(rows) if _has_number(row.cells) and not _is_skipped(row.cells)), None)
    if last is None:
        raise InvalidValue("it holds no numbers")
    start = next(index for index, row in enumerate(rows) if row.cells is last or _is_data(row.cells, last))
    header = _header(rows[:start], len(last))
    _refuse_two_headers(rows[:start], len(last))
    if header is None and rows[start].cells is not last and _counts_columns(rows[start].cells):
        header, start = rows[start].cells, start + 1
    return _trimmed(header, [row for row in rows[start:] if row.cells != header and not _is_skipped(row.cells)])


def _split(lines: list[str], separator: str) -> Iterator[Row]:
    reader = csv.reader(
        map(str.strip, lines) if separator == " " else lines, delimiter=separator, skipinitialspace=True
    )
    try:
        for cells in reader:
            if any(cell.strip().strip("-=:") for cell in cells) or cells == ["-"]:  # not blank, nor a rule
                yield Row(f"line {reader.line_num}", [cell.strip() for cell in cells])
    except csv.Error as error:
        raise InvalidValue(f"line {reader.line_num}: {error}; look for a quote that is not closed") from None


def _separator(lines: list[str]) -> str:
    """The first that parts most lines of numbers. `csv.Sniffer` is misled by titles and by decimal commas."""
    sample = [line for line in lines if re.search(r"\d", line) and not line.startswith("#")][-200:]
    for separator in _SEPARATORS:
        rows = [row.cells for line in sample for row in _split([line], separator)]
        if 2 * sum(len(cells) > 1 and _has_number(cells) for cells in rows) >= len(sample):
            return separator
    return "\t"


def _has_number(cells: list[str]) -> bool:
    return any(map(is_number, cells))


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not MISSING.fullmatch(cells[0])


def _is_skipped(cells: list[str]) -> bool:
    return _is_comment(cells) or any(map(TOTAL.match, cells[:3]))


def _is_data(cells: list[str], last: list[str]) -> bool:
    """Whether a row is like the `last` one, and so no title or header. One with a fault in it must count too."""
    if all(map(MISSING.fullmatch, cells)):
        return True
    if _is_skipped(cells) or not _has_number(cells):
        return False
    first, last_first = (next(filter(None, each)) for each in (cells, last))
    if _counts_columns(cells) and not is_number(cells[0]):
        return False
    same_label = re.sub(r"\d", "", first) == re.sub(r"\d", "", last_first)
    return is_number(first) or same_label or (len(cells) == len(last) and 2 * sum(map(bool, cells)) > len(cells))


def _counts_columns(cells: list[str]) -> bool:
    """Whether a row is a header of numbers, as pandas writes it: `0,1,2`, `,0`, or `layer,1,2`."""
    numbers = list(filter(is_number, cells))
    from_0, from_1 = (numbers == [str(first + n) for n in range(len(numbers))] for first in (0, 1))
    if re.search(r"\d", cells[0]):
        return is_number(cells[0]) and from_0 and len(numbers) > 2
    return (from_0 or from_1) if len(numbers) > 1 else (numbers == ["0"] and not cells[0])


def _header(above: list[Row], width: int) -> list[str] | None:
    """The nearest row above the data that names its columns. A title fills one cell."""
    for row in reversed(above):
        cells = row.cells[1:] if row.cells[0] == "#" and len(row.cells) > width else row.cells
        cells = [cells[0].removeprefix("#").strip(), *cells[1:]]  # numpy.savetxt writes a header as a comment
        if _is_comment(row.cells) and width > 1 and not _names_columns(cells):
            continue
        if _is_skipped(cells) and _has_number(cells) and not _counts_columns(cells):
            continue  # totals above the data
        if sum(map(bool, cells)) > 1 and abs(len(cells) - width) <= 1:
            return ["", *cells] if len(cells) < width and _counts_columns(cells) else cells
        if len(cells) == width <= 2 and cells[-1]:
            return cells
    return None


def _refuse_two_headers(above: list[Row], width: int) -> None:
    """Under a full row of names, one such as `,1,2` is as likely to be data that lacks its first cell."""
    for names, row in itertools.pairwise(above):
        is_full = sum(map(bool, names.cells)) == width > 1 and not _is_comment(names.cells)
        if is_full and not row.cells[0] and _counts_columns(row.cells):
            raise InvalidValue(f"{row.place} may be a header or data; fill in its first cell, or remove {names.place}")


def _names_columns(comment: list[str]) -> bool:
    """A comment may have as many words as the table has columns by chance."""
    numbered = sum(bool(re.search(r"\d", cell)) for cell in comment)
    return 2 * numbered > len(comment) or bool(_LONG_HEADER.search("\t".join(comment).strip()))


def _trimmed(header: list[str] | None, rows: list[Row]) -> Table:
    """Drops empty columns that have no name. One with a name may stand for ids or for an expert, and be a fault."""
    filled = {index for row in rows for index, cell in enumerate(row.cells) if cell}
    numbered = {index for index, name in enumerate(header or []) if re.fullmatch(r"[^:]*\d", name)}
    shortest = min(len(row.cells) for row in rows)
    named = {index for index, name in enumerate((header or [])[:shortest]) if name}
    used = sorted(filled | numbered | named) if header else range(min(filled), max(filled) + 1)
    width = used[-1] + 1
    for row in rows:
        if len(used) > 1 and sum(map(bool, row.cells)) == 1 and not _has_number(row.cells):
            raise InvalidValue(f"{row.place} has only {max(row.cells)!r:.40}; remove it, or start it with #")
        if len(row.cells) < width:
            raise InvalidValue(f"{row.place} has {len(row.cells)} cells, of {width}; give every row them all")
    if header and len(header) < width:
        if len(header) < width - 1:
            raise InvalidValue(f"its header has {len(header)} cells and {rows[0].place} has more; make them agree")
        header = ["", *header]  # an index has no name where spaces part the cells
    return Table(
        header and [" ".join(header[index].lower().split()) for index in used],
        [Row(row.place, [row.cells[index] for index in used]) for row in rows],
    )
