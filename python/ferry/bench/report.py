"""The benchmark's table and its JSON."""

import dataclasses
import itertools
import json

from rich import box
from rich.console import Console
from rich.table import Table

import ferry
from ferry.bench import settings as names
from ferry.bench.settings import Measurement, Settings

FORMAT_VERSION = 1


def as_json(settings: Settings, hardware: str, measurements: list[Measurement], notes: list[str]) -> str:
    report = {
        "version": FORMAT_VERSION,
        "ferry": ferry.__version__,
        "hardware": hardware,
        "settings": dataclasses.asdict(settings),
        "measurements": [dataclasses.asdict(each) for each in measurements],
        "notes": notes,
    }
    return json.dumps(report, indent=2)


def print_table(settings: Settings, hardware: str, measurements: list[Measurement], notes: list[str]) -> None:
    rival = names.PEER if settings.peer else next(iter(settings.baselines), None)
    headings = ["us", "floor us", "MB crossed", *([f"vs {rival}"] if rival else []), "checked"]
    table = Table("call", "library", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ["SMs"] * bool(settings.sms) + headings:
        table.add_column(heading, justify="right")

    ordered = sorted(
        measurements,
        key=lambda each: (-(each.sms or 0), names.CALLS.index(each.call), names.LIBRARIES.index(each.library)),
    )
    for (sms, call), grouped in itertools.groupby(ordered, lambda each: (each.sms, each.call)):
        lines = list(grouped)
        theirs = next((each.microseconds for each in lines if each.library == rival), None)
        for each in lines:
            cells = [call if each is lines[0] else "", each.library, *([str(sms)] if sms else [])]
            cells += [
                f"{each.microseconds:,.0f}",
                f"{each.floor_microseconds:,.0f}",
                f"{each.bytes_crossed / 1e6:,.1f}",
            ]
            if rival:
                cells.append(f"{theirs / each.microseconds:.2f}x" if theirs else "")
            table.add_row(*cells, "ok" if each.correct else "WRONG", end_section=each is lines[-1])

    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 120
    console.print(f"{settings.ranks} ranks on {hardware}")
    console.print(
        f"{settings.tokens} tokens a rank, hidden {settings.hidden}, top-{settings.topk} of {settings.experts}, "
        f"{settings.routing} routing, {settings.layout} layout, BF16 unless stated"
    )
    console.print(table)
    console.print(f"Times are the median of {settings.iterations} whole calls, on the slowest rank of each.")
    console.print("The floor is a plain copy that reads each input and writes each output once.")
    for note in notes:
        console.print(note)
