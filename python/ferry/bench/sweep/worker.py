"""One rank of a sweep. Rank 0 reports progress and writes the points."""

import dataclasses
import itertools
import json
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

import ferry
from ferry._hardware import hardware_for
from ferry.bench import decode_trials
from ferry.bench import settings as names
from ferry.bench.replay import Replay
from ferry.bench.settings import Settings
from ferry.bench.sweep.batch import Batch, ferry_trials, peer_trials
from ferry.bench.sweep.grid import Grid, Point
from ferry.bench.timer import Timer
from ferry.bench.trial import Trial
from ferry.bench.workload import Workload, choose_experts
from ferry.launch.failures import be_a_rank

# Small batches are quick, and their times scatter more, so they get more calls.
_FULL_BATCH = 4096
_MOST_EXTRA_CALLS = 8  # times as many
_TUNING_CALLS = 2
_TURNS = 5  # of a small batch's calls, so that a slow spell of the host does not fall on one library

# What DeepEP's kernels are built for. Other shapes end its process.
_PEER_RANKS = (2, 4, 8)
_PEER_HIDDEN = range(16, 8192, 16)
_PEER_DECODE_HIDDEN = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)


class Sweep:
    def __init__(self, grid: Grid, group: ferry.Group) -> None:
        self._grid, self._group = grid, group
        self._hardware = hardware_for(grid.device, group.rank)
        self._timer = Timer(self._hardware, group, warm_up_calls=1)
        self._ids = {
            routing: choose_experts(grid.settings(group.size, 1, routing), Replay(), max(grid.tokens), group.rank)
            for routing in grid.routings
        }

    def points(self) -> Iterator[Point]:
        for hidden in self._grid.hidden:
            yield from self._bulk_points(hidden)
            yield from self._decode_points(hidden)

    def _peer_runs(self, settings: Settings) -> bool:
        built_for = settings.hidden in (_PEER_DECODE_HIDDEN if settings.decode else _PEER_HIDDEN)
        return bool(settings.peer) and (settings.device == "cpu" or (built_for and settings.ranks in _PEER_RANKS))

    def _bulk_points(self, hidden: int) -> Iterator[Point]:
        grid, group = self._grid, self._group
        shapes = [grid.settings(group.size, hidden, routing) for routing in grid.routings]
        peer = None
        if self._peer_runs(shapes[0]):
            from ferry.bench.peer_trials import PeerBuffer

            peer = PeerBuffer(str(grid.peer), hidden, grid.experts, shapes[0].budgets[0])
        with ferry.Exchange(group, grid.experts, hidden, grid.topk, 0, self._hardware.device) as ep:
            for settings, tokens in itertools.product(shapes, grid.tokens):
                batch = Batch(settings, self._hardware, group.rank, self._ids[settings.routing][:tokens])
                rows = self._timer.gather(batch.rows_sent).sum(0).max()
                trials = itertools.chain(ferry_trials(batch, ep), peer_trials(batch, peer) if peer else ())
                if tokens < _FULL_BATCH:
                    yield from self._measure(list(trials), settings, tokens, rows, _TURNS)
                    continue
                for trial in trials:  # one at a time, for the memory's sake
                    yield from self._measure([trial], settings, tokens, rows)
                self._hardware.free_cache()
        if peer:
            peer.buffer.destroy()

    def _decode_points(self, hidden: int) -> Iterator[Point]:
        shapes = [self._grid.settings(self._group.size, hidden, each, decode=True) for each in self._grid.routings]
        works = [
            Workload(settings, Replay(), self._hardware, self._group.rank, tokens, "padded")
            for settings in shapes
            for tokens in settings.batches
        ]
        if not works:
            return
        with decode_trials.open_exchange(works[0], self._group, with_arena=False) as ep:
            for work in works:
                sms = work.settings.budgets[0]
                yield self._round_trip(work, decode_trials.ferry_decode_trials(work, ep, names.FERRY, sms))
        if self._peer_runs(shapes[0]):
            from ferry.bench.peer_decode_trials import open_buffer, peer_decode_trials

            buffer, size = open_buffer(shapes[0])
            yield from (self._round_trip(work, peer_decode_trials(work, buffer, size)) for work in works)
            buffer.destroy()

    def _round_trip(self, work: Workload, trials: Iterator[Trial]) -> Point:
        trial = next(each for each in trials if each.call == names.ROUND_TRIP_CAST)
        self._timer.put_in_graphs(trial)
        return self._measure([trial], work.settings, work.tokens, work.rank_slots.max())[0]

    def _measure(self, trials: list[Trial], settings: Settings, tokens: int, rows: int, turns: int = 1) -> list[Point]:
        extra = 1 if settings.decode else min(max(1, _FULL_BATCH // tokens), _MOST_EXTRA_CALLS)
        count = extra * settings.iterations
        times = [self._timer.time(trial, extra * _TUNING_CALLS, count).tolist() for trial in trials]
        for _ in range(turns - 1):
            for trial, own in zip(trials, times, strict=True):
                own.extend(self._timer.slowest(trial.run, count).tolist())
        return [self._point(trial, own, settings, tokens, rows) for trial, own in zip(trials, times, strict=True)]

    def _point(self, trial: Trial, times: list[float], settings: Settings, tokens: int, rows: int) -> Point:
        peak = None if settings.decode else int(self._timer.gather([self._hardware.peak_bytes(trial.run)]).max())
        return Point(
            call=trial.call,
            library=trial.library,
            ranks=settings.ranks,
            hidden=settings.hidden,
            routing=settings.routing,
            tokens=tokens,
            microseconds=statistics.median(times),
            correct=self._timer.is_right(trial),
            rows=int(rows),
            held_bytes=trial.window_bytes or 0,
            peak_bytes=peak,
        )


def main(grid: Grid, results: Path) -> None:
    group = ferry.Group.from_env()
    for hidden, points in itertools.groupby(Sweep(grid, group).points(), lambda point: point.hidden):
        if group.rank == 0:
            print(f"{group.size} ranks, hidden {hidden}", file=sys.stderr)
        for point in points:
            if group.rank == 0:
                with results.open("a") as file:
                    print(json.dumps(dataclasses.asdict(point)), file=file)


if __name__ == "__main__":
    be_a_rank(lambda: main(Grid(**json.loads(sys.argv[1])), Path(sys.argv[2])))
