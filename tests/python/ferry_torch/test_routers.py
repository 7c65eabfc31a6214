"""Routers against a token-by-token reference, the balance loss, bias balancing and shared experts."""

import math

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import ferry
from ferry.torch import Router, Routing, update_router_biases
from support.dense_moe import EXPERTS, HIDDEN, INTERMEDIATE, TOPK, DenseMoE, seeded_moe
from support.gradients import close
from support.meshes import exchange_on, lone_state, mesh_of, process_group

pytestmark = [
    pytest.mark.one_node("a layer makes only calls that are tested across nodes"),
    pytest.mark.unsanitized("it is mostly Python"),
]


def chosen_for(logits, bias, topk, normalize=True, scores="softmax", groups=1, topk_groups=None, scale=1):
    """One token's weight for each of its experts."""
    powers = [math.exp(each) for each in logits]
    values = [each / (sum(powers) if scores == "softmax" else 1 + each) for each in powers]
    merits = [value + (bias[expert] if bias else 0) for expert, value in enumerate(values)]
    size = len(logits) // groups
    blocks = [range(start, start + size) for start in range(0, len(logits), size)]
    blocks.sort(key=lambda block: -sum(sorted(merits[each] for each in block)[-2 if bias else -1 :]))
    best = sorted((each for block in blocks[:topk_groups] for each in block), key=lambda each: -merits[each])[:topk]
    total = sum(values[each] for each in best) if normalize else 1
    return {each: scale * values[each] / total for each in best}


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scores": "sigmoid", "normalize": False},
        {"groups": 4, "topk_groups": 1, "scale": 16.0, "normalize": False},
        {"scores": "sigmoid", "groups": 4, "topk_groups": 2, "scale": 2.5},
    ],
)
def test_a_router_chooses_and_weighs_as_the_reference_does(options, has_bias):
    torch.manual_seed(0)
    router = Router(HIDDEN, 16, 3, balance_bias=has_bias, **options)
    bias = router.bias.normal_(-1, 0.2).tolist() if has_bias else None
    routing = router(3 * torch.randn(200, HIDDEN))
    for ids, weights, logits in zip(*(each.tolist() for each in routing[:3]), strict=True):
        assert dict(zip(ids, weights, strict=True)) == pytest.approx(chosen_for(logits, bias, 3, **options), rel=1e-4)
    routing.topk_weights[:, 0].sum().backward()
    assert router.weight.grad.abs().max() > 0
    assert router(torch.empty(0, HIDDEN)).topk_ids.shape == (0, 3)


def test_the_balance_loss_follows_the_routers_own_scores():
    router = Router(1, 2, 1, scores="sigmoid")
    router.weight.data = torch.tensor([[math.log(3)], [0]])  # sigmoids of 3/4 and 1/2, but a softmax of 3/4 and 1/4
    routing = router(torch.ones(1, 1))
    assert routing.balance_loss().item() == pytest.approx(2 * 0.6)
    assert Routing(*routing[:3]).balance_loss().item() == pytest.approx(2 * 0.75)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"scores": "tanh"}, "scores"),
        ({"groups": 3}, "must divide the 8 experts"),
        ({"groups": 2, "topk_groups": 3}, "topk_groups is 3"),
        ({"groups": 8, "topk_groups": 1}, "topk is 2; use 1 to 1"),
        ({"scale": math.inf}, "scale is inf"),
    ],
)
def test_bad_settings_are_named(options, words):
    with pytest.raises(ferry.InvalidValue, match=words):
        Router(HIDDEN, EXPERTS, TOPK, **options)


def test_the_bias_stays_in_float32_and_is_saved():
    router = Router(HIDDEN, EXPERTS, TOPK, balance_bias=True)
    router.bias += 1.001
    assert router.bfloat16().state_dict()["bias"].equal(torch.full((EXPERTS,), 1.001))
    assert list(Router(HIDDEN, EXPERTS, TOPK).state_dict()) == ["weight"]


def balancing(me, store):
    with process_group(me, store), exchange_on(me, mesh := mesh_of(me, dp=2, ep=2)) as ep:
        torch.manual_seed(0)
        router = Router(HIDDEN, EXPERTS, TOPK, scores="sigmoid", balance_bias=True, device=me.device)
        model = DistributedDataParallel(ferry.torch.MoE(ep, INTERMEDIATE, mesh=mesh, router=router))
        torch.manual_seed(me.rank)
        x, loads = (torch.randn(2, 64, HIDDEN) + 1).to(me.device), []
        for _ in range(20):
            ids = torch.cat([model(half, return_routing=True)[1].topk_ids for half in x])
            model.eval()(x[0] - 3)  # which must not count
            load = sum(me.share(ids.flatten().bincount(minlength=EXPERTS).cpu().numpy()))
            before = router.bias.clone()
            update_router_biases(model.train(), rate=0.02)
            close(router.bias - before, 0.02 * torch.from_numpy(load.mean() - load).sign())
            loads.append(load.max() / load.mean())
        assert loads[0] > 2
        assert loads[-1] < 1.4
        with pytest.raises(ferry.InvalidValue, match="no MoE with a bias"):
            update_router_biases(seeded_moe(ep))


def test_the_bias_evens_out_the_load_of_all_ranks(torch_ranks, tmp_path):
    torch_ranks.run(4, balancing, tmp_path / "store")


def with_shared_experts(me):
    with me.exchange(EXPERTS, HIDDEN, TOPK, arena_bytes=16 << 20) as ep:
        for options in ({}, {"overlap": True}, {"use_arena": True}, {"capacity": 64}):
            layer, dense = seeded_moe(ep, shared_experts=2, **options), DenseMoE(lone_state(me.device))
            up, down = (each.detach().cpu().requires_grad_() for each in layer.shared_experts.parameters())
            assert down.shape == (HIDDEN, 2 * INTERMEDIATE)
            x = torch.randn(7 * me.rank, HIDDEN, requires_grad=True)
            own = x.detach().to(me.device).requires_grad_()
            gate, value = (x @ up.T).chunk(2, -1)
            (expected := dense(x) + (gate * gate.sigmoid() * value) @ down.T).square().sum().backward()
            (out := layer(own)).square().sum().backward()
            close(out, expected)
            close(own.grad, x.grad)
            close(layer.shared_experts.gate_up_proj.grad, up.grad)

        broken = seeded_moe(ep, shared_experts=torch.nn.Linear(HIDDEN + me.rank, HIDDEN, device=me.device))
        with pytest.raises([ferry.PeerRefused, RuntimeError][me.rank], match="shapes cannot be multiplied"):
            broken(torch.ones(1, HIDDEN, device=me.device))


def test_shared_experts_add_to_every_token(torch_ranks):
    torch_ranks.run(2, with_shared_experts)
