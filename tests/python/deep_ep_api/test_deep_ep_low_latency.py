"""`deep_ep.Buffer` in low-latency mode."""

import functools
import hashlib
import itertools
import threading

import numpy as np
import pytest
import torch

import ferry
from deep_ep import Buffer
from support import internals, reference
from support.cases import assert_same_bits
from support.deep_ep_v1 import (
    CAST_OPTIONS,
    LowLatencyBatch,
    NormalBatch,
    each_is_refused,
    fails,
    low_latency_buffer,
    opened,
    same,
    through_log_format,
)
from support.reference import BF16, round_to

pytestmark = pytest.mark.sanitized_on_one_node

FORMS = [{}, {"async_finish": True}, {"return_recv_hook": True}]


def awkward_groups(batch):
    for x in batch.all_x:
        x[:, :128] *= BF16.type(1e-6)  # below the least bound
        x[::2, 128:256] = 0
        x[:, 256] = 448  # a scale that is a power of two already
        x[:, 400] = np.nan
        x[:, 401] = 3e30


def casts(me):
    with opened(low_latency_buffer(me)) as buffer:
        batch = LowLatencyBatch(me, hidden=1024, edit=awkward_groups)
        for cast, form in itertools.product(CAST_OPTIONS, FORMS):
            batch.run(buffer, cast, **form)
            assert (batch.hook is not None) == ("return_recv_hook" in form)
            assert (batch.event.event is not None) == ("async_finish" in form)
        batch.dispatch(buffer, round_scale=False, use_ue8m0=True)  # without FP8 these mean nothing
        batch.verify_dispatch()


def test_every_cast_gives_its_bits_and_strides_in_every_form_of_call(torch_ranks):
    torch_ranks.run(3, casts)


def changing_shapes(me):
    def all_to_one_expert(batch):
        for ids in batch.all_ids:
            ids[:] = [-1, batch.experts - 1, -1]

    def an_expert_twice(batch):
        for ids in batch.all_ids:
            ids[0] = 1

    with opened(low_latency_buffer(me)) as buffer:
        batches = [
            LowLatencyBatch(me, seed, **{"topk": 3, "local": 3} | shape)
            for seed, shape in enumerate(
                [
                    {},
                    {"tokens": (0,)},
                    {"tokens": (1, 0), "most": 1, "hidden": 7, "local": 1, "topk": 1},
                    {"tokens": (8,), "hidden": 2048, "edit": all_to_one_expert},
                    {"tokens": (3, 5), "most": 5, "hidden": 24, "local": 33, "topk": 32},
                    {"tokens": (4,), "edit": an_expert_twice},
                ]
            )
        ]
        batches[0].ids = batches[0].ids.int()
        for batch in batches:
            batch.dispatch(buffer)
        NormalBatch(me, topk=2).run(buffer)
        for batch in (*batches[::-1], *batches):
            batch.combine(buffer)
        buffer.clean_low_latency_buffer(8, 128, 3 * me.size)
        for batch in batches:
            batch.verify()


@pytest.mark.parametrize("size", [1, 3])
def test_results_and_handles_outlast_later_calls_of_other_shapes_and_modes(torch_ranks, size):
    torch_ranks.run(size, changing_shapes)


def through_python_alone(me):
    with internals.with_c_functions(False):
        changing_shapes(me)
        casts(me)


def test_a_pytorch_without_the_c_functions_gives_the_same(torch_ranks):
    torch_ranks.run(2, through_python_alone)


def combine_options(me):
    with opened(low_latency_buffer(me)) as buffer:
        batch = LowLatencyBatch(me, tokens=(8,), topk=6).run(buffer)
        ids = batch.all_ids[me.rank]

        fewer = np.where(np.random.default_rng(me.rank).random(ids.shape) < 0.4, -1, ids)
        weights = np.where(fewer < 0, np.float32("nan"), batch.all_weights[me.rank])
        for form in FORMS:
            out = torch.full((batch.tokens, batch.hidden), torch.nan, dtype=torch.bfloat16, device=me.device)
            batch.combine(buffer, topk_idx=me.put(fewer), topk_weights=me.put(weights), out=out, **form)
            batch.finish()
            assert batch.combined is out
            batch.verify_combine(ids=fewer)

        expected = round_to(batch.summed(), BF16)
        batch.all_weights[me.rank] = batch.all_weights[me.rank][:, ::-1]
        assert (round_to(batch.summed(ids[:, ::-1]), BF16) != expected).any()


