"""Exchanges that give back their memory, and take it again at the same addresses."""

import os
import random
import re
import signal
import time

import numpy as np
import pytest

import ferry
from support.commands import ROOT, run_ferry
from support.faults import blames, die, fails_by_check, signal_at
from support.memory import bytes_resident, lacking_memory
from support.ranks import trials
from support.serving import STYLES, Batch, Server, run_every_style, serving_exchange

MIB = 1 << 20


def sleeps_between_batches(me):
    with serving_exchange(me) as ep:
        batches = [Batch(me, ep, style) for style in STYLES]
        for _ in range(2):
            for batch in batches:
                batch.run()
            ep.sleep()
            ep.sleep()
            assert ep.is_asleep
            ep.wake()
            ep.wake()
            assert not ep.is_asleep
        run_every_style(me, ep)


@pytest.mark.quick_across_nodes
def test_every_style_of_call_works_after_a_sleep(ranks):
    ranks.run(4, sleeps_between_batches)


def keeps_its_state(me):
    placement = ferry.Placement(4, [[3, 0], [1, 2]])
    values = np.arange(1000, dtype=np.float32)
    with me.exchange(4, 16, 1, arena_bytes=MIB, max_ranks=3) as ep:
        ep.place(ferry.Placement(4, [*placement.seats, [-1, -1]]))
        kept, load = ep.empty(1000, me.dtype(np.float32)), ep.expert_load
        kept[...] = me.put(values)
        x, ids = me.put(np.ones((3, 16), np.float32)), me.put(np.array([[0], [0], [1]]))
        got = ep.dispatch(x, ids)
        ticket = ep.ticket
        ep.sleep()
        assert me.get(load).tolist() == [[0, 4], [2, 0]][me.rank]
        assert me.on_gpu or np.array_equal(kept, values)
        ep.wake()
        assert np.array_equal(me.get(kept), values)
        assert (ep.local_experts, ep.masked, ep.ticket) == (list(placement.seats[me.rank]), [2], ticket)
        with fails_by_check(ep, ferry.Error, "before a sleep"):
            ep.combine(got.rows, got.route)
        ep.dispatch(x, ids)
        assert me.get(load).tolist() == [[0, 8], [4, 0]][me.rank]


def test_the_arena_the_counters_and_the_placement_last_and_routes_do_not(ranks):
    ranks.run(2, keeps_its_state)


def gives_back_memory(me):
    before = bytes_resident(me)
    with me.exchange(16, 4096, 3, max_tokens=512, arena_bytes=64 * MIB) as ep:
        server = Server(me, ep)
        server.serve()
        awake, asleep, files = bytes_resident(me), [], set()
        assert awake - before > 100 * MIB * me.size
        for _ in range(trials(5)):
            ep.sleep()
            asleep.append(bytes_resident(me))
            files.add(len(os.listdir("/proc/self/fd")))
            ep.wake()
            server.serve()
        # Loading kernels and capturing take memory of their own on a GPU.
        assert awake - max(asleep) > me.size * (ep.window_bytes + ep.arena_bytes - 4 * MIB)
        assert max(asleep) - asleep[0] < MIB
        assert len(files) == 1 or me.is_spread  # UCX closes its sockets in its own time


@pytest.mark.large
def test_a_sleep_frees_the_window_and_one_capture_serves_ever_after(ranks):
    ranks.run(2, gives_back_memory)


def calls_while_asleep(me):
    with serving_exchange(me) as ep:
        batch = Batch(me, ep, "hooked")
        route = ep.dispatch(*batch.inputs, layout="padded").route
        ep.sleep()
        calls = [batch.dispatch, ep.barrier, ep.admit, lambda: ep.place(ep.placement), lambda: ep.mask([1])]
        calls += [lambda: ep.empty(1, me.dtype(np.float32)), lambda: ep.dispatch("no array")]
        calls += [ep.mem_pool, lambda: ep.combine_buffer(route, me.dtype(np.float32))]
        for call in calls * (me.rank == 0):  # its peer need not make them
            with blames(ferry.InvalidValue, [0], r"rank 0, .*is asleep; call wake\(\)"):
                call()
        ep.check()
        ep.wake()
        batch.run()
        ep.sleep()


