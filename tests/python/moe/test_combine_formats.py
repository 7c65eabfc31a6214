"""What `cast` and `out_dtype` promise in a combine, beyond the reference's bits, which the round trips compare."""

import numpy as np
import pytest

import ferry
from support.cases import assert_same_bits, prove_usable
from support.faults import blames
from support.reference import BF16

HIDDEN = 512


def error_of_fp8_terms(me):
    """Each group of 128 has values that span many octaves. Returns the largest error, as a part of its bound."""
    rng = np.random.default_rng(me.rank)
    x = (rng.standard_normal((32, HIDDEN)) * 2.0 ** rng.integers(-24, 4, (32, HIDDEN))).astype(BF16)
    ids, weights = np.argsort(rng.random((32, 8)))[:, :4], rng.random((32, 4), np.float32)
    with me.exchange(8, HIDDEN, 4, max_tokens=32) as ep:
        got = ep.dispatch(me.put(x), me.put(ids), me.put(weights), layout="padded")
        out = me.get(ep.combine(got.rows, got.route, cast="fp8", out_dtype="float32"))
    values, weight = x.astype(np.float64), weights.sum(1, keepdims=True, dtype=np.float64)
    largest = np.abs(values).reshape(32, -1, 128).max(2).repeat(128, axis=1)
    bound = weight * np.maximum(np.abs(values) / 16, np.maximum(largest, 1e-4) / 458_752)
    return (np.abs(out - weight * values) / bound).max()


def test_the_error_of_an_fp8_combine_reaches_its_bound_and_no_more(ranks):
    assert all(0.9 < part < 1.0001 for part in ranks.run(2, error_of_fp8_terms))


def bytes_sent_by_combines(me):
    x, ids = me.put(np.ones((64, 4096), BF16)), me.put(np.full((64, 1), 1 - me.rank))
    with me.exchange(2, 4096, 1) as ep:
        got, counts = ep.dispatch(x, ids, layout="padded"), []
        for cast in (None, None, "fp8"):
            ep.combine(got.rows, got.route, cast=cast)
            ep.check()
            me.barrier()
            counts.append(ep.network.bytes_sent)
    return np.diff(counts).tolist()


@pytest.mark.cpu
@pytest.mark.network
def test_an_fp8_combine_sends_about_half_the_bytes(pools):
    for plain, cast in pools["2x2"].run(2, bytes_sent_by_combines):
        assert 0.5 < cast / plain < 0.53


def sums_that_bfloat16_cannot_hold(me):
    x, ids = me.put(np.ones((3, 64), BF16)), me.put(np.zeros((3, 1), np.int32))
    bias, out = me.put(np.full((3, 64), 2.0**-12, BF16)), me.put(np.zeros((3, 65), np.float32))[:, 1:]
    with me.exchange(2, 64, 1) as ep:
        got = ep.dispatch(x, ids)
        assert ep.combine(got.rows, got.route, bias=bias, out=out, out_dtype=out.dtype) is out
        assert_same_bits("sums", me.get(out), np.full((3, 64), 1 + 2.0**-12, np.float32))
        with blames(ferry.Error, [1], "out_dtype is float16; use float32"):
            ep.combine(got.rows, got.route, out=out, out_dtype="float16" if me.rank else "float32")
            ep.check()
        assert me.rank == 1 or np.isnan(me.get(out)).all()


def test_fp32_sums_are_not_rounded_and_a_failed_call_spoils_all_of_them(ranks):
    ranks.run(2, sums_that_bfloat16_cannot_hold)


BAD_OPTIONS = [
    ("padded", BF16, 128, {"cast": "mxfp8"}, 'cast must be "fp8"'),
    ("rank", BF16, 128, {"cast": "fp8"}, "cast goes with layout"),
    ("padded", np.float16, 128, {"cast": "fp8"}, "128 of float16"),
    ("padded", BF16, 64, {"cast": "fp8"}, "64 of bfloat16"),
    ("padded", BF16, 128, {"cast": "fp8"}, "disagree on cast"),
    ("rank", BF16, 128, {"out_dtype": "float128x"}, "out_dtype is 'float128x'"),
]


def bad_options_on_rank_1(me):
    with me.exchange(hidden=128, max_tokens=4) as ep:
        for layout, dtype, hidden, options, words in BAD_OPTIONS:
            got = ep.dispatch(me.put(np.ones((1, hidden), dtype)), me.put(np.zeros((1, 1), np.int32)), layout=layout)
            with blames(ferry.Error, [1], words):
                ep.combine(got.rows, got.route, **(options if me.rank == 1 else {}))
                ep.check()
        prove_usable(me, ep)


def test_a_bad_format_names_its_rank_and_the_exchange_goes_on(ranks):
    ranks.run(3, bad_options_on_rank_1)
