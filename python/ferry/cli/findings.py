"""The lines of `ferry doctor`, and how they are printed."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_COLOURS = {"ok": "green", "absent": "yellow", "slow": "yellow", "broken": "red"}


@dataclass
class Finding:
    name: str
    state: Literal["ok", "absent", "slow", "broken"]
    detail: str


def print_findings(findings: list[Finding], as_json: bool, **tables: list[Any]) -> None:
    """Only the JSON has the `tables`, whose rows are dataclasses."""
    if as_json:
        lists = {name: [asdict(row) for row in rows] for name, rows in {"findings": findings, **tables}.items()}
        print(json.dumps({"version": 1, **lists}, indent=2))
        return
    table = Table("", "", Column(overflow="fold"), box=None, show_header=False)
    for finding in findings:
        table.add_row(Text(finding.state, _COLOURS[finding.state]), Text(finding.name), Text(finding.detail))
    Console().print(table)
