"""Going on without a rank."""

import contextlib
import os
import signal
import time

import numpy as np
import pytest

import ferry
from support import reference
from support.cases import Case, RoundTrip, World
from support.faults import blames, die, signal_at
from support.serving import EXPERTS, Batch, run_every_style, serving_exchange, warm_up


def what_lasts(me):
    with serving_exchange(me) as ep:
        batch = Batch(me, ep, "rank arena")
        batch.run()
        kept = ep.empty(5000, me.dtype(np.float32))
        kept[...] = me.rank + 7
        load, old = ep.expert_load, batch.got
        load_before = me.get(load).tolist()
        ep.mask([1])
        if me.rank == 1:
            return
        assert set(me.get(kept).tolist()) == {me.rank + 7}
        assert me.get(load).tolist() == load_before
        for use_old_route in (
            lambda: ep.combine(old.rows, old.route),
            lambda: ep.dispatch(batch.inputs[0], route=old.route),
        ):
            with blames(ferry.InvalidValue, [me.rank], "came before a rank was masked or admitted"):
                use_old_route()
                ep.check()
        batch.run([1])
        assert (me.get(load) > load_before).all()
        RoundTrip(me, ep, World(Case(tokens=(9, 0, 30), num_experts=EXPERTS + 5, masked=frozenset({1})))).run()


def test_arena_tensors_and_counters_outlast_a_mask_and_routes_do_not(ranks):
    ranks.run(3, what_lasts)


def stalls_half_way(me, auto_mask):
    """Rank 1 is stopped in a dispatch, wakes after it was masked, and writes its rows to its peers' tensors."""
    warm_up(me)
    pids = me.share(os.getpid())
    with serving_exchange(me, timeout=1, auto_mask=auto_mask) as ep:
        batch = Batch(me, ep, "padded arena")
        me.barrier()
        if me.rank == 1:
            with signal_at(time.monotonic() + 0.2, signal.SIGSTOP), blames(ferry.PeerLost, [1]):
                batch.run()
                batch.run()  # a GPU finishes the first without its host
            me.barrier()
            return
        time.sleep(0.5)
        with blames(ferry.PeerTimeout, [1], "goes on without rank 1" if auto_mask else "call mask"):
            batch.run()
            batch.run()
        if not auto_mask:
            ep.mask([1])
        batch.options["out"][...] = 5
        ep.barrier()
        ep.check()
        os.kill(pids[1], signal.SIGCONT)
        me.barrier()
        assert (me.get(batch.options["out"]) == 5).all()
        run_every_style(me, ep, [1])


@pytest.mark.parametrize("auto_mask", [False, True])
def test_a_stalled_rank_that_wakes_after_its_mask_is_told_and_harms_nothing(lone_ranks, auto_mask):
    lone_ranks.run(3, stalls_half_way, auto_mask)


def late_but_forgiven(me):
    warm_up(me)
    with serving_exchange(me, timeout=1) as ep:
        batch = Batch(me, ep, "padded")
        if me.rank == 2:
            me.barrier()
        with blames(ferry.PeerLost if me.rank == 2 else ferry.PeerTimeout, [2]):
            batch.run()
        if me.rank != 2:
            me.barrier()
        me.barrier()
        ep.mask([])
        run_every_style(me, ep)


def test_masking_nobody_resumes_after_a_timeout(ranks):
    ranks.run(3, late_but_forgiven)


def second_death(me, note):
    with serving_exchange(me) as ep:
        me.barrier()
        if me.rank == 3:
            die(note)
        if me.rank == 0:
            time.sleep(0.5)  # the others are waiting for it in mask
            die(note)
        ep.mask([3])
        run_every_style(me, ep, [0, 3])
    return True


def test_a_second_death_during_a_mask_is_masked_too(lone_ranks, tmp_path):
    assert lone_ranks.run(4, second_death, tmp_path / "death", may_die={0, 3}) == [None, True, True, None]


def open_hook_is_poisoned(me):
    with serving_exchange(me) as ep:
        if me.rank == 1:
            return ep.mask([1])
        batch = Batch(me, ep, "hooked")
        got, hook = ep.dispatch_with_hook(*batch.inputs, **batch.options)
        with blames(ferry.PeerLost, [1], "goes on without rank 1"):
            ep.mask([1])
        with blames(ferry.InvalidValue, [me.rank], "route comes from a dispatch that failed"):
            ep.combine(got.rows, got.route)
            ep.check()
        del hook
        return run_every_style(me, ep, [1])


def test_a_mask_says_so_if_it_spoils_an_open_call(ranks):
    ranks.run(3, open_hook_is_poisoned)


def loss_met_in_different_exchanges(me):
    with serving_exchange(me, auto_mask=True), blames(ferry.InvalidValue, [me.rank], "auto_mask is on in another"):
        serving_exchange(me, auto_mask=True)
    with serving_exchange(me) as first, serving_exchange(me) as second:
        if me.rank == 2:
            return
        with blames(ferry.PeerLost, [2]) as caught:
            Batch(me, (first, second)[me.rank], "padded").run()
        for ep in (first, second):
            with contextlib.suppress(ferry.PeerLost):
                ep.mask(caught.value.ranks)
        for ep in (first, second):
            run_every_style(me, ep, [2])


def test_several_exchanges_are_masked_by_hand_in_one_order(ranks):
    ranks.run(3, loss_met_in_different_exchanges)


def masked_while_masking(me):
    with serving_exchange(me) as ep:
        if me.rank == 2:
            return
        with blames(ferry.PeerLost, [2]):
            Batch(me, ep, "padded").run()
        me.among([0, 1]).barrier()
        if me.rank == 0:
            ep.mask([1, 2])
            return
        for call in (lambda: ep.mask([2]), ep.barrier):
            with blames(ferry.PeerLost, [1], "this rank was masked"):
                call()


def test_a_rank_that_only_another_has_named_is_told_that_it_was_masked(ranks):
    ranks.run(3, masked_while_masking)


def mistakes(me):
    with serving_exchange(me) as ep:
        for ranks, kind, words in [
            ([3], ferry.InvalidValue, "an entry of ranks is 3; it must be from 0 to 2"),
            (-1, ferry.InvalidValue, "an entry of ranks is -1"),
            (None, ferry.InvalidType, "ranks is None"),
            ([0.5], ferry.InvalidType, "ranks"),
        ]:
            with blames(kind, [me.rank], f"rank {me.rank}, mask: .*{words}"):
                ep.mask(ranks)
        with blames(ferry.Mismatch, [0], "an admit on rank 0; a barrier on ranks 1 and 2"):
            ep.admit() if me.rank == 0 else ep.barrier()
            ep.check()
        ep.mask([])
        assert ep.local_experts == reference.expert_blocks(EXPERTS, 3)[me.rank]
        run_every_style(me, ep)


def test_mistakes_in_masking_and_admitting_change_nothing(ranks):
    ranks.run(3, mistakes)
