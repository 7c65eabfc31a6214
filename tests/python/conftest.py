import contextlib
import functools
import gc
import importlib.util
import sys

import pytest
from hypothesis import HealthCheck, settings

from ferry.launch.mps import share_gpus
from support import internals
from support.commands import at_startup, run
from support.hosts import hosts_on_a_switch
from support.ranks import SPREADS, USUAL_SPREAD, Pool, pools_with, preload

settings.register_profile(
    "ferry", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("ferry")


def marks_of(spread):
    unusual = [] if spread == USUAL_SPREAD else [pytest.mark.other_spread]
    return [pytest.mark.network, pytest.mark.spread(spread), *unusual]


BACKENDS = [pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("cuda", marks=pytest.mark.gpu)]
BACKENDS += [pytest.param(spread, marks=[pytest.mark.cpu, *marks_of(spread)]) for spread in SPREADS]
BACKENDS += [pytest.param("2x2 cuda", marks=[pytest.mark.gpu, *marks_of(USUAL_SPREAD)])]


@functools.cache
def has_gpu():
    return bool(internals.cuda_info().gpus) and importlib.util.find_spec("torch") is not None


def pytest_configure():
    preload(*(["torch"] if has_gpu() else []))


def pytest_report_header():
    return "GPU tests: " + ("included" if has_gpu() else "left out, because there is no GPU that Ferry can use")


def pytest_itemcollected(item):
    if item.path.parent.name == "balance":
        item.add_marker(pytest.mark.unsanitized("the planner is Python"))


def is_left_out(item):
    """Whether no run takes this case. The Makefile chooses among the rest."""
    if item.get_closest_marker("gpu") and not has_gpu():
        return True
    spread = item.get_closest_marker("spread")
    if spread is None:
        return False
    if item.get_closest_marker("one_node"):
        return True
    chosen = {mark.args[0] if mark.args else USUAL_SPREAD for mark in item.iter_markers("one_spread")}
    return not item.get_closest_marker("gpu") and bool(chosen - {spread.args[0]})


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]


def pytest_collection_finish():
    gc.freeze()  # the collector need not walk PyTorch and thousands of tests again and again


@pytest.fixture(scope="session")
def mps_variables():
    with share_gpus(8) as variables:
        yield variables


def with_torch(name):
    return name if "cuda" in name else "torch" if name == "cpu" else f"{name} torch"


def for_one_module(pools):
    """Idle CPU ranks would add up to gigabytes. GPU ranks are kept, because they take long to start."""
    yield pools
    for pool in pools.values():
        if pool.backend != "cuda":
            pool.close()


@pytest.fixture(scope="session")
def session_pools(mps_variables):
    with pools_with(mps_variables) as made:
        yield made


@pytest.fixture(scope="module")
def pools(session_pools):
    yield from for_one_module(session_pools)


@pytest.fixture(params=BACKENDS)
def ranks(request, pools):
    return pools[request.param]


@pytest.fixture(params=BACKENDS)
def torch_ranks(request, pools):
    """As `ranks`, with PyTorch tensors on the CPU too."""
    return pools[with_torch(request.param)]


@pytest.fixture(params=[each for each in BACKENDS if "cuda" in each.values[0]])
def cuda_ranks(request, pools):
    return pools[request.param]


@pytest.fixture(scope="module")
def gpu_ranks(mps_variables):
    """For races between streams. Streams that share a hardware queue run in order, which would hide one."""
    with contextlib.closing(Pool("cuda", mps_variables | {"CUDA_DEVICE_MAX_CONNECTIONS": "32"})) as pool:
        yield pool


@pytest.fixture(scope="session")
def session_lone_pools():
    with pools_with({}) as made:
        yield made


@pytest.fixture(scope="module")
def lone_pools(session_lone_pools):
    yield from for_one_module(session_lone_pools)


@pytest.fixture(params=BACKENDS)
def lone_ranks(request, lone_pools):
    """Processes without MPS, under which one that is killed could take the others with it."""
    return lone_pools[request.param]


@pytest.fixture(params=BACKENDS)
def lone_torch_ranks(request, lone_pools):
    return lone_pools[with_torch(request.param)]


@pytest.fixture
def without_torch(tmp_path):
    variables = at_startup(tmp_path, "import sys; sys.modules['torch'] = None")
    assert "ModuleNotFoundError" in run(sys.executable, "-c", "import torch", code=1, **variables).stderr
    return variables


@pytest.fixture
def newborn():
    """Processes with one thread, no group from a launcher and no CUDA yet. Each then makes its own `Rank`."""
    with contextlib.closing(Pool("cpu")) as pool:
        yield pool


@pytest.fixture
def hosts():
    with hosts_on_a_switch(3) as made:
        yield made
