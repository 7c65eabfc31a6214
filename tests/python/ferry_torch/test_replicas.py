"""Weights and gradients follow their experts, through `ferry.torch` and through `deep_ep.EPBuffer`."""

import numpy as np
import pytest
import torch

import deep_ep
import ferry
from ferry.torch.replicas import copy_to_replicas, move_experts, sum_replica_gradients
from support import internals
from support.cases import assert_same_bits
from support.deep_ep_v2 import any_bits, finish, refuses
from support.faults import blames
from support.reference import BF16, FP8

EXPERTS = 7

pytestmark = pytest.mark.one_spread


def random_placement(rng, seats_by_rank):
    spare = rng.choice([-1, 0, 0, 0, 1, 5], sum(seats_by_rank) - EXPERTS)
    shuffled = rng.permutation([*range(EXPERTS), *spare])
    return ferry.Placement(EXPERTS, np.split(shuffled, np.cumsum(seats_by_rank)[:-1]))


def moves(me, seats_by_rank):
    rng = np.random.default_rng(1)
    placement = random_placement(rng, seats_by_rank)
    weights = [any_bits(rng, EXPERTS + 1, 330, dtype) for dtype in (BF16, FP8, np.float32, np.int64)]
    with me.exchange(EXPERTS, placement=placement) as ep, internals.transfers_in_pieces():
        tensors = [me.put(each[ep.local_experts]).view(-1, 10, 33) for each in weights]
        tensors[0] = torch.nn.Parameter(tensors[0])
        for _ in range(3):
            new = random_placement(rng, seats_by_rank)
            move_experts(ep, tensors, ep.placement, new)
            ep.place(new)
            taken = np.array(ep.local_experts, int) >= 0
            for tensor, each in zip(tensors, weights, strict=True):
                assert me.get(tensor.detach())[taken].tobytes() == each[ep.local_experts][taken].tobytes()
        assert not ep.expert_load.any()


@pytest.mark.parametrize("seats_by_rank", [(4, 4, 4), (6, 0, 5)])
def test_moved_experts_keep_every_bit(torch_ranks, seats_by_rank):
    torch_ranks.run(3, moves, seats_by_rank)


def replicas(me, seats_by_rank, masked):
    rng = np.random.default_rng(2)
    with me.exchange(EXPERTS, placement=random_placement(rng, seats_by_rank)) as ep, internals.transfers_in_pieces():
        ep.mask(masked)
        if me.rank in masked:
            return
        experts = np.concatenate(ep.placement.seats).astype(int)
        owners = np.repeat(range(me.size), seats_by_rank)
        own = owners == me.rank
        alike = (experts[:, None] == experts) & (experts >= 0) & ~np.isin(owners, masked) | np.eye(len(own), dtype=bool)
        assert (alike.sum(1) > 1).any()
        values = rng.integers(-20, 20, (len(own), 300)).astype(np.float32)

        gradients = [me.put(values[own]), me.put(values[own].astype(BF16))]
        sum_replica_gradients(ep, gradients)
        assert_same_bits("sums", me.get(gradients[0]), (alike @ values)[own] + 0)
        assert_same_bits("sums", me.get(gradients[1]), ((alike @ values)[own] + 0).astype(BF16))

        weights = me.put(values[own])
        copy_to_replicas(ep, weights)
        assert_same_bits("copies", me.get(weights), values[alike.argmax(1)][own])


@pytest.mark.parametrize(("seats_by_rank", "masked"), [((5, 5, 5), []), ((8, 0, 5), []), ((5, 5, 5), [0])])
def test_replicas_get_their_first_seats_weights_and_the_sum_of_their_gradients(torch_ranks, seats_by_rank, masked):
    torch_ranks.run(3, replicas, seats_by_rank, masked)


def mistakes(me):
    old, new = ferry.Placement(3, [[0, 1], [2, 0], [1, -1]]), ferry.Placement(3, [[2, 1], [0, 0], [1, 2]])
    with me.exchange(3, placement=old) as ep:
        good = torch.full((2, 4), float(me.rank), device=me.device)

        def refused(kind, words, call, right, wrong):
            with blames(kind if me.rank == 1 or kind is ferry.Mismatch else ferry.PeerRefused, [1], words):
                call(ep, *(wrong if me.rank == 1 else right))
                ep.check()
            assert (good == me.rank).all()

        for kind, words, wrong in (
            (ferry.InvalidType, r"tensors\[1\] is a NoneType", ([good, None], old, new)),
            (ferry.InvalidValue, "first dimension must be this rank's 2 seats", (good[:1], old, new)),
            (ferry.InvalidValue, "not contiguous", (good[:, ::2], old, new)),
            (ferry.InvalidValue, r"by rank \[1, 1, 1\] seats", (good, old, ferry.Placement.blocks(3, 3))),
            (ferry.Mismatch, "Nothing was moved", (good, old, old)),
            (ferry.Mismatch, "Nothing was moved", ([good, good.clone()], old, new)),
        ):
            refused(kind, words, move_experts, (good, old, new), wrong)
        refused(ferry.InvalidType, "has dtype torch.int32", sum_replica_gradients, [good.clone()], [good.int()])
        ep.mask([1])
        if me.rank != 1:
            with blames(ferry.InvalidValue, [me.rank], "expert 2 only on masked ranks"):
                move_experts(ep, good, old, new)


