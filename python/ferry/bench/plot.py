"""The benchmark's picture: a bar for each line of the table."""

import itertools
from pathlib import Path
from typing import Any

from ferry._plots import new_figure, save_figure
from ferry.bench import settings as names
from ferry.bench.report import describe_batches, in_order
from ferry.bench.settings import Measurement, Settings

_FLOOR = "copy floor"
_OWN_COLOURS = (
    "#2b6ca3",
    "#3f9b6d",
    "#74add1",
    "#8e7cc3",
    "#a6cee3",
    "#5b4b8a",
    "#2aa5a5",
    "#8fd0a8",
    "#1d6b45",
    "#173f5f",
)
_PEER_COLOURS = ("#c9803b", "#b5483a", "#e39a8f", "#8c6d4f", "#999999", "#d6b656")
_COLOURS = dict(zip(names.LIBRARIES, (*_OWN_COLOURS, *_PEER_COLOURS), strict=True))


def plot(settings: Settings, hardware: str, measurements: list[Measurement], path: Path) -> None:
    panels: dict[tuple[int, int | None], list[Measurement]] = {}
    for each in in_order(measurements):
        if each.call != names.BARRIER:
            panels.setdefault((each.tokens, each.sms), []).append(each)
    order = [key for key in itertools.product(settings.batches, settings.budgets) if key in panels]
    heights = [1.3 + 0.21 * len(panels[key]) for key in order]
    figure = new_figure(f"{settings.ranks} ranks on {hardware}", 11, 1 + sum(heights))
    keys: dict[str, Any] = {}
    for axes, (tokens, sms) in zip(
        figure.subplots(len(order), squeeze=False, height_ratios=heights)[:, 0], order, strict=True
    ):
        title = describe_batches(settings, tokens) + (f", {sms} SMs" if sms else "")
        axes.set_title(title, fontsize=9, parse_math=False, wrap=True)
        _draw(axes, panels[tokens, sms], digits=int(settings.decode))
        keys |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    labels = [label for label in (*names.LIBRARIES, _FLOOR) if label in keys]
    figure.legend(
        [keys[label] for label in labels], labels, loc="outside lower center", ncols=min(len(keys), 6), frameon=False
    )
    save_figure(figure, path)


def _draw(axes: Any, lines: list[Measurement], digits: int) -> None:
    place, ticks = 0.0, {}
    for call, grouped in itertools.groupby(lines, lambda each: each.call):
        first = place
        for each in grouped:
            hatch = None if each.correct else "xx"
            axes.barh(place, each.microseconds, 0.9, color=_COLOURS[each.library], label=each.library, hatch=hatch)
            axes.hlines(place, each.microseconds_p10, each.microseconds_p90, color="black", linewidth=0.8)
            axes.plot(each.floor_microseconds, place, "D", color="white", mec="black", ms=4, label=_FLOOR)
            text = f"  {each.microseconds:,.{digits}f}" + ("" if each.correct else "  WRONG")
            axes.text(max(each.microseconds_p90, each.floor_microseconds), place, text, va="center", fontsize=8)
            place += 1
        ticks[call] = (first + place - 1) / 2
        place += 0.7
    axes.set_yticks(list(ticks.values()), list(ticks))
    axes.set_ylim(place - 0.7, -1)
    axes.set_xlim(0, 1.15 * max(max(each.microseconds_p90, each.floor_microseconds) for each in lines))
    axes.set_xlabel("Microseconds: the median, and a line from the 10th to the 90th percentile")
