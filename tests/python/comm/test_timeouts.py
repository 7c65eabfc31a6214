"""Healthy jobs do not fail or stand still: slow calls, planned leaves, stopped peers and threads that only look."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ferry
from support import internals
from support.cases import prove_usable
from support.faults import blames, process_state
from support.ranks import trials

TIMEOUT = 1.5
LONG = TIMEOUT + 3  # ranks that all wait get 2 s more


@contextlib.contextmanager
def in_a_thread(work):
    """`work` gets an event, which is set when the block ends."""
    ended = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(work, ended)
        try:
            yield
        finally:
            ended.set()
            result.result()


def slow_down(pid, ended):
    while not ended.wait(0.01):
        os.kill(pid, signal.SIGSTOP)
        time.sleep(0.25)
        os.kill(pid, signal.SIGCONT)


def long_dispatch(me):
    """The batch grows until one call outlasts the timeout. A CPU is also stopped for most of the time."""
    pid = me.share(os.getpid())[0]
    slows = me.rank == 1 and not me.on_gpu
    hidden = 4 if me.on_gpu else 128  # so that most of the time is in one step
    with me.exchange(3, hidden, 1, max_tokens=0, timeout=TIMEOUT, ring_bytes=49152, num_sms=1, auto_mask=True) as ep:
        tokens, seconds = 1 << 13, 1e-3
        while seconds < LONG:
            tokens = int(tokens * min(4, 1.3 * LONG / seconds))
            own = tokens if me.rank == 0 else 0
            x, ids = me.put(np.ones((own, hidden), np.float32)), me.put(np.full((own, 1), 2, np.int32))
            me.barrier()
            with in_a_thread(lambda ended: slows and slow_down(pid, ended)):
                start = time.monotonic()
                got = ep.dispatch(x, ids, layout="rank")
                ep.barrier()
                ep.check()
                seconds = time.monotonic() - start
            assert int((got.rows == 1).sum()) == hidden * tokens * (me.rank == 2)
            seconds = min(me.share(seconds))
        assert ep.masked == []


@pytest.mark.slow
@pytest.mark.one_spread
def test_a_call_that_makes_progress_does_not_time_out(ranks):
    ranks.run(3, long_dispatch)


def slow_experts(me):
    with me.exchange(2, 16, 1, max_tokens=8, timeout=TIMEOUT) as ep:
        got = ep.dispatch(me.put(np.ones((8, 16), np.float32)), me.put(np.full((8, 1), 1 - me.rank)), layout="padded")
        ready = me.put(np.zeros((1, 16), np.int32))
        stream = contextlib.nullcontext()
        if me.on_gpu:
            import torch

            stream = torch.cuda.stream(torch.cuda.Stream())

        def experts(_):
            with stream:
                for row in range(8):
                    time.sleep(TIMEOUT / 4)
                    ready[0, row : row + 1] += 1

        for row in range(8):
            ready[0, row : row + 1] += 0  # loads the kernel for each alignment
        ep.check()
        me.barrier()
        with in_a_thread(experts):
            out = ep.combine(got.rows, got.route, ready=ready, block_rows=1)
            ep.check()
        assert (me.get(out) == 1).all()


@pytest.mark.one_spread
def test_nor_does_a_combine_whose_ready_signals_come_one_by_one(ranks):
    ranks.run(2, slow_experts)


def rows_that_never_come(me):
    """Both ranks have sent all that they will, so there is nobody to blame."""
    with me.exchange(2, 16, 1, timeout=0.5 + TIMEOUT) as ep:
        x, ids = me.put(np.ones((2, 16), np.float32)), me.put(np.array([[0], [1]]))
        got = ep.dispatch(x, ids, layout="padded", capacity=2)
        internals.tables_of(got.route)[1][...] = 0  # only a bug could do this
        with blames((ferry.PeerTimeout, ferry.PeerLost), []):
            ep.combine_with_hook(got.rows, got.route)[1]()
            ep.check()


@pytest.mark.slow
@pytest.mark.one_spread
def test_a_wait_for_which_no_rank_is_late_times_out_too(ranks):
    ranks.run(2, rows_that_never_come)


def planned_leaves(me, count):
    tokens = 6000 if me.rank == 4 else 4
    ids = np.tile(np.arange(me.size), (tokens, 1))
    ids[4:, 1:] = -1
    x, ids = me.put(np.ones((tokens, 64), np.float32)), me.put(ids)
    for _ in range(count):
        with me.exchange(me.size, 64, me.size, max_tokens=4, ring_bytes=1 << 17) as ep:
            got = ep.dispatch(x, ids)
            out = ep.combine(got.rows, got.route)
            ep.mask([3])
            assert me.get(out)[:, 0].tolist() == [me.size] * 4 + [1] * (tokens - 4)


def test_a_planned_leave_spoils_no_call_that_every_rank_has_made(ranks):
    ranks.run(5, planned_leaves, trials(4 if ranks.backend == "cuda" else 12), seconds=3600)


def close_beside_a_stopped_peer(me):
    pid = me.share(os.getpid())[1]
    with me.exchange(timeout=600) as ep:
        prove_usable(me, ep)
        x, ids = me.put(np.ones((3, 16), np.float32)), me.put(np.full((3, 2), 7))
        if me.rank == 1:
            got, hook = ep.dispatch_with_hook(x, ids, layout="padded")
            me.delay(0.1)
            me.get(x)
            os.kill(pid, signal.SIGSTOP)
            hook()
            assert me.get(got.counts).tolist() == [0, 0, 0, 12]
            return
        while process_state(pid) != "T":
            time.sleep(0.01)
        try:
            ep.dispatch_with_hook(x, ids, layout="padded")[1]()
            ep.close()
        finally:
            os.kill(pid, signal.SIGCONT)


@pytest.mark.one_spread
def test_close_returns_while_a_peer_is_stopped_which_then_finds_its_rows(ranks):
    ranks.run(2, close_beside_a_stopped_peer, seconds=60)


def looking_while_a_thread_waits(me):
    with me.exchange() as ep:

        def call(_):
            ep.barrier()
            ep.check()

        load = ep.expert_load
        with in_a_thread(call) if me.rank == 0 else contextlib.nullcontext():
            time.sleep(0.2)
            assert (ep.masked, len(ep.network.nodes), len(ep.local_experts)) == ([], 2, 4)
            assert ep.wait_nanoseconds.shape == (2,)
            assert not ep.in_arena(load)
            me.barrier()
        if me.rank == 1:
            call(None)


def test_a_thread_can_look_at_an_exchange_while_another_waits_in_it(ranks):
    ranks.run(2, looking_while_a_thread_waits, seconds=30)


def reading_while_placing(me, count):
    experts = np.arange(4096).reshape(2, -1)
    placements = [ferry.Placement(4096, each.tolist()) for each in (experts, experts[::-1])]
    with me.exchange(4096, placement=placements[0]) as ep:

        def read(ended):
            while not ended.is_set():
                assert ep.local_experts in experts.tolist()

        with in_a_thread(read):
            for turn in range(count):
                ep.place(placements[turn % 2])


@pytest.mark.one_node("no rank reads another's placement")
def test_a_thread_reads_the_old_placement_or_the_new_one(ranks):
    ranks.run(2, reading_while_placing, trials(50), seconds=3600)
