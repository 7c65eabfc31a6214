"""The round trip of peers that give each source rank a fixed block of rows, and neither group them nor weigh them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ferry.bench import settings as names
from ferry.bench.case import Case
from ferry.bench.workload import Workload


class Payload(NamedTuple):
    rows: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    scales: torch.Tensor | None = None


def payload_of(work: Workload) -> Payload:
    """FP8 rows for decoding. The weights only travel, so they hold each token's number for the check."""
    x, ids, weights = work.torch_inputs()
    numbers = torch.arange(len(x), device=x.device)[:, None] + torch.zeros_like(weights)
    if not work.settings.decode:
        return Payload(x, ids.int(), numbers)
    return Payload(work.hardware.to_torch(work.x_fp8), ids.int(), numbers, work.hardware.to_torch(work.scales))


def round_trip(
    work: Workload,
    library: str,
    dispatch: Callable[[], Payload],
    results: Callable[[], Any],
    combine: Callable[[Any], Any],
) -> Case:
    """`results` gives the tensor that the experts write, after a dispatch."""
    rank_of = work.hardware.to_torch(work.hardware.put(work.rank_of))

    def run() -> Any:
        dispatch()
        return combine(results())

    def is_right(_: Any) -> bool:
        got = dispatch()  # the results must follow the order that this dispatch happens to give
        used = (rank_of[got.ids] == work.rank).any(1).nonzero()[:, 0]
        used = used[(used // work.tokens * work.tokens + got.weights[used, 0].long()).argsort()]
        rows = got.rows.view(torch.uint8)[used].view(got.rows.dtype)
        arrived = work.is_dispatched(rows) if got.scales is None else work.is_dispatched_fp8(rows, got.scales[used])
        filled = results().zero_()
        if arrived:
            filled[used] = work.hardware.to_torch(work.expert_rows)
        return work.is_combined(combine(filled)) and arrived

    call = names.ROUND_TRIP_FP8 if work.settings.decode else names.ROUND_TRIP
    # These calls take no SM budget, so they go beside Ferry's largest.
    return Case(call, library, run, is_right, work.settings.budgets[0])


def ordinary_results(work: Workload) -> torch.Tensor:
    settings = work.settings
    shape = settings.ranks * work.tokens, settings.hidden
    return torch.zeros(shape, dtype=torch.bfloat16, device=work.hardware.device)
