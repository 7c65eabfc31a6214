"""With `enable_shrink`, the low-latency calls of `deep_ep.Buffer` go on without a rank."""

import os
from unittest import mock

import numpy as np
import pytest
import torch

import ferry
from deep_ep import Buffer
from support.deep_ep_v1 import LowLatencyBatch, NormalBatch, fails, low_latency_buffer, opened, same
from support.faults import die

TOKENS = (7, 8, 5)


def batch_without(me, absent=(), seed=0):
    return LowLatencyBatch(me, seed, tokens=TOKENS, absent=absent)


def masked(me, buffer):
    status = torch.full((me.size,), 9, dtype=torch.int32, device=me.device)
    assert buffer.low_latency_query_mask_buffer(status) is None
    flags = status.tolist()
    assert set(flags) <= {0, 1}
    return [rank for rank, flag in enumerate(flags) if flag]


def leaves_before(me, call, note=None):
    """The last rank dies if it has a `note` to leave, and otherwise destroys its buffer."""
    last = me.size - 1
    with opened(low_latency_buffer(me, enable_shrink=True)) as buffer:
        whole, part = batch_without(me), batch_without(me, [last])
        whole.run(buffer)
        load = me.put(np.zeros(whole.local, np.int32))
        if call == "combine":
            whole.dispatch(buffer)
        if me.rank == last:
            return die(note) if note else None

        assert masked(me, buffer) == []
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
    with opened(low_latency_buffer(me, enable_shrink=True)) as buffer:
        batch_without(me).run(buffer)  # a new process may take longer than the limit to load its kernels
    with mock.patch.dict(os.environ, FERRY_TIMEOUT="2"):
        buffer = low_latency_buffer(me, enable_shrink=True)
    with opened(buffer):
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
    with mock.patch.dict(os.environ, FERRY_TIMEOUT="30"):
        buffer = low_latency_buffer(me, enable_shrink=True)
    with opened(buffer):
        batch_without(me).run(buffer)
        if me.rank == 0:
            return
        batch_without(me, [0]).run(buffer)
        buffer.low_latency_clean_mask_buffer()
        assert masked(me, buffer) == []
        with mock.patch.dict(os.environ, FERRY_TIMEOUT="0.2"):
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
        for call, name in [(batch.dispatch, "topk_idx"), (batch.combine, "topk_weights")]:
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
        graph.replay()
        assert masked(me, buffer) == [2]
        whole.answers.copy_(part.answers)
        graph.replay()
        for name in ("cast", "got", "got_counts", "handle", "combined"):
            setattr(part, name, getattr(whole, name))
        part.verify()


def test_a_query_masks_the_rank_that_a_replay_missed_and_the_graph_goes_on(cuda_ranks):
    cuda_ranks.run(3, missed_by_a_replay)
