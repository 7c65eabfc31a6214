"""With `enable_shrink`, the low-latency calls of `deep_ep.Buffer` go on without a rank."""

import contextlib
import itertools
import os
import random
import signal
import sys
import time
from unittest import mock

import numpy as np
import pytest
import torch

import ferry
from deep_ep import Buffer
from support.deep_ep_v1 import LowLatencyBatch, NormalBatch, fails, low_latency_buffer, opened, same
from support.faults import die, process_state, signal_at
from support.ranks import trials

TOKENS = (7, 8, 5)


def batch_without(me, absent=(), seed=0):
    return LowLatencyBatch(me, seed, tokens=TOKENS, absent=absent)


def masked(me, buffer):
    status = torch.full((me.size,), 9, dtype=torch.int32, device=me.device)
    assert buffer.low_latency_query_mask_buffer(status) is None
    flags = status.tolist()
    assert set(flags) <= {0, 1}
    return [rank for rank, flag in enumerate(flags) if flag]


@contextlib.contextmanager
def impatient(me):
    """A buffer that masks a rank after 2 s."""
    with opened(low_latency_buffer(me, enable_shrink=True)) as buffer:
        batch_without(me).run(buffer)  # a new process may take longer than that to load its kernels
        masked(me, buffer)
    with mock.patch.dict(os.environ, FERRY_TIMEOUT="2"):
        buffer = low_latency_buffer(me, enable_shrink=True)
    with opened(buffer):
        me.barrier()
        yield buffer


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


def masked_by_hand(me):
    with opened(low_latency_buffer(me, enable_shrink=True)) as buffer:
        batch_without(me).run(buffer)
        assert buffer.low_latency_update_mask_buffer(0, True) is None
        assert masked(me, buffer) == [0]
        buffer.low_latency_update_mask_buffer(0)
        assert masked(me, buffer) == []
        batch_without(me).run(buffer)

        for away, clear in [
            (1, lambda: buffer.low_latency_update_mask_buffer(1, False)),
            (0, buffer.low_latency_clean_mask_buffer),
        ]:
            if me.rank != away:
                buffer.low_latency_update_mask_buffer(away, mask=True)
                batch_without(me, [away]).run(buffer)
                assert masked(me, buffer) == [away]
            me.barrier()
            NormalBatch(me).run(buffer)
            buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
            clear()
            batch_without(me, seed=away).run(buffer)
            assert masked(me, buffer) == []


def test_a_rank_masked_by_hand_stays_in_normal_mode_and_rejoins_when_cleared(torch_ranks):
    torch_ranks.run(3, masked_by_hand)


def too_late(me):
    with impatient(me) as buffer:
        batch_without(me).run(buffer)
        if me.rank != 1:
            batch_without(me, [1]).run(buffer)
            assert masked(me, buffer) == [1]
        me.barrier()
        buffer.low_latency_clean_mask_buffer()
        batch_without(me, seed=1).run(buffer)
        assert masked(me, buffer) == []


def test_a_rank_that_is_too_late_is_masked_and_rejoins_when_cleared(torch_ranks):
    torch_ranks.run(3, too_late)


def cleared_though_gone(me):
    with impatient(me) as buffer:
        batch_without(me).run(buffer)
        if me.rank == 0:
            return
        batch_without(me, [0]).run(buffer)
        buffer.low_latency_clean_mask_buffer()
        assert masked(me, buffer) == []
        batch_without(me, [0], seed=1).run(buffer)
        assert masked(me, buffer) == [0]


def test_a_rank_that_is_cleared_but_does_not_come_back_is_masked_again(torch_ranks):
    torch_ranks.run(3, cleared_though_gone)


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


class Engine:
    """Decodes as vLLM does: on a GPU only by replaying one graph, and trusting a step whose mask is clear.

    Rank r's expert multiplies by 2 ** r, so a layer's output has a bit for each rank that took part.
    """

    def __init__(self, me, buffer):
        self.me, self.buffer = me, buffer
        self.x = torch.ones(4, 2048, dtype=torch.bfloat16, device=me.device)
        self.ids = torch.arange(me.size, device=me.device).repeat(4, 1)
        self.weights = torch.ones(self.ids.shape, device=me.device)
        self.everyone = 2**me.size - 1
        self.outputs, self.graph = self.forward(), None
        if me.on_gpu:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.outputs = self.forward()
        assert self.step() == ({self.everyone}, [])

    def dispatch(self):
        rows, _, handle, _, hook = self.buffer.low_latency_dispatch(
            self.x, self.ids, 4, self.me.size, use_fp8=False, return_recv_hook=True
        )
        hook()
        return rows * 2**self.me.rank, handle

    def combine(self, rows, handle):
        return self.buffer.low_latency_combine(rows, self.ids, self.weights, handle)[0]

    def forward(self):
        return torch.stack([self.combine(*self.dispatch()) for _ in range(2)])

    def step(self):
        """The values in the step's outputs, and the mask."""
        if self.graph is None:
            self.outputs = self.forward()
        else:
            self.graph.replay()
        mask = masked(self.me, self.buffer)
        values = set(self.outputs.float().nan_to_num(-1).unique().tolist())
        assert mask or values == {self.everyone}, f"{values} under a clear mask"
        return values, mask


def late_once(me, count):
    with impatient(me) as buffer:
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


def test_an_engine_sees_a_late_rank_in_the_mask_and_its_retry_is_exact_with_no_new_capture(torch_ranks):
    torch_ranks.run(3, late_once, trials(1 if torch_ranks.spread else 3), seconds=7200)


