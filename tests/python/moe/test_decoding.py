"""What a serving engine relies on: the same bits every time, limits that are clear, and counters."""

import dataclasses
import hashlib

import numpy as np
import pytest

import ferry
from support import reference
from support.cases import Case, RoundTrip, World, assert_same_bits, flat_rows, prove_usable, put_in_arena
from support.reference import BF16

BATCH = Case(tokens=(32, 17, 1, 32), hidden=1024, topk=8, num_experts=32, layout="padded", room=4, cast="fp8")


def fingerprint(rows, scales, counts, combined):
    """Depends on the order of the rows."""
    return hashlib.sha256(b"".join(each.tobytes() for each in (rows, scales, counts, combined))).hexdigest()


def received(me, world, got):
    defined = world.plans[me.rank].defined
    return [flat_rows(me.get(each))[defined] for each in (got.rows, got.scales)] + [me.get(got.counts)]


def repeated_runs(me, layout, runs):
    """The fingerprints of all runs, of the reference, and of a run with two rows swapped."""
    world = World(dataclasses.replace(BATCH, layout=layout))
    inputs = [me.put(each[me.rank]) for each in (world.x, world.ids, world.weights)]
    expert_rows = world.grouped(me.rank, world.expert_rows(me.rank))
    rng = np.random.default_rng(me.rank)
    seen = set()
    with me.exchange(32, 1024, 8, arena_bytes=1 << 22) as ep:
        returning = [me.put(expert_rows), put_in_arena(me, ep, expert_rows)]
        for _ in range(runs):
            me.delay(rng.random() * 1e-3)
            sms = int(rng.choice([1, 3, 8, 16]))
            got = ep.dispatch(*inputs, layout=layout, capacity=world.capacity, cast="fp8", num_sms=sms)
            me.delay(rng.random() * 1e-3)
            out = me.get(ep.combine(returning[rng.integers(2)], got.route, num_sms=sms))
            rows, *rest = received(me, world, got)
            seen.add(fingerprint(rows, *rest, out))
    plan = world.plans[me.rank]
    expected = [reference.gather(plan, each)[plan.defined] for each in world.travelling(world.x)]
    rows[[0, 1]] = rows[[1, 0]]
    return seen, fingerprint(*expected, np.int32(plan.counts), world.combined(me.rank)), fingerprint(rows, *rest, out)


@pytest.mark.unsanitized("it adds time and no new path")
@pytest.mark.parametrize("layout", ["padded", "expert", "rank"])
def test_two_hundred_runs_give_the_same_bytes_in_the_same_order(ranks, layout):
    for seen, expected, swapped in ranks.run(4, repeated_runs, layout, 200):
        assert seen == {expected}
        assert swapped != expected


def one_token_among_others(me, seed):
    """Expert e multiplies by a factor of its own. The watched token is on the last rank, at any position."""
    fixed, rng = np.random.default_rng(0), np.random.default_rng([seed, me.rank])
    factors = fixed.standard_normal(24, np.float32)
    tokens = int(rng.integers(1, 40))
    x, ids = rng.standard_normal((tokens, 520), np.float32).astype(BF16), rng.integers(-1, 24, (tokens, 6))
    weights = rng.standard_normal((tokens, 6), np.float32)
    at = int(rng.integers(tokens))
    x[at], ids[at], weights[at] = fixed.standard_normal(520), [23, 0, 7, 1, 22, 12], fixed.standard_normal(6)
    with me.exchange(24, 520, 6, max_tokens=40) as ep:
        got = ep.dispatch(me.put(x), me.put(ids), me.put(weights), layout="padded", capacity=100)
        with np.errstate(all="ignore"):  # the rows not in use hold anything
            rows = me.get(got.rows).astype(np.float32) * factors[ep.local_experts, None, None]
            out = me.get(ep.combine(me.put(rows.astype(BF16)), got.route))
    terms = [
        (0, (x[at].astype(np.float32) * factors[e]).astype(BF16), w) for e, w in zip(ids[at], weights[at], strict=True)
    ]
    assert_same_bits("the token's sum", out[at], reference.sum_in_order(terms, (1, 520), BF16)[0])
    return out[at].tobytes()


def test_a_token_has_the_same_bits_in_any_batch_on_any_number_of_ranks(ranks):
    results = [ranks.run(size, one_token_among_others, seed) for size in (1, 2, 3, 5, 8) for seed in range(3)]
    assert len({bits for result in results for bits in result}) == 1


def one_rank_over_the_limit(me, call, options):
    def dispatch(tokens):
        inputs = me.put(np.ones((tokens, 16), BF16)), me.put(np.zeros((tokens, 2), np.int64))
        result = getattr(ep, call)(*inputs, **options)
        if call == "dispatch_with_hook":
            result[1]()
        ep.check()

    with me.exchange(max_tokens=128) as ep:
        kind = ValueError if me.rank == 1 else ferry.PeerRefused
        with pytest.raises(kind, match=r"rank 1.* 129 tokens.* max_tokens, which is 128; raise max_tokens") as caught:
            dispatch(128 + me.rank)
        assert caught.value.ranks == [1]
        assert not me.get(ep.expert_load).any()
        dispatch(4)
        prove_usable(me, ep)


@pytest.mark.parametrize(
    ("call", "options"),
    [
        ("dispatch", {"layout": "padded"}),
        ("dispatch_with_hook", {"layout": "padded"}),
        ("dispatch_with_hook", {"layout": "rank", "capacity": 512}),
    ],
)
def test_one_rank_passes_more_than_max_tokens(ranks, call, options):
    ranks.run(2, one_rank_over_the_limit, call, options)


