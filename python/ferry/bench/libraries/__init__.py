"""The libraries that are timed. Each module turns a workload into cases, and `cases_of` chooses among them."""

import functools
import importlib.util
import os
import shutil
from collections.abc import Callable, Iterator

from ferry.bench import settings as names
from ferry.bench.case import Case
from ferry.bench.libraries import ferry_bulk, ferry_decode
from ferry.bench.settings import Api, Layout, Settings, Setup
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
    from ferry.bench.libraries import (
        all_gather,
        all_to_all,
        deep_ep_elastic_hybrid,
        deep_ep_low_latency,
        deep_ep_normal,
        flashinfer_one_sided,
    )

    if library == names.FLASHINFER:
        return of_each_batch(flashinfer_one_sided.cases, "rank")
    if library == names.ALL_GATHER:
        return of_each_batch(all_gather.cases, "rank")
    if library in (names.TORCH, names.MPI):
        return of_each_batch(functools.partial(all_to_all.cases, library), settings.layout)
    if settings.api != Api.BUFFER:
        return of_each_batch(deep_ep_elastic_hybrid.cases, "expert" if settings.decode else settings.layout)
    if settings.decode:
        return deep_ep_low_latency.all_cases(settings, workload)
    return of_each_batch(deep_ep_normal.cases, settings.layout)


def available_baselines(settings: Settings, joined: bool, share_a_gpu: bool) -> tuple[list[str], list[str]]:
    """The general collectives that suit the settings and can run here, and a note for each that cannot."""
    on_gpu = settings.device == "cuda"
    if settings.decode and not on_gpu:
        return [], []
    if importlib.util.find_spec("torch") is None:
        return [], ["No baselines: they permute with PyTorch. Run `pip install torch`."]
    if joined and "MASTER_ADDR" not in os.environ:
        return [], ["No baselines: they need MASTER_ADDR and the rest of what torchrun sets."]
    # An all-gather takes no notice of the routing, and its ids and weights must stay aligned behind the rows.
    gathers = settings.layout != Layout.EXPERT and settings.setup != Setup.FOCUS and settings.hidden % 4 == 0
    found = [*[names.TORCH] * (not on_gpu), *[names.ALL_GATHER] * gathers]
    if found and share_a_gpu and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
        return [], ["No all-gather: NCCL takes one rank on a GPU, unless it is 2.30 with NCCL_MULTI_RANK_GPU_ENABLE=1."]
    if on_gpu or joined or settings.nodes > 1:  # a new MPI job would be on one node
        return found, []
    if importlib.util.find_spec("mpi4py") is None or shutil.which("mpirun") is None:
        return found, [f"No {names.MPI} baseline: install Open MPI, and run `pip install mpi4py`."]
    return [*found, names.MPI], []
