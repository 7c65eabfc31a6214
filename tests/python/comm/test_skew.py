"""A live peer that is late is waited for, and named."""

import os
import re
import signal
import socket
import time
from unittest import mock

import pytest

import ferry
from support.faults import blames, stderr_into
from support.ranks import Rank
from support.serving import Batch, serving_exchange, warm_up


def late_after_a_round_trip(me, folder, warn_after, delay):
    """Ranks 1 and 3 are late; the others return their warnings."""
    warm_up(me)
    with mock.patch.dict(os.environ, warn_after), serving_exchange(me, timeout=None) as ep:
        batch = Batch(me, ep, "padded")
        batch.queue()
        batch.verify()
        me.barrier()
        with stderr_into(folder / str(me.rank)):
            time.sleep(delay * (me.rank % 2))
            batch.run()
    return os.getpid(), (folder / str(me.rank)).read_text()


def assert_one_warning_names_the_late_ranks(results, waited):
    host = re.escape(socket.gethostname())
    last_call = r"last call: combine, number 2, which returned \d+ s ago; finished step 2"
    late = ", ".join(rf"rank {rank} \(pid {results[rank][0]} on {host}; {last_call}\)" for rank in (1, 3))
    for rank, (_, warnings) in enumerate(results):
        expected = rf"ferry: rank {rank} has waited {waited} s in step 3 for {late}, and goes on waiting.*\n"
        assert re.fullmatch("" if rank % 2 else expected, warnings), warnings


def test_late_ranks_are_named_once_and_waited_for(ranks, tmp_path):
    results = ranks.run(4, late_after_a_round_trip, tmp_path, {"FERRY_WARN_AFTER": "1"}, 2.5)
    assert_one_warning_names_the_late_ranks(results, 1)


@pytest.mark.cpu
@pytest.mark.large
def test_by_default_the_warning_comes_after_thirty_seconds(pools, tmp_path):
    assert_one_warning_names_the_late_ranks(pools["cpu"].run(4, late_after_a_round_trip, tmp_path, {}, 33), 30)


def one_rank_never_comes(me, options, variables):
    """Only rank 0's limit is short, and it passes its verdict on."""
    warm_up(me)
    with mock.patch.dict(os.environ, variables if me.rank == 0 else {}):
        ep = serving_exchange(me, **options if me.rank == 0 else {})
    batch = Batch(me, ep, "expert rings")
    me.barrier()
    if me.rank != 2:
        words = "raise timeout= or FERRY_TIMEOUT" if me.rank == 0 else "rank 0 gave up waiting"
        with blames(ferry.PeerTimeout, [2], r"for rank 2 \(pid \d+ on .*; no call yet") as caught:
            batch.run()
        assert words in str(caught.value)
    me.barrier()
    if me.rank == 2:
        with blames(ferry.PeerLost, [2], r"rank 0 \(pid.* gave up waiting for this rank"):
            batch.run()
    ep.close()


@pytest.mark.parametrize(
    ("options", "variables"), [({"timeout": 1}, {"FERRY_TIMEOUT": "500"}), ({"timeout": None}, {"FERRY_TIMEOUT": "1"})]
)
def test_past_the_limit_all_blame_the_late_rank_and_not_the_one_that_gave_up(ranks, options, variables):
    ranks.run(3, one_rank_never_comes, options, variables)


def stopped_inside_a_call(me):
    """Rank 1's last word was that it is waiting, as the innocent rank 2 is."""
    pids = me.share(os.getpid())
    with serving_exchange(me, timeout=1.5 if me.rank == 0 else 60) as ep:
        batch = Batch(me, ep, "expert rings")
        me.barrier()
        if me.rank == 0:
            time.sleep(0.3)
            os.kill(pids[1], signal.SIGSTOP)
        with blames(ferry.PeerLost if me.rank == 1 else ferry.PeerTimeout, [1]):
            batch.run()
        os.kill(pids[1], signal.SIGCONT)


@pytest.mark.cpu
def test_a_stopped_process_is_blamed_and_the_ranks_that_wait_for_it_are_not(pools):
    pools["cpu"].run(3, stopped_inside_a_call)


def whole_job_is_paused(me, call):
    """As by Ctrl-Z. Rank 0 was waiting, and must not count the pause against its peer."""
    pids = me.share(os.getpid())
    with serving_exchange(me, timeout=1.5) as ep:
        if me.rank == 2 and call == "mask":
            return ep.mask([2])
        if me.rank == 1:
            time.sleep(0.2)
            os.kill(pids[0], signal.SIGSTOP)
            time.sleep(2)
            os.kill(pids[0], signal.SIGCONT)
            time.sleep(0.2)
        return ep.mask([2]) if call == "mask" else ep.barrier()


@pytest.mark.cpu
@pytest.mark.parametrize(("size", "call"), [(2, "barrier"), (3, "mask")])
def test_time_spent_stopped_does_not_count_as_waiting(pools, size, call):
    pools["cpu"].run(size, whole_job_is_paused, call)


def late_to_create(me, folder):
    group, pids = me.launched(folder), me.share(os.getpid())
    os.environ.update(FERRY_WARN_AFTER="0.5", FERRY_TIMEOUT="1.5")
    if me.rank != 2:
        late = rf"for rank 2 \(pid {pids[2]} on .*\) to call its group's all_gather, as creating an Exchange does"
        with stderr_into(folder / str(me.rank)), blames(ferry.PeerTimeout, [2], f"{late}.*raise FERRY_TIMEOUT"):
            serving_exchange(Rank(group, "cpu"))
        assert len(re.findall(late, (folder / str(me.rank)).read_text())) == 1
    me.barrier()


@pytest.mark.cpu
def test_a_rank_that_is_late_to_create_its_exchange_is_named_by_all(newborn, tmp_path):
    newborn.run(3, late_to_create, tmp_path)
