"""`deep_ep.ElasticBuffer` and `EPBuffer`, bit for bit against DeepEP's documented results."""

import contextlib
import dataclasses
import gc
import itertools

import numpy as np
import pytest
import torch

import deep_ep
import ferry
from support.cases import assert_same_bits, put_strided
from support.deep_ep_v2 import Routing, any_bits, distinct_ids, finish, refuses, round_up, summands, with_unused_rows
from support.faults import blames
from support.ranks import nodes_of
from support.reference import BF16, FP8

RANKS, EXPERTS, TOPK, HIDDEN = 3, 12, 5, 64
MIB = 1 << 20

# Expanded or not, with or without CPU sync. Small batches without it take the slots, and all others the rings.
MODES = [{"do_expand": expands, "do_cpu_sync": syncs} for expands in (False, True) for syncs in (True, False)]


@contextlib.contextmanager
def opened(me, kind=deep_ep.ElasticBuffer, **options):
    shape = {"num_max_tokens_per_rank": 16, "hidden": 256, "num_topk": TOPK}
    buffer = kind(me.group, explicitly_destroy=True, **shape | options)
    yield buffer
    finish(buffer)
    buffer.destroy()


def batch(seed, tokens=(13, 5, 9), topk=TOPK, experts=EXPERTS, alignment=1, holes=0.2, id_dtype=np.int64):
    rng = np.random.default_rng(seed)
    ids = [distinct_ids(rng, count, topk, experts, holes).astype(id_dtype) for count in tokens]
    return Routing(ids, experts, alignment)


