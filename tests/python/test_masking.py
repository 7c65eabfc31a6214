"""Going on without a rank, and taking in its replacement."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import ferry
from support import reference
from support.cases import Case, RoundTrip, World
from support.faults import blames, die, signal_at, soon_lost
from support.serving import EXPERTS, STYLES, Batch, run_every_style, serving_exchange, warm_up


def admit_soon(ep):
    for _ in range(3000):
        if admitted := ep.admit():
            return admitted
        time.sleep(0.01)
    raise AssertionError("no replacement came")


def killed_and_replaced(world, victim, auto_mask, note):
    """The fourth process stands by."""
    if world.rank == 3:
        me = world.replacing(victim, world.share(None)[0])
        with serving_exchange(me) as ep:
            run_every_style(me, ep)
        return ep.name
    me = world.among(range(3))
    with serving_exchange(me, auto_mask=auto_mask) as ep:
        world.share(ep.ticket)
        batch = Batch(me, ep, "padded")
        batch.run()
        assert ep.admit() == []  # the replacement is at the door, but its rank is taken
        if me.rank == victim:
            die(note)
        with soon_lost(victim, note):
            batch.run()
        if not auto_mask:
            with blames(ferry.PeerLost, [victim], rf"call mask\(\[{victim}\]\) on all other ranks"):
                batch.run()
            ep.mask(victim)
        run_every_style(me, ep, [victim])
        assert admit_soon(ep) == [victim]
        run_every_style(me, ep)
        return ep.name


@pytest.mark.parametrize(("victim", "auto_mask"), [(0, False), (2, True)])
def test_survivors_serve_on_and_a_new_process_takes_the_dead_ranks_place(lone_ranks, tmp_path, victim, auto_mask):
    names = lone_ranks.run(4, killed_and_replaced, victim, auto_mask, tmp_path / "death", may_die={victim})
    assert names.pop(victim) is None
    assert len(set(names)) == 1


def leave_and_return(me, ep, leavers, meanwhile):
    """Returns the exchange that this rank holds afterwards."""
    ep.mask(leavers)
    if me.rank in leavers:
        assert ep.masked == [me.rank]
        with blames(ferry.PeerLost, [me.rank], "this rank was masked.*rejoin with its ticket"):
            ep.barrier()
        ep.close()
        return serving_exchange(me.replacing(me.rank, ep.ticket))
    meanwhile()
    while ep.masked:
        admit_soon(ep)
    return ep


def ranks_take_turns_to_leave(me):
    ep = serving_exchange(me)
    for leavers in ([1], [0], [2], [0, 1]):
        ep = leave_and_return(me, ep, leavers, lambda: run_every_style(me, ep, leavers))  # noqa: B023
        while ep.masked:  # the first to return helps to admit the second
            admit_soon(ep)
        run_every_style(me, ep)
    ep.close()


def test_every_rank_can_be_replaced_in_turn(ranks):
    ranks.run(3, ranks_take_turns_to_leave)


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


def graphs_across_changes(me):
    import torch

    def captured():
        batches = [Batch(me, ep, name) for name, style in STYLES.items() if not style.host_waits]
        for batch in batches:
            batch.run()  # loads PyTorch's kernels
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            with pytest.raises(ferry.InvalidValue, match="cannot change during CUDA graph capture"):
                ep.mask([1])
            for batch in batches:
                batch.queue()
        return graph, batches

    def replay(masked=()):
        for batch in batches:
            batch.out.zero_()
        graph.replay()
        ep.check()
        for batch in batches:
            batch.verify(masked)

    ep = serving_exchange(me)
    graph, batches = captured()
    replay()
    ep = leave_and_return(me, ep, [1], lambda: replay([1]))
    if me.rank == 1:  # its eager calls meet the others' replays
        graph, batches = captured()
    else:
        replay()
    replay()
    ep.close()


@pytest.mark.gpu
def test_a_graph_serves_before_during_and_after_a_mask(pools):
    pools["cuda"].run(3, graphs_across_changes)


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


def open_hook_is_spoilt(me):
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
    ranks.run(3, open_hook_is_spoilt)


def wrong_replacement(me):
    with serving_exchange(me) as ep:
        ep.mask([2])
        if me.rank == 2:
            with blames(ferry.Mismatch, [2], "hidden: 256 on ranks 0 and 1; 8 on rank 2"):
                serving_exchange(me.replacing(2, ep.ticket), hidden=8)
            with serving_exchange(me.replacing(2, ep.ticket)) as again:
                return run_every_style(me, again)
        with blames(ferry.Mismatch, [2], "admit: the ranks disagree on hidden"):
            admit_soon(ep)
        run_every_style(me, ep, [2])
        assert admit_soon(ep) == [2]
        return run_every_style(me, ep)


def test_a_replacement_with_other_settings_is_turned_away_and_may_try_again(ranks):
    ranks.run(3, wrong_replacement)


def forged_ticket(me):
    with serving_exchange(me) as ep:
        ep.mask([1])
        if me.rank == 1:
            stranger = me.replacing(1, ep.ticket[:-8] + "x" * 8)
            with mock.patch.dict(os.environ, FERRY_TIMEOUT="0.5"), pytest.raises(ferry.PeerTimeout, match="admit"):
                serving_exchange(stranger)
            return me.barrier()
        with ThreadPoolExecutor(1) as thread:
            given_up = thread.submit(me.barrier)
            while not given_up.done():
                assert ep.admit() == []
        return run_every_style(me, ep, [1])


def test_only_the_ticket_admits(ranks):
    ranks.run(2, forged_ticket)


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


TICKET = f"ferry 1 4 {'a' * 12} {'b' * 32}"


@pytest.mark.parametrize("written", [TICKET, f"{TICKET}\r\n", f"\ufeff {TICKET}", TICKET.replace(" ", "\t")])
def test_a_ticket_survives_a_text_file(written):
    group = ferry.Group.from_ticket(written, 3)
    assert (group.rank, group.size) == (3, 4)


@pytest.mark.parametrize(
    ("ticket", "rank", "kind", "words"),
    [
        ("", 0, ferry.InvalidValue, "pass the whole text of Exchange.ticket"),
        (TICKET[:-1], 0, ferry.InvalidValue, "pass the whole text of Exchange.ticket"),
        (TICKET.replace("1", "2"), 0, ferry.InvalidValue, "from a later Ferry"),
        (TICKET, 4, ferry.InvalidValue, "rank is 4"),
        (TICKET.encode(), 0, ferry.InvalidType, "ticket is a bytes"),
    ],
)
def test_a_bad_ticket_is_named(ticket, rank, kind, words):
    with pytest.raises(kind, match=words):
        ferry.Group.from_ticket(ticket, rank)
