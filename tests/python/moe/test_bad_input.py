"""Bad input gets a typed error that names its cause, on every rank, and the exchange goes on."""

import os
import re
import time
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest

import ferry
from support.cases import GUARD, Case, RoundTrip, World, assert_same_bits, guarded, prove_usable
from support.reference import BF16, FP8

pytestmark = pytest.mark.sanitized_on_one_node


def good(me, **changes):
    arguments = {
        "x": np.ones((6, 16), BF16),
        "topk_ids": np.arange(12).reshape(6, 2) % 8,
        "topk_weights": np.ones((6, 2), np.float32),
    }
    return on_device(me, arguments | changes)


def on_device(me, arguments):
    return {name: me.put(value) if isinstance(value, np.ndarray) else value for name, value in arguments.items()}


def raises_by_check(ep, kind, pattern, call):
    """A call that does not wait on the host raises at the next check instead."""
    with pytest.raises(kind, match=pattern) as caught:  # noqa: PT012
        call()
        ep.check()
    return caught.value


@dataclass
class Mistake:
    changes: dict
    kind: type
    words: str


def ids_with(value, dtype=np.int64):
    ids = np.zeros((6, 2), dtype)
    ids[4, 1] = ids[5, 0] = value
    return ids


DISPATCH_MISTAKES = {
    "float64 rows": Mistake({"x": np.ones((6, 16))}, TypeError, "x has dtype .*float64"),
    "integer rows": Mistake({"x": np.ones((6, 16), np.int32)}, TypeError, "x has dtype int32; convert it to bfloat16"),
    "a list for rows": Mistake({"x": [[1.0]]}, TypeError, "x is a list"),
    "three dimensions": Mistake({"x": np.ones((2, 3, 16), BF16)}, ValueError, r"x has shape \[2, 3, 16\]; reshape"),
    "five dimensions": Mistake({"x": np.ones((1, 1, 2, 3, 16), BF16)}, ValueError, "x has shape of 5 dimensions"),
    "no columns": Mistake({"x": np.ones((6, 0), BF16)}, ValueError, "the width of x is 0"),
    "float ids": Mistake({"topk_ids": np.ones((6, 2), np.float32)}, TypeError, "topk_ids has dtype float32"),
    "no ids": Mistake({"topk_ids": None}, ValueError, "topk_ids is missing"),
    "too few ids": Mistake({"topk_ids": np.zeros((5, 2), int)}, ValueError, r"topk_ids .* must be \[6, 2\]"),
    "top-33": Mistake({"topk_ids": np.zeros((6, 33), int)}, ValueError, "is 33; it must be from 1 to 32"),
    "an id too high": Mistake({"topk_ids": ids_with(8)}, ValueError, "holds 8 for token 4; ids run from 0 to 7"),
    "an id too low": Mistake({"topk_ids": ids_with(-2, np.int32)}, ValueError, "holds -2 for token 4"),
    "an id that wraps in 32 bits": Mistake({"topk_ids": ids_with(2**32 + 1)}, ValueError, "holds 4294967297"),
    "BF16 weights": Mistake(
        {"topk_weights": np.ones((6, 2), BF16)}, TypeError, "topk_weights .* convert it to float32"
    ),
    "too many weights": Mistake({"topk_weights": np.ones((6, 3), np.float32)}, ValueError, "like topk_ids"),
    "an unknown layout": Mistake({"layout": "Expert"}, ValueError, "layout is 'Expert'; use one of 'expert', 'rank'"),
    "an unknown keyword": Mistake({"capcity": 5}, TypeError, "no argument 'capcity'; the keywords are .*capacity"),
    "align of zero": Mistake({"align": 0}, ValueError, "align is 0"),
    "align by rank": Mistake({"align": 4, "layout": "rank"}, ValueError, "in the expert layout alone"),
    "negative capacity": Mistake({"capacity": -1}, ValueError, "capacity is -1"),
    "fractional capacity": Mistake({"capacity": 1.5}, TypeError, "capacity is 1.5; pass an integer"),
    "an enormous capacity": Mistake({"capacity": 10**30}, ValueError, "far out of range"),
    "drop without capacity": Mistake({"overflow": "drop"}, ValueError, "needs a capacity"),
    "too many experts": Mistake({"num_experts": 4097}, ValueError, "num_experts is 4097; it must be from 1 to 4096"),
    "no SMs": Mistake({"num_sms": 0}, ValueError, "num_sms is 0"),
    "scales for BF16": Mistake({"scales": np.ones((6, 1), np.float32)}, TypeError, "scales go with float8_e4m3fn"),
    "casting FP8": Mistake({"x": np.ones((6, 16), FP8), "cast": "fp8"}, ValueError, "cast already"),
    "out of another dtype": Mistake({"out": np.ones((99, 16), np.float32)}, TypeError, "out has dtype float32"),
    "out below capacity": Mistake({"out": np.ones((9, 16), BF16), "capacity": 50}, ValueError, "has 9 rows"),
    "a route that is none": Mistake({"route": "r"}, TypeError, "route is a str"),
}


