"""PyTorch's own tensors in the arena: the pool, `deep_ep`'s outputs, and the layer's sums."""

import contextlib
import ctypes
import gc
import io
import os
import sys
import threading
from unittest import mock

import pytest
import torch

import deep_ep
import ferry
from support import fake_cuda, internals
from support.deep_ep_v1 import NormalBatch, opened, same
from support.ranks import Rank

MIB = 1 << 20

with_small_outputs = internals.arena_outputs_from(4 * MIB)


def alone(**options):
    return ferry.Exchange(ferry.Group(0, 1, lambda blob: [blob]), 4, 16, 2, **options)


def new(mebibytes):
    return torch.empty(int(mebibytes * MIB), dtype=torch.uint8, device="cuda")


def made_in(ep, mebibytes):
    with ep.use_arena():
        return new(mebibytes)


def segments_of(pool_id):
    return [each for each in torch.cuda.memory_snapshot() if tuple(each["segment_pool_id"]) == pool_id]


def growing_tensors_reuse_one_segment(exchange):
    with exchange(64) as ep:
        assert all(ep.in_arena(made_in(ep, size)) for size in (1.5, 11, 30, 33, 47, 64))
        assert not ep.in_arena(new(30))
        assert not ep.in_arena(made_in(ep, 0.5))
        tensor = made_in(ep, 64)
        tensor.untyped_storage().resize_(0)
        with ep.use_arena():
            assert ep.in_arena(made_in(ep, 40))
            assert ep.in_arena(new(40))
        with torch.cuda.use_mem_pool(ep.mem_pool()):
            assert ep.in_arena(new(40))
            assert ep.in_arena(made_in(ep, 40))


def a_full_arena_falls_back_and_is_preferred_again(exchange):
    ooms = torch.cuda.memory_stats().get("num_ooms", 0)
    with exchange(64) as ep, contextlib.redirect_stderr(io.StringIO()) as warnings:
        held, spilt = made_in(ep, 50), made_in(ep, 24)
        count = len(segments_of(ep.mem_pool().id))
        others = [made_in(ep, 24) for _ in range(3)]
        assert [ep.in_arena(each) for each in (held, spilt, *others)] == [True, False, False, False, False]
        assert len(segments_of(ep.mem_pool().id)) == count, "with no room, the ordinary allocator serves"
        del held, spilt, others
        assert ep.in_arena(made_in(ep, 24))
        assert not warnings.getvalue()

        assert not ep.in_arena(made_in(ep, 70))
        assert ep.in_arena(made_in(ep, 24))
        for _ in range(10):
            with ep.use_arena():
                new(50), new(20)
        assert sum(each["total_size"] for each in segments_of(ep.mem_pool().id)) <= (64 + 64 + 70) * MIB
        assert warnings.getvalue().count("raise arena_bytes") == 1
    assert torch.cuda.memory_stats()["num_ooms"] == ooms


def exchanges_streams_and_threads_keep_apart(exchange):
    side, third = torch.cuda.Stream(), torch.cuda.Stream()
    with exchange(64) as first, exchange(16) as second:
        first.mem_pool(30 * MIB)
        with first.use_arena():
            inner, outer = made_in(second, 2), new(2)
        assert [ep.in_arena(each) for ep in (first, second) for each in (inner, outer)] == [False, True, True, False]
        with torch.cuda.stream(side):
            assert first.in_arena(made_in(first, 34))
        with torch.cuda.stream(third), contextlib.redirect_stderr(io.StringIO()) as warnings:
            assert not first.in_arena(made_in(first, 2))
            with pytest.raises(ferry.ResourceError, match=r"rank 0, mem_pool: .* raise arena_bytes"):
                first.mem_pool()
        assert "other streams" in warnings.getvalue()

        def on_a_thread():
            made = []
            thread = threading.Thread(target=lambda: made.append(first.in_arena(made_in(first, 2))))
            thread.start()
            thread.join()
            return made

        assert on_a_thread() == [True]
        with first.use_arena():
            assert on_a_thread() == [False]


