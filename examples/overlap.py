"""Overlaps two micro-batches: one half of the tokens travels while the experts work on the other.

    ferry run -n 2 examples/overlap.py

It does so by hand, and with `MoE(overlap=True)`, and checks both against the plain layer. On CPUs nothing overlaps.
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor

import ferry
import ferry.torch

EXPERTS, HIDDEN, INTERMEDIATE, TOPK, TOKENS = 8, 256, 128, 2, 512


def by_hand(ep: ferry.Exchange, layer: ferry.torch.MoE, x: Tensor) -> Tensor:
    routing = layer.router(x)
    halves = zip(x.chunk(2), routing.topk_ids.chunk(2), routing.topk_weights.chunk(2), strict=True)
    # With a capacity the host does not wait for the counts, so both halves are queued at once.
    capacity = ep.group.size * TOKENS // 2 * TOPK
    arriving = [ep.dispatch_async(*half, capacity=capacity) for half in halves]
    returning = []
    for got, arrival in arriving:
        arrival.wait()
        results = layer.experts(got.rows, got.offsets, got.topk_weights)
        returning.append(ep.combine_async(results, got.route, weighted=False))
    for _, event in returning:
        event.wait()
    return torch.cat([out for out, _ in returning])


def both_passes(forward: Callable[[Tensor], Tensor], layer: torch.nn.Module, x: Tensor) -> list[Tensor]:
    out = forward(x)
    return [out.detach(), *torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])]


def compare(group: ferry.Group, device: str) -> dict[str, float]:
    """Each way's largest error in the output or a gradient, relative to that one's largest value."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    with ferry.Exchange(group, EXPERTS, HIDDEN, TOPK, max_tokens=0, device=device) as ep:
        torch.manual_seed(0)
        layer = ferry.torch.MoE(ep, INTERMEDIATE, dtype=dtype)
        torch.manual_seed(1 + group.rank)
        x = torch.randn(TOKENS, HIDDEN, dtype=dtype, device=device, requires_grad=True)
        plain = both_passes(layer, layer, x)
        layer.overlap = True
        errors = {}
        for name, forward in {"by hand": lambda x: by_hand(ep, layer, x), "overlap=True": layer}.items():
            pairs = [
                (got, wanted) for got, wanted in zip(both_passes(forward, layer, x), plain, strict=True) if len(got)
            ]
            errors[name] = max(float((got - wanted).abs().max() / wanted.abs().max()) for got, wanted in pairs)
            assert errors[name] < 8 * torch.finfo(dtype).eps + 1e-5, f"{name} is off by {errors[name]}"
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    group = ferry.Group.from_env()
    if device == "cuda":
        torch.cuda.set_device(group.rank % torch.cuda.device_count())
    for name, error in compare(group, device).items():
        print(f"rank {group.rank}, {name}: matches the plain layer to {error:.1e}\n", end="", flush=True)


if __name__ == "__main__":
    main()
