"""One rank of the benchmark. Rank 0 reports progress and writes the measurements."""

import dataclasses
import functools
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import ferry
from ferry._hardware import hardware_for
from ferry.bench import decode_trials
from ferry.bench import settings as names
from ferry.bench.ferry_trials import ferry_trials
from ferry.bench.judge import Judge
from ferry.bench.replay import Replay
from ferry.bench.settings import Api, Settings
from ferry.bench.trial import Trial
from ferry.bench.workload import Workload
from ferry.launch.failures import be_a_rank

# Gives the workload for a number of tokens and a layout; with `placed=True`, under the user's placement.
Workloads = Callable[..., Workload]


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
    with decode_trials.open_exchange(first, group, with_arena=not placed) as ep:
        if not placed:
            yield first, decode_trials.barrier_trial(ep)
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
    given = Settings(**json.loads(sys.argv[1]))
    be_a_rank(lambda: main(given, sys.argv[4:], Path(sys.argv[2]), Replay.load(Path(sys.argv[3]))))