def test_combine_sums_in_slot_order_the_ids_that_it_is_given_into_out(torch_ranks):
    torch_ranks.run(3, combine_options)


def zero_copy(me):
    # The last batch has more experts than the size hint was asked about.
    batches = [LowLatencyBatch(me, seed, tokens=(8, 5)) for seed in range(6)]
    batches.append(LowLatencyBatch(me, hidden=2048, local=80, tokens=(2, 1)))
    with opened(low_latency_buffer(me)) as buffer:
        for turn, (batch, form) in enumerate(zip(batches, itertools.cycle(FORMS))):
            batch.dispatch(buffer)
            rows = buffer.get_next_low_latency_combine_buffer(batch.handle)
            assert (rows.shape, rows.dtype) == (batch.answers.shape, torch.bfloat16)
            rows.copy_(batch.answers)
            if me.rank == turn % me.size:
                me.delay(0.01)
            batch.combine(buffer, x=rows if turn % 2 else torch.zeros_like(rows), zero_copy=True, **form)
            buffer.get_next_low_latency_combine_buffer(batch.handle).fill_(torch.nan)
            batch.finish()
        for batch in batches:
            batch.verify_combine()


def test_zero_copy_takes_the_buffers_rows_and_the_next_buffer_may_be_written_at_once(torch_ranks):
    torch_ranks.run(3, zero_copy)


def two_micro_batches(me):
    with opened(low_latency_buffer(me)) as buffer:
        LowLatencyBatch(me).run(buffer)
        for order in (1, -1):
            batches = [LowLatencyBatch(me, seed + 2 + order, tokens=(8, 3), hidden=256) for seed in range(2)]
            # Rank 0's first send returns before any other rank has begun.
            if me.rank != 0:
                me.barrier()
            for batch in batches:
                batch.dispatch(buffer, "fp8", return_recv_hook=True)
                batch.x.fill_(torch.nan)
                if me.rank == 0 and batch is batches[0]:
                    assert batch.x.isnan().all()  # waits for the stream
                    me.barrier()
            for batch in batches[::order]:
                batch.finish()
                batch.combine(buffer, return_recv_hook=True)
                batch.answers.fill_(torch.nan)
            for batch in batches:
                batch.finish()
                batch.verify()


def test_two_calls_may_await_their_hooks_and_the_first_send_waits_for_no_peer(torch_ranks):
    torch_ranks.run(3, two_micro_batches)


def statistics(me):
    with opened(low_latency_buffer(me)) as buffer:
        batch = LowLatencyBatch(me).run(buffer)
        for form in FORMS:
            load, waits = me.put(np.full(batch.local, 5, np.int32)), me.put(np.full((2, me.size), 1 << 40, np.int64))
            stats = {"cumulative_local_expert_recv_stats": load, "dispatch_wait_recv_cost_stats": waits[0]}
            calls = [(batch.dispatch, stats), (batch.combine, {"combine_wait_recv_cost_stats": waits[1]})]
            # On a busy machine the rank that is held up may still come first, so there are several tries.
            for turn in range(1, 20):
                for call, options in calls:
                    me.barrier()
                    if me.rank == 1:
                        me.delay(0.01 * turn)
                    call(buffer, **options, **form)
                    batch.finish()
                batch.verify()
                same(me, "the load", load, 5 + turn * batch.counts)
                gains = me.share(me.get(waits) - (1 << 40))
                assert np.min(gains) >= 0
                if (gains[0][:, 1] > 1e6).all():
                    break
            else:
                pytest.fail(f"rank 0 has counted no wait for rank 1 with {form}")


def test_statistics_add_up_rows_and_waits(torch_ranks):
    torch_ranks.run(2, statistics)


