"""Send and receive as separate steps, and combines that start before their rows are ready."""

import dataclasses
import itertools
import threading
import time

import numpy as np
import pytest

import ferry
from support.cases import Case, RoundTrip, World, assert_same_bits, prove_usable, put_in_arena
from support.reference import BF16

MICRO_BATCH = Case(tokens=(8, 8), hidden=16, layout="padded", room=2, hooked=True)


def trips(me, ep, count, **changes):
    changes = {"tokens": (8,) * me.size} | changes
    return [RoundTrip(me, ep, World(dataclasses.replace(MICRO_BATCH, seed=seed, **changes))) for seed in range(count)]


def inputs_of(me, tokens=8, expert=0):
    return me.put(np.ones((tokens, 16), BF16)), me.put(np.full((tokens, 1), expert))


def two_in_flight(me, layout):
    rng = np.random.default_rng(me.rank)
    with me.exchange() as ep:
        for _ in range(12):
            batches = trips(me, ep, 2, layout=layout)
            receives = [trip.plan_and_send() for trip in batches]
            me.delay(rng.random() * 2e-3)
            got = {int(index): receives[index]() for index in rng.permutation(2)}
            receives = [trip.send_back(got[index].route) for index, trip in enumerate(batches)]
            me.delay(rng.random() * 2e-3)
            for index in rng.permutation(2):
                receives[index]()


@pytest.mark.parametrize(("size", "layout"), [(2, "padded"), (3, "padded"), (3, "expert"), (3, "rank")])
def test_two_micro_batches_are_received_in_either_order(ranks, size, layout):
    ranks.run(size, two_in_flight, layout)


def send_waits_for_no_peer(me):
    """Rank 1 makes its call only after rank 0's send has ended, and has left the device idle."""
    with me.exchange() as ep:
        (trip,) = trips(me, ep, 1)

        def in_turn(send):
            if me.rank == 1:
                me.barrier()
            receive = send()
            me.get(me.put(np.zeros(1, np.float32)))  # waits for the stream; `check` would wait for the peer too
            if me.rank == 0:
                me.barrier()
            return receive()

        route = in_turn(trip.plan_and_send).route
        in_turn(lambda: trip.send_back(route))


def test_a_send_ends_before_its_peers_have_begun(ranks):
    ranks.run(2, send_waits_for_no_peer)


def sender_leaves(me):
    with me.exchange() as ep:
        receive = trips(me, ep, 1)[0].plan_and_send()
        if me.rank == 1:
            ep.close()
        me.barrier()
        if me.rank == 0:
            time.sleep(0.2)  # for the watchdog to see that the peer has gone
            receive()
            ep.check()


def test_the_rows_cross_in_the_send(ranks):
    ranks.run(2, sender_leaves)


def three_micro_batches(me, eager):
    with me.exchange() as ep:
        a, b, c = trips(me, ep, 3)
        receive_a = a.send_back(a.plan_and_dispatch().route)
        receive_b = b.plan_and_send()
        if me.rank in eager:
            with pytest.raises(ferry.InvalidValue, match=f"rank {me.rank}, dispatch: 2 hooked calls are open already"):
                c.plan_and_send()
            receive_a()
        else:
            receive_a()
            with pytest.raises(ferry.PeerRefused, match="2 hooked calls are open already"):  # noqa: PT012
                _, hook = ep.dispatch_with_hook(*inputs_of(me), layout="padded")
                hook()
                ep.check()
        receive_b()
        c.run()


@pytest.mark.parametrize("eager", [(0, 1), (1,)])
def test_a_third_open_call_is_refused_and_spoils_neither(ranks, eager):
    ranks.run(2, three_micro_batches, eager)


def calls_past_an_open_hook(me):
    with me.exchange() as ep:
        for later_calls, hooked in itertools.product(range(4), [False, True]):
            receive = trips(me, ep, 1)[0].plan_and_send()
            me.delay(0.005 * me.rank)
            for trip in trips(me, ep, later_calls, hooked=hooked, tokens=(5, 3)):
                trip.plan_and_dispatch()
            RoundTrip(me, ep, World(Case(tokens=(300, 10)))).run()
            receive()


def test_other_calls_may_pass_an_open_hook(ranks):
    ranks.run(2, calls_past_an_open_hook)


def dropped_hooks(me):
    with me.exchange() as ep:
        for turn, trip in enumerate(trips(me, ep, 6)):
            receive = trip.plan_and_send()
            if me.rank != turn % 2:
                receive()
            del receive
        got, hook = ep.dispatch_with_hook(*inputs_of(me), layout="padded")
        del hook
        assert not me.get(got.counts).any()
        with pytest.raises(ferry.InvalidValue, match="whose hook has not run"):  # noqa: PT012
            ep.combine(got.rows, got.route)
            ep.check()
        prove_usable(me, ep)


def test_a_dropped_hook_holds_up_nothing(ranks):
    ranks.run(2, dropped_hooks)


