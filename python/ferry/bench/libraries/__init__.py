"""The libraries that are timed. Each module turns a workload into cases, and `cases_of` chooses among them."""

import functools
import importlib.util
import os
import shutil
from collections.abc import Callable, Iterator

from ferry.bench import settings as names
from ferry.bench.case import Case
from ferry.bench.libraries import ferry_bulk, ferry_decode
from ferry.bench.settings import Api, Settings
from ferry.bench.workload import Workload, Workloads


def cases_of(library: str, settings: Settings, workload: Workloads) -> Iterator[tuple[Workload, Case]]:
    """Each case must be measured before the next is taken, which may reuse or free its buffers."""

    def of_each_batch(cases: Callable[[Workload], Iterator[Case]], layout: str) -> Iterator[tuple[Workload, Case]]:
        works = (workload(tokens, layout) for tokens in settings.batches)
        return ((work, case) for work in works for case in cases(work))

    if library == names.FERRY_PLACED:
        workload = functools.partial(workload, placed=True)
    if library in (names.FERRY, names.FERRY_PLACED):
        if settings.decode:
            return ferry_decode.all_cases(settings, workload)
        return of_each_batch(ferry_bulk.cases, settings.layout)

    # These import PyTorch, which Ferry does not need on CPUs.
    from ferry.bench.libraries import all_to_all, deep_ep_elastic_hybrid, deep_ep_low_latency, deep_ep_normal

    if library in (names.TORCH, names.MPI):
        return of_each_batch(functools.partial(all_to_all.cases, library), settings.layout)
    if settings.api != Api.BUFFER:
        return of_each_batch(deep_ep_elastic_hybrid.cases, "expert" if settings.decode else settings.layout)
    if settings.decode:
        return deep_ep_low_latency.all_cases(settings, workload)
    return of_each_batch(deep_ep_normal.cases, settings.layout)


def available_baselines(joined: bool, nodes: int) -> tuple[list[str], list[str]]:
    """The CPU baselines that can run here, and a note for each that cannot."""
    if importlib.util.find_spec("torch") is None:
        return [], ["No baselines: they permute with PyTorch. Run `pip install torch`."]
    if joined and "MASTER_ADDR" not in os.environ:
        return [], [f"No {names.TORCH} baseline: it needs MASTER_ADDR and the rest of what torchrun sets."]
    if joined or nodes > 1:  # a new MPI job would be on one node
        return [names.TORCH], []
    if importlib.util.find_spec("mpi4py") is None or shutil.which("mpirun") is None:
        return [names.TORCH], [f"No {names.MPI} baseline: install Open MPI, and run `pip install mpi4py`."]
    return [names.TORCH, names.MPI], []
