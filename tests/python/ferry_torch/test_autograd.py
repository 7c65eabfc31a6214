"""Gradients of dispatch and combine, and their operators under PyTorch's compiler, checkpointing and graphs."""

import dataclasses
import functools
import gc
import itertools
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ferry
import ferry.torch
from support import internals
from support.cases import prove_usable
from support.gradients import EXPERTS, HIDDEN, TOPK, Trial, close, compiled, compiled_on_rank_0, poisoned_memory

pytestmark = pytest.mark.unsanitized("it is mostly Python")

LAYOUTS = ["expert", "rank", "padded"]
ROOMY = {"expert": 40, "rank": 16, "padded": 12}
TIGHT = {"expert": 6, "rank": 5, "padded": 3}

pytorch_only = pytest.mark.one_node("it tests how PyTorch takes the calls")


def exchange(me, **options):
    return me.exchange(EXPERTS, HIDDEN, TOPK, **{"max_tokens": 8} | options)


def trials_in(layout):
    aligned = {"align": 2} if layout == "expert" else {}
    rooms = [{}, aligned, {"capacity": ROOMY[layout], **aligned}, {"capacity": 500}]
    rooms.append({"capacity": TIGHT[layout], "overflow": "drop", **aligned})
    for seed, (room, weighs_itself) in enumerate(itertools.product(rooms, (False, True))):
        yield Trial(layout, weighs_itself=weighs_itself, seed=seed, **room)
    yield Trial(layout, tokens=(0, 0, 0))
    yield Trial(layout, tokens=(0, 1, 0))
    if layout != "padded":
        yield Trial(layout, tokens=(70, 3, 41))


def every_trial(me, layout):
    with exchange(me) as ep, poisoned_memory():
        for trial in trials_in(layout):
            trial.check(me, functools.partial(trial.layer, ep))


@pytest.mark.one_spread
@pytest.mark.parametrize("layout", LAYOUTS)
def test_outputs_and_gradients_match_one_process(torch_ranks, layout):
    torch_ranks.run(3, every_trial, layout)


def numerical_gradients(me, layout):
    """Every rank checks the same function of all ranks' inputs, so all make the same calls and see every term."""

    class Gather(torch.autograd.Function):
        @staticmethod
        def forward(ctx, own):
            return torch.from_numpy(np.stack(me.share(own.cpu().numpy()))).to(me.device)

        @staticmethod
        def backward(ctx, gradient):
            return gradient[me.rank]

    class Own(torch.autograd.Function):
        forward, backward = Gather.backward, Gather.forward

    ids = torch.tensor([[[0, 3, -1], [4, 4, 1]], [[5, 2, 0], [-1, 1, 3]]], device=me.device)[me.rank]

    def round_trip(*everyones):
        x, weights, bias = map(Own.apply, everyones)
        got = ep.dispatch(x, ids, weights, layout=layout)
        factors = got.topk_weights.sum(1) if layout == "rank" else 1 + got.topk_weights
        return Gather.apply(ep.combine(got.rows * factors[..., None], got.route, bias=bias))

    torch.manual_seed(0)
    inputs = [torch.randn(2, 2, width).to(me.device).requires_grad_() for width in (2, TOPK, 2)]
    with exchange(me) as ep:
        # It is at most quadratic in each input, so central differences are exact but for rounding.
        assert torch.autograd.gradcheck(round_trip, inputs, eps=0.25, atol=1e-4, rtol=1e-4)


@pytorch_only
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradcheck(torch_ranks, layout):
    torch_ranks.run(2, numerical_gradients, layout)


def operators_checked(me, layout, capacity):
    operators = torch.ops.ferry
    given = Trial(tokens=(5,)).inputs(me)
    with exchange(me) as ep:
        got = ep.dispatch(given["x"], given["ids"], given["weights"], layout=layout, capacity=capacity)
        (key, route), tokens = internals.operator_handles(ep, got.route), len(given["x"])
        rows, weights = (each.detach().requires_grad_() for each in (got.rows, got.topk_weights))
        inputs = given["x"], given["weights"], given["ids"], operators.number_route()
        factors = None if layout == "rank" else weights
        for operator, arguments in {
            operators.dispatch: (*inputs, key, EXPERTS, layout, 1, capacity, "error", None, None, True, True, False),
            operators.dispatch_along: (given["x"], route, key, rows.shape[:-1], None, True),
            operators.combine: (
                rows,
                factors,
                given["bias"],
                None,
                None,
                route,
                key,
                tokens,
                True,
                True,
                None,
                True,
                None,
            ),
            operators.dispatch_backward: (rows.detach(), weights.detach(), route, key, tokens, TOPK, None),
        }.items():
            assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytorch_only
