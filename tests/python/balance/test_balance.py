"""Placements, the balancer, and the gathering of loads."""

import itertools
import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ferry
from ferry import Placement
from ferry.balance import gather_loads, load_placements, moves, plan, save_placements
from ferry.balance.water_filling import water_fill
from support.loads import FAMILIES, skewed_loads


def peak(placement, loads):
    return placement.rank_loads(loads).max() * placement.ranks / np.sum(loads)


def sizes(placement):
    return [len(row) for row in placement.seats]


def has_colocated_replicas(placement):
    return any(row.count(expert) > 1 for row in placement.seats for expert in row if expert >= 0)


class TestPlacement:
    def test_is_a_value(self):
        placement = Placement(np.int64(3), np.array([[0, 1], [2, -1]]))
        assert placement.seats == ((0, 1), (2, -1))
        assert {placement, pickle.loads(pickle.dumps(placement))} == {Placement(3, [[0, 1], [2, -1]])}
        with pytest.raises(AttributeError):
            placement.num_experts = 4

    def test_blocks(self):
        assert Placement.blocks(5, 3, spare=1).seats == ((0, 1, -1), (2, 3, -1), (4, -1))
        assert Placement.blocks(1, 2).seats == ((0,), ())

    def test_replicas_share_a_load(self):
        assert Placement(3, [[0, 1, -1], [0, 0, 2], []]).rank_loads([9, 1, 2]).tolist() == [4, 8, 0]
        assert Placement(2, [[0, 1], [0]], [[1, 7], [2]]).rank_loads([9, 1]).tolist() == [4, 6]

    @pytest.mark.parametrize(
        ("shares", "words"),
        [([[1], [1]], "not shaped like seats"), ([[0, 1], [1]], "a share is 0"), ([[4096, 9], [1]], "add up to 4097")],
    )
    def test_bad_shares(self, shares, words):
        with pytest.raises(ferry.InvalidValue, match=words):
            Placement(2, [[0, 1], [0]], shares)

    @pytest.mark.parametrize(
        ("experts", "seats", "error", "words"),
        [
            (3, [[0], [2]], ferry.InvalidValue, "expert 1 has no seat"),
            (2, [[0], [1, 2]], ferry.InvalidValue, r"seats\[1\] holds expert 2"),
            (1, [[0, -2]], ferry.InvalidValue, "holds expert -2"),
            (1, [[0]] * 257, ferry.InvalidValue, "257 ranks"),
            (1, [[0] * 4097], ferry.InvalidValue, "4097 seats"),
            (0, [[]], ferry.InvalidValue, "num_experts is 0"),
            (2, [0, 1], ferry.InvalidType, r"seats\[0\] is 0"),
            (1, [[0.0]], ferry.InvalidType, "pass an integer"),
            (1, None, ferry.InvalidType, "seats is None"),
        ],
    )
    def test_bad_seats(self, experts, seats, error, words):
        with pytest.raises(error, match=words):
            Placement(experts, seats)

    def test_files(self, tmp_path):
        path, layers = tmp_path / "placement.json", [Placement(1, [[0], [0]], [[1], [3]]), Placement(2, [[1, 0], [1]])]
        layers[1].save(path)
        assert Placement.load(path) == layers[1]
        assert json.loads(path.read_text()) == {
            "format": "ferry-placement",
            "version": 1,
            "layers": [{"num_experts": 2, "seats": [[1, 0], [1]]}],
        }
        save_placements(path, layers)
        assert load_placements(path) == [Placement.load(path, layer) for layer in (0, 1)] == layers
        with pytest.raises(ferry.InvalidValue, match="holds 2 layers"):
            Placement.load(path)

    @pytest.mark.parametrize(
        ("old", "new", "words"),
        [
            ('"version": 1', '"version": 2', "of version 2, and this Ferry reads up to 1; upgrade"),
            ('"version": 1,', "", 'None for its "version"'),
            ("ferry-placement", "other", "not a placement file"),
            ("]}\n", "", "nor JSON"),
            ("[1]", "[0]", "layer 0: expert 1 has no seat"),
        ],
    )
    def test_bad_files(self, tmp_path, old, new, words):
        path = tmp_path / "placement.json"
        Placement.blocks(2, 2).save(path)
        path.write_text(path.read_text().replace(old, new))
        with pytest.raises(ferry.InvalidValue, match=words):
            Placement.load(path)

    def test_a_failed_write_leaves_the_old_file(self, tmp_path, monkeypatch):
        def full(_):
            raise OSError(28, "No space left on device")

        path = tmp_path / "placement.json"
        Placement.blocks(2, 2).save(path)
        monkeypatch.setattr("os.fsync", full)
        with pytest.raises(ferry.InvalidValue, match="No space left"):
            Placement.blocks(4, 2).save(path)
        assert list(tmp_path.iterdir()) == [path]
        assert Placement.load(path) == Placement.blocks(2, 2)


