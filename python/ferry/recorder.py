"""Reads the flight recorders of running exchanges, and writes them as a timeline."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from ferry import _native
from ferry.errors import ResourceError

# See include/ferry/inspection.h for the fields.
Report: TypeAlias = dict[str, Any]

_TRACKS = {"calls": 1, "steps": 2}


def find_exchanges(pid: int | None = None, name: str | None = None) -> list[Report]:
    """Those that this user's processes on this host hold: all, or of one process, or with a name that starts so."""
    return [each for each in _native.inspect_exchanges(pid or 0) if each["name"].startswith(name or "")]


def write_trace(exchanges: list[Report], path: str | os.PathLike[str]) -> None:
    """In the Trace Event Format, which Perfetto opens."""
    ranks = [(exchange["name"], rank) for exchange in exchanges for rank in exchange["ranks"]]
    now = time.monotonic_ns()
    events = [event for track, (name, rank) in enumerate(ranks, 1) for event in _events_of(name, rank, track, now)]
    try:
        Path(path).write_text(json.dumps({"traceEvents": events, "metadata": {"ferry_trace_version": 1}}))
    except OSError as error:
        raise ResourceError(f"cannot write {os.fspath(path)}: {error.strerror}; give another path") from error


def _events_of(exchange: str, rank: Report, process: int, now: int) -> Iterator[Report]:
    title = f"{exchange} rank {rank['rank']} (pid {rank['pid']} on {rank['host']}): {rank['state']}"
    yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}}
    yield {"ph": "M", "name": "process_sort_index", "pid": process, "args": {"sort_index": process}}
    for kind, track in _TRACKS.items():
        place = {"pid": process, "tid": len(_TRACKS) * process + track}
        label = "calls" if kind == "calls" else f"steps ({rank['device']})"
        yield {"ph": "M", "name": "thread_name", **place, "args": {"name": label}}
        for event in rank[kind]:
            facts = {key: value for key, value in event.items() if value and key not in ("name", "begin", "end")}
            if not event["end"]:
                facts["unfinished"] = True
            span = {"ts": event["begin"] / 1000, "dur": ((event["end"] or now) - event["begin"]) / 1000}
            yield {"ph": "X", "name": event["name"], "cat": kind, **place, **span, "args": facts}
    if rank["waiting_in"]:
        facts = {"number": rank["waiting_in"], "waits_for": rank["waits_for"]}
        yield {"ph": "i", "name": f"waiting in {rank['waiting_step']}", **place, "ts": now / 1000, "args": facts}
