"""Dispatch, combine and route reuse give the reference's bits, whatever the shape."""

import dataclasses
import mmap
import os
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import ferry
from support import internals
from support.cases import Case, RoundTrip, World, assert_same_bits, run_case, run_world
from support.ranks import SPREADS, Pool
from support.reference import BF16, BYTES, FP8

FP16, FP32 = np.dtype(np.float16), np.dtype(np.float32)
EVERY_RANK = frozenset(range(72))

NAMED_CASES = {
    "one rank": Case(tokens=(37,)),
    "a real width": Case(tokens=(48,) * 8, hidden=7168, topk=8, num_experts=256),
    "a real width in the arena": Case(tokens=(48,) * 8, hidden=7168, topk=8, num_experts=256, arena=EVERY_RANK),
    "some ranks in the arena": Case(
        tokens=(200, 150, 3, 90), hidden=2048, topk=3, arena=frozenset({1, 2}), small_ring=True
    ),
    "many laps of a small ring": Case(tokens=(700, 900, 40), hidden=1024, topk=4, routing="holes", small_ring=True),
    "many tiles a segment": Case(tokens=(4200, 700), hidden=8, topk=3, num_experts=11, small_ring=True),
    "uneven tokens": Case(tokens=(0, 65, 1, 32), align=1, biases=1),
    "no tokens anywhere": Case(tokens=(0, 0, 0), room=0),
    "no expert chosen": Case(tokens=(9, 4), routing="none", biases=2),
    "every token to one expert": Case(tokens=(70, 70, 70, 70), topk=4, routing="one", seed=5),
    "the same id twice": Case(tokens=(40, 33), topk=6, routing="repeats"),
    "fewer experts than ranks": Case(tokens=(20,) * 5, num_experts=3),
    "experts that the ranks do not divide": Case(tokens=(30,) * 3, num_experts=10, id_dtype=np.int32),
    "experts placed at random": Case(tokens=(50,) * 4, num_experts=37, topk=5, shuffled=True),
    "top-32 of 4096": Case(tokens=(35, 2, 64), topk=32, num_experts=4096, hidden=24),
    "top-32 on one rank": Case(tokens=(35, 2), topk=32, num_experts=2, hidden=520, biases=2),
    "top-16 of 896": Case(tokens=(5,) * 4, hidden=3584, topk=16, num_experts=896),
    "2048 experts": Case(tokens=(5,) * 4, topk=8, num_experts=2048),
    "one column": Case(tokens=(40, 3), hidden=1),
    "an odd width": Case(tokens=(40, 3, 7), hidden=1001, dtype=FP16, biases=1),
    "rows wider than a panel": Case(tokens=(21, 30, 2), hidden=20000, dtype=FP32, biases=1, small_ring=True),
    "wide rows cast": Case(tokens=(21, 9), hidden=40001, cast="fp8_ue8m0", scale_order="column"),
    "2880 cast": Case(tokens=(5,) * 4, hidden=2880, topk=4, num_experts=32, cast="fp8"),
    "cast into the arena": Case(tokens=(33, 50), hidden=1024, cast="fp8_pow2", scale_order="column", arena=EVERY_RANK),
    "FP8 with scales": Case(tokens=(60,) * 4, hidden=7168, topk=4, dtype=FP8, scale_words=56, strides="transposed"),
    "FP8 with packed scales": Case(tokens=(60, 7), hidden=2048, dtype=FP8, scale_words=4, scale_dtype=np.int32),
    "wide FP8 with many scales": Case(tokens=(9, 7), hidden=20000, dtype=FP8, scale_words=5001),
    "a scale for each column": Case(tokens=(140, 2), hidden=7168, dtype=FP8, scale_words=7168),
    "spare capacity": Case(tokens=(20, 31), room=45),
    "spare capacity in the rings": Case(tokens=(20, 31), room=45, max_tokens=0),
    "dropped rows": Case(tokens=(90, 70, 80), topk=3, room=-40),
    "NVFP4 cast": Case(tokens=(33, 9), hidden=7168, cast="nvfp4", global_scale=600.0, scale_order="column"),
    "wide rows cast to NVFP4": Case(tokens=(5, 9), hidden=40001, cast="nvfp4", arena=EVERY_RANK),
    "NVFP4 with scales": Case(tokens=(20, 9), hidden=3584, dtype=BYTES, scale_words=112, scale_dtype=np.int32),
    "MXFP8 cast": Case(tokens=(33, 9), hidden=2880, cast="mxfp8", arena=EVERY_RANK),
    "FP32 sums": Case(tokens=(60, 9, 30), hidden=7168, topk=4, widens=True, biases=1, arena=frozenset({2})),
    "FP32 sums of an odd width": Case(tokens=(20, 9), hidden=20001, dtype=FP16, widens=True, wild=True),
    "no weights": Case(tokens=(20, 20), topk=3, weights=False),
    "one SM": Case(tokens=(300,) * 4, hidden=512, topk=4, num_sms=1, small_ring=True),
    "a thousand SMs": Case(tokens=(300, 200), hidden=512, num_sms=1000),
} | {
    f"any bits in {dtype.name}, cast {cast}": Case(
        tokens=(64, 64), hidden=1160, topk=3, dtype=dtype, cast=cast, wild=True
    )
    for dtype, cast in [(BF16, "fp8"), (FP16, "fp8_pow2"), (FP32, "fp8_ue8m0"), (BF16, "mxfp8"), (FP16, "nvfp4")]
}

