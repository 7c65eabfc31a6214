"""A rank is killed or interrupted while its peers wait."""

import os
import threading
import time

import numpy as np
import pytest

import ferry
from support.faults import (
    FOREVER,
    beside_the_child,
    blames,
    ctrl_c_after,
    die,
    die_leaving_a_child,
    loses,
    with_fault_after,
)
from support.ranks import Rank
from support.serving import HIDDEN, STYLES, Batch, run_every_style, serving_exchange, warm_up


def dies_between_calls(me, before, note):
    """An exchange for each style, so that one death meets them all."""
    batches = [Batch(me, serving_exchange(me), style) for style in STYLES]
    for batch in batches:
        batch.run()
        if before == "combine":
            batch.dispatch()
            batch.compute()
            batch.ep.check()
    me.barrier()
    if me.rank == 1:
        time.sleep(0.3)
        die(note)
    for batch in batches:
        with loses(1, note) if batch is batches[0] else blames(ferry.PeerLost, [1]):
            batch.send_back()() if before == "combine" else batch.queue()
            batch.ep.check()
        assert batch.out is None or np.isnan(me.get(batch.out)).all()
        with blames(ferry.PeerLost, [1], r"lost rank 1 \(pid \d+ on .*, which exited or was killed"):
            batch.ep.barrier()
        batch.ep.close()
    if me.on_gpu:
        import torch

        torch.cuda.synchronize()  # no kernel is left spinning
    survivors = me.among([0, 2])
    with serving_exchange(survivors) as ep:
        run_every_style(survivors, ep)
    return True


@pytest.mark.parametrize("before", ["dispatch", "combine"])
def test_survivors_name_a_killed_rank_and_can_start_anew(lone_ranks, tmp_path, before):
    lived = lone_ranks.run(3, dies_between_calls, before, tmp_path / "death", may_die={1})
    assert lived == [True, None, True]


def child_outlives_its_rank(me, lag, note):
    def all_gather(blob):
        blobs = me.group.all_gather(blob)
        time.sleep(lag if me.rank == 0 else 0)
        return blobs

    with serving_exchange(Rank(ferry.Group(me.rank, me.size, all_gather), me.backend)) as ep:
        if me.rank == 1:
            die_leaving_a_child(note)
        with beside_the_child(note), loses(1, note):
            ep.barrier()
            ep.check()
    return True


@pytest.mark.parametrize("lag", [0, 0.15], ids=["in step", "the survivor is still joining"])
def test_a_forked_child_does_not_hide_its_parents_death(lone_ranks, tmp_path, lag):
    assert lone_ranks.run(2, child_outlives_its_rank, lag, tmp_path / "death", may_die={1}) == [True, None]


def dies_during_creation(me, victim, rounds, note):
    group = me.launched(note)
    if me.rank == victim:
        group = with_fault_after(rounds, lambda: die(note), group)
    with blames(ferry.PeerLost, [victim], f"rank {victim}"):
        serving_exchange(Rank(group, "cpu"))
    return note.exists()


@pytest.mark.cpu
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("rounds", range(3))
def test_a_death_during_creation_is_named(newborn, tmp_path, victim, rounds):
    results = newborn.run(3, dies_during_creation, victim, rounds, tmp_path / "death", may_die={victim})
    assert results == [None if rank == victim else True for rank in range(3)]


def gated_combine(me, ep, batch):
    ready = me.put(np.zeros(len(ep.local_experts), np.int32))
    ep.combine(batch.got.rows, batch.got.route, ready=ready)


# What waits on a CPU, or queues a wait on a GPU.
WAITS = {
    "dispatch": lambda me, ep, batch: ep.dispatch(*batch.inputs),
    "combine": lambda me, ep, batch: ep.combine(batch.got.rows, batch.got.route),
    "a hook": lambda me, ep, batch: ep.dispatch_with_hook(*batch.inputs, **batch.options)[1](),
    "ready signals": gated_combine,
    "barrier": lambda me, ep, batch: ep.barrier(),
    "close": lambda me, ep, batch: ep.barrier(),
    "admit": lambda me, ep, batch: ep.admit(),
    "mask": lambda me, ep, batch: ep.mask([2]),
}


