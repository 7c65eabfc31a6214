"""FlashInfer's one-sided all-to-all. Neither of its calls can be repeated alone, so only round trips are timed."""

import functools
import importlib
from collections.abc import Iterator

import torch

from ferry.bench import settings as names
from ferry.bench.case import Case
from ferry.bench.libraries import by_source
from ferry.bench.libraries.loading import torch_world
from ferry.bench.workload import Workload


def cases(work: Workload) -> Iterator[Case]:
    settings, sent = work.settings, by_source.payload_of(work)
    moe_ep, fused_moe = map(importlib.import_module, ("flashinfer.moe_ep", "flashinfer.fused_moe"))
    peer = moe_ep.NVLinkOneSidedAlltoAll(
        moe_ep.BootstrapConfig(settings.ranks, work.rank, process_group=torch_world()),
        moe_ep.MoEEpCommParams(
            settings.experts,
            settings.topk,
            settings.max_tokens or work.tokens,
            settings.hidden,
            dispatch_format=None if sent.scales is None else fused_moe.QuantFormat.DeepSeekFp8,
        ),
    )

    def dispatch() -> by_source.Payload:
        got = peer.dispatch(
            sent.rows, sent.ids, sent.weights, hidden_states_scale=sent.scales, runtime_max_tokens_per_rank=work.tokens
        )
        return by_source.Payload(got.hidden_states, got.topk_ids, got.topk_weights, got.hidden_states_scale)

    ordinary = by_source.ordinary_results(work)
    in_workspace = functools.partial(peer.get_combine_input_buffer, torch.bfloat16)
    yield by_source.round_trip(work, names.FLASHINFER, dispatch, lambda: ordinary, peer.combine)
    yield by_source.round_trip(work, names.FLASHINFER_IN_PLACE, dispatch, in_workspace, peer.combine)
    peer.destroy()
