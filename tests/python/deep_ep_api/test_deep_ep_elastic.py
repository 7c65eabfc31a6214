"""`deep_ep.ElasticBuffer` and `EPBuffer`, bit for bit against DeepEP's documented results."""

import dataclasses
import gc
import itertools

import numpy as np
import pytest
import torch

import deep_ep
import ferry
from support.deep_ep_v2 import Routing, finish, refuses, summands
from support.elastic_trips import EXPERTS, HIDDEN, MIB, MODES, RANKS, TOPK, Trip, batch, opened
from support.faults import blames
from support.ranks import nodes_of

pytestmark = pytest.mark.sanitized_on_one_node


def test_the_reference_gives_the_documented_example_and_tells_the_orders_of_summation_apart():
    side = Routing([np.array([[0, 2]] * 3 + [[2, -1]] * 2)], experts=3, alignment=4).sides[0]
    assert (side.padded.tolist(), (side.starts + side.counts).tolist()) == ([4, 0, 8], [3, 4, 9])
    assert sorted(side.real_rows) == [0, 1, 2, 4, 5, 6, 7, 8]

    routing, rng = batch(0), np.random.default_rng(0)
    rows = [summands(rng, side.rows, HIDDEN) for side in routing.sides]
    terms = routing.sum_on_each_rank(rows)
    by_nodes = routing.sum_by_last_slot(terms, nodes=[0, 0, 1])
    sums = routing.sum_by_last_slot(terms), routing.sum_by_rank(terms), routing.sum_at_home(rows), by_nodes
    assert len({each.tobytes() for each in sums}) == 4


def every_mode(me):
    with opened(me) as buffer:
        for seed, (mode, alignment) in enumerate(itertools.product(MODES, (1, 4))):
            routing = batch(seed, alignment=alignment, id_dtype=np.int32 if seed % 3 == 0 else np.int64)
            trip = Trip(me, buffer, routing, **mode)
            statistics = me.put(np.full(routing.local_experts, 100, np.int32))
            trip.dispatch(cumulative_local_expert_recv_stats=statistics)
            trip.same("statistics", statistics, trip.side.counts + 100)
            assert trip.handle.topk_idx.data_ptr() != trip.sent["topk_idx"].data_ptr()
            for expands, weighted in itertools.product({False, trip.expands}, (False, True)):
                trip.dispatch_again(trip.draw(np.float32, hidden=7, weighted=weighted), expands)
            trip.dispatch(trip.draw(weighted=False), do_handle_copy=False)
            assert trip.handle.topk_idx is trip.sent["topk_idx"]


def test_every_mode_of_dispatch_fills_its_outputs_and_its_handle(torch_ranks):
    torch_ranks.run(RANKS, every_mode)


def scale_layouts(me):
    with opened(me) as buffer:
        for seed, (mode, column_major) in enumerate(itertools.product(MODES, (False, True))):
            trip = Trip(me, buffer, batch(seed, alignment=3), **mode)
            inputs = trip.draw(hidden=256, scales=(2, np.float32), scale_strides="transposed")
            trip.dispatch(inputs, use_tma_aligned_col_major_sf=column_major)
            inputs = trip.draw(hidden=96, scales=(5, np.int32), scale_strides="columns")
            trip.dispatch_again(inputs, trip.expands, use_tma_aligned_col_major_sf=not column_major)


def test_fp8_rows_bring_scales_of_any_strides_into_either_layout(torch_ranks):
    torch_ranks.run(RANKS, scale_layouts)


def every_reduction(me, allow_multiple_reduction):
    with opened(me, allow_multiple_reduction=allow_multiple_reduction) as buffer:
        for seed, mode in enumerate(MODES):
            trip = Trip(me, buffer, batch(seed, alignment=4), **mode).dispatch()
            for biases, weighted, hidden in (0, False, 64), (0, True, 256), (1, False, 37), (2, True, 136):
                trip.combine(trip.draw_results(biases, weighted, hidden))
            x, weights, (bias,) = trip.draw_results(biases=1)
            for given in (None, bias), [bias, None]:
                trip.check_combined(*trip.call("combine", x, trip.handle, weights, given))


