"""What `ferry bench` measures of each case, the same way for every library."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

import ferry
from ferry._hardware import Cpu, ranks_on_a_gpu
from ferry.bench import settings as names
from ferry.bench.case import Case, Run
from ferry.bench.driver import Driver
from ferry.bench.libraries import cases_of
from ferry.bench.replay import Replay
from ferry.bench.runner import Benchmark, Runner
from ferry.bench.settings import Measurement, Settings
from ferry.bench.workload import Workload
from ferry.network import describe_network

_WARM_UP_CALLS = 3
_TUNING_CALLS = 7
_HOST_CALLS = 40
_FLOOR_ROUNDS_ON_CPUS = 3


def run_bench(settings: Settings, replay: Replay, joined: bool, own_deep_ep: str | None) -> Runner[Measurement]:
    """`own_deep_ep` is the folder of Ferry's package, if that is to be timed beside the peer's."""
    runner: Runner[Measurement] = Runner()
    launch = functools.partial(runner.run, ranks=settings.ranks, device=settings.device, nodes=settings.nodes)

    def benchmark(*libraries: str, settings: Settings = settings) -> Benchmark[Measurement]:
        return functools.partial(_measurements, settings, replay, libraries)

    together = [names.FERRY, *[names.FERRY_PLACED] * bool(replay.placement), *[names.DEEP_EP] * bool(settings.peer)]
    if joined:
        runner.run_joined(benchmark(*together, *settings.baselines))
        return runner
    launch(benchmark(*together, *(each for each in settings.baselines if each not in (names.FLASHINFER, names.MPI))))
    if own_deep_ep:  # a process can import only one package of that name
        launch(benchmark(names.FERRY_DEEP_EP, settings=dataclasses.replace(settings, peer=own_deep_ep)))
    if names.FLASHINFER in settings.baselines:
        # Its blocks spin on all SMs, so ranks that share a GPU would wait for one another for ever.
        share = 100 / ranks_on_a_gpu(settings.ranks)
        launch(benchmark(names.FLASHINFER), variables=[f"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE={share}"])
    if names.MPI in settings.baselines:
        runner.run_under_mpi(benchmark(names.MPI), settings.ranks)
    return runner


def _measurements(
    settings: Settings, replay: Replay, libraries: Sequence[str], group: ferry.Group
) -> Iterator[Measurement]:
    driver = Driver(group, settings.device, _WARM_UP_CALLS)
    # Libraries that run the same workload share its inputs and its floors.
    workload = functools.cache(functools.partial(Workload, driver, settings, replay))
    floor = functools.partial(_floor, driver, functools.cache(functools.partial(_copy_time, driver)))
    for library in libraries:
        for work, case in cases_of(library, settings, workload):
            if library == names.FERRY_DEEP_EP:
                case.library = library
            measured = _measure(driver, work, case, floor)
            on_sms = f" on {case.sms} SMs" if case.sms else ""
            driver.log(f"{case.library}{on_sms}: {case.call}, {work.tokens} tokens, {measured.microseconds:,.0f} us")
            yield measured


def _measure(driver: Driver, work: Workload, case: Case, floor: Callable[[Workload, str], float]) -> Measurement:
    settings = work.settings
    host_microseconds = _host_time(driver, case.run) if settings.device == "cuda" else None
    network = "".join(describe_network(case.exchange.network)) if case.exchange else ""
    network_bytes = _network_bytes(driver, case.run, case.exchange) if case.exchange and network else None
    times = driver.time(case, settings.iterations, _TUNING_CALLS, in_graph=settings.decode)
    p10, median, p90 = np.percentile(times, [10, 50, 90]).tolist()
    beside_gemm = None
    if settings.beside_gemm and case.call == names.ROUND_TRIP:
        from ferry.bench.gemm import time_beside_gemm

        beside_gemm = time_beside_gemm(driver, case.run, median, settings.iterations)
    return Measurement(
        call=case.call,
        library=case.library,
        tokens=work.tokens,
        sms=case.sms,
        microseconds=median,
        microseconds_p10=p10,
        microseconds_p90=p90,
        correct=driver.is_right(case),
        floor_microseconds=0.0 if case.call == names.BARRIER else floor(work, case.call),
        bytes_crossed=work.bytes_crossed(case.call) if case.bytes_crossed is None else case.bytes_crossed,
        window_bytes=case.window_bytes,
        detail=case.chosen,
        host_microseconds=host_microseconds,
        network_bytes=network_bytes,
        network=network,
        rank_slots=work.rank_slots.tolist(),
        beside_gemm=beside_gemm,
    )


def _network_bytes(driver: Driver, run: Run, ep: ferry.Exchange) -> int:
    before = ep.network.bytes_sent
    run()
    ep.check()
    return int(driver.gather([ep.network.bytes_sent - before]).sum())


def _host_time(driver: Driver, run: Run) -> float:
    """Too few calls to fill the GPU's queue, so only one that needs a count waits for the device."""
    times = Cpu().time_each(run, _WARM_UP_CALLS + _HOST_CALLS)[_WARM_UP_CALLS:]
    return driver.largest(float(np.median(times)))


def _floor(driver: Driver, copy_time: Callable[[Workload, str], float], work: Workload, call: str) -> float:
    if work.settings.device != "cpu" or work.settings.decode:
        return copy_time(work, call)

    def size(call: str) -> float:
        return driver.largest(work.least_bytes(call))

    # memcpy changes its method with the size, so all lines of a table take the better rate of two sizes.
    rate = min(copy_time(work, each) / max(1, size(each)) for each in (names.DISPATCH, names.ROUND_TRIP))
    return rate * size(call)


def _copy_time(driver: Driver, work: Workload, call: str) -> float:
    """The time of a plain copy, by all ranks at once, that reads and writes as much as the call must."""
    values = work.least_bytes(call) // 4  # each is two bytes, read and written
    pattern = work.values.reshape(-1)
    source = work.xp.tile(pattern, (values // len(pattern) + 1,))[:values]
    target = work.xp.empty_like(source)

    def copy() -> None:
        target[...] = source

    def mean_time() -> float:
        """Nothing keeps copying ranks in step, so this is the mean of the one that ends last."""
        return float(driver.gather(work.hardware.time_each(run, max(work.settings.iterations, 20))).mean(1).max())

    runs = work.hardware.replayable(copy) if work.settings.decode else {1: copy}
    repeats, run = max(runs), runs[max(runs)]
    work.hardware.time_each(run, _WARM_UP_CALLS)
    driver.barrier()
    # One stall of the host would raise a mean, and flatter every line.
    rounds = _FLOOR_ROUNDS_ON_CPUS if work.settings.device == "cpu" else 1
    return min(mean_time() for _ in range(rounds)) / repeats
