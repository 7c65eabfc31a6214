"""Asynchronous calls, streams, CUDA graphs and SM budgets."""

import os
from unittest import mock

import numpy as np
import pytest

import ferry
from support import internals, reference
from support.cases import Case, World, assert_same_bits, prove_usable
from support.graphs import captured_and_replayed


def inputs_of(me, world):
    return [me.put(each[me.rank]) for each in (world.x, world.ids, world.weights)]


def assert_round_trip(me, world, got, out):
    plan = world.plans[me.rank]
    assert_same_bits("rows", me.get(got.rows)[: len(plan.rows)], reference.gather(plan, world.x))
    assert_same_bits("counts", me.get(got.counts), plan.counts)
    assert_same_bits("combined", me.get(out), world.combined(me.rank))


def asynchronous_round_trip(me):
    world = World(Case(tokens=(40, 50), hidden=256))
    with me.exchange() as ep:
        got, dispatched = ep.dispatch_async(*inputs_of(me, world))
        dispatched.wait()
        out, combined = ep.combine_async(me.put(world.expert_rows(me.rank)), got.route)
        combined.wait()
        assert_round_trip(me, world, got, out)
        assert combined.is_done()


def test_asynchronous_calls(ranks):
    ranks.run(2, asynchronous_round_trip)


def fills_and_reuse(me, room, with_event):
    """Every allocation is slow and queues a fill, and dropped inputs are overwritten as soon as they can be."""
    import torch

    world = World(Case(tokens=(200, 300), hidden=1024, room=room))
    allocate = torch.empty_strided

    def slow_allocate(*arguments, **options):
        me.delay(0.005)
        return allocate(*arguments, **options).view(torch.uint8).fill_(0xFF).view(options["dtype"])

    def overwrite_freed_memory():
        return [torch.full((size,), -1, dtype=torch.int8, device=me.device) for size in (2**19, 2**20, 4096) * 4]

    def after():
        return torch.cuda.current_stream().record_event() if with_event else None

    with me.exchange() as ep, internals.with_c_functions(False), mock.patch("torch.empty_strided", slow_allocate):
        for late in range(2):
            if me.rank == late:
                me.delay(0.05)
            got, dispatched = ep.dispatch_async(*inputs_of(me, world), capacity=world.capacity, after=after())
            overwrite_freed_memory()
            out, combined = ep.combine_async(me.put(world.expert_rows(me.rank)), got.route, after=after())
            overwrite_freed_memory()
            dispatched.wait()
            combined.wait()
            assert_round_trip(me, world, got, out)


@pytest.mark.gpu
@pytest.mark.parametrize("with_event", [False, True])
@pytest.mark.parametrize("room", [None, 0])
def test_asynchronous_calls_are_safe_from_the_allocator(pools, room, with_event):
    pools["cuda"].run(2, fills_and_reuse, room, with_event)


def overlap_with_later_work(me):
    import torch

    world = World(Case(tokens=(40, 50)))
    with me.exchange() as ep:
        inputs = inputs_of(me, world)
        ep.dispatch_async(*inputs, after=torch.cuda.current_stream().record_event())[1].wait()
        ready = torch.cuda.current_stream().record_event()
        me.delay(1)
        ep.dispatch_async(*inputs, after=ready)
        return not torch.cuda.current_stream().query()  # the counts came while the later work still ran


@pytest.mark.gpu
def test_a_call_after_an_event_does_not_wait_for_later_work(pools):
    assert pools["cuda"].run(2, overlap_with_later_work) == [True, True]


def calls_on_many_streams(me):
    import torch

    worlds = [World(Case(tokens=(60, 70), hidden=512, room=0, seed=seed)) for seed in range(4)]
    tensors = [(inputs_of(me, world), me.put(world.expert_rows(me.rank))) for world in worlds]
    torch.cuda.synchronize()
    with me.exchange() as ep:
        results = []
        for turn, (world, (inputs, rows)) in enumerate(zip(worlds, tensors, strict=True)):
            with torch.cuda.stream(torch.cuda.Stream()):
                me.delay(0.01 * (4 - turn) * me.rank)
                got = ep.dispatch(*inputs, capacity=world.capacity)
                results.append((got, ep.combine(rows, got.route)))
        ep.check()
        for world, (got, out) in zip(worlds, results, strict=True):
            assert_round_trip(me, world, got, out)


def test_calls_on_different_streams_run_in_call_order(cuda_ranks):
    cuda_ranks.run(2, calls_on_many_streams)


def graph_replays(me, layout, max_tokens):
    import torch

    capacity = 110 if layout == "rank" else 220
    worlds = [World(Case(tokens=(50, 60), hidden=512, layout=layout, routing="holes", seed=seed)) for seed in range(5)]
    inputs = inputs_of(me, worlds[0])
    rows = torch.zeros((capacity, 512), dtype=torch.bfloat16, device=me.device)
    with me.exchange(hidden=512, max_tokens=max_tokens) as ep:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            with pytest.raises(ferry.InvalidValue, match="during CUDA graph capture; pass capacity"):
                ep.dispatch(*inputs)
            got = ep.dispatch(*inputs, layout=layout, capacity=capacity)
            out = ep.combine(rows, got.route)
        for world in worlds:
            for held, fresh in zip(inputs, inputs_of(me, world), strict=True):
                held.copy_(fresh)
            rows[: world.rows_on(me.rank)] = me.put(world.expert_rows(me.rank))
            graph.replay()
            assert_round_trip(me, world, got, out)
            prove_usable(me, ep)

        inputs[1].fill_(99 * me.rank)
        graph.replay()
        assert np.isnan(me.get(out)).all()
        with pytest.raises(ferry.Error, match="topk_ids holds 99"):
            ep.check()
        prove_usable(me, ep)


@pytest.mark.parametrize("layout", ["expert", "rank"])
@pytest.mark.parametrize("max_tokens", [4, 55, 128], ids=["rings", "mixed", "slots"])
def test_a_graph_replays_with_new_routing_between_eager_calls(cuda_ranks, layout, max_tokens):
    cuda_ranks.run(2, graph_replays, layout, max_tokens)


def blocks_launched(me, asked, cap):
    with mock.patch.dict(os.environ, FERRY_MAX_SMS=cap), me.exchange(num_sms=asked) as ep:
        prove_usable(me, ep)
        x, ids = me.put(np.ones((4096, 16), np.float32)), me.put(np.zeros((4096, 2), np.int64))
        with captured_and_replayed() as kernels:
            for tokens, layout in [(4096, "expert"), (4096, "rank"), (64, "expert"), (64, "padded")]:
                got = ep.dispatch(x[:tokens], ids[:tokens], layout=layout, capacity=2 * tokens)
                ep.combine(got.rows, got.route)
        ep.check()
        return ep.num_sms, max(kernel.blocks for kernel in kernels)


@pytest.mark.gpu
def test_the_sm_budget_bounds_every_launch(pools):
    whole_card = internals.cuda_info().gpus[0].sms
    for asked, cap, expected in [(None, "16", 16), (6, "", 6), (20, "3", 3), (1000, "", whole_card)]:
        assert pools["cuda"].run(1, blocks_launched, asked, cap) == [(expected, expected)]
    assert pools["cuda"].run(1, blocks_launched, None, "") == [(16, min(64, whole_card // 2 - 2))]  # in decoding
