"""The load on each rank, before and after."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ferry._plots import new_figure, save_figure
from ferry.balance.packing import Floats
from ferry.placement import Placement

_BAR_WIDTH = 26
_BEFORE, _AFTER = "#c9803b", "#2b6ca3"


def relative_loads(placement: Placement, loads: Floats, working: int | None = None) -> Floats:
    """Each rank's load over the mean, which is that of so many `working` ranks if some are left out."""
    by_rank = placement.rank_loads(loads)
    return by_rank / (by_rank.sum() / (working or len(by_rank))) if by_rank.any() else np.ones_like(by_rank)


@dataclass(frozen=True)
class Change:
    before: Floats  # [layers, ranks], over the mean
    after: Floats
    layer: int  # whose ranks are drawn

    def lines(self, block: str) -> Iterator[str]:
        before, after = self.before[self.layer], self.after[self.layer]
        yield f"Load on each rank{f' in layer {self.layer}' * (len(self.before) > 1)}, over the mean"
        yield from _bars("rank", before, after, block)
        if len(self.before) > 1:
            yield ""
            yield "Load on the busiest rank of each layer, over the mean"
            yield from _bars("layer", self.before.max(1), self.after.max(1), block)

    def plot(self, path: Path, title: str) -> None:
        several = len(self.before) > 1
        figure = new_figure(title, 10, 7.5 if several else 4.2)
        panels = [("Rank", f"Layer {self.layer}" * several, self.before[self.layer], self.after[self.layer])]
        panels += [("Layer", "The busiest rank of each layer", self.before.max(1), self.after.max(1))] * several
        for axes, (unit, heading, before, after) in zip(
            figure.subplots(len(panels), squeeze=False)[:, 0], panels, strict=True
        ):
            places = np.arange(len(before))
            axes.bar(places - 0.2, before, 0.4, color=_BEFORE, label=f"before: up to {before.max():.3f}")
            axes.bar(places + 0.2, after, 0.4, color=_AFTER, label=f"after: up to {after.max():.3f}")
            axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="mean")
            axes.set(xlabel=unit, ylabel="Load over the mean", title=heading, xlim=(-0.7, len(before) - 0.3))
            axes.set_ylim(0, 1.2 * max(before.max(), after.max()))
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
            axes.legend(ncols=3, loc="upper right", frameon=False)
        save_figure(figure, path)


def _bars(unit: str, before: Floats, after: Floats, block: str) -> Iterator[str]:
    scale = _BAR_WIDTH / max(before.max(), after.max())
    yield f"{unit:>5}  {'before':<{_BAR_WIDTH + 7}}  after"
    for index, pair in enumerate(zip(before.tolist(), after.tolist(), strict=True)):
        bars = (f"{value:6.3f} {block * round(value * scale):<{_BAR_WIDTH}}" for value in pair)
        yield f"{index:5}  {'  '.join(bars)}".rstrip()