LAYOUTS = ["padded", "expert", "rank"]
LONG = pytest.mark.unsanitized("it adds time and no new path")


def named(name, layout, *marks):
    is_wide = "real width" in name
    return pytest.param(
        name, layout, marks=[*marks, *[pytest.mark.one_spread] * is_wide, *[LONG] * (is_wide or layout == "rank")]
    )


def in_turn(name, layout):
    """Each spread over nodes takes each name in one of the layouts."""
    return pytest.mark.one_spread(list(SPREADS)[(LAYOUTS.index(layout) - len(name)) % 3])


def in_slots(case, **changes):
    """The case with the room and the token limit that send it through the slots."""
    room = case.room if case.room is not None and (case.room >= 0 or changes["layout"] == "padded") else 0
    return dataclasses.replace(case, room=room, max_tokens=max(case.tokens), **changes)


@pytest.mark.sanitized_on_one_node
@pytest.mark.parametrize(("name", "layout"), [named(name, layout) for name in NAMED_CASES for layout in LAYOUTS[1:]])
def test_named_case(ranks, name, layout):
    case = dataclasses.replace(NAMED_CASES[name], layout=layout)
    ranks.run(case.ranks, run_case, case)


@pytest.mark.sanitized_on_one_node
@pytest.mark.parametrize(
    ("name", "layout"), [named(name, layout, in_turn(name, layout)) for name in NAMED_CASES for layout in LAYOUTS]
)
def test_named_case_in_the_slots(ranks, name, layout):
    # The layouts share the code for hooks, so each name tries them with one layout.
    hooked = LAYOUTS[len(name) % 3] == layout
    case = in_slots(NAMED_CASES[name], layout=layout, hooked=hooked)
    ranks.run(case.ranks, run_case, case)


SLOT_CASES = {
    "the default capacity": Case(tokens=(9, 3, 0), topk=1, layout="padded", max_tokens=10),
    "a full decode batch": Case(
        tokens=(128,) * 8, hidden=2048, topk=8, num_experts=128, layout="padded", room=0, cast="fp8"
    ),
    "an FP8 combine": Case(
        tokens=(40, 3, 9), hidden=7168, topk=8, num_experts=16, layout="padded", casts_terms=True, room=0
    ),
    "an FP8 combine of any bits": Case(
        tokens=(9, 30),
        hidden=640,
        topk=11,
        num_experts=16,
        layout="padded",
        room=-2,
        casts_terms=True,
        wild=True,
        biases=2,
        strides="shifted",
    ),
    "an FP8 combine with a hook and FP32 sums": Case(
        tokens=(2, 1), hidden=20096, layout="padded", casts_terms=True, widens=True, hooked=True, arena=EVERY_RANK
    ),
    "aligned groups": Case(tokens=(9, 30), hidden=520, room=5, align=16, cast="fp8", scale_order="column"),
    "no room at all": Case(tokens=(9, 30), layout="padded", room=-1000),
    "ranks that own far more than their share": Case(
        tokens=(9,) * 3, num_experts=4096, layout="padded", room=0, owners=(0, 1)
    ),
    "one rank's batch is too large": Case(tokens=(4, 40, 0), hidden=1024, room=0, max_tokens=32, align=4, cast="fp8"),
    "the same in the arena": Case(tokens=(4, 40, 7), layout="rank", room=0, max_tokens=32, arena=EVERY_RANK),
    "the same with a rank masked": Case(tokens=(4, 40, 7), room=0, max_tokens=32, masked=frozenset({0})),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[LONG] * (name == "a full decode batch")) for name in SLOT_CASES]
)
def test_case_of_the_slots_alone(ranks, name):
    ranks.run(SLOT_CASES[name].ranks, run_case, SLOT_CASES[name])


