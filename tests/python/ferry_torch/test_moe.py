"""The ready layer."""

import copy
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ferry
import ferry.torch
from support import internals
from support.cases import prove_usable
from support.dense_moe import EXPERTS, HIDDEN, INTERMEDIATE, NAMES, TOPK, DenseMoE, seeded_moe, whole_state
from support.gradients import close, compiled, compiled_on_rank_0, poisoned_memory

pytestmark = [
    pytest.mark.one_node("the layer makes only calls that are tested across nodes"),
    pytest.mark.unsanitized("it is mostly Python"),
]

SEATS = [(5, -1, 0, 2), (0, 1, 7, 0, 3), (4, 6, 5)]


def exchange(me, **options):
    return me.exchange(EXPERTS, HIDDEN, TOPK, **options)


def batches(tokens, dtype, seed=0):
    """All ranks' inputs, and the slopes of the loss."""
    return torch.randn(2, sum(tokens), HIDDEN, generator=torch.Generator().manual_seed(seed)).to(dtype)


def compare(me, layer, tokens, x, out, ids, seed=0):
    """With the layer's own choice of experts, since a near tie may fall either way."""
    rough = out.dtype != torch.float32
    ids = torch.cat([torch.from_numpy(each) for each in me.share(ids.cpu().numpy())])
    dense, (inputs, slopes) = DenseMoE(whole_state(me, layer)), batches(tokens, x.dtype, seed).float()
    expected = dense(inputs.requires_grad_(), ids if rough else None)
    expected.backward(slopes)

    def same(got, wanted, name):
        scale = max(float(wanted.abs().max()), 1e-3) if wanted.numel() else 1
        close(got / scale, wanted / scale, name, 0.03 if rough else 1e-5)

    same(out, expected.detach().split(tokens)[me.rank], "out")
    same(x.grad, inputs.grad.split(tokens)[me.rank], "x.grad")
    router = sum(me.share(layer.router.weight.grad.float().cpu().numpy()))
    same(torch.from_numpy(router), dense.router.grad, "router.grad")
    ep = layer.experts.exchange
    for name in NAMES:
        gradient = getattr(layer.experts, name).grad.clone()
        ferry.torch.sum_replica_gradients(ep, gradient)
        with_empty = torch.cat([getattr(dense, name).grad, torch.zeros(1, *gradient.shape[1:])])
        same(gradient, with_empty[ep.local_experts], f"{name}.grad")


def check(me, layer, tokens, forward=None, seed=0):
    dtype = layer.router.weight.dtype
    x, slope = (each.split(tokens)[me.rank].to(me.device, copy=True) for each in batches(tokens, dtype, seed))
    layer.zero_grad()
    out, routing = (layer if forward is None else forward)(x.requires_grad_(), True)
    out.backward(slope.to(out.dtype))
    compare(me, layer, tokens, x, out, routing.topk_ids, seed)


def every_setting(me, dtype):
    for placement in (None, ferry.Placement(EXPERTS, SEATS), ferry.Placement(EXPERTS, [range(5), (), range(5, 8)])):
        with exchange(me, placement=placement) as ep, poisoned_memory():
            for options in ({}, {"capacity": 700}, {"overlap": True}, {"overlap": True, "capacity": 700}):
                layer = seeded_moe(ep, dtype=dtype, **options)
                for tokens in ((9, 0, 300), (1, 0, 0)):
                    check(me, layer, tokens)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_outputs_and_gradients_match_one_process(torch_ranks, dtype):
    torch_ranks.run(3, every_setting, dtype)


def wrapped(me, kind):
    dtype = torch.bfloat16 if me.on_gpu and kind != "autocast" else torch.float32
    with exchange(me) as ep:
        for options in ({}, {"overlap": True, "capacity": 64}):
            layer = seeded_moe(ep, dtype=dtype, **options)
            forward = {
                "compiled": functools.partial(compiled_on_rank_0, me),
                "checkpointed": lambda layer: functools.partial(checkpoint, layer, use_reentrant=False),
                "autocast": torch.autocast(torch.device(me.device).type, torch.bfloat16),
                "copied": lambda layer: layer,
            }[kind]
            layer = copy.deepcopy(layer) if kind == "copied" else layer
            check(me, layer, (9, 0) if options else (9, 12), forward(layer))


