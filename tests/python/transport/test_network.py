"""What only ranks on several nodes have. The rest of the suite runs across nodes too; see `SPREADS`."""

import contextlib
import dataclasses
import os
import signal
import socket
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import ferry
from ferry.launch.processes import reserved_port
from ferry.recorder import find_exchanges
from support import reference
from support.cases import Case, RoundTrip, World, assert_same_bits, run_case
from support.commands import FERRY, run
from support.faults import blames, ctrl_c_after, process_state, signal_at, stderr_into
from support.ranks import Pool, nodes_of
from support.serving import run_every_style, serving_exchange
from support.ucx import SYSTEM_UCX, make_up_rdma_ports, ucx_wheel

pytestmark = pytest.mark.network


def two_nodes_of_eight(me):
    case = Case(tokens=(9, 70) * 8, hidden=520, topk=8, num_experts=64, small_ring=True, biases=1)
    for changes in {}, {"layout": "rank"}, {"layout": "padded", "room": 0, "hooked": True}:
        run_case(me, dataclasses.replace(case, **changes))
    with me.exchange(max_tokens=0) as ep:
        return ep.network.nodes


def test_two_nodes_of_eight():
    with contextlib.closing(Pool("cpu", spread="2x2")) as pool:
        assert pool.run(16, two_nodes_of_eight) == [[0] * 8 + [1] * 8] * 16


def two_nodes_of_four(me):
    case = Case(tokens=(300, 1000) * 4, hidden=7168, topk=8, num_experts=64)
    for changes in {}, {"layout": "rank", "cast": "fp8"}, {"layout": "padded", "tokens": (128,) * 8, "room": 0}:
        run_case(me, dataclasses.replace(case, **changes))


@pytest.mark.gpu
def test_two_nodes_of_four_with_wide_rows(pools):
    pools["2x2 cuda"].run(8, two_nodes_of_four)


def on_both(name):
    return pytest.mark.parametrize("pool", [name, pytest.param("2x2 cuda", marks=pytest.mark.gpu)])


def test_sixteen_ranks_start_and_close_in_any_order():
    job = run(sys.executable, "-m", "support.starting_job", 3, OPENBLAS_NUM_THREADS=1)
    assert (job.stdout.split(), job.stderr) == (["0"] * 3, "")


def sums_with_and_without_nodes(me, room):
    world = World(Case(tokens=(30,) * 4, topk=6, room=room))
    with me.exchange(topk=6, hidden=64) as ep:
        route = RoundTrip(me, ep, world).plan_and_dispatch().route
        rows = [world.expert_rows(rank) for rank in range(4)]
        arguments = me.rank, 30, world.plans, rows, "expert", world.weights[me.rank]
        plain, by_nodes = reference.combine(*arguments), reference.combine(*arguments, nodes=nodes_of(4))
        assert plain.tobytes() != by_nodes.tobytes()
        own = me.put(rows[me.rank])
        assert_same_bits("by nodes", me.get(ep.combine(own, route)), by_nodes)
        # A rank chooses for its own tokens.
        assert_same_bits(
            "chosen", me.get(ep.combine(own, route, node_sums=me.rank == 0)), plain if me.rank else by_nodes
        )


@pytest.mark.parametrize("room", [None, 0], ids=["rings", "slots"])
@on_both("3+1")
def test_node_sums_can_be_turned_off_for_the_bits_of_one_node(pools, pool, room):
    pools[pool].run(4, sums_with_and_without_nodes, room)


def sends_while_the_rank_sleeps(me, note):
    x, ids = np.ones((64, 1 << 17), np.float32), np.full((64, 1), 1 - me.rank)  # far more than sockets hold
    with me.exchange(2, x.shape[1], 1, max_tokens=64) as ep:
        got, hook = ep.dispatch_with_hook(me.put(x), me.put(ids), layout="padded", capacity=64)
        while me.rank == 0 and not note.exists():
            time.sleep(0.01)
        hook()
        assert got.rows.all()
        note.touch()