def one_rank_errs(me, ep, mistake, right_call, wrong_call):
    if me.rank == 1:
        error = raises_by_check(ep, mistake.kind, f"^rank 1, .*{mistake.words}", wrong_call)
    else:
        error = raises_by_check(ep, ferry.PeerRefused, f"On rank 1: .*{mistake.words}", right_call)
    assert isinstance(error, ferry.Error)
    assert error.ranks == [1]
    prove_usable(me, ep)


def bad_dispatch(me, mistake):
    with me.exchange() as ep:
        right, wrong = good(me), good(me, **mistake.changes)
        one_rank_errs(me, ep, mistake, lambda: ep.dispatch(**right), lambda: ep.dispatch(**wrong))


@pytest.mark.parametrize("name", DISPATCH_MISTAKES)
def test_one_rank_passes_dispatch_a_bad_argument(ranks, name):
    ranks.run(3, bad_dispatch, DISPATCH_MISTAKES[name])


COMBINE_MISTAKES = {
    "a row short": Mistake({"rows": np.ones((11, 16), BF16)}, ValueError, r"must be \[12, 16\], with as many rows"),
    "FP8 rows": Mistake({"rows": np.ones((12, 16), FP8)}, TypeError, "rows has dtype float8_e4m3fn"),
    "a narrow bias": Mistake({"bias": np.ones((6, 8), BF16)}, ValueError, r"bias has shape \[6, 8\]"),
    "a long out": Mistake({"out": np.ones((7, 16), BF16)}, ValueError, "one row for each token"),
    "no route": Mistake({"route": None}, TypeError, "route is a NoneType"),
}


def bad_combine(me, mistake):
    with me.exchange() as ep:
        got = ep.dispatch(**good(me, topk_ids=np.tile([0, 7], (6, 1))))
        right = {"rows": got.rows, "route": got.route}
        wrong = right | on_device(me, mistake.changes)
        one_rank_errs(me, ep, mistake, lambda: ep.combine(**right), lambda: ep.combine(**wrong))


@pytest.mark.parametrize("name", COMBINE_MISTAKES)
def test_one_rank_passes_combine_a_bad_argument(ranks, name):
    ranks.run(2, bad_combine, COMBINE_MISTAKES[name])


def misused_tensors(me):
    import torch

    with me.exchange() as ep:
        arguments = good(me)
        x = arguments["x"]
        elsewhere = x.cpu() if me.on_gpu else x.to("meta")
        for changes, words in [
            ({"x": elsewhere}, "x is on (cpu|meta); move it to the Exchange's device"),
            ({"x": x.clone().requires_grad_(), "cast": "fp8"}, "cast has no gradient"),
            ({"x": x.float().to_sparse()}, "x is not a plain dense tensor"),
            ({"out": x}, "out shares memory with x"),
            ({"out": torch.empty_like(x.repeat(9, 2))[:, ::2]}, "out has rows that are strided"),
            ({"out": torch.empty_like(x[:1]).expand(99, 16)}, "out has rows that are strided or overlap"),
        ]:
            with pytest.raises(ferry.Error, match=words):
                ep.dispatch(**arguments | changes)
        prove_usable(me, ep)


