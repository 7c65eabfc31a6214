"""With `enable_shrink`, the low-latency calls of `deep_ep.Buffer` go on without a rank."""

import ctypes
import itertools
import mmap
import os
import random
import signal
import sys
import time

import numpy as np
import pytest
import torch

import ferry
from deep_ep import Buffer
from support.deep_ep_v1 import fails, low_latency_buffer, opened, same
from support.faults import ctrl_c_after, die, process_state, signal_at
from support.ranks import trials
from support.shrinking import Engine, batch_without, masked, short_timeout_buffer

pytestmark = pytest.mark.sanitized_on_one_node


def leaves_before(me, call, note=None):
    """The last rank dies if it has a `note` to leave, and otherwise destroys its buffer."""
    last = me.size - 1
    with opened(low_latency_buffer(me, enable_shrink=True)) as buffer:
        whole, part = batch_without(me), batch_without(me, [last])
        whole.run(buffer)
        load = me.put(np.zeros(whole.local, np.int32))
        if call == "combine":
            whole.dispatch(buffer)
        assert masked(me, buffer) == []
        if me.rank == last:
            return die(note) if note else None

        time.sleep(0.2 * me.rank)  # rank 0 is still waiting for rank 1 when it leaves the last one out
        if call == "dispatch":
            part.dispatch(buffer, "fp8", cumulative_local_expert_recv_stats=load, return_recv_hook=True)
            part.finish()
            part.verify_dispatch()
            same(me, "the load", load, part.counts)
        elif call == "combine":
            whole.combine(buffer, async_finish=True)
            whole.finish()
            whole.verify_dispatch()
            whole.verify_combine(absent=[last])
        else:
            buffer.clean_low_latency_buffer(whole.most, whole.hidden, whole.experts)
        assert masked(me, buffer) == [last]

        part.run(buffer)
        buffer.get_next_low_latency_combine_buffer(whole.handle).copy_(whole.answers)
        whole.combine(buffer, zero_copy=True)  # with a handle from before the mask
        whole.verify_combine(absent=[last])
    return True


@pytest.mark.parametrize("call", ["dispatch", "combine", "clean"])
def test_the_first_call_that_misses_a_destroyed_rank_masks_it_and_completes(torch_ranks, call):
    torch_ranks.run(3, leaves_before, call)


def test_a_combine_completes_without_a_rank_that_died_after_the_dispatch(lone_torch_ranks, tmp_path):
    assert lone_torch_ranks.run(3, leaves_before, "combine", tmp_path / "death", may_die={2}) == [True, True, None]


def mistakes(me):
    with opened(low_latency_buffer(me, enable_shrink=True)) as buffer:
        batch = batch_without(me).run(buffer)
        for rank in (-1, me.size, None):
            with pytest.raises(RuntimeError, match="rank_to_mask"):
                buffer.low_latency_update_mask_buffer(rank, True)
        with pytest.raises(RuntimeError, match="mask_status"):
            buffer.low_latency_query_mask_buffer(batch.got_counts)
        for call, name in [(batch.combine, "topk_weights"), (batch.dispatch, "topk_idx")]:
            with fails(me, buffer, ferry.InvalidType if me.rank == 1 else ferry.PeerRefused, name, [1]):
                call(buffer, **{name: None} if me.rank == 1 else {})
        batch.run(buffer)
        assert masked(me, buffer) == []


def test_a_bad_argument_masks_nobody(torch_ranks):
    torch_ranks.run(3, mistakes)


def without_the_flags(me):
    with opened(Buffer(me.group)) as buffer, pytest.raises(RuntimeError, match="low_latency_mode"):
        batch_without(me).dispatch(buffer)
    with opened(low_latency_buffer(me)) as buffer:
        for call in (
            buffer.low_latency_clean_mask_buffer,
            lambda: buffer.low_latency_update_mask_buffer(0),
            lambda: masked(me, buffer),
        ):
            with pytest.raises(RuntimeError, match="enable_shrink"):
                call()
        batch = batch_without(me).run(buffer)
        if me.rank != 2:
            with fails(me, buffer, ferry.PeerLost, "enable_shrink", [2]):
                batch.dispatch(buffer)


def test_without_enable_shrink_there_are_no_masks_and_a_lost_rank_is_an_error(torch_ranks):
    torch_ranks.run(3, without_the_flags)


def missed_by_a_replay(me):
    with opened(low_latency_buffer(me, enable_shrink=True)) as buffer:
        whole, part = batch_without(me).run(buffer), batch_without(me, [2])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            whole.queue(buffer, return_recv_hook=True)
        graph.replay()
        whole.verify()
        if me.rank == 2:
            return
        whole.answers.copy_(part.answers)
        graph.replay()
        assert masked(me, buffer) == [2]
        for name in ("cast", "got", "got_counts", "handle", "combined"):
            setattr(part, name, getattr(whole, name))
        part.verify()