@on_both("2x2")
def test_a_hooked_call_goes_on_sending_while_its_rank_makes_no_call(pools, pool, tmp_path):
    pools[pool].run(2, sends_while_the_rank_sleeps, tmp_path / "received", seconds=60)


def in_nodes(me, **variables):
    return mock.patch.dict(os.environ, FERRY_NODE=str(me.rank), **variables)


def signals_caught():
    (line,) = (each for each in Path("/proc/self/status").read_text().splitlines() if each.startswith("SigCgt"))
    return int(line.split()[1], 16) & 0x7FFFFFFF  # above these, libc has its own for threads


def loads_ucx(me):
    def is_loaded():
        return "libucp" in Path("/proc/self/maps").read_text()

    caught = signals_caught()
    with me.exchange():
        assert not is_loaded()
    with in_nodes(me, FERRY_NIC="lo"), me.exchange():
        assert is_loaded()
        assert signals_caught() == caught


def test_ucx_is_loaded_only_when_needed_and_takes_over_no_signal(newborn):
    newborn.run(2, loads_ucx)


def falls_back(me, folder, layers, variables):
    make_up_rdma_ports(layers[me.rank])
    variables = {"FERRY_UCX_LIBRARY": SYSTEM_UCX} | variables
    with in_nodes(me, UCX_LOG_LEVEL="fatal", **variables), stderr_into(folder / str(me.rank)):
        for _ in range(2):
            with me.exchange() as ep:
                assert (ep.network.nic, ep.network.is_rdma) == ("lo", False)
    return (folder / str(me.rank)).read_text()


@pytest.mark.parametrize(
    ("layers", "variables", "words"),
    [
        ([[], []], {}, "no RDMA port that is up"),
        ([["InfiniBand", "Ethernet"]] * 2, {}, "UCX cannot use fake1:1"),
        ([["InfiniBand"], ["Ethernet"]], {}, "rank 0 has InfiniBand or TCP, and rank 1 has RoCE or TCP"),
        ([["Ethernet"]] * 2, {"UCX_NET_DEVICES": "lo"}, "UCX_NET_DEVICES is lo, though the RDMA port fake0:1 is up"),
        ([["Ethernet"]] * 2, {"NCCL_IB_HCA": "mlx5"}, "NCCL_IB_HCA allows no RDMA port that is up"),
        ([["Ethernet"]] * 2, {"FERRY_UCX_LIBRARY": ucx_wheel()}, "libucp.so.0 has no verbs; install UCX"),
        ([["Ethernet"]] * 2, {"UCX_TLS": "tcp,sm,self"}, "UCX cannot use fake0:1"),
    ],
    ids=[
        "no port",
        "none opens",
        "unlike ports",
        "an interface for MPI",
        "none allowed",
        "no verbs",
        "UCX opens without it",
    ],
)
def test_falling_back_to_tcp_warns_once(newborn, tmp_path, layers, variables, words):
    for said in newborn.run(2, falls_back, tmp_path, layers, variables):
        assert said.count("go over TCP") == said.count(words) == 1
        assert "FERRY_NODE differs. To accept TCP without this warning, set FERRY_NIC=lo" in said


def cannot_open(me, variables, words):
    os.environ["FERRY_UCX_LIBRARY"] = SYSTEM_UCX  # on both ranks, since over loopback unlike versions do not connect
    own = {"FERRY_NIC": "lo", "UCX_LOG_LEVEL": "fatal"} | (variables if me.rank == 1 else {})
    with in_nodes(me, **own), pytest.raises(ferry.ResourceError if me.rank else ferry.PeerRefused, match=words):
        me.exchange()
    with in_nodes(me, FERRY_NIC="lo"), serving_exchange(me) as ep:
        run_every_style(me, ep)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"FERRY_UCX_LIBRARY": "/none/libucp.so.0"}, "need UCX, which does not load .* install UCX"),
        ({"FERRY_NIC": "mlx9_9:1"}, "UCX cannot use mlx9_9:1 .chosen because FERRY_NIC names it"),
        ({"FERRY_INTERFACE": "none0"}, 'FERRY_INTERFACE is "none0", but .* has no such interface'),
    ],
    ids=["no UCX", "no such NIC", "no such interface"],
)
def test_a_network_that_cannot_be_opened_is_named_on_every_rank(newborn, variables, words):
    newborn.run(2, cannot_open, variables, words)


