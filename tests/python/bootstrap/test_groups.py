"""Every source of a group gives one that an exchange works over."""

import json
import os
import re
import secrets
import sys
from unittest import mock

import pytest

import ferry
from support import internals
from support.commands import FERRY, environment, finish, run, start

pytestmark = pytest.mark.unsanitized("it starts many processes, and adds no new path")

JOB = (sys.executable, "-m", "support.group_jobs")

LAUNCHERS = {
    "ferry run": (*FERRY, "run", "-n", "{ranks}", *JOB),
    "torchrun": (
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node={ranks}", "--no-python"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *JOB),
    ),
    "mpirun": ("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "{ranks}", *JOB),
}


def results_in(folder):
    return sorted(json.loads(path.read_text()) for path in folder.iterdir())


@pytest.fixture
def launch(tmp_path):
    def launch(launcher, ranks, job, **variables):
        run(*(word.replace("{ranks}", str(ranks)) for word in LAUNCHERS[launcher]), job, tmp_path, **variables)
        return results_in(tmp_path)

    return launch


def launched_with(**variables):
    return mock.patch.dict(os.environ, environment(**variables), clear=True)


@pytest.mark.parametrize(
    "launcher", ["ferry run", *(pytest.param(name, marks=pytest.mark.command) for name in ("torchrun", "mpirun"))]
)
def test_from_env(launch, launcher):
    assert launch(launcher, 3, "from_env") == [[[rank, 3]] * 2 for rank in range(3)]


def test_with_no_launcher_the_group_is_one_rank(tmp_path):
    run(*JOB, "from_env", tmp_path)
    assert results_in(tmp_path) == [[[0, 1]] * 2]


def test_ferry_run_hides_an_outer_launcher(launch):
    outer = {"RANK": 5, "WORLD_SIZE": 8, "SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 4}
    assert launch("ferry run", 2, "from_env", **outer) == [[[rank, 2]] * 2 for rank in range(2)]


def test_two_jobs_on_one_host_stay_apart(tmp_path):
    jobs = [secrets.token_hex(8) for _ in range(2)]
    processes = [
        start(*JOB, "from_env", tmp_path, SLURM_JOB_ID=job, SLURM_PROCID=rank, SLURM_STEP_NUM_TASKS=2)
        for rank in range(2)
        for job in jobs
    ]
    for process in processes:
        finish(process)
    assert results_in(tmp_path) == [[[rank, 2]] * 2 for rank in (0, 0, 1, 1)]


@pytest.mark.command
def test_from_mpi_with_the_world_and_a_split(launch):
    assert launch("mpirun", 3, "from_mpi") == [[[0, 3], [1, 2]], [[1, 3], [0, 1]], [[2, 3], [0, 2]]]


@pytest.mark.command
def test_from_torch_with_the_gloo_world_and_subgroups_that_overlap(launch):
    assert launch("ferry run", 3, "from_gloo") == [[[0, 3], [0, 2]], [[1, 3], [0, 2]], [[2, 3], [1, 2], [1, 2]]]


@pytest.mark.gpu
def test_from_torch_with_nccl(launch):
    gpus = len(internals.cuda_info().gpus)  # NCCL refuses two ranks on one GPU
    assert launch("ferry run", gpus, "from_nccl", NCCL_SOCKET_IFNAME="lo") == [[[rank, gpus]] for rank in range(gpus)]


def test_a_rank_that_exits_before_the_exchange_is_named(launch):
    assert launch("ferry run", 3, "rank_one_leaves") == [[], [1], [1]]


@pytest.mark.parametrize(
    ("variables", "error", "words"),
    [
        ({"RANK": "first", "WORLD_SIZE": 2}, ValueError, 'RANK is "first"'),
        ({"RANK": -1, "WORLD_SIZE": 2}, ValueError, 'RANK is "-1"'),
        ({"RANK": 0, "WORLD_SIZE": 1.5}, ValueError, 'WORLD_SIZE is "1.5"'),
        ({"RANK": 0, "WORLD_SIZE": 0}, ValueError, 'WORLD_SIZE is "0"'),
        ({"RANK": 0, "WORLD_SIZE": 10**9}, ValueError, 'WORLD_SIZE is "1000000000"'),
        ({"RANK": 2, "WORLD_SIZE": 2}, ValueError, "RANK is 2; it must be below WORLD_SIZE"),
        ({"RANK": 1}, ValueError, "RANK is set, but WORLD_SIZE is not"),
        ({"WORLD_SIZE": 2}, ValueError, "WORLD_SIZE is set, but RANK is not"),
        ({"RANK": 0, "WORLD_SIZE": 16, "LOCAL_WORLD_SIZE": 8}, ferry.ResourceError, "set FERRY_RENDEZVOUS"),
        ({"RANK": 0, "WORLD_SIZE": 2, "FERRY_RENDEZVOUS": "host:http"}, ValueError, 'FERRY_RENDEZVOUS is "host:http"'),
        (
            {"OMPI_COMM_WORLD_RANK": 3, "OMPI_COMM_WORLD_SIZE": 4, "OMPI_COMM_WORLD_LOCAL_SIZE": 2},
            ferry.ResourceError,
            "4 ranks span hosts",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_launcher_environment_is_named(variables, error, words):
    with launched_with(**variables), pytest.raises(error, match=re.escape(words)):
        ferry.Group.from_env()


def test_a_slurm_batch_script_is_one_rank():
    with launched_with(SLURM_PROCID=0, SLURM_JOB_ID=7):
        assert ferry.Group.from_env().size == 1


@pytest.mark.parametrize(("rank", "missing"), [(0, [1, 2]), (2, [0])])
def test_ranks_that_never_start_are_named(rank, missing):
    variables = {"FERRY_JOB": secrets.token_hex(8), "FERRY_RANK": rank, "FERRY_WORLD_SIZE": 3, "FERRY_TIMEOUT": 0.2}
    with launched_with(**variables), pytest.raises(ferry.PeerTimeout, match="to join the group") as caught:
        ferry.Group.from_env()
    assert caught.value.ranks == missing


def test_a_rank_outside_its_group_is_refused():
    with pytest.raises(ValueError, match="rank is 2 in a group of size 2"):
        ferry.Group(2, 2, lambda blob: [blob, blob])


def test_an_all_gather_that_loses_a_rank_is_refused():
    with pytest.raises(ValueError, match="one blob for each of the 2 ranks"):
        ferry.Exchange(ferry.Group(0, 2, lambda blob: [blob]), 8, 16, 2)
