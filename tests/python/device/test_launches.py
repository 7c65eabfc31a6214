"""Which kernels a call launches, and on how many SMs."""

import pytest

from support import internals
from support.cases import Case, World, assert_same_bits
from support.graphs import captured_and_replayed, runs_code_for_sm90

pytestmark = pytest.mark.gpu


def kernels_of_a_round_trip(me, world, exchange_sms=None, call_sms=None):
    case = world.case
    x, ids, weights = (me.put(each[me.rank]) for each in (world.x, world.ids, world.weights))
    rows = me.put(world.grouped(me.rank, world.expert_rows(me.rank)))
    options = {"layout": case.layout, "capacity": world.capacity, "num_sms": call_sms}
    with me.exchange(case.num_experts, case.hidden, case.topk, max_tokens=case.max_tokens, num_sms=exchange_sms) as ep:
        with captured_and_replayed() as kernels:
            out = ep.combine(rows, ep.dispatch(x, ids, weights, **options).route, num_sms=call_sms)
        ep.check()
        assert_same_bits("combined", me.get(out), world.combined(me.rank))
    return kernels


def blocks_of_decoding(me, tokens, *budgets):
    case = Case(tokens=(tokens,) * me.size, hidden=1024, layout="padded", room=0, max_tokens=tokens)
    return [each.blocks for each in kernels_of_a_round_trip(me, World(case), *budgets)]


@pytest.mark.parametrize(
    ("tokens", "exchange_sms", "call_sms", "wanted"),
    [(64, None, None, 64), (16, None, None, 32), (64, 16, None, 16), (64, None, 8, 8)],
)
def test_decoding_takes_more_sms_unless_it_has_a_budget(pools, tokens, exchange_sms, call_sms, wanted):
    blocks = min(wanted, internals.cuda_info().gpus[0].sms // 2 - 2)
    assert pools["cuda"].run(2, blocks_of_decoding, tokens, exchange_sms, call_sms) == [[blocks] * 2] * 2


def test_ranks_that_crowd_a_card_decode_on_the_usual_budget(pools):
    ranks = 3 * len(internals.cuda_info().gpus)
    assert pools["cuda"].run(ranks, blocks_of_decoding, 64) == [[16] * 2] * ranks


def takes_the_usual_ring_kernel(me, hidden):
    case = Case(tokens=(300, 40), hidden=hidden, room=0, max_tokens=0)
    (name,) = (each.name for each in kernels_of_a_round_trip(me, World(case)) if "ring_combine_kernel" in each.name)
    return "BFloat16ELb1" in name


@pytest.mark.parametrize(("hidden", "is_usual"), [(7168, True), (7169, False)])
def test_aligned_rows_take_the_short_combine_kernel_where_the_code_is_for_sm90(pools, hidden, is_usual):
    assert pools["cuda"].run(2, takes_the_usual_ring_kernel, hidden) == [is_usual and runs_code_for_sm90()] * 2
