"""`deep_ep.Buffer` in normal mode: layout, dispatch and combine."""

import contextlib
import os
from unittest import mock

import numpy as np
import pytest
import torch

import ferry
from deep_ep import Buffer, Config
from support.deep_ep_v1 import (
    LowLatencyBatch,
    NormalBatch,
    each_is_refused,
    fails,
    layout_of,
    low_latency_buffer,
    opened,
    same,
    sum_at_home,
)
from support.ranks import Pool
from support.reference import FP8

pytestmark = pytest.mark.sanitized_on_one_node


def layout_alone(me):
    with opened(Buffer(me.group)) as buffer:
        if me.rank == 1:
            rng = np.random.default_rng(0)
            for tokens, topk, experts, dtype in [
                (0, 2, 3, "i8"),
                (1, 1, 3, "i4"),
                (70, 6, 12, "i8"),
                (2100, 9, 900, "i4"),
            ]:
                ids = rng.integers(-3, experts + 3, (tokens, topk)).astype(dtype)
                if dtype == "i8":
                    ids[::7] += 1 << 32  # in range only if the high bits are lost
                per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(me.put(ids), experts)
                expected = layout_of(ids, experts, me.size)
                assert (per_node, event.event) == (None, None)
                same(me, "num_tokens_per_rank", per_rank, expected[0])
                same(me, "num_tokens_per_expert", per_expert, expected[2])
                same(me, "is_token_in_rank", in_rank, expected[3])
        NormalBatch(me).run(buffer)


def test_layout_is_local_counts_repeats_and_ignores_ids_out_of_range(torch_ranks):
    torch_ranks.run(3, layout_alone)


def changing_shapes(me):
    with opened(Buffer(me.group)) as buffer:
        for seed, shape in enumerate(
            [
                {},
                {"tokens": (0,)},
                {"tokens": (1, 40), "hidden": 1, "local": 1, "topk": 1},
                {"tokens": (5, 3, 0), "hidden": 8200, "ids_dtype": np.int32},
                {"tokens": (33,), "hidden": 7, "local": 140, "topk": 32},
            ]
        ):
            batch = NormalBatch(me, seed, **{"topk": 2} | shape)
            batch.lay_out(buffer)
            batch.run(buffer, config=Config(2 + 2 * seed) if seed % 2 else None)
            batch.verify_layout()
            assert all(type(count) is int for count in batch.count_list)
            prefix_sums, _, _, source_tokens, in_rank, heads = batch.handle
            assert prefix_sums.shape == (me.size, me.size)
            same(me, "handle[0]", prefix_sums[:, me.rank], np.cumsum(list(map(len, batch.arrivals)), dtype=np.int32))
            same(me, "handle[3]", source_tokens, np.concatenate(batch.arrivals).astype(np.int32))
            same(me, "handle[4]", in_rank, batch.in_rank)
            same(me, "the signs of handle[5]", heads >= 0, batch.in_rank)


@pytest.mark.parametrize("size", [1, 3])
def test_one_buffer_serves_any_shapes_and_fills_the_six_fields_of_each_handle(torch_ranks, size):
    torch_ranks.run(size, changing_shapes)


def routes_of_the_callers_own(me):
    def at_random(rng, in_rank):
        return rng.random(in_rank.shape) < 0.5

    def all_to_the_last(_, in_rank):
        return np.broadcast_to(np.arange(me.size) == me.size - 1, in_rank.shape)

    with opened(Buffer(me.group)) as buffer:
        for routes in (at_random, all_to_the_last):
            batch = NormalBatch(me, routes=routes).run(buffer)
            batch.dispatch(buffer, topk_idx=None, topk_weights=None, expert_alignment=16)
            assert batch.got[1:] == [None, None]
            assert batch.count_list == batch.counts(16) != batch.counts()
            same(me, "recv_x", batch.got[0], batch.received(batch.all_x))
            batch.combine(buffer)
            batch.verify_combine()


def test_is_token_in_rank_alone_routes_rows_and_alignment_adds_none(torch_ranks):
    torch_ranks.run(3, routes_of_the_callers_own)


