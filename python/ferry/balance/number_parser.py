"""Numbers with a decimal point or comma, and perhaps a thousands separator."""

import re
from collections.abc import Iterable

from ferry.errors import InvalidValue

# What means the same with either mark: a space or an apostrophe between thousands, and a percent sign.
_DECORATION = re.compile(r"(?<=\d)[ \xa0\u202f\u2009'\u2019](?=\d{3}(?!\d))|\s*%$")


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands}]\d{{2,3}})*[{thousands}]\d{{3}})"
    return re.compile(rf"[+-]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?", re.ASCII)


_WITH_MARK = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def _bare(cell: str) -> str:
    return cell if cell.isdigit() else _DECORATION.sub("", cell).replace("\u2212", "-")


def is_number(cell: str) -> bool:
    return (cell.isdigit() and cell.isascii()) or any(each.fullmatch(_bare(cell)) for each in _WITH_MARK.values())


def to_number(cell: str, mark: str = ".") -> float | None:
    if cell.isdigit() and cell.isascii():
        return float(cell)
    if not _WITH_MARK[mark].fullmatch(bare := _bare(cell)):
        return None
    return float(bare.replace("," if mark == "." else ".", "").replace(",", "."))


def decimal_mark(cells: Iterable[tuple[str, str]]) -> str:
    """That of the first cell which can be read only one way. Each comes with its place, for the message."""
    doubtful, has_whole_numbers = None, False
    for place, cell in cells:
        if cell.isdigit():
            has_whole_numbers = has_whole_numbers or bool(cell.strip("0"))
            continue
        marks = [mark for mark, pattern in _WITH_MARK.items() if pattern.fullmatch(_bare(cell))]
        if len(marks) == 1:
            return marks[0]
        if marks and ("." in cell or "," in cell):
            doubtful = doubtful or (place, cell)
    if doubtful and has_whole_numbers:
        place, cell = doubtful
        raise InvalidValue(
            f"{place}: {cell} may have a decimal mark or a thousands separator; name the file's decimal mark, "
            "with --decimal point or --decimal comma"
        )
    # If every number has one, either reading gives the same proportions.
    return "," if doubtful and "," in doubtful[1] else "."