@pytest.mark.parametrize(
    "backend", [pytest.param("torch", marks=pytest.mark.cpu), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_tensors_that_cannot_be_used(pools, backend):
    pools[backend].run(2, misused_tensors)


DISAGREEMENTS = {
    "hidden": ({"x": np.ones((6, 24), BF16)}, "hidden: 16 on ranks 0 and 1; 24 on rank 2"),
    "dtype": ({"x": np.ones((6, 16), np.float16)}, "dtype: bfloat16 on ranks 0 and 1; float16 on rank 2"),
    "topk": ({"topk_ids": np.zeros((6, 3), int), "topk_weights": None}, "topk: 2 on ranks 0 and 1; 3 on rank 2"),
    "layout": ({"layout": "rank"}, 'layout: "expert" on ranks 0 and 1; "rank" on rank 2'),
    "align": ({"align": 8}, "align: 1 on ranks 0 and 1; 8 on rank 2"),
    "num_experts": ({"num_experts": 9}, "num_experts: 8 on ranks 0 and 1; 9 on rank 2"),
    "overflow": ({"capacity": 50, "overflow": "drop"}, 'overflow: "error" on ranks 0 and 1; "drop" on rank 2'),
}


def disagreeing_dispatch(me, changes, words):
    with me.exchange() as ep:
        arguments = good(me, **changes) if me.rank == 2 else good(me)
        assert raises_by_check(ep, ferry.Mismatch, words, lambda: ep.dispatch(**arguments)).ranks == [2]
        prove_usable(me, ep)


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_ranks_disagree_on_a_dispatch(ranks, name):
    ranks.run(3, disagreeing_dispatch, *DISAGREEMENTS[name])


def different_calls_and_routes(me):
    with me.exchange() as ep, me.exchange() as other:
        first, second = ep.dispatch(**good(me)), ep.dispatch(**good(me))
        calls = [lambda: ep.combine(first.rows, first.route), lambda: ep.dispatch(**good(me))]
        raises_by_check(ep, ferry.Mismatch, "a combine on rank 0; a dispatch with topk_ids on rank 1", calls[me.rank])
        own = [first, second][me.rank]
        raises_by_check(ep, ferry.Mismatch, "disagree on route", lambda: ep.combine(own.rows, own.route))
        unweighted = me.rank == 1
        words = "weighted: True on rank 0; False on rank 1"
        raises_by_check(ep, ferry.Mismatch, words, lambda: ep.combine(first.rows, first.route, weighted=not unweighted))
        calls = [lambda: ep.combine(first.rows, first.route), lambda: ep.combine(first.rows)]
        kind = [ferry.PeerRefused, ferry.InvalidType][me.rank]
        raises_by_check(ep, kind, "missing 1 required positional argument: 'route'", calls[me.rank])
        raises_by_check(other, ValueError, "made by another Exchange", lambda: other.combine(own.rows, own.route))
        raises_by_check(
            ep, ValueError, "align is given together", lambda: ep.dispatch(good(me)["x"], route=own.route, align=2)
        )
        prove_usable(me, ep)
        prove_usable(me, other)


def test_ranks_make_different_calls_or_use_different_routes(ranks):
    ranks.run(2, different_calls_and_routes)


def overflow_without_sync(me, layout, in_arena, max_tokens):
    ids = np.full((9 * (1 - me.rank), 1), 7)
    arguments = good(me, x=np.ones((len(ids), 16), BF16), topk_ids=ids, topk_weights=None, layout=layout)
    with me.exchange(arena_bytes=4096, max_tokens=max_tokens) as ep:
        out = me.put(guarded((12, 16), BF16))
        if in_arena:
            out, blank = ep.empty((12, 16), me.dtype(BF16)), out
            out[...] = blank
        got = ep.dispatch(**arguments, capacity=8, out=out)
        assert (int(got.overflow), int(got.needed), int(got.used)) == (1, 9 * me.rank, 0)
        assert not me.get(got.counts).any()
        assert np.isnan(me.get(got.rows)).all()
        assert (me.get(out)[8:].view(np.uint8) == GUARD).all()
        with pytest.raises(ferry.Overflow, match="rank 1 needs 9 rows and has room for 8") as caught:
            ep.combine(got.rows, got.route)
        assert caught.value.ranks == [1]

        raises_by_check(ep, ValueError, "a dispatch that failed", lambda: ep.combine(got.rows, got.route))
        again = ep.dispatch(**arguments, capacity=9)
        assert (int(again.overflow), int(again.used)) == (0, 9 * me.rank)
        with pytest.raises(ferry.Overflow, match="rank 1 needs 9 rows and has room for 3"):
            ep.dispatch(**arguments, out=out[:3])

        if me.on_gpu:  # where a call that fails in another way still returns its outputs
            poisoned = ep.dispatch(**arguments, capacity=9, num_experts=8 + me.rank)
            assert (int(poisoned.overflow), int(poisoned.needed)) == (0, 0)
            raises_by_check(ep, ferry.Mismatch, "num_experts", int)


@pytest.mark.parametrize(("layout", "in_arena"), [("expert", False), ("rank", False), ("rank", True)])
@pytest.mark.parametrize("max_tokens", [4, 128], ids=["rings", "slots"])
def test_overflow_is_flagged_and_then_raised_on_every_rank(ranks, layout, in_arena, max_tokens):
    ranks.run(2, overflow_without_sync, layout, in_arena, max_tokens)


def one_overflow_in_ten(me):
    """Every token goes to rank 1. Rank 0 holds its last one back, except in one call."""
    rng = np.random.default_rng(0)
    own = slice(5) if me.rank == 0 else slice(5, 9)
    x, ids, out = me.put(np.zeros((9, 16), BF16)[own]), me.put(np.full((9, 1), 7)[own]), me.put(guarded((12, 16), BF16))
    with me.exchange() as ep:
        if me.on_gpu:
            import torch

            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                got = ep.dispatch(x, ids, capacity=8, out=out)
        for turn in range(10):
            overflows = turn == 6
            values, choices = rng.standard_normal((9, 16), np.float32).astype(BF16), np.full((9, 1), 7)
            choices[4] = 7 if overflows else -1
            x[...], ids[...] = me.put(values[own]), me.put(choices[own])
            if me.on_gpu:
                graph.replay()
            else:
                got = ep.dispatch(x, ids, capacity=8, out=out)
            assert (int(got.overflow), int(got.needed)) == (overflows, (8 + overflows) * me.rank)
            assert (me.get(out)[8:].view(np.uint8) == GUARD).all()
            delivered = got
            if overflows:
                assert raises_by_check(ep, ferry.Overflow, "rank 1 needs 9 rows and has room for 8", int).ranks == [1]
                delivered = ep.dispatch(x, ids, capacity=9)
            ep.check()
            if me.rank == 1:
                assert_same_bits("rows", me.get(delivered.rows), values[choices[:, 0] == 7])


def test_one_call_or_replay_in_ten_overflows(ranks):
    ranks.run(2, one_overflow_in_ten)


def hosts_run_ahead_unequally(me):
    with me.exchange() as ep:
        arguments = good(me)
        prove_usable(me, ep)
        me.delay(0.2)
        got = ep.dispatch(**arguments, capacity=1)
        sums = [ep.combine(got.rows, got.route) for _ in range(3 * me.rank)]
        with pytest.raises(ferry.Overflow):
            ep.check()
        assert all(np.isnan(me.get(out)).all() for out in sums)
        prove_usable(me, ep)


def test_ranks_are_in_step_again_however_far_each_host_had_run(cuda_ranks):
    cuda_ranks.run(3, hosts_run_ahead_unequally)


def many_refusals_before_a_late_peer(me):
    x, ids = me.put(np.ones((1, 16), np.float32)), me.put(np.zeros((1, 2), np.int64))
    with me.exchange() as ep:
        time.sleep(0.2 * me.rank)
        for turn in range(11):
            with pytest.raises(ferry.PeerRefused if me.rank else ferry.InvalidValue, match=f"layout is '{turn}'"):
                ep.dispatch(x, ids, layout="rank" if me.rank else str(turn))


@pytest.mark.one_spread
def test_each_refusal_keeps_its_own_reason(ranks):
    ranks.run(2, many_refusals_before_a_late_peer)


def unraised_overflow(me):
    ep = me.exchange()
    ep.dispatch(**good(me), capacity=0)
    with pytest.raises(ferry.Overflow):
        ep.close()
    ep.close()


def test_close_raises_an_error_that_nothing_else_has(ranks):
    ranks.run(2, unraised_overflow)


def stale_tail(me):
    """Three rows follow 64. Rows that combine must not read are NaN, and an output in the arena starts out dirty."""
    with me.exchange(num_experts=4, arena_bytes=1 << 16) as ep:
        for layout, align, room in [("rank", 1, 61), ("expert", 8, 56), ("expert", 8, None)]:
            for arena in (frozenset(), frozenset({0, 1})):
                shape = {"topk": 1, "num_experts": 4, "routing": "one", "layout": layout, "align": align}
                full = World(Case(tokens=(32, 32), room=0, arena=arena, **shape))
                short = World(Case(tokens=(2, 1), room=room, arena=arena, **shape))
                assert (full.capacity, short.capacity, short.plans[0].counts) == (64, room and 64, [3, 0])
                RoundTrip(me, ep, full).run()
                RoundTrip(me, ep, short).run()


def test_a_short_call_shows_nothing_of_a_long_one(ranks):
    ranks.run(2, stale_tail)


SETUP_MISTAKES = {
    "no experts": Mistake({"num_experts": 0}, ValueError, "num_experts is 0; it must be from 1 to 4096"),
    "top-33": Mistake({"topk": 33}, ValueError, "topk is 33; it must be from 1 to 32"),
    "text for hidden": Mistake({"hidden": "7168"}, TypeError, "hidden is '7168'; pass an integer"),
    "an unknown device": Mistake({"device": "tpu"}, ValueError, "device is 'tpu'"),
    "a card that is not there": Mistake({"device": "cuda:99"}, ferry.Error, "(cuda:99|CUDA)"),
    "a tiny ring": Mistake({"ring_bytes": 100}, ValueError, "ring_bytes is 100; it must be from 49152"),
    "no time to wait": Mistake({"timeout": 0}, ValueError, "timeout is 0"),
    "an expert on no rank": Mistake({"expert_ranks": [3] * 8}, ValueError, "expert_ranks is 3"),
    "no memory": Mistake({"arena_bytes": 1 << 45}, ferry.ResourceError, "no memory for a window of 32.0 TiB"),
}


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def bad_setup(me, mistake):
    me.exchange().close()
    before = set(os.listdir("/dev/shm")), open_descriptors()
    kind = mistake.kind if me.rank == 1 else ferry.PeerRefused
    with pytest.raises(kind, match=mistake.words) as caught:
        me.exchange(**mistake.changes if me.rank == 1 else {})
    assert caught.value.ranks == [1]
    assert (set(os.listdir("/dev/shm")), open_descriptors()) == before
    with me.exchange() as ep:
        prove_usable(me, ep)


@pytest.mark.parametrize("name", SETUP_MISTAKES)
def test_one_rank_cannot_create_its_exchange(ranks, name):
    ranks.run(3, bad_setup, SETUP_MISTAKES[name])


def disagreeing_setup(me, name, values):
    with pytest.raises(ferry.Mismatch, match=f"disagree on {name}") as caught:
        me.exchange(**{name: values[me.rank]})
    assert caught.value.ranks == [1]
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("max_tokens", (64, 96)),
        ("num_experts", (8, 16)),
        ("hidden", (16, 32)),
        ("topk", (1, 2)),
        ("ring_bytes", (65536, 99999)),
    ],
)
def test_ranks_disagree_on_a_setting(ranks, name, values):
    for message in ranks.run(2, disagreeing_setup, name, values):
        assert f"{values[0]} on rank 0; {values[1]} on rank 1" in message


