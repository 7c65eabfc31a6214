"""Times a training step of `ferry.torch.MoE` beside the same layer on a `deep_ep.Buffer`.

ferry run -n 8 benchmarks/layer.py --peer DIR

The layers have the same router, experts and weights. They take turns, and each step starts at a barrier.
"""

import gc
import itertools
from collections.abc import Callable
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

import ferry
import ferry.torch
from ferry._hardware import DeviceChoice
from ferry.bench.driver import in_turns
from ferry.bench.libraries.deep_ep_normal import NormalBuffer
from ferry.cli.bench_options import numbers
from ferry.cli.options import Device
from harness import SMS, TOPK, TUNING_CALLS, Baseline, Harness, Iterations, Tokens

_SHAPES = ["2048,768,128", "4096,1536,128"]
COLUMNS = ("experts alone", "on deep_ep", "on Ferry", "use_arena", "overlap")
_ALONE, _BASELINE, _FERRY, _ARENA, _OVERLAP = COLUMNS


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: "BaselineLayer", x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        ctx.layer = layer
        return layer.dispatch(x, ids, weights)

    @staticmethod
    def backward(ctx: Any, rows: Tensor, row_weights: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, _ = ctx.layer.combine(rows, topk_weights=row_weights.contiguous())
        return None, x, None, weights


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: "BaselineLayer", rows: Tensor) -> Any:
        ctx.layer = layer
        return layer.combine(rows)[0]

    @staticmethod
    def backward(ctx: Any, out: Tensor) -> tuple[None, Tensor]:
        return None, ctx.layer.dispatch_again(out)


class BaselineLayer:
    """The router and experts of `moe`, with the permutes of Megatron's unfused path, tuned for `x`."""

    def __init__(self, harness: Harness, moe: ferry.torch.MoE, x: Tensor) -> None:
        self._moe, self._experts = moe, moe.experts.exchange.num_experts
        self._baseline = baseline = NormalBuffer(harness.baseline, x.shape[1], self._experts, SMS)

        def best_config(run: Callable[[Any], Any]) -> Any:
            return baseline.configs[harness.quickest(baseline.variants(run), TUNING_CALLS)]

        with torch.no_grad():
            routing = moe.router(x)
        inputs = x.detach(), routing.topk_ids, routing.topk_weights.float()
        self._there = best_config(lambda config: baseline.plan_and_dispatch(*inputs, config))
        rows, _ = self.dispatch(*inputs)
        self._back = best_config(lambda config: baseline.buffer.combine(rows, self._handle, config=config))

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        got = self._baseline.plan_and_dispatch(x, ids, weights, self._there)
        rows, self._row_ids, row_weights, self._counts, self._handle, _ = got
        return rows, row_weights

    def dispatch_again(self, x: Tensor) -> Any:
        return self._baseline.buffer.dispatch(x.contiguous(), handle=self._handle, config=self._there)[0]

    def combine(self, rows: Tensor, **more: Any) -> Any:
        return self._baseline.buffer.combine(rows.contiguous(), self._handle, config=self._back, **more)

    def __call__(self, x: Tensor) -> Any:
        dispatch: Any = _Dispatch.apply  # which has no annotations
        combine: Any = _Combine.apply
        routing = self._moe.router(x)
        rows, weights = dispatch(self, x, routing.topk_ids, routing.topk_weights.float())
        ids = self._row_ids.flatten()
        slots = torch.where(ids < 0, self._experts, ids).argsort(stable=True)[: sum(self._counts)]
        tokens = slots // TOPK
        offsets = torch.tensor([0, *itertools.accumulate(self._counts)], dtype=torch.int32)
        results = self._moe.experts(
            rows.index_select(0, tokens),
            offsets.to(x.device, non_blocking=True),
            weights.flatten().index_select(0, slots),
        )
        return combine(self, torch.zeros_like(rows).scatter_add_(0, tokens[:, None].expand_as(results), results))

    def close(self) -> None:
        self._baseline.buffer.destroy()