def test_a_replay_completes_without_a_rank_that_has_left(cuda_ranks):
    cuda_ranks.run(3, missed_by_a_replay)


def late_once(me, count):
    with short_timeout_buffer(me) as buffer:
        engine = Engine(me, buffer)
        for turn in range(count):
            late = (turn + 2) % me.size
            if me.rank != late:
                for _ in range(2):
                    assert engine.step() == ({engine.everyone - 2**late}, [late])
            me.barrier()
            if me.rank == late:
                values, mask = engine.step()
                assert (values, late in mask) == ({-1}, True)
            me.barrier()
            buffer.low_latency_clean_mask_buffer()
            me.barrier()
            assert engine.step() == ({engine.everyone}, [])


@pytest.mark.slow
def test_an_engine_sees_a_late_rank_in_the_mask_and_its_retry_is_exact_with_no_new_capture(torch_ranks):
    torch_ranks.run(3, late_once, trials(1 if torch_ranks.spread else 3), seconds=7200)


def held_up_elsewhere(me, seed):
    """Rank 2 is killed at any moment. Ranks 0 and 1 meet in another collective after every step, and 1 pauses."""
    rng, pair = random.Random(seed), me.among([0, 1]) if me.rank < 2 else None
    with opened(low_latency_buffer(me, enable_shrink=True)) as buffer:
        engine = Engine(me, buffer)
        me.barrier()
        if me.rank == 2:
            with signal_at(time.monotonic() + rng.uniform(0, 0.02), signal.SIGKILL):
                while True:
                    engine.step()
        while True:
            time.sleep(me.rank * rng.choice([0, 0, 0.005]))
            values, mask = engine.step()
            assert values <= {3, 7}
            assert mask in ([], [2])
            if all(pair.share(values == {3})):
                return mask


def test_only_the_dead_rank_is_masked_while_the_others_also_meet_elsewhere(lone_torch_ranks):
    for seed in range(trials(2 if lone_torch_ranks.backend == "cuda" else 6)):
        assert lone_torch_ranks.run(3, held_up_elsewhere, seed, may_die={2}, seconds=60) == [[2], [2], None]