def test_ranks_disagree_on_the_placement(ranks):
    ranks.run(2, disagreeing_setup, "expert_ranks", ([0, 1] * 4, [1, 0] * 4))


def arena_limits(me):
    dtype = me.dtype(np.float32)
    with me.exchange(arena_bytes=4096) as ep:
        whole = ep.empty((32, 32), dtype)
        with pytest.raises(ferry.ResourceError, match=r"rank 0, empty: no room .* arena_bytes=4100"):
            ep.empty(1, dtype)
        view = whole[3:]
        del whole
        with pytest.raises(ferry.ResourceError):
            ep.empty(1, dtype)
        del view
        halves = [ep.empty(512, dtype), ep.empty([2, 16, 16], dtype), ep.empty((0, 5), dtype)]
        for value, half in enumerate(halves):
            half[...] = value
        for shape, wrong_dtype, words in [
            ((-1, 2), dtype, "negative"),
            (1.5, dtype, "integer"),
            (1, "text", "dtype is"),
        ]:
            with pytest.raises(ferry.Error, match=words):
                ep.empty(shape, wrong_dtype)
    for value, half in enumerate(halves):
        assert_same_bits("after close", me.get(half), np.full(tuple(half.shape), value, np.float32))


def test_the_arena_fills_frees_and_outlives_its_exchange(ranks):
    ranks.run(1, arena_limits)