def mistakes(me):
    """Every rank makes each mistake."""

    def zeros(*shape, dtype=BF16):
        return me.put(np.zeros(shape, dtype))

    x, ids = zeros(8, 16), zeros(8, 2, dtype=np.int64)
    with me.exchange(max_tokens=8) as ep:
        got = ep.dispatch(x, ids, layout="padded", capacity=32)
        flat = ep.dispatch(x, ids)
        ready = zeros(4, 2, dtype=np.int32)

        def padded(rows=x, **options):
            return lambda: ep.dispatch(rows, ids, layout="padded", **options)

        def back(rows=got.rows, **options):
            return lambda: ep.combine(rows, got.route, **options)

        for call, words in [
            (padded(zeros(8, 300)), "8 rows of 1024 bytes do not fit the 4096 bytes .* larger hidden"),
            (padded(align=4), "in the expert layout alone"),
            (padded(out=zeros(128, 16)), r"reshape it to \[local experts, capacity, hidden\]"),
            (padded(out=zeros(3, 32, 16)), "a group for each of this rank's 4 experts"),
            (padded(out=zeros(4, 31, 16), capacity=32), "out or out_scales has 31 rows"),
            (padded(capacity=2**29), "capacity times the number of experts"),
            (padded(global_scale=2.0, cast="fp8"), 'global_scale goes with cast="nvfp4"'),
            (padded(global_scale=0.0, cast="nvfp4"), "global_scale is 0; it must be positive"),
            (padded(global_scale=10**400, cast="nvfp4"), "global_scale is far out of range"),
            (padded(global_scale=zeros(2, dtype=np.float32), cast="nvfp4"), "pass a single value"),
            (padded(global_scale=zeros(1), cast="nvfp4"), "global_scale has dtype bfloat16"),
            (padded(global_scale="1", cast="nvfp4"), "global_scale is a str"),
            (lambda: ep.dispatch_with_hook(x, ids), "a hooked call cannot wait for the counts; pass capacity"),
            (lambda: ep.dispatch_with_hook(x, ids, capacity=8, overflow="drop"), "drops rows only in the padded"),
            (back(zeros(128, 16)), r"reshape it to \[local experts, capacity, hidden\]"),
            (back(zeros(4, 33, 16)), r"it must be \[4, 32, 16\]"),
            (back(zeros(4, 32, 300)), "16 rows of 1024 bytes do not fit"),
            (back(ready=ready), "give block_rows"),
            (back(ready=ready, block_rows=8), r"it must be \[4, 4\], with a signal for each block"),
            (back(ready=ready, block_rows=0), "block_rows is 0"),
            (back(ready=ready[:3], block_rows=16), "a group for each of this rank's 4 experts"),
            (back(ready=zeros(4, dtype=np.int64)), "ready has dtype int64"),
            (back(block_rows=8), "describe ready; pass that too"),
            (lambda: ep.combine(flat.rows, flat.route, ready=ready), 'ready goes with layout="padded"'),
        ]:
            with pytest.raises((ferry.InvalidValue, ferry.InvalidType), match=f"^rank {me.rank}, .*{words}"):
                call()
        prove_usable(me, ep)


def test_bad_arguments_of_decoding_calls(ranks):
    ranks.run(2, mistakes)


def one_rank_errs(me):
    """Each failure leaves rows in the slots that the next call must not take for its own."""
    x, ids = me.put(np.ones((6, 16), BF16)), np.arange(12).reshape(6, 2) % 8
    with me.exchange() as ep:
        got = ep.dispatch(x, me.put(ids), layout="padded", capacity=8)
        wide = me.put(np.ones((4, 8, 16 + 9000 * me.rank), BF16))
        for late, (call, words) in enumerate(
            [
                (lambda: ep.dispatch(x, me.put(ids + 8 * me.rank), layout="padded"), "topk_ids holds 8 for token 0"),
                (lambda: ep.dispatch(x[:, me.rank :], me.put(ids), layout="padded"), "disagree on hidden"),
                (lambda: ep.combine(wide, got.route), "do not fit"),
                (lambda: ep.barrier() if me.rank else ep.combine(got.rows, got.route), "a barrier on rank 1"),
            ]
            * 2
        ):
            me.delay(0.01 * (me.rank == late // 4))
            with pytest.raises(ferry.Error, match=words):  # noqa: PT012
                call()
                ep.check()
            prove_usable(me, ep, seed=late)


def test_the_slots_recover_from_each_kind_of_failure(ranks):
    ranks.run(2, one_rank_errs)


def counters(me):
    cases = [
        Case(tokens=(20, 30, 5), layout="padded", room=-2),
        Case(tokens=(20, 30, 5), layout="rank", room=0, hooked=True),
        Case(tokens=(20, 300, 5), align=4),
    ]
    with me.exchange(hidden=64) as ep:
        load, waits = ep.expert_load, ep.wait_nanoseconds
        assert me.get(load).tolist() == [0] * len(ep.local_experts)
        for world in map(World, cases):
            load[...] = waits[...] = 0
            for _ in range(2):
                me.barrier()
                me.delay(0.2 * (me.rank == 1))
                RoundTrip(me, ep, world).run()
            assert me.get(load).tolist() == [2 * count for count in world.plans[me.rank].counts]
            seconds = me.get(waits) / 1e9
            assert seconds[me.rank] == 0
            assert me.rank == 1 or (seconds.argmax() == 1 and seconds[1] > 0.1)


def test_counters_show_the_load_and_the_late_rank(ranks):
    ranks.run(3, counters)


def barrier_orders_ranks(me):
    with me.exchange() as ep:
        me.delay(0.2 * me.rank)
        ep.barrier()
        ep.check()
        return me.get(ep.wait_nanoseconds).tolist()


def test_a_barrier_waits_for_the_last_rank(ranks):
    assert ranks.run(2, barrier_orders_ranks)[0][1] > 0