class Trainer:
    def __init__(self, harness: Harness, ep: ferry.Exchange, intermediate: int, tokens: int) -> None:
        self._harness, self._ep = harness, ep
        torch.manual_seed(0)
        self._moe = ferry.torch.MoE(ep, intermediate, dtype=torch.bfloat16)
        torch.manual_seed(1 + harness.group.rank)
        self._x = torch.randn(tokens, ep.hidden, dtype=torch.bfloat16, device=ep.device, requires_grad=True)
        self._gradient = torch.randn_like(self._x)

    def milliseconds(self, iterations: int, plain_only: bool) -> dict[str, float]:
        baseline = BaselineLayer(self._harness, self._moe, self._x)
        layers = {_FERRY: self._on_ferry(), _BASELINE: lambda: baseline(self._x)}
        if not plain_only:
            layers |= {_ARENA: self._on_ferry(use_arena=True), _OVERLAP: self._on_ferry(overlap=True)}
        self._warm_up_and_compare(layers)
        times = in_turns(layers, lambda layer: self._step(layer, self._gradient)[0], iterations)
        times[_ALONE] = self._time_experts(iterations)
        baseline.close()
        return self._harness.medians(times)

    def _on_ferry(self, use_arena: bool = False, overlap: bool = False) -> Callable[[], Any]:
        def layer() -> Any:
            self._moe.use_arena, self._moe.overlap = use_arena, overlap
            return self._moe(self._x)

        return layer

    def _warm_up_and_compare(self, layers: dict[str, Callable[[], Any]]) -> None:
        results = {}
        for name, layer in layers.items():
            self._step(layer, self._gradient)
            results[name] = self._step(layer, self._gradient)[1], self._x.grad
            self._harness.hardware.free_cache()
        expected = results.pop(_FERRY)
        for name, got in results.items():
            for what, theirs, ours in zip(("output", "gradient"), got, expected, strict=True):
                self._harness.compare(f"the {what} of {name!r} is not that of {_FERRY!r}", theirs, ours)

    def _time_experts(self, iterations: int) -> list[float]:
        with torch.no_grad():
            routing = self._moe.router(self._x)
            got: Any = self._ep.dispatch(self._x, routing.topk_ids, routing.topk_weights.float())
        rows, weights = got.rows.requires_grad_(), got.topk_weights.requires_grad_()

        def experts() -> Any:
            rows.grad = weights.grad = None
            return self._moe.experts(rows, got.offsets, weights)

        return [self._step(experts, rows.detach())[0] for _ in range(iterations)]

    def _step(self, layer: Callable[[], Any], gradient: Tensor) -> tuple[float, Tensor]:
        def forward_and_backward() -> Any:
            out = layer()
            out.backward(gradient)
            return out

        self._moe.zero_grad()
        self._x.grad = None
        microseconds, out = self._harness.wall_time(forward_and_backward)
        return microseconds / 1e3, out.detach()


def _shape(given: str) -> tuple[int, int, int]:
    if len(words := given.split(",")) != 3:
        raise typer.BadParameter(f"{given!r} is not hidden,intermediate,experts, as {_SHAPES[0]}", param_hint="--shape")
    hidden, intermediate, experts = (numbers(word, "--shape")[0] for word in words)
    return hidden, intermediate, experts


def main(
    peer: Baseline,
    shape: Annotated[list[str], typer.Option(help="Hidden, intermediate, experts. Repeat it for several.")] = _SHAPES,
    plain_only: Annotated[bool, typer.Option("--plain-only", help="No use_arena or overlap: less memory.")] = False,
    tokens: Tokens = 4096,
    iterations: Iterations = 9,
    device: Device = DeviceChoice.AUTO,
) -> None:
    """Time the forward and backward pass of an MoE layer on Ferry and on a peer, and check that they agree."""
    shapes, harness, rows = list(map(_shape, shape)), Harness(device, peer), []
    for hidden, intermediate, experts in shapes:
        arena_bytes = 0 if plain_only else harness.group.size * tokens * 2 * hidden
        with ferry.Exchange(
            harness.group, experts, hidden, TOPK, 0, harness.hardware.device, arena_bytes=arena_bytes
        ) as ep:
            times = Trainer(harness, ep, intermediate, tokens).milliseconds(iterations, plain_only)
        cells = {name: f"{each:,.1f}" for name, each in times.items()}
        for name in times.keys() - {_ALONE, _BASELINE}:
            cells[name] += f" ({times[_BASELINE] / times[name]:.2f}x)"
        rows.append([f"{hidden}, {intermediate}, {experts}", *(cells.get(name, "") for name in COLUMNS)])
        gc.collect()
        harness.hardware.free_cache()
    title = f"Milliseconds for a forward and backward pass in BF16, {tokens} tokens a rank, top-{TOPK}"
    harness.report(title, ["hidden, intermediate, experts", *COLUMNS], rows)


if __name__ == "__main__":
    typer.run(main)
