"""With `enable_shrink`, a masked rank comes back once its mask is cleared, and only between two passes."""

import contextlib
import time

import pytest
import torch

import ferry
from support.deep_ep_v1 import NormalBatch, fails, low_latency_buffer, opened
from support.faults import offer_watchdogs, threads_stopped
from support.shrinking import Engine, batch_without, masked, short_timeout_buffer

pytestmark = pytest.mark.sanitized_on_one_node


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
    with short_timeout_buffer(me) as buffer:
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


def slow_to_hear(me, asks):
    with short_timeout_buffer(me) as buffer:
        batch_without(me).run(buffer)
        assert masked(me, buffer) == []
        watchdogs = me.share(offer_watchdogs())[1]
        with threads_stopped(watchdogs) if me.rank == 0 else contextlib.nullcontext():
            if me.rank != 1:
                batch_without(me, [1]).run(buffer)
                assert masked(me, buffer) == [1]
            me.barrier()
            if me.rank != 1:
                time.sleep(0.3)  # rank 1 is in its dispatch by then
        if me.rank == 1 and asks == "query":
            masked(me, buffer)
        else:
            buffer.low_latency_clean_mask_buffer()
        batch_without(me, seed=1).run(buffer)
        assert masked(me, buffer) == []


@pytest.mark.cpu
@pytest.mark.network
@pytest.mark.parametrize("asks", ["clear", "query"])
def test_a_rank_rejoins_though_its_watchdog_has_not_read_the_news_of_its_mask(pools, asks):
    pools["4x1 torch"].run(3, slow_to_hear, asks, seconds=60)


def cleared_though_gone(me):
    with short_timeout_buffer(me) as buffer:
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


def late_for_a_combine(me, clears_too):
    with short_timeout_buffer(me) as buffer:
        whole, part = batch_without(me), batch_without(me, seed=1)
        whole.dispatch(buffer)
        whole.verify_dispatch()
        if me.rank != 1:
            whole.combine(buffer)
            whole.verify_combine(absent=[1])
        me.barrier()
        if me.rank == 1:
            whole.combine(buffer)
            mask = masked(me, buffer)
            if whole.combined.isnan().all():
                assert 1 in mask
            else:  # alone on its node, it still has the rows that were sent to it, and may have lost nothing
                whole.verify_combine()
        if me.rank != 1 or clears_too:
            buffer.low_latency_clean_mask_buffer()
        part.run(buffer)
        assert masked(me, buffer) == []


@pytest.mark.parametrize("clears_too", [False, True])
def test_a_rank_that_is_late_for_a_combine_comes_back_at_the_next_dispatch(torch_ranks, clears_too):
    torch_ranks.run(3, late_for_a_combine, clears_too)


def back_only_between_steps(me):
    """The late rank must not join the others' first layer with its second."""
    with short_timeout_buffer(me) as buffer:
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


def late_in_the_first_step(me, layers, by_hand):
    """Rank 1 has made no query yet, and so cannot tell where a step ends."""
    with short_timeout_buffer(me) as buffer:
        batch, part = batch_without(me), batch_without(me, [1])
        batch.run(buffer)
        if me.rank != 1:
            if by_hand:
                buffer.low_latency_update_mask_buffer(1, True)
            for _ in range(layers - 1):
                part.run(buffer)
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


@pytest.mark.parametrize(("layers", "by_hand"), [(1, True), (3, False), (3, True)])
def test_that_holds_in_the_first_step_too_before_the_rank_has_made_a_query(torch_ranks, layers, by_hand):
    torch_ranks.run(3, late_in_the_first_step, layers, by_hand)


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


def two_cleared(me, second_comes):
    """Rank 0 is back while rank 1 is still waiting for rank 2."""
    with short_timeout_buffer(me) as buffer:
        engine = Engine(me, buffer)
        if me.rank == 1:
            for rank in (0, 2):
                buffer.low_latency_update_mask_buffer(rank, True)
            assert engine.step() == ({2}, [0, 2])
        me.barrier()
        if me.rank == 2:
            if not second_comes:
                return
            time.sleep(0.5)
        buffer.low_latency_clean_mask_buffer()
        assert engine.step() == (({7}, []) if second_comes else ({3}, [2]))


@pytest.mark.parametrize("second_comes", [False, True])
def test_a_rank_that_is_back_waits_with_the_others_for_the_rest(torch_ranks, second_comes):
    torch_ranks.run(3, two_cleared, second_comes, seconds=60)