@pytest.mark.parametrize(("layout", "capacity"), [("expert", None), ("rank", 16), ("padded", 12)])
def test_opcheck(torch_ranks, layout, capacity):
    torch_ranks.run(1, operators_checked, layout, capacity)


def one_graph(me, layout, capacity, tokens):
    trial = Trial(layout, tokens, capacity=capacity)
    with exchange(me) as ep:
        layer = compiled_on_rank_0(me, functools.partial(trial.layer, ep))
        for seed in range(2):
            dataclasses.replace(trial, seed=seed).check(me, layer)


@pytorch_only
@pytest.mark.parametrize(
    ("layout", "capacity", "tokens"), [("expert", None, (5, 7)), ("rank", 16, (0, 7)), ("padded", None, (5, 0))]
)
def test_a_layer_compiles_to_one_graph(torch_ranks, layout, capacity, tokens):
    torch_ranks.run(2, one_graph, layout, capacity, tokens)


def calls_that_look_needless(me):
    """Rank 0 compiles, and has no use for the first call, repeats the second, and needs the last one first."""

    def calls(x, ids):
        ep.dispatch(x[:, :1], ids, capacity=40)
        first, second = (ep.dispatch(x, ids, capacity=40) for _ in range(2))
        narrow = ep.combine(first.rows[:, :2], first.route)
        return ep.combine(second.rows, second.route), narrow

    given = Trial(tokens=(5, 7)).inputs(me)
    x, ids = given["x"], given["ids"]
    with exchange(me) as ep:
        wide, narrow = (compiled(calls, "inductor") if me.rank == 0 else calls)(x.detach(), ids)
        ep.check()
    close(wide, (x * (ids >= 0).sum(1, keepdim=True)).cpu())
    close(narrow, wide[:, :2].cpu())


@pytorch_only
def test_the_compiler_keeps_every_call_in_its_place(torch_ranks):
    torch_ranks.run(2, calls_that_look_needless)


def routes_in_and_out_of_graphs(me):
    given = Trial(tokens=(5,)).inputs(me)
    x, ids, weights = given["x"], given["ids"], given["weights"].detach()
    factors = (weights * (ids >= 0)).sum(1, keepdim=True).expand_as(x).cpu()

    def round_trip(x, route):
        return ep.combine(ep.dispatch(x, route=route).rows, route)

    with exchange(me) as ep:
        plain = ep.dispatch(x.detach(), ids, weights)
        traced = compiled(lambda: ep.dispatch(x.detach(), ids, weights))()
        assert (traced.host_counts, traced.route.num_rows) == (plain.host_counts, plain.route.num_rows)
        close(ep.combine(traced.rows, traced.route), x.cpu() * factors)
        for route, function in [
            (plain.route, round_trip),
            (traced.route, round_trip),
            (traced.route, compiled(round_trip)),
            (plain.route, compiled(round_trip, fullgraph=False)),
        ]:
            close(torch.autograd.grad(function(x, route).sum(), x)[0], factors)
        cast = compiled(lambda x: ep.dispatch(x, ids, cast="fp8").rows, fullgraph=False)(x.detach())
        assert cast.dtype == torch.float8_e4m3fn


@pytorch_only
def test_routes_pass_between_plain_differentiable_and_compiled_calls(torch_ranks):
    torch_ranks.run(1, routes_in_and_out_of_graphs)


def checkpointed(me, kind):
    trial = Trial(tokens=(5, 0), capacity=40 if kind == "compiled" else None)
    with exchange(me) as ep:

        def layer(*inputs):
            if kind == "selective":
                keeps = functools.partial(create_selective_checkpoint_contexts, [torch.ops.ferry.dispatch.default])
                return checkpoint(trial.layer, ep, *inputs, use_reentrant=False, context_fn=keeps)
            if kind != "copies":
                return checkpoint(trial.layer, ep, *inputs, use_reentrant=kind == "reentrant")
            with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
                return trial.layer(ep, *inputs)

        if kind == "compiled":  # which repeats no call
            trial.check(me, functools.partial(trial.layer, ep) if me.rank else compiled_on_rank_0(me, layer))
        else:
            trial.check(me, layer)


@pytorch_only
@pytest.mark.parametrize("kind", ["reentrant", "not reentrant", "selective", "compiled", "copies"])
def test_activation_checkpointing(torch_ranks, kind):
    torch_ranks.run(2, checkpointed, kind)