@st.composite
def cases(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    size = draw(st.integers(1, 8))
    hidden = draw(st.integers(1, 300) | st.sampled_from([512, 1024, 2880, 4104, 9000]))
    most_tokens = 90 if hidden < 1000 else 20
    layout, dtype = one_of("expert", "rank", "padded"), one_of(BF16, FP16, FP32, FP8)
    cast = None if dtype == FP8 else one_of(None, None, None, "fp8", "fp8_pow2", "fp8_ue8m0", "mxfp8", "nvfp4")
    case = Case(
        tokens=tuple(draw(st.lists(st.integers(0, most_tokens), min_size=size, max_size=size))),
        hidden=hidden,
        topk=draw(st.integers(1, 32 if hidden < 1000 else 6)),
        num_experts=draw(st.integers(1, 70) | st.sampled_from([256, 4095, 4096] if layout != "padded" else [100])),
        layout=layout,
        dtype=dtype,
        id_dtype=one_of(np.int64, np.int32),
        routing=one_of("uniform", "holes", "repeats", "one"),
        align=one_of(1, 3, 8) if layout == "expert" else 1,
        weights=one_of(True, True, False),
        cast=cast,
        global_scale=one_of(None, 0.01, 300.0) if cast == "nvfp4" else None,
        scale_words=one_of(0, 1, -(-hidden // 128), -(-hidden // 32)) if dtype == FP8 else 0,
        scale_dtype=one_of(np.float32, np.int32),
        scale_order=one_of("row", "column"),
        room=one_of(None, None, 0, 13, -1, -25),
        strides=one_of("dense", "rows", "columns", "transposed", "shifted"),
        arena=draw(st.just(EVERY_RANK) | st.frozensets(st.integers(0, size - 1))),
        biases=draw(st.integers(0, 2)),
        wild=draw(st.booleans()),
        shuffled=draw(st.booleans()),
        small_ring=draw(st.booleans()),
        widens=one_of(False, False, True),
        num_sms=one_of(None, 1, 3),
        seed=draw(st.integers(0, 2**31)),
    )
    if layout == "padded" and case.routing in ("repeats", "one"):  # or every expert gets the room of the fullest
        case = dataclasses.replace(case, num_experts=min(case.num_experts, 9), topk=min(case.topk, 6))
    if layout == "padded" or draw(st.booleans()):
        return in_slots(case, layout=layout, hooked=draw(st.booleans()))
    return dataclasses.replace(case, max_tokens=one_of(0, most_tokens // 2, None))


def for_cases(ranks, count, strategy):
    """Each spread draws other cases."""

    @seed(list(SPREADS).index(ranks.spread) + 1 if ranks.spread else 0)
    @settings(max_examples=ranks.scaled(count))
    @given(strategy)
    def run(case):
        ranks.run(case.ranks, run_case, case)

    run()


@pytest.mark.slow
@LONG
def test_any_case(ranks):
    for_cases(ranks, 200, cases().filter(lambda case: case.ranks > 1 or not ranks.spread))


@st.composite
def cases_with_ranks_masked(draw):
    case = draw(cases().filter(lambda case: case.ranks > 1))
    masked = draw(st.frozensets(st.integers(0, case.ranks - 1), min_size=1, max_size=case.ranks - 1))
    return dataclasses.replace(case, masked=masked)


@pytest.mark.slow
@LONG
def test_any_case_with_ranks_masked(ranks):
    for_cases(ranks, 80, cases_with_ranks_masked())


@LONG
@pytest.mark.cpu
@settings(max_examples=25)
@given(case=cases().filter(lambda case: case.ranks <= 3))
def test_any_case_with_torch_tensors_on_the_cpu(pools, case):
    pools["torch"].run(case.ranks, run_case, case)


def run_case_with(me, variables, case):
    with mock.patch.dict(os.environ, variables):
        run_case(me, case)


def instruction_sets():
    best = internals.cpu_instruction_set()
    every = ["avx512", "avx2", "portable"]
    return every[every.index(best) :]


@pytest.mark.cpu
@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("name", [name for name in NAMED_CASES | SLOT_CASES if re.search("any bits|an odd|2880", name)])
def test_every_instruction_set_gives_the_same_bits(pools, instruction_set, name):
    case = (NAMED_CASES | SLOT_CASES)[name]
    pools["cpu"].run(case.ranks, run_case_with, {"FERRY_CPU_ISA": instruction_set}, case)


# Every rank moves over 8 MiB, but for the unchosen one, which makes no non-temporal stores.
NON_TEMPORAL_CASES = {
    "ragged rows": Case(tokens=(900, 800, 20), hidden=2881, unchosen=2, biases=2, wild=True, strides="shifted"),
    "some ranks in the arena": Case(tokens=(600,) * 3, hidden=2880, topk=3, arena=frozenset({1}), small_ring=True),
    "scales and two panels": Case(tokens=(200, 180), hidden=20000, dtype=FP8, scale_words=157, scale_order="column"),
    "a cast of strided rows": Case(tokens=(500, 400), hidden=8192, dtype=FP16, cast="fp8", strides="columns"),
}


@pytest.mark.cpu
@pytest.mark.parametrize("layout", ["expert", "rank"])
@pytest.mark.parametrize("name", NON_TEMPORAL_CASES)
def test_a_step_that_streams_past_the_caches(pools, name, layout):
    case = dataclasses.replace(NON_TEMPORAL_CASES[name], layout=layout)
    pools["cpu"].run(case.ranks, run_case, case)


def asks_for_huge_pages(me, tokens):
    import torch

    x, ids = torch.ones(tokens, 8192), torch.zeros(tokens, 1, dtype=torch.int64)
    # Not from malloc, which may hand out pages that were advised before.
    out = torch.frombuffer(mmap.mmap(-1, x.nbytes, mmap.MAP_PRIVATE), dtype=x.dtype).view(x.shape)
    with me.exchange(hidden=8192, max_tokens=0) as ep:
        ep.dispatch(x, ids, out=out)
    middle = out[tokens // 2].data_ptr()
    areas = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    return next("hg" in flags for begin, end, flags in areas if int(begin, 16) <= middle < int(end, 16))


@pytest.mark.cpu
@pytest.mark.parametrize(("tokens", "asks"), [(100, False), (300, True)])
def test_a_large_output_asks_for_huge_pages(pools, tokens, asks):
    has_them = Path("/sys/kernel/mm/transparent_hugepage").exists()
    assert pools["torch"].run(1, asks_for_huge_pages, tokens) == [asks and has_them]


@settings(max_examples=20)
@given(case=cases())
def test_any_case_without_bulk_copies(cuda_ranks, case):
    cuda_ranks.run(case.ranks, run_case_with, {"FERRY_CUDA_BULK": "0"}, case)


def many_ranks(me, worlds):
    if not me.on_gpu:
        os.nice(19)  # or so many busy processes would starve the tests beside this one, some of which have time limits
    for world in worlds:
        run_world(me, world)


@pytest.mark.large
@pytest.mark.one_spread
def test_many_ranks(ranks, mps_variables):
    # MPS serves 48 processes at most. More than 32 is what makes a warp loop over its peers.
    size = 12 if ranks.spread else 34 if ranks.backend == "cuda" else 72
    tokens, in_arena = tuple(rank % 3 if rank % 33 else 40 for rank in range(size)), frozenset(range(0, size, 2))
    case = Case(tokens=tokens, hidden=24, topk=32, num_experts=200, routing="holes", small_ring=True, biases=2)
    variants = [
        case,
        dataclasses.replace(case, layout="rank", arena=in_arena),
        in_slots(case, layout="padded", arena=in_arena),
        in_slots(case, layout="expert", hooked=True),
    ]
    pool = Pool(ranks.backend, mps_variables, spread=ranks.spread)
    try:
        pool.run(size, many_ranks, [World(each) for each in variants])
    finally:
        pool.close()


def identical_tokens(me, layout, tokens, hidden):
    x = me.put(np.random.default_rng(me.rank).integers(-64, 64, (tokens, hidden), np.int8).astype(BF16))
    ids, weights = me.put(np.tile(np.arange(8), (tokens, 1))), me.put(np.full((tokens, 8), 1 / 8, np.float32))
    rows = 0 if me.rank else 2 * tokens * (8 if layout == "expert" else 1)
    last = np.random.default_rng(1).integers(-64, 64, (tokens, hidden), np.int8)[-3:].astype(BF16)
    for in_arena in [False] if me.is_spread else [False, True]:
        with me.exchange(16, hidden, 8, arena_bytes=2 * rows * hidden * in_arena) as ep:
            out = ep.empty((rows, hidden), me.dtype(BF16)) if in_arena else None
            got = ep.dispatch(x, ids, weights, layout=layout, out=out)
            assert got.rows.shape[0] == rows
            assert_same_bits("the last rows", me.get(got.rows[-3:]), last[: min(rows, 3)])
            assert_same_bits("combined", me.get(ep.combine(got.rows, got.route)), me.get(x))
            del got  # gigabytes
    return rows * hidden


@pytest.mark.large
@pytest.mark.one_spread
def test_more_than_two_to_the_31_elements(ranks):
    assert ranks.run(2, identical_tokens, "expert", 33_000, 4096)[0] > 2**31


def unlike_layers(everyone):
    """Two copies of a job, of two ranks each, which create their exchanges at the same moment."""
    job = everyone.rank // 2
    me = everyone.among([2 * job, 2 * job + 1])
    shapes = [
        Case(tokens=(128, 128), hidden=256, layout="padded", room=0, dtype=dtype, scale_words=2 * (dtype == FP8))
        for dtype in (FP8, BF16, FP32)
    ]
    shapes += [
        Case(tokens=(30, 30), hidden=256, dtype=FP8, scale_words=2),
        Case(tokens=(3, 50), hidden=5000, topk=7, num_experts=33, layout="rank"),
        Case(tokens=(30, 0), hidden=12, dtype=FP32, topk=1, num_experts=1),
    ]

    def carry(ep, case, seed):
        RoundTrip(me, ep, World(dataclasses.replace(case, seed=seed + job))).run()

    with me.exchange(hidden=256) as ep:
        with me.exchange(hidden=299) as other:
            for case in shapes:
                carry(ep, case, seed=0)
                carry(other, case, seed=9)
        carry(ep, shapes[3], seed=0)
        if job == 0:
            ep.close()
        everyone.barrier()
        if job == 1:
            carry(ep, shapes[0], seed=0)


def test_two_exchanges_carry_unlike_layers_beside_a_copy_of_the_job(ranks):
    ranks.run(4, unlike_layers)


def routes_out_of_order(me):
    with me.exchange() as ep:
        trips = [
            RoundTrip(me, ep, World(Case(tokens=(9 + seed, 40, 3), layout=layout, seed=seed)))
            for seed, layout in enumerate(["expert", "rank"] * 3)
        ]
        results = [trip.plan_and_dispatch() for trip in trips]
        for got in results:  # callers may overwrite what they were given
            for array in (got.counts, got.offsets, got.topk_weights):
                array[...] = 7
        for index in (4, 0, 5, 0, 2, 3):
            trips[index].combine(results[index].route)
            trips[index].dispatch(trips[index].world.x, route=results[index].route)


def test_many_routes_are_alive_at_once(ranks):
    ranks.run(3, routes_out_of_order)


def combine_options(me):
    world = World(Case(tokens=(12, 20), topk=3))
    unweighted = World(dataclasses.replace(world.case, weights=False))
    with me.exchange() as ep:
        route = RoundTrip(me, ep, world).plan_and_dispatch().route
        rows = me.put(unweighted.expert_rows(me.rank))
        assert_same_bits("unweighted", me.get(ep.combine(rows, route, weighted=False)), unweighted.combined(me.rank))

        bias = world.x[me.rank]
        residual = me.put(bias)
        assert ep.combine(rows, route, weighted=False, bias=residual, out=residual) is residual
        assert_same_bits("added in place", me.get(residual), unweighted.combined(me.rank, [bias]))


def test_combine_without_weights_and_into_its_bias(ranks):
    ranks.run(2, combine_options)


@pytest.mark.cpu
def test_negative_and_zero_strides():
    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    with ferry.Exchange(ferry.Group.from_env(), 2, 6, 1) as ep:
        got = ep.dispatch(x[::-1, ::-1], np.broadcast_to(np.int64(1), (4, 1)))
        assert_same_bits("rows", got.rows, x[::-1, ::-1])
        assert_same_bits("combined", ep.combine(got.rows[::-1], got.route), x[:, ::-1])
