"""The normal-mode calls of any `deep_ep.Buffer`, at the best of several chunk sizes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from ferry.bench import settings as names
from ferry.bench.case import Case, Run
from ferry.bench.libraries.loading import import_deep_ep, torch_world
from ferry.bench.workload import Workload

_SEND_CHUNKS = (2, 4, 6, 8, 12, 16, 24, 32)
_QUEUE_TOKENS = 256


class NormalBuffer:
    """A `deep_ep.Buffer` that is large enough for each of its configurations."""

    def __init__(self, folder: str, hidden: int, experts: int, sms: int | None) -> None:
        world, deep_ep = torch_world(), import_deep_ep(folder)
        self._experts = experts
        self.configs = {f"chunks of {chunk}": deep_ep.Config(sms or 20, chunk, _QUEUE_TOKENS) for chunk in _SEND_CHUNKS}
        self.first_config = next(iter(self.configs.values()))
        self.bytes = max(each.get_nvl_buffer_size_hint(2 * hidden, world.size()) for each in self.configs.values())
        self.buffer = deep_ep.Buffer(world, self.bytes, 0, explicitly_destroy=True)

    def plan_and_dispatch(self, rows: Any, ids: Any, weights: Any, config: Any) -> Any:
        per_rank, per_node, per_expert, in_rank, _ = self.buffer.get_dispatch_layout(ids, self._experts)
        return self.buffer.dispatch(
            rows,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            topk_idx=ids,
            topk_weights=weights,
            config=config,
        )

    def variants(self, run: Callable[[Any], Any]) -> dict[str, Run]:
        return {name: functools.partial(run, each) for name, each in self.configs.items()}

    def case(self, call: str, run: Callable[[Any], Any], is_right: Callable[[Any], bool], **more: Any) -> Case:
        """`run` takes a configuration."""
        first = functools.partial(run, self.first_config)
        return Case(call, names.DEEP_EP, first, is_right, variants=self.variants(run), **more)


def cases(work: Workload) -> Iterator[Case]:
    for sms in work.settings.budgets:
        baseline = NormalBuffer(str(work.settings.peer), work.settings.hidden, work.settings.experts, sms)
        yield from _cases(work, baseline, sms)
        baseline.buffer.destroy()


def _cases(work: Workload, baseline: NormalBuffer, sms: int | None) -> Iterator[Case]:
    buffer, case = baseline.buffer, functools.partial(baseline.case, sms=sms)
    x, ids, weights = work.torch_inputs()
    x_fp8, scales, expert_rows = map(work.hardware.to_torch, (work.x_fp8, work.scales, work.expert_rows))

    def dispatch(config: Any, rows: Any = x) -> Any:
        return baseline.plan_and_dispatch(rows, ids, weights, config)

    def combine(config: Any, handle: Any) -> Any:
        return buffer.combine(expert_rows, handle, config=config)[0]

    handle = dispatch(baseline.first_config)[4]
    yield (there := case(names.DISPATCH, dispatch, lambda got: work.is_dispatched(got[0])))
    yield case(names.DISPATCH_REUSED, lambda config: buffer.dispatch(x, handle=handle, config=config), there.is_right)
    if work.settings.hidden % 128 == 0:
        dispatch_fp8 = functools.partial(dispatch, rows=(x_fp8, scales))
        yield case(names.DISPATCH_FP8, dispatch_fp8, lambda got: work.is_dispatched_fp8(*got[0]))
    yield (back := case(names.COMBINE, lambda config: combine(config, handle), work.is_combined))
    # By now each half has been tuned by itself.
    tuned = baseline.configs[back.chosen]
    yield Case(names.ROUND_TRIP, names.DEEP_EP, lambda: combine(tuned, there.run()[4]), work.is_combined, sms)
