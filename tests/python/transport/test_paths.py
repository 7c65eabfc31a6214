"""Joining finds a way between hosts, proves it, and says what is wrong with it."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import ferry
from support.commands import FERRY, finish, run, run_ferry, start
from support.faults import blames, signal_at, stderr_into, with_fault_after
from support.ranks import Rank, trials
from support.serving import run_every_style, serving_exchange

pytestmark = [pytest.mark.cpu, pytest.mark.network]


def dead_path(me, hosts):
    """Only the link between ranks 1 and 2 is cut, and only once the TCP links for joining are made."""
    os.environ.update(FERRY_LINK_TIMEOUT="2" if me.rank == 1 else "600", UCX_LOG_LEVEL="fatal")
    hosts.move_to(me.rank)
    group = with_fault_after(4, lambda: me.rank == 0 and hosts.part(1, 2), me.group)
    words = "no path leads from eth0 of rank 1 on host1 to eth0 of rank 2 on host2.* FERRY_NIC"
    with blames(*((ferry.ResourceError, [1, 2]) if me.rank == 1 else (ferry.PeerRefused, [1])), words):
        serving_exchange(Rank(group, "cpu"))
    if me.rank == 0:
        hosts.part(1, 2, apart=False)
    with serving_exchange(me) as ep:
        run_every_style(me, ep)


def test_a_dead_path_fails_the_creation_and_names_both_ends(newborn, hosts):
    newborn.run(3, dead_path, hosts, seconds=60)


def replacement_on_a_dead_path(me, hosts, log):
    """Its links for joining are made, and then its new connections lead nowhere."""
    os.environ["UCX_LOG_LEVEL"] = "fatal"
    hosts.move_to(me.rank)
    with serving_exchange(me, timeout=2) as ep:
        ep.mask([1])
        if me.rank == 1:
            group = with_fault_after(4, drop_ucx_packets, ferry.Group.from_ticket(ep.ticket, 1))
            with pytest.raises((ferry.ResourceError, ferry.PeerRefused), match="no path leads"):
                serving_exchange(Rank(group, "cpu"))
            return
        with stderr_into(log):
            while not log.read_text():
                assert ep.admit() == []
        assert "no path leads from eth0 of rank 0 on host0 to eth0 of rank 1 on host1" in log.read_text()
        run_every_style(me, ep, [1])


def drop_ucx_packets():
    """Only the connections that exist by now can go on."""
    listed = subprocess.run(["ss", "-Htn"], capture_output=True, text=True, check=True).stdout
    pairs = [[end.rpartition(":")[2] for end in line.split()[3:5]] for line in listed.splitlines()]
    lines = [f"rule add priority 1 sport {own} dport {theirs} lookup main" for own, theirs in pairs]
    lines += ["link add name void up type bridge", "route add default dev void table 9", "rule add priority 2 lookup 9"]
    subprocess.run(["ip", "-batch", "-"], input="\n".join(lines), text=True, check=True)


def test_a_replacement_on_a_dead_path_costs_a_warning_that_names_it(newborn, hosts, tmp_path):
    newborn.run(2, replacement_on_a_dead_path, hosts, tmp_path / "warnings", seconds=60)


def stopped_before_it_connects(me):
    os.environ.update(FERRY_LINK_TIMEOUT="1", FERRY_NODE=str(me.rank), FERRY_NIC="lo")
    rounds = 0

    def all_gather(blob):
        nonlocal rounds
        blobs, rounds = me.group.all_gather(blob), rounds + 1
        if rounds == 5 and me.rank == 1:
            with signal_at(time.monotonic() + 2.5, signal.SIGCONT, repeats=True):
                os.kill(os.getpid(), signal.SIGSTOP)
        return blobs

    with serving_exchange(Rank(ferry.Group(me.rank, me.size, all_gather), "cpu")) as ep:
        run_every_style(me, ep)
    return rounds


def test_a_rank_that_is_stopped_is_no_dead_path(newborn):
    assert min(newborn.run(2, stopped_before_it_connects)) > 7  # so the other did find it silent


@pytest.mark.slow
@pytest.mark.unsanitized("UCX is what could abort")
def test_kills_aimed_at_joins_and_admissions_abort_no_healthy_rank():
    job = run(sys.executable, "-m", "support.killing_job", trials(30), OPENBLAS_NUM_THREADS=1)
    assert re.findall("ended (.*)", job.stdout) == ["0 0 0"] * trials(30), job.stdout + job.stderr


def pings(me):
    with me.exchange() as ep:
        assert 0 < ep.ping((me.rank + 2) % 4) < 5
        for peer in me.rank, me.rank ^ 1, 4, -1:
            with blames(ferry.InvalidValue, [me.rank], f"peer is {peer}; name a member on another node"):
                ep.ping(peer)
        ep.barrier()


def test_only_a_member_on_another_node_can_be_pinged(pools):
    pools["2x2"].run(4, pings)


def connections_accepted():
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines() if line[:4] == "Tcp:")
    return int(values[names.index("PassiveOpens")])


def joins_by(me, hosts, interfaces):
    hosts.move_to(me.rank)
    os.environ["NCCL_SOCKET_IFNAME"] = interfaces
    # More addresses that lead to the host, and one on its bridge that leads nowhere.
    lines = [f"address add 10.77.0.{10 * each + me.rank}/24 dev eth0" for each in range(1, 9)]
    lines += [f"address add 10.88.0.{me.rank + 1}/24 dev docker0"]
    subprocess.run(["ip", "-batch", "-"], input="\n".join(lines), text=True, check=True)
    with me.exchange() as ep:
        return ep.ticket, connections_accepted()


def test_a_hosts_addresses_are_dialled_in_turn(newborn, hosts):
    (ticket, accepted), _ = newborn.run(2, joins_by, hosts, "")
    assert "10.88.0.1" in ticket
    assert accepted < 9  # its link and UCX's, and not one for each address


@pytest.mark.parametrize("interfaces", ["eth", "^docker0,lo", "=eth0"])
def test_nccl_socket_ifname_chooses_the_interfaces(newborn, hosts, interfaces):
    (ticket, _), _ = newborn.run(2, joins_by, hosts, interfaces)
    assert "10.77.0.1" in ticket
    assert "10.88." not in ticket


def joins_by_none(me, hosts):
    with pytest.raises(ferry.ResourceError, match=f'NCCL_SOCKET_IFNAME is "ib", but host{me.rank} has no such'):
        joins_by(me, hosts, "ib")


def test_nccl_socket_ifname_must_allow_an_interface(newborn, hosts):
    newborn.run(2, joins_by_none, hosts)


def torchrun_place(rank, size, master="10.77.0.1"):
    return {"RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": 1, "MASTER_ADDR": master, "MASTER_PORT": 29500}


@pytest.mark.command
def test_nodes_may_spell_the_masters_address_differently(hosts):
    meet = sys.executable, "-c", "import ferry; print(len(ferry.Group.from_env().all_gather(b'')))"
    job = [
        start(*hosts.command_on(rank, *meet), **torchrun_place(rank, 2, master))
        for rank, master in enumerate(["localhost", "10.77.0.1"])
    ]
    assert [finish(process).stdout for process in job] == ["2\n"] * 2


@pytest.mark.command
class TestDoctorJoined:
    def job(self, hosts, code=0, **variables):
        doctor = *FERRY, "doctor", "--join", "--json", "--device=cpu", "--megabytes=2"
        job = [start(*hosts.command_on(rank, *doctor), **torchrun_place(rank, 3), **variables) for rank in range(3)]
        return [finish(process, code) for process in job]

    def test_it_names_the_paths_of_a_slow_port(self, hosts):
        hosts.limit("20mbit", only=[1])
        first, *others = self.job(hosts, FERRY_NIC="eth0")
        assert [other.stdout for other in others] == ["", ""]
        report = json.loads(first.stdout)
        findings = {each["name"]: (each["state"], each["detail"]) for each in report["findings"]}
        assert findings["rows"] == ("ok", "right on all 6 paths")
        assert findings["RDMA"][0] == "absent"
        assert [(rank["node"], rank["nic"]) for rank in report["ranks"]] == [(node, "eth0") for node in range(3)]
        assert all(path["round_trip_us"] > 0 for path in report["paths"])
        assert all(path["gb_per_s"] < 0.02 for path in report["paths"] if path["source"] == 1)
        assert findings["bandwidth between nodes"][0] == "slow"
        assert f"rank 1 ({socket.gethostname()} eth0) to rank 2 " in findings["bandwidth between nodes"][1]

    def test_a_failure_to_join_is_said_once(self, hosts):
        said = "".join(each.stderr for each in self.job(hosts, code=1, FERRY_NIC="none0", UCX_LOG_LEVEL="fatal"))
        assert said.count("UCX cannot use none0") == 1
        assert "Traceback" not in said

    def test_it_needs_a_launcher(self):
        assert "the job has one rank" in run_ferry("doctor", "--join", "--device=cpu", code=2).stderr
