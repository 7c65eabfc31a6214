"""Reads the files that `ferry bench` replays, and checks them against its other options."""

import dataclasses
from pathlib import Path

import numpy as np

from ferry.balance import load_placements, read_loads
from ferry.balance.recordings import read_recording
from ferry.bench.replay import Replay, chances
from ferry.bench.settings import Api, Settings
from ferry.cli.files import DecimalMark, one_layer
from ferry.errors import InvalidValue


@dataclasses.dataclass(frozen=True)
class ReplayOptions:
    loads: Path | None
    recording: Path | None
    placement: Path | None
    layer: int | None
    column: str | None
    decimal: DecimalMark | None
    transpose: bool

    def read(self, experts: int | None) -> tuple[Replay, list[str]]:
        """`experts` is their number, if an option gave it."""
        if self.layer is not None and not (self.loads or self.recording or self.placement):
            raise InvalidValue("--layer chooses from a file; pass --loads, --recording or --placement too")
        if self.loads and self.recording:
            raise InvalidValue("--loads and --recording both set the routing; pass one of them")
        placement = one_layer(load_placements(self.placement), self.layer, self.placement) if self.placement else None
        if placement and experts not in (None, placement.num_experts):
            raise InvalidValue(
                f"{self.placement} is for {placement.num_experts} experts, not {experts}; drop --experts"
            )
        if self.recording:
            ids = one_layer(read_recording(self.recording, self.column), self.layer, self.recording)
            return Replay(ids=ids, placement=placement), []
        if not self.loads:
            return Replay(placement=placement), []
        read = read_loads(
            self.loads,
            experts=placement.num_experts if placement else experts,
            column=self.column,
            decimal=self.decimal and self.decimal.value,
            transpose=self.transpose,
        )
        return Replay(loads=one_layer(list(read.layers), self.layer, self.loads), placement=placement), read.notes

    def check(self, replay: Replay, settings: Settings) -> list[str]:
        """Returns a note for each way in which the replay departs from its file."""
        if replay.placement and replay.placement.ranks != settings.ranks:
            raise InvalidValue(
                f"{self.placement} is for {replay.placement.ranks} ranks, not {settings.ranks}; "
                f"run that many, or plan again with `ferry balance --ranks {settings.ranks}`"
            )
        if replay.ids is not None:
            if replay.ids.shape[1] != settings.topk:
                raise InvalidValue(
                    f"{self.recording} is top-{replay.ids.shape[1]}, not top-{settings.topk}; drop --topk"
                )
            if replay.ids.max() >= settings.experts:
                raise InvalidValue(
                    f"{self.recording} names expert {replay.ids.max()}, but there are {settings.experts}; "
                    "check --experts and --placement"
                )
            if settings.peer and (replay.most_repeats > 1 or (settings.api == Api.HYBRID and replay.ids.min() < 0)):
                raise InvalidValue(
                    f"a token in {self.recording} chooses an expert twice, or none, which this peer's API is not "
                    "timed with; drop --peer"
                )
            if len(replay.ids) < (needed := settings.ranks * max(settings.batches)):
                return [f"The recording's {len(replay.ids):,} tokens are repeated to make {needed:,}."]
        if replay.loads is not None:
            if (in_use := np.count_nonzero(replay.loads)) < settings.topk:
                raise InvalidValue(
                    f"only {in_use} experts have a load in {self.loads}, and a token chooses {settings.topk}; "
                    "pass the model's --topk"
                )
            shares = replay.loads / replay.loads.sum()
            if (chances(replay.loads, settings.topk) < 0.99 * settings.topk * shares).any():
                return [
                    f"An expert has {shares.max():.0%} of the load, but top-{settings.topk} can give it only "
                    f"{1 / settings.topk:.0%}; pass the model's --topk."
                ]
        return []


def shape_of(replay: Replay, usual_experts: int | None) -> tuple[int | None, int | None]:
    """The experts and the top-k, where the files give them. A recording may not name the last experts."""
    topk = None if replay.ids is None else replay.ids.shape[1]
    if replay.placement:
        return replay.placement.num_experts, topk
    if replay.ids is not None:
        return usual_experts or max(int(replay.ids.max()) + 1, replay.ids.shape[1]), topk
    return None if replay.loads is None else len(replay.loads), topk