def interrupted(me, wait):
    with serving_exchange(me, timeout=FOREVER) as ep:
        batch = Batch(me, ep, "padded")
        batch.run()
        if me.rank == 2 and wait == "mask":
            ep.close()
        me.barrier()
        if me.rank == 0:
            with ctrl_c_after(0.3):
                WAITS[wait](me, ep, batch)
                ep.close() if wait == "close" else ep.check()
            with blames(ferry.Error, [0], "was interrupted|is closed"):
                ep.barrier()
        me.barrier()
        if me.rank == 1 and wait == "mask":
            ep.mask([2])
            run_every_style(me, ep, [0, 2])
        elif me.rank > 0 and wait != "mask":
            with blames(ferry.PeerLost, [0], "lost rank 0 .*, which gave up"):
                WAITS[wait](me, ep, batch)  # what rank 0 sent may be enough for this one
                ep.barrier()
                ep.check()


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait_and_the_peers_are_told(ranks, wait):
    ranks.run(3, interrupted, wait)


def interrupted_behind_another_thread(me):
    with serving_exchange(me) as ep:
        batch = Batch(me, ep, "expert rings")
        if me.rank == 0:
            first = threading.Thread(target=batch.run)
            first.start()
            time.sleep(0.2)
            with ctrl_c_after(0.2):
                ep.check()
        me.barrier()
        first.join() if me.rank == 0 else batch.run()
        batch.verify()


def test_ctrl_c_ends_a_wait_for_another_threads_call_and_spares_that_call(ranks):
    ranks.run(2, interrupted_behind_another_thread)


def interrupted_before_there_is_an_exchange(me, job):
    if me.rank == 0:
        with ctrl_c_after(0.1):
            me.launched(job)
        with ctrl_c_after(0.1):
            serving_exchange(me.replacing(1, f"ferry 1 2 {os.getpid():012} {'0' * 32}"))
    me.barrier()
    group = me.launched(job)
    if me.rank == 0:
        with ctrl_c_after(0.1):
            serving_exchange(Rank(group, "cpu"))
    me.barrier()


@pytest.mark.cpu
def test_ctrl_c_ends_a_wait_for_a_group_a_creation_or_an_admission(newborn, tmp_path):
    newborn.run(2, interrupted_before_there_is_an_exchange, str(tmp_path))


def takes_its_rows_back(me, layout, interrupted):
    """Rank 1 sums straight from rank 0's arena, with nothing to wait for, after rank 0 has reused that memory."""
    warm_up(me)
    tokens = 40
    x, ids = me.put(np.ones((tokens, HIDDEN), np.float32)), me.put(np.full((tokens, 1), me.rank - 1))
    with serving_exchange(me, timeout=60 if interrupted else 1) as ep:
        got = ep.dispatch(x, ids, layout=layout)
        rows = ep.empty(got.rows.shape, got.rows.dtype) if me.rank == 0 else got.rows
        ep.check()
        me.barrier()
        if me.rank == 0:
            with ctrl_c_after(0.3) if interrupted else pytest.raises(ferry.PeerTimeout):
                ep.combine(rows, got.route)
                ep.check()
            rows[...] = 666
            me.get(rows)
        me.barrier()
        if me.rank == 1:
            out = me.put(np.zeros((tokens, HIDDEN), np.float32))
            with blames(ferry.PeerLost, [0 if interrupted else 1]):
                ep.combine(rows, got.route, out=out)
                ep.check()
            assert np.isnan(me.get(out)).all()
        me.barrier()


@pytest.mark.parametrize(("layout", "interrupted"), [("rank", True), ("padded", True), ("rank", False)])
@pytest.mark.one_node("no rank reads the arena of another across nodes")
def test_rows_that_an_aborted_rank_has_overwritten_never_pass_for_a_result(ranks, layout, interrupted):
    ranks.run(2, takes_its_rows_back, layout, interrupted)