def test_calls_are_refused_until_the_wake_and_close_is_not(ranks):
    ranks.run(2, calls_while_asleep)


def cannot_sleep(me):
    with serving_exchange(me) as ep:
        with fails_by_check(ep, ferry.Mismatch, "a sleep"):
            ep.barrier() if me.rank else ep.sleep()
        _, hook = ep.dispatch_with_hook(*Batch(me, ep, "hooked").inputs, layout="padded")
        if me.rank == 0:
            hook()
        with blames(ferry.InvalidValue if me.rank else ferry.PeerRefused, [1], "a hooked call is open"):
            ep.sleep()
        if me.rank == 1:
            hook()
        assert not ep.is_asleep
        run_every_style(me, ep)


def test_all_stay_awake_if_one_makes_another_call_or_has_an_open_hook(ranks):
    ranks.run(2, cannot_sleep)


def wakes_late(me):
    with serving_exchange(me, timeout=1 if me.rank == 0 else 60) as ep:
        me.barrier()
        ep.sleep()
        if me.rank == 0:
            with blames(ferry.PeerTimeout, [1], "to wake too"):
                ep.wake()
            assert ep.is_asleep
        me.barrier()
        ep.wake()
        ep.barrier()


def test_a_rank_that_does_not_wake_is_named_and_may_still_come(ranks):
    ranks.run(2, wakes_late)


def wakes_without_memory(me):
    with me.exchange(16, 4096, 3, max_tokens=512) as ep:
        ep.sleep()
        kind = ferry.ResourceError if me.rank else ferry.PeerRefused
        with lacking_memory(me.rank == 1), blames(kind, [1], "no memory for a window"):
            ep.wake()
        assert ep.is_asleep
        ep.wake()
        Server(me, ep).serve()


@pytest.mark.cpu
@pytest.mark.unsanitized("ASan cannot run under a limit of address space")
def test_all_stay_asleep_if_one_lacks_the_memory_to_wake(newborn):
    newborn.run(2, wakes_without_memory)


def dies_asleep(me, note):
    with serving_exchange(me) as ep:
        ep.sleep()
        me.barrier()
        if me.rank == 1:
            die(note)
        with blames(ferry.PeerLost, [1], "lost rank 1 during the sleep"):
            ep.wake()
        assert not ep.is_asleep
        run_every_style(me, ep, [1])


@pytest.mark.quick_across_nodes
def test_a_rank_that_dies_asleep_is_named_and_masked(lone_ranks, tmp_path):
    lone_ranks.run(3, dies_asleep, tmp_path / "died", may_die=[1])


def is_killed_at_random(me, delay):
    with serving_exchange(me) as ep:
        me.barrier()
        if me.rank == 1:
            with signal_at(time.monotonic() + delay, signal.SIGKILL):
                while True:
                    ep.sleep()
                    ep.wake()
        while not ep.masked:
            try:
                ep.sleep()
                ep.wake()
            except ferry.PeerLost as error:
                assert error.ranks == [1], error  # noqa: PT017
                ep.wake() if ep.is_asleep else ep.mask([1])
        assert not ep.is_asleep
        run_every_style(me, ep, [1])


@pytest.mark.slow
def test_a_kill_at_any_moment_of_sleeping_or_waking_hangs_nothing(lone_ranks):
    for seed in range(trials(6)):
        lone_ranks.run(3, is_killed_at_random, random.Random(seed).uniform(0, 0.1), may_die=[1])


@pytest.mark.slow
@pytest.mark.command
@pytest.mark.parametrize("gpu", [pytest.param(False, marks=pytest.mark.cpu), pytest.param(True, marks=pytest.mark.gpu)])
def test_the_serving_example_is_right_at_every_stage(gpu):
    job = run_ferry("run", "-n3", ROOT / "examples/serve.py", **{} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
    assert re.findall(r"(.*): right outputs, masked ranks (.*)", job.stdout) == [
        ("at the start", "[]"),
        ("after the loss", "[2]"),
        ("with the replacement", "[]"),
        ("after a sleep", "[]"),
    ]
