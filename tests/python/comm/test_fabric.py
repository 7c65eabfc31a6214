"""An NVLink domain that spans hosts is one node. Descriptors stand in for the driver's fabric handles."""

import contextlib
import os
import time
from unittest import mock

import numpy as np
import pytest

import ferry
from support.cases import Case, run_case
from support.faults import beside_the_child, blames, die_leaving_a_child
from support.ranks import Pool
from support.serving import run_every_style, serving_exchange, warm_up

from test_deaths import takes_its_rows_back
from test_replacing import graphs_across_changes, killed_and_replaced, ranks_take_turns_to_leave
from test_sleep import sleeps_between_batches
from test_teardown import leaves_after_its_send

pytestmark = pytest.mark.network

BACKENDS = [pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=BACKENDS)
def domain(request):
    """Two hosts. There is no MPS, since a rank may be killed."""
    with contextlib.closing(Pool(request.param, {"FERRY_TEST_LOCAL_FABRIC": "1"}, spread="2x2")) as pool:
        yield pool


def serves_as_one_node(me):
    run_case(me, Case(tokens=(70, 0, 9, 33), layout="rank", arena=frozenset({0, 3}), small_ring=True))
    with serving_exchange(me) as ep:
        run_every_style(me, ep)
        assert ep.network == ferry.Network([0, 0, 0, 0], "", "", 0)
        x, ids = me.put(np.ones((1, 4), np.float32)), me.put(np.zeros((1, 1), np.int64))
        for layout in ("first", "second", "third"):  # the reason crosses the network, and the refusal does not
            with blames(ferry.InvalidValue if me.rank == 3 else ferry.PeerRefused, [3], f"layout is '{layout}'"):
                ep.dispatch(x, ids, layout=layout if me.rank == 3 else "rank")


def one_rank_is_outside(me, reason, outside):
    with mock.patch.dict(os.environ, outside if me.rank == 3 else {}), serving_exchange(me) as ep:
        run_every_style(me, ep)
        assert (ep.network.nodes, ep.network.why_apart) == ([0, 0, 1, 1], reason)
        assert ep.network.bytes_sent > 0


def test_hosts_are_one_node_if_all_ranks_share_a_domain(domain):
    domain.run(4, serves_as_one_node)
    domain.run(4, one_rank_is_outside, "for ranks 0 and 2, FERRY_NODE differs", {"FERRY_FABRIC": "0"})


def test_ranks_of_a_domain_may_leave_die_and_return(domain, tmp_path):
    domain.run(3, leaves_after_its_send)
    domain.run(2, takes_its_rows_back, "rank", True)
    domain.run(3, ranks_take_turns_to_leave)
    if domain.backend == "cuda":
        domain.run(3, graphs_across_changes)
    assert domain.run(4, killed_and_replaced, 2, True, tmp_path / "death", may_die={2})[2] is None


def test_a_domain_sleeps_and_wakes(domain):
    domain.run(4, sleeps_between_batches)


def refuses_a_call_beside_a_dead_rank(me, note):
    warm_up(me)
    x, ids = me.put(np.ones((1, 4), np.float32)), me.put(np.zeros((1, 1), np.int64))
    with serving_exchange(me) as ep:
        me.barrier()
        if me.rank == 1:
            die_leaving_a_child(note)
        with beside_the_child(note):
            while not note.exists():
                time.sleep(0.01)
            time.sleep(0.05)
            start = time.monotonic()
            with pytest.raises((ferry.InvalidValue, ferry.PeerLost)):
                ep.dispatch(x, ids, layout="none")
            # Only the clock shows it: a wait for an ack gives up after 2 s, whatever the timeout, and says nothing.
            assert time.monotonic() - start < 2
            with blames(ferry.PeerLost, [1]):
                ep.barrier()
                ep.check()


def test_a_refusal_waits_for_no_ack_from_a_dead_ranks_child(domain, tmp_path):
    domain.run(2, refuses_a_call_beside_a_dead_rank, tmp_path / "death", may_die={1})


def test_a_wrong_setting_is_named(monkeypatch):
    monkeypatch.setenv("FERRY_FABRIC", "yes")
    with pytest.raises(ferry.InvalidValue, match='FERRY_FABRIC is "yes"; set it to 0 or 1'):
        ferry.Exchange(ferry.Group(0, 1, lambda blob: [blob]), 1, 1, 1)
