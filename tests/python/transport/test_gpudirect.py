"""Rows that UCX puts from one GPU to another. With no RDMA port it emulates that over TCP.

With FERRY_TEST_PINNED_GPUDIRECT=1, every other test of GPUs on two nodes takes this way too.
"""

import contextlib
import dataclasses
import os
from unittest import mock

import pytest

import ferry
from support import internals
from support.cases import Case, prove_usable, run_case
from support.faults import stderr_into
from support.ranks import Pool
from support.ucx import ucx_wheel

pytestmark = pytest.mark.network

PINNED = "FERRY_TEST_PINNED_GPUDIRECT"

# Ferry takes it for an RDMA port, and UCX finds only loopback.
SEEMS_RDMA = {"FERRY_NIC": "", "UCX_NET_DEVICES": "lo,none:1", "UCX_TLS": "tcp,cuda_copy"}


def ucx_with_cuda():
    return os.environ.get("FERRY_UCX_LIBRARY") or ucx_wheel()


def pool_with(variables, setting, spread="2x2"):
    pinned = setting == "pinned"
    variables = variables | {"FERRY_GPUDIRECT": "1" if pinned else setting, PINNED: str(int(pinned))}
    if not pinned:
        # An emulated put is a CUDA copy, which must not queue behind the kernel that waits for it.
        variables |= {"FERRY_UCX_LIBRARY": ucx_with_cuda(), "CUDA_DEVICE_MAX_CONNECTIONS": "8"}
    return contextlib.closing(Pool("cuda", variables, spread=spread))


@pytest.fixture(scope="module", params=["pinned", "force"])
def direct_ranks(request, mps_variables):
    with pool_with(mps_variables, request.param) as pool:
        yield pool


def then_idle(call):
    """Nor may that copy meet one of PyTorch's that waits for the kernel."""

    def call_and_wait(self, *arguments, **options):
        check = internals.check_exchange_of(self) if isinstance(self, ferry.Hook) else self.check
        result = call(self, *arguments, **options)
        check()
        return result

    return call_and_wait


@contextlib.contextmanager
def idle_during_calls():
    names = "dispatch", "combine", "dispatch_with_hook", "combine_with_hook"
    calls = {name: then_idle(getattr(ferry.Exchange, name)) for name in names}
    with (
        mock.patch.multiple(ferry.Exchange, **calls),
        mock.patch.object(ferry.Hook, "__call__", then_idle(ferry.Hook.__call__)),
    ):
        yield


def goes_direct(me, case):
    with me.exchange() as ep:
        assert (ep.network.uses_gpudirect, ep.network.why_staged) == (True, "")
    with idle_during_calls():
        run_case(me, case)


CASE = Case(tokens=(700, 0, 33, 300), hidden=1032, topk=6, num_experts=32)
CHANGES = {
    "node sums": {"biases": 1},
    "a small ring": {"layout": "rank", "small_ring": True},
    "several panels": {"hidden": 9001, "tokens": (60, 5, 0, 41), "small_ring": True},
    "a masked rank": {"masked": frozenset({1})},
    "cast": {"hidden": 1024, "cast": "fp8"},
    "slots": {"tokens": (9, 0, 128, 70), "room": 0},
    "a hook": {"tokens": (9, 0, 128, 70), "hidden": 1024, "layout": "padded", "room": 0, "hooked": True, "cast": "fp8"},
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CHANGES)
def test_the_bits_are_those_of_the_reference(direct_ranks, name):
    direct_ranks.run(4, goes_direct, dataclasses.replace(CASE, **CHANGES[name]))


@pytest.mark.gpu
def test_a_gateway_serves_several_homes(mps_variables):
    with pool_with(mps_variables, "pinned", "4x1") as pool:
        pool.run(6, goes_direct, dataclasses.replace(CASE, tokens=(200, 90) * 3, num_experts=36, small_ring=True))


def way_with(me, folder, variables):
    own = variables[me.rank] | {"UCX_LOG_LEVEL": "fatal"}
    with mock.patch.dict(os.environ, own), stderr_into(folder / str(me.rank)), me.exchange() as ep:
        prove_usable(me, ep)
        network = ep.network
    return network.uses_gpudirect, network.why_staged, (folder / str(me.rank)).read_text()


@pytest.mark.gpu
def test_all_stage_their_rows_if_one_must(mps_variables, tmp_path):
    with pool_with(mps_variables, "pinned") as pool:
        first, second = pool.run(2, way_with, tmp_path, [{}, {PINNED: "0"}])
    assert first[:2] == (False, "on rank 1, lo is not an RDMA port")
    assert "pass through host memory" in first[2]
    assert second == (False, "lo is not an RDMA port", "")


@pytest.mark.gpu
def test_a_nic_that_cannot_reach_the_gpu_is_found_by_trying(mps_variables, tmp_path):
    with pool_with(mps_variables, "1") as pool:
        ways = pool.run(2, way_with, tmp_path, [SEEMS_RDMA] * 2)
    for is_direct, why, said in ways:
        assert not is_direct
        assert "UCX cannot write to the GPU's memory" in why or "needs UCX 1.21" in why
        assert why in said


def has_a_bad_setting(me):
    setting = mock.patch.dict(os.environ, FERRY_GPUDIRECT="yes" if me.rank else "1")
    with (
        setting,
        pytest.raises(ferry.InvalidValue if me.rank else ferry.PeerRefused, match="set it to 0, 1 or force"),
    ):
        me.exchange()
    with mock.patch.dict(os.environ, FERRY_GPUDIRECT="force"), me.exchange() as ep:
        assert (ep.network.uses_gpudirect, ep.network.why_staged) == (False, "")


def test_a_bad_setting_is_refused_and_cpus_ignore_a_good_one(pools):
    pools["2x2"].run(2, has_a_bad_setting)