class Trip:
    """One rank's part in a dispatch and the calls along its handle. Every rank draws all ranks' values."""

    def __init__(self, me, buffer, routing, do_expand=False, do_cpu_sync=True, hidden=HIDDEN, most_tokens=None):
        self.me, self.buffer, self.routing, self.hidden = me, buffer, routing, hidden
        self.expands, self.syncs = do_expand, do_cpu_sync
        self.rng = np.random.default_rng(int((routing.ids + 1).sum()))
        self.side = routing.sides[me.rank]
        self.most_tokens = most_tokens or max(*routing.tokens, 1) + 2
        self.topk = routing.ids.shape[1]
        self.arrivals, self.expanded_rows = len(self.side.tokens), self.side.rows
        if not do_cpu_sync:
            self.arrivals = me.size * self.most_tokens
            worst = self.arrivals * min(self.topk, routing.local_experts)
            self.expanded_rows = round_up(worst + (routing.alignment - 1) * routing.local_experts, routing.alignment)

    def put(self, values):
        return self.me.put(self.routing.own(self.me.rank, values)).clone()

    def same(self, name, got, expected):
        assert got.device == torch.device(self.me.device), name
        assert_same_bits(name, self.me.get(got.clone()), expected)  # a storage that NumPy has seen cannot be resized

    def call(self, name, *arguments, **options):
        """The results less the event, which has been waited for."""
        returned = getattr(self.buffer, name)(*arguments, **options)
        if options.get("defer_epilogue"):
            return returned.wait()
        *results, event = returned
        assert (event.event is not None) == bool(options.get("async_with_compute_stream"))
        with event:
            return results

    def draw(self, dtype=BF16, hidden=None, scales=None, weighted=True, scale_strides="dense"):
        """New rows, weights, and with `scales` as (columns, dtype) scales. Returns this rank's `x` and weights."""
        tokens = len(self.routing.ids)
        self.x = any_bits(self.rng, tokens, hidden or self.hidden, FP8 if scales else dtype)
        self.scales = scales and any_bits(self.rng, tokens, *scales)
        self.weights = self.rng.standard_normal((tokens, self.topk), np.float32) if weighted else None
        x = self.put(self.x)
        if scales:
            x = x, put_strided(self.me, self.routing.own(self.me.rank, self.scales), scale_strides)
        return x, self.put(self.weights) if weighted else None

    def plan(self):
        return {
            "topk_idx": self.put(self.routing.ids),
            "num_experts": self.routing.experts,
            "num_max_tokens_per_rank": self.most_tokens,
            "expert_alignment": self.routing.alignment,
            "do_cpu_sync": self.syncs,
            "do_expand": self.expands,
            "do_zero_padding": self.expands,
        }

    def dispatch(self, inputs=None, **options):
        x, weights = inputs or self.draw()
        self.sent = self.plan() | options
        *self.received, self.handle = self.call("dispatch", x, topk_weights=weights, **self.sent)
        self.check_received(self.received, self.expands, options.get("use_tma_aligned_col_major_sf"))
        self.check_handle(self.handle)
        return self

    def dispatch_again(self, inputs=None, do_expand=False, **options):
        x, weights = inputs or self.draw()
        if do_expand:  # it is not inherited
            options |= {"do_expand": True, "do_zero_padding": True}
        *received, handle = self.call("dispatch", x, topk_weights=weights, handle=self.handle, **options)
        assert handle is self.handle
        self.check_received(received, do_expand, options.get("use_tma_aligned_col_major_sf"))
        return self

    def check_received(self, received, expands, column_major=False):
        (x, ids, weights), side = received, self.side
        rows, used = (self.expanded_rows, side.rows) if expands else (self.arrivals, len(side.tokens))

        def arranged(values):
            return side.expand(values) if expands else values[side.tokens]

        if self.scales is not None:
            x, scales = x
            columns = self.scales.shape[1]
            assert scales.shape == (rows, columns)
            assert rows == 0 or scales.stride() == ((1, round_up(rows, 4)) if column_major else (columns, 1))
            self.same("scales", scales[:used], arranged(self.scales))
        assert len(x) == rows
        assert x.is_contiguous()
        assert not x.requires_grad
        self.same("recv_x", x[:used], arranged(self.x))
        if expands:
            assert ids is None
        else:
            self.same("recv_topk_idx", ids, np.pad(side.local_ids, ((0, rows - used), (0, 0)), constant_values=-1))
        if self.weights is None:
            assert weights is None
        else:
            assert len(weights) == rows
            assert not weights.requires_grad
            expected = side.expand_slots(self.weights) if expands else self.weights[side.tokens]
            self.same("recv_topk_weights", weights[:used], expected)

    def check_handle(self, handle):
        routing, side, rank = self.routing, self.side, self.me.rank
        numbers = {
            "num_experts": routing.experts,
            "expert_alignment": routing.alignment,
            "num_max_tokens_per_rank": self.most_tokens,
            "num_recv_tokens": self.arrivals,
            "num_expanded_tokens": self.expanded_rows,
        }
        assert {name: getattr(handle, name) for name in numbers} == numbers
        assert handle.num_recv_tokens_per_expert_list == (side.padded.tolist() if self.syncs else [])
        counts = *(getattr(handle, name) for name in numbers), *handle.num_recv_tokens_per_expert_list
        assert all(type(each) is int for each in counts)
        assert handle.do_expand is self.expands
        assert (handle.token_metadata_at_forward, handle.channel_linked_list) == (None, None)
        assert isinstance(handle.dst_buffer_slot_idx, torch.Tensor)
        self.same("topk_idx", handle.topk_idx, routing.own(rank, routing.ids))

        sources = routing.source[side.tokens]
        for name, expected in {
            "psum_num_recv_tokens_per_scaleup_rank": np.bincount(sources, minlength=self.me.size).cumsum(),
            "psum_num_recv_tokens_per_expert": side.starts + (side.counts if self.expands else side.padded),
            "num_unaligned_recv_tokens_per_expert": side.counts,
        }.items():
            assert getattr(handle, name).is_contiguous()
            self.same(name, getattr(handle, name), expected.astype(np.int32))

        metadata = handle.recv_src_metadata
        assert metadata.shape == (self.arrivals, 2 + self.topk)
        assert metadata.is_contiguous()
        source_ids = sources * self.most_tokens + routing.index[side.tokens]
        last_slots = sources * self.topk + routing.last_slot_on(rank)[side.tokens]
        expected = np.column_stack([source_ids, last_slots, *([side.places] if self.expands else [])])
        self.same("recv_src_metadata", metadata[: len(expected), : expected.shape[1]], expected.astype(np.int32))

    def draw_results(self, biases=0, weighted=True, hidden=None):
        """This rank's `x`, weights and biases for a combine. What it must not read is NaN."""
        me, routing, rng, hidden = self.me, self.routing, self.rng, hidden or self.hidden
        self.biases = [summands(rng, len(routing.ids), hidden) for _ in range(biases)]
        if self.expands:
            rows = self.expanded_rows
            self.results = [side.with_nan_in_gaps(summands(rng, side.rows, hidden)) for side in routing.sides]
            weights = [side.with_nan_in_gaps(rng.standard_normal(side.rows, np.float32)) for side in routing.sides]
        else:
            rows = self.arrivals
            self.results = [summands(rng, len(side.tokens), hidden) for side in routing.sides]
            weights = [
                np.where(side.kept, rng.standard_normal(side.kept.shape, np.float32), np.float32("nan"))
                for side in routing.sides
            ]
        self.returned_weights = weights if weighted else None
        return (
            me.put(with_unused_rows(self.results[me.rank], rows)),
            me.put(with_unused_rows(weights[me.rank], rows)) if weighted else None,
            tuple(self.put(bias) for bias in self.biases),
        )

    def combine(self, inputs=None, **options):
        x, weights, biases = inputs or self.draw_results()
        bias = (biases[0] if len(biases) == 1 else biases) if biases else None
        self.check_combined(*self.call("combine", x, self.handle, weights, bias, **options))
        return self

    def check_combined(self, combined, weights):
        routing, rank = self.routing, self.me.rank
        if self.expands and not self.buffer.allow_multiple_reduction:
            expected = routing.sum_at_home(self.results, self.biases)
        else:
            terms = routing.sum_on_each_rank(self.results) if self.expands else self.results
            each = self.buffer.num_scaleup_ranks if self.buffer.allow_multiple_reduction else self.me.size
            expected = routing.sum_by_last_slot(terms, self.biases, [rank // each for rank in range(self.me.size)])
        assert combined.is_contiguous()
        assert not combined.requires_grad
        self.same("combined_x", combined, routing.own(rank, expected))
        if self.returned_weights is None:
            assert weights is None
        else:
            self.same("combined_topk_weights", weights, routing.own(rank, routing.from_owners(self.returned_weights)))

    def run(self, **options):
        self.dispatch(**options)
        for weighted in False, True:  # a combine with weights always takes the rings
            self.combine(self.draw_results(1, weighted), **options)
        return self.dispatch_again(do_expand=self.expands, **options)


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
    routing = batch(1, (180, 3), topk=2, experts=4, holes=0.05)
    assert sum(int((routing.source[side.tokens] == 0).sum()) for side in routing.sides) * 16384 > 4 * MIB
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
