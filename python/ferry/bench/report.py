"""The benchmark's table and its JSON."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

import ferry
from ferry.bench import settings as names
from ferry.bench.settings import Measurement, Settings, Setup

FORMAT_VERSION = 1


def plain_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 140
    return console


def new_table(labels: Iterable[str], figures: Iterable[str]) -> Table:
    """Given the headings of the columns that align left, and of those that align right."""
    table = Table(*labels, box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in figures:
        table.add_column(heading, justify="right")
    return table


def versioned_json(hardware: str, notes: list[str], **parts: Any) -> str:
    """Dataclasses among the `parts` become objects."""
    report = {"version": FORMAT_VERSION, "ferry": ferry.__version__, "hardware": hardware, **parts, "notes": notes}
    return json.dumps(report, indent=2, default=dataclasses.asdict)


def in_order(measurements: list[Measurement]) -> list[Measurement]:
    return sorted(measurements, key=lambda each: (names.CALLS.index(each.call), names.LIBRARIES.index(each.library)))


def _table(settings: Settings, measurements: list[Measurement]) -> Table:
    has_peers = any(each.library in names.PEERS for each in measurements)
    on_gpu, in_focus = settings.device == "cuda", settings.setup == Setup.FOCUS
    spans_nodes = any(each.network for each in measurements)
    headings = ["us", *["host us"] * on_gpu, "floor us", "MB crossed", *["network MB"] * spans_nodes]
    headings += [*["GB/s"] * in_focus, *["vs best peer"] * has_peers, "checked"]
    table = new_table(["call", "library"], ["SMs"] * bool(settings.sms) + headings)

    digits = 1 if settings.decode else 0
    ordered = sorted(in_order(measurements), key=lambda each: -(each.sms or 0))
    for (sms, call), grouped in itertools.groupby(ordered, lambda each: (each.sms, each.call)):
        lines = list(grouped)
        theirs = min((each.microseconds for each in lines if each.library in names.PEERS and each.correct), default=0)
        for each in lines:
            cells = [call if each is lines[0] else "", each.library, *([str(sms)] if sms else [])]
            cells += [
                f"{each.microseconds:,.{digits}f}",
                *[f"{each.host_microseconds or 0:,.0f}"] * on_gpu,
                f"{each.floor_microseconds:,.{digits}f}",
                f"{each.bytes_crossed / 1e6:,.1f}",
                *["" if each.network_bytes is None else f"{each.network_bytes / 1e6:,.1f}"] * spans_nodes,
                # In focus, all bytes cross to or from rank 0, and about half go each way.
                *[f"{each.bytes_crossed / 2e3 / each.microseconds:,.{0 if on_gpu else 1}f}"] * in_focus,
            ]
            if has_peers:
                cells.append(f"{theirs / each.microseconds:.2f}x" if theirs else "")
            table.add_row(*cells, "ok" if each.correct else "WRONG", end_section=each is lines[-1])
    return table


def _decode_notes(settings: Settings, measurements: list[Measurement]) -> Iterator[str]:
    if settings.device == "cuda":
        yield "Every call ran inside a CUDA graph."
    for each in measurements:
        if each.call == names.BARRIER:
            yield f"The latency floor, an exchange of signals and no rows, is {each.microseconds:.1f} us."
    windows = {each.library: each.window_bytes for each in measurements if each.window_bytes}
    for library in (names.FERRY, names.DEEP_EP):
        if library in windows:
            size = f"{windows[library] / 1e6:,.0f} MB"
            yield f"{library} holds {size} a rank for up to {settings.max_tokens} tokens, any arena aside."


def describe_batches(settings: Settings, tokens: int) -> str:
    file = settings.loads or settings.recording
    routing = f"{settings.routing} routing"
    if file:
        layer = "" if settings.layer is None else f", layer {settings.layer}"
        routing = f"the {'loads' if settings.loads else 'routing'} of {Path(file).name}{layer}"
    return (
        f"Batches of {tokens} a rank, hidden {settings.hidden}, top-{settings.topk} of {settings.experts}, "
        f"{routing}, {settings.layout} layout and BF16 unless stated"
    )


def _balance_notes(settings: Settings, measurements: list[Measurement]) -> Iterator[str]:
    for tokens in settings.batches:
        slots = {each.library: each.rank_slots for each in measurements if each.tokens == tokens}
        peaks = [
            f"{max(counts) * len(counts) / sum(counts):.2f} times the mean {how}"
            for library, how in ((names.FERRY, "in blocks"), (names.FERRY_PLACED, "when placed"))
            if (counts := slots.get(library)) and any(counts)
        ]
        if peaks:
            yield f"In batches of {tokens}, the busiest rank's experts get {', and '.join(peaks)}."
    if settings.placement:
        yield f"Only the placed lines use {settings.placement}. No experts run here, so their gain is not in the times."


def _gemm_notes(measurements: list[Measurement]) -> Iterator[str]:
    for each in measurements:
        if times := each.beside_gemm:
            yield (
                f"{each.library}, {each.tokens} tokens, {each.sms} SMs: a round trip slows {times['alone']:,.0f} us of "
                f"products by {times['slowed_by']:,.0f}; both end {times['both_later_by']:,.0f} later."
            )


def print_table(settings: Settings, hardware: str, measurements: list[Measurement], notes: list[str]) -> None:
    console = plain_console()
    console.print(f"{settings.ranks} ranks on {hardware}")
    for tokens in settings.batches:
        console.print(describe_batches(settings, tokens))
        console.print(
            _table(settings, [each for each in measurements if each.tokens == tokens and each.call != names.BARRIER])
        )
    console.print(f"Times are the median of {settings.iterations} runs of whole calls, on the slowest rank of each.")
    console.print("The floor is a plain copy that reads each input and writes each output once.")
    if settings.device == "cuda":
        console.print("The host's time is until a call outside a graph returns, with any wait for the counts.")
    if settings.setup == Setup.FOCUS:
        console.print("Only rank 0 had a full batch. GB/s is what crossed to it or from it, in the mean of the two.")
    if settings.decode:
        notes = [*_decode_notes(settings, measurements), *notes]
    if settings.loads or settings.recording or settings.placement:
        notes = [*_balance_notes(settings, measurements), *notes]
    for note in (*_gemm_notes(measurements), *notes):
        console.print(note)