def idle_rank_skips_its_experts(me, recomputes):
    def layer(x, weights):
        got = ep.dispatch(x, torch.zeros(len(x), 1, dtype=torch.int64, device=me.device), weights)
        results = got.rows.square() * got.topk_weights[:, None] if len(got.rows) else x.new_empty(0, HIDDEN)
        return ep.combine(results, got.route, weighted=False)

    x, weights = (torch.randn(4, width, device=me.device, requires_grad=True) for width in (HIDDEN, 1))
    with exchange(me) as ep:
        out = checkpoint(layer, x, weights, use_reentrant=False) if recomputes else layer(x, weights)
        out.sum().backward()
    close(x.grad, (2 * x * weights).cpu())
    close(weights.grad, x.square().sum(1, keepdim=True).cpu())


@pytorch_only
@pytest.mark.parametrize("recomputes", [False, True])
def test_a_rank_whose_results_come_from_nothing_joins_the_backward_pass(torch_ranks, recomputes):
    torch_ranks.run(2, idle_rank_skips_its_experts, recomputes)


def only_some_inputs_train(me):
    trial = Trial(tokens=(5, 7))
    _, expected = trial.expected(me.size)
    with exchange(me) as ep:
        for name in expected:
            inputs = {each: tensor.requires_grad_(each == name) for each, tensor in trial.inputs(me).items()}
            trial.layer(ep, **inputs).backward(trial.slope(me))
            close(inputs[name].grad, trial.own(me, name, expected[name]), name)


@pytorch_only
def test_each_input_alone_may_require_gradients(torch_ranks):
    torch_ranks.run(2, only_some_inputs_train)


def asynchronous(me):
    class Waiting:
        def __getattr__(self, name):
            def call(*arguments, **options):
                me.delay(0.002)
                result, event = getattr(ep, f"{name}_async")(*arguments, **options)
                event.wait()
                return result

            return call

    with exchange(me) as ep:
        for layout in LAYOUTS:
            trial = Trial(layout, (5, 7))
            trial.check(me, functools.partial(trial.layer, Waiting()))


@pytorch_only
def test_asynchronous_calls_have_gradients(torch_ranks):
    torch_ranks.run(2, asynchronous)


def under_autocast(me):
    given = Trial(tokens=(5, 7)).inputs(me)
    x, ids, weights, matrix = given["x"], given["ids"], given["weights"], given["matrices"][0]
    factors = (weights * (ids >= 0)).sum(1, keepdim=True)
    with exchange(me) as ep, torch.autocast(x.device.type, torch.bfloat16):
        for trains in (False, True):
            with torch.set_grad_enabled(trains):
                got = ep.dispatch(x, ids, weights.bfloat16())
                out = ep.combine(got.rows @ torch.eye(HIDDEN, device=me.device), got.route, bias=x @ matrix + x)
            assert (got.rows.dtype, out.dtype) == (torch.float32, torch.bfloat16)
            close(out, (x * factors + x @ matrix + x).cpu(), tolerance=0.03)
        out.sum().backward()
    close(x.grad, (factors + matrix.sum(1) + 1).cpu(), tolerance=0.03)
    close(weights.grad, (x.sum(1, keepdim=True) * (ids >= 0)).cpu(), tolerance=0.03)


@pytorch_only
def test_autocast_converts_weights_and_biases(torch_ranks):
    torch_ranks.run(2, under_autocast)


def fp32_sums(me):
    def layer(x, bias, out_dtype):
        got = ep.dispatch(x, ids, weights, capacity=40)
        return ep.combine(got.rows, got.route, bias=bias, out_dtype=out_dtype)

    ids, weights = (torch.tensor([each] * 3, device=me.device) for each in ([0, 3], [0.5, 2.0]))
    inputs = [
        torch.full((3, 8), each, dtype=torch.bfloat16, device=me.device, requires_grad=True) for each in (1, 2**-12)
    ]
    with exchange(me) as ep:
        for call, out_dtype in ((layer, "float32"), (compiled_on_rank_0(me, layer), torch.float32)):
            out = call(*inputs, out_dtype)
            assert out.dtype == torch.float32
            assert (out == 2.5 + 2**-12).all()
            gradients = torch.autograd.grad(out.sum(), inputs)
            assert [(each.dtype, *each.unique().tolist()) for each in gradients] == [
                (torch.bfloat16, 2.5),
                (torch.bfloat16, 1),
            ]


@pytorch_only
@pytest.mark.slow
def test_fp32_sums_have_gradients_and_compile(torch_ranks):
    torch_ranks.run(2, fp32_sums)