@pytest.mark.parametrize("allow_multiple_reduction", [1, 0])  # callers pass flags as integers too
def test_combine_sums_in_slot_order_and_copies_weights_from_their_owners(torch_ranks, allow_multiple_reduction):
    torch_ranks.run(RANKS, every_reduction, allow_multiple_reduction)


def sums_by_node(me):
    assert deep_ep.get_physical_domain_size(me.group) == deep_ep.get_logical_domain_size(me.group) == (2, 2)
    for hybrid, multiple in (True, True), (True, False), (False, True):
        with opened(me, allow_hybrid_mode=hybrid, allow_multiple_reduction=multiple) as buffer:
            assert buffer.get_logical_domain_size() == deep_ep.get_logical_domain_size(me.group, hybrid)
            assert buffer.get_logical_domain_size() == ((2, 2) if hybrid else (1, 4))
            for seed, mode in enumerate(MODES):
                Trip(me, buffer, batch(seed, (7, 2, 9, 4)), **mode).run()


@pytest.mark.network
def test_equal_nodes_sum_their_own_terms_first_in_hybrid_mode(pools):
    pools["2x2 torch"].run(4, sums_by_node)


def other_lengths(me, syncs):
    with opened(me) as buffer:
        trip = Trip(me, buffer, batch(1, alignment=16), do_expand=True, do_cpu_sync=syncs).dispatch()
        real = int(trip.side.real_rows.max()) + 1
        assert real < trip.side.rows
        x, weights, _ = trip.draw_results()
        trip.combine((torch.cat([x, x]), torch.cat([weights, weights]), ()))
        trip.combine((x[:real], weights[:real], ()))


@pytest.mark.parametrize("syncs", [True, False])
def test_an_expanded_combine_takes_any_tensor_that_covers_the_real_rows(torch_ranks, syncs):
    torch_ranks.run(RANKS, other_lengths, syncs)


def odd_batches(me):
    only_rank_1 = Routing([np.tile([6, -1, 4], (count, 1)) for count in (3, 4, 5)], EXPERTS, 4)
    routings = (
        batch(1, tokens=(0, 7, 0), alignment=2),
        batch(2, tokens=(0, 0, 0), alignment=2),
        batch(3, holes=1),
        only_rank_1,
        batch(4, topk=1, experts=3),
        batch(5, topk=32, experts=48, alignment=8, holes=0.1),
    )
    for allow_multiple_reduction in True, False:
        with opened(me, allow_multiple_reduction=allow_multiple_reduction) as buffer:
            for routing, mode in itertools.product(routings, MODES):
                if allow_multiple_reduction or mode["do_expand"]:
                    Trip(me, buffer, routing, **mode).run()


def test_empty_ranks_tokens_with_no_expert_and_the_extremes_of_top_k(torch_ranks):
    torch_ranks.run(RANKS, odd_batches)


def large_batches(me):
    with opened(me, num_bytes=12 * MIB) as buffer:
        for expands, (tokens, most_tokens, hidden) in itertools.product(
            (False, True),
            (
                ((256, 200, 33), 256, HIDDEN),  # the slots
                ((3, 200, 0), 256, 2048),  # rank 1's rows do not fit them, so the others try again
                ((13, 5, 9), 1000, HIDDEN),  # the rings, for a peer could bring a large batch
            ),
        ):
            trip = Trip(me, buffer, batch(1, tokens, alignment=8), expands, False, hidden, most_tokens).dispatch()
            trip.combine(trip.draw_results(1, weighted=False, hidden=HIDDEN)).combine(trip.draw_results(hidden=HIDDEN))
            trip.dispatch_again(trip.draw(hidden=HIDDEN), expands)
        Trip(me, buffer, batch(3, (1100, 40, 300), alignment=128), do_expand=True, hidden=16).run().dispatch_again()


def test_batches_on_both_sides_of_the_slots_limit(torch_ranks):
    torch_ranks.run(RANKS, large_batches)


