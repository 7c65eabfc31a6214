"""What the scripts add to the driver of `ferry bench`: their options, inputs and table."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import ferry
from ferry._hardware import DeviceChoice, choose_device, describe
from ferry.bench.driver import Driver
from ferry.bench.replay import Replay
from ferry.bench.report import new_table, plain_console
from ferry.bench.settings import DECODE_SHAPE, PRESET_SHAPES, Layout, Preset, Routing, Settings
from ferry.bench.workload import Workload
from ferry.cli.bench_options import baseline_folder, sharing_notes

Baseline = Annotated[Path, typer.Option(exists=True, file_okay=False, help="A folder with a deep_ep package.")]
Tokens = Annotated[int, typer.Option(min=1, help="On each rank.")]
Hidden = Annotated[int, typer.Option(min=1, help="The rows' width.")]
Iterations = Annotated[int, typer.Option(min=1, help="Timed runs for each figure.")]

SMS = 16
TOPK = 8
TUNING_CALLS = 7
_WARM_UP_CALLS = 2
TOLERANCE = 0.02  # of the norm: several BF16 roundings, or LogFMT's


class Harness(Driver):
    """One rank of a script that `ferry run` has started."""

    def __init__(self, device: DeviceChoice, baseline: Path | None = None) -> None:
        self.baseline, chosen = baseline_folder(baseline) if baseline else "", choose_device(device)
        super().__init__(ferry.Group.from_env(), chosen, _WARM_UP_CALLS)
        self._wrong: list[str] = []

    def workload(self, tokens: int, hidden: int, decode: bool = False) -> Workload:
        """The inputs of `ferry bench`."""
        settings = Settings(
            device=self.device,
            ranks=self.group.size,
            batches=[tokens],
            decode=decode,
            hidden=hidden,
            experts=(DECODE_SHAPE if decode else PRESET_SHAPES[Preset.DEEPSEEK_V3])[1],
            topk=TOPK,
            routing=Routing.UNIFORM.value,
            layout="padded" if decode else Layout.RANK.value,
            sms=[SMS],
            iterations=1,
            seed=0,
            baselines=[],
            peer=self.baseline,
        )
        return Workload(self, settings, Replay(), tokens, settings.layout)

    def compare(self, what: str, got: Any, expected: Any, tolerance: float = TOLERANCE) -> None:
        """A difference on any rank makes `report` fail."""
        is_near = (got.float() - expected.float()).norm() <= tolerance * expected.float().norm()
        if not self.on_all_ranks(bool(is_near)):
            self._wrong.append(what)

    def report(self, title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        table = new_table(headings[:1], headings[1:])
        for row in rows:
            table.add_row(*row)
        if self.group.rank > 0:
            return
        console, ranks = plain_console(), self.group.size
        console.print(f"{ranks} ranks on {describe(self.device, ranks)}", title, table, sep="\n")
        for note in (*sharing_notes(ranks, self.device == "cuda"), *(f"WRONG: {what}" for what in self._wrong)):
            console.print(note)
        raise typer.Exit(1 if self._wrong else 0)
