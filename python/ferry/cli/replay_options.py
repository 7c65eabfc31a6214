"""Reads the files that `ferry bench` replays, and checks them against its other options."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ferry.balance import read_loads, read_placements
from ferry.balance.recordings import read_recording
from ferry.bench.replay import Replay, chances
from ferry.bench.settings import Api, Settings
from ferry.errors import InvalidValue

_Layer = TypeVar("_Layer")


def read_replay(
    loads: Path | None,
    recording: Path | None,
    placement: Path | None,
    layer: int | None,
    ranks: int | None = None,
    **reading: Any,
) -> tuple[Replay, list[str]]:
    """`reading` has the options of `read_loads`. Also returns what the readers took for granted."""

    def chosen(layers: Sequence[_Layer], path: Path) -> _Layer:
        """A file of one layer serves for any."""
        if len(layers) > 1 and (layer is None or layer >= len(layers)):
            raise InvalidValue(
                f"{path} holds {len(layers)} layers; choose one with --layer, from 0 to {len(layers) - 1}"
            )
        return layers[layer or 0] if len(layers) > 1 else layers[0]

    if layer is not None and not (loads or recording or placement):
        raise InvalidValue("--layer chooses from a file; pass --loads, --recording or --placement too")
    if loads and recording:
        raise InvalidValue("--loads and --recording both set the routing; pass one of them")
    placed = placements = None
    if placement:
        placements = read_placements(placement, ranks)
        placed = chosen(placements.layers, placement)
        if (experts := reading["experts"]) not in (None, placed.num_experts):
            raise InvalidValue(f"{placement} is for {placed.num_experts} experts, not {experts}; drop --experts")
        reading["experts"] = placed.num_experts
    if not (routed := loads or recording):
        return Replay(placement=placed), []

    notes: list[str] = []
    layers: list[Any]
    ids = None
    if loads:
        read = read_loads(loads, **reading)
        layers, notes, ids = list(read.layers), read.notes, read.layer_ids
    else:
        layers = read_recording(routed, reading["column"], notes, reading.get("axes"))
    # One engine's file counts dense layers and another's does not, so --layer would pair the wrong ones.
    placed_ids = (placements and placements.layer_ids) or []
    if min(len(layers), len(placed_ids)) > 1 and (len(layers) != len(placed_ids) or ids not in (None, placed_ids)):
        raise InvalidValue(
            f"{placement} has the {len(placed_ids)} layers from {placed_ids[0]} to {placed_ids[-1]}, and {routed} has "
            "others; pass files with the same layers"
        )
    values = chosen(layers, routed)
    if recording and values.max() < 0:
        raise InvalidValue(f"no token in this layer of {recording} chose an expert; choose another with --layer")
    return Replay(values if loads else None, None if loads else values, placed), list(dict.fromkeys(notes))


def check_replay(replay: Replay, settings: Settings) -> list[str]:
    """Returns a note for each way in which the replay departs from its file."""
    if replay.placement and replay.placement.ranks != settings.ranks:
        raise InvalidValue(
            f"{settings.placement} is for {replay.placement.ranks} ranks, not {settings.ranks}; "
            f"run that many, or plan again with `ferry balance --ranks {settings.ranks}`"
        )
    if replay.ids is not None:
        if replay.ids.shape[1] != settings.topk:
            raise InvalidValue(
                f"{settings.recording} is top-{replay.ids.shape[1]}, not top-{settings.topk}; drop --topk"
            )
        if replay.ids.max() >= settings.experts:
            raise InvalidValue(
                f"{settings.recording} names expert {replay.ids.max()}, but there are {settings.experts}; "
                "check --experts and --placement"
            )
        if settings.peer and (replay.most_repeats > 1 or (settings.api == Api.HYBRID and replay.ids.min() < 0)):
            raise InvalidValue(
                f"a token in {settings.recording} chooses an expert twice, or none, which this peer's API is not "
                "timed with; drop --peer"
            )
        if len(replay.ids) < (needed := settings.ranks * max(settings.batches)):
            return [f"The recording's {len(replay.ids):,} tokens are repeated to make {needed:,}."]
    if replay.loads is not None:
        if (in_use := np.count_nonzero(replay.loads)) < settings.topk:
            raise InvalidValue(
                f"only {in_use} experts have a load in {settings.loads}, and a token chooses {settings.topk}; "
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