def own_listeners():
    """The addresses, in the kernel's hexadecimal, and the ports at which this process listens."""
    own = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(str(descriptor.readlink()))
    rows = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()[1:]]
    return [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]


def mappings_of_the_window(me):
    with me.exchange() as ep:
        maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        ends = [int(fields[0].split("-")[1], 16) for fields in maps]
        inode = next(fields[4] for fields, end in zip(maps, ends, strict=True) if ep.expert_load.ctypes.data < end)
        return sum(fields[4] == inode for fields in maps)


def test_active_messages_land_through_an_address_that_no_later_window_takes_over(pools):
    assert pools["2x2"].run(2, mappings_of_the_window) == [2, 2]


def closes_unused(me, folder):
    with stderr_into(folder / str(me.rank), descriptor=1):  # where UCX writes
        for _ in range(20):
            me.exchange().close()
    return (folder / str(me.rank)).read_text()


def test_closing_before_any_call_prints_nothing(pools, tmp_path):
    assert pools["4x1"].run(4, closes_unused, tmp_path) == [""] * 4


def strays_at_the_listener(me):
    with serving_exchange(me) as ep, contextlib.ExitStack() as strays:
        assert {address for address, _ in own_listeners()} == {"0100007F"}
        port = int(ep.ticket.split()[5 + me.rank].partition("@")[0])
        assert port in [int(each, 16) for _, each in own_listeners()]
        for words in b"", b"\x09\0", b"\x09\0\0\0half", b"\xff" * 999, b"\x09\0\0\0wrong 1 x":
            strays.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(words)
        me.barrier()
        ep.mask([2])
        if me.rank != 2:
            assert ep.admit() == []
            run_every_style(me, ep, [2])


def test_nodes_on_one_host_listen_on_loopback_alone_and_strays_disturb_nothing(pools):
    pools["4x1"].run(3, strays_at_the_listener)


def moves_to_another_node(me):
    with serving_exchange(me) as ep:
        ep.mask([1])
        if me.rank == 1:
            with mock.patch.dict(os.environ, FERRY_NODE="far", FERRY_NIC="lo"):
                ep = serving_exchange(me.replacing(1, ep.ticket))
        with mock.patch.dict(os.environ, FERRY_NIC="lo"):
            while ep.masked:
                ep.admit()
        assert ep.network.nodes == [0, 1, 0]
        run_every_style(me, ep)
        ep.close()


@pytest.mark.one_node("it names the nodes itself")
def test_an_exchange_on_one_node_can_admit_a_rank_from_another(ranks):
    ranks.run(3, moves_to_another_node)


def captured_on_one_node(me, log):
    import torch

    with serving_exchange(me) as ep:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            ep.barrier()
        ep.mask([1])
        if me.rank == 1:
            with in_nodes(me), pytest.raises(ferry.PeerRefused, match="graphs were captured on one node"):
                serving_exchange(me.replacing(1, ep.ticket))
            return
        with stderr_into(log):
            while not log.read_text():
                assert ep.admit() == []
        run_every_style(me, ep, [1])


@pytest.mark.gpu
def test_graphs_from_one_node_keep_out_a_rank_from_another(pools, tmp_path):
    pools["cuda"].run(2, captured_on_one_node, tmp_path / "warnings")


def too_wide_for_a_work_batch(me):
    import torch

    import deep_ep

    hidden = 16384 + 512
    buffer = deep_ep.Buffer(me.group, 0, 1 << 26, low_latency_mode=True, explicitly_destroy=True)
    x = torch.ones(1, hidden, dtype=torch.bfloat16, device=me.device)
    ids, weights = torch.tensor([[1 - me.rank]], device=me.device), torch.ones(1, 1, device=me.device)
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 4, 2, use_fp8=False)
    with pytest.raises(ferry.InvalidValue, match="the width of x in the log format is 16896"):
        buffer.low_latency_combine(rows, ids, weights, handle, use_logfmt=True)
    assert buffer.low_latency_combine(rows, ids, weights, handle)[0].all()
    buffer.destroy()


