"""One rank of the benchmark. Rank 0 reports progress and writes the measurements."""

import dataclasses
import functools
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import ferry
from ferry._hardware import Cpu, hardware_for
from ferry.bench import decode_trials
from ferry.bench import settings as names
from ferry.bench.ferry_trials import ferry_trials
from ferry.bench.replay import Replay
from ferry.bench.settings import Api, Measurement, Settings
from ferry.bench.trial import Trial
from ferry.bench.workload import Workload
from ferry.network import describe_network

_WARM_UP_CALLS = 3
_TUNING_CALLS = 7
_HOST_CALLS = 40

# Gives the workload for a number of tokens and a layout; with `placed=True`, under the user's placement.
Workloads = Callable[..., Workload]


class Judge:
    """Times and checks trials, the same way for every library."""

    def __init__(self, work: Workload, group: ferry.Group) -> None:
        self._work, self._group = work, group
        self._floors: dict[str, float] = {names.BARRIER: 0.0}

    def measure(self, trial: Trial) -> Measurement:
        host_microseconds = self._host_time(trial.run) if self._work.settings.device == "cuda" else None
        network = "".join(describe_network(trial.exchange.network)) if trial.exchange else ""
        network_bytes = self._network_bytes(trial.run, trial.exchange) if trial.exchange and network else None
        if trial.variants:
            medians = {
                name: np.median(self.slowest(run, _TUNING_CALLS)) / trial.repeats.get(name, 1)
                for name, run in trial.variants.items()
            }
            trial.chosen = min(medians, key=lambda name: medians[name])
            trial.run = trial.variants[trial.chosen]
        times = self.slowest(trial.run, self._work.settings.iterations) / trial.repeats.get(trial.chosen, 1)
        p10, median, p90 = np.percentile(times, [10, 50, 90]).tolist()
        return Measurement(
            call=trial.call,
            library=trial.library,
            tokens=self._work.tokens,
            sms=trial.sms,
            microseconds=median,
            microseconds_p10=p10,
            microseconds_p90=p90,
            correct=bool(self._gather([trial.is_right(trial.run())]).all()),
            floor_microseconds=self._floor(trial.call),
            bytes_crossed=self._work.bytes_crossed(trial.call) if trial.bytes_crossed is None else trial.bytes_crossed,
            window_bytes=trial.window_bytes,
            detail=trial.chosen,
            host_microseconds=host_microseconds,
            network_bytes=network_bytes,
            network=network,
            rank_slots=self._work.rank_slots.tolist(),
        )

    def _network_bytes(self, run: Callable[[], object], ep: ferry.Exchange) -> int:
        before = ep.network.bytes_sent
        run()
        ep.check()
        return sum(map(int, self._group.all_gather(str(ep.network.bytes_sent - before).encode())))

    def _host_time(self, run: Callable[[], object]) -> float:
        """Too few calls to fill the GPU's queue, so only one that needs a count waits for the device."""
        times = Cpu().time_each(run, _WARM_UP_CALLS + _HOST_CALLS)[_WARM_UP_CALLS:]
        return float(self._gather([np.median(times)]).max())

    def slowest(self, run: Callable[[], object], count: int) -> Any:
        """For each of `count` calls, the time of the rank that took longest. The calls keep the ranks in step."""
        return self._gather(self._work.hardware.time_each(run, _WARM_UP_CALLS + count)[_WARM_UP_CALLS:]).max(0)

    def _floor(self, call: str) -> float:
        if call not in self._floors:
            self._floors[call] = self._measure_floor(self._work.least_bytes(call))
        return self._floors[call]

    def _measure_floor(self, traffic: int) -> float:
        """The time of a plain copy, by all ranks at once, that reads and writes as much as a call must."""
        work = self._work
        values = traffic // 4  # each is two bytes, read and written
        pattern = work.x.reshape(-1)
        source = work.xp.tile(pattern, (values // len(pattern) + 1,))[:values]
        target = work.xp.empty_like(source)

        def copy() -> None:
            target[...] = source

        runs = work.hardware.replayable(copy) if work.settings.decode else {1: copy}
        repeats, run = max(runs), runs[max(runs)]
        # Nothing keeps copying ranks in step, so the measure is the mean of the one that ends last.
        work.hardware.time_each(run, _WARM_UP_CALLS)
        self._gather([0])
        times = self._gather(work.hardware.time_each(run, max(work.settings.iterations, 20)))
        return float(times.mean(1).max()) / repeats

    def _gather(self, values: list[Any]) -> Any:
        blobs = self._group.all_gather(np.array(values, np.float32).tobytes())
        return np.stack([np.frombuffer(blob, np.float32) for blob in blobs])


def _bulk_trials(work: Workload, group: ferry.Group, library: str) -> Iterator[Trial]:
    if library in (names.FERRY, names.FERRY_PLACED):
        return ferry_trials(work, group)
    if library == names.PEER:
        from ferry.bench.peer_trials import peer_trials

        return peer_trials(work, str(work.settings.peer))
    from ferry.bench.baseline_trials import baseline_trials

    return baseline_trials(work, library)


def _decode_trials(
    workload: Workloads, settings: Settings, group: ferry.Group, library: str
) -> Iterator[tuple[Workload, Trial]]:
    if library == names.PEER:
        from ferry.bench.peer_decode_trials import open_buffer, peer_decode_trials

        buffer, size = open_buffer(settings)
        for work in (workload(tokens, "padded") for tokens in settings.batches):
            yield from ((work, trial) for trial in peer_decode_trials(work, buffer, size))
        buffer.destroy()
        return
    placed = library == names.FERRY_PLACED
    lines = [line for line in decode_trials.LAYOUTS if (line == names.FERRY_PLACED) == placed]
    first = workload(settings.batches[0], "padded")
    with decode_trials.open_exchange(first, group) as ep:
        if not placed:
            yield first, decode_trials.barrier_trial(first, ep)
        for tokens, sms, line in itertools.product(settings.batches, settings.budgets, lines):
            work = workload(tokens, decode_trials.LAYOUTS[line])
            yield from ((work, trial) for trial in decode_trials.ferry_decode_trials(work, ep, line, sms))


def _trials(
    workload: Workloads, settings: Settings, group: ferry.Group, library: str
) -> Iterator[tuple[Workload, Trial]]:
    if library == names.FERRY_PLACED:
        workload = functools.partial(workload, placed=True)
    if library == names.PEER and settings.api != Api.BUFFER:
        from ferry.bench.peer_later_trials import later_peer_trials

        for work in (workload(tokens, "expert" if settings.decode else settings.layout) for tokens in settings.batches):
            yield from ((work, trial) for trial in later_peer_trials(work))
        return
    if settings.decode:
        yield from _decode_trials(workload, settings, group, library)
        return
    for work in (workload(tokens, settings.layout) for tokens in settings.batches):
        yield from ((work, trial) for trial in _bulk_trials(work, group, library))


def main(settings: Settings, libraries: list[str], results: Path, replay: Replay | None = None) -> None:
    group = ferry.Group.from_env()
    hardware = hardware_for(settings.device, group.rank)
    workload = functools.cache(functools.partial(Workload, settings, replay or Replay(), hardware, group.rank))
    judge = functools.cache(functools.partial(Judge, group=group))
    for library in libraries:
        for work, trial in _trials(workload, settings, group, library):
            measured = judge(work).measure(trial)
            if group.rank == 0:
                on_sms = f" on {trial.sms} SMs" if trial.sms else ""
                what = f"{trial.call}, {work.tokens} tokens, {measured.microseconds:,.0f} us"
                print(f"{trial.library}{on_sms}: {what}", file=sys.stderr)
                with results.open("a") as file:
                    print(json.dumps(dataclasses.asdict(measured)), file=file)


if __name__ == "__main__":
    main(Settings(**json.loads(sys.argv[1])), sys.argv[4:], Path(sys.argv[2]), Replay.load(Path(sys.argv[3])))
