"""A new process takes the place of a rank that was masked."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import ferry
from support.descriptors import await_address
from support.faults import blames, die, loses, process_state, stderr_into, with_fault_after
from support.ranks import Rank
from support.serving import STYLES, Batch, run_every_style, serving_exchange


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
        assert ep.admit() == []  # the replacement is at the rejoin listener, but its rank is taken
        if me.rank == victim:
            die(note)
        with loses(victim, note):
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
        ep = serving_exchange(me.replacing(me.rank, ep.ticket))
    else:
        meanwhile()
    while ep.masked:  # the first to return helps to admit the second
        admit_soon(ep)
    return ep


def ranks_take_turns_to_leave(me):
    ep = serving_exchange(me)
    for leavers in ([1], [0], [2], [0, 1]):
        ep = leave_and_return(me, ep, leavers, lambda: run_every_style(me, ep, leavers))  # noqa: B023
        run_every_style(me, ep)
    ep.close()


def test_every_rank_can_be_replaced_in_turn(ranks):
    ranks.run(3, ranks_take_turns_to_leave)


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


def test_a_graph_serves_before_during_and_after_a_mask(cuda_ranks):
    cuda_ranks.run(3, graphs_across_changes)


def wrong_replacement(me, log):
    with serving_exchange(me) as ep:
        ep.mask([0])
        if me.rank == 0:
            with blames(ferry.Mismatch, [0], "hidden: 8 on rank 0; 256 on rank 1"):
                serving_exchange(me.replacing(0, ep.ticket), hidden=8)
            with blames(ferry.InvalidValue, [0], "topk is 99"):
                serving_exchange(me.replacing(0, ep.ticket), topk=99)
            with serving_exchange(me.replacing(0, ep.ticket)) as again:
                return run_every_style(me, again)
        with stderr_into(log):
            assert admit_soon(ep) == [0]
        return run_every_style(me, ep)


def test_a_replacement_with_wrong_settings_costs_a_warning_and_may_try_again(ranks, tmp_path):
    ranks.run(2, wrong_replacement, tmp_path / "log")
    first, second = (tmp_path / "log").read_text().splitlines()
    assert first.startswith("ferry: rank 1 admitted no replacement, and goes on as before")
    assert "the ranks disagree on hidden" in first
    assert "topk is 99" in second


def admit_until_warned(me, ep, log):
    """Returns the first rank's warning."""
    with stderr_into(log):
        while not me.share(log.read_text())[0]:
            assert ep.admit() == []
    return log.read_text()


def failing_replacement(world, fault, rounds, folder):
    pids = world.share(os.getpid())
    with serving_exchange(world, timeout=2) as ep:
        ep.mask([2])
        if world.rank == 2:
            group = ferry.Group.from_ticket(ep.ticket, 2)
            serving_exchange(Rank(with_fault_after(rounds, lambda: os.kill(pids[2], fault), group), "cpu"))
        warning = admit_until_warned(world.among([0, 1]), ep, folder / str(world.rank))
        run_every_style(world, ep, [2])
    if world.rank == 0 and fault == signal.SIGSTOP:
        os.kill(pids[2], signal.SIGKILL)
    return warning


@pytest.mark.cpu
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("rounds", [1, 2])
def test_a_replacement_that_dies_or_stalls_on_its_way_in_costs_a_warning(pools, tmp_path, fault, rounds):
    warning = pools["cpu"].run(3, failing_replacement, fault, rounds, tmp_path, may_die={2})[0]
    assert re.match(r"ferry: rank 0 admitted no replacement.* for rank 2 ", warning)


def stopped_before_admission(me, log):
    pids = me.share(os.getpid())
    with serving_exchange(me) as ep:
        ep.mask([1])
        if me.rank == 1:
            serving_exchange(me.replacing(1, ep.ticket))
        await_address(pids[1], f"ferry-{ep.name}-rejoin-1")
        os.kill(pids[1], signal.SIGSTOP)
        while process_state(pids[1]) != "T":
            time.sleep(0.01)
        with blames(ferry.ResourceError, [1], "another process is waiting to replace this rank"):
            serving_exchange(me.replacing(1, ep.ticket))
        with stderr_into(log):
            assert [ep.admit() for _ in range(5)] == [[]] * 5
    os.kill(pids[1], signal.SIGKILL)


@pytest.mark.cpu
def test_a_replacement_that_does_not_answer_is_not_called_again_at_once(pools, tmp_path):
    pools["cpu"].run(2, stopped_before_admission, tmp_path / "log", may_die={1})
    assert (tmp_path / "log").read_text().count("does not answer") == 1


def forged_ticket(me):
    with serving_exchange(me) as ep:
        ep.mask([1])
        if me.rank == 1:
            stranger = me.replacing(1, ep.ticket.replace(ep.ticket.split()[4], "x" * 32))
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
        (TICKET.replace("1", "3"), 0, ferry.InvalidValue, "from a later Ferry"),
        (TICKET.replace("1", "2"), 0, ferry.InvalidValue, "pass the whole text"),
        (TICKET.replace("1", "2") + " 80@", 0, ferry.InvalidValue, "pass the whole text"),
        (TICKET, 4, ferry.InvalidValue, "rank is 4"),
        (TICKET.encode(), 0, ferry.InvalidType, "ticket is a bytes"),
    ],
)
def test_a_bad_ticket_is_named(ticket, rank, kind, words):
    with pytest.raises(kind, match=words):
        ferry.Group.from_ticket(ticket, rank)
