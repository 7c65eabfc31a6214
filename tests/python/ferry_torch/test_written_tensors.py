"""Tensors that a call writes in place: autograd must refuse a backward pass that needs their old values."""

import contextlib

import pytest
import torch

import deep_ep
from support import internals
from support.deep_ep_v1 import MOST_TOKENS, low_latency_buffer, opened

pytestmark = pytest.mark.one_node("it tests how PyTorch takes the calls")

HIDDEN = 128


class Subclass(torch.Tensor):
    pass


@contextlib.contextmanager
def writes(*tensors):
    """Each tensor is saved for a backward pass before the block."""
    losses = []
    for tensor in tensors:
        factor = torch.ones((), device=tensor.device, requires_grad=True)
        losses.append((tensor * factor).sum())
    yield
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def batch(me, dtype=torch.float32):
    """Two tokens, for experts 0 and 4 of 8: one on each of two ranks."""
    x = torch.ones(2, HIDDEN, dtype=dtype, device=me.device)
    return x, torch.tensor([[0], [4]], device=me.device)


def call_in(form, ep, name, *arguments, **options):
    """Returns the result, and a function that completes the call."""
    if form == "plain":
        return getattr(ep, name)(*arguments, **options), lambda: None
    result, end = getattr(ep, f"{name}_{form}")(*arguments, **options)
    return result, end.wait if form == "async" else end


def given_outputs(me, form):
    x, ids = batch(me)
    with me.exchange(hidden=HIDDEN) as ep:
        for layout, shape in ("expert", (4,)), ("rank", (4,)), ("padded", (4, 4)):
            room = {"layout": layout, "capacity": 4}
            out, scales, sums = x.new_zeros(*shape, HIDDEN), x.new_zeros(*shape, 1), torch.zeros_like(x)
            got = ep.dispatch(x, ids, **room)
            for name, arguments, options, written in (
                ("dispatch", (x, ids), room | {"cast": "fp8", "out_scales": scales}, scales),
                ("dispatch", (x, ids), room | {"out": out}, out),
                ("dispatch", (x,), {"route": got.route, "out": out.as_subclass(Subclass)}, out),
                ("combine", (got.rows, got.route), {"out": sums[:]}, sums),
            ):
                with writes(written):
                    _, complete = call_in(form, ep, name, *arguments, **options)
                with writes(written) if form == "with_hook" else contextlib.nullcontext():
                    complete()
            assert sums.equal(x)


@pytest.mark.parametrize("form", ["plain", "async", "with_hook"])
def test_out_and_out_scales(torch_ranks, form):
    torch_ranks.run(2, given_outputs, form)


def hooks(me):
    x, ids = batch(me)
    with me.exchange(hidden=HIDDEN) as ep:
        got, hook = ep.dispatch_with_hook(x, ids, layout="padded")
        with writes(got.rows):
            hook()
        out = torch.zeros_like(x)
        _, hook = ep.combine_with_hook(got.rows, got.route, out=out)
        with writes(out):  # the second of these receives the combine
            for _ in range(2):
                ep.dispatch(x, ids, layout="padded")
        hook()
        factor = torch.ones((), device=me.device, requires_grad=True)
        loss = (out * factor).sum()
        hook()
        ep.combine(got.rows, got.route)
        loss.backward()
        assert factor.grad == 2 * HIDDEN


def test_a_hook_writes_its_results_once(torch_ranks):
    torch_ranks.run(2, hooks)


def expert_load(me):
    x, ids = batch(me)
    with me.exchange(hidden=HIDDEN) as ep, internals.counters_as_on_a_gpu(ep):
        with writes(ep.expert_load, ep.expert_load[:1]):
            got = ep.dispatch(x, ids)
        with writes(ep.expert_load):
            ep.dispatch_async(x, ids)[1].wait()
        factor = torch.ones((), device=me.device, requires_grad=True)
        loss = (ep.expert_load * factor).sum()
        ep.combine(ep.dispatch(x, route=got.route).rows, got.route)
        loss.backward()
        assert factor.grad == 4
        with torch.inference_mode():
            ep.expert_load.zero_()
            ep.dispatch(x, ids)
        assert ep.expert_load.tolist() == [2, 0, 0, 0]


def test_expert_load_is_written_by_the_dispatches_that_count(torch_ranks):
    torch_ranks.run(2, expert_load)


def low_latency(me, uses_c_functions):
    x, ids = batch(me, torch.bfloat16)
    weights, out = torch.ones(2, 1, device=me.device), torch.zeros_like(x)
    counts = torch.zeros(4, dtype=torch.int32, device=me.device)
    with internals.with_c_functions(uses_c_functions), opened(low_latency_buffer(me)) as buffer:
        for form in {}, {"async_finish": True}, {"return_recv_hook": True}:
            with writes(counts):
                rows, _, handle, event, hook = buffer.low_latency_dispatch(
                    x, ids, MOST_TOKENS, 8, counts, use_fp8=False, **form
                )
            with event, writes(counts, rows) if hook else contextlib.nullcontext():
                hook and hook()
            with writes(out):
                _, event, hook = buffer.low_latency_combine(rows, ids, weights, handle, out=out, **form)
            with event, writes(out) if hook else contextlib.nullcontext():
                hook and hook()
        assert (counts.tolist(), out.equal(x)) == ([6, 0, 0, 0], True)

        with torch.inference_mode():
            unversioned = torch.zeros_like(x)
        buffer.low_latency_combine(rows, ids, weights, handle, out=unversioned)
        assert unversioned.equal(x)


@pytest.mark.parametrize("uses_c_functions", [True, False])
def test_low_latency_outputs_and_statistics(torch_ranks, uses_c_functions):
    torch_ranks.run(2, low_latency, uses_c_functions)


def second_api(me):
    x, ids = batch(me, torch.bfloat16)
    counts = torch.zeros(4, dtype=torch.int32, device=me.device)
    for kind in deep_ep.ElasticBuffer, deep_ep.EPBuffer:
        buffer = kind(me.group, num_max_tokens_per_rank=2, hidden=HIDDEN)
        with writes(counts):
            buffer.dispatch(x, ids, cumulative_local_expert_recv_stats=counts, num_experts=8)
    assert counts.tolist() == [4, 0, 0, 0]

    mapping = torch.tensor([[1], [0]], dtype=torch.int32, device=me.device)
    spare, own = torch.zeros(1, 8, device=me.device), torch.full((1, 8), 1.0 + me.rank, device=me.device)
    with writes(spare):
        buffer.lb_prefetch_weights(spare, own, mapping).wait()
    with writes(own):
        buffer.lb_reduce_grads(spare, own, mapping).wait()
    assert (spare[0, 0], own[0, 0]) == (2 - me.rank, 2 + 2 * me.rank)


def test_the_second_apis_statistics_and_redundant_experts(torch_ranks):
    torch_ranks.run(2, second_api)


def test_a_write_to_one_tensor_of_a_plan_is_none_to_another():
    plan = deep_ep.BufferAllocator()
    written, other = (plan.allocate(4, torch.float32) for _ in range(2))
    plan.materialize(torch.ones(plan.num_bytes // 4))
    factor = torch.ones((), requires_grad=True)
    loss = (other * factor).sum()
    with writes(written):
        written.zero_()
    loss.backward()
    assert factor.grad == 4
