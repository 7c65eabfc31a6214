"""Times calls that every rank makes together."""

from collections.abc import Callable
from typing import Any

import numpy as np

import ferry
from ferry._hardware import Cpu
from ferry.bench.trial import Trial


class Timer:
    def __init__(self, hardware: Cpu, group: ferry.Group, warm_up_calls: int) -> None:
        self._hardware, self._group, self._warm_up = hardware, group, warm_up_calls

    def gather(self, values: list[Any]) -> Any:
        """[ranks, values]"""
        blobs = self._group.all_gather(np.array(values, np.float64).tobytes())
        return np.stack([np.frombuffer(blob, np.float64) for blob in blobs])

    def slowest(self, run: Callable[[], object], count: int) -> Any:
        """For each of `count` calls, the time of the rank that took longest. The calls keep the ranks in step."""
        return self.gather(self._hardware.time_each(run, self._warm_up + count)[self._warm_up :]).max(0)

    def put_in_graphs(self, trial: Trial) -> None:
        for repeats, run in self._hardware.replayable(trial.run).items():
            name = f"{repeats} in a row"
            trial.variants[name], trial.repeats[name] = run, repeats

    def quickest(self, trial: Trial, tuning_calls: int) -> str:
        """The name of the variant whose calls take the least time."""

        def median(name: str) -> float:
            return float(np.median(self.slowest(trial.variants[name], tuning_calls)) / trial.repeats.get(name, 1))

        return min(trial.variants, key=median)

    def time(self, trial: Trial, tuning_calls: int, count: int) -> Any:
        """Chooses the trial's quickest variant, and times that afresh."""
        if trial.variants:
            trial.chosen = self.quickest(trial, tuning_calls)
            trial.run = trial.variants[trial.chosen]
        return self.slowest(trial.run, count) / trial.repeats.get(trial.chosen, 1)

    def is_right(self, trial: Trial) -> bool:
        return bool(self.gather([trial.is_right(trial.run())]).all())