def late_for_a_combine(me, clears_too):
    with impatient(me) as buffer:
        whole, part = batch_without(me), batch_without(me, seed=1)
        whole.dispatch(buffer)
        whole.verify_dispatch()
        if me.rank != 1:
            whole.combine(buffer)
            whole.verify_combine(absent=[1])
        me.barrier()
        if me.rank == 1:
            whole.combine(buffer)
            if not whole.combined.isnan().all():  # alone on its node, it still has the rows that were sent to it
                whole.verify_combine()
            assert 1 in masked(me, buffer)
        if me.rank != 1 or clears_too:
            buffer.low_latency_clean_mask_buffer()
        part.run(buffer)
        assert masked(me, buffer) == []


@pytest.mark.parametrize("clears_too", [False, True])
def test_a_rank_that_is_late_for_a_combine_comes_back_at_the_next_dispatch(torch_ranks, clears_too):
    torch_ranks.run(3, late_for_a_combine, clears_too)


def back_only_between_steps(me):
    """The late rank must not join the others' first layer with its second."""
    with impatient(me) as buffer:
        batch, part = batch_without(me), batch_without(me, [1])
        assert masked(me, buffer) == []
        batch.run(buffer)
        if me.rank != 1:
            part.run(buffer)
            assert masked(me, buffer) == [1]
        me.barrier()
        if me.rank == 1:
            batch.queue(buffer)
            assert batch.combined.isnan().all()
            assert 1 in masked(me, buffer)
        else:
            buffer.low_latency_clean_mask_buffer()
        batch_without(me, seed=2).run(buffer)
        assert masked(me, buffer) == []


def test_a_rank_that_was_masked_half_way_through_a_step_ends_that_step_first(torch_ranks):
    torch_ranks.run(3, back_only_between_steps)


def late_in_the_first_step(me, layers):
    """Rank 1 has made no query yet, and so cannot tell where a step ends."""
    with impatient(me) as buffer:
        batch, part = batch_without(me), batch_without(me, [1])
        batch.run(buffer)
        if me.rank != 1:
            for _ in range(layers - 1):
                part.run(buffer)
            if layers == 1:
                buffer.low_latency_update_mask_buffer(1, True)
            assert masked(me, buffer) == [1]
            part.run(buffer)
        me.barrier()
        if me.rank != 1:
            buffer.low_latency_clean_mask_buffer()
        elif layers > 1:
            for _ in range(layers - 1):
                batch.queue(buffer)
                assert batch.combined.isnan().all()
            assert 1 in masked(me, buffer)
        batch_without(me, seed=2).run(buffer)
        assert masked(me, buffer) == []


@pytest.mark.parametrize("layers", [1, 3])
def test_that_holds_in_the_first_step_too_and_a_rank_that_never_asks_comes_back_between_steps(torch_ranks, layers):
    torch_ranks.run(3, late_in_the_first_step, layers)


def refused_after_a_clear(me):
    with opened(low_latency_buffer(me, enable_shrink=True)) as buffer:
        batch = batch_without(me).run(buffer)
        for mistake in ({"num_experts": -1}, {"no_such_argument": 1}):
            if me.rank != 2:
                buffer.low_latency_update_mask_buffer(2, True)
                batch_without(me, [2]).run(buffer)
            me.barrier()
            buffer.low_latency_clean_mask_buffer()
            with fails(me, buffer, ferry.Error, next(iter(mistake)), [0]):
                batch.dispatch(buffer, **mistake if me.rank == 0 else {})
            batch.run(buffer)
            assert masked(me, buffer) == []


def test_a_clear_takes_effect_on_all_ranks_in_a_call_that_one_refuses(torch_ranks):
    torch_ranks.run(3, refused_after_a_clear, seconds=60)


def one_of_two_cleared(me):
    with opened(low_latency_buffer(me, enable_shrink=True)) as buffer:
        batch_without(me).run(buffer)
        if me.rank == 0:
            for rank in (1, 2):
                buffer.low_latency_update_mask_buffer(rank, True)
            batch_without(me, [1, 2]).run(buffer)
        me.barrier()
        if me.rank != 2:
            time.sleep(0.3)  # rank 2 is waiting by then
            buffer.low_latency_update_mask_buffer(1, False)
            batch_without(me, [2]).run(buffer)
            assert masked(me, buffer) == [2]
        buffer.low_latency_clean_mask_buffer()
        batch_without(me, seed=1).run(buffer)
        assert masked(me, buffer) == []


def test_clearing_one_mask_lets_in_no_other_rank(torch_ranks):
    torch_ranks.run(3, one_of_two_cleared)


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


def test_nor_is_a_rank_that_pauses_while_the_other_dies(lone_torch_ranks):
    for last in range(1, 2 if lone_torch_ranks.backend == "cuda" else 6 if lone_torch_ranks.spread else 20):
        assert lone_torch_ranks.run(3, killed_during_a_pause, last, may_die={2}, seconds=30) == [[2], [2], None]


def stopped_at_any_moment(me, seed):
    """Rank 2 wakes while the others are serving, and may then be in the middle of writing to them."""
    pid, rng = me.share(os.getpid())[2], random.Random(seed)
    with impatient(me) as buffer:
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


@pytest.mark.one_node("a stopped rank on another node is simply shut out, as a late one is")
def test_a_rank_that_is_stopped_and_wakes_spoils_no_later_step(lone_torch_ranks):
    for seed in range(trials(1 if lone_torch_ranks.backend == "cuda" else 4)):
        lone_torch_ranks.run(3, stopped_at_any_moment, seed, seconds=60)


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
