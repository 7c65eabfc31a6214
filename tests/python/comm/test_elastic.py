"""Exchanges with room for more ranks, which grow and shrink while they serve."""

import os
import random
import signal
import time

import numpy as np
import pytest

import ferry
from support.faults import blames, is_running, signal_at
from support.ranks import trials
from support.serving import Server

EXPERTS, HIDDEN, TOPK, TOKENS, MOST = 16, 64, 3, Server.TOKENS, 8


def opened(me, **options):
    options = {"max_tokens": TOKENS, "ring_bytes": 1 << 18, "max_ranks": MOST} | options
    return me.exchange(EXPERTS, HIDDEN, TOPK, **options)


def two_to_eight_to_three(world):
    ep = opened(world.among([0, 1]), across_nodes=world.is_spread) if world.rank < 2 else None
    ticket, placement = world.share(ep and (ep.ticket, ep.placement))[0]
    assert placement.seats[2:] == ((-1,) * 8,) * 6
    if ep is None:
        ep = opened(world.replacing(world.rank, ticket), placement=placement)
    else:
        assert (ep.masked, ep.group.size) == ([2, 3, 4, 5, 6, 7], MOST)
    server = Server(world, ep)
    server.serve()
    while ep.masked:
        ep.admit()
        server.serve()
    server.spread(without=[])
    assert max(ep.local_experts) >= 0
    server.serve()

    leaving = [0, 2, 3, 5, 6]  # one of the first two among them
    server.spread(without=leaving)
    server.serve()
    ep.mask(leaving)
    if world.rank not in leaving:
        assert ep.masked == leaving
        server.serve()
    ep.close()


@pytest.mark.quick_across_nodes
def test_a_group_grows_from_two_ranks_to_eight_and_shrinks_to_three(ranks):
    ranks.run(MOST, two_to_eight_to_three)


def grows_to_another_host(world, hosts):
    hosts.move_to(world.rank)
    ep = opened(world.among([0]), max_ranks=2, across_nodes=True) if world.rank == 0 else None
    ticket, placement = world.share(ep and (ep.ticket, ep.placement))[0]
    server = Server(world, ep or opened(world.replacing(1, ticket), max_ranks=None, placement=placement))
    while server.ep.masked:
        server.serve()
        server.ep.admit()
    server.spread(without=[0])
    server.serve()
    return server.ep.network.nodes


@pytest.mark.cpu
@pytest.mark.network
def test_one_rank_on_one_host_can_admit_another_hosts(newborn, hosts):
    assert newborn.run(2, grows_to_another_host, hosts, seconds=60) == [[0, 1]] * 2


def layer_is_the_same_everywhere(world):
    import torch

    def layer(ep):
        torch.manual_seed(0)
        return ferry.torch.MoE(ep, 8, dtype=torch.float32)

    ep = opened(world.among([0, 1]), max_ranks=3) if world.rank < 2 else None
    ticket, placement = world.share(ep and (ep.ticket, ep.placement))[0]
    ep = ep or opened(world.replacing(2, ticket), max_ranks=3, placement=placement)
    moe, x = layer(ep), torch.linspace(-1, 1, TOKENS * HIDDEN).view(TOKENS, HIDDEN).sin()
    while ep.masked:
        ep.admit()
    with torch.no_grad():
        before = moe(x)
        loads = ferry.balance.gather_loads(ep)
        new = ferry.balance.plan(loads, current=placement, without=[0])
        ferry.torch.move_experts(ep, moe.experts.parameters(), placement, new)
        ep.place(new)
        torch.testing.assert_close(moe(x), before)
    assert loads.sum() == 3 * TOKENS * TOPK
    ep.close()
    return before.numpy()


def test_a_layers_experts_move_to_a_rank_that_came_later(pools):
    first, *others = pools["torch"].run(3, layer_is_the_same_everywhere)
    assert first.any()
    assert all(np.array_equal(first, other) for other in others)


def killed_during_a_change(world, seed):
    """Every rank seats every expert, so no loss changes a result. The first two ranks stay."""
    rng, everywhere = random.Random(seed), ferry.Placement(EXPERTS, [list(range(EXPERTS))] * 4)
    options = {"max_ranks": 4, "placement": everywhere, "auto_mask": True}
    ep = opened(world.among([0, 1]), **options) if world.rank < 2 else None
    ticket, pids = world.share(ep and ep.ticket)[0], world.share(os.getpid())
    if world.rank >= 2:
        with signal_at(time.monotonic() + [rng.uniform(0, 0.15) for _ in pids][world.rank], signal.SIGKILL):
            while True:
                try:
                    keep_changing(Server(world, opened(world.replacing(world.rank, ticket), **options)), pids)
                except ferry.Error:  # the other newcomer has died on the way in
                    continue
    keep_changing(Server(world, ep), pids)
    ep.close()


def keep_changing(server, pids):
    """Until no member sees a newcomer alive. Each sends a token to every rank, to tell it that."""
    ep, ids = server.ep, np.arange(4)[:, None]
    while True:
        try:
            server.serve()
            x = np.full((4, 1), any(map(is_running, pids[2:])), np.float32)
            if not ep.dispatch(x, ids, num_experts=4).rows.any():
                return
            ep.place(ep.placement)
            ep.admit()
        except ferry.PeerLost:
            continue


@pytest.mark.cpu
@pytest.mark.parametrize("pool", ["cpu", pytest.param("4x1", marks=pytest.mark.network)])
def test_random_kills_during_the_changes_hang_nothing(lone_pools, pool):
    for seed in range(trials(4)):
        lone_pools[pool].run(4, killed_during_a_change, seed, may_die={2, 3}, seconds=60)


def mistakes(me):
    def refused(words, usual=4, **options):
        with blames(ferry.InvalidValue if me.rank else ferry.PeerRefused, [1], words):
            opened(me, **(options if me.rank else {"max_ranks": usual}))

    refused("max_ranks is 1; it must be from 2 to 256", max_ranks=1)
    refused("max_ranks is 257", max_ranks=257)
    refused("leaves expert 8 only on masked ranks", max_ranks=4, placement=ferry.Placement.blocks(EXPERTS, 4))
    refused("placement is for 3 ranks", max_ranks=4, placement=ferry.Placement.blocks(EXPERTS, 3))
    refused("makes 4160 seats", max_ranks=20, placement=ferry.Placement.blocks(EXPERTS, 2, spare=200))
    with blames(ferry.Mismatch, [1], "disagree on max_ranks: 4 on rank 0; 2 on rank 1"):
        opened(me, max_ranks=None if me.rank else 4)
    with opened(me, max_ranks=4) as ep:
        with pytest.raises(ferry.InvalidValue, match="only on masked ranks"):
            ep.place(ferry.Placement(EXPERTS, ep.placement.seats[::-1]))
        Server(me, ep).serve()


def test_mistakes(ranks):
    ranks.run(2, mistakes)