def tensors_and_pools_end_in_any_order(exchange):
    with exchange(16) as other:
        for ending in ("close", "drop", "inside another pool", "inside its own", "before its pool"):
            ep = exchange(16)
            tensor, pool = made_in(ep, 2), ep.mem_pool()
            pool_id, pool = pool.id, pool if ending == "before its pool" else None
            with {"inside another pool": other, "inside its own": ep}.get(ending, mock.MagicMock()).use_arena():
                if ending != "drop":
                    ep.close()
            del ep
            gc.collect(0)
            assert len(segments_of(pool_id)) == 1
            del tensor, pool
            torch.cuda.empty_cache()
            assert not segments_of(pool_id), ending
    with exchange(16) as ep:
        pool_id = ep.mem_pool().id
    assert not segments_of(pool_id)


POOL_RULES = [
    growing_tensors_reuse_one_segment,
    a_full_arena_falls_back_and_is_preferred_again,
    exchanges_streams_and_threads_keep_apart,
    tensors_and_pools_end_in_any_order,
]


@with_small_outputs
def on_fake_cuda():
    """The arena of a CPU exchange stands in for a GPU's."""
    runtime = ctypes.CDLL(fake_cuda.NAME)
    busy, capturing = (ctypes.c_int.in_dll(runtime, name) for name in ("busy", "capturing"))

    def exchange(mebibytes):
        ep = alone(arena_bytes=mebibytes * MIB)
        internals.pretend_on_a_gpu(ep)
        return ep

    for rule in POOL_RULES:
        rule(exchange)

    ep = exchange(32)
    tensor = made_in(ep, 32)
    assert ep.in_arena(tensor)
    tensor.record_stream(torch.cuda.Stream())
    busy.value, tensor = 1, None
    assert internals.pool_of(ep).empty((2, MIB), (MIB, 1), torch.uint8) is None
    busy.value = 0
    assert internals.pool_of(ep).empty((32, MIB), (MIB, 1), torch.uint8) is not None
    capturing.value = 1
    assert not ep.in_arena(made_in(ep, 2))
    capturing.value = 0

    me = Rank(ep.group, "torch")
    with internals.buffers_as_on_a_gpu():
        first, second = deep_ep.Buffer(me.group), deep_ep.ElasticBuffer(me.group, 2 * MIB)
        batch = NormalBatch(me, tokens=[600], hidden=4096, topk=2)
        for buffer, dispatch in [
            (first, lambda x: first.dispatch(x, **batch.layout, **batch.topk)[0]),
            (second, lambda x: second.dispatch(x, **batch.topk, num_experts=2, num_max_tokens_per_rank=600)[0]),
        ]:
            internals.open_with_cpu_arena(buffer, 12 * MIB)
            held = [dispatch(batch.x) for _ in range(3)]
            assert [buffer.in_arena(each) for each in held] == [True, True, False]
            assert len({ctypes.string_at(each.data_ptr(), each.nbytes) for each in held}) == 1
            del held
            assert not buffer.in_arena(dispatch(batch.x[:, :1024]))
            assert all(map(buffer.in_arena, dispatch((batch.x.view(torch.uint8), torch.ones(600, 64)))))
    if os.fork() == 0:
        ep.close()
        os._exit(0)
    assert os.wait()[1] == 0
    sys.modules[__name__].alive_at_exit = ep, made_in(ep, 2), ep.mem_pool()


@pytest.mark.command
@pytest.mark.skipif(fake_cuda.real_runtime() is None, reason="this PyTorch is not built for CUDA 13")
def test_the_pool_on_pytorchs_allocator_with_no_gpu(tmp_path):
    fake_cuda.run(tmp_path, on_fake_cuda)


def pool_rules(me):
    for rule in POOL_RULES:
        rule(lambda mebibytes: alone(arena_bytes=mebibytes * MIB, device=me.device))


@pytest.mark.gpu
def test_the_pool_on_a_gpu(pools):
    pools["cuda"].run(1, pool_rules)


