"""What `ferry sweep` measures at each point of its grid."""

import functools
import itertools
import statistics
from collections.abc import Iterator

import ferry
from ferry.bench import settings as names
from ferry.bench.case import Case
from ferry.bench.driver import Driver
from ferry.bench.libraries import ferry_decode
from ferry.bench.replay import Replay
from ferry.bench.runner import Runner
from ferry.bench.settings import Settings
from ferry.bench.sweep.batch import Batch, baseline_cases, ferry_cases
from ferry.bench.sweep.grid import Grid, Point
from ferry.bench.workload import Workload

# Small batches are quick, and their times scatter more, so they get more calls.
_FULL_BATCH = 4096
_MOST_EXTRA_CALLS = 8  # times as many
_TUNING_CALLS = 2
_TURNS = 5  # of a small batch's calls, so that a slow spell of the host does not fall on one library

# What DeepEP's kernels are built for. Other shapes end its process.
_BASELINE_RANKS = (2, 4, 8)
_BASELINE_HIDDEN = range(16, 8192, 16)
_BASELINE_DECODE_HIDDEN = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)


def run_sweep(grid: Grid) -> Runner[Point]:
    runner: Runner[Point] = Runner()
    for ranks in grid.ranks:
        runner.run(functools.partial(_points, grid), ranks, grid.device)
    return runner


def _points(grid: Grid, group: ferry.Group) -> Iterator[Point]:
    driver = Driver(group, grid.device, warm_up_calls=1)
    for hidden in grid.hidden:
        points = _bulk_points(driver, grid, hidden)
        yield next(points)  # first, so that a failure to start is the only message
        driver.log(f"{group.size} ranks, hidden {hidden}")
        yield from points
        yield from _decode_points(driver, grid, hidden)


def _baseline_runs(settings: Settings) -> bool:
    built_for = settings.hidden in (_BASELINE_DECODE_HIDDEN if settings.decode else _BASELINE_HIDDEN)
    return bool(settings.peer) and (settings.device == "cpu" or (built_for and settings.ranks in _BASELINE_RANKS))


def _bulk_points(driver: Driver, grid: Grid, hidden: int) -> Iterator[Point]:
    shapes = [grid.settings(driver.group.size, hidden, routing) for routing in grid.routings]
    baseline = None
    if _baseline_runs(shapes[0]):
        from ferry.bench.libraries.deep_ep_normal import NormalBuffer

        baseline = NormalBuffer(str(grid.peer), hidden, grid.experts, shapes[0].budgets[0])
    with ferry.Exchange(driver.group, grid.experts, hidden, grid.topk, 0, driver.hardware.device) as ep:
        for settings, tokens in itertools.product(shapes, grid.tokens):
            batch = Batch(driver, settings, tokens)
            rows = driver.gather(batch.rows_sent).sum(0).max()
            cases = itertools.chain(ferry_cases(batch, ep), baseline_cases(batch, baseline) if baseline else ())
            if tokens < _FULL_BATCH:
                yield from _measure(driver, list(cases), settings, tokens, rows, _TURNS)
                continue
            for case in cases:  # one at a time, for the memory's sake
                yield from _measure(driver, [case], settings, tokens, rows)
            driver.hardware.free_cache()
    if baseline:
        baseline.buffer.destroy()


def _decode_points(driver: Driver, grid: Grid, hidden: int) -> Iterator[Point]:
    shapes = [grid.settings(driver.group.size, hidden, routing, decode=True) for routing in grid.routings]
    works = [Workload(driver, each, Replay(), tokens, "padded") for each in shapes for tokens in each.batches]
    if not works:
        return
    with works[0].open_exchange() as ep:
        for work in works:
            yield from _round_trip(driver, work, ferry_decode.cases(work, ep, names.FERRY, work.settings.budgets[0]))
    if _baseline_runs(shapes[0]):
        from ferry.bench.libraries import deep_ep_low_latency

        buffer, size = deep_ep_low_latency.open_buffer(shapes[0])
        for work in works:
            yield from _round_trip(driver, work, deep_ep_low_latency.cases(work, buffer, size))
        buffer.destroy()


def _round_trip(driver: Driver, work: Workload, cases: Iterator[Case]) -> Iterator[Point]:
    case = next(each for each in cases if each.call == names.ROUND_TRIP_CAST)
    return _measure(driver, [case], work.settings, work.tokens, work.rank_slots.max())


def _measure(
    driver: Driver, cases: list[Case], settings: Settings, tokens: int, rows: int, turns: int = 1
) -> Iterator[Point]:
    extra = 1 if settings.decode else min(max(1, _FULL_BATCH // tokens), _MOST_EXTRA_CALLS)
    count = extra * settings.iterations
    times = [driver.time(case, count, extra * _TUNING_CALLS, settings.decode).tolist() for case in cases]
    for _ in range(turns - 1):
        for case, own in zip(cases, times, strict=True):
            own.extend(driver.slowest(case.run, count).tolist())
    for case, own in zip(cases, times, strict=True):
        yield Point(
            call=case.call,
            library=case.library,
            ranks=settings.ranks,
            hidden=settings.hidden,
            routing=settings.routing,
            tokens=tokens,
            microseconds=statistics.median(own),
            peak_bytes=None if settings.decode else int(driver.largest(driver.hardware.peak_bytes(case.run))),
            correct=driver.is_right(case),
            rows=int(rows),
            held_bytes=case.window_bytes or 0,
        )
