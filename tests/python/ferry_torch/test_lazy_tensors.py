"""Tensors whose memory is not all of their value: a call gives the right result, or every rank raises."""

import contextlib
import functools

import pytest
import torch
from torch.autograd import forward_ad

import deep_ep
import ferry
import ferry.torch
from support import internals
from support.deep_ep_v1 import MOST_TOKENS, low_latency_buffer, opened
from support.deep_ep_v2 import finish

pytestmark = pytest.mark.one_node("it tests how PyTorch takes the calls")

HIDDEN = 128


class Doubled(torch.Tensor):
    """Stands for a subclass whose values are computed from its memory."""

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        with torch._C._DisableTorchDispatch():
            return function(*arguments, **options or {})


def negated(tensor):
    if tensor.dtype == torch.float32:
        return torch.complex(tensor, -tensor).conj().imag
    return (-tensor.float()).to(tensor.dtype)._neg_view()


def zeros(tensor):
    return torch._efficientzerotensor((2, *tensor.shape), dtype=tensor.dtype, device=tensor.device)[1]


def freed(tensor):
    second = torch.stack([tensor, tensor])[1]
    second.untyped_storage().resize_(0)
    return second


def dual(tensor):
    return forward_ad.make_dual(tensor, torch.ones_like(tensor)) if tensor.is_floating_point() else None


# How to make each kind from a tensor, and the words of its error.
KINDS = {
    "negated": (negated, "negated lazily"),
    "zeros": (zeros, "has no memory"),
    "freed": (freed, "has no memory"),
    "subclass": (functools.partial(torch.Tensor._make_subclass, Doubled), "Doubled"),
    "dual": (dual, "forward-mode tangent"),
}


@contextlib.contextmanager
def refused_by_rank_1(me, words, check):
    with pytest.raises((ferry.InvalidValue, ferry.InvalidType) if me.rank else ferry.PeerRefused, match=words):  # noqa: PT012
        yield
        check()
    me.barrier()  # a rank keeps only its latest reasons


def each_argument_is_refused(me, kind, check, calls):
    """`calls` has functions, each with the tensors that it takes by name."""
    make, words = KINDS[kind]
    with forward_ad.dual_level() if kind == "dual" else contextlib.nullcontext():
        for call, tensors in calls:
            for name, tensor in tensors.items():
                if (lazy := make(tensor)) is not None:
                    with refused_by_rank_1(me, words, check):
                        call(**tensors | {name: lazy} if me.rank else tensors)
            call(**tensors)
            check()


def batch(me, dtype=torch.float32):
    x = torch.ones(2, HIDDEN, dtype=dtype, device=me.device)
    return x, torch.tensor([[0], [4]], device=me.device), torch.full((2, 1), 0.5, device=me.device)


def native_calls(me, kind):
    x, ids, weights = batch(me)
    with me.exchange(hidden=HIDDEN) as ep:
        got = ep.dispatch(x, ids, weights)
        routed = {"x": x, "topk_ids": ids, "topk_weights": weights}
        combine = functools.partial(ep.combine, route=got.route)
        calls = [
            (ep.dispatch, routed),
            (functools.partial(ep.dispatch, x.to(torch.uint8), ids), {"scales": weights}),
            (functools.partial(ep.dispatch, route=got.route), {"x": x, "out": x.clone()}),
            (lambda **tensors: ep.dispatch_async(**tensors)[1].wait(), routed),
            (lambda **tensors: ep.dispatch_with_hook(**tensors, layout="padded")[1](), routed),
            (combine, {"rows": got.rows}),
            (combine, {"rows": got.rows, "bias": x, "out": x.clone()}),
        ]
        each_argument_is_refused(me, kind, ep.check, calls)
        assert combine(got.rows).equal(x / 2)


@pytest.mark.parametrize("kind", KINDS)
def test_native_calls(torch_ranks, kind):
    torch_ranks.run(2, native_calls, kind)


def first_api(me, kind):
    x, ids, weights = batch(me, torch.bfloat16)
    with opened(low_latency_buffer(me)) as buffer:
        _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, 8)
        dispatch = functools.partial(buffer.dispatch, is_token_in_rank=in_rank, num_tokens_per_expert=per_expert)
        routed = {"x": x, "topk_idx": ids, "topk_weights": weights}
        rows, _, row_weights, _, handle, _ = dispatch(**routed)
        calls = [
            (dispatch, routed),
            (functools.partial(buffer.dispatch, handle=handle), {"x": x.double()}),
            (functools.partial(buffer.combine, handle=handle), {"x": rows, "topk_weights": row_weights, "bias": x}),
        ]
        each_argument_is_refused(me, kind, lambda: internals.exchange_of(buffer).check(), calls)

        sizes = {"num_max_dispatch_tokens_per_rank": MOST_TOKENS, "num_experts": 8}
        rows, _, handle, *_ = buffer.low_latency_dispatch(x, ids, **sizes, use_fp8=False)
        calls = [
            (functools.partial(buffer.low_latency_dispatch, **sizes), {"x": x, "topk_idx": ids}),
            (functools.partial(buffer.low_latency_combine, handle=handle), routed | {"x": rows, "out": x.clone()}),
        ]
        each_argument_is_refused(me, kind, internals.exchange_of(buffer, low_latency=True).check, calls)


@pytest.mark.parametrize("kind", KINDS)
def test_buffer(torch_ranks, kind):
    torch_ranks.run(2, first_api, kind)