def greedy(loads, ranks, spare):
    """The textbook way: split the heaviest replica, then give the heaviest to the idlest rank with room."""
    replicas, rows, totals = np.ones(len(loads), int), [[] for _ in range(ranks)], np.zeros(ranks)
    for _ in range(spare):
        replicas[(loads / replicas).argmax()] += 1
    for expert in sorted(np.repeat(np.arange(len(loads)), replicas), key=lambda each: -loads[each] / replicas[each]):
        rows[rank := totals.argmin()].append(expert)
        totals[rank] += np.inf if len(rows[rank]) * ranks == len(loads) + spare else loads[expert] / replicas[expert]
    return Placement(len(loads), rows)


class TestPlan:
    @pytest.mark.parametrize("family", FAMILIES)
    def test_skewed_loads_end_within_five_percent(self, family):
        for seed in range(8):
            loads = skewed_loads(family, seed)
            placement = plan(loads, 32, spare=32)
            assert sizes(placement) == [9] * 32
            assert not has_colocated_replicas(placement)
            assert peak(placement, loads) <= min(1.05, peak(greedy(loads, 32, 32), loads))

    @pytest.mark.parametrize(("hot", "times"), [(21, 6), (20, 10), (39, 10), (41, 30)])
    def test_equally_hot_experts_get_unequal_numbers_of_replicas(self, hot, times):
        loads = np.array([times] * hot + [1] * (256 - hot))
        assert peak(plan(loads, 32, 32, equal_shares=True), loads) < 1.05 < peak(greedy(loads, 32, 32), loads)

    @pytest.mark.parametrize(("hot", "cold"), [(25, 0), (25, 0.1), (13, 0.03), (60, 0)])
    def test_where_equal_shares_cannot_balance_unequal_ones_do(self, hot, cold):
        loads = np.array([1] * hot + [cold] * (256 - hot))
        equal = plan(loads, 32, 32, equal_shares=True)
        assert equal == Placement(256, equal.seats)
        fresh, moved = plan(loads, 32, 32), plan(loads, current=equal)
        assert peak(moved, loads) == pytest.approx(peak(fresh, loads))
        assert peak(fresh, loads) < 1.02 < 1.05 < peak(equal, loads)
        assert moves(equal, moved) < moves(equal, fresh)
        assert plan(loads, current=moved) == moved

    @settings(max_examples=100)
    @given(st.lists(st.integers(0, 1000), min_size=1, max_size=40), st.integers(1, 8))
    def test_a_spare_seat_for_all_ranks_but_one_balances_any_loads(self, loads, ranks):
        loads = np.array([*loads, 1.0])
        assert peak(water_fill(loads, [-(-(len(loads) + ranks - 1) // ranks)] * ranks), loads) < 1.01

    def test_an_expert_with_all_the_load_is_on_each_rank_once(self):
        placement = plan([1] + [0] * 255, 32, spare=32)
        assert [row.count(0) for row in placement.seats] == [1] * 32

    def test_a_seat_stays_empty_where_a_replica_would_do_harm(self):
        assert sorted(plan([1, 1], seats=[2, 1]).seats) == [(0, -1), (1,)]

    def test_two_replicas_share_a_rank_where_that_helps(self):
        loads = [9, 1, 1, 1]
        placement = plan(loads, seats=[2, 4])
        assert placement.rank_loads(loads).tolist() == [6, 6]
        assert has_colocated_replicas(placement)

    def test_seats_that_do_not_divide(self):
        assert sizes(plan(range(10), 4, spare=1)) == [3, 3, 3, 2]

    def test_the_largest_size(self):
        loads = skewed_loads("zipf", 0, 3900)
        assert peak(plan(loads, 72, spare=196), loads) < 1.001

    def test_no_load_counts_as_even_load(self):
        assert plan([0] * 6, 3).rank_loads([1] * 6).tolist() == [2, 2, 2]

    @settings(max_examples=120)
    @given(st.lists(st.integers(0, 1000), min_size=1, max_size=12), st.integers(1, 5), st.integers(0, 2))
    def test_is_repeatable_and_never_behind_the_greedy_way(self, loads, ranks, more):
        loads = np.array([*loads, 1])
        spare = -len(loads) % ranks + more * ranks
        placement = plan(loads, ranks, spare)
        assert placement == plan(loads.tolist(), seats=sizes(placement))
        assert peak(placement, loads) <= peak(greedy(loads, ranks, spare), loads) + 1e-8

    @settings(max_examples=80)
    @given(st.data(), st.lists(st.integers(0, 5), min_size=1, max_size=5).filter(any))
    def test_from_any_placement_the_seats_and_the_balance_are_kept(self, data, seats):
        experts = data.draw(st.integers(1, sum(seats)))
        extra = [data.draw(st.integers(-1, experts - 1)) for _ in range(sum(seats) - experts)]
        order = iter(data.draw(st.permutations([*range(experts), *extra])))
        current = Placement(experts, [list(itertools.islice(order, size)) for size in seats])
        loads = [data.draw(st.integers(1, 100)) for _ in range(experts)]
        placement, fresh = plan(loads, current=current, tolerance=0), plan(loads, seats=seats)
        assert sizes(placement) == seats
        assert peak(placement, loads) <= peak(fresh, loads) + 1e-8
        assert moves(current, placement) <= moves(current, fresh)
        assert plan(loads, current=placement) == placement
        for old, new in zip(current.seats, placement.seats, strict=True):
            assert {a for a, b in zip(old, new, strict=True) if a == b} == set(old) & set(new)

    def test_ranks_keep_their_order_where_matching_them_would_move_more(self):
        loads, current = [2, 2, 2, 3, 1], Placement(5, [[1, 3, 0], [0, 4], [2, 0, 1]])
        assert moves(current, plan(loads, current=current)) <= moves(current, plan(loads, seats=[3, 2, 3])) == 3

    def test_a_drift_moves_few_experts(self):
        loads = skewed_loads("log-normal", 0)
        current = plan(loads, 32, 32)
        later = loads * np.random.default_rng(0).lognormal(0, 0.1, 256)
        placement = plan(later, current=current)
        assert peak(current, later) > 1.05
        assert peak(placement, later) < 1.01
        assert moves(current, placement) < 60 < 200 < moves(current, plan(later, 32, 32))

    @pytest.mark.parametrize(
        ("loads", "options", "error", "words"),
        [
            ([1, -1], {"ranks": 2}, ferry.InvalidValue, r"loads\[1\] is -1"),
            ([np.nan], {"ranks": 2}, ferry.InvalidValue, r"loads\[0\] is nan"),
            ([[1, 2]], {"ranks": 2}, ferry.InvalidValue, "pass one layer"),
            ([], {"ranks": 2}, ferry.InvalidValue, "pass one layer"),
            (["1"], {"ranks": 2}, ferry.InvalidType, "plain numbers"),
            ([1], {}, ferry.InvalidValue, "ranks is missing"),
            ([1], {"ranks": 257}, ferry.InvalidValue, "use 1 to 256"),
            ([1], {"ranks": 2, "spare": 4096}, ferry.InvalidValue, "use 0 to 4095"),
            ([1], {"ranks": 2, "spare": 1, "seats": 1}, ferry.InvalidValue, "pass one of them"),
            ([1, 1, 1], {"ranks": 2, "seats": 1}, ferry.InvalidValue, "2 in all, for 3 experts"),
            ([1], {"ranks": 3, "seats": [1, 1]}, ferry.InvalidValue, "seats has 2"),
            ([1], {"current": Placement.blocks(2, 2)}, ferry.InvalidValue, "current has 2 experts"),
            ([1, 1], {"current": Placement.blocks(2, 2), "spare": 2}, ferry.InvalidValue, "must keep its number"),
            ([1], {"current": [[0]]}, ferry.InvalidType, "pass a ferry.Placement"),
            ([1], {"ranks": 1, "tolerance": -1}, ferry.InvalidValue, "from 0 to 1"),
        ],
    )
    def test_bad_arguments(self, loads, options, error, words):
        with pytest.raises(error, match=words):
            plan(loads, **options)


def send(me, ep, ids):
    ep.dispatch(me.put(np.ones((len(ids), 16), np.float32)), me.put(ids))


def gathers_and_balances(me, experts):
    ids = np.array([[0, token % experts] for token in range(60)])
    expected = (me.size * np.bincount(ids.ravel(), minlength=experts)).tolist()
    with me.exchange(experts, placement=Placement.blocks(experts, me.size, spare=1)) as ep:
        send(me, ep, ids)
        assert gather_loads(ep).tolist() == expected
        loads = gather_loads(ep, reset=True)
        assert loads.tolist() == expected
        ep.place(plan(loads, current=ep.placement))
        send(me, ep, ids)
        assert gather_loads(ep).tolist() == expected
        assert abs(int(ep.expert_load.sum()) - 120) <= 6


@pytest.mark.one_node("it only makes ordinary dispatches")
@pytest.mark.parametrize("experts", [3, 7, 4093])
def test_gathered_loads_lead_to_an_even_exchange(ranks, experts):
    ranks.run(3, gathers_and_balances, experts)


def gathers_with(me, placement):
    with me.exchange(placement.num_experts, placement=placement) as ep:
        send(me, ep, np.array([[0, 0], [0, 1]]))
        return gather_loads(ep).tolist()[:2]


@pytest.mark.one_node("it only makes ordinary dispatches")
@pytest.mark.parametrize("placement", [Placement(2, [[0], [1], [0]]), Placement(3, [[0, 1], [], [2, 0]])])
def test_gathering_with_about_as_many_seats_as_ranks(ranks, placement):
    assert ranks.run(3, gathers_with, placement) == [[9, 3]] * 3


def gathers_without_a_rank(me):
    with me.exchange(6) as ep:
        send(me, ep, np.array([[0, 2], [0, 5]]))
        ep.check()
        ep.mask([1])
        return me.rank == 1 or gather_loads(ep).tolist()


@pytest.mark.one_node("it only makes ordinary dispatches")
def test_a_masked_rank_is_left_out(ranks):
    assert ranks.run(3, gathers_without_a_rank)[::2] == [[6, 0, 0, 0, 0, 3]] * 2
