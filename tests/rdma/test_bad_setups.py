"""A cluster that cannot carry an exchange fails its creation on every rank, with the cause and few lines of log.

One that only could carry it better gets a warning.
"""

import os
import resource

import pytest
from soft_roce import PORT, UNCONNECTED_PORT, unconnected_port_up

import ferry
from support import containers
from support.cases import prove_usable
from support.ranks import nodes_of

MOST_LINES_OF_LOG = 20


def failed_creation(me):
    with pytest.raises((ferry.ResourceError, ferry.PeerRefused)) as caught:
        me.exchange()
    return type(caught.value), str(caught.value)


def check_failures(failures, capfd, *words):
    assert ferry.ResourceError in [kind for kind, _ in failures]
    for _, message in failures:
        for word in words:
            assert word in message
    log = "".join(capfd.readouterr()).splitlines()
    assert len(log) <= MOST_LINES_OF_LOG, log[:MOST_LINES_OF_LOG]


def on_unconnected_ports(me):
    os.environ.update(FERRY_NIC=[PORT, UNCONNECTED_PORT][nodes_of(me.size)[me.rank]], FERRY_LINK_TIMEOUT="5")
    return failed_creation(me)


def test_a_dead_path_names_both_nics(newborn, capfd):
    with unconnected_port_up():
        failures = newborn.run(4, on_unconnected_ports)
    check_failures(failures, capfd, PORT, UNCONNECTED_PORT)


def limit_locked_memory(kilobytes, binding=True):
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (kilobytes << 10,) * 2)
    if binding:
        containers.forbid_tracing()  # also drops CAP_IPC_LOCK, which lifts the limit


def short_of_locked_memory(me, limited, kilobytes):
    if me.rank in limited:
        limit_locked_memory(kilobytes)
    return failed_creation(me)


@pytest.mark.parametrize(("limited", "kilobytes"), [({0, 1}, 8192), ({1}, 64)], ids=["all ranks", "one rank"])
def test_too_little_locked_memory_names_the_limit(newborn, capfd, limited, kilobytes):
    check_failures(newborn.run(2, short_of_locked_memory, limited, kilobytes), capfd, "ulimit -l")


def with_harmless_limits(me):
    limit_locked_memory(*[(256 << 10, True), (64, False)][me.rank])
    with me.exchange() as ep:
        prove_usable(me, ep)
        return ep.network.nic


def test_a_limit_that_is_ample_or_does_not_bind_is_no_obstacle(newborn):
    assert newborn.run(2, with_harmless_limits) == [PORT] * 2


def with_nccls_settings(me, gid_index):
    os.environ.update(NCCL_IB_GID_INDEX=gid_index, NCCL_IB_TC="96", NCCL_IB_SL="1", NCCL_IB_HCA="=rxe0")
    with me.exchange() as ep:
        prove_usable(me, ep)
        return ep.network.nic


def test_nccls_settings_reach_ucx(newborn, capfd):
    assert newborn.run(2, with_nccls_settings, "1") == [PORT] * 2
    assert capfd.readouterr() == ("", "")
    assert newborn.run(2, with_nccls_settings, "99") == ["lo"] * 2  # the port has no such entry
    assert f"UCX cannot use {PORT}" in capfd.readouterr().err


def on_one_core(me):
    os.sched_setaffinity(0, [me.rank])
    me.exchange().close()


def test_too_few_cores_get_a_warning(newborn, capfd):
    newborn.run(2, on_one_core)
    assert capfd.readouterr().err.count("a rank keeps 2 cores busy, and this one may use 1") == 2