def payloads(me):
    rng = np.random.default_rng(1)
    batch = NormalBatch(me)

    def noise(columns, dtype):
        return [rng.integers(0, 256, (len(x), columns), np.uint8).astype(dtype) for x in batch.all_x]

    def both_ways(x):
        batch.dispatch(buffer, x=x)
        return batch.got[0], buffer.dispatch(x, batch.handle)[0]

    with opened(Buffer(me.group)) as buffer:
        for name in ("float16", "float32", "float64", "complex64", "int64", "int32", "int8", "bool", "float8_e5m2"):
            dtype, sent = getattr(torch, name), noise(24, np.uint8)
            for rows in both_ways(me.put(sent[me.rank]).view(dtype)):
                assert (rows.dtype, rows.shape) == (dtype, (batch.rows, 24 // dtype.itemsize))
                same(me, name, rows.view(torch.uint8), batch.received(sent))

        for data_dtype, dtype, words, arrange in [
            (FP8, np.float32, 2, lambda scales: scales),
            (FP8, np.int32, 3, lambda scales: scales.T.contiguous().T),
            (np.uint8, np.float32, 37, lambda scales: scales.repeat_interleave(2, 1)[:, ::2]),
            (np.int8, np.int32, 1, lambda scales: scales.repeat(1, 4)[:, :1]),
        ]:
            data, scales = [each.view(data_dtype) for each in noise(256, np.uint8)], noise(words, dtype)
            for got in both_ways((me.put(data[me.rank]), arrange(me.put(scales[me.rank])))):
                assert type(got) is tuple
                assert got[1].is_contiguous()
                same(me, "data", got[0], batch.received(data))
                same(me, "scales", got[1], batch.received(scales))


def test_rows_of_any_dtype_and_scales_of_any_strides_travel_as_bytes(torch_ranks):
    torch_ranks.run(3, payloads)


def cached_handles(me):
    batches = [NormalBatch(me, 1), NormalBatch(me, 2, tokens=(4, 11, 0), hidden=24, local=3, topk=5)]

    def use(buffer, batch):
        wide = [np.tile(x.astype(np.float32), 3) for x in batch.all_x]
        rows, *others, event = buffer.dispatch(me.put(wide[me.rank]), batch.handle, is_token_in_rank=None)
        assert (others, event.event) == ([None] * 4, None)
        same(me, "recv_x", rows, batch.received(wide))
        batch.combine(buffer, config=Config(4))
        batch.verify_combine()
        narrow, weights, _ = buffer.combine(batch.answers[:, :9].contiguous(), batch.handle)
        assert weights is None
        same(me, "narrower rows", narrow, batch.summed(batch.all_answers)[:, :9])

    with opened(Buffer(me.group)) as buffer:
        for batch in batches:
            batch.dispatch(buffer)
            for tensor in (*batch.got, *batch.topk.values(), batch.layout["num_tokens_per_expert"]):
                tensor.fill_(1)
        for batch in (*batches[::-1], *batches):
            use(buffer, batch)
    with opened(Buffer(me.group)) as buffer:
        for batch in batches:
            original, batch.handle = batch.handle, tuple(tensor.clone() for tensor in batch.handle)
            for tensor in original:
                tensor.zero_()
            use(buffer, batch)


def test_a_handle_owns_its_plan_and_a_copy_of_it_works_on_another_buffer(torch_ranks):
    torch_ranks.run(3, cached_handles)


def worst_tokens(me):
    with opened(Buffer(me.group)) as buffer:
        for spare in (0, 13):
            batch = NormalBatch(me, spare)
            worst = batch.rows + spare
            batch.give_room(worst)
            batch.dispatch(buffer, num_worst_tokens=worst)
            batch.combine(buffer)
            again = buffer.dispatch(batch.x, batch.handle)[0]
            batch.verify_dispatch(worst)
            batch.verify_combine()
            assert len(again) == worst
            same(me, "recv_x along the handle", again[: batch.rows], batch.received(batch.all_x))

        with fails(me, buffer, ferry.Overflow, "num_worst_tokens", [2]):
            batch.dispatch(buffer, num_worst_tokens=batch.rows - (me.rank == 2))
        NormalBatch(me).run(buffer)


def test_num_worst_tokens_sizes_the_outputs_and_one_row_too_few_is_an_error(torch_ranks):
    torch_ranks.run(3, worst_tokens)


def order_of_the_sum(me):
    with opened(Buffer(me.group)) as buffer:
        batch = NormalBatch(me, tokens=(30,), topk=5).run(buffer)
        for answers in (batch.all_answers, batch.all_gradients):
            own, expected = answers[me.rank], batch.summed(answers)
            assert (sum_at_home(own[:, ::-1], batch.in_rank[:, ::-1], np.zeros(expected.shape)) != expected).any()
        assert not batch.in_rank[1].any()

        (first, second), (a, b) = batch.biases, batch.own_biases.astype(np.float32)
        for bias, start in [(first, a), ((first, second), a + b), ((None, second), b), ((None, None), None)]:
            batch.combine(buffer, bias=bias)
            same(me, "combined_x", batch.combined, batch.summed(batch.all_answers, start))
            same(me, "combined_topk_weights", batch.combined_weights, batch.summed(batch.all_gradients))


def test_combine_adds_biases_then_ranks_in_rising_order(torch_ranks):
    torch_ranks.run(3, order_of_the_sum)


def more_than_the_ring_holds(me):
    with opened(Buffer(me.group)) as buffer:
        batch = NormalBatch(me, tokens=(800, 600), hidden=8)
        repeats = (1, 512)
        assert batch.rows * 8 * 512 * 2 > 7 << 20
        batch.dispatch(buffer, x=batch.x.repeat(repeats))
        batch.combine(buffer, x=batch.answers.repeat(repeats))
        for wide in (batch.got[0], batch.combined):
            assert torch.equal(wide, wide[:, :8].repeat(repeats))
        batch.got[0], batch.combined = batch.got[0][:, :8].contiguous(), batch.combined[:, :8]
        batch.verify()


def test_a_batch_may_wrap_the_ring(torch_ranks):
    torch_ranks.run(2, more_than_the_ring_holds)


def two_nodes(me):
    with opened(Buffer(me.group)) as buffer:
        runtime = buffer.runtime
        assert (runtime.get_num_rdma_ranks(), runtime.get_rdma_rank()) == (2, me.rank // 8)
        assert (runtime.get_root_rdma_rank(True), runtime.get_root_rdma_rank(False)) == (me.rank % 8, 0)
        batch = NormalBatch(me, tokens=(12, 0, 9), hidden=24, topk=8)
        batch.lay_out(buffer)
        batch.run(buffer).verify_layout()
        assert len(batch.handle) == 10
        same(me, "handle[0]", batch.handle[0], batch.in_rank)
        same(me, "handle[-4]", batch.handle[-4], np.cumsum(list(map(len, batch.arrivals)), dtype=np.int32))

        handle = tuple(tensor.clone() for tensor in batch.handle)
        same(me, "recv_x", buffer.internode_dispatch(batch.x, handle)[0], batch.received(batch.all_x))
        start = batch.own_biases.astype(np.float32).sum(0)
        expected = batch.summed(batch.all_answers, start)
        same(me, "biased", buffer.internode_combine(batch.answers, handle, bias=tuple(batch.biases))[0], expected)
        assert batch.tokens == 0 or (sum_at_home(batch.all_answers[me.rank], batch.in_rank, start) != expected).any()


@pytest.mark.large
def test_sixteen_ranks_have_ten_fields_and_round_each_nodes_sum(torch_ranks, mps_variables):
    with contextlib.closing(Pool(torch_ranks.backend, mps_variables)) as pool:
        pool.run(16, two_nodes)


def one_rank_errs(me):
    with opened(Buffer(me.group)) as buffer:
        batch = NormalBatch(me, tokens=(9,)).run(buffer)
        x, ids, weights, handle = batch.x, *batch.topk.values(), batch.handle
        in_rank, per_expert = batch.layout["is_token_in_rank"], batch.layout["num_tokens_per_expert"]
        mistakes = [
            (batch.dispatch, {"x": None}),
            (batch.dispatch, {"x": x[1:]}),
            (batch.dispatch, {"x": x[0]}),
            (batch.dispatch, {"x": (x, x, x)}),
            (batch.dispatch, {"is_token_in_rank": None}),
            (batch.dispatch, {"is_token_in_rank": in_rank[:, :2].contiguous()}),
            (batch.dispatch, {"is_token_in_rank": in_rank.int()}),
            (batch.dispatch, {"num_tokens_per_expert": None}),
            (batch.dispatch, {"num_tokens_per_expert": per_expert[:0]}),
            (batch.dispatch, {"num_tokens_per_expert": per_expert.float()}),
            (batch.dispatch, {"topk_idx": None}),
            (batch.dispatch, {"topk_idx": ids[1:]}),
            (batch.dispatch, {"topk_idx": ids.float()}),
            (batch.dispatch, {"topk_weights": weights.double()}),
            (batch.dispatch, {"topk_weights": weights[:, 1:].contiguous()}),
            (batch.dispatch, {"expert_alignment": 0}),
            (batch.dispatch, {"num_worst_tokens": -1}),
            (batch.dispatch, {"config": 20}),
            (batch.dispatch, {"handle": handle}),
            (batch.dispatch, {"no_such_option": 1}),
            (batch.combine, {"x": batch.answers[1:]}),
            (batch.combine, {"x": batch.answers.int()}),
            (batch.combine, {"handle": None}),
            (batch.combine, {"handle": handle[:3]}),
            (batch.combine, {"topk_weights": batch.gradients[1:]}),
            (batch.combine, {"topk_weights": batch.gradients.half()}),
            (batch.combine, {"bias": batch.biases[0][1:]}),
            (batch.combine, {"bias": 1.0}),
        ]
        each_is_refused(me, buffer, mistakes)
        with fails(me, buffer, ferry.Mismatch, "disagree on", [1]):
            batch.dispatch(buffer, x=x[:, 8:].contiguous() if me.rank == 1 else x)
        if me.rank == 0:
            for name, arguments in [("topk_idx", (ids[0], 6)), ("topk_idx", (weights, 6)), ("num_experts", (ids, 0))]:
                with fails(me, buffer, ferry.Error, name, [0]):
                    buffer.get_dispatch_layout(*arguments)
        batch.run(buffer)


def test_a_bad_argument_is_named_on_every_rank_and_the_buffer_goes_on(torch_ranks):
    torch_ranks.run(3, one_rank_errs)


def in_a_trainers_process(me):
    batches = NormalBatch(me), LowLatencyBatch(me, hidden=512)
    normal, padded = batches
    for tensor in (normal.x, normal.topk["topk_weights"], normal.answers, normal.gradients):
        tensor.requires_grad_()
    for tensor in (padded.x, padded.weights, padded.answers):
        tensor.requires_grad_()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), opened(low_latency_buffer(me, enable_shrink=True)) as buffer:
            normal.lay_out(buffer)
            normal.dispatch(buffer)
            normal.combine(buffer)
            padded.queue(buffer, "fp8")
            others = (
                buffer.get_next_low_latency_combine_buffer(padded.handle),
                buffer.get_local_buffer_tensor(torch.int8),
            )
    finally:
        torch.set_default_dtype(torch.float32)
    outputs = *normal.got, normal.combined, normal.combined_weights, *padded.got, padded.combined, *others
    assert {(each.device, each.requires_grad) for each in outputs} == {(torch.device(me.device), False)}
    for batch in batches:
        batch.verify()


def test_default_dtype_default_device_and_requires_grad_change_nothing(torch_ranks):
    torch_ranks.run(2, in_a_trainers_process)


def over_gloo(me, store):
    import torch.distributed as dist

    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", f"file://{store}", rank=me.rank, world_size=me.size)
    try:
        with opened(Buffer(dist.group.WORLD, 1 << 20)) as buffer:
            assert buffer.group is dist.group.WORLD
            assert (buffer.rank, buffer.group_size) == (me.rank, me.size)
            NormalBatch(me).run(buffer)
    finally:
        dist.destroy_process_group()


def test_a_gloo_group_serves_either_kind_of_device(torch_ranks, tmp_path):
    torch_ranks.run(3, over_gloo, tmp_path / "store")


def in_a_graph(me):
    worst = 64
    with opened(Buffer(me.group)) as buffer:
        batch = NormalBatch(me, tokens=(19, 26))
        batch.give_room(worst)

        def layer():
            event = batch.lay_out(buffer, previous_event=buffer.capture(), async_finish=True)
            batch.dispatch(
                buffer, num_worst_tokens=worst, previous_event=event, async_finish=True
            ).current_stream_wait()
            batch.combine(buffer)

        layer()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            layer()
        for seed in (1, 2, 3):
            fresh = NormalBatch(me, seed, tokens=(19, 26))
            fresh.give_room(worst)
            for name in ("x", "answers", "gradients"):
                getattr(batch, name).copy_(getattr(fresh, name))
            for name, tensor in batch.topk.items():
                tensor.copy_(fresh.topk[name])
            graph.replay()
            for name in ("got", "count_list", "combined", "combined_weights"):
                setattr(fresh, name, getattr(batch, name))
            fresh.verify_dispatch(worst)
            fresh.verify_combine()
        NormalBatch(me).run(buffer)


def test_a_graph_with_num_worst_tokens_follows_new_routing(cuda_ranks):
    cuda_ranks.run(2, in_a_graph)
