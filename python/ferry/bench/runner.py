"""Starts the benchmark's ranks and collects what they measured."""

import dataclasses
import importlib.util
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from ferry.bench import settings as names
from ferry.bench.replay import Replay
from ferry.bench.settings import Measurement, Settings
from ferry.launch import run_ranks
from ferry.launch.supervisor import Job, supervise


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


def measure(settings: Settings, replay: Replay, joined: bool = False) -> tuple[list[Measurement], bool]:
    """What was measured, and whether every rank got to the end. Of ranks that have `joined` a job, only 0 learns."""
    with tempfile.TemporaryDirectory(prefix="ferry-bench-") as folder:
        results, replayed = Path(folder, "results"), Path(folder, "replay.npz")
        replay.save(replayed)
        results.touch()
        worker = [sys.executable, "-m", "ferry.bench.worker", json.dumps(dataclasses.asdict(settings))]
        worker += [str(results), str(replayed)]
        libraries = [names.FERRY, *[names.FERRY_PLACED] * bool(replay.placement)]
        libraries += [*[names.PEER] * bool(settings.peer), *(set(settings.baselines) - {names.MPI})]
        code = 0
        if joined:
            from ferry.bench.worker import main

            main(settings, libraries, results, replay)
        else:
            on_gpu = settings.device == "cuda"
            code = run_ranks(settings.ranks, worker + libraries, mps=on_gpu, stdout=sys.stderr, nodes=settings.nodes)
        if code == 0 and names.MPI in settings.baselines:
            code = _run_under_mpi(settings.ranks, [*worker, names.MPI])
        return [Measurement(**json.loads(line)) for line in results.read_text().splitlines()], code == 0


def _run_under_mpi(ranks: int, command: list[str]) -> int:
    cores = len(os.sched_getaffinity(0))
    # Open MPI reads these, and other MPIs ignore them.
    defaults = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_orte_execute_quiet": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "OMP_NUM_THREADS": str(max(1, cores // ranks)),
    }
    launch = ["mpirun", "-n", str(ranks), "--bind-to", "none", *command]
    return supervise(Job(launch, {"mpirun": defaults | dict(os.environ)}), sys.stderr)