@pytest.mark.parametrize("kind", ["compiled", "checkpointed", "autocast", "copied"])
def test_it_can_be_wrapped(torch_ranks, kind):
    torch_ranks.run(2, wrapped, kind)


def all_tokens_to_one_expert(me, recomputes, dtype):
    with me.exchange(4, HIDDEN, 1) as ep, poisoned_memory():
        layer = seeded_moe(ep, dtype=dtype)
        with torch.no_grad():
            layer.router.weight.zero_()[0] = 1
        for step in range(3):
            inputs = batches((8, 8), dtype, step)[0].abs().float().requires_grad_()
            dense = DenseMoE(whole_state(me, layer), topk=1)
            dense(inputs).sum().backward()
            x = inputs.detach().chunk(2)[me.rank].to(me.device, dtype).requires_grad_()
            layer.zero_grad()
            (layer(x) if recomputes is None else checkpoint(layer, x, use_reentrant=recomputes)).sum().backward()
            tolerance = 1e-5 if dtype == torch.float32 else 0.1
            close(x.grad, inputs.grad.chunk(2)[me.rank], "x.grad", tolerance)
            for name in NAMES:
                gradient = getattr(layer.experts, name).grad
                close(gradient, getattr(dense, name).grad.chunk(2)[me.rank], name, tolerance)
                assert gradient.flatten(1).any(1).tolist() == [me.rank == 0, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_an_empty_rank_joins_the_backward_pass_and_gets_zeros(torch_ranks, reentrant, dtype):
    torch_ranks.run(2, all_tokens_to_one_expert, reentrant, dtype)


def empty_batch_without_gradients(me):
    with exchange(me) as ep:
        layer = seeded_moe(ep)
        x = torch.ones(2, 3 * me.rank, HIDDEN, device=me.device, requires_grad=me.rank == 1)
        out = layer(x)
        out.sum().backward()
        assert out.shape == x.shape
        assert all(each.grad is not None for each in layer.parameters())


def test_an_empty_batch_need_not_require_gradients(torch_ranks):
    torch_ranks.run(2, empty_batch_without_gradients)


def dropping(me):
    with exchange(me) as ep:
        layer = seeded_moe(ep, capacity=0, overflow="drop")
        out = layer(torch.ones(5, HIDDEN, device=me.device))
        out.sum().backward()
        assert not any(each.any() for each in (out, *(each.grad for each in layer.parameters())))
        with pytest.raises(ferry.Overflow), torch.no_grad():  # noqa: PT012 - on a GPU only the check raises
            seeded_moe(ep, capacity=1)(torch.ones(5, HIDDEN, device=me.device))
            ep.check()


def test_rows_beyond_the_capacity_are_dropped_or_raise(torch_ranks):
    torch_ranks.run(2, dropping)


def saved_state(me, seats):
    with exchange(me, placement=seats and ferry.Placement(EXPERTS, seats)) as ep:
        return {key: value.numpy() for key, value in whole_state(me, seeded_moe(ep)).items()}


def loaded_state(me, arrays):
    state = {key: torch.from_numpy(value) for key, value in arrays.items()}
    x = batches((6,), torch.float32)[0]
    expected = DenseMoE(state)(x).detach()
    with exchange(me, placement=ferry.Placement(EXPERTS, SEATS)) as ep:
        for device, assigns in ((None, False), ("meta", True)):
            layer = seeded_moe(ep, seed=1, device=device)
            layer.load_state_dict({key: value.to(me.device) for key, value in state.items()}, assign=assigns)
            close(layer(x.to(me.device)), expected)

        own = layer.state_dict()
        ep.place(ferry.Placement(EXPERTS, [seats[::-1] for seats in SEATS]))
        layer.load_state_dict(own)
        close(layer(x.to(me.device)), expected)

        key = f"experts.{ep.local_experts[0]}.down_proj"
        for wrong, words in [
            ({name: value for name, value in state.items() if name != key}, f'Missing key.*"{key}"'),
            (state | {"experts.8.down_proj": state[key]}, 'Unexpected key.*"experts.8.down_proj"'),
            (state | {key: state[key][:1]}, f"size mismatch for {key}"),
        ]:
            with pytest.raises(RuntimeError, match=words):
                layer.load_state_dict(wrong)


def test_the_first_values_and_the_state_dict_do_not_depend_on_the_ranks(torch_ranks):
    alone, *others = (
        torch_ranks.run(size, saved_state, seats)[0] for size, seats in [(1, None), (2, None), (3, SEATS)]
    )
    assert len({value.tobytes() for value in alone.values()}) == 1 + 2 * EXPERTS
    for state in others:
        torch.testing.assert_close(state, alone, rtol=0, atol=0)
    torch_ranks.run(3, loaded_state, others[0])


def test_the_balance_loss_is_one_when_even_and_grows_with_skew():
    even = ferry.torch.Routing(torch.tensor([[0, 1], [2, 3], [-1, -1]]), None, torch.zeros(3, 4))
    assert even.balance_loss() == 1
    logits = torch.tensor([[0.5, 0.25, 0.125, 0.125]]).log()
    assert ferry.torch.Routing(torch.tensor([[0, 1]]), None, logits).balance_loss() == pytest.approx(1.5)
    assert ferry.torch.Routing(even.topk_ids[:0], None, logits[:0]).balance_loss() == 0


def mistakes(me):
    x = torch.ones(3, HIDDEN, device=me.device)
    with exchange(me) as ep:
        for options, words in [
            ({"exchange": me.group}, "exchange is a Group"),
            ({"intermediate": 0}, "intermediate is 0"),
            ({"capacity": -1}, "capacity is -1"),
            ({"overflow": "drop"}, "needs a capacity"),
            ({"overlap": "yes"}, "overlap is a str"),
            ({"router": len}, "router is a builtin"),
            ({"dtype": torch.float64}, "dtype is torch.float64"),
        ]:
            with pytest.raises((ferry.InvalidValue, ferry.InvalidType), match=words):
                ferry.torch.MoE(**{"exchange": ep, "intermediate": INTERMEDIATE} | options)
        layer = seeded_moe(ep)
        for wrong, words in [(x[:, 1:], "x has shape"), (x.half(), "x has dtype"), (x.to("meta"), "x is on meta")]:
            with pytest.raises(ferry.PeerRefused if me.rank else (ferry.InvalidValue, ferry.InvalidType), match=words):
                layer(x if me.rank else wrong)
        prove_usable(me, ep)


def test_mistakes_are_named_and_strand_no_peer(torch_ranks):
    torch_ranks.run(2, mistakes)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_grouped_products_and_their_operators(pools, device):
    pools["torch" if device == "cpu" else device].run(1, grouped_products)


def grouped_products(me):
    torch.manual_seed(0)
    rows, weights = (torch.randint(-2, 3, shape).to(me.device, torch.bfloat16) for shape in [(21, 16), (4, 8, 16)])
    ends = torch.tensor([0, 3, 3, 21], dtype=torch.int32, device=me.device)
    inputs = rows.requires_grad_(), weights.requires_grad_()
    expected = torch.cat([rows[:3] @ weights[1].T, rows[3:] @ weights[3].T])
    slope = torch.randint_like(expected, -2, 3)
    with poisoned_memory():
        got = internals.grouped_linear(rows, weights, ends)
        results = [(each, *torch.autograd.grad(each, inputs, slope)) for each in (got, expected)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    torch.library.opcheck(torch.ops.ferry.grouped_product, (rows, weights, ends, True))
    torch.library.opcheck(torch.ops.ferry.grouped_outer, (slope, rows.detach(), ends))


def captured(me, overlap):
    tokens = (40, 9)
    x, slope = (each.split(tokens)[me.rank].to(me.device) for each in batches(tokens, torch.bfloat16))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with exchange(me, max_tokens=0) as ep:
        layer = seeded_moe(ep, dtype=torch.bfloat16, capacity=128, overlap=overlap)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            layer(x.requires_grad_()).backward(slope)
        layer.zero_grad()
        x.grad = None
        with torch.cuda.graph(graph, stream=stream):
            out, routing = layer(x, return_routing=True)
            out.backward(slope)
        for seed in (1, 2):
            for held, fresh in zip((x, slope), batches(tokens, torch.bfloat16, seed), strict=True):
                held.data.copy_(fresh.split(tokens)[me.rank])
            graph.replay()
            ep.check()
            compare(me, layer, tokens, x, out, routing.topk_ids, seed)


@pytest.mark.parametrize("overlap", [False, True])
def test_both_passes_can_be_captured_in_a_cuda_graph(cuda_ranks, overlap):
    cuda_ranks.run(2, captured, overlap)


def runs_ahead_of_its_peer(me, overlap):
    """Rank 1 starts only when rank 0's host has got through both passes, which any wait would prevent."""
    x = torch.randn(40, HIDDEN, device=me.device, dtype=torch.bfloat16, requires_grad=True)
    with exchange(me, max_tokens=0, timeout=10) as ep:
        layer = seeded_moe(ep, dtype=torch.bfloat16, capacity=160, overlap=overlap)

        def both_passes():
            layer.zero_grad()
            x.grad = None
            out, routing = layer(x, return_routing=True)
            (out.sum() + routing.balance_loss()).backward()

        for _ in range(3):  # loading a kernel and growing the allocator's pool both wait
            both_passes()
            torch.cuda.synchronize()
        expected = x.grad.cpu()
        if me.rank == 1:
            me.barrier()
        torch.cuda.set_sync_debug_mode("error")
        try:
            both_passes()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        if me.rank == 0:
            me.barrier()
        ep.check()
        assert torch.equal(x.grad.cpu(), expected)


@pytest.mark.parametrize("overlap", [False, True])
def test_with_a_capacity_the_host_never_waits(cuda_ranks, overlap):
    cuda_ranks.run(2, runs_ahead_of_its_peer, overlap)


def streams_of_both_passes(me):
    x = torch.randn(40, HIDDEN, device=me.device, dtype=torch.bfloat16, requires_grad=True)
    with exchange(me) as ep:
        layer, streams = seeded_moe(ep, dtype=torch.bfloat16, overlap=True), internals.record_streams(ep)
        layer(x).sum().backward()
        return [stream != torch.cuda.current_stream().cuda_stream for stream in streams]


def test_overlapped_calls_leave_the_callers_stream_in_both_passes(cuda_ranks):
    assert cuda_ranks.run(2, streams_of_both_passes) == [[True] * 8] * 2


def compilers_own_graphs(me):
    with exchange(me) as ep:
        layer = seeded_moe(ep, dtype=torch.bfloat16, capacity=64)
        forward = compiled(layer, "inductor", mode="reduce-overhead")
        for seed in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            check(me, layer, (9, 12), forward, seed)


def test_it_works_in_the_compilers_reduce_overhead_mode(cuda_ranks):
    cuda_ranks.run(2, compilers_own_graphs)


def fused_activation(me):
    for rows, width, dtype in ((0, 8, torch.bfloat16), (5, 1, torch.float32), (33, 2500, torch.float16)):
        gate_up = (4 * torch.randn(rows, 2 * width)).to(dtype)
        weights, slope = torch.rand(rows), torch.randn(width, rows).to(dtype).T
        results = []
        for device, precision in ((me.device, dtype), ("cpu", torch.float64)):
            inputs = [each.requires_grad_() for each in (gate_up.to(device, precision, copy=True), weights.to(device))]
            out = internals.weighted_swiglu(*inputs)
            assert ("FusedSwiGLU" in out.grad_fn.name()) == (device != "cpu")
            results.append([out, *torch.autograd.grad(out, inputs, slope.to(device, precision))])
        for got, expected in zip(*results, strict=True):
            torch.testing.assert_close(got.cpu().double(), expected.double(), rtol=2e-3, atol=2e-3)


@pytest.mark.gpu
def test_the_fused_activation_and_its_gradients_match_pytorchs(pools):
    pools["cuda"].run(1, fused_activation)
