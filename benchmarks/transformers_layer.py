"""Times a transformers MoE layer with `ep_implementation="ferry"` beside transformers' own `"all_to_all"`.

ferry run -n 4 benchmarks/transformers_layer.py
"""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import torch
import torch.distributed as dist
import typer
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers import Qwen3MoeConfig
from transformers.distributed.expert_parallel import apply_expert_parallelism
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import ferry.torch  # noqa: F401 - registers "ferry"
from ferry._hardware import DeviceChoice
from ferry.bench.driver import in_turns
from ferry.cli.options import Device
from harness import TOPK, Harness, Hidden, Iterations, Tokens

_BASELINE, _UNLINKED, _FERRY, _GRAPH = COLUMNS = ("all_to_all", "with no transfer", "ferry", "in a graph")
_PLAN = {"experts.gate_up_proj": "grouped_gemm", "experts.down_proj": "grouped_gemm", "experts": "ep_dispatch_experts"}
_DECODING_TOKENS = (128, 16, 1)
_STEPS_IN_A_ROW = 10


class Layers:
    """The same block three times. `_UNLINKED` keeps every row on its rank, as if the links took no time."""

    def __init__(self, harness: Harness, **shape: int) -> None:
        self._harness, self._device, ranks = harness, torch.device(harness.hardware.device), harness.group.size
        native = "nccl" if self._device.type == "cuda" else "gloo"
        self.backend = native if torch.cuda.device_count() >= ranks else "gloo"  # NCCL needs a GPU for each rank
        dist.init_process_group("gloo")
        group: Any = dist.new_group(backend=self.backend)
        everyone = DeviceMesh.from_group(group, self._device.type)
        self._alone = DeviceMesh.from_group(dist.new_subgroups(1, backend=native)[0], self._device.type)
        self._shape, own = shape, shape["num_experts"] // ranks
        self.blocks = {
            _BASELINE: self._block(everyone, "all_to_all"),
            _UNLINKED: self._block(self._alone, "all_to_all", own),
            _FERRY: self._block(everyone, "ferry"),
        }

    def _block(self, mesh: DeviceMesh, implementation: str, kept: int | None = None) -> Any:
        config = Qwen3MoeConfig(**self._shape, num_experts_per_tok=TOPK, norm_topk_prob=True)
        config._experts_implementation = "auto"
        torch.manual_seed(0)
        with self._device:
            block = Qwen3MoeSparseMoeBlock(config).bfloat16()
        for weight in block.parameters():
            torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
        if kept is not None:
            for name, weight in list(block.experts.named_parameters()):
                setattr(block.experts, name, torch.nn.Parameter(weight[:kept].clone()))
            block.experts.register_forward_pre_hook(lambda _, inputs: (inputs[0], inputs[1] % kept, inputs[2]))
        return apply_expert_parallelism(block, mesh, self._alone, _PLAN, implementation)

    def tokens(self, count: int) -> Tensor:
        torch.manual_seed(1 + self._harness.group.rank)
        return torch.randn(1, count, self._shape["hidden_size"], dtype=torch.bfloat16, device=self._device)

    def training(self, count: int, iterations: int) -> dict[str, float]:
        x = self.tokens(count).requires_grad_()

        def step(block: Any) -> Any:
            block.zero_grad()
            x.grad = None
            block(x).backward(x.detach())
            return x.grad

        return self._microseconds(
            {name: functools.partial(step, each) for name, each in self.blocks.items()}, iterations, 1
        )

    @torch.no_grad()
    def decoding(self, count: int, iterations: int) -> dict[str, float]:
        x = self.tokens(count)
        steps: dict[str, Callable[[], Any]] = {name: functools.partial(each, x) for name, each in self.blocks.items()}
        if x.is_cuda:
            steps[_FERRY]()
            steps[_GRAPH] = self._harness.hardware.replayable(steps[_FERRY], counts=[1])[1]
        return self._microseconds(steps, iterations, _STEPS_IN_A_ROW)

    def _microseconds(self, steps: dict[str, Callable[[], Any]], iterations: int, in_a_row: int) -> dict[str, float]:
        results = {name: step().clone() for name, step in steps.items()}
        for name in (each for each in (_FERRY, _GRAPH) if each in results):
            self._harness.compare(f"{name!r} differs from {_BASELINE!r}", results[name], results[_BASELINE])

        def repeat(step: Callable[[], Any]) -> None:
            for _ in range(in_a_row):
                step()

        def timed(step: Callable[[], Any]) -> float:
            return self._harness.wall_time(lambda: repeat(step))[0] / in_a_row

        return self._harness.medians(in_turns(steps, timed, iterations))


def main(
    hidden: Hidden = 2048,
    intermediate: Annotated[int, typer.Option(min=1, help="The width inside an expert.")] = 768,
    experts: Annotated[int, typer.Option(min=TOPK, help="A multiple of the ranks.")] = 128,
    tokens: Tokens = 4096,
    iterations: Iterations = 9,
    device: Device = DeviceChoice.AUTO,
) -> None:
    """Time a training step and decoding steps of Qwen3-MoE's block, and check that the implementations agree."""
    harness = Harness(device)
    layers = Layers(harness, hidden_size=hidden, moe_intermediate_size=intermediate, num_experts=experts)
    times = {f"training, {tokens}": layers.training(tokens, iterations)}
    times |= {f"decoding, {count}": layers.decoding(count, iterations) for count in _DECODING_TOKENS}
    dist.destroy_process_group()
    rows = [[case, *(f"{each[name]:,.0f}" if name in each else "" for name in COLUMNS)] for case, each in times.items()]
    title = f"Microseconds for a step in BF16, top-{TOPK}; {_BASELINE} goes through {layers.backend}"
    harness.report(title, ["tokens a rank", *COLUMNS], rows)


if __name__ == "__main__":
    typer.run(main)
