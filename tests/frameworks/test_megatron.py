"""Megatron-Core's GPTModel, DDP, optimiser and schedule train on Ferry's `deep_ep` as on their own all-to-all."""

import json
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

from support.commands import run_ferry

BUFFERS = {"deepep": "Buffer", "hybridep": "HybridEPBuffer"}
if Version(version("megatron-core")) >= Version("0.21"):
    BUFFERS["deepepv2"] = "ElasticBuffer"

# Relative. A sum of top-2 rows has the same bits in either order, so on CPUs the runs agree exactly. These leave room
# for kernels that do not repeat, and are a few times the drift between two releases of PyTorch on one dispatcher.
TOLERANCES = {"float32": {"losses": 1e-5, "norms": 1e-4}, "bfloat16": {"losses": 2e-3, "norms": 1e-2}}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def runs(request, tmp_path_factory):
    """Four ranks, in two groups of two for the experts. One job makes all runs, because starting it takes longest."""
    path = tmp_path_factory.mktemp("megatron") / "results.json"
    variables = {"TORCH_COMPILE_DISABLE": 1} | ({"CUDA_VISIBLE_DEVICES": ""} if request.param == "cpu" else {})
    job = Path(__file__).with_name("megatron_job.py")
    run_ferry("run", "-n", 4, job, request.param, path, "alltoall", *BUFFERS, **variables)
    return json.loads(path.read_text())


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("backend", BUFFERS)
def test_trains_as_on_its_own_dispatcher(runs, backend, dtype):
    own, ours = runs[f"alltoall {dtype}"], runs[f"{backend} {dtype}"]
    assert list(own["traffic"]) == ["all-to-all"]
    assert own["losses"][-1] < own["losses"][0] - 0.1

    assert ours["traffic"] == {BUFFERS[backend]: ours["routed"]}
    for figure, tolerance in TOLERANCES[dtype].items():
        assert ours[figure] == pytest.approx(own[figure], rel=tolerance), figure