def wide_rows(me, expands, allow_multiple_reduction):
    """Rows of 18 KiB cross in two panels, and rank 0 has more terms than its ring has places."""
    routing = batch(1, (360, 3), topk=2, experts=4, holes=0.05)
    assert sum(int((routing.source[side.tokens] == 0).sum()) for side in routing.sides) * 16384 > 8 * MIB
    with opened(me, allow_multiple_reduction=allow_multiple_reduction) as buffer:
        trip = Trip(me, buffer, routing, expands, hidden=9216).dispatch()
        trip.combine(trip.draw_results(biases=1))


@pytest.mark.parametrize(("expands", "allow_multiple_reduction"), [(False, True), (True, True), (True, False)])
def test_rows_wider_than_a_panel_wrap_the_ring(torch_ranks, expands, allow_multiple_reduction):
    torch_ranks.run(2, wide_rows, expands, allow_multiple_reduction)


def old_handles(me):
    with opened(me) as first:
        trips = [Trip(me, first, batch(seed, alignment=2), **mode).dispatch() for seed, mode in enumerate(MODES)]
    for trip in trips:
        trip.check_received(trip.received, trip.expands)
        for tensor in (trip.sent["topk_idx"], *trip.received):
            if tensor is not None:
                tensor.fill_(1)
                tensor.untyped_storage().resize_(0)
        trip.handle.recv_src_metadata = trip.handle.recv_src_metadata[:1]
    # This one has no room for slots.
    with opened(me, deep_ep.EPBuffer, num_bytes=2 * MIB) as second:
        for trip in reversed(trips):
            trip.buffer = second
            trip.combine().dispatch_again().dispatch_again(do_expand=trip.expands).combine()


def test_handles_outlive_their_buffer_their_ids_and_their_outputs(torch_ranks):
    torch_ranks.run(RANKS, old_handles)


def default_sms(me, overlaps):
    with opened(me, prefer_overlap_with_compute=overlaps) as buffer:
        trip = Trip(me, buffer, batch(1)).dispatch()
        trip.combine()
        return trip.handle.num_sms, buffer.get_theoretical_num_sms(EXPERTS, TOPK)


@pytest.mark.parametrize(("overlaps", "sms"), [(True, 16), (False, 64)])
def test_a_buffer_that_overlaps_nothing_takes_more_sms(torch_ranks, overlaps, sms):
    assert torch_ranks.run(RANKS, default_sms, overlaps) == [(sms, sms)] * RANKS


def rebuilt_handles(me):
    with opened(me) as buffer:
        trip = Trip(me, buffer, batch(1), do_expand=True).dispatch(num_sms=6)
        assert trip.handle.num_sms == 6
        trip.handle = deep_ep.EPHandle(*(getattr(trip.handle, each.name) for each in dataclasses.fields(trip.handle)))
        trip.combine().dispatch_again(num_sms=0, do_cpu_sync=False, num_experts=EXPERTS, expert_alignment=1)


def test_a_handle_built_from_the_fields_of_another_works(torch_ranks):
    torch_ranks.run(RANKS, rebuilt_handles)


def skewed(me):
    delays = np.random.default_rng(me.rank)

    class Delayed(Trip):
        def call(self, *arguments, **options):
            me.delay(delays.exponential(1e-3) * delays.integers(2))
            if options.get("allocate_on_comm_stream"):
                options["previous_event"] = self.buffer.capture()
            return super().call(*arguments, **options)

    streams = [
        {"async_with_compute_stream": asynchronous, "allocate_on_comm_stream": own_pool}
        for asynchronous, own_pool in itertools.product((False, True), repeat=2)
    ]
    with opened(me) as buffer:
        for mode, options in itertools.product(MODES, streams):
            Delayed(me, buffer, batch(1, alignment=2), **mode).run(**options)


def test_random_delays_and_stream_options_change_no_bit(torch_ranks):
    torch_ranks.run(RANKS, skewed)


