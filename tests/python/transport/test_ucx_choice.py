"""Which of a machine's UCX libraries a rank loads."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ferry
from support.commands import run
from support.serving import run_every_style, serving_exchange
from support.ucx import SYSTEM_UCX, make_up_rdma_ports, ucx_wheel

pytestmark = [pytest.mark.cpu, pytest.mark.network]

UNNAMED = {"FERRY_UCX_LIBRARY": "", "HPCX_UCX_DIR": "/none", "UCX_LOG_LEVEL": "fatal"}


def loaded_folders():
    return {Path(path).parent for path in re.findall(r"/\S+/libuc[mpst]\.so\S*", Path("/proc/self/maps").read_text())}


def system_libraries():
    listed = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True, check=True).stdout
    return [Path(path).resolve() for path in re.findall(r"=> (.*/libucp.so.0)\n", listed)]


def serves(me, **variables):
    os.environ.update(UNNAMED | variables, FERRY_NODE=str(me.rank))
    with serving_exchange(me) as ep:
        run_every_style(me, ep)
    return loaded_folders()


def over_tcp(me, preloaded=None):
    if preloaded:
        ctypes.CDLL(preloaded)
    return serves(me, FERRY_NIC="lo")


def test_tcp_takes_the_wheels(newborn):
    assert newborn.run(2, over_tcp) == [{Path(ucx_wheel()).parent}] * 2


@pytest.mark.parametrize("left_by_mpi", [SYSTEM_UCX, "libucs.so.0"])
def test_one_that_is_loaded_is_never_mixed_with_another(newborn, left_by_mpi):
    assert newborn.run(2, over_tcp, left_by_mpi) == [{system_libraries()[0].parent}] * 2


def with_ports_and_without(me, libraries):
    make_up_rdma_ports(["InfiniBand"])
    for library in libraries:
        subprocess.run(["mount", "--bind", "/dev/null", library], check=True)
    return serves(me)


def test_a_system_with_rdma_ports_and_no_ucx_gets_the_wheels(newborn):
    assert newborn.run(2, with_ports_and_without, system_libraries()) == [{Path(ucx_wheel()).parent}] * 2


def with_ports(me):
    make_up_rdma_ports(["InfiniBand"])
    for nic in "", "lo":  # the refused library stays loaded, so the wheel's cannot serve TCP afterwards
        with pytest.raises(ferry.ResourceError, match=r"which can abort a healthy rank.*install UCX 1\.14"):
            serves(me, FERRY_NIC=nic)
    serves(me, FERRY_UCX_LIBRARY=SYSTEM_UCX)


def test_one_that_can_abort_is_taken_only_if_it_is_named(newborn):
    ask = "from support.internals import ucx_info; print(ucx_info().version)"
    if not run(sys.executable, "-c", ask, FERRY_UCX_LIBRARY=SYSTEM_UCX).stdout.startswith(("1.12.", "1.13.")):
        pytest.skip("the system's UCX is 1.14 or later")
    newborn.run(2, with_ports)
