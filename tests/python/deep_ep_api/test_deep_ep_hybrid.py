"""`deep_ep.HybridEPBuffer`, bit for bit against the documented results of DeepEP's `hybrid-ep` branch."""

import gc
import inspect
import itertools

import numpy as np
import pytest
import torch

import deep_ep
import ferry
from deep_ep.hybrid_ep_buffer import indices_to_map
from support.cases import assert_same_bits
from support.deep_ep_v2 import Routing, any_bits, distinct_ids, finish, refuses, summands, with_unused_rows
from support.ranks import nodes_of
from support.reference import BF16, FP8

pytestmark = pytest.mark.sanitized_on_one_node

RANKS, EXPERTS, HIDDEN = 3, 12, 64


def new_buffer(me, **options):
    sizes = {"hidden_dim": HIDDEN, "max_num_of_tokens_per_rank": 16, "num_local_experts": EXPERTS // RANKS}
    return deep_ep.HybridEPBuffer(group=me.group, **sizes | options)


def random_maps(seed, tokens=(13, 5, 9), experts=EXPERTS, choices=(0, 1, 3, 6)):
    """Each rank's map. Its tokens take turns at these numbers of experts."""
    rng = np.random.default_rng(seed)
    return [rng.random((count, experts)).argsort(1) < np.resize(choices, count)[:, None] for count in tokens]


class Trip:
    """One rank's part in the calls on one routing. To the reference, slot e of a token is expert e or empty."""

    def __init__(self, me, buffer, maps, pad_multiple=None, rows=None, non_blocking=False, hidden=HIDDEN, fp8=None):
        self.me, self.buffer, self.hidden, self.fp8 = me, buffer, hidden, fp8
        self.pad_multiple, self.rows_given, self.non_blocking = pad_multiple, rows, non_blocking
        self.map = np.concatenate(maps)
        experts = self.map.shape[1]
        ids = [np.where(each, np.arange(experts), -1) for each in maps]
        self.routing = Routing(ids, experts, pad_multiple or 1, rows)
        self.side, self.tokens = self.routing.sides[me.rank], len(maps[me.rank])
        self.local = slice(me.rank * experts // me.size, (me.rank + 1) * experts // me.size)
        self.rows = self.side.rows if rows is None else rows
        self.rng = np.random.default_rng(int(self.map.sum()))

    def put(self, values):
        return self.me.put(self.routing.own(self.me.rank, values)).clone()

    def same(self, name, got, expected, on_host=False):
        assert got.device == torch.device("cpu" if on_host else self.me.device), name
        assert not (on_host and self.me.on_gpu) or got.is_pinned(), name
        assert got.is_contiguous(), name
        assert not got.requires_grad, name
        assert_same_bits(name, self.me.get(got.clone()), expected)  # a storage that NumPy has seen cannot be resized

    def draw(self, weighted=True):
        """The arguments that carry values. Experts that were not chosen have probabilities too."""
        tokens = len(self.map)
        self.x = any_bits(self.rng, tokens, self.hidden, self.fp8 or BF16)
        self.scales = any_bits(self.rng, tokens, self.hidden // 128, np.float32) if self.fp8 else None
        self.probs = self.rng.standard_normal(self.map.shape, np.float32) if weighted else None
        values = {"hidden": self.x, "scaling_factor": self.scales, "probs": self.probs}
        return {name: self.put(each) for name, each in values.items() if each is not None}

    def check_values(self, received, rows, used, arrange, arrange_probs):
        sent = (self.x, arrange), (self.probs, arrange_probs), (self.scales, arrange)
        for name, got, (values, arranged) in zip(("rows", "probs", "scales"), received, sent, strict=True):
            assert (got is None) == (values is None), name
            if got is not None:
                assert len(got) == rows, name
                self.same(name, got[:used], arranged(values))

    def check_by_token(self, received):
        def arrange(values):
            return values[self.side.tokens]

        self.check_values(received, len(self.side.tokens), len(self.side.tokens), arrange, arrange)

    def check_permuted(self, received):
        self.check_values(received, self.rows, self.side.rows, self.side.expand, self.side.expand_slots)

    def dispatch(self, arguments=None):
        *self.received, self.handle = self.buffer.dispatch(**arguments or self.draw() | self.by_map())
        self.check_by_token(self.received)
        assert type(self.handle) is tuple
        _, _, _, arrived, local_map, tokens, config = self.handle
        self.check_arrivals(arrived, tokens, config, on_host=True)
        self.check_table("local_expert_routing_map", local_map, self.map[self.side.tokens, self.local])
        return self

    def dispatch_again(self, weighted=True):
        *received, _ = self.buffer.dispatch(**self.draw(weighted), handle=self.handle)
        self.check_by_token(received)
        return self

    def by_map(self):
        return {"routing_map": self.put(self.map)}

    def sizes(self):
        return {"pad_multiple": self.pad_multiple, "num_permuted_tokens": self.rows_given}

    def permute(self, arguments=None):
        arguments = self.sizes() | (arguments or self.draw() | self.by_map())
        *self.received, counts, self.handle = self.buffer.dispatch_with_permute(
            **arguments, non_blocking=self.non_blocking
        )
        self.check_permuted(self.received)
        self.check_permuted_handle(counts, self.handle)
        self.received.append(counts)
        return self

    def check_permuted_handle(self, counts, handle):
        side, on_host = self.side, not self.non_blocking
        self.same("tokens_per_expert", counts, side.padded.astype(np.int64), on_host)
        assert type(handle) is tuple
        _, _, _, arrived, _, _, places, unpadded, tokens, config, overflow = handle
        # A token whose rows here were all dropped need not arrive.
        if side.rows == side.needed:
            self.check_arrivals(arrived, tokens, config, on_host)
            self.check_table("dense_to_expert_map", places, side.places[:, self.local])
        self.same("the handle's tokens_per_expert", unpadded, side.counts)
        self.same("overflow_flag", overflow, np.array([side.rows < side.needed], np.int32))
        assert config.pad_multiple == (self.pad_multiple or 1)

    def check_arrivals(self, arrived, tokens, config, on_host):
        self.same("num_dispatched_tokens_tensor", arrived, np.array([len(self.side.tokens)], np.int32), on_host)
        assert (type(tokens), tokens) == (int, self.tokens)
        assert isinstance(config, deep_ep.HybridEpConfigInstance)
        assert (config.hidden_dim, config.num_of_experts_per_rank) == (self.hidden, self.routing.local_experts)
        assert config.token_data_type.name == ("UINT8" if self.fp8 else "UINT16")

    def check_table(self, name, table, expected):
        assert len(table) >= self.tokens * self.me.size
        self.same(name, table[: len(expected)], expected)

    def permute_again(self, weighted=True, **options):
        arguments = self.draw(weighted) | self.sizes() | options
        *received, counts, _ = self.buffer.dispatch_with_permute(**arguments, handle=self.handle)
        assert counts is None
        self.check_permuted(received)
        return self

    def combine(self, weighted=True):
        me, routing = self.me, self.routing
        rows = [summands(self.rng, len(side.tokens), self.hidden) for side in routing.sides]
        probs = [self.rng.standard_normal((len(each), routing.experts), np.float32) for each in rows]
        given = me.put(probs[me.rank]) if weighted else None
        combined = self.buffer.combine(me.put(rows[me.rank]), given, self.handle)
        nodes = nodes_of(me.size)
        self.expected = routing.sum_by_rank(rows, nodes), routing.sum_by_rank(probs, nodes) if weighted else None
        self.check_combined(*combined)
        return self

    def draw_results(self, weighted=True):
        """The arguments of a combine with unpermutation that carry values. What it must not read is NaN."""
        me, routing, rng = self.me, self.routing, self.rng
        rows = [side.with_nan_in_gaps(summands(rng, side.rows, self.hidden)) for side in routing.sides]
        probs = [side.with_nan_in_gaps(rng.standard_normal(side.rows, np.float32)) for side in routing.sides]
        combined = routing.sum_by_rank(routing.sum_on_each_rank(rows), nodes_of(me.size))
        self.expected = combined, routing.from_owners(probs) if weighted else None
        values = {"hidden": rows, "probs": probs} if weighted else {"hidden": rows}
        return {name: me.put(with_unused_rows(each[me.rank], self.rows)) for name, each in values.items()}

    def unpermute(self, arguments=None):
        arguments = arguments or self.draw_results()
        self.check_combined(*self.buffer.combine_with_unpermute(**arguments, handle=self.handle))
        return self

    def check_combined(self, combined, probs):
        expected, expected_probs = self.expected
        self.same("combined", combined, self.routing.own(self.me.rank, expected))
        assert (probs is None) == (expected_probs is None)
        if probs is not None:
            self.same("combined_probs", probs, self.routing.own(self.me.rank, expected_probs))

    def run_by_token(self):
        return self.dispatch().combine().dispatch_again()

    def run(self):
        return self.permute().unpermute().permute_again()


def by_token(me):
    buffer = new_buffer(me)
    trip = Trip(me, buffer, random_maps(1)).run_by_token().combine(weighted=False).dispatch_again(weighted=False)
    trip.dispatch(trip.draw(weighted=False) | trip.by_map())
    for maps in random_maps(2, (0, 7, 0)), random_maps(3, choices=(0,)), random_maps(4, experts=48, choices=(48, 33)):
        Trip(me, buffer, maps).run_by_token()


def test_dispatch_and_combine_carry_a_row_for_each_token_and_rank(torch_ranks):
    torch_ranks.run(RANKS, by_token)


def permuted(me):
    buffer = new_buffer(me)
    for seed, pad_multiple in enumerate((None, 0, 3, 16)):
        trip = Trip(me, buffer, random_maps(seed), pad_multiple).run().permute_again(weighted=False)
        trip.unpermute(trip.draw_results(weighted=False))
        trip.permute(trip.draw(weighted=False) | trip.by_map()).unpermute()
    few_experts = [each & (np.arange(EXPERTS) % 6 == 0) for each in random_maps(5)]
    for maps in few_experts, random_maps(6, (0, 7, 0)), random_maps(7, (0, 0, 0)), random_maps(8, choices=(0,)):
        Trip(me, buffer, maps, 4).run()
        Trip(me, buffer, maps, 4, rows=64, non_blocking=True).run()


def test_permuted_rows_are_grouped_by_expert_and_padded_with_zeros(torch_ranks):
    torch_ranks.run(RANKS, permuted)


def fp8_rows(me):
    buffer = new_buffer(me, use_fp8=True)
    for dtype in FP8, np.dtype(np.uint8):
        Trip(me, buffer, random_maps(1), hidden=256, fp8=dtype).run_by_token()
        Trip(me, buffer, random_maps(2), 4, hidden=256, fp8=dtype).run()
        Trip(me, buffer, random_maps(3), 4, rows=16, non_blocking=True, hidden=256, fp8=dtype).run()
    Trip(me, buffer, random_maps(4, experts=36, choices=(2, 35)), 4, hidden=256, fp8=FP8).run()

    trip = Trip(me, new_buffer(me), random_maps(5))
    trip.permute(trip.draw() | trip.by_map() | {"scaling_factor": me.put(np.ones((trip.tokens, 1), np.float32))})


def test_one_byte_rows_bring_their_scales_and_others_ignore_them(torch_ranks):
    torch_ranks.run(RANKS, fp8_rows)


def given_lengths(me):
    buffer = new_buffer(me)
    for maps in random_maps(1), random_maps(2, experts=36, choices=(2, 35)):
        needed = Trip(me, buffer, maps, 4).side.needed
        for spare in 0, 7:
            trip = Trip(me, buffer, maps, 4)
            trip.rows = trip.rows_given = needed + spare
            trip.run().permute_again(num_permuted_tokens=torch.tensor(trip.rows, device="cpu"))


def test_num_permuted_tokens_sets_the_length_of_the_outputs(torch_ranks):
    torch_ranks.run(RANKS, given_lengths)


def short_length(me):
    buffer = new_buffer(me)
    for maps in random_maps(1), random_maps(2, experts=36, choices=(2, 35)):
        trip = Trip(me, buffer, maps, 4).permute()
        for plan in trip.by_map(), {"handle": trip.handle}:
            good = trip.draw() | trip.sizes() | plan
            refuses(me, buffer, "dispatch_with_permute", good, {"num_permuted_tokens": 4}, "num_permuted_tokens")
        trip.run()


def test_a_blocking_call_refuses_a_short_num_permuted_tokens(torch_ranks):
    torch_ranks.run(RANKS, short_length)


def dropping(me):
    buffer = new_buffer(me)
    for tokens, pad_multiple in ((13, 5, 9), 1), ((13, 5, 9), 4), ((300, 5, 40), 8):
        maps = random_maps(1, tokens)
        maps[0][:, :4] |= maps[0][:, -4:]
        needs = sorted(side.needed for side in Trip(me, buffer, maps, pad_multiple).routing.sides)
        assert needs[0] < needs[-1]
        # Room for all ranks, for only some, for none, and for nothing.
        for rows in needs[-1], needs[0], 2 * pad_multiple, 0:
            Trip(me, buffer, maps, pad_multiple, rows, non_blocking=True).run()


def test_a_non_blocking_call_drops_the_last_rows_and_flags_only_ranks_that_lost_some(torch_ranks):
    torch_ranks.run(RANKS, dropping)


def many_experts(me):
    buffer = new_buffer(me)
    for most in 8, 9, 20, 32, 33, 48, 2:
        maps = random_maps(most, experts=48, choices=(0, 2, 1))
        maps[2][3] = np.random.default_rng(most).permutation(48) < most  # the other ranks cannot see this coming
        Trip(me, buffer, maps, 2).run()
        if most <= 32:
            Trip(me, buffer, maps, 2, rows=64, non_blocking=True).run()
    maps = random_maps(1, (0, 4, 0), experts=48, choices=(40,))
    maps[1][:, :7] = False
    Trip(me, new_buffer(me), maps).run()


def test_a_token_may_have_any_number_of_experts(torch_ranks):
    torch_ranks.run(RANKS, many_experts)


def listed_experts(me):
    buffer, rng = new_buffer(me), np.random.default_rng(1)
    for experts, topk, dtype in (EXPERTS, 4, np.int64), (EXPERTS, 1, np.int32), (48, 40, np.int64):
        ids = [distinct_ids(rng, count, topk, experts, holes=0.1) for count in (13, 5, 9)]
        maps = [(each[:, :, None] == np.arange(experts)).any(1) for each in ids]
        all_ids = np.concatenate(ids).astype(dtype)
        trip = Trip(me, buffer, maps, 2)
        for call in trip.dispatch, trip.permute:
            values = trip.draw()
            del values["probs"]
            trip.probs = np.where(trip.map, trip.probs + 1, np.float32(0))
            weights = trip.put(np.where(all_ids < 0, np.float32(7), np.take_along_axis(trip.probs, all_ids, 1)))
            call(values | {"topk_idx": trip.put(all_ids), "topk_weights": weights, "num_of_experts": experts})
        routing_map, probs = indices_to_map(trip.put(all_ids), weights, trip.tokens, experts)
        trip.same("the map", routing_map, maps[me.rank])
        trip.same("the dense weights", probs, trip.routing.own(me.rank, trip.probs))
        trip.unpermute()


def test_topk_idx_stands_in_for_a_map(torch_ranks):
    torch_ranks.run(RANKS, listed_experts)


def repeated_ids(me):
    buffer = new_buffer(me)
    hidden = torch.ones(1, HIDDEN, dtype=torch.bfloat16, device=me.device)
    weights = torch.tensor([[0.25, 0.5, torch.nan]], device=me.device)
    probs = torch.full((1, EXPERTS), 2.0, device=me.device)
    for dtype in torch.int64, torch.int16:
        ids = torch.tensor([[3, 3, -1]], dtype=dtype, device=me.device)
        assert indices_to_map(ids, weights, 1, EXPERTS)[1].tolist() == [[0, 0, 0, 0.75, *[0] * 8]]
        listed = {"hidden": hidden, "topk_idx": ids, "topk_weights": weights, "num_of_experts": EXPERTS}
        for call in buffer.dispatch, buffer.dispatch_with_permute:
            handle = call(**listed)[-1]
            for plan, (given, expected) in itertools.product((None, handle), ((None, 0.75), (probs, 2))):
                got = call(**listed, probs=given, handle=plan)[1]
                assert (got[:, 3] if got.dim() == 2 else got).tolist() == ([expected] * RANKS if me.rank == 0 else [])
    leaf = weights.clone().requires_grad_()
    indices_to_map(ids, leaf, 1, EXPERTS)[1].sum().backward()
    assert leaf.grad.tolist() == [[1, 1, 0]]


def test_the_weights_of_a_repeated_id_are_added_and_probs_wins_over_them(torch_ranks):
    torch_ranks.run(RANKS, repeated_ids)


def ragged_batches(me):
    buffer = new_buffer(me)
    trip = Trip(me, buffer, random_maps(1), 4)
    *received, trip.handle = buffer.dispatch(**trip.draw(), **trip.by_map(), num_of_tokens_per_rank=32)
    trip.check_by_token(received)
    *_, local_map, most, _, tokens = trip.handle
    assert (len(trip.handle), len(local_map), most, tokens) == (8, 32 * RANKS, 32, trip.tokens)
    trip.combine().dispatch_again()

    arguments = trip.draw() | trip.by_map() | trip.sizes()
    *received, _, trip.handle = buffer.dispatch_with_permute(**arguments, num_of_tokens_per_rank=32)
    trip.check_permuted(received)
    *_, most, config, tokens, overflow = trip.handle
    assert (len(trip.handle), most, config.max_num_of_tokens_per_rank) == (12, 32, 32)
    assert (tokens, overflow.tolist()) == (trip.tokens, [0])
    trip.unpermute().permute_again(num_of_tokens_per_rank=32)


def test_num_of_tokens_per_rank_changes_only_the_handle(torch_ranks):
    torch_ranks.run(RANKS, ragged_batches)


def trimmed_rows(me):
    buffer = new_buffer(me)
    for trip in (
        Trip(me, buffer, random_maps(1), 8, rows=128, non_blocking=True),
        Trip(me, buffer, random_maps(2), 16),
        Trip(me, buffer, random_maps(3, experts=36, choices=(2, 35)), 64),
    ):
        last = int(trip.side.places.max())
        trip.permute().unpermute({name: each[: last + 1] for name, each in trip.draw_results().items()})
        trip.rows = trip.rows_given = trip.side.rows
        trip.permute_again()
        arguments = trip.draw() | trip.sizes() | {"handle": trip.handle}
        whole = buffer.dispatch_with_permute(**arguments)
        cut = buffer.dispatch_with_permute(**arguments | {"num_permuted_tokens": last + 1})
        assert_same_bits("the rows", me.get(cut[0]), me.get(whole[0])[: last + 1])
        assert_same_bits("the probs", me.get(cut[1]), me.get(whole[1])[: last + 1])


def test_later_calls_may_leave_out_the_rows_after_the_last_in_use(torch_ranks):
    torch_ranks.run(RANKS, trimmed_rows)


def absent_values(me):
    buffer = new_buffer(me)
    trip = Trip(me, buffer, [each & (np.arange(EXPERTS) < 4) for each in random_maps(1)])
    trip.permute(trip.draw() | trip.by_map() | {"num_permuted_tokens": -1})
    rows, probs, _ = trip.dispatch().received
    _, sums = buffer.combine(rows.fill_(1), probs if len(rows) else probs.new_empty(0), trip.handle)
    own = trip.routing.own(me.rank, np.where(trip.map.any(1, keepdims=True), trip.probs, np.float32(0)))
    trip.same("combined_probs", sums, own)


def test_minus_one_is_no_length_and_a_rank_with_no_rows_may_pass_any_empty_probs(torch_ranks):
    torch_ranks.run(RANKS, absent_values)


def first_batches_differ(me):
    tokens = (64, 96, 0)
    buffer = deep_ep.HybridEPBuffer(me.group, HIDDEN, tokens[me.rank], EXPERTS // RANKS)
    assert buffer.configurer.buffer_config.max_num_of_tokens_per_rank == 96
    Trip(me, buffer, random_maps(1, tokens)).run()
    Trip(me, buffer, random_maps(2, (64, 200, 0))).run()


def test_ranks_agree_on_one_size_and_one_of_them_may_exceed_it(torch_ranks):
    torch_ranks.run(RANKS, first_batches_differ)


def growth(me):
    buffer = new_buffer(me, num_sms_dispatch_api=4, num_sms_combine_api=6, num_blocks_permute=3, use_mnnvl=False)
    assert (buffer.group, buffer.rank, buffer.group_size) == (me.group, me.rank, me.size)
    node = buffer.local_rank, buffer.num_of_hybrid_ep_ranks_per_nvlink_domain, buffer.node_rank, buffer.num_of_nodes
    assert node == (me.rank, me.size, 0, 1)

    def reported():
        config = buffer.configurer.buffer_config
        return config.hidden_dim, config.max_num_of_tokens_per_rank, config.num_of_experts_per_rank

    assert reported() == (HIDDEN, 16, EXPERTS // RANKS)
    Trip(me, buffer, random_maps(1, (400,) * RANKS, experts=21), 8, hidden=72).run_by_token().run()
    Trip(me, buffer, random_maps(2), hidden=24).run()
    assert reported() == (72, 400, 7)
    config = buffer.update_template_config(hidden_dim=32, pad_multiple=8, use_fp8=True, num_of_stages_dispatch_api=3)
    assert (config.hidden_dim, config.pad_multiple, config.token_data_type.name) == (32, 8, "UINT8")
    assert config.is_valid()
    buffer.empty_jit_cache()


def test_a_call_may_exceed_the_constructors_sizes_and_the_configurer_reports_the_largest(torch_ranks):
    torch_ranks.run(RANKS, growth)


def freed_tensors(me):
    first = new_buffer(me)
    plain = Trip(me, first, random_maps(1))
    permuting = [
        Trip(me, first, random_maps(2), 4),
        Trip(me, first, random_maps(3), 4, rows=16, non_blocking=True),
        Trip(me, first, random_maps(4, experts=36, choices=(2, 35)), 4),
    ]
    for trip in plain, *permuting:
        arguments = trip.draw() | trip.by_map()
        (trip.dispatch if trip is plain else trip.permute)(arguments)
        for tensor in (*trip.received[:2], *arguments.values()):
            tensor.fill_(1)
            tensor.untyped_storage().resize_(0)
    finish(first)
    second = new_buffer(me)
    for trip in plain, *permuting:
        trip.buffer = second
    del first
    plain.combine().dispatch_again()
    for trip in permuting:
        trip.unpermute().permute_again().unpermute()


def test_handles_outlive_their_buffer_and_the_storage_of_inputs_and_outputs(torch_ranks):
    torch_ranks.run(RANKS, freed_tensors)


def skewed(me):
    buffer, delays = new_buffer(me), np.random.default_rng(me.rank)
    for non_blocking in (False, True) * 3:
        trip = Trip(me, buffer, random_maps(1), 4, 16 if non_blocking else None, non_blocking)
        for call in trip.permute, trip.unpermute, trip.permute_again:
            me.delay(delays.exponential(1e-3) * delays.integers(2))
            call()


def test_random_delays_change_no_bit(torch_ranks):
    torch_ranks.run(RANKS, skewed)


def unusual_defaults(me):
    def with_gradients(arguments):
        return {name: tensor.detach().requires_grad_() for name, tensor in arguments.items()}

    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            buffer = new_buffer(me)
            for trip in (
                Trip(me, buffer, random_maps(1), 4),
                Trip(me, buffer, random_maps(2), 4, rows=64, non_blocking=True),
                Trip(me, buffer, random_maps(3, experts=36, choices=(2, 35)), 4),
            ):
                trip.dispatch(with_gradients(trip.draw()) | trip.by_map()).combine()
                trip.permute(with_gradients(trip.draw()) | trip.by_map()).permute_again()
                trip.unpermute(with_gradients(trip.draw_results()))
    finally:
        torch.set_default_dtype(torch.float32)


def test_default_dtype_default_device_and_gradients_change_nothing(torch_ranks):
    torch_ranks.run(RANKS, unusual_defaults)


def bad_calls(me):
    buffer = new_buffer(me)
    trip = Trip(me, buffer, random_maps(1)).dispatch()
    token_handle, by_token = trip.handle, dict(zip(("hidden", "probs"), trip.received, strict=False))
    good = trip.permute().draw() | trip.by_map()
    hidden, probs, routing_map = good.values()
    ids = routing_map[:, :2].long()
    listed = {"routing_map": None, "topk_idx": ids, "topk_weights": probs[:, :2], "num_of_experts": EXPERTS}
    for name, (bad, words) in itertools.product(
        ("dispatch", "dispatch_with_permute"),
        (
            ({"hidden": hidden[0]}, "hidden"),
            ({"routing_map": None}, "routing_map"),
            ({"routing_map": routing_map.float()}, "routing_map"),
            ({"routing_map": routing_map[1:]}, "routing_map"),
            ({"routing_map": routing_map[:, 1:]}, "routing_map"),
            ({"routing_map": None, "topk_idx": routing_map.long()}, "num_of_experts"),
            (listed | {"topk_idx": ids.float()}, "topk_idx"),
            (listed | {"topk_idx": ids[1:]}, "topk_idx"),
            (listed | {"topk_weights": probs, "probs": None}, "topk_weights"),
            ({"probs": probs[:, 1:]}, "probs"),
            ({"probs": probs.bfloat16()}, "probs"),
            ({"handle": ()}, "handle"),
            ({"num_of_tokens_per_rank": 1}, "num_of_tokens_per_rank"),
            ({"no_such_option": 1}, "no_such_option"),
        ),
    ):
        refuses(me, buffer, name, good, bad, words)
    for bad, words in (
        ({"pad_multiple": -1}, "pad_multiple"),
        ({"num_of_experts_per_rank": 1}, "num_of_experts_per_rank"),
        ({"non_blocking": True}, "num_permuted_tokens"),
        ({"use_host_meta": False, "num_permuted_tokens": 66, "pad_multiple": 4}, "num_permuted_tokens"),
    ):
        refuses(me, buffer, "dispatch_with_permute", good, bad, words)

    for name, good, other_handle in (
        ("combine", by_token | {"handle": token_handle}, trip.handle),
        ("combine_with_unpermute", trip.draw_results() | {"handle": trip.handle}, token_handle),
    ):
        for bad, words in (
            ({"handle": other_handle}, "handle"),
            ({"handle": (None,) * len(good["handle"])}, "handle"),
            ({"hidden": good["hidden"][1:], "probs": None}, "hidden"),
            ({"probs": good["probs"][1:]}, "probs"),
        ):
            refuses(me, buffer, name, good, bad, words)
    trip.run().run_by_token()


def test_a_bad_call_names_its_argument_and_rank_and_the_buffer_goes_on(torch_ranks):
    torch_ranks.run(RANKS, bad_calls)


def too_many_experts(me):
    buffer = new_buffer(me)
    maps = random_maps(1, experts=48)
    maps[1][2, :33] = True
    trip = Trip(me, buffer, maps, rows=64)

    def attempt():
        buffer.dispatch_with_permute(**trip.draw(), **trip.by_map(), **trip.sizes(), non_blocking=True)
        Trip(me, buffer, random_maps(2)).permute()  # on a GPU, the next call that waits raises the error

    with pytest.raises(ferry.Error, match="rank 1"):
        attempt()
    trip.run()


def test_a_non_blocking_call_reports_a_token_with_more_experts_than_it_takes(torch_ranks):
    torch_ranks.run(RANKS, too_many_experts)


def replays(me):
    gc.collect()  # freeing an earlier buffer would break a capture
    buffer = new_buffer(me)

    def trip_for(seed):
        return Trip(me, buffer, random_maps(seed, choices=(0, 1, 2 * seed)), 4, rows=32, non_blocking=True)

    trip = trip_for(1).run()
    sent, results = trip.draw(), trip.draw_results()
    plan = trip.by_map()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        *received, counts, handle = buffer.dispatch_with_permute(**sent, **plan, **trip.sizes(), non_blocking=True)
        combined = buffer.combine_with_unpermute(**results, handle=handle)
        *again, _, _ = buffer.dispatch_with_permute(**sent, **trip.sizes(), handle=handle)
    flags = []
    for seed in 2, 6, 1:
        trip = trip_for(seed)
        for static, fresh in (sent, trip.draw()), (plan, trip.by_map()), (results, trip.draw_results()):
            for name, tensor in static.items():
                tensor.copy_(fresh[name])
        graph.replay()
        trip.check_permuted(received)
        trip.check_permuted_handle(counts, handle)
        trip.check_combined(*combined)
        trip.check_permuted(again)
        flags.append(int(handle[-1]))
    finish(buffer)
    assert flags[1:] == [1, 0]


def test_a_graph_of_non_blocking_calls_follows_its_routing_into_overflow_and_back(cuda_ranks):
    cuda_ranks.run(RANKS, replays)


def test_signatures_spell_out_the_parameters_that_megatron_looks_for():
    for method, name in (
        (deep_ep.HybridEPBuffer.dispatch_with_permute, "fuse_permute_dispatch"),
        (deep_ep.HybridEPBuffer.combine_with_unpermute, "fuse_unpermute_combine"),
    ):
        assert name in inspect.signature(method).parameters
