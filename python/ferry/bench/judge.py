"""Times and checks trials, the same way for every library."""

from collections.abc import Callable

import numpy as np

import ferry
from ferry._hardware import Cpu
from ferry.bench import settings as names
from ferry.bench.settings import Measurement
from ferry.bench.timer import Timer
from ferry.bench.trial import Trial
from ferry.bench.workload import Workload
from ferry.network import describe_network

_WARM_UP_CALLS = 3
_TUNING_CALLS = 7
_HOST_CALLS = 40
_FLOOR_ROUNDS_ON_CPUS = 3


class Judge:
    def __init__(self, work: Workload, group: ferry.Group) -> None:
        self._work, self._group = work, group
        self._timer = Timer(work.hardware, group, _WARM_UP_CALLS)
        self._floors: dict[str, float] = {names.BARRIER: 0.0}

    def measure(self, trial: Trial) -> Measurement:
        host_microseconds = self._host_time(trial.run) if self._work.settings.device == "cuda" else None
        network = "".join(describe_network(trial.exchange.network)) if trial.exchange else ""
        network_bytes = self._network_bytes(trial.run, trial.exchange) if trial.exchange and network else None
        if self._work.settings.decode:
            self._timer.put_in_graphs(trial)
        times = self._timer.time(trial, _TUNING_CALLS, self._work.settings.iterations)
        p10, median, p90 = np.percentile(times, [10, 50, 90]).tolist()
        beside_gemm = None
        if self._work.settings.beside_gemm and trial.call == names.ROUND_TRIP:
            from ferry.bench.gemm import time_beside_gemm

            beside_gemm = time_beside_gemm(
                trial.run, median, self._timer, self._group.rank, self._work.settings.iterations
            )
        return Measurement(
            call=trial.call,
            library=trial.library,
            tokens=self._work.tokens,
            sms=trial.sms,
            microseconds=median,
            microseconds_p10=p10,
            microseconds_p90=p90,
            correct=self._timer.is_right(trial),
            floor_microseconds=self._floor(trial.call),
            bytes_crossed=self._work.bytes_crossed(trial.call) if trial.bytes_crossed is None else trial.bytes_crossed,
            window_bytes=trial.window_bytes,
            detail=trial.chosen,
            host_microseconds=host_microseconds,
            network_bytes=network_bytes,
            network=network,
            rank_slots=self._work.rank_slots.tolist(),
            beside_gemm=beside_gemm,
        )

    def _network_bytes(self, run: Callable[[], object], ep: ferry.Exchange) -> int:
        before = ep.network.bytes_sent
        run()
        ep.check()
        return sum(map(int, self._group.all_gather(str(ep.network.bytes_sent - before).encode())))

    def _host_time(self, run: Callable[[], object]) -> float:
        """Too few calls to fill the GPU's queue, so only one that needs a count waits for the device."""
        times = Cpu().time_each(run, _WARM_UP_CALLS + _HOST_CALLS)[_WARM_UP_CALLS:]
        return float(self._timer.gather([np.median(times)]).max())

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
        work.hardware.time_each(run, _WARM_UP_CALLS)
        self._timer.gather([0])
        # One stall of the host would raise a mean, and flatter every line.
        rounds = _FLOOR_ROUNDS_ON_CPUS if work.settings.device == "cpu" else 1
        return min(self._mean_time(run) for _ in range(rounds)) / repeats

    def _mean_time(self, run: Callable[[], object]) -> float:
        """Nothing keeps copying ranks in step, so this is the mean of the one that ends last."""
        times = self._work.hardware.time_each(run, max(self._work.settings.iterations, 20))
        return float(self._timer.gather(times).mean(1).max())
