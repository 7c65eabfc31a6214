"""vLLM's default: every token goes to every rank in an all-gather, and a reduce-scatter sums the results."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from ferry.bench import settings as names
from ferry.bench.case import Case
from ferry.bench.libraries import by_source
from ferry.bench.libraries.loading import torch_world
from ferry.bench.workload import Workload


def cases(work: Workload) -> Iterator[Case]:
    settings, group = work.settings, torch_world()
    if settings.device == "cuda":
        group = dist.new_group(backend="nccl")
    # vLLM gathers these in one launch. Here they are packed beforehand, which is not timed.
    parts = [part for part in by_source.payload_of(work) if part is not None]
    packed = torch.cat([part.view(torch.uint8) for part in parts], 1)
    gathered = packed.new_empty((settings.ranks * work.tokens, packed.shape[1]))
    pieces = torch.split(gathered, [part.shape[1] * part.element_size() for part in parts], 1)
    received = by_source.Payload(*(piece.view(part.dtype) for piece, part in zip(pieces, parts, strict=True)))

    def dispatch() -> by_source.Payload:
        dist.all_gather_into_tensor(gathered, packed, group)
        return received

    def combine(results: torch.Tensor) -> Any:
        sums = results.new_empty((work.tokens, settings.hidden))
        dist.reduce_scatter_tensor(sums, results, group=group)
        return sums

    results = by_source.ordinary_results(work)
    case = by_source.round_trip(work, names.ALL_GATHER, dispatch, lambda: results, combine)
    case.bytes_crossed = settings.ranks * (settings.ranks - 1) * work.tokens * sum(work.row_bytes(case.call))
    yield case