@pytest.mark.one_node("arguments are checked on each rank")
def test_a_mistake_is_named_on_every_rank_and_moves_nothing(torch_ranks):
    torch_ranks.run(3, mistakes)


LOCAL, SLOTS, WIDTH = 3, 4, 96


def redundant_experts(me):
    plan = deep_ep.BufferAllocator()
    spare_weights = [plan.allocate((SLOTS, 2, WIDTH), torch.uint8), plan.allocate((SLOTS, WIDTH), torch.bfloat16)]
    spare_grads = plan.allocate((SLOTS, WIDTH), torch.float32)
    assert spare_grads.is_meta
    assert (plan.num_bytes, plan.materialized) == (2 << 20, False)
    buffer = deep_ep.EPBuffer(me.group, 2 << 20, lb_allocation_plan_or_num_bytes=plan, explicitly_destroy=True)
    assert (spare_grads.device, plan.materialized) == (torch.device(me.device), True)
    assert buffer.lb_get_theoretical_num_sms() > 0

    node_ranks = buffer.num_nvlink_ranks
    node, place = divmod(me.rank, node_ranks)
    rng = np.random.default_rng(node)
    own = slice(place * LOCAL, (place + 1) * LOCAL)
    for previous in (lambda: None, buffer.capture):
        mapping = rng.integers(-1, node_ranks * LOCAL, (node_ranks, SLOTS)).astype(np.int32)
        mapping[0, :3] = mapping[1, 0], -1, mapping[1, 0]
        weights = any_bits(rng, node_ranks * LOCAL, WIDTH, BF16)
        before = [me.get(each).copy() for each in spare_weights]
        arguments = spare_weights, [me.put(weights[own])] * 2, me.put(mapping)
        buffer.lb_prefetch_weights(*arguments, previous_event=previous()).current_stream_wait()
        for spares, expected in zip(spare_weights, before, strict=True):
            taken = mapping[place] >= 0
            expected[taken] = weights[mapping[place][taken]].view(expected.dtype).reshape(-1, *expected.shape[1:])
            assert me.get(spares).tobytes() == expected.tobytes()

        terms = rng.integers(1, 99, (node_ranks, SLOTS, WIDTH)).astype(np.float32)
        terms[mapping < 0] = np.nan
        sums = rng.integers(1, 99, (node_ranks * LOCAL, WIDTH)).astype(np.float32)
        grads, on_device = me.put(sums[own]), me.put(mapping)
        spare_grads.copy_(me.put(terms[place]))
        buffer.lb_reduce_grads(spare_grads, grads, on_device, 0, previous()).wait()
        np.add.at(sums, mapping[mapping >= 0], terms[mapping >= 0])
        assert_same_bits("sums", me.get(grads), sums[own])
        assert me.get(spare_grads).tobytes() == terms[place].tobytes()

    good = {"redundant_expert_grads": spare_grads, "expert_grads": grads, "redundancy_mapping": on_device}
    for bad, words in (
        ({"expert_grads": grads[:, :8].contiguous()}, "384 bytes of torch.float32 an expert, and expert_grads 32"),
        ({"expert_grads": None}, "expert_grads is a NoneType"),
        ({"redundancy_mapping": on_device[:1]}, rf"must be \[{node_ranks} ranks a node, spare slots\]"),
        ({"redundancy_mapping": on_device.cpu() + 99}, "has an id out of range"),
    ):
        refuses(me, buffer, "lb_reduce_grads", good, bad, words)
    if me.on_gpu:
        with pytest.raises(ferry.InvalidValue, match="ids run from 0"):  # noqa: PT012 - either line may raise
            buffer.lb_reduce_grads(spare_grads, grads, on_device + 99).wait()
            finish(buffer)
    buffer.destroy()


def test_ep_buffer_fills_spare_slots_and_adds_their_gradients_back_within_each_node(torch_ranks):
    torch_ranks.run(4, redundant_experts)
