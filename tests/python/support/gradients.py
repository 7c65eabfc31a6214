"""A layer on Ferry's differentiable calls, and the same layer in one process."""

import contextlib
import functools
from dataclasses import dataclass

import torch
import torch._dynamo.backends.debugging  # before the ranks are forked, which would each take seconds over it

EXPERTS, HIDDEN, TOPK = 6, 8, 3


def close(got, expected, name="", tolerance=1e-4):
    assert got is not None, f"{name} is None"
    got = got.detach().cpu().double()
    torch.testing.assert_close(got, expected.double(), rtol=tolerance, atol=tolerance, msg=lambda why: f"{name}: {why}")


@contextlib.contextmanager
def poisoned_memory():
    """In deterministic mode PyTorch fills fresh tensors with NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    torch._inductor.config.compile_threads = 1
    return torch.compile(function, backend=backend, **{"fullgraph": True} | options)


def compiled_on_rank_0(me, function):
    """The others stay eager, so the graph must make the same calls as they do."""
    return compiled(function, "inductor" if me.on_gpu else "aot_eager") if me.rank == 0 else function


@dataclass(frozen=True)
class Trial:
    """Expert e gives tanh(row @ matrices[e]). Its rows are chosen by a mask, so all that arrived are read."""

    layout: str = "expert"
    tokens: tuple = (5, 0, 7)
    align: int = 1
    capacity: int | None = None
    overflow: str = "error"
    weighs_itself: bool = False
    seed: int = 0

    @functools.cached_property
    def world(self):
        generator = torch.Generator().manual_seed(self.seed)
        count = sum(self.tokens)
        shapes = {"x": (count, HIDDEN), "weights": (count, TOPK), "bias": (count, HIDDEN), "slope": (count, HIDDEN)}
        shapes["matrices"] = (EXPERTS, HIDDEN, HIDDEN)
        world = {name: torch.randn(shape, generator=generator) / 2 for name, shape in shapes.items()}
        return world | {"ids": torch.randint(-1, EXPERTS, (count, TOPK), generator=generator)}

    def own(self, me, name, tensor):
        if name == "matrices":
            return tensor.chunk(me.size)[me.rank]
        return tensor.split(self.tokens)[me.rank]

    def inputs(self, me):
        own = {name: self.own(me, name, each).to(me.device, copy=True) for name, each in self.world.items()}
        del own["slope"]
        return {name: each.requires_grad_(name != "ids") for name, each in own.items()}

    def layer(self, ep, x, weights, bias, matrices, ids):
        options = {"align": self.align, "capacity": self.capacity, "overflow": self.overflow}
        got = ep.dispatch(x, ids, weights, layout=self.layout, **options)
        rows = got.rows + ep.dispatch(x * x, route=got.route).rows
        if self.layout == "padded":
            results = (rows @ matrices).tanh()
        else:
            seats = torch.arange(matrices.shape[0], device=x.device)
            if self.layout == "rank":
                shares = (got.topk_weights * (got.topk_ids == seats[:, None, None])).sum(-1)
            else:
                places = torch.arange(rows.shape[0], device=x.device)
                shares = (got.offsets[:-1, None] <= places) & (places < got.offsets[1:, None])
            results = sum((rows @ own).tanh() * share[:, None] for own, share in zip(matrices, shares, strict=True))
        if self.weighs_itself and self.layout != "rank":
            results = results * got.topk_weights[..., None]
        return ep.combine(results, got.route, bias=(bias, x), weighted=not self.weighs_itself)

    def kept(self, ranks):
        """Which top-k slots reach their expert."""
        ids = self.world["ids"]
        kept = ids >= 0
        for experts in torch.arange(EXPERTS).chunk(ranks) if self.overflow == "drop" else ():
            if self.layout == "rank":
                here = torch.isin(ids, experts)
                kept &= ~(here & (here.any(1).cumsum(0) > self.capacity)[:, None])
                continue
            start = 0
            for expert in experts:
                chosen = ids == expert
                kept &= ~(chosen & (start + chosen.flatten().cumsum(0).view_as(ids) > self.capacity))
                start += 0 if self.layout == "padded" else -(-int(chosen.sum()) // self.align) * self.align
        assert self.overflow != "drop" or 0 < kept.sum() < (ids >= 0).sum()
        return kept

    def expected(self, ranks):
        leaves = {name: self.world[name].double().requires_grad_() for name in ("x", "weights", "bias", "matrices")}
        x, weights, bias, matrices = leaves.values()
        results = torch.einsum("th,tkho->tko", x + x * x, matrices[self.world["ids"]]).tanh()
        out = bias + x + (results * (weights * self.kept(ranks))[..., None]).sum(1)
        (out * self.world["slope"]).sum().backward()
        return out.detach(), {name: leaf.grad for name, leaf in leaves.items()}

    def slope(self, me):
        return self.own(me, "slope", self.world["slope"]).to(me.device)

    def compare(self, me, out, inputs):
        expected, gradients = self.expected(me.size)
        close(out, self.own(me, "out", expected), f"{self}: out")
        for name, gradient in gradients.items():
            close(inputs[name].grad, self.own(me, name, gradient), f"{self}: {name}.grad")

    def check(self, me, layer):
        """`layer` takes what `inputs` returns, in order."""
        inputs = self.inputs(me)
        out = layer(*inputs.values())
        out.backward(self.slope(me))
        self.compare(me, out, inputs)
