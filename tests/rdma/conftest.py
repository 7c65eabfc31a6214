import contextlib

import pytest
from soft_roce import COUNTERS, TwoNodes


def pytest_runtest_setup():
    if not COUNTERS.exists():
        pytest.exit("There is no soft-RoCE device. Run these tests with `make test-rdma`.", returncode=1)


@pytest.fixture(scope="module")
def ranks():
    with contextlib.closing(TwoNodes()) as pool:
        yield pool


@pytest.fixture
def newborn():
    """For changes that a process cannot undo. What these ranks print goes to the test's `capfd`."""
    with contextlib.closing(TwoNodes()) as pool:
        yield pool
