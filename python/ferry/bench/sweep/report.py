"""A sweep's tables and its picture."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path

from ferry._plots import new_figure, save_figure
from ferry.bench import settings as names
from ferry.bench.report import new_table, plain_console
from ferry.bench.sweep.grid import Grid, Point

_TITLES = {names.DISPATCH: "Dispatch", names.COMBINE: "Combine", names.ROUND_TRIP_CAST: "Decoding round trip"}


@dataclasses.dataclass(frozen=True)
class _Cell:
    ours: Point
    theirs: Point | None

    @property
    def ratio(self) -> float | None:
        return self.theirs.microseconds / self.ours.microseconds if self.theirs else None

    def __str__(self) -> str:
        wrong = [f" {each.library} WRONG" for each in (self.ours, self.theirs) if each and not each.correct]
        return f"{self.ours.microseconds:,.0f}" + (f" {self.ratio:.2f}x" if self.ratio else "") + "".join(wrong)


def _series(points: list[Point], call: str) -> Iterator[tuple[tuple[int, int, str], list[_Cell]]]:
    """For each size of group, hidden size and routing, a cell for each batch."""

    def shape(point: Point) -> tuple[int, int, str]:
        return point.ranks, point.hidden, point.routing

    lines = [each for each in points if each.call == call]
    theirs = {(shape(each), each.tokens): each for each in lines if each.library == names.DEEP_EP}
    for key, ours in itertools.groupby((each for each in lines if each.library == names.FERRY), shape):
        yield key, [_Cell(each, theirs.get((key, each.tokens))) for each in ours]


def print_tables(grid: Grid, hardware: str, points: list[Point], notes: list[str]) -> None:
    console = plain_console()
    if not console.is_terminal:
        console.width = 40 + 30 * len(grid.tokens)
    console.print(
        f"On {hardware}: Ferry's microseconds" + (f", and {names.DEEP_EP}'s time over that" * bool(grid.peer))
    )
    for call, title in _TITLES.items():
        series = list(_series(points, call))
        if not series:
            continue
        table = new_table(["ranks", "hidden", "routing"], (f"{cell.ours.tokens:,}" for cell in series[0][1]))
        for key, cells in series:
            table.add_row(*map(str, (*key, *cells)))
        console.print(f"{title}, by tokens a rank", table)
        if ratios := [cell.ratio for _, cells in series for cell in cells if cell.ratio]:
            slower = sum(ratio < 1 for ratio in ratios)
            console.print(f"Slower in {slower} of {len(ratios)}; from {min(ratios):.2f}x to {max(ratios):.2f}x.\n")
    for note in notes:
        console.print(note)


def plot(grid: Grid, hardware: str, points: list[Point], path: Path) -> None:
    """Ratios if there is a baseline, and times if not."""
    calls = [call for call in _TITLES if any(each.call == call for each in points)]
    what = f"{names.DEEP_EP}'s time over Ferry's" if grid.peer else "Ferry's microseconds"
    figure = new_figure(f"{what}, on {hardware}", 1 + 3.3 * len(calls), 1.2 + 2.4 * len(grid.ranks))
    panels = figure.subplots(len(grid.ranks), len(calls), squeeze=False, sharex="col", sharey=True)
    legend = {}
    for column, call in enumerate(calls):
        for (ranks, hidden, routing), cells in _series(points, call):
            drawn = {cell.ours.tokens: cell.ratio if grid.peer else cell.ours.microseconds for cell in cells}
            if all(drawn.values()):
                style = f"C{grid.hidden.index(hidden) % 10}.{('-', '--', ':')[grid.routings.index(routing)]}"
                axes = panels[grid.ranks.index(ranks), column]
                legend[f"hidden {hidden}, {routing}"], *_ = axes.plot(drawn.keys(), drawn.values(), style, linewidth=1)
        for ranks, axes in zip(grid.ranks, panels[:, column], strict=True):
            axes.set_title(f"{_TITLES[call]}, {ranks} ranks", fontsize=9)
            axes.set_xscale("log")
            if grid.peer:
                axes.axhline(1, color="black", linewidth=0.8)
            else:
                axes.set_yscale("log")
        panels[-1, column].set_xlabel("Tokens a rank")
    figure.legend(
        legend.values(), legend, loc="outside lower center", ncols=min(len(legend), 5) or 1, frameon=False, fontsize=8
    )
    save_figure(figure, path)
