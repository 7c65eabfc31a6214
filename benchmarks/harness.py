"""One rank of a benchmark that `ferry run` has started."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich import box
from rich.table import Table

import ferry
from ferry._hardware import DeviceChoice, choose_device, describe, hardware_for
from ferry.bench.replay import Replay
from ferry.bench.report import plain_console
from ferry.bench.settings import DECODE_SHAPE, PRESET_SHAPES, Layout, Preset, Routing, Settings
from ferry.bench.timer import Timer
from ferry.bench.trial import Trial
from ferry.bench.workload import Workload
from ferry.cli.bench_options import peer_folder, sharing_notes

Peer = Annotated[Path, typer.Option(exists=True, file_okay=False, help="A folder with a deep_ep package.")]
Device = Annotated[DeviceChoice, typer.Option(help="By default GPUs, where there are some.")]
Tokens = Annotated[int, typer.Option(min=1, help="On each rank.")]
Hidden = Annotated[int, typer.Option(min=1, help="The rows' width.")]
Iterations = Annotated[int, typer.Option(min=1, help="Timed runs for each figure.")]

SMS = 16
TOPK = 8
_WARM_UP_CALLS = 2
_TUNING_CALLS = 7
_TOLERANCE = 0.02  # of the norm: several BF16 roundings, or LogFMT's


def torch_inputs(work: Workload) -> list[Any]:
    """The rows, ids and weights."""
    return [work.hardware.to_torch(each) for each in (work.x, work.ids, work.weights)]


class Harness:
    def __init__(self, device: DeviceChoice, peer: Path | None = None) -> None:
        self.peer, self._device = peer_folder(peer) if peer else "", choose_device(device)
        self.group = ferry.Group.from_env()
        self.hardware = hardware_for(self._device, self.group.rank)
        self.timer = Timer(self.hardware, self.group, _WARM_UP_CALLS)
        self._wrong: list[str] = []

    def workload(self, tokens: int, hidden: int, decode: bool = False) -> Workload:
        """The inputs of `ferry bench`."""
        settings = Settings(
            device=self._device,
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
            peer=self.peer,
        )
        return Workload(settings, Replay(), self.hardware, self.group.rank, tokens, settings.layout)

    def finish_work(self) -> None:
        if self._device == "cuda":
            self.hardware.xp.cuda.synchronize()

    def line_up(self) -> None:
        self.finish_work()
        self.timer.gather([0])

    def microseconds(self, run: Callable[[], Any], iterations: int, in_graph: bool = False) -> float:
        """Timed as `ferry bench` times a call."""
        trial = Trial("", "", run, bool)
        if in_graph:
            self.timer.put_in_graphs(trial)
        return float(np.median(self.timer.time(trial, _TUNING_CALLS, iterations)))

    def quickest(self, variants: dict[str, Callable[[], Any]]) -> str:
        return self.timer.quickest(Trial("", "", bool, bool, variants=variants), _TUNING_CALLS)

    def compare(self, what: str, got: Any, expected: Any) -> None:
        """A difference on any rank makes `report` fail."""
        is_near = (got.float() - expected.float()).norm() <= _TOLERANCE * expected.float().norm()
        if not self.timer.gather([bool(is_near)]).all():
            self._wrong.append(what)

    def report(self, title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        table = Table(headings[0], box=box.SIMPLE_HEAD, pad_edge=False)
        for heading in headings[1:]:
            table.add_column(heading, justify="right")
        for row in rows:
            table.add_row(*row)
        if self.group.rank > 0:
            return
        console, ranks = plain_console(), self.group.size
        console.print(f"{ranks} ranks on {describe(self._device, ranks)}", title, table, sep="\n")
        for note in (*sharing_notes(ranks, self._device == "cuda"), *(f"WRONG: {what}" for what in self._wrong)):
            console.print(note)
        raise typer.Exit(1 if self._wrong else 0)