def everyone_to_rank_zero(batch):
    for ids in batch.all_ids:
        ids[ids == 0] = -1
        ids[:, 0] = 0


def nvfp4(me):
    with opened(low_latency_buffer(me, most=72, hidden=128)) as buffer:
        batch = LowLatencyBatch(me, tokens=(72, 70), most=72, hidden=160, local=1, topk=2, edit=everyone_to_rank_zero)
        scale = me.put(np.float32([37.5]))
        rows, scales = zip(*(reference.cast(x, "nvfp4", 37.5) for x in batch.all_x), strict=True)
        for form in FORMS:
            batch.dispatch(buffer, use_nvfp4=True, x_global_scale=scale, **form)
            batch.finish()
            batch.combine(buffer)
            batch.verify_handle()
            batch.verify_combine()
            got, tiles = batch.got
            assert (got.shape, got.dtype) == ((batch.room, 80, batch.local), torch.uint8)
            assert (tiles.shape, tiles.dtype) == ((32, 4, 2, 4, 3, batch.local), torch.float8_e4m3fn)
            assert got.permute(2, 0, 1).is_contiguous()
            assert tiles.permute(5, 2, 4, 0, 1, 3).is_contiguous()
            for index, count in enumerate(batch.counts):
                same(me, "rows", got[:count, :, index], batch.received(index, rows))
                row, group = np.ogrid[:count, :10]
                by_row = me.get(tiles).view(np.uint8)[
                    row % 32, row % 128 // 32, row // 128, group % 4, group // 4, index
                ]
                assert_same_bits("scales", by_row, batch.received(index, scales).view(np.uint8)[:, :10])


def test_nvfp4_rows_are_permuted_and_their_scales_are_in_tiles(torch_ranks):
    torch_ranks.run(2, nvfp4)