@pytest.mark.gpu
def test_rows_too_wide_for_the_log_format_across_nodes_are_refused(pools):
    pools["2x2 cuda"].run(2, too_wide_for_a_work_batch)


def closes_at_once(me):
    """Rank 1 is stopped meanwhile, for long enough to count as silent."""
    tokens = 64 * (1 - me.rank)
    x, ids = np.ones((tokens, 1 << 16), np.float32), np.ones((tokens, 1), int)
    with me.exchange(2, x.shape[1], 1, max_tokens=64) as ep:
        if me.rank == 1:
            with signal_at(time.monotonic() + 2.5, signal.SIGCONT, repeats=True):
                os.kill(os.getpid(), signal.SIGSTOP)
        got, hook = ep.dispatch_with_hook(x, ids, layout="padded")
        if me.rank == 1:
            hook()
            assert got.rows[0, :64].all()
            with blames(ferry.PeerLost, [0], "closed its Exchange"):
                ep.barrier()


def test_rows_still_arrive_after_their_sender_has_called_close(pools):
    pools["2x2"].run(2, closes_at_once)


def ctrl_c_in_close(me):
    pids = me.share(os.getpid())
    ep = me.exchange()
    if me.rank == 0:
        os.kill(pids[1], signal.SIGSTOP)
        while process_state(pids[1]) != "T":
            time.sleep(0.001)
        _still_open = ep.dispatch_with_hook(np.ones((1, 16), np.float32), np.array([[7]]), layout="padded")
        with ctrl_c_after(0.2):
            ep.close()
        os.kill(pids[1], signal.SIGCONT)
    me.barrier()
    ep.close()


def test_ctrl_c_ends_the_wait_for_an_ack(pools):
    pools["2x2"].run(2, ctrl_c_in_close)


def whole_job_is_paused(me):
    with me.exchange() as ep:
        with signal_at(max(me.share(time.monotonic())) + 21, signal.SIGCONT, repeats=True):
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(2.5)
        states = [rank["state"] for rank in find_exchanges(os.getpid(), ep.name)[0]["ranks"]]
        me.barrier()
        return states


@pytest.mark.large
def test_heartbeats_go_on_after_the_whole_job_was_stopped(pools):
    assert pools["2x2"].run(2, whole_job_is_paused) == [["running"] * 2] * 2


def meets_at(me, rendezvous):
    os.environ["FERRY_RENDEZVOUS"] = rendezvous
    return me.launched(rendezvous, timeout=10).all_gather(bytes([me.rank]))


def test_a_rendezvous_on_loopback_listens_at_the_address_given(newborn):
    with reserved_port() as port:
        assert newborn.run(2, meets_at, f"127.0.1.1:{port}") == [[b"\0", b"\1"]] * 2


@pytest.mark.command
def test_the_commands_stand_in_for_nodes():
    demo = run(*FERRY, "demo", "--device=cpu", "-n3", "--nodes=2", "--tokens=8", FERRY_NIC="lo")
    assert "The ranks are on 2 nodes (2 + 1). Rank 0 uses TCP on lo." in demo.stdout
    assert demo.stderr == ""
    assert "--nodes is 3, and there are only 2 ranks" in run(*FERRY, "run", "--nodes=3", "true", code=1).stderr
    assert "drop --ranks and --nodes" in run(*FERRY, "demo", "--join", "-n2", code=2).stderr


def bytes_sent_by_a_new_exchange(me):
    with me.exchange() as ep:
        return ep.network.bytes_sent


def test_joining_has_used_every_connection(pools):
    """Or a rank that dies at once could catch UCX still connecting, which can abort its peers."""
    assert all(pools["4x1"].run(4, bytes_sent_by_a_new_exchange))