def late_bias(me):
    with opened(me) as buffer:
        trip = Trip(me, buffer, batch(1)).dispatch()
        x, weights, (values,) = trip.draw_results(biases=1)
        bias = torch.zeros_like(values)
        start = buffer.capture()
        me.delay(0.01)
        bias.copy_(values)
        options = {"previous_event": start, "allocate_on_comm_stream": True, "async_with_compute_stream": True}
        trip.combine((x, weights, (bias,)), previous_event_before_epilogue=buffer.capture(), **options)


@pytest.mark.gpu
def test_the_bias_is_read_after_the_event_before_the_epilogue(pools):
    pools["cuda"].run(RANKS, late_bias)


def deferred(me):
    options = {"async_with_compute_stream": True, "defer_epilogue": True}
    with opened(me, deep_ep.EPBuffer) as buffer:
        for seed, mode in enumerate(MODES):
            trip = Trip(me, buffer, batch(seed, alignment=2), **mode).run().run(**options).combine(**options)
            assert trip.handle.topk_idx is trip.sent["topk_idx"]
            x, weights, (values,) = trip.draw_results(biases=1)
            bias = torch.zeros_like(values)
            event = buffer.combine(x, trip.handle, weights, bias, **options)
            me.delay(1e-3)
            bias.copy_(values)
            trip.check_combined(*event.current_stream_wait())
            assert event.wait() is None


def test_a_deferred_call_gives_its_results_at_the_wait_and_reads_the_bias_there(torch_ranks):
    torch_ranks.run(RANKS, deferred)


def barriers(me, folder):
    for kind in deep_ep.ElasticBuffer, deep_ep.EPBuffer:
        with opened(me, kind) as buffer:
            Trip(me, buffer, batch(1)).dispatch()  # its tensors tell the buffer which device it serves
            for late, (on_comm_stream, with_cpu_sync) in enumerate(itertools.product((False, True), repeat=2)):
                note = folder / f"{kind.__name__}-{late}"
                if me.rank == late % me.size:
                    me.delay(0.02)
                    if me.on_gpu:
                        torch.cuda.synchronize()
                    note.touch()
                buffer.barrier(on_comm_stream, with_cpu_sync)
                if me.on_gpu and not with_cpu_sync:
                    torch.cuda.current_stream().synchronize()
                assert note.exists()


def test_no_rank_passes_a_barrier_before_the_last_has_reached_it(torch_ranks, tmp_path):
    torch_ranks.run(RANKS, barriers, tmp_path)


def replays(me):
    gc.collect()  # freeing an earlier buffer would break a capture
    with opened(me) as buffer:
        for tokens, expands in itertools.product(((13, 5, 9), (13, 300, 9)), (False, True)):
            options = {"async_with_compute_stream": expands}
            trip = Trip(me, buffer, batch(0, tokens, alignment=4), expands, do_cpu_sync=False).run(**options)
            plan, (x, weights), (results, returned, (bias,)) = trip.plan(), trip.draw(), trip.draw_results(biases=1)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                *received, handle = trip.call("dispatch", x, topk_weights=weights, **plan, **options)
                combined = trip.call("combine", results, handle, returned, bias, **options)
                unweighted, _ = trip.call("combine", results, handle, None, bias, **options)
                *again, _ = trip.call("dispatch", x, topk_weights=weights, handle=handle, **options)
            for seed in 1, 2, 3:
                trip = Trip(me, buffer, batch(seed, tokens, alignment=4), expands, do_cpu_sync=False)
                *new_results, new_biases = trip.draw_results(biases=1)
                fresh = trip.plan()["topk_idx"], *trip.draw(), *new_results, *new_biases
                for static, values in zip((plan["topk_idx"], x, weights, results, returned, bias), fresh, strict=True):
                    static.copy_(values)
                graph.replay()
                trip.check_received(received, expands)
                trip.check_handle(handle)
                trip.check_combined(*combined)
                trip.check_combined(unweighted, combined[1])
                trip.check_received(again, expands=False)


def test_a_graph_follows_routing_that_changes_between_replays(cuda_ranks):
    cuda_ranks.run(RANKS, replays)