def gated_combine(me, buffer, block_rows, hooked):
    """Each block is NaN until just before its signal reaches the value awaited."""
    batch = LowLatencyBatch(me, tokens=(8,), topk=3).run(buffer)
    size = block_rows or batch.room
    rows, signals = torch.empty_like(batch.answers), me.put(np.zeros((batch.local, -(-batch.room // size)), np.int32))
    blocks = np.random.default_rng(me.rank).permutation(list(np.ndindex(*signals.shape))).tolist()
    options = {"x": rows, "overlap": True, "return_recv_hook": hooked}
    if block_rows:
        options |= {"comp_signal": signals.view(-1), "block_m": block_rows, "threshold": 7, "num_sms": 3}
        options |= {"packed_recv_count": batch.got_counts}
    else:
        options |= {"src_signals": signals.view(-1).view(torch.uint32), "src_signal_expect_value": 7}

    def write():
        for expert, block in blocks:
            me.delay(0.003)
            part = slice(block * size, (block + 1) * size)
            rows[expert, part] = batch.answers[expert, part]
            signals[expert, block] += 1

    write()  # loads the writer's kernels, which a waiting kernel would hold up
    rows.fill_(torch.nan)
    signals.fill_(6)
    if me.on_gpu:
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            batch.combine(buffer, **options)
        write()
        if not hooked:
            torch.cuda.synchronize()
    else:
        writer = threading.Thread(target=write)
        writer.start()
        batch.combine(buffer, **options)
        writer.join()
    batch.finish()
    batch.verify_combine()


def gated_combines(me):
    with opened(low_latency_buffer(me)) as buffer:
        for block_rows, hooked in itertools.product((5, None), (False, True)):
            gated_combine(me, buffer, block_rows, hooked)


def test_a_combine_with_overlap_takes_rows_only_once_they_are_signalled(torch_ranks):
    torch_ranks.run(2, gated_combines)


def small_answers(batch):
    """Below 1, which LogFMT encodes. Experts 1 to 3 each spoil a group of the first block, which then stays exact."""
    rng = np.random.default_rng(5)
    for answers in batch.all_answers:
        bits = rng.integers(113 << 7, 126 << 7, answers.shape) | rng.integers(0, 2, answers.shape) << 15
        answers[:] = bits.astype(np.uint16).view(BF16)  # from 2^-14 to 2^-1, of either sign
        answers[:, 0, 3] = 0  # widens its group to 32 octaves
        answers[:, 0, 4] = 2.0**-50  # too small for them
        answers[:, 1, 130] = 1
        answers[:, 2, 256:384] = 0.25
        answers[:, 3, :128] = 0


def log_format(me):
    results = []
    with opened(low_latency_buffer(me)) as buffer:
        for hidden, form in zip((2048, 1536, 512), FORMS, strict=True):
            batch = LowLatencyBatch(me, tokens=(8,), hidden=hidden, edit=small_answers)
            batch.dispatch(buffer)
            ids, answers = batch.all_ids[me.rank], batch.all_answers[me.rank]
            decoded, steps = through_log_format(answers)
            assert (steps[:, :, 0] > 0).any(0).tolist() == [True, False, False, False]

            for chosen in [*(np.where(ids == expert, ids, -1) for expert in range(batch.experts)), ids]:
                batch.combine(buffer, topk_idx=me.put(chosen), use_logfmt=True, **form)
                batch.finish()
                got, exact = me.get(batch.combined), round_to(batch.summed(chosen), BF16)
                wanted = batch.summed(chosen, answers=decoded)
                # A value between two codes may take either, but few do.
                leeway = batch.summed(chosen, answers=np.abs(decoded) * (np.exp2(steps) - 1))
                error, rounding = np.abs(got.astype(np.float32) - wanted), np.abs(wanted) / 256
                assert (error <= rounding + 1.01 * leeway).all()
                assert (error > rounding + leeway / 100).mean() < 0.01
                is_lossy = batch.summed(chosen, answers=steps) > 0
                assert_same_bits("exact blocks", got[~is_lossy], exact[~is_lossy])
                assert (got != exact).any() == is_lossy.any()
                results.append(got)

        batch = LowLatencyBatch(me, hidden=384, edit=small_answers)
        batch.dispatch(buffer)
        batch.combine(buffer, use_logfmt=True)
        batch.verify_combine()
    return hashlib.sha256(b"".join(each.tobytes() for each in results)).hexdigest()[:16]


def test_logfmt_is_lossy_only_where_it_must_be_and_has_the_same_bits_on_every_device(torch_ranks):
    # The hashes are those of the CPU's results.
    assert torch_ranks.run(2, log_format) == ["208fdfbdd012edcb", "8b3c1d1654843c0f"]


def one_rank_errs(me):
    with opened(low_latency_buffer(me)) as buffer:
        batch = LowLatencyBatch(me, tokens=(8,)).run(buffer)
        x, ids, weights, counts = batch.x, batch.ids, batch.weights, batch.got_counts
        mistakes = [
            (batch.dispatch, {"x": None}),
            (batch.dispatch, {"x": x[0]}),
            (batch.dispatch, {"topk_idx": ids[1:]}),
            (batch.dispatch, {"topk_idx": weights}),
            (batch.dispatch, {"num_max_dispatch_tokens_per_rank": 7}),
            (batch.dispatch, {"num_max_dispatch_tokens_per_rank": 8.0}),
            (batch.dispatch, {"num_experts": None}),
            (batch.dispatch, {"num_experts": [6]}),
            (batch.dispatch, {"use_ue8m0": True, "use_fp8": True}),
            (batch.dispatch, {"use_nvfp4": True, "use_fp8": True}),
            (batch.dispatch, {"x_global_scale": None, "use_nvfp4": True}),
            (batch.dispatch, {"async_finish": True, "return_recv_hook": True}),
            (batch.dispatch, {"cumulative_local_expert_recv_stats": counts[1:]}),
            (batch.dispatch, {"cumulative_local_expert_recv_stats": counts.long()}),
            (batch.dispatch, {"dispatch_wait_recv_cost_stats": counts}),
            (batch.dispatch, {"no_such_option": 1}),
            (batch.combine, {"x": batch.answers[1:]}),
            (batch.combine, {"x": batch.answers[0]}),
            (batch.combine, {"topk_idx": ids[1:]}),
            (batch.combine, {"topk_weights": None}),
            (batch.combine, {"topk_weights": weights.double()}),
            (batch.combine, {"handle": None}),
            (batch.combine, {"out": x[1:]}),
            (batch.combine, {"zero_copy": True}),
            (batch.combine, {"overlap": True}),
            (batch.combine, {"comp_signal": counts[:1], "overlap": True}),
            (batch.combine, {"src_signals": counts[:1], "overlap": True}),
            (batch.combine, {"combine_wait_recv_cost_stats": counts}),
        ]
        each_is_refused(me, buffer, mistakes)
        with fails(me, buffer, ferry.Error, "topk_idx holds", [1]):
            batch.dispatch(buffer, topk_idx=torch.full_like(ids, batch.experts) if me.rank == 1 else ids)
        with fails(me, buffer, ferry.Mismatch, "disagree on", [2]):
            batch.dispatch(buffer, "fp8" if me.rank == 2 else None)
        hint = Buffer.get_low_latency_rdma_size_hint(64, 128, me.size, batch.experts)
        with fails(me, buffer, ferry.InvalidValue, f"num_rdma_bytes is {buffer.num_rdma_bytes}.* {hint}", [me.rank]):
            batch.dispatch(buffer, num_max_dispatch_tokens_per_rank=64)
        batch.run(buffer)


def test_a_bad_argument_is_named_on_every_rank_and_the_buffer_goes_on(torch_ranks):
    torch_ranks.run(3, one_rank_errs)


def in_a_graph(me):
    shape = {"tokens": (8, 5), "hidden": 1024}
    with opened(low_latency_buffer(me)) as buffer:
        for form, (cast, in_place) in zip(FORMS, [("fp8", False), (None, True), ("fp8_ue8m0", True)], strict=True):
            batch = LowLatencyBatch(me, **shape)
            load = me.put(np.zeros(batch.local, np.int32))

            def layer(batch=batch, form=form, cast=cast, in_place=in_place, load=load):
                batch.dispatch(buffer, cast, cumulative_local_expert_recv_stats=load, **form)
                batch.finish()
                if in_place:
                    buffer.get_next_low_latency_combine_buffer(batch.handle).copy_(batch.answers)
                batch.combine(buffer, zero_copy=in_place, **form)
                batch.finish()

            layer()
            graph, total = torch.cuda.CUDAGraph(), batch.counts
            with torch.cuda.graph(graph):
                layer()
            for seed in (1, 2, 3):
                fresh = LowLatencyBatch(me, seed, **shape)
                for name in ("x", "ids", "weights", "answers"):
                    getattr(batch, name).copy_(getattr(fresh, name))
                graph.replay()
                for name in ("cast", "got", "got_counts", "handle", "combined"):
                    setattr(fresh, name, getattr(batch, name))
                fresh.verify()
                total = total + fresh.counts
                same(me, "the load", load, total)
                fresh.run(buffer)


def test_a_graph_of_any_form_of_call_follows_new_routing_between_eager_calls(cuda_ranks):
    cuda_ranks.run(2, in_a_graph)


def many_graphs(me):
    """On a CPU each graph is only the calls that it would hold."""
    with opened(low_latency_buffer(me)) as buffer:
        batches = [LowLatencyBatch(me, most, (most,), most=most).run(buffer) for most in (1, 2, 4, 8)]
        replays = [functools.partial(batch.queue, buffer) for batch in batches]
        if me.on_gpu:
            graphs = [torch.cuda.CUDAGraph() for _ in batches]
            for graph, queue in zip(graphs, replays, strict=True):
                with torch.cuda.graph(graph):
                    queue()
            replays = [graph.replay for graph in graphs]
        prefill = NormalBatch(me, tokens=(512,), hidden=32)
        prefill.lay_out(buffer)
        for turn, choice in enumerate(np.random.default_rng(0).integers(0, len(batches), 1000)):
            replays[choice]()
            if turn % 100 == 0:
                prefill.run(buffer)
            if turn % 10 == 0:
                batches[choice].verify()
                batches[choice].combined.zero_()


def test_graphs_with_their_own_token_limits_alternate_with_large_eager_calls(torch_ranks):
    torch_ranks.run(2, many_graphs)
