import contextlib
import functools
import importlib.util

import pytest
from hypothesis import HealthCheck, settings

from ferry import _native
from ferry.launch.mps import share_gpus
from support.ranks import Pool, preload

settings.register_profile(
    "ferry", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("ferry")

BACKENDS = [pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("cuda", marks=pytest.mark.gpu)]


@functools.cache
def has_gpu():
    return bool(_native.cuda_info().gpus) and importlib.util.find_spec("torch") is not None


def pytest_configure():
    preload(*(["torch"] if has_gpu() else []))


def pytest_report_header():
    return "GPU tests: " + ("included" if has_gpu() else "left out, because there is no GPU that Ferry can use")


def pytest_collection_modifyitems(config, items):
    left_out = [item for item in items if item.get_closest_marker("gpu") and not has_gpu()]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def mps_variables():
    with share_gpus(8) as variables:
        yield variables


@pytest.fixture(scope="session")
def pools(mps_variables):
    """The session's pool for a backend: "cpu" (NumPy), "torch" (PyTorch on the CPU) or "cuda"."""
    made = {backend: Pool(backend, mps_variables) for backend in ("cpu", "torch", "cuda")}
    yield made
    for pool in made.values():
        pool.close()


@pytest.fixture(params=BACKENDS)
def ranks(request, pools):
    return pools[request.param]


@pytest.fixture(params=BACKENDS)
def torch_ranks(request, pools):
    """As `ranks`, with PyTorch tensors on the CPU too."""
    return pools["torch" if request.param == "cpu" else "cuda"]


@pytest.fixture(scope="session")
def lone_pools():
    made = {backend: Pool(backend) for backend in ("cpu", "torch", "cuda")}
    yield made
    for pool in made.values():
        pool.close()


@pytest.fixture(params=BACKENDS)
def lone_ranks(request, lone_pools):
    """Processes without MPS, under which one that is killed could take the others with it."""
    return lone_pools[request.param]


@pytest.fixture(params=BACKENDS)
def lone_torch_ranks(request, lone_pools):
    return lone_pools["torch" if request.param == "cpu" else "cuda"]


@pytest.fixture
def newborn():
    """Processes with one thread, no group from a launcher and no CUDA yet. Each then makes its own `Rank`."""
    with contextlib.closing(Pool("cpu")) as pool:
        yield pool
