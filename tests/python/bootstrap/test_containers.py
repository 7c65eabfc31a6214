"""Ranks in containers, which hide or fake what they know of each other and of the machine."""

import os
import socket
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import ferry
from support import containers, internals
from support.cases import Case, RoundTrip, World, prove_usable
from support.faults import die, loses
from support.ranks import Rank
from support.reference import BF16
from support.serving import run_every_style, serving_exchange


def small_dev_shm(me, flags, refusal):
    containers.unshare(containers.MOUNTS)
    containers.mount("tmpfs", "/dev/shm", flags, "size=1m")
    with pytest.raises(OSError, match=refusal):
        Path("/dev/shm/probe").write_bytes(bytes(2 << 20))
    with me.exchange(arena_bytes=256 << 20) as ep:
        ep.empty(256 << 20, np.uint8)[::4096] = 1  # a page with no memory behind it would be a bus error
        RoundTrip(me, ep, World(Case(tokens=(200, 300), layout="rank", arena=frozenset({0, 1})))).run()
        prove_usable(me, ep)


@pytest.mark.cpu
@pytest.mark.parametrize(("flags", "refusal"), [(0, "No space left"), (containers.READ_ONLY, "Read-only")])
def test_windows_need_no_room_in_dev_shm(newborn, flags, refusal):
    newborn.run(2, small_dev_shm, flags, refusal)


def untraceable(me, backend):
    containers.forbid_tracing()
    peer = int(me.group.all_gather(b"%d" % os.getpid())[1 - me.rank])
    with pytest.raises(PermissionError):
        os.readlink(f"/proc/{peer}/fd/1")
    me = Rank(me.group, backend)
    with me.exchange() as ep:
        prove_usable(me, ep)


def test_ranks_that_may_not_trace_each_other(ranks, newborn):
    newborn.run(2, untraceable, ranks.backend)


def same_pid(me, backend, note):
    containers.enter_pid_namespace()
    containers.forbid_tracing()
    assert os.getpid() == 2
    me = Rank(me.group, backend)
    with me.exchange() as ep:
        prove_usable(me, ep)
        inputs = me.put(np.ones((4, 16), BF16)), me.put(np.arange(8).reshape(4, 2))
        me.barrier()
        if me.rank == 1:
            time.sleep(0.2)
            die(note)
        with loses(1, note):
            ep.dispatch(*inputs)
    return True


def test_a_death_is_seen_between_ranks_with_the_same_pid(ranks, newborn, tmp_path):
    assert newborn.run(2, same_pid, ranks.backend, tmp_path / "death", may_die={1}) == [True, None]


def own_visible_card(me, uuids):
    os.environ["CUDA_VISIBLE_DEVICES"] = uuids[me.rank]
    me = Rank(me.group, "cuda")
    (card,) = internals.cuda_info().gpus
    with me.exchange(num_sms=1000) as ep:
        assert (ep.device, card.uuid) == ("cuda:0", uuids[me.rank])
        assert ep.num_sms == card.sms // uuids.count(card.uuid)  # only ranks on one card split its SMs
        prove_usable(me, ep)


@pytest.mark.gpu
def test_each_rank_calls_its_own_card_zero(newborn):
    gpus = internals.cuda_info().gpus
    newborn.run(2, own_visible_card, [gpus[rank % len(gpus)].uuid for rank in range(2)])


def assert_apart(me, nodes, reason):
    with serving_exchange(me) as ep:
        assert ep.network.nodes == nodes
        assert reason in ep.network.why_apart
        run_every_style(me, ep)


def two_islands(me):
    with mock.patch.dict(os.environ, FERRY_NODE=f"island {me.rank // 2}", FERRY_NIC="lo"):
        assert_apart(me, [0, 0, 1, 1], "ranks 0 and 2, FERRY_NODE differs")
    with mock.patch.dict(os.environ, FERRY_NODE="mainland"), me.exchange() as ep:
        assert ep.network == ferry.Network([0] * 4, "", "", 0)
        prove_usable(me, ep)


@pytest.mark.one_node("it names the nodes itself")
def test_ranks_that_cannot_share_memory_use_the_network(ranks):
    ranks.run(4, two_islands)


def one_name_two_networks(me, backend):
    containers.unshare(containers.NETWORK)
    assert len(set(me.group.all_gather(socket.gethostname().encode()))) == 1
    with pytest.raises(ferry.ResourceError, match=r"the ranks span hosts, but .* has no interface"):
        Rank(me.group, backend).exchange()


@pytest.mark.one_node("it makes the nodes itself")
def test_the_same_host_name_does_not_make_one_node(ranks, newborn):
    newborn.run(2, one_name_two_networks, ranks.backend)


def two_names_one_network(me, backend):
    containers.unshare(containers.HOST_NAME)
    socket.sethostname(f"pod-{me.rank}")
    me = Rank(me.group, backend)
    with me.exchange() as ep:
        prove_usable(me, ep)
    return socket.gethostname()


def test_different_host_names_do_not_make_two_nodes(ranks, newborn):
    assert newborn.run(2, two_names_one_network, ranks.backend) == ["pod-0", "pod-1"]
