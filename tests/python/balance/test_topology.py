"""Plans that leave ranks out, keep expert groups within nodes, or fill every seat."""

import itertools

import numpy as np
import pytest

import ferry
from ferry import Placement
from ferry.balance import gather_loads, moves, plan
from support.loads import FAMILIES, skewed_loads


def peak(placement, loads, ranks=None):
    return placement.rank_loads(loads).max() * (ranks or placement.ranks) / np.sum(loads)


def experts_on(placement, ranks):
    return {expert for rank in ranks for expert in placement.seats[rank]} - {-1}


def nodes_of_groups(placement, nodes, groups):
    found = [set() for _ in range(groups)]
    for rank, node in enumerate(nodes):
        for expert in experts_on(placement, [rank]):
            found[expert * groups // placement.num_experts].add(node)
    assert all(len(each) == 1 for each in found), found
    return [each.pop() for each in found]


def any_placement(rng, experts, sizes):
    held = iter(rng.permutation([*range(experts), *rng.integers(-1, experts, sum(sizes) - experts)]))
    seats = [list(itertools.islice(held, size)) for size in sizes]
    return Placement(experts, seats, [rng.integers(1, rng.choice([2, 50]), size) for size in sizes])


@pytest.mark.parametrize("equal_shares", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
def test_from_any_placement_on_any_nodes(grouped, equal_shares):
    rng, planned = np.random.default_rng([grouped, equal_shares]), 0
    while planned < 40:
        ranks, groups, group_size = rng.integers(1, 8), rng.integers(3, 6), rng.integers(1, 4)
        sizes, nodes = rng.integers(0, 6, ranks).tolist(), rng.integers(-1, 3, ranks).tolist()
        without = np.flatnonzero(rng.random(ranks) < 0.15)
        usable = [rank for rank in range(ranks) if nodes[rank] >= 0 and rank not in without]
        if sum(sum(sizes[rank] for rank in usable if nodes[rank] == n) // group_size for n in range(3)) < groups:
            continue
        planned += 1
        experts = groups * group_size
        loads = rng.integers(0, 10, experts) ** 3 * (rng.random(experts) < rng.choice([0, 0.3, 1, 1]))
        options = {"without": without, "nodes": nodes, "groups": groups if grouped else None}
        options["equal_shares"] = equal_shares
        current = any_placement(rng, experts, sizes)
        fresh, new = plan(loads, seats=sizes, **options), plan(loads, current=current, tolerance=0, **options)
        for placement in (fresh, new):
            assert [len(row) for row in placement.seats] == sizes
            assert not experts_on(placement, set(range(ranks)) - set(usable))
            busy = set(nodes_of_groups(placement, nodes, groups)) if grouped else set(nodes)
            if equal_shares:
                assert placement == Placement(experts, placement.seats)
                assert all(-1 not in placement.seats[rank] for rank in usable if nodes[rank] in busy)
            assert plan(loads, current=placement, **options) == placement
        assert new.rank_loads(loads).max() <= fresh.rank_loads(loads).max() * (1 + 1e-8)
        for old_row, new_row in zip(current.seats, new.seats, strict=True):
            stayed = {old for old, now in zip(old_row, new_row, strict=True) if old == now}
            assert stayed - {-1} == set(old_row) & set(new_row) - {-1}


class TestWithout:
    @pytest.mark.parametrize("family", FAMILIES)
    def test_the_survivors_are_balanced_with_few_moves(self, family):
        loads = skewed_loads(family, 0)
        current = plan(loads, 32, 64, equal_shares=True)
        new, fresh = plan(loads, current=current, without=5), plan(loads, 32, 64, without=[5])
        assert new.seats[5] == fresh.seats[5] == (-1,) * 10
        assert peak(new, loads, 31) < 1.01
        assert moves(current, new) < moves(current, fresh) / 3

    @pytest.mark.parametrize("loads", [[0] * 8, [9, 8, 7, 6, 5, 4, 3, 2]])
    def test_with_a_wide_tolerance_only_the_lost_experts_move(self, loads):
        current = Placement.blocks(8, 4, spare=1)
        assert moves(current, plan(loads, current=current, without=[1], tolerance=1)) == 2

    def test_the_replica_that_is_needed_least_gives_up_its_seat(self):
        current = Placement(5, [[0, 1, 2], [0, 1, 3], [4, 4, 4]])
        new = plan([50, 2, 1, 1, 1], current=current, without=[2], tolerance=0.1)
        assert [row[0] for row in new.seats] == [0, 0, -1]
        assert moves(current, new) == 1

    def test_a_rank_that_returns_takes_experts_again(self):
        loads = [1] * 6
        assert peak(plan(loads, current=plan(loads, 3, 3, without=[0])), loads) == pytest.approx(1)


class TestGroups:
    def test_heavy_groups_are_paired_with_light_ones(self):
        loads, nodes = np.repeat([8, 7, 1, 2], 2), [1, 0, 0, 1]
        placement = plan(loads, 4, nodes=nodes, groups=4)
        first, second, third, fourth = nodes_of_groups(placement, nodes, 4)
        assert first == third != second == fourth
        assert peak(placement, loads) == 1

    def test_a_larger_node_takes_more_load(self):
        loads, nodes = np.repeat([5, 1, 1, 1], 3), [0, 7, 0, 0]
        placement = plan(loads, seats=[6] * 4, nodes=nodes, groups=4)
        assert sorted(nodes_of_groups(placement, nodes, 4)) == [0, 0, 7, 7]
        assert peak(placement, loads) == pytest.approx(1)

    def test_a_number_of_nodes_means_consecutive_ranks(self):
        loads = skewed_loads("gamma", 0, 32)
        assert plan(loads, 4, 4, nodes=2, groups=4) == plan(loads, 4, 4, nodes=[0, 0, 1, 1], groups=4)

    @pytest.mark.parametrize("family", FAMILIES)
    def test_the_busiest_rank_is_near_the_mean_of_the_best_pair_of_groups(self, family):
        loads, nodes = skewed_loads(family, 1), np.arange(32) % 4
        placement = plan(loads, 32, 32, nodes=nodes, groups=8)
        nodes_of_groups(placement, nodes, 8)
        by_group = np.sort(loads.reshape(8, -1).sum(1))
        assert placement.rank_loads(loads).max() < 1.03 * (by_group + by_group[::-1]).max() / 8

    def test_a_drift_leaves_the_groups_on_their_nodes(self):
        loads, options = skewed_loads("log-normal", 0), {"nodes": np.arange(32) // 8, "groups": 8}
        current = plan(loads, 32, 32, **options)
        later = loads * np.random.default_rng(0).lognormal(0, 0.1, 256)
        new, fresh = plan(later, current=current, tolerance=0.03, **options), plan(later, 32, 32, **options)
        assert nodes_of_groups(new, **options) == nodes_of_groups(current, **options)
        assert peak(new, later) <= 1.03 * peak(fresh, later) < peak(current, later)
        assert moves(current, new) < 30

    def test_only_the_groups_of_a_lost_node_change_nodes(self):
        loads, nodes = np.ones(24), [0, 0, 1, 1, 2, 2]
        current = Placement.blocks(24, 6, spare=2)
        new = plan(loads, current=current, nodes=[0, 0, -1, -1, 1, 1], groups=6)
        assert nodes_of_groups(new, nodes, 6) == [0, 0, 0, 2, 2, 2]
        assert moves(current, new) == 8

    def test_equal_shares_leave_no_node_idle(self):
        rng = np.random.default_rng(0)
        for _ in range(100):
            loads, options = rng.integers(1, 20, 6) ** 2 * (rng.random(6) < 0.3), {"nodes": 4, "groups": 6}
            fresh = plan(loads, 12, seats=1, equal_shares=True, **options)
            new = plan(rng.permutation(loads), current=fresh, equal_shares=True, **options)
            assert -1 not in np.ravel([fresh.seats, new.seats])

    def test_a_node_that_returns_has_its_seats_filled(self):
        current = plan([1] * 4, 2, seats=4, nodes=[0, -1], groups=2)
        new = plan([0] * 4, current=current, nodes=2, groups=2, equal_shares=True)
        assert sorted(map(set, new.seats), key=min) == [{0, 1}, {2, 3}]

    def test_the_nodes_share_the_limit_on_shares(self):
        loads = np.tile([1] * 7 + [0] * 57, 4)
        placement = plan(loads, 32, 32, nodes=4, groups=4)
        assert all(max(map(max, placement.shares[first : first + 8])) > 1 for first in range(0, 32, 8))
        assert peak(placement, loads) < 1.02


def test_equal_shares_fill_a_seat_at_no_cost():
    placement = plan([1, 1], seats=[2, 1], equal_shares=True)
    assert placement.seats in (((0, 0), (1,)), ((1, 1), (0,)))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"without": [4]}, ferry.InvalidValue, "a rank in without is 4; use 0 to 3"),
        ({"without": [False, True, False, False]}, ferry.InvalidValue, "looks like a mask"),
        ({"without": "1"}, ferry.InvalidType, "an entry of without is '1'"),
        ({"without": [0, 2]}, ferry.InvalidValue, r"without ranks \[0, 2\], 6 seats are left for 8 experts"),
        ({"nodes": [-1] * 4}, ferry.InvalidValue, "0 seats are left"),
        ({"nodes": [0, 1]}, ferry.InvalidValue, "nodes has 2 entries, for 4 ranks"),
        ({"nodes": [0, 0, 1, -2]}, ferry.InvalidValue, "a node in nodes is -2"),
        ({"nodes": 3}, ferry.InvalidValue, "does not divide 4 ranks"),
        ({"groups": 2}, ferry.InvalidValue, "pass nodes too"),
        ({"groups": 0, "nodes": 2}, ferry.InvalidValue, "groups is 0"),
        ({"groups": 3, "nodes": 2}, ferry.InvalidValue, "does not divide 8 experts"),
        ({"groups": 2, "nodes": 4}, ferry.InvalidValue, "would be idle; leave groups out"),
        ({"groups": 2, "nodes": 2, "without": 0}, ferry.InvalidValue, r"\[3, 6\] seats hold only 1 whole groups"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        plan([1] * 8, 4, 4, **options)


def sums_of_all_experts(me, ep):
    """Each token chooses all six experts, and expert n multiplies by n + 1."""
    got = ep.dispatch(me.put(np.ones((4, 16), np.float32)), me.put(np.tile(np.arange(6), (4, 1))), layout="expert")
    factors = np.repeat(np.float32(ep.local_experts) + 1, me.get(got.counts))
    return set(me.get(ep.combine(got.rows * me.put(factors)[:, None], got.route)).ravel().tolist())


def rehosts(me, by_nodes):
    with me.exchange(6, topk=6, placement=Placement.blocks(6, 3, spare=1)) as ep:
        sums = [sums_of_all_experts(me, ep)]
        loads = gather_loads(ep)
        ep.mask([1])
        if me.rank == 1:
            return None
        sums.append(sums_of_all_experts(me, ep))
        options = {"nodes": ep.network.nodes, "groups": 6} if by_nodes else {"without": ep.masked}
        ep.place(plan(loads, current=ep.placement, **options))
        return [*sums, sums_of_all_experts(me, ep)]


@pytest.mark.one_spread
@pytest.mark.parametrize("by_nodes", [False, True])
def test_the_survivors_of_a_mask_host_every_expert(ranks, by_nodes):
    assert ranks.run(3, rehosts, by_nodes)[::2] == [[{21}, {21 - 3 - 4}, {21}]] * 2


def leaves(me):
    import torch

    from ferry.torch import move_experts

    with me.exchange(6, topk=6, placement=Placement.blocks(6, 3, spare=1)) as ep:
        weights = torch.tensor(ep.local_experts, device=me.device)
        new = plan([1] * 6, current=ep.placement, without=1)
        move_experts(ep, weights, ep.placement, new)
        ep.place(new)
        ep.mask(1)
        return me.rank == 1 or (weights.tolist() == ep.local_experts and sums_of_all_experts(me, ep) == {21})


@pytest.mark.one_node("it only makes ordinary dispatches")
def test_a_rank_hands_over_its_weights_and_leaves(ranks):
    assert all(ranks.run(3, leaves))
