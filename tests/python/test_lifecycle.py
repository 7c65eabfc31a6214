"""Peers that are slow, leave or die, and what closing gives back."""

import os
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import ferry
from support.cases import assert_same_bits, prove_usable


def small_dispatch(me, ep, **options):
    return ep.dispatch(me.put(np.ones((4, 16), np.float32)), me.put(np.arange(8).reshape(4, 2)), **options)


def one_rank_dies(me):
    with me.exchange() as ep:
        got = small_dispatch(me, ep)
        ep.check()
        me.barrier()
        if me.rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        sums = []
        with pytest.raises(ferry.PeerLost, match=r"lost rank 1 \(pid \d+") as caught:  # noqa: PT012
            sums.append(ep.combine(got.rows, got.route))
            ep.check()
        assert caught.value.ranks == [1]
        assert all(np.isnan(me.get(out)).all() for out in sums)
        with pytest.raises(ferry.PeerLost):
            small_dispatch(me, ep)
    return True


def test_survivors_name_a_rank_that_was_killed(lone_ranks):
    assert lone_ranks.run(3, one_rank_dies, may_die={1}) == [True, None, True]


def one_rank_leaves(me):
    ep = me.exchange()
    prove_usable(me, ep)
    if me.rank == 0:
        ep.close()
        ep.close()
        with pytest.raises(ValueError, match="the Exchange is closed"):
            small_dispatch(me, ep)
        return
    time.sleep(0.3)
    ep.check()  # a peer that finished its calls and left is not a lost peer
    with pytest.raises(ferry.PeerLost) as caught:
        small_dispatch(me, ep)
    assert caught.value.ranks == [0]
    ep.close()


def test_a_rank_that_left_spoils_only_later_calls(ranks):
    ranks.run(3, one_rank_leaves)


def one_rank_never_comes(me):
    with me.exchange(timeout=0.5) as ep:
        if me.rank == 0:
            with pytest.raises(ferry.PeerTimeout, match=r"for rank 1 \(pid") as caught:
                small_dispatch(me, ep)
            assert caught.value.ranks == [1]
        me.barrier()
        if me.rank == 1:
            with pytest.raises(ferry.PeerLost, match=r"rank 0 .* gave up"):  # noqa: PT012
                small_dispatch(me, ep)  # the counts that rank 0 left are enough for a GPU's host to return
                ep.check()


def test_a_wait_ends_at_its_limit(ranks):
    ranks.run(2, one_rank_never_comes)


def one_rank_is_slow(me, log):
    with mock.patch.dict(os.environ, FERRY_WARN_AFTER="0.2"), me.exchange() as ep:
        if me.rank == 1:
            time.sleep(1)
            prove_usable(me, ep)
            return
        stderr = os.dup(2)
        with open(log, "w") as file:
            os.dup2(file.fileno(), 2)
        try:
            prove_usable(me, ep)
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def test_a_slow_rank_is_named_once_and_waited_for(ranks, tmp_path):
    ranks.run(2, one_rank_is_slow, tmp_path / "log")
    assert (tmp_path / "log").read_text().count("in step 1 for rank 1 (pid") == 1


def interrupted_wait(me):
    with me.exchange() as ep:
        if me.rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
            # The timer's thread runs only if the wait has released the interpreter lock.
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                small_dispatch(me, ep)
            with pytest.raises(ferry.Error, match="was interrupted"):
                small_dispatch(me, ep)
        me.barrier()


def test_ctrl_c_interrupts_a_wait(ranks):
    ranks.run(2, interrupted_wait)


def held_resources():
    windows = sum("memfd:ferry" in line for line in Path("/proc/self/maps").read_text().splitlines())
    return windows, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), sorted(os.listdir("/dev/shm"))


def create_and_close(me):
    with me.exchange() as ep:
        prove_usable(me, ep)
        during = held_resources()
    before = held_resources()
    assert during[0] > before[0] == 0
    for _ in range(10):
        with me.exchange() as ep:
            got = small_dispatch(me, ep)
    assert held_resources() == before
    assert_same_bits("an old output", me.get(got.rows), np.ones((8, 16), np.float32))


def test_closing_gives_everything_back(ranks):
    ranks.run(2, create_and_close)


def fork_a_child(me):
    with me.exchange() as ep:
        if (child := os.fork()) == 0:
            try:
                small_dispatch(me, ep)
            except ferry.Error as error:
                ep.close()
                os._exit(0 if "forked child" in str(error) else 1)
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        prove_usable(me, ep)


@pytest.mark.cpu
def test_a_forked_child_disturbs_nothing(pools):
    pools["cpu"].run(2, fork_a_child)
