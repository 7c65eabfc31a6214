"""Calls with gradients in which one rank differs or fails: no rank is left waiting, and no term is lost."""

import contextlib
from unittest import mock

import pytest
import torch

import ferry
import ferry.torch
from support import internals
from support.cases import prove_usable
from support.gradients import close

pytestmark = pytest.mark.one_spread

HIDDEN = 16


def batch(me):
    """Every token chooses expert 0, so only rank 0 gets rows."""
    ids = torch.zeros(3, 1, dtype=torch.int64, device=me.device)
    return torch.ones(3, HIDDEN, device=me.device), ids, torch.full((3, 1), 0.5, device=me.device)


@contextlib.contextmanager
def raises(ep, kind, words):
    with pytest.raises(kind, match=words):  # noqa: PT012
        yield
        ep.check()


def disagreements(me):
    x, ids, weights = batch(me)

    def trained(tensor, on):
        return tensor.detach().requires_grad_(me.rank in on)

    with me.exchange() as ep:
        for options in {}, {"layout": "rank", "capacity": 8}, {"layout": "padded"}:
            with raises(ep, ferry.Mismatch, "require gradients: only x on rank 0; none on rank 1"):
                ep.dispatch(trained(x, [0]), ids, weights, **options)
            with raises(ep, ferry.Mismatch, "require gradients: only x on rank 0; topk_weights on rank 1"):
                ep.dispatch(trained(x, [0, 1]), ids, trained(weights, [1]), **options)
            got = ep.dispatch(x, ids, weights, **options)
            with raises(ep, ferry.Mismatch, "require gradients: none on rank 0; only x on rank 1"):
                ep.dispatch(trained(x, [1]), route=got.route)
            with raises(ep, ferry.Mismatch, "a combine with gradients on rank 0; a combine on rank 1"):
                ep.combine(trained(got.rows, [0]), got.route)
        prove_usable(me, ep)


def test_ranks_that_disagree_on_gradients_hear_of_it_in_the_forward_pass(torch_ranks):
    torch_ranks.run(2, disagreements)


def idle_along_a_route(me):
    x, ids, weights = batch(me)
    with me.exchange() as ep:
        for trains_first, uses_first in (False, True), (True, True), (True, False):
            first, second = x.clone().requires_grad_(trains_first), x.clone().requires_grad_()
            got = ep.dispatch(first, ids, weights)
            again = ep.dispatch(second, route=got.route)
            results = 4 * again.rows + (got.rows if uses_first else 0) if len(again.rows) else x.new_empty(0, HIDDEN)
            ep.combine(results, again.route).sum().backward()
            assert second.grad.equal(2 * x)
            assert not trains_first or first.grad.equal(uses_first * x / 2)
        prove_usable(me, ep)


def test_a_rank_with_no_rows_joins_the_backward_pass_of_a_dispatch_along_a_route(torch_ranks):
    torch_ranks.run(2, idle_along_a_route)


def spoilt_saved_rows(me):
    x, ids, weights = batch(me)
    with me.exchange() as ep:
        got = ep.dispatch(x, ids, weights.requires_grad_())
        rows = 2 * got.rows
        out = ep.combine(rows, got.route)
        if me.rank == 0:
            rows.mul_(2)
        with raises(ep, ferry.PeerRefused if me.rank else RuntimeError, "modified by an inplace operation"):
            out.sum().backward()
        prove_usable(me, ep)


def test_a_saved_tensor_that_one_rank_has_changed_fails_the_backward_pass_on_all(torch_ranks):
    torch_ranks.run(2, spoilt_saved_rows)


def failing_layers(me):
    x, _, _ = batch(me)
    with me.exchange() as ep:
        for options in {}, {"overlap": True}, {"use_arena": True}:
            torch.manual_seed(0)
            layer = ferry.torch.MoE(ep, intermediate=8, **options)
            with internals.without_triton():
                for part in layer.router, layer.experts:
                    failure = mock.patch.object(part, "forward", side_effect=MemoryError("no room"))
                    with failure if me.rank == 0 else contextlib.nullcontext():  # noqa: SIM117
                        with raises(ep, ferry.PeerRefused if me.rank else MemoryError, "no room"):
                            layer(x)
                    me.barrier()
        prove_usable(me, ep)


def test_a_layer_whose_router_or_experts_raise_on_one_rank_raises_on_all(torch_ranks):
    torch_ranks.run(2, failing_layers)


def second_derivative_of_weights(me):
    x, ids, weights = batch(me)
    with me.exchange() as ep:
        got = ep.dispatch(x.requires_grad_(), ids, weights.requires_grad_())
        (slope,) = torch.autograd.grad(ep.combine(got.rows.square(), got.route).sum(), x, create_graph=True)
        with raises(ep, ferry.InvalidValue, "no second derivative; detach"):
            slope.sum().backward()


def test_a_second_derivative_through_trained_weights_is_refused(torch_ranks):
    torch_ranks.run(2, second_derivative_of_weights)


def second_derivative_of_the_activation(me):
    torch.manual_seed(0)
    gate_up, weights = torch.randn(3, 16).to(me.device).requires_grad_(), torch.rand(3).to(me.device)

    def curvature(activation):
        loss = activation(gate_up, weights).sum() + gate_up.square().sum()
        (slope,) = torch.autograd.grad(loss, gate_up, create_graph=True)
        return torch.autograd.grad(slope.sum(), gate_up)[0]

    close(curvature(internals.weighted_swiglu), curvature(internals.unfused_swiglu).cpu())


@pytest.mark.one_node("it makes no call")
def test_the_fused_activation_has_its_second_derivative(cuda_ranks):
    cuda_ranks.run(1, second_derivative_of_the_activation)
