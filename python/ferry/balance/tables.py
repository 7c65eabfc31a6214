"""The table of strings that both text and JSON are read into."""

import re
from dataclasses import dataclass

TOTAL = re.compile(r"(grand |sub-? ?)?(totals?|sums?|summe|gesamt|mean|average|avg|all)\b|[\u5408\u603b]\u8ba1", re.I)
MISSING = re.compile(r"|-+|[+-]?(nan|inf)|n/?a|null|none|#[\w/]+[!?]|#n/a", re.I)


@dataclass
class Row:
    place: str  # for messages
    cells: list[str]


@dataclass
class Table:
    header: list[str] | None  # in lower case
    rows: list[Row]  # at least one, all of one width

    @property
    def width(self) -> int:
        return len(self.rows[0].cells)

    def column(self, index: int) -> list[str]:
        return [row.cells[index] for row in self.rows]
