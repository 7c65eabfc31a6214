"""One rank of any benchmark: times and checks calls that all ranks make together."""

import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

import ferry
from ferry._hardware import hardware_for
from ferry.bench.case import Case, Run

_Result = TypeVar("_Result")


class Driver:
    """All ranks must call the same methods in the same order. Times are in microseconds."""

    def __init__(self, group: ferry.Group, device: str, warm_up_calls: int) -> None:
        self.group, self.device, self.warm_up_calls = group, device, warm_up_calls
        self.hardware = hardware_for(device, group.rank)

    def log(self, progress: str) -> None:
        if self.group.rank == 0:
            print(progress, file=sys.stderr)

    def gather(self, values: list[Any]) -> Any:
        """[ranks, values]"""
        blobs = self.group.all_gather(np.array(values, np.float64).tobytes())
        return np.stack([np.frombuffer(blob, np.float64) for blob in blobs])

    def barrier(self) -> None:
        """Of the hosts: a GPU may still be at work."""
        self.gather([0])

    def largest(self, value: float) -> float:
        return float(self.gather([value]).max())

    def on_all_ranks(self, holds: bool) -> bool:
        return bool(self.gather([holds]).all())

    def is_right(self, case: Case) -> bool:
        return self.on_all_ranks(case.is_right(case.run()))

    def slowest(self, run: Run, count: int) -> Any:
        """For each of `count` calls, the time of the rank that took longest. The calls keep the ranks in step."""
        return self.gather(self.hardware.time_each(run, self.warm_up_calls + count)[self.warm_up_calls :]).max(0)

    def quickest(self, variants: Mapping[str, Run], tuning_calls: int, repeats: Mapping[str, int] = {}) -> str:
        """The name of the variant whose calls take the least time. Some make the call `repeats` times."""
        return min(
            variants, key=lambda name: np.median(self.slowest(variants[name], tuning_calls)) / repeats.get(name, 1)
        )

    def time(self, case: Case, count: int, tuning_calls: int, in_graph: bool = False) -> Any:
        """Chooses the case's quickest variant, and times that afresh."""
        repeats = {}
        if in_graph:
            for length, run in self.hardware.replayable(case.run).items():
                name = f"{length} in a row"
                case.variants[name], repeats[name] = run, length
        if case.variants:
            case.chosen = self.quickest(case.variants, tuning_calls, repeats)
            case.run = case.variants[case.chosen]
        return self.slowest(case.run, count) / repeats.get(case.chosen, 1)

    def wall_time(self, run: Callable[[], _Result]) -> tuple[float, _Result]:
        """This rank's time from a barrier until its device is idle, and the result."""
        self.hardware.synchronize()
        self.barrier()
        start = time.perf_counter()
        result = run()
        self.hardware.synchronize()
        return 1e6 * (time.perf_counter() - start), result

    def medians(self, times: Mapping[str, list[float]]) -> dict[str, float]:
        """For each name, given this rank's time of each run: the median over runs of the slowest rank."""
        return {name: float(np.median(self.gather(each).max(0))) for name, each in times.items()}


def in_turns(runs: Mapping[str, Run], time_one: Callable[[Run], float], count: int) -> dict[str, list[float]]:
    """`count` times for each of the runs. They take turns, because a GPU's clock falls as it warms."""
    turns = [{name: time_one(run) for name, run in runs.items()} for _ in range(count)]
    return {name: [turn[name] for turn in turns] for name in runs}