@pytest.mark.cpu
def test_a_group_past_the_limit_is_refused():
    with pytest.raises(ValueError, match=r"rank 3, .* size is 257; it must be from 1 to 256, so pass a group"):
        ferry.Exchange(ferry.Group(3, 257, lambda blob: [blob] * 257), 8, 16, 2)


@pytest.mark.cpu
@pytest.mark.parametrize(("name", "value"), [("FERRY_TIMEOUT", "soon"), ("FERRY_CPU_ISA", "sse9")])
def test_a_bad_variable_is_named(name, value):
    with mock.patch.dict(os.environ, {name: value}), pytest.raises(ValueError, match=re.escape(f'{name} is "{value}"')):
        ferry.Exchange(ferry.Group.from_env(), 8, 16, 2)


@pytest.mark.cpu
def test_no_memory_for_an_output():
    with ferry.Exchange(ferry.Group.from_env(), 1, 1, 1) as ep:
        x, ids = np.ones((1, 1 << 20), np.float32), np.zeros((1, 1), int)
        with pytest.raises(ferry.ResourceError, match=r"no memory for an output of shape \[1000000000, 1048576\]"):
            ep.dispatch(x, ids, capacity=10**9)
        assert_same_bits("rows", ep.dispatch(x, ids).rows, x)