def during_calls(step, action):
    """Has `action` run before each function of the package `ferry` that `step` calls."""

    def profile(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("ferry."):
            action()

    sys.setprofile(profile)
    try:
        return step()
    finally:
        sys.setprofile(None)


def killed_during_a_pause(me, last):
    """Rank 1 pauses at the `last`-th place before the end of a step, and rank 2 dies meanwhile."""
    pid, pair = me.share(os.getpid())[2], me.among([0, 1]) if me.rank < 2 else None
    with opened(low_latency_buffer(me, enable_shrink=True)) as buffer:
        engine, places = Engine(me, buffer), []
        during_calls(engine.step, lambda: places.append(None))
        left = itertools.count(len(places), -1)

        def pause():
            if next(left) == min(last, len(places)) and me.rank == 1:
                time.sleep(0.05)
                os.kill(pid, signal.SIGKILL)
                time.sleep(0.1)

        while True:
            values, mask = during_calls(engine.step, pause)
            assert values <= {3, 7}
            if pair and all(pair.share(values == {3})):
                return mask


@pytest.mark.slow
def test_nor_is_a_rank_that_pauses_while_the_other_dies(lone_torch_ranks):
    for last in range(1, 2 if lone_torch_ranks.backend == "cuda" else 6 if lone_torch_ranks.spread else 20):
        assert lone_torch_ranks.run(3, killed_during_a_pause, last, may_die={2}, seconds=30) == [[2], [2], None]


def stopped_at_any_moment(me, seed):
    """Rank 2 wakes while the others are serving, and may then be in the middle of writing to them."""
    pid, rng = me.share(os.getpid())[2], random.Random(seed)
    with short_timeout_buffer(me) as buffer:
        engine = Engine(me, buffer)
        me.barrier()
        if me.rank == 2:
            with signal_at(time.monotonic() + rng.uniform(0, 0.02), signal.SIGSTOP):
                while not engine.step()[1]:
                    pass
        else:
            while (step := engine.step()) != ({3}, [2]):
                assert step[0] <= {3, 7}
            assert me.rank == 1 or process_state(pid) == "T"
            for turn in range(30):
                if (me.rank, turn) == (0, 3):
                    os.kill(pid, signal.SIGCONT)
                assert engine.step() == ({3}, [2])
        me.barrier()
        buffer.low_latency_clean_mask_buffer()
        assert engine.step() == ({7}, [])


@pytest.mark.slow
@pytest.mark.one_node("across nodes a stop in the middle of a send can raise, which the next test covers")
def test_a_rank_that_is_stopped_and_wakes_spoils_no_later_step(lone_torch_ranks):
    for seed in range(trials(1 if lone_torch_ranks.backend == "cuda" else 4)):
        lone_torch_ranks.run(3, stopped_at_any_moment, seed, seconds=60)


def hanging_halfway(rows):
    """A copy of `rows`. A thread that reads its second half never goes on."""
    libc, half = ctypes.CDLL(None), rows.nbytes // 2
    copy = torch.frombuffer(mmap.mmap(-1, rows.nbytes), dtype=rows.dtype).view(rows.shape).copy_(rows)
    libc.signal(signal.SIGSEGV, libc.pause)
    assert libc.mprotect(ctypes.c_void_p(copy.data_ptr() + half), half, 0) == 0
    return copy


def stuck_in_a_send(me):
    """Whether the pass had to be made again."""
    pid, pair = me.share(os.getpid())[1], me.among([0, 2]) if me.rank != 1 else None
    with short_timeout_buffer(me) as buffer:
        engine, raised = Engine(me, buffer), False
        for mistake in ({"num_experts": -1}, {"no_such_argument": 1}):  # these put no rank ahead
            with fails(me, buffer, ferry.Error, next(iter(mistake)), [0]):
                batch_without(me).dispatch(buffer, **mistake if me.rank == 0 else {})
        engine.step()
        if me.rank == 1:
            engine.x = hanging_halfway(engine.x)
        try:
            step = engine.step()
        except ferry.PeerTimeout as loss:
            raised = loss.ranks == [1] and "start again from a dispatch" in str(loss)
            step = engine.step()
        assert step == ({5}, [1])
        pair.barrier()
        if me.rank == 0:
            os.kill(pid, signal.SIGKILL)
        return raised


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize(
    ("pool", "raises"), [("torch", False), pytest.param("2x2 torch", True, marks=pytest.mark.network)]
)
def test_a_call_that_a_stuck_rank_holds_up_is_repeated_only_if_no_survivor_has_gone_past_it(lone_pools, pool, raises):
    assert lone_pools[pool].run(3, stuck_in_a_send, may_die={1}, seconds=60) == [raises, None, raises]


def interrupted(me):
    """Rank 2 gets Ctrl-C in a call that waits for rank 1."""
    with opened(low_latency_buffer(me, enable_shrink=True)) as buffer:
        engine = Engine(me, buffer)
        me.barrier()
        if me.rank == 2:
            with ctrl_c_after(0.05):
                engine.dispatch()
        if me.rank != 0:
            me.among([1, 2]).barrier()
        if me.rank != 2:
            assert engine.step() == ({3}, [2])


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("pool", ["torch", pytest.param("4x1 torch", marks=pytest.mark.network)])
def test_a_rank_that_is_interrupted_is_masked_and_stops_nobody(pools, pool):
    for _ in range(trials(10)):
        pools[pool].run(3, interrupted, seconds=60)


def host_runs_ahead(me):
    with opened(low_latency_buffer(me, enable_shrink=True)) as buffer:
        batch, status = batch_without(me).run(buffer), me.put(np.full(me.size, 9, np.int32))
        if me.rank == 1:
            me.barrier()  # which the others pass only if none of their calls has waited for this rank
        batch.queue(buffer)
        batch.queue(buffer, "fp8", return_recv_hook=True)
        buffer.low_latency_query_mask_buffer(status)
        if me.rank != 1:
            me.barrier()
        batch.verify()
        assert status.tolist() == [0] * me.size


def test_the_host_waits_for_no_call_and_for_no_query(cuda_ranks):
    cuda_ranks.run(3, host_runs_ahead, seconds=30)


def bad_id_in_a_replay(me):
    with opened(low_latency_buffer(me, enable_shrink=True)) as buffer:
        engine = Engine(me, buffer)
        engine.ids[0, 0] += 99 * (me.rank == 1)
        with pytest.raises(RuntimeError, match="topk_idx holds 99"):  # noqa: PT012
            assert engine.step() == ({-1}, [me.rank])
            masked(me, buffer)
        engine.ids[0, 0] = 0
        assert engine.step() == ({7}, [])


def test_a_step_that_fails_for_another_reason_has_no_clear_mask_either(torch_ranks):
    torch_ranks.run(3, bad_id_in_a_replay)
