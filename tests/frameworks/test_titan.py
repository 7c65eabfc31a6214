"""torchtitan's trainer, with FSDP2, trains on Ferry as on its own all-to-all."""

import collections
import functools
import json
import multiprocessing.forkserver
import os
import socket
from unittest import mock

import pytest
import torch.multiprocessing

from support.commands import environment

# Relative. Ferry's dispatcher and DeepEP's weight a row before the experts' last product, and the all-to-all after it,
# so their bfloat16 roundings, of up to 2**-8, differ. These are about five times the differences that this makes.
TOLERANCES = {"losses": 1e-3, "norms": 5e-3, "first_gradients": 2e-2}


def run_rank(*arguments):
    import titan_job

    titan_job.run(*arguments)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Returns each rank's results. Ranks are forked from one process, because importing torchtitan takes long."""
    cache = tmp_path_factory.mktemp("datasets")
    variables = environment(
        PYTHONPATH=os.path.dirname(__file__),
        CUDA_VISIBLE_DEVICES="",
        TORCHINDUCTOR_COMPILE_THREADS=1,
        HF_HOME=cache,
        HF_HUB_OFFLINE=1,
    )
    multiprocessing.set_forkserver_preload(["titan_job"])
    with mock.patch.dict(os.environ, variables, clear=True):
        multiprocessing.forkserver.ensure_running()

    @functools.cache
    def run(dispatcher, ranks=4, **settings):
        folder = tmp_path_factory.mktemp("titan")
        arguments = ranks, free_port(), folder, {"dispatcher": dispatcher, **settings}
        torch.multiprocessing.start_processes(run_rank, arguments, ranks, daemon=True, start_method="forkserver")
        return [json.loads((folder / str(rank) / "results.json").read_text()) for rank in range(ranks)]

    return run


def traffic_of(results):
    return sum((collections.Counter(each["traffic"]) for each in results), collections.Counter())


def assert_alike(ours, own):
    assert own[0]["losses"][-1] < own[0]["losses"][0] - 1
    for rank, (got, expected) in enumerate(zip(ours, own, strict=True)):
        for figure, tolerance in TOLERANCES.items():
            assert got[figure] == pytest.approx(expected[figure], rel=tolerance), f"rank {rank}'s {figure}"


def assert_trains_on_ferry(ours, own, api, passes=1):
    assert list(traffic_of(own)) == ["all-to-all"]
    assert traffic_of(ours) == {api: passes * sum(each["routed"] for each in ours)}
    assert [each["exchanges"] for each in ours] == [1] * len(ours)
    assert_alike(ours, own)


@pytest.mark.parametrize(("dispatcher", "api"), [("native", "Exchange"), ("deepep", "ElasticBuffer")])
@pytest.mark.parametrize(("remat", "passes"), [("default", 1), ("full", 2)])
def test_trains_as_on_its_own_dispatcher(train, dispatcher, api, remat, passes):
    """Only full recomputation repeats a dispatch."""
    assert_trains_on_ferry(train(dispatcher, remat=remat), train("all-to-all"), api, passes)


def test_native_with_no_recomputation(train):
    assert_trains_on_ferry(train("native", remat="none"), train("all-to-all"), "Exchange")


@pytest.mark.parametrize(
    "options", [{"capacity_factor": 2}, {"pad_multiple": 32}, {"capacity_factor": 2, "pad_multiple": 32}], ids=" ".join
)
def test_native_with_spare_rows(train, options):
    ours = train("native", **options)
    assert_trains_on_ferry(ours, train("all-to-all"), "Exchange")
    assert all(each["rows"] > each["traffic"]["Exchange"] for each in ours)


def test_native_among_compiled_regions(train):
    """The recipe compiles them by default. The other tests turn that off, to save time."""
    assert_trains_on_ferry(train("native", ranks=2, compiled=True), train("all-to-all", ranks=2), "Exchange")


def test_native_with_tensor_parallelism(train):
    assert_trains_on_ferry(train("native", ep=4, tp=2), train("all-to-all", ep=4, tp=2), "Exchange")


def test_native_with_no_expert_parallelism(train):
    ours = train("native", ranks=2, ep=1)
    assert_alike(ours, train("all-to-all", ranks=2, ep=1))
    assert [each["exchanges"] for each in ours] == [0, 0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"capacity_factor": 0.5}, "InvalidValue: .*capacity_factor is 0.5"),
        ({"pad_multiple": 0}, "InvalidValue: .*pad_multiple is 0"),
        ({"pad_multiple": 32, "ep": 1}, "InvalidValue: .*pad_multiple needs expert parallelism"),
        ({"typechecking": True}, "InvalidValue: .*turn off debug.spmd_typechecking"),
        ({"backend": "fake"}, "InvalidValue: .*the fake backend has no peers"),
        ({"capacity_factor": 1}, r"Overflow: .*needs \d+ rows and has room for"),
    ],
    ids=["small capacity", "no multiple", "padding alone", "type checking", "fake backend", "overflow"],
)
def test_native_says_what_it_cannot_do(train, settings, message):
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match=message):
        train("native", ranks=2, **settings)
