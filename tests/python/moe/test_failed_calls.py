"""What a call that fails leaves behind: its error, its own reason, and its inputs as they were."""

import time

import numpy as np
import pytest

import ferry
from support.cases import Case, RoundTrip, World, prove_usable
from support.faults import blames, fails_by_check
from support.ranks import trials


def ones(me, *shape):
    return me.put(np.ones(shape, np.float32))


def ids_of(me, *values):
    return me.put(np.array([values] * 3))


def refused_combine(me, layout, hooked):
    with me.exchange(max_tokens=128 if hooked or layout == "padded" else 0) as ep:
        got = ep.dispatch(ones(me, 3, 16), ids_of(me, 0, 7), layout=layout)
        rows, residual = ones(me, *got.rows.shape), 10 * ones(me, 3, 16)

        def add_to_residual(**options):
            call = ep.combine_with_hook if hooked else ep.combine
            result = call(rows, got.route, bias=residual, out=residual, **options)
            return result[1]() if hooked else result

        with fails_by_check(ep, ferry.InvalidValue if me.rank == 1 else ferry.PeerRefused, "num_sms"):
            add_to_residual(num_sms=-1 if me.rank == 1 else None)
            add_to_residual()  # on a GPU this one is skipped, if it is queued at all
        assert (me.get(residual) == 10).all()
        add_to_residual()
        assert (me.get(residual) == 12).all()


@pytest.mark.parametrize(("layout", "hooked"), [("expert", False), ("rank", True), ("padded", False), ("padded", True)])
def test_a_combine_that_no_rank_made_leaves_a_bias_that_is_its_output(ranks, layout, hooked):
    ranks.run(2, refused_combine, layout, hooked)


def bad_send(me, ep):
    return ep.dispatch_with_hook(ones(me, 3, 16), ids_of(me, 0, 99 if me.rank == 1 else 7), layout="padded")[1]


def blames_the_bad_id(me):
    return blames(ferry.InvalidValue if me.rank == 1 else ferry.PeerRefused, [1], "topk_ids holds 99")


def hooks_that_never_run(me):
    with me.exchange() as ep:
        hook = bad_send(me, ep)
        with blames_the_bad_id(me):
            ep.check()
        prove_usable(me, ep)
        for _ in range(2):
            with blames_the_bad_id(me):
                hook()
    for keeps_hook in (True, False):
        ep = me.exchange()
        hook = [bad_send(me, ep)][: int(keeps_hook)]
        with blames_the_bad_id(me):
            ep.close()


def test_check_and_close_find_the_error_of_a_call_whose_hook_has_not_run(ranks):
    ranks.run(2, hooks_that_never_run)


def hook_after_the_error(me):
    with me.exchange() as ep:
        good = RoundTrip(me, ep, World(Case(tokens=(5, 9), hidden=16, layout="padded", room=1, hooked=True)))
        receive, bad = good.plan_and_send(), bad_send(me, ep)
        with blames_the_bad_id(me):
            ep.barrier()
            ep.check()
        with blames_the_bad_id(me):
            bad()
        receive()
        prove_usable(me, ep)


def test_a_hook_raises_the_error_that_another_call_has_raised_and_an_earlier_hook_does_not(ranks):
    ranks.run(2, hook_after_the_error)


def hooked_overflow(me):
    with me.exchange() as ep:
        got, hook = ep.dispatch_with_hook(ones(me, 3, 16), ids_of(me, 0, 1), capacity=4)
        with blames(ferry.Overflow, [0]):
            hook()
            assert me.on_gpu
            ep.check()
        assert int(got.needed) == [12, 0][me.rank]
        prove_usable(me, ep)


def test_on_cpus_the_hook_itself_raises_an_overflow(ranks):
    ranks.run(2, hooked_overflow)


def overflow_after_a_hooked_call(me):
    with me.exchange() as ep:
        _, hook = ep.dispatch_with_hook(ones(me, 3, 16), ids_of(me, 0, 1), capacity=12)
        full = ep.dispatch(ones(me, 3, 16), ids_of(me, 0, 1), capacity=4)
        hook()
        assert int(full.needed) == [12, 0][me.rank]
        with blames(ferry.Overflow, [0]):
            ep.check()
        prove_usable(me, ep)


def test_a_hook_does_not_raise_the_overflow_of_a_later_call(ranks):
    ranks.run(2, overflow_after_a_hooked_call)


def hook_across_a_mask(me):
    with me.exchange() as ep:
        _, hook = ep.dispatch_with_hook(ones(me, 3, 16), ids_of(me, 0, 7), layout="padded")
        me.barrier()
        with pytest.raises(ferry.PeerLost):
            ep.mask(2)
        with pytest.raises(ferry.PeerLost):
            hook()


def test_a_hook_that_a_mask_has_made_void_raises(ranks):
    ranks.run(3, hook_across_a_mask)


def refusals_in_a_row(me, count):
    with me.exchange() as ep:
        x, ids = ones(me, 3, 16), ids_of(me, 0, 7)
        for turn in range(1, count + 1):
            with fails_by_check(ep, ferry.Error, f"num_sms is -{turn};"):
                ep.dispatch(x, ids, layout="padded", num_sms=-turn if me.rank == 0 else None)
                # On a GPU its step ends, and the refusing rank runs ahead, before the reason is read.
                time.sleep(0.002)
        prove_usable(me, ep)


def test_each_of_many_refusals_has_its_own_reason(ranks):
    ranks.run(2, refusals_in_a_row, trials(100))


def global_scales(me):
    x, ids, scale = ones(me, 3, 64), ids_of(me, 0, 7), 2.0 + me.rank
    with me.exchange(hidden=64) as ep:
        route = ep.dispatch(x, ids).route
        cast_already = {"x": me.put(np.ones((3, 32), np.uint8)), "scales": me.put(np.ones((3, 1), np.int32))}
        for plan in [
            {"topk_ids": ids},
            {"topk_ids": ids, "capacity": 12},
            {"topk_ids": ids, "layout": "padded"},
            {"route": route},
        ]:
            for own in (scale, me.put(np.float32([scale]))):
                with fails_by_check(ep, ferry.Mismatch, "global_scale: 2 on rank 0; 3 on rank 1"):
                    ep.dispatch(x, cast="nvfp4", global_scale=own, **plan)
            rows = cast_already if me.rank == 0 else {"x": x, "cast": "nvfp4"}
            ep.dispatch(**rows, global_scale=me.put(np.float32([3])) if me.rank == 0 else 3, **plan)
            ep.check()
        with pytest.raises(ferry.Mismatch, match="disagree on cast"):
            ep.dispatch(x, ids, cast=["fp8_ue8m0", "mxfp8"][me.rank])


def test_ranks_whose_rows_would_decode_differently_get_a_mismatch(ranks):
    ranks.run(2, global_scales)