def other_numbers_and_counters(me):
    given = Trial(tokens=(5, 7)).inputs(me)
    x, ids, weights = given["x"], given["ids"], given["weights"]
    with exchange(me) as ep:
        got = ep.dispatch(x, ids, weights, layout="padded", capacity=np.int64(12))
        assert ep.expert_load.tolist() == got.counts.tolist()
        more = compiled_on_rank_0(me, lambda: ep.dispatch(x, ids, weights, layout="padded", num_experts=7).rows + 0)()
        assert more.shape == (4 - me.rank, 16, HIDDEN)
        assert ep.expert_load.tolist() == got.counts.tolist()
        table = weakref.ref(internals.tables_of(got.route)[0])
        gc.disable()
        del got
        gc.enable()
        assert table() is None


@pytorch_only
def test_a_dispatch_counts_its_rows_once_and_frees_its_route(torch_ranks):
    torch_ranks.run(2, other_numbers_and_counters)


def refusals(me):
    given = Trial(tokens=(5, 7)).inputs(me)
    x, ids, weights = given["x"], given["ids"], given["weights"]
    with exchange(me) as ep:
        got = ep.dispatch(x, ids, weights, layout="padded")
        plain = ep.dispatch(x.detach(), ids, weights.detach(), layout="padded")
        plain.topk_weights.mul_(2)
        dispatch, combine = functools.partial(ep.dispatch, x, ids), functools.partial(ep.combine, got.rows)
        for wrong, words in [
            (lambda: dispatch(cast="fp8"), "cast has no gradient"),
            (lambda: dispatch(out=torch.empty_like(x)), "out has no gradient"),
            (lambda: dispatch(layout="ranks"), "layout is 'ranks'"),
            (lambda: dispatch(align=1.5), "align is 1.5"),
            (lambda: dispatch(capacty=1), "no argument 'capacty'"),
            (lambda: dispatch(weights[:1]), "topk_weights has shape"),
            (lambda: dispatch(weights.bfloat16().to("meta")), "topk_weights is on meta"),
            (lambda: ep.dispatch(x.double(), ids), "x has dtype torch.float64"),
            (lambda: ep.dispatch_with_hook(x, ids, layout="padded"), "x requires gradients"),
            (lambda: ep.combine_with_hook(plain.rows, got.route), "topk_weights requires gradients"),
            (lambda: combine(got.route, out=torch.empty_like(x)), "out has no gradient"),
            (lambda: combine(got.route, bias=[x] * 3), "one or two tensors"),
            (lambda: combine(got), "route is a Dispatched"),
            (lambda: combine(plain.route), "changed in place"),
            (lambda: compiled(lambda: dispatch(cast="fp8"), "eager", fullgraph=False)(), "cast has no gradient"),
        ]:
            with pytest.raises(ferry.PeerRefused if me.rank else (ferry.InvalidValue, ferry.InvalidType), match=words):
                (dispatch if me.rank else wrong)()
        prove_usable(me, ep)


@pytorch_only
def test_what_has_no_gradient_is_refused_on_every_rank(torch_ranks):
    torch_ranks.run(2, refusals)


def captured_with_gradients(me, layout):
    """A capture fails on any wait of the host, Ferry's or PyTorch's."""
    trial = Trial(layout, (5, 7), capacity=ROOMY[layout])
    inputs, slope = trial.inputs(me), trial.slope(me)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with exchange(me) as ep:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            trial.layer(ep, **inputs).backward(slope)
        for each in inputs.values():
            each.grad = None
        with torch.cuda.graph(graph, stream=stream):
            out = trial.layer(ep, **inputs)
            out.backward(slope)
        for seed in (1, 2):
            fresh = dataclasses.replace(trial, seed=seed)
            for name, each in fresh.inputs(me).items():
                inputs[name].data.copy_(each.data)
            slope.copy_(fresh.slope(me))
            graph.replay()
            ep.check()
            fresh.compare(me, out, inputs)


@pytorch_only
@pytest.mark.parametrize("layout", LAYOUTS)
def test_both_passes_can_be_captured_in_a_cuda_graph(cuda_ranks, layout):
    cuda_ranks.run(2, captured_with_gradients, layout)


def with_an_older_pytorch(me):
    x, ids = torch.ones(2, 16, device=me.device), torch.zeros(2, 2, dtype=torch.int64, device=me.device)
    with me.exchange() as ep, mock.patch("torch.__version__", "2.4.1+cu121"), internals.without_operators():
        with torch.autocast(x.device.type):
            got = ep.dispatch(x, ids)
            assert ep.combine(got.rows, got.route).equal(2 * x)
        with pytest.raises(ferry.InvalidValue, match=r"on PyTorch 2\.11 or later"):
            ep.dispatch(x.requires_grad_(), ids)


def test_an_older_pytorch_keeps_its_plain_calls(torch_ranks):
    torch_ranks.run(2, with_an_older_pytorch)
