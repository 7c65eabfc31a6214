"""Calls with gradients skip PyTorch's dispatcher, unless something would notice."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode


def with_and_without_a_mode(me, layout):
    seen = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, _types, arguments=(), options=None):
            seen.add(function.name())
            return function(*arguments, **options or {})

    def step(mode, slope):
        x, weights = (each.clone().requires_grad_() for each in inputs)
        with mode:
            got = ep.dispatch(x, ids, weights, layout=layout)
            out = ep.combine(got.rows * 3, got.route, bias=x * weights.sum(1, keepdim=True))
            out.backward(slope)
        return out.grad_fn.name(), [out.detach(), x.grad, weights.grad]

    torch.manual_seed(me.rank)
    inputs = torch.randn(5, 16, device=me.device), torch.rand(5, 2, device=me.device)
    ids, slope = torch.randint(8, (5, 2), device=me.device), torch.randn(5, 16, device=me.device)
    with me.exchange(max_tokens=5) as ep:
        name, direct = step(contextlib.nullcontext(), slope)
        assert name == "ferry::combineBackward"
        for mode, gradient in (Watching(), slope), (contextlib.nullcontext(), (-slope)._neg_view()):
            assert all(map(torch.equal, step(mode, gradient)[1], direct))
    assert {f"ferry::{name}" for name in ("dispatch", "combine", "dispatch_along", "dispatch_backward")} <= seen


@pytest.mark.one_node("the choice is made before a call reaches the library")
@pytest.mark.parametrize("layout", ["expert", "rank", "padded"])
def test_a_mode_sees_every_operator_and_changes_no_bit(torch_ranks, layout):
    torch_ranks.run(2, with_and_without_a_mode, layout)
