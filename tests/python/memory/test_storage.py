"""An output's storage holds nothing of freed tensors, which `torch.save` would write to a file."""

import numpy as np
import pytest
import torch

from support import elastic_trips
from support.deep_ep_v1 import LowLatencyBatch, NormalBatch, low_latency_buffer, opened

SECRET = 0x5EC7E75E


def leave_secrets(me):
    """In freed blocks of all sizes, which the allocator hands out again."""
    sizes = [size for bits in range(2, 20) for size in (1 << bits, 3 << bits - 1) for _ in range(12 - bits // 2)]
    tensors = [torch.full((size,), SECRET, dtype=torch.int32, device=me.device) for size in sizes]
    del tensors[::2]  # the others keep the C library from giving the memory back
    return tensors


def secrets_in(tensor, beyond_shape):
    storage = tensor.untyped_storage()
    words = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage).clone()
    if beyond_shape:
        size = tensor.element_size()
        strides = [size * stride for stride in tensor.stride()]
        words.as_strided((*tensor.shape, size), (*strides, 1), size * tensor.storage_offset()).zero_()
    return int((words[: len(words) // 4 * 4].view(torch.int32) == SECRET).sum())


def assert_clean(outputs, beyond_shape=True):
    found = {name: secrets_in(each, beyond_shape) for name, each in outputs.items() if isinstance(each, torch.Tensor)}
    assert len(found) > 1
    assert not any(found.values()), found


def native_outputs(me, ep, **options):
    x = torch.ones(3 + 2 * me.rank, 256, dtype=torch.bfloat16, device=me.device)
    ids = torch.arange(2 * len(x), device=me.device).view(-1, 2) % 7
    weights = torch.ones(ids.shape, device=me.device)
    _kept = leave_secrets(me)
    got = ep.dispatch(x, ids, weights, **options)
    return {name: getattr(got, name) for name in ("rows", "scales", "topk_ids", "topk_weights", "counts", "used")}


def native_calls(me):
    with me.exchange(8, 256, 2, max_tokens=8) as ep:
        for layout, capacity in [("expert", None), ("rank", None), ("expert", 17), ("rank", 9), ("padded", 7)]:
            for cast in [{}, {"cast": "fp8"}, {"cast": "mxfp8", "scale_order": "column"}]:
                assert_clean(native_outputs(me, ep, layout=layout, capacity=capacity, **cast))


def test_nothing_stale_lies_beyond_the_shape_of_an_output(torch_ranks):
    torch_ranks.run(2, native_calls)


def deep_ep_outputs(me, buffer, elastic):
    normal, decoding = NormalBatch(me), LowLatencyBatch(me, most=7, tokens=(7, 3))
    trips = [
        elastic_trips.Trip(me, elastic, elastic_trips.batch(1, (13, 6)), **mode, hidden=256)
        for mode in elastic_trips.MODES
    ]
    _kept = leave_secrets(me)
    normal.dispatch(buffer)
    yield dict(enumerate([*normal.got, *normal.handle]))
    _kept = leave_secrets(me)
    decoding.dispatch(buffer, "fp8")
    yield dict(enumerate([*decoding.got, decoding.got_counts, *decoding.handle]))
    for trip in trips:
        inputs = trip.draw(scales=(2, np.float32))
        _kept = leave_secrets(me)
        trip.dispatch(inputs, use_tma_aligned_col_major_sf=True)
        yield dict(enumerate([*trip.received[0], *trip.received[1:]])) | vars(trip.handle)


def deep_ep_calls(me, is_deterministic):
    torch.use_deterministic_algorithms(is_deterministic)
    try:
        with opened(low_latency_buffer(me)) as buffer, elastic_trips.opened(me) as elastic:
            for outputs in deep_ep_outputs(me, buffer, elastic):
                assert_clean(outputs, beyond_shape=not is_deterministic)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.sanitized_on_one_node
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_the_same_holds_for_deep_ep_and_in_deterministic_mode_within_the_shapes_too(torch_ranks, is_deterministic):
    torch_ranks.run(2, deep_ep_calls, is_deterministic)


def unused_rows(me):
    torch.use_deterministic_algorithms(True)
    try:
        with me.exchange(8, 256, 2, max_tokens=8) as ep:
            for options in [{"layout": "padded"}, {"layout": "padded", "cast": "fp8"}, {"capacity": 40}]:
                for more in [{}, {"overflow": "error"}]:  # the second does not take the short way to C++
                    assert_clean(native_outputs(me, ep, **options, **more), beyond_shape=False)
    finally:
        torch.use_deterministic_algorithms(False)


def test_in_deterministic_mode_unused_rows_hold_nothing_stale(torch_ranks):
    torch_ranks.run(2, unused_rows)