def unusual_defaults(me):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), opened(me) as buffer:
            for mode in MODES:
                trip = Trip(me, buffer, batch(1, alignment=2), **mode)
                trip.dispatch([each.detach().requires_grad_() for each in trip.draw()])
                trip.dispatch_again([each.detach().requires_grad_() for each in trip.draw()], trip.expands)
                x, weights, (bias,) = trip.draw_results(biases=1)
                x, weights, bias = (each.detach().requires_grad_() for each in (x, weights, bias))
                trip.combine((x, weights, (bias,)))
                with torch.inference_mode():
                    trip.run().dispatch_again()
    finally:
        torch.set_default_dtype(torch.float32)


def test_default_dtype_default_device_and_gradient_modes_change_nothing(torch_ranks):
    torch_ranks.run(RANKS, unusual_defaults)


def construction(me):
    shape = {"num_max_tokens_per_rank": 7, "hidden": 512, "num_topk": 0, "use_fp8_dispatch": True}
    with opened(me, **shape) as buffer:
        assert buffer.num_bytes == deep_ep.ElasticBuffer.get_buffer_size_hint(me.group, **shape)
        assert buffer.num_bytes % (2 * MIB) == 0
        assert (buffer.group, buffer.rank_idx, buffer.num_ranks) == (me.group, me.rank, me.size)
        each = 1 if nodes_of(me.size) == list(range(me.size)) else me.size  # three ranks have no other equal nodes
        assert (buffer.scaleout_rank_idx, buffer.scaleup_rank_idx) == divmod(me.rank, each)
        assert buffer.get_physical_domain_size() == buffer.get_logical_domain_size() == (me.size // each, each)
        sms = buffer.get_theoretical_num_sms(EXPERTS, TOPK)
        assert sms >= 4
        assert sms % 2 == 0
        assert 1 <= buffer.get_theoretical_num_qps(sms) <= buffer.num_allocated_qps

        trip = Trip(me, buffer, batch(1, (7, 2, 4)), most_tokens=7)
        x, weights = trip.draw()
        *received, handle = trip.call("dispatch", x, trip.put(trip.routing.ids), weights, num_experts=EXPERTS)
        trip.check_received(received, expands=False)
        trip.check_handle(handle)
    assert (buffer.runtime, buffer.nccl_comm_handle) == (None, None)

    with blames(ferry.InvalidValue if me.rank == 1 else ferry.PeerRefused, [1], "num_bytes is 1000"):
        deep_ep.ElasticBuffer(me.group, 1000 if me.rank == 1 else 2 * MIB)
    with blames(ferry.Mismatch, [2], "allow_multiple_reduction"):
        deep_ep.EPBuffer(me.group, 2 * MIB, allow_multiple_reduction=me.rank == 2)


def test_a_buffer_reports_its_settings_and_dispatch_takes_its_defaults_from_them(torch_ranks):
    torch_ranks.run(RANKS, construction)


def bad_dispatches(me):
    with opened(me) as buffer:
        for syncs in True, False:
            trip = Trip(me, buffer, batch(1), do_cpu_sync=syncs).dispatch()
            x, weights = trip.draw()
            good = trip.plan() | {"x": x, "topk_weights": weights}
            ids, counts = good["topk_idx"], me.put(np.zeros(EXPERTS // RANKS, np.int32))
            statistics = "cumulative_local_expert_recv_stats"
            for bad, words in (
                ({"x": x[0]}, r"\bx has shape"),
                ({"x": x[1:]}, "topk_idx"),
                ({"x": (x, x, x)}, r"\bx is a tuple of 3"),
                ({"topk_idx": None}, "topk_idx"),
                ({"topk_idx": ids.float()}, "topk_idx"),
                ({"topk_idx": ids + EXPERTS}, "topk_idx"),
                ({"topk_weights": weights[:, 1:]}, "topk_weights"),
                ({"topk_weights": weights.double()}, "topk_weights"),
                ({"num_experts": None}, "num_experts"),
                ({"num_max_tokens_per_rank": 2}, "num_max_tokens_per_rank"),
                ({"expert_alignment": 0}, "expert_alignment"),
                ({"do_zero_padding": True}, "do_zero_padding"),
                ({statistics: counts[1:]}, statistics),
                ({statistics: counts.long()}, statistics),
                ({"num_sms": -1}, "num_sms"),
                ({"no_such_option": 1}, "no_such_option"),
            ):
                refuses(me, buffer, "dispatch", good, bad, words)
            for bad, words in (
                ({"topk_idx": ids}, "topk_idx"),
                ({"do_cpu_sync": True}, "do_cpu_sync"),
                ({statistics: counts}, statistics),
                ({"x": x[1:]}, r"\bx has"),
                ({"topk_weights": weights[1:]}, "topk_weights"),
                ({"num_experts": 2 * EXPERTS}, "num_experts"),
                ({"num_max_tokens_per_rank": 99}, "num_max_tokens_per_rank"),
                ({"expert_alignment": 2}, "expert_alignment"),
                ({"do_expand": True}, "do_expand"),
                ({"handle": ()}, "handle"),
            ):
                refuses(me, buffer, "dispatch", {"x": x, "topk_weights": weights, "handle": trip.handle}, bad, words)
            trip.combine().run()


def test_a_bad_dispatch_names_its_argument_and_rank_and_the_buffer_goes_on(torch_ranks):
    torch_ranks.run(RANKS, bad_dispatches)


def bad_combines(me):
    with opened(me, deep_ep.EPBuffer) as buffer:
        for mode in MODES:
            trip = Trip(me, buffer, batch(1), **mode).dispatch()
            x, weights, (bias,) = trip.draw_results(biases=1)
            good = {"x": x, "handle": trip.handle, "topk_weights": weights}
            for bad, words in (
                ({"x": x[:2]}, r"\bx has"),
                ({"x": None}, r"\bx is"),
                ({"handle": None}, "handle"),
                ({"topk_weights": weights[:2]}, "topk_weights"),
                ({"topk_weights": weights.bfloat16()}, "topk_weights"),
                ({"bias": bias[1:]}, "bias"),
                ({"bias": (bias, bias, bias)}, "bias"),
                ({"defer_epilogue": True}, "defer_epilogue"),
            ):
                refuses(me, buffer, "combine", good, bad, words)
            trip.combine()
        refuses(me, buffer, "dispatch", trip.plan() | {"x": trip.draw()[0]}, {"do_handle_copy": True}, "do_handle_copy")
        trip.run()


def test_a_bad_combine_names_its_argument_and_rank_and_the_buffer_goes_on(torch_ranks):
    torch_ranks.run(RANKS, bad_combines)


def disagreements(me):
    def attempt(name, *arguments, **options):
        getattr(buffer, name)(*arguments, **options)
        finish(buffer)

    with opened(me) as buffer:
        for mode in MODES:
            trip = Trip(me, buffer, batch(1), **mode).dispatch()
            x, _ = trip.draw()
            with pytest.raises(ferry.Mismatch):
                attempt("dispatch", x[:, :32] if me.rank == 1 else x, **trip.plan())
            x, weights, _ = trip.draw_results()
            with pytest.raises(ferry.Mismatch):
                attempt("combine", x, trip.handle, None if me.rank == 1 else weights)
            trip.run()


def test_ranks_that_disagree_on_a_call_all_raise_and_go_on(torch_ranks):
    torch_ranks.run(RANKS, disagreements)


def test_pipelines_all_gathers_and_engram_say_that_they_are_not_offered():
    elastic = (
        "pp_set_config pp_send pp_recv get_pp_buffer_size_hint agrs_set_config agrs_new_session create_agrs_session "
        "destroy_agrs_session all_gather agrs_get_inplace_tensor get_agrs_num_max_session_bytes "
        "get_agrs_buffer_size_hint engram_write engram_fetch get_engram_storage_size_hint"
    )
    for owner, names in (
        (deep_ep.ElasticBuffer, elastic),
        (deep_ep, "PPBuffer EngramBuffer BucketBuffer BucketSession"),
    ):
        for name in names.split():
            with pytest.raises(NotImplementedError, match="Ferry's deep_ep has no "):
                getattr(owner, name)(None, None)
