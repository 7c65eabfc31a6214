"""Experts in any seats, with replicas, and changes of seats in a running exchange."""

import itertools
import signal
import time

import numpy as np
import pytest

import ferry
from support.cases import Case, RoundTrip, World, assert_same_bits
from support.faults import blames, signal_at
from support.serving import STYLES

EXPERTS, HIDDEN, TOPK = 6, 128, 3

FIRST = ferry.Placement(EXPERTS, [[4, 0, -1, 1], [0, 2, 0], [5, 3, 0, 4]])
SECOND = ferry.Placement(EXPERTS, [[-1, 3, 3, 2], [1, 5, 3], [0, 4, 1, -1]], [[1, 2, 5, 9], [3, 1, 1], [1] * 4])
THIRD = ferry.Placement(EXPERTS, [[4, 0, 2, 1], [0, 5, 0], [-1, 3, 0, 4]])


def opened(me, placement=FIRST, **options):
    options = {"max_tokens": 40, "ring_bytes": 1 << 17, "arena_bytes": 8 << 20} | options
    return me.exchange(EXPERTS, HIDDEN, TOPK, placement=placement, **options)


class Layer:
    """A seat multiplies by one more than its expert, so only rows that reached the right expert sum rightly."""

    def __init__(self, me, ep, style="padded"):
        self.me, self.ep, self.style = me, ep, STYLES[style]
        rng = np.random.default_rng(me.rank)
        tokens = self.style.tokens
        self.x = rng.integers(1, 100, (tokens, HIDDEN)).astype(np.float32)
        self.ids = rng.integers(-1, EXPERTS, (tokens, TOPK))
        self.inputs = me.put(self.x), me.put(self.ids)
        self.options = {"layout": self.style.layout, "capacity": None if self.style.host_waits else 3 * tokens * TOPK}
        if self.style.in_arena:
            groups = (len(ep.local_experts),) if self.style.layout == "padded" else ()
            self.options["out"] = ep.empty((*groups, 3 * tokens * TOPK, HIDDEN), me.dtype(np.float32))

    def dispatch(self):
        if not self.style.hooked:
            return self.ep.dispatch(*self.inputs, **self.options)
        got, hook = self.ep.dispatch_with_hook(*self.inputs, **self.options)
        hook()
        return got

    def factors(self, got):
        factors = np.float32([*self.ep.local_experts, -1]) + 1
        if self.style.layout == "rank":
            return factors[self.me.get(got.topk_ids).clip(-1, len(factors) - 2)].sum(1)
        if self.style.layout == "padded":
            return factors[:-1, None]
        return np.resize(np.repeat(factors[:-1], self.me.get(got.counts)), len(got.rows))

    def expected(self, lost=()):
        return self.x * np.where(np.isin(self.ids, lost), 0, self.ids + 1).sum(1, keepdims=True).astype(np.float32)

    def run(self, lost=()):
        got = self.dispatch()
        with np.errstate(all="ignore"):  # rows that are not in use hold anything
            got.rows *= self.me.put(self.factors(got))[..., None]
        assert_same_bits("combined", self.me.get(self.ep.combine(got.rows, got.route)), self.expected(lost))
        counts = self.me.get(got.counts)
        assert not counts[np.array(self.ep.local_experts) == -1].any()
        return counts.tolist()


def every_style_in_both_placements(me):
    with opened(me) as ep:
        counts = []
        for placement in (FIRST, SECOND, FIRST):
            assert ep.placement == (FIRST if len(counts) < 2 else SECOND)
            ep.place(placement)
            assert (ep.placement, ep.local_experts) == (placement, list(placement.seats[me.rank]))
            counts.append({style: Layer(me, ep, style).run() for style in STYLES})
        assert counts[0] == counts[2] != counts[1]
        for same_tokens in (("expert rings", "rank rings", "rank arena"), ("expert slots", "padded", "hooked")):
            assert len({tuple(counts[0][style]) for style in same_tokens}) == 1
        RoundTrip(me, ep, World(Case(tokens=(9, 0, 30), num_experts=EXPERTS + 1))).run()  # in blocks
    assert ep.placement == FIRST


def test_rows_reach_a_seat_of_their_expert_in_every_layout_before_and_after_a_change(ranks):
    ranks.run(3, every_style_in_both_placements)


def shares_of_expert_zero(me, tokens, every, shares=None):
    ids = np.where(np.arange(tokens * every) % every == 0, 0, -1)[:, None]
    with opened(me, ferry.Placement(EXPERTS, FIRST.seats, shares)) as ep:
        ep.dispatch(me.put(np.ones((len(ids), 1), np.float32)), me.put(ids))
        return [load for load, expert in zip(me.get(ep.expert_load), ep.local_experts, strict=True) if expert == 0]


@pytest.mark.one_node("the choice is made before anything is sent")
@pytest.mark.parametrize("every", [1, 2, 4, 12])
def test_replicas_share_their_experts_tokens_evenly_even_if_those_are_evenly_spaced(ranks, every):
    shares = [*itertools.chain(*ranks.run(3, shares_of_expert_zero, 400, every))]
    assert sum(shares) == 1200
    assert all(abs(share - 300) <= 6 for share in shares), shares


@pytest.mark.one_node("the choice is made before anything is sent")
def test_replicas_take_tokens_in_proportion_to_their_shares(ranks):
    shares = ranks.run(3, shares_of_expert_zero, 400, 1, [[50, 100, 1, 1], [300, 1, 2000], [1, 1, 600, 1]])
    assert [*itertools.chain(*shares)] == pytest.approx([40, 120, 800, 240], abs=4)


