"""Groups of more ranks than one node holds, and the limits that they run into."""

import contextlib
import os
import resource
from pathlib import Path
from unittest import mock

import pytest

import ferry
from support.cases import Case, RoundTrip, World, prove_usable
from support.faults import blames, die
from support.hosts import hosts_on_a_switch
from support.ranks import Pool

pytestmark = [pytest.mark.cpu, pytest.mark.network]

RANKS = 74
LAST = RANKS - 1


@pytest.fixture
def two_nodes():
    with contextlib.closing(Pool("cpu", spread="2x2")) as pool:
        yield pool


def more_than_a_node(me, note):
    os.nice(19)  # or so many busy processes would starve the tests beside this one
    options = {"num_experts": RANKS, "hidden": 8, "topk": 4, "max_tokens": 0, "ring_bytes": 1 << 19}
    for variables, words in (
        ({"FERRY_NODE": "one"}, "in the node of rank 0 .* at most 72; .* FERRY_NODE"),
        ({"FERRY_TEST_LOCAL_FABRIC": "1"}, "in the NVLink domain of rank 0 .* at most 72; set FERRY_FABRIC=0"),
    ):
        refused = blames(ferry.InvalidValue, [72, 73], f"rank {me.rank}, Exchange: the group has 74 ranks {words}")
        with mock.patch.dict(os.environ, variables), refused:
            me.exchange(**options)

    tokens = tuple(100 if rank in (0, LAST) else rank % 2 for rank in range(RANKS))
    world = World(Case(tokens=tokens, hidden=8, topk=4, num_experts=RANKS))
    assert world.plans[LAST].rows
    with me.exchange(**options) as ep:
        trip = RoundTrip(me, ep, world)
        trip.combine(trip.plan_and_dispatch().route)
        me.barrier()
        if me.rank == LAST:
            die(note)
        with blames(ferry.PeerLost, [LAST], f"lost rank {LAST} "):
            ep.barrier()
    return True


@pytest.mark.large
def test_more_ranks_than_a_node_holds_need_two_nodes_and_name_their_dead(two_nodes, tmp_path):
    assert two_nodes.run(RANKS, more_than_a_node, tmp_path / "death", may_die={LAST}) == [True] * LAST + [None]


def is_short_of_files(me, hard):
    limit = len(os.listdir("/proc/self/fd")) + 14
    if me.rank == 0:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit if hard else 1024))
    if hard:
        words = r"rank 0.* 4 ranks on other nodes need 12 more open files, .* \(`ulimit -Hn`\) by \d+"
        with blames(ferry.ResourceError if me.rank == 0 else ferry.PeerRefused, [0], words):
            me.exchange()
        return
    with me.exchange() as ep:
        prove_usable(me, ep)
        assert len(os.listdir("/proc/self/fd")) > limit


@pytest.mark.parametrize("hard", [False, True])
def test_the_soft_limit_on_open_files_is_raised_and_the_hard_one_is_named(two_nodes, hard):
    two_nodes.run(8, is_short_of_files, hard)


def queues_too_few(me, hosts):
    hosts.move_to(min(me.rank, 1))
    if me.rank == 0:
        Path("/proc/sys/net/core/somaxconn").write_text("2")  # of this namespace alone
    words = "3 of the group's ranks call this one at once, and host0 queues only 2 .*net.core.somaxconn"
    with blames(ferry.ResourceError if me.rank == 0 else ferry.PeerRefused, [0], words):
        me.exchange()


def test_a_host_that_queues_too_few_connections_is_named(newborn):
    with hosts_on_a_switch(2) as hosts:
        newborn.run(4, queues_too_few, hosts)