def test_on_cpus_the_block_does_nothing_and_there_is_no_pool():
    with alone(arena_bytes=16 * MIB) as ep:
        with ep.use_arena():
            assert not ep.in_arena(torch.ones(MIB, requires_grad=True))
        assert ep.in_arena(ep.empty((4 * MIB,), torch.float32)[5:])
        with pytest.raises(ferry.InvalidValue, match=r"rank 0, mem_pool: device is cpu.*use empty"):
            ep.mem_pool()
        with pytest.raises(ferry.InvalidValue, match="num_bytes is 0"):
            ep.mem_pool(0)
        with pytest.raises(ferry.InvalidType, match="rank 0, in_arena: array is a list"):
            ep.in_arena([])
    with mock.patch.dict(os.environ, FERRY_ARENA_BYTES="1G"), pytest.raises(ValueError, match="FERRY_ARENA_BYTES"):
        deep_ep.Buffer(ep.group)


def ordinary_code(me):
    x = torch.randn(512, 2048, device=me.device)
    ids = torch.tensor([0, 7], device=me.device).repeat(512, 1)
    with me.exchange(8, 2048, 2, arena_bytes=64 * MIB) as ep:
        kept = ep.empty((MIB,), torch.uint8).fill_(7)
        got = ep.dispatch(x, ids, layout="rank")
        with ep.use_arena():
            y = 2 * got.rows
        assert ep.in_arena(y)
        assert torch.equal(ep.combine(y, got.route), 4 * x)

        for capture_is_inside in (False, True):
            graph = torch.cuda.CUDAGraph()
            outer = ep.use_arena() if capture_is_inside else contextlib.nullcontext()
            with outer, torch.cuda.graph(graph), ep.use_arena():
                captured = 2 * got.rows
                out = ep.combine(captured, got.route)
            graph.replay()
            assert not ep.in_arena(captured)
            assert torch.equal(out, 4 * x)

        seen, leaf = [], x.clone().requires_grad_()
        leaf.register_hook(lambda _: seen.append(ep.in_arena(made_in(ep, 2))))
        leaf.sum().backward()
        assert seen == [True], "autograd's thread"

        ep.check()
        me.barrier()
        ep.mask([1])
        if me.rank == 0:
            got = ep.dispatch(x, ids, layout="rank")
            with ep.use_arena():
                again = 2 * got.rows
            assert ep.in_arena(again)
            assert torch.equal(ep.combine(again, got.route), 2 * x)
    assert torch.equal(y.view(2, 512, 2048)[me.rank], 2 * x)
    assert (kept == 7).all()


@pytest.mark.gpu
def test_ordinary_code_reaches_the_arena_beside_graphs_autograd_and_masking(pools):
    pools["cuda"].run(2, ordinary_code)


