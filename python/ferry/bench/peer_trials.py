"""Any `deep_ep` package that has DeepEP's first API, at the best of several chunk sizes."""

import functools
import importlib.machinery
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ferry.bench import settings as names
from ferry.bench.baseline_trials import torch_world
from ferry.bench.trial import Trial
from ferry.bench.workload import Workload
from ferry.errors import InvalidValue

_SEND_CHUNKS = (2, 4, 6, 8, 12, 16, 24, 32)
_QUEUE_TOKENS = 256


def import_peer(folder: str, buffer_class: str = "Buffer") -> Any:
    if "deep_ep" not in sys.modules:
        sys.path.insert(0, folder)
        # An editable install's own finder would otherwise answer first, with Ferry's package.
        sys.meta_path.insert(0, importlib.machinery.PathFinder)
    deep_ep = importlib.import_module("deep_ep")
    if not hasattr(deep_ep, buffer_class):
        raise InvalidValue(
            f"the deep_ep in {folder} has no {buffer_class}; use another version of it, or another --api"
        )
    return deep_ep


class PeerBuffer:
    """The peer's buffer, with room for each of its configurations."""

    def __init__(self, folder: str, hidden: int, experts: int, sms: int | None) -> None:
        world, deep_ep = torch_world(), import_peer(folder)
        self._experts = experts
        self.configs = {f"chunks of {chunk}": deep_ep.Config(sms or 20, chunk, _QUEUE_TOKENS) for chunk in _SEND_CHUNKS}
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

    def variants(self, run: Callable[[Any], Any]) -> dict[str, Callable[[], Any]]:
        return {name: functools.partial(run, each) for name, each in self.configs.items()}


def peer_trials(work: Workload, folder: str) -> Iterator[Trial]:
    for sms in work.settings.budgets:
        peer = PeerBuffer(folder, work.settings.hidden, work.settings.experts, sms)
        yield from _trials(work, peer, sms)
        peer.buffer.destroy()


def _trials(work: Workload, peer: PeerBuffer, sms: int | None) -> Iterator[Trial]:
    buffer, configs = peer.buffer, peer.configs
    to_torch, from_torch = work.hardware.to_torch, work.hardware.from_torch
    x, x_fp8, scales, ids, weights, expert_rows = map(
        to_torch, (work.x, work.x_fp8, work.scales, work.ids, work.weights, work.expert_rows)
    )

    def dispatch(rows: Any, config: Any) -> Any:
        return peer.plan_and_dispatch(rows, ids, weights, config)

    def trial(call: str, run: Callable[[Any], Any], is_right: Callable[[Any], bool]) -> Trial:
        variants = peer.variants(run)
        return Trial(call, names.PEER, next(iter(variants.values())), is_right, sms, variants=variants)

    def is_dispatched(got: Any) -> bool:
        return work.is_dispatched(from_torch(got[0]))

    def is_combined(got: Any) -> bool:
        return work.is_combined(from_torch(got[0]))

    handle = dispatch(x, next(iter(configs.values())))[4]
    yield (there := trial(names.DISPATCH, lambda config: dispatch(x, config), is_dispatched))
    yield trial(names.DISPATCH_REUSED, lambda config: buffer.dispatch(x, handle=handle, config=config), is_dispatched)
    if work.settings.hidden % 128 == 0:
        yield trial(
            names.DISPATCH_FP8,
            lambda config: dispatch((x_fp8, scales), config),
            lambda got: work.is_dispatched_fp8(*map(from_torch, got[0])),
        )
    yield (back := trial(names.COMBINE, lambda config: buffer.combine(expert_rows, handle, config=config), is_combined))

    # By now each half has been tuned by itself.
    def round_trip() -> Any:
        return buffer.combine(expert_rows, there.run()[4], config=configs[back.chosen])

    yield Trial(names.ROUND_TRIP, names.PEER, round_trip, is_combined, sms)
