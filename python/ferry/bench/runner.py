"""Starts a benchmark's ranks, and collects their records. Each of those ranks runs this module."""

import functools
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import ferry
from ferry.launch import run_ranks
from ferry.launch.failures import be_a_rank
from ferry.launch.supervisor import Job, supervise


class _Checked(Protocol):
    @property
    def correct(self) -> bool: ...


_Record = TypeVar("_Record", bound=_Checked)

# What each rank runs. It and its records must be picklable.
Benchmark = Callable[[ferry.Group], Iterator[_Record]]


class Runner(Generic[_Record]):
    """After a failure it keeps the records so far, and starts nothing more."""

    def __init__(self) -> None:
        self.records: list[_Record] = []
        self._failed = False

    @property
    def notes(self) -> list[str]:
        return ["The run ended early; the messages above say why."] if self._failed else []

    @property
    def exit_code(self) -> int:
        return int(self._failed or not all(each.correct for each in self.records))

    def run(
        self, benchmark: Benchmark[_Record], ranks: int, device: str, nodes: int = 1, variables: Sequence[str] = ()
    ) -> None:
        """`variables` are NAME=VALUE, for the ranks' environment."""
        launch = functools.partial(run_ranks, ranks, mps=device == "cuda", stdout=sys.stderr, nodes=nodes)
        self._collect(benchmark, lambda command: launch(["env", *variables, *command] if variables else command))

    def run_under_mpi(self, benchmark: Benchmark[_Record], ranks: int) -> None:
        self._collect(benchmark, lambda command: _mpirun(ranks, command))

    def run_joined(self, benchmark: Benchmark[_Record]) -> None:
        """As one rank of a job that another launcher has started."""
        self.records += benchmark(ferry.Group.from_env())

    def _collect(self, benchmark: Benchmark[_Record], launch: Callable[[list[str]], int]) -> None:
        if self._failed:
            return
        with tempfile.TemporaryDirectory(prefix="ferry-bench-") as folder:
            Path(folder, "benchmark").write_bytes(pickle.dumps(benchmark))
            Path(folder, "records").touch()
            self._failed = launch([sys.executable, "-m", __name__, folder]) != 0
            with Path(folder, "records").open("rb") as records:
                while records.peek():
                    self.records.append(pickle.load(records))


def _mpirun(ranks: int, command: list[str]) -> int:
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


def _run_rank(folder: Path) -> None:
    group, benchmark = ferry.Group.from_env(), pickle.loads((folder / "benchmark").read_bytes())
    for record in benchmark(group):
        if group.rank == 0:
            with (folder / "records").open("ab") as records:
                records.write(pickle.dumps(record))


if __name__ == "__main__":
    be_a_rank(lambda: _run_rank(Path(sys.argv[1])))
