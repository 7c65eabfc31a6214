"""One rank of the benchmark. Rank 0 reports progress and writes the measurements."""

import dataclasses
import functools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import ferry
from ferry._hardware import hardware_for
from ferry.bench import settings as names
from ferry.bench.ferry_trials import ferry_trials
from ferry.bench.settings import Measurement, Settings
from ferry.bench.trial import Trial
from ferry.bench.workload import Workload

_WARM_UP_CALLS = 3
_TUNING_CALLS = 7


class Judge:
    """Times and checks trials, the same way for every library."""

    def __init__(self, work: Workload, group: ferry.Group) -> None:
        self._work, self._group = work, group
        self._floor = functools.cache(self._measure_floor)

    def measure(self, trial: Trial) -> Measurement:
        if trial.variants:
            medians = {name: np.median(self.slowest(run, _TUNING_CALLS)) for name, run in trial.variants.items()}
            trial.chosen = min(medians, key=lambda name: medians[name])
            trial.run = trial.variants[trial.chosen]
        p10, median, p90 = np.percentile(self.slowest(trial.run, self._work.settings.iterations), [10, 50, 90]).tolist()
        correct = bool(self._gather([trial.is_right(trial.run())]).all())
        floor = self._floor(self._work.row_bytes(trial.call))
        crossed = self._work.bytes_crossed(trial.call)
        return Measurement(
            trial.call, trial.library, trial.sms, median, p10, p90, floor, crossed, correct, trial.chosen
        )

    def slowest(self, run: Callable[[], object], count: int) -> Any:
        """For each of `count` calls, the time of the rank that took longest. The calls keep the ranks in step."""
        return self._gather(self._work.hardware.time_each(run, _WARM_UP_CALLS + count)[_WARM_UP_CALLS:]).max(0)

    def _measure_floor(self, row_bytes: int) -> float:
        """The time of a plain copy, by all ranks at once, that reads and writes as much as a call must."""
        work = self._work
        values = (work.settings.tokens + work.num_rows) * row_bytes // 4  # each is two bytes, read and written
        pattern = work.x.reshape(-1)
        source = work.xp.tile(pattern, (values // len(pattern) + 1,))[:values]
        target = work.xp.empty_like(source)

        def copy() -> None:
            target[...] = source

        # Nothing keeps copying ranks in step, so the measure is the mean of the one that ends last.
        work.hardware.time_each(copy, _WARM_UP_CALLS)
        self._gather([0])
        return float(self._gather(work.hardware.time_each(copy, max(work.settings.iterations, 20))).mean(1).max())

    def _gather(self, values: list[Any]) -> Any:
        blobs = self._group.all_gather(np.array(values, np.float32).tobytes())
        return np.stack([np.frombuffer(blob, np.float32) for blob in blobs])


def _trials(work: Workload, group: ferry.Group, library: str) -> Iterator[Trial]:
    if library == names.FERRY:
        return ferry_trials(work, group)
    if library == names.PEER:
        from ferry.bench.peer_trials import peer_trials

        return peer_trials(work, str(work.settings.peer))
    from ferry.bench.baseline_trials import baseline_trials

    return baseline_trials(work, library)


def main(settings: Settings, libraries: list[str], results: Path) -> None:
    group = ferry.Group.from_env()
    work = Workload(settings, hardware_for(settings.device, group.rank), group.rank)
    judge = Judge(work, group)
    for library in libraries:
        for trial in _trials(work, group, library):
            measured = judge.measure(trial)
            if group.rank == 0:
                on_sms = f" on {trial.sms} SMs" if trial.sms else ""
                print(f"{trial.library}{on_sms}: {trial.call}, {measured.microseconds:,.0f} us", file=sys.stderr)
                with results.open("a") as file:
                    print(json.dumps(dataclasses.asdict(measured)), file=file)


if __name__ == "__main__":
    main(Settings(**json.loads(sys.argv[1])), sys.argv[3:], Path(sys.argv[2]))
