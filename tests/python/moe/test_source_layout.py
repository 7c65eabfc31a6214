"""The layout with a fixed row for each token of each rank, whose arrays are views of the window."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ferry
from support.cases import Case, RoundTrip, World, assert_same_bits, prove_usable
from support.faults import blames, fails_by_check
from support.graphs import captured_and_replayed
from support.ranks import trials
from support.reference import BF16, BYTES, FP8
from support.source_trips import SourceTrip, source_world

FP16, FP32 = np.dtype(np.float16), np.dtype(np.float32)
EVERY_RANK = frozenset(range(8))
ONE_NODE = pytest.mark.one_node("the layout needs one")

CASES = {
    "one rank": Case(tokens=(37,)),
    "a real batch": Case(tokens=(128,) * 8, hidden=7168, topk=8, num_experts=128, cast="fp8", arena=EVERY_RANK),
    "one token": Case(tokens=(1,) * 4, hidden=7168, topk=8, num_experts=64, dtype=FP8, scale_words=56),
    "uneven tokens": Case(tokens=(0, 65, 1, 32), biases=2, arena=frozenset({1}), routing="holes"),
    "no tokens anywhere": Case(tokens=(0, 0)),
    "top-32 of 4096": Case(tokens=(35, 2, 64), topk=32, num_experts=4096, hidden=24, id_dtype=np.int32),
    "a rank with no experts": Case(tokens=(20,) * 3, topk=6, routing="repeats", owners=(0, 2), weights=False),
    "rows wider than a panel": Case(tokens=(5, 9), hidden=20000, dtype=FP32, biases=1, strides="columns"),
    "NVFP4": Case(tokens=(33, 9), hidden=2880, cast="nvfp4", global_scale=600.0, dtype=FP16),
    "bytes with scales": Case(tokens=(20, 9), hidden=3584, dtype=BYTES, scale_words=112, strides="transposed"),
    "a masked rank": Case(tokens=(9, 9, 4), topk=4, masked=frozenset({1})),
    "one SM": Case(tokens=(200,) * 3, hidden=512, topk=8, num_sms=1),
    "an FP8 combine": Case(tokens=(40, 7), hidden=1152, topk=4, casts_terms=True, biases=1, arena=frozenset({0})),
    "FP32 sums": Case(tokens=(40, 7), hidden=520, topk=4, widens=True, biases=1),
}


def run_source_case(me, case, capacity=None):
    """Twice, since only a dispatch that follows a combine sends without waiting."""
    world = source_world(case)
    sizes = case.num_experts, case.hidden + 4 * case.scale_words, case.topk
    with me.exchange(*sizes, max_tokens=capacity or world.case.max_tokens, expert_ranks=world.expert_ranks) as ep:
        if case.masked:
            ep.mask(case.masked)
        if me.rank in case.masked:
            return
        for _ in range(2):
            SourceTrip(me, ep, world, capacity and world.case.max_tokens).run()
        assert_same_bits("load", me.get(ep.expert_load), 2 * np.int64(world.plans[me.rank].counts))


@ONE_NODE
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * ("real" in name)) for name in CASES])
def test_named_case(ranks, name):
    ranks.run(CASES[name].ranks, run_source_case, CASES[name])


@st.composite
def cases(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    size, dtype = draw(st.integers(1, 5)), one_of(BF16, FP16, FP32, FP8)
    hidden = 32 * draw(st.integers(1, 20) | st.sampled_from([32, 90]))
    return Case(
        tokens=tuple(draw(st.lists(st.integers(0, 70), min_size=size, max_size=size))),
        hidden=hidden,
        topk=draw(st.integers(1, 32)),
        num_experts=draw(st.integers(1, 70)),
        dtype=dtype,
        id_dtype=one_of(np.int64, np.int32),
        routing=one_of("uniform", "holes", "repeats", "one"),
        weights=one_of(True, False),
        cast=None if dtype == FP8 else one_of(None, None, "fp8", "fp8_pow2", "fp8_ue8m0", "mxfp8", "nvfp4"),
        scale_words=one_of(0, 1, hidden // 32) if dtype == FP8 else 0,
        strides=one_of("dense", "dense", "rows", "columns", "transposed", "shifted"),
        arena=draw(st.frozensets(st.integers(0, size - 1))),
        biases=draw(st.integers(0, 2)),
        wild=draw(st.booleans()),
        shuffled=draw(st.booleans()),
        masked=draw(st.frozensets(st.integers(1, size - 1), max_size=1)) if size > 1 else frozenset(),
        widens=draw(st.booleans()),
        casts_terms=dtype in (BF16, FP8) and hidden % 128 == 0 and draw(st.booleans()),
        num_sms=one_of(None, 1, 3),
        seed=draw(st.integers(0, 2**31)),
    )


@ONE_NODE
@pytest.mark.slow
def test_any_case(ranks):
    @settings(max_examples=trials(50))
    @given(cases(), st.sampled_from([None, 100]))
    def run(case, most_tokens):
        ranks.run(case.ranks, run_source_case, case, most_tokens)

    run()


SMALL = Case(tokens=(6, 6, 6), hidden=256, topk=3, max_tokens=6, arena=EVERY_RANK)


def small_trip(me, ep, seed=0):
    return SourceTrip(me, ep, source_world(dataclasses.replace(SMALL, seed=seed)))


def small_exchange(me, **options):
    return me.exchange(SMALL.num_experts, SMALL.hidden, SMALL.topk, max_tokens=SMALL.max_tokens, **options)


def a_slow_rank_keeps_its_views(me, following):
    """Rank 0 reads its rows late, when the others have long since begun the calls that follow."""
    padded = World(dataclasses.replace(SMALL, layout="padded", room=0, arena=frozenset(), hooked="hook" in following))
    with small_exchange(me) as ep:
        small_trip(me, ep).run()
        trip = small_trip(me, ep, 1)
        got = trip.dispatch()
        if "barrier" in following:
            ep.barrier()
        if me.rank == 0:
            me.delay(0.05)
        trip.check_dispatched(got)
        for seed in (2, 3):
            if "source" in following:
                small_trip(me, ep, seed).dispatch()
            else:
                RoundTrip(me, ep, padded).plan_and_dispatch()
        small_trip(me, ep, 4).run()


@ONE_NODE
@pytest.mark.parametrize("following", ["source", "padded", "barrier, source", "barrier, padded", "barrier, hook"])
def test_no_peer_writes_to_the_views_before_their_rank_makes_its_next_call(ranks, following):
    ranks.run(3, a_slow_rank_keeps_its_views, following)


def between_two_hooks_and_a_prefill(me):
    hooked = World(dataclasses.replace(SMALL, layout="padded", room=0, arena=frozenset(), hooked=True))
    prefill = World(Case(tokens=(50, 0, 9), hidden=256, topk=3, max_tokens=6))
    with small_exchange(me) as ep:
        small_trip(me, ep).run()
        receives = [RoundTrip(me, ep, hooked).plan_and_send() for _ in range(2)]
        trip = small_trip(me, ep, 1)
        got = trip.dispatch()
        RoundTrip(me, ep, prefill).run()
        trip.check_dispatched(got)
        trip.check_combine(got.route)
        for receive in receives:
            receive()


@ONE_NODE
def test_open_hooks_and_calls_through_the_rings_do_no_harm(ranks):
    ranks.run(3, between_two_hooks_and_a_prefill)


def experts_in_place(me):
    x = np.arange(6 * 256, dtype=np.float32).reshape(6, 256) + me.rank
    ids = np.tile(np.int32([0, 3, 7]), (6, 1))
    with me.exchange(8, 512, 3, max_tokens=6) as ep:
        for _ in range(3):
            got = ep.dispatch(me.put(x), me.put(ids), layout="source")
            got.rows[...] *= 2
            got.topk_ids[...] = -1
            assert_same_bits("combined", me.get(ep.combine(got.rows, got.route)), 6 * x)
    assert me.get(got.rows)[1, 2, 3] == 2 * (2 * 256 + 3 + 1)  # the view outlives the exchange


@ONE_NODE
def test_the_experts_may_overwrite_the_rows_and_the_ids(ranks):
    ranks.run(3, experts_in_place)


def a_route_that_is_no_longer_the_last(me, since):
    with small_exchange(me) as ep:
        trip = small_trip(me, ep)
        route = trip.dispatch().route
        if since == "a combine":
            trip.check_combine(route)
        elif since == "a dispatch":
            trip.dispatch()
        else:
            prove_usable(me, ep)
        with fails_by_check(ep, ferry.InvalidValue, "source layout.*dispatch again"):
            ep.combine(me.put(trip.results()), route)
        trip.run()


@ONE_NODE
@pytest.mark.parametrize("since", ["a combine", "a dispatch", "other layouts"])
def test_a_route_serves_only_until_the_slots_are_taken_again(ranks, since):
    ranks.run(3, a_route_that_is_no_longer_the_last, since)


def zeros(me, *shape, dtype=np.float32):
    return me.put(np.zeros(shape, dtype))


# What rank 1 changes in its dispatch, given an earlier one's result, and the words of the error.
BAD_DISPATCHES = {
    "too many tokens": (lambda me, got: {"capacity": 5}, "6 tokens, capacity is 5"),
    "too much capacity": (lambda me, got: {"capacity": 7}, "max_tokens is 6"),
    "another capacity": (lambda me, got: {"x": zeros(me, 2, 256, dtype=BF16), "capacity": 2}, "disagree on capacity"),
    "another layout": (lambda me, got: {"layout": "padded"}, "disagree on layout"),
    "a bad id": (lambda me, got: {"topk_ids": me.put(np.full((6, 3), 8))}, "holds 8 for token 0"),
    "an odd width": (lambda me, got: {"x": zeros(me, 6, 9)}, "36 bytes.*multiple of 16"),
    "wide rows": (lambda me, got: {"x": zeros(me, 6, 512)}, "larger hidden"),
    "out": (lambda me, got: {"out": zeros(me, 18, 256, dtype=BF16)}, "out does not go with"),
    "dropping": (lambda me, got: {"overflow": "drop"}, "drop.* does not go with"),
    "scales by column": (lambda me, got: {"cast": "fp8", "scale_order": "column"}, "column.* does not go with"),
    "a view": (lambda me, got: {"x": got.rows[0]}, "x is a view"),
    "a view in another layout": (lambda me, got: {"x": got.rows[0], "layout": "rank"}, "x is a view"),
    "its route": (lambda me, got: {"topk_ids": None, "route": got.route}, "serves only one combine"),
}


def bad_dispatches(me):
    with small_exchange(me) as ep:
        trip = small_trip(me, ep)
        for change, words in BAD_DISPATCHES.values():
            got = trip.dispatch()
            trip.check_combine(got.route)
            changes = change(me, got) if me.rank == 1 else {}
            x = changes.get("x", zeros(me, 6, 256, dtype=BF16))
            arguments = {"x": x, "topk_ids": zeros(me, len(x), 3, dtype=np.int32), "layout": "source"} | changes
            with blames(ferry.Error, [1], words):
                ep.dispatch(**arguments)
                ep.check()
        with blames(ferry.InvalidValue, [me.rank], "a hook does not go with"):
            ep.dispatch_with_hook(**trip.inputs(), layout="source")
        trip.run()


@ONE_NODE
def test_a_bad_dispatch_names_its_rank_and_the_exchange_goes_on(ranks):
    ranks.run(3, bad_dispatches)


# The same for a combine, given the dispatch's result and its `combine_buffer`.
BAD_COMBINES = {
    "flat rows": (lambda me, got, buffer: {"rows": buffer.reshape(18, 256)}, r"\[ranks, capacity, hidden\]"),
    "too few ranks": (lambda me, got, buffer: {"rows": buffer[:2]}, "each of the 3 ranks"),
    "a part of the buffer": (lambda me, got, buffer: {"rows": buffer[:, :, :128]}, "rows shares memory"),
    "a view as bias": (lambda me, got, buffer: {"bias": got.rows[0]}, "bias is a view"),
    "a view as out": (lambda me, got, buffer: {"out": got.rows[0]}, "out is a view"),
    "a cast on one rank": (lambda me, got, buffer: {"cast": "fp8"}, "disagree on cast"),
}


def bad_combines(me):
    with small_exchange(me) as ep:
        trip = small_trip(me, ep)
        got = trip.dispatch()
        buffer = ep.combine_buffer(got.route, "bfloat16")
        for change, words in BAD_COMBINES.values():
            with blames(ferry.Error, [1], words):
                ep.combine(**{"rows": buffer, "route": got.route} | (change(me, got, buffer) if me.rank == 1 else {}))
                ep.check()
        for arguments, words in [(("int32",), "dtype is int32"), (("float32", 512), "larger hidden")]:
            with blames(ferry.Error, [me.rank], f"combine_buffer.*{words}"):
                ep.combine_buffer(got.route, *arguments)
        trip.check_dispatched(got)
        trip.check_combine(got.route)
        other = ep.dispatch(**trip.inputs(), layout="rank")
        with blames(ferry.InvalidValue, [me.rank], 'not from a dispatch with layout="source"'):
            ep.combine_buffer(other.route, "bfloat16")


@ONE_NODE
def test_after_a_bad_combine_the_route_still_serves(ranks):
    ranks.run(3, bad_combines)


def overwrites_its_results(me):
    """Rank 1 comes to the combine after rank 0 has given up on it, and has written its buffer again."""
    x, ids = me.put(np.ones((4, 64), np.float32)), me.put(np.zeros((4, 1), np.int32))
    with me.exchange(2, 64, 1, max_tokens=4, timeout=1) as ep:
        got = ep.dispatch(x, ids, layout="source")
        results = ep.combine_buffer(got.route, "float32")
        results[...] = 1
        ep.check()
        me.barrier()
        if me.rank == 0:
            with fails_by_check(ep, ferry.PeerTimeout):
                ep.combine(results, got.route)
            results[...] = 666
            me.get(results)
        me.barrier()
        if me.rank == 1:
            out = zeros(me, 4, 64)
            with fails_by_check(ep, ferry.PeerLost):
                ep.combine(results, got.route, out=out)
            assert np.isnan(me.get(out)).all()
        me.barrier()


@ONE_NODE
def test_results_that_an_aborted_rank_has_overwritten_never_pass_for_a_sum(ranks):
    ranks.run(2, overwrites_its_results)


def with_gradients_and_compiled(me):
    import torch

    with small_exchange(me) as ep:
        trip = small_trip(me, ep)
        inputs = trip.inputs()
        with pytest.raises(ferry.InvalidValue, match="has no gradient"):
            trip.dispatch(inputs | {"x": inputs["x"].clone().requires_grad_()})
        with torch.inference_mode():
            trip.run()
        got = torch.compile(trip.dispatch, backend="eager")(inputs)
        trip.check_dispatched(got)
        with pytest.raises(ferry.InvalidValue, match="has no gradient"):
            ep.combine(me.put(trip.results()).requires_grad_(), got.route)
        trip.check_combine(got.route)


@ONE_NODE
@pytest.mark.slow
@pytest.mark.unsanitized("the refusals are Python's")
def test_it_refuses_gradients_and_runs_outside_a_compiled_graph(torch_ranks):
    torch_ranks.run(3, with_gradients_and_compiled)


def across_nodes(me):
    with small_exchange(me) as ep:
        with pytest.raises(ferry.InvalidValue, match="one node"):
            small_trip(me, ep).dispatch()
        prove_usable(me, ep)


@pytest.mark.network
@pytest.mark.cpu
def test_it_is_refused_across_nodes(pools):
    pools["2x2"].run(3, across_nodes)


def replayed_many_times(me, in_buffer):
    """The ranks drift apart by up to a millisecond between replays, and between the layers of one."""
    import torch

    rng = np.random.default_rng(me.rank)
    x, ids = zeros(me, 24, 2048), zeros(me, 24, 4, dtype=np.int64)
    with me.exchange(16, 4096, 4, max_tokens=24) as ep:
        graph, out = torch.cuda.CUDAGraph(), x
        with torch.cuda.graph(graph):
            for layer in range(3):
                got = ep.dispatch(out, ids, layout="source")
                if layer == me.rank:
                    me.delay(1e-4)
                results = ep.combine_buffer(got.route, x.dtype, 2048) if in_buffer else torch.empty_like(got.rows)
                out = ep.combine(torch.mul(got.rows, me.rank + 1, out=results), got.route)
        for _ in range(trials(100)):
            values, chosen = rng.integers(-9, 9, x.shape).astype(np.float32), rng.integers(-1, 16, (24, 4))
            x.copy_(me.put(values)), ids.copy_(me.put(chosen))
            me.delay(rng.random() * 1e-3)
            graph.replay()
            factors = [sum(rank + 1 for rank in set(each[each >= 0] // 4)) for each in chosen]
            assert (me.get(out) == values * np.float32(factors)[:, None] ** 3).all()
        ep.check()


@pytest.mark.gpu
@pytest.mark.parametrize("in_buffer", [True, False])
def test_a_graph_of_several_layers_replays(pools, in_buffer):
    pools["cuda"].run(4, replayed_many_times, in_buffer)


def kernels_of_a_trip(me, in_buffer):
    with small_exchange(me) as ep:
        trip = small_trip(me, ep)
        inputs, results = trip.inputs(), me.put(trip.results())
        with captured_and_replayed() as kernels:
            route = trip.dispatch(inputs).route
            ep.combine(ep.combine_buffer(route, results.dtype) if in_buffer else results, route)
        ep.check()
    return len(kernels)


@pytest.mark.gpu
@pytest.mark.parametrize(("in_buffer", "kernels"), [(True, 2), (False, 3)])
def test_only_results_outside_the_buffer_are_copied(pools, in_buffer, kernels):
    assert pools["cuda"].run(3, kernels_of_a_trip, in_buffer) == [kernels] * 3