def route_across_a_change(me):
    with opened(me) as ep:
        layer = Layer(me, ep, "expert rings")
        got = layer.dispatch()
        rows = got.rows * me.put(layer.factors(got))[:, None]
        ep.place(SECOND)
        assert_same_bits("again", me.get(ep.dispatch(layer.inputs[0], route=got.route).rows), me.get(got.rows))
        assert_same_bits("combined", me.get(ep.combine(rows, got.route)), layer.expected())


@pytest.mark.one_spread
def test_an_earlier_route_still_leads_to_its_seats(ranks):
    ranks.run(3, route_across_a_change)


def graph_across_a_change(me):
    import torch

    with opened(me) as ep:
        layer = Layer(me, ep)
        layer.run()
        factors = torch.zeros((len(ep.local_experts), 1, 1), device=me.device)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            with pytest.raises(ferry.InvalidValue, match="cannot change during CUDA graph capture"):
                ep.place(SECOND)
            got = layer.dispatch()
            out = ep.combine(got.rows * factors, got.route)
        for placement in (FIRST, SECOND, FIRST):
            ep.place(placement)
            factors[:, 0, 0] = torch.tensor(ep.local_experts) + 1
            graph.replay()
            assert_same_bits("combined", me.get(out), layer.expected())


def test_a_graph_follows_each_new_placement(cuda_ranks):
    cuda_ranks.run(3, graph_across_a_change)


def masked_and_replaced(me):
    ep = opened(me)
    ep.place(SECOND)
    ep.mask([1])
    if me.rank == 1:
        ep.close()
        ep = opened(me.replacing(1, ep.ticket), THIRD)
    else:
        Layer(me, ep, "expert rings").run(lost=[5])  # experts 1 and 3 have other seats
        with pytest.raises(ferry.InvalidValue, match=r"leaves expert 2 only on masked ranks.* without=ep.masked"):
            ep.place(FIRST)
        assert ep.placement == SECOND
        ep.place(THIRD)
        Layer(me, ep).run(lost=[5])
        while not ep.admit():
            time.sleep(0.01)
    Layer(me, ep).run()
    ep.place(SECOND)
    Layer(me, ep).run()
    ep.close()


@pytest.mark.one_spread
def test_replicas_serve_for_a_masked_rank_and_its_replacement_joins_the_current_placement(ranks):
    ranks.run(3, masked_and_replaced)


def killed_while_placing(me, delay):
    """Rank 1 may have told only one of the others that it agrees."""
    with opened(me) as ep:
        me.barrier()
        with signal_at(time.monotonic() + delay, signal.SIGKILL if me.rank == 1 else signal.SIGWINCH):
            with blames(ferry.PeerLost, [1]):
                for placement in itertools.cycle((SECOND, FIRST)):
                    ep.place(placement)
            ep.mask([1])
        Layer(me, ep).run(lost=[2 if ep.placement == FIRST else 5])
        return ep.placement.seats


@pytest.mark.cpu
def test_survivors_of_a_death_during_a_change_agree_on_the_placement(lone_pools):
    for turn in range(4):
        first, _, last = lone_pools["4x1"].run(3, killed_while_placing, 0.01 + 0.0013 * turn, may_die={1})
        assert first == last


def mistakes(me):
    def refused(kind, words, placement):
        with blames(kind if me.rank == 1 else ferry.PeerRefused, [1], words):
            ep.place(placement if me.rank == 1 else SECOND)

    with opened(me) as ep:
        refused(ferry.InvalidType, "placement is a list; pass a ferry.Placement", [[0]])
        refused(ferry.InvalidValue, "placement is for 7 experts", ferry.Placement.blocks(7, 3))
        refused(ferry.InvalidValue, "placement is for 2 ranks, and the group has 3", ferry.Placement.blocks(6, 2))
        refused(ferry.InvalidValue, "gives rank 0 2 seats, where it has 4", ferry.Placement.blocks(6, 3))
        with blames(ferry.Mismatch, [1], "the ranks disagree on placement"):
            ep.place(ferry.Placement(EXPERTS, SECOND.seats) if me.rank == 1 else SECOND)
        with blames(ferry.Mismatch, [1], "a place"):
            ep.barrier() if me.rank == 1 else ep.place(SECOND)
            ep.check()

        x, ids = me.put(np.ones((1, 4), np.float32)), me.put(np.array([[EXPERTS]]))
        with blames(ferry.InvalidValue, [me.rank], "holds 6 for token 0; ids run from 0 to 5"):
            ep.dispatch(x, ids)
        # As many experts as the placement has seats are dealt in blocks, of 4, 4 and 3.
        in_blocks = ep.dispatch(x, ids, num_experts=11)
        assert in_blocks.host_counts == [[0] * 4, [0, 0, 3, 0], [0] * 3][me.rank]
        with blames(ferry.Mismatch, [1], "the ranks disagree on num_experts"):
            ep.dispatch(x, ids * 0, num_experts=11 if me.rank == 1 else None)
        assert ep.placement == FIRST
        Layer(me, ep).run()

    with blames(ferry.Mismatch, [1], "disagree on expert_ranks or placement"):
        opened(me, SECOND if me.rank == 1 else FIRST)
    with blames(ferry.InvalidValue, [me.rank], "placement and expert_ranks are both given"):
        opened(me, expert_ranks=[0] * EXPERTS)


@pytest.mark.one_node("arguments are checked on each rank")
def test_a_wrong_placement_is_named_and_changes_nothing(ranks):
    ranks.run(3, mistakes)
