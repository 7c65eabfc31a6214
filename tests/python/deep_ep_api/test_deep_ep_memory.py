"""Buffers that sleep, wake and change their size."""

import pytest
import torch

import deep_ep
import ferry
from support import internals
from support.deep_ep_v1 import LowLatencyBatch, NormalBatch, fails, low_latency_buffer, opened

MIB = 1 << 20


def round_trip(me, buffer):
    x = torch.full((2, 128), 1.0 + me.rank, dtype=torch.bfloat16, device=me.device)
    ids = torch.tensor([[0], [1]], device=me.device)
    if isinstance(buffer, deep_ep.HybridEPBuffer):
        rows, *_, handle = buffer.dispatch(x, topk_idx=ids, num_of_experts=2)
        out = buffer.combine(2 * rows, handle=handle)[0]
    else:
        rows, _, _, handle, _ = buffer.dispatch(x, ids, num_experts=2, num_max_tokens_per_rank=2)
        out = buffer.combine(2 * rows, handle)[0]
    assert torch.equal(out, 2 * x)


def sleeps_between(buffer, work):
    work()
    buffer.sleep()
    with pytest.raises(RuntimeError, match=r"asleep; call wake\(\)"):
        work()
    assert buffer.is_asleep
    buffer.wake()
    assert not buffer.is_asleep
    work()


def first_api_sleeps(me, shrinks):
    with opened(low_latency_buffer(me, enable_shrink=shrinks)) as buffer:
        sleeps_between(buffer, lambda: NormalBatch(me).run(buffer))
        sleeps_between(buffer, lambda: LowLatencyBatch(me).run(buffer))
        batch = LowLatencyBatch(me)
        with fails(me, buffer, ferry.Mismatch, "a sleep"):
            batch.dispatch(buffer) if me.rank else buffer.sleep()
        assert not buffer.is_asleep
        batch.run(buffer)
        buffer.get_next_low_latency_combine_buffer(batch.handle)
        buffer.sleep()
        with pytest.raises(RuntimeError, match="asleep"):
            buffer.get_next_low_latency_combine_buffer(batch.handle)
        assert [exchange.is_asleep for exchange in internals.exchanges_of(buffer)] == [True, True]


@pytest.mark.parametrize("shrinks", [False, True])
def test_a_buffer_sleeps_in_both_modes(torch_ranks, shrinks):
    torch_ranks.run(2, first_api_sleeps, shrinks)


def later_apis_sleep(me):
    for kind in deep_ep.ElasticBuffer, deep_ep.EPBuffer:
        with opened(kind(me.group, 2 * MIB, explicitly_destroy=True)) as buffer:
            sleeps_between(buffer, lambda: round_trip(me, buffer))
    hybrid = deep_ep.HybridEPBuffer(me.group, 128, 2, 1)
    sleeps_between(hybrid, lambda: round_trip(me, hybrid))


def test_so_do_the_later_buffers(torch_ranks):
    torch_ranks.run(2, later_apis_sleep)


def planned(length):
    plan = deep_ep.BufferAllocator()
    return plan, plan.allocate(length, torch.int32)


def resizes(me):
    used, small = planned(1000)
    with opened(
        deep_ep.EPBuffer(me.group, 2 * MIB, lb_allocation_plan_or_num_bytes=used, explicitly_destroy=True)
    ) as buffer:
        small.copy_(torch.arange(1000))
        (before,) = internals.exchanges_of(buffer)
        for wrong in (0, 0), (MIB, 0), (2 * MIB, -2 * MIB), (2 * MIB, 1), (2 * MIB, used):
            with pytest.raises(ferry.InvalidValue if me.rank else ferry.PeerRefused, match="num_bytes"):
                buffer.resize(*wrong if me.rank else (4 * MIB, 0))
        with pytest.raises(ferry.Mismatch, match="num_bytes"):
            buffer.resize((4 + 2 * me.rank) * MIB)
        assert (buffer.num_bytes, buffer.num_lb_bytes, internals.exchanges_of(buffer)) == (2 * MIB, 2 * MIB, [before])
        round_trip(me, buffer)

        buffer.resize(32 * MIB, 6 * MIB)
        assert (buffer.num_bytes, buffer.num_lb_bytes) == (32 * MIB, 6 * MIB)
        assert internals.exchanges_of(buffer)[0].window_bytes > before.window_bytes
        round_trip(me, buffer)

        plan, large = planned(MIB)
        buffer.resize(2 * MIB, plan)
        assert large[:1001].tolist() == [*range(1000), 0]
        round_trip(me, buffer)


def test_resizing_keeps_the_bytes_that_fit_and_a_refusal_changes_nothing(torch_ranks):
    torch_ranks.run(2, resizes)