def later_apis(me, kind):
    x, ids, weights = batch(me, torch.bfloat16)
    buffer = deep_ep.EPBuffer(me.group, num_max_tokens_per_rank=2, hidden=HIDDEN)
    routed = {"x": x, "topk_idx": ids, "topk_weights": weights}
    rows, _, row_weights, handle, _ = buffer.dispatch(**routed, num_experts=8)
    mapping = torch.tensor([[1], [0]], dtype=torch.int32, device=me.device)
    calls = [
        (functools.partial(buffer.dispatch, num_experts=8), routed),
        (functools.partial(buffer.dispatch, handle=handle), {"x": x, "topk_weights": weights}),
        (functools.partial(buffer.combine, handle=handle), {"x": rows, "topk_weights": row_weights, "bias": x}),
        (lambda own: buffer.lb_prefetch_weights(x[:1].clone(), own, mapping).wait(), {"own": x[:1]}),
    ]
    each_argument_is_refused(me, kind, lambda: finish(buffer), calls)

    hybrid = deep_ep.HybridEPBuffer(me.group, HIDDEN, 2, 4)
    routing_map, probs = deep_ep.hybrid_ep_buffer.indices_to_map(ids, weights, 2, 8)
    calls = []
    for dispatch, combine in (
        (hybrid.dispatch, hybrid.combine),
        (hybrid.dispatch_with_permute, hybrid.combine_with_unpermute),
    ):
        rows, row_probs, *_, handle = dispatch(hidden=x, probs=probs, routing_map=routing_map)
        calls.append((functools.partial(dispatch, routing_map=routing_map), {"hidden": x, "probs": probs}))
        calls.append((functools.partial(dispatch, handle=handle), {"hidden": x, "probs": probs}))
        calls.append((functools.partial(combine, handle=handle), {"hidden": rows, "probs": row_probs}))
    each_argument_is_refused(me, kind, lambda: finish(hybrid), calls)


@pytest.mark.parametrize("kind", KINDS)
def test_the_later_buffers(torch_ranks, kind):
    torch_ranks.run(2, later_apis, kind)


def signs_with_gradients(me):
    x, ids, weights = batch(me)
    with me.exchange(hidden=HIDDEN) as ep:
        got = ep.dispatch(negated(x.requires_grad_()), ids, negated(weights))
        out = ep.combine(negated(got.rows), got.route, bias=negated(x))
        out.backward(negated(torch.ones_like(x)))
    assert out.equal(1.5 * x)
    assert x.grad.equal(1.5 * x)


def test_calls_with_gradients_keep_a_lazy_sign(torch_ranks):
    torch_ranks.run(2, signs_with_gradients)


def tangents_in_training(me):
    x, ids, weights = batch(me)

    def on_rank_1(tensor):
        return dual(tensor) if me.rank else tensor

    with me.exchange(hidden=HIDDEN) as ep, forward_ad.dual_level():
        refused = functools.partial(refused_by_rank_1, me, "forward-mode tangent", ep.check)
        with refused():
            ep.dispatch(on_rank_1(x), ids, weights.requires_grad_())
        got = ep.dispatch(x.requires_grad_(), ids, weights)
        out = ep.combine(got.rows, got.route)
        with refused():
            out.backward(on_rank_1(torch.ones_like(out)))

        layer = ferry.torch.MoE(ep, intermediate=8)
        with torch.no_grad(), internals.without_triton(), refused():
            torch.func.functional_call(layer, {"experts.down_proj": on_rank_1(layer.experts.down_proj.detach())}, x)


def test_calls_with_gradients_and_the_layer_refuse_tangents(torch_ranks):
    torch_ranks.run(2, tangents_in_training)


def own_tangent_rule(me):
    """A caller may carry tangents itself."""

    class Trip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return ep.combine(ep.dispatch(x, route=route).rows, route)

        jvp = forward

    x, ids, weights = batch(me)
    with me.exchange(hidden=HIDDEN) as ep, forward_ad.dual_level():
        route = ep.dispatch(x, ids, weights).route
        out, tangent = forward_ad.unpack_dual(Trip.apply(forward_ad.make_dual(x, 4 * x)))
        assert out.equal(x / 2)
        assert tangent.equal(2 * x)


def test_an_autograd_function_may_carry_tangents(torch_ranks):
    torch_ranks.run(2, own_tangent_rule)


def transforms(me):
    x, ids, _ = batch(me)

    def call(x):
        return ep.dispatch(x, ids).rows.sum()

    with me.exchange(hidden=HIDDEN) as ep:
        for transformed, words in (
            (lambda: torch.vmap(call)(x[None]), "torch.func"),
            (lambda: torch.func.grad(call)(x), "torch.func"),
            (lambda: torch.func.jvp(call, (x,), (x,)), "torch.func"),
            (lambda: torch.func.functionalize(lambda both: call(both[1]))(torch.stack([x, x])), "has no memory"),
        ):
            with refused_by_rank_1(me, words, ep.check):
                transformed() if me.rank else call(x)


def test_the_tensors_of_torch_func_are_refused(torch_ranks):
    torch_ranks.run(2, transforms)


def usual_tensors(me):
    x, ids, weights = batch(me)
    with me.exchange(hidden=HIDDEN) as ep, internals.forbidding_addresses_from_python():
        got = ep.dispatch(x[1:], ids[1:], weights[1:])
        assert ep.combine(got.rows, got.route, bias=x[1:]).equal(1.5 * x[1:])


def test_usual_tensors_are_read_without_python(torch_ranks):
    torch_ranks.run(1, usual_tensors)
