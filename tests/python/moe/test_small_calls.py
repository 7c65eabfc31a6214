"""The short cuts that small calls take on GPUs change no result."""

import dataclasses

import pytest
import torch

import ferry
from deep_ep import Buffer
from support import internals
from support.cases import Case, RoundTrip, World, prove_usable, run_case
from support.deep_ep_v1 import NormalBatch, opened

DECODING = Case(tokens=(40, 3, 0, 17), hidden=1024, topk=8, num_experts=32, layout="padded", routing="holes")


def some_ranks_unaligned(me, case, unaligned):
    run_case(me, dataclasses.replace(case, strides="shifted" if me.rank in unaligned else "dense"))


@pytest.mark.gpu
@pytest.mark.parametrize("unaligned", [{0}, {1, 2, 3}])
@pytest.mark.parametrize(
    "changes",
    [{}, {"cast": "fp8", "scale_order": "column"}, {"hooked": True}, {"arena": frozenset({0, 3})}, {"hidden": 7168}],
    ids=["plain", "cast", "hooked", "arena", "wide"],
)
def test_fast_kernels_meet_the_general_ones(pools, changes, unaligned):
    pools["cuda"].run(4, some_ranks_unaligned, dataclasses.replace(DECODING, **changes), unaligned)


def all_rows_to_rank_0(me, layout):
    """Rank 0 has one token, so it guesses room for the rows of 32."""
    with me.exchange(8, 64, 2) as ep:
        for tokens in (30, 31, 32, 900, 31):
            trip = RoundTrip(me, ep, World(Case(tokens=(1, tokens), layout=layout, routing="one", cast="fp8")))
            got = trip.plan_and_dispatch()
            for output in (got.rows, got.scales, got.topk_weights):
                assert output.is_contiguous()
                assert (output._is_view(), output._version) == (False, 0)
            trip.combine(got.route)
            trip.dispatch(trip.world.x, route=got.route)
        ep.check()


@pytest.mark.one_spread
@pytest.mark.parametrize("layout", ["rank", "expert"])
def test_more_rows_arrive_than_a_rank_guessed(torch_ranks, layout):
    torch_ranks.run(2, all_rows_to_rank_0, layout)


def short_guesses_in_other_calls(me):
    world = World(Case(tokens=(1, 900), layout="rank"))
    inputs = [me.put(each[me.rank]) for each in (world.x, world.ids, world.weights)]
    with me.exchange(8, 64, 2) as ep:
        expected = ep.dispatch(*inputs, layout="rank", capacity=901)
        with torch.inference_mode():
            got, arrival = ep.dispatch_async(*inputs, layout="rank")
            arrival.wait()
            assert torch.equal(got.rows, expected.rows[: int(expected.used)])
            RoundTrip(me, ep, World(Case(tokens=(3, 3)))).run()
        with pytest.raises(ferry.InvalidValue if me.rank else ferry.PeerRefused, match=r"rank 1.*align"):
            ep.dispatch(*inputs, align=1 - me.rank)
        prove_usable(me, ep)
    with opened(Buffer(me.group)) as buffer:
        for asynchronous in (False, True):
            batch = NormalBatch(me, tokens=(1, 300))
            event = batch.dispatch(buffer, async_finish=asynchronous)
            if asynchronous:
                event.current_stream_wait()
            batch.combine(buffer)
            batch.verify()


@pytest.mark.sanitized_on_one_node
@pytest.mark.one_spread
def test_a_short_guess_in_deep_ep_on_another_stream_and_beside_a_refusal(torch_ranks):
    torch_ranks.run(2, short_guesses_in_other_calls)


def by_both_ways(me, options):
    """Python converts a parameter, since it is no plain tensor."""
    world = World(Case(tokens=(5, 9), hidden=256))
    x, ids, weights = (me.put(each[me.rank]) for each in (world.x, world.ids, world.weights))
    if "scales" in options:
        x, options = x.to(torch.float8_e4m3fn), options | {"scales": weights + 1}

    def outputs(wrap):
        got = ep.dispatch(wrap(x), ids, weights, **options)
        sums = ep.combine(wrap(got.rows.to(torch.bfloat16)), got.route, num_sms=4)
        by_row = got.rows, got.scales, got.topk_ids, got.topk_weights
        rows = [None if each is None else each[: int(got.used)] for each in by_row]
        return [got.host_counts, got.route.num_rows, *map(as_bytes, (*rows, got.counts, sums))]

    with me.exchange(8, 256, 2) as ep:
        converted = outputs(lambda tensor: torch.nn.Parameter(tensor, requires_grad=False))
        with internals.forbidding_addresses_from_python():
            assert outputs(lambda tensor: tensor) == converted


def as_bytes(tensor):
    return None if tensor is None else (tensor.shape, tensor.dtype, tensor.flatten().view(torch.uint8).tolist())


@pytest.mark.one_node
@pytest.mark.parametrize(
    "options",
    [{}, {"layout": "rank", "cast": "fp8", "num_sms": 2}, {"align": 4, "capacity": 80, "cast": None}, {"scales": True}],
    ids=str,
)
def test_plain_tensors_need_no_conversion_in_python(torch_ranks, options):
    torch_ranks.run(2, by_both_ways, options)


def refuses_odd_arguments(me):
    x, ids = torch.ones(2, 16, device=me.device), torch.zeros(2, 2, dtype=torch.int64, device=me.device)
    with me.exchange() as ep:
        for rows, options, words in [
            (x.bool(), {}, "x has dtype torch.bool"),
            (x.to_sparse(), {}, "x is not a plain dense tensor"),
            (x, {"layout": None}, "layout is None"),
            (x, {"cast": "fp4"}, "cast is 'fp4'"),
            (x, {"align": 1 << 70}, "align is .* far out of range"),
            (x, {"capacity": 8.0}, "capacity is 8.0"),
            (x.to(torch.float8_e4m3fn), {"scales": x[:, :1].clone().requires_grad_()}, "scales requires gradients"),
            (x, {"scale": x}, "there is no argument 'scale'"),
        ]:
            with pytest.raises(ferry.Error, match=words):
                ep.dispatch(rows, ids, **options)


@pytest.mark.one_node
def test_odd_arguments_beside_plain_tensors_are_still_refused(torch_ranks):
    torch_ranks.run(1, refuses_odd_arguments)