@with_small_outputs
def buffer_outputs(me):
    batch = NormalBatch(me, tokens=[600], hidden=4096)
    expected = batch.received(batch.all_x)
    for form in ("plain", "async", "event"):

        def options(form=form):
            event = deep_ep.Buffer.capture() if form == "event" else None
            return {"async_finish": form != "plain", "previous_event": event}

        with opened(deep_ep.Buffer(me.group, 48 * MIB)) as buffer:

            def again(x=batch.x, options=options):
                rows, *_, event = buffer.dispatch(x, batch.handle, **options())
                with event:
                    return rows

            with batch.dispatch(buffer, **options()):
                pass
            with buffer.use_arena():
                answers = batch.answers.clone()
            assert buffer.in_arena(batch.got[0])
            assert buffer.in_arena(answers)
            with batch.combine(buffer, x=answers, **options()):
                pass
            batch.verify()
            out, _, _ = buffer.combine(answers, batch.handle)
            assert torch.equal(out, batch.combined)
            batch.got = answers = None

            held = [again() for _ in range(6)]
            assert [buffer.in_arena(each) for each in (held[0], held[-1])] == [True, False]
            for each in (held[0], held[-1]):
                same(me, "recv_x", each, expected)
            for each in held:
                each.untyped_storage().resize_(0)
            torch.cuda.synchronize()
            assert all(map(buffer.in_arena, again((batch.x.view(torch.uint8), torch.ones(600, 64, device=me.device)))))

            # An output is dropped while the caller's stream has yet to read it, and the next call does not wait.
            zeros, copy, rows = torch.zeros_like(batch.x), again().clone(), again()
            early = options()
            me.delay(0.1)
            copy.copy_(rows)
            del rows
            again(zeros, lambda early=early: early)
            same(me, "a dropped recv_x", copy, expected)

    with mock.patch.dict(os.environ, FERRY_ARENA_BYTES=str(32 * MIB)):
        elastic = deep_ep.ElasticBuffer(me.group, 2 * MIB, num_max_tokens_per_rank=600, explicitly_destroy=True)
    with opened(elastic):
        rows, _, _, handle, _ = elastic.dispatch(batch.x, **batch.topk, num_experts=batch.experts)
        assert elastic.in_arena(rows)
        same(me, "recv_x", rows, expected)
        assert torch.equal(elastic.combine(rows, handle)[0], elastic.combine(rows.clone(), handle)[0])
        assert not elastic.in_arena(elastic.dispatch(batch.x, **batch.topk, num_experts=4, do_expand=True)[0])
    with mock.patch.dict(os.environ, FERRY_ARENA_BYTES="0"), opened(deep_ep.Buffer(me.group, 48 * MIB)) as buffer:
        assert not buffer.in_arena(batch.run(buffer).got[0])


@pytest.mark.gpu
def test_deep_ep_outputs_come_from_the_arena_while_it_has_room(pools):
    pools["cuda"].run(2, buffer_outputs)


def across_nodes(me):
    with opened(deep_ep.Buffer(me.group, 48 * MIB * me.rank)) as buffer:
        assert internals.exchange_of(buffer).arena_bytes == 0
        NormalBatch(me).run(buffer)


@pytest.mark.gpu
@pytest.mark.network
def test_a_buffer_that_spans_nodes_takes_no_arena(pools):
    pools["2x2 cuda"].run(2, across_nodes)


def layer_bits(me):
    import ferry.torch

    def results(layer, tokens, trains):
        x = torch.randn(tokens, 1040, generator=torch.Generator().manual_seed(me.rank)).to(me.device, torch.bfloat16)
        layer.zero_grad()
        with torch.set_grad_enabled(trains):
            out = layer(x.requires_grad_())
        if trains:
            out.backward(x.detach())
        return [
            me.get(each.detach())
            for each in ([out, x.grad, *(p.grad for p in layer.parameters())] if trains else [out])
        ]

    placement = ferry.Placement(8, [(5, -1, 0, 2), (0, 1, 7, 3, 4, 6)])
    with me.exchange(8, 1040, 4, placement=placement, arena_bytes=16 * MIB * me.rank) as ep:
        torch.manual_seed(0)
        plain, direct = (ferry.torch.MoE(ep, 16, use_arena=each, dtype=torch.bfloat16) for each in (False, True))
        direct.load_state_dict(plain.state_dict())
        for tokens, trains in [((40, 70), True), ((0, 3), True), ((0, 0), True), ((9, 5), False)]:
            expected = results(plain, tokens[me.rank], trains)
            with internals.recording_combines(ep) as in_arena:
                got = results(direct, tokens[me.rank], trains)
            assert [each.tobytes() for each in got] == [each.tobytes() for each in expected]
            if min(tokens):
                assert sum(in_arena) == (1 + trains if me.on_gpu and me.rank == 1 else 0)
        with pytest.raises(ferry.InvalidValue, match="use_arena does not go with capacity"):
            ferry.torch.MoE(ep, 16, use_arena=True, capacity=64)


@pytest.mark.one_spread
def test_the_layer_has_the_same_bits_with_its_sums_in_the_arena(torch_ranks):
    torch_ranks.run(2, layer_bits)