def failure_between_good_calls(me, kind, words, options):
    with me.exchange() as ep:
        for _ in range(3):
            receive = trips(me, ep, 1)[0].plan_and_send()
            with pytest.raises(kind, match=words):  # noqa: PT012
                got, hook = ep.dispatch_with_hook(*inputs_of(me), layout="padded", **options[me.rank])
                me.delay(0.01 * me.rank)
                hook()
                assert np.isnan(me.get(got.rows)).all()
                assert not me.get(got.counts).any()
                ep.check()
            trips(me, ep, 1, tokens=(3, 7))[0].run()
            receive()


@pytest.mark.parametrize(
    ("kind", "words", "options"),
    [
        (ferry.Overflow, "rank 0 needs 16 rows for one expert and has room for 9", [{"capacity": 9}] * 2),
        (ferry.Mismatch, "disagree on capacity: 16 on rank 0; 17 on rank 1", [{"capacity": 16}, {"capacity": 17}]),
    ],
)
def test_a_hooked_call_that_fails_spoils_no_other(ranks, kind, words, options):
    ranks.run(2, failure_between_good_calls, kind, words, options)


def only_one_hooks(me):
    with me.exchange() as ep:
        with pytest.raises(ferry.Mismatch, match="the hook: none on rank 0; a hook on rank 1"):  # noqa: PT012
            if me.rank == 0:
                ep.dispatch(*inputs_of(me), layout="padded")
            else:
                ep.dispatch_with_hook(*inputs_of(me), layout="padded")[1]()
            ep.check()
        prove_usable(me, ep)


def test_ranks_must_agree_on_using_a_hook(ranks):
    ranks.run(2, only_one_hooks)


def hooked_calls_on_a_large_route(me):
    with me.exchange(hidden=64) as ep:
        world = World(Case(tokens=(70, 90), topk=3))
        route = RoundTrip(me, ep, world).plan_and_dispatch().route
        hooked = RoundTrip(me, ep, World(dataclasses.replace(world.case, hooked=True)))
        hooked.dispatch(world.x, route=route)
        hooked.combine(route)


def test_a_route_from_the_rings_serves_hooked_calls(ranks):
    ranks.run(2, hooked_calls_on_a_large_route)


def gated_combine(me, block_rows, hooked, in_arena):
    """Each block is NaN until just before its signal reaches the threshold, and blocks come in any order."""
    world = World(Case(tokens=(30, 20), hidden=1024, topk=3, layout="padded", room=3))
    with me.exchange(hidden=1024, topk=3, arena_bytes=1 << 22) as ep:
        route = RoundTrip(me, ep, world).plan_and_dispatch().route
        final = me.put(world.grouped(me.rank, world.expert_rows(me.rank)))
        blank = np.full(tuple(final.shape), np.nan, BF16)
        rows = put_in_arena(me, ep, blank) if in_arena else me.put(blank)
        size = block_rows or world.group_rows
        signals = me.put(np.full((len(final), -(-world.group_rows // size)), 6, np.int32))
        blocks = np.random.default_rng(me.rank).permutation(list(np.ndindex(*signals.shape))).tolist()

        def write(blocks):
            for expert, block in blocks:
                me.delay(0.001)
                rows[expert, block * size : (block + 1) * size] = final[expert, block * size : (block + 1) * size]
                signals[expert, block] += 1

        def combine():
            options = {
                "ready": signals if block_rows else signals[:, 0],
                "block_rows": block_rows,
                "ready_threshold": 7,
            }
            return ep.combine_with_hook(rows, route, **options) if hooked else (ep.combine(rows, route, **options), int)

        write(blocks)  # loads the writer's kernels, which a waiting kernel would hold up
        rows[...], signals[...] = np.nan, 6
        if me.on_gpu:
            import torch

            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                out, hook = combine()
            write(blocks)
        else:
            writer = threading.Thread(target=write, args=(blocks,))
            writer.start()
            out, hook = combine()
            writer.join()
        hook()
        ep.check()
        assert_same_bits("combined", me.get(out), world.combined(me.rank))


@pytest.mark.parametrize(
    ("block_rows", "hooked", "in_arena"), [(4, True, False), (8, False, True), (None, False, False)]
)
def test_combine_takes_each_block_when_it_is_ready(ranks, block_rows, hooked, in_arena):
    ranks.run(2, gated_combine, block_rows, hooked, in_arena)


def gate_stays_shut(me):
    with me.exchange(timeout=0.5) as ep:
        got = ep.dispatch(*inputs_of(me, expert=7), layout="padded")
        signals = me.put(np.full(4, me.rank == 0, np.int32))
        with pytest.raises((ferry.PeerTimeout, ferry.PeerLost)) as caught:  # noqa: PT012
            ep.combine(got.rows, got.route, ready=signals)
            ep.check()
    return str(caught.value)


def test_a_ready_signal_that_never_comes_is_named(ranks):
    assert any("for the ready signals of rank 1 (" in message for message in ranks.run(2, gate_stays_shut))
