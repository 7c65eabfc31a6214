"""Ferry's large batches, with ordinary tensors and with arena tensors."""

import functools
from collections.abc import Iterator
from typing import Any

import ferry
from ferry.bench import settings as names
from ferry.bench.case import Case
from ferry.bench.workload import Workload


def cases(work: Workload) -> Iterator[Case]:
    # Only the rank layout has anything to gain from the arena.
    with_arena = not (work.by_expert or work.placement)
    with work.open_exchange(work.num_rows if with_arena else None) as ep:
        for sms in work.settings.budgets:
            yield from _cases(work, ep, sms, in_arena=False)
            if with_arena:
                yield from _cases(work, ep, sms, in_arena=True)


def _cases(work: Workload, ep: ferry.Exchange, sms: int | None, in_arena: bool) -> Iterator[Case]:
    def empty(width: int, dtype: str) -> Any:
        return ep.empty((work.num_rows, width), work.hardware.dtype(dtype)) if in_arena else None

    hidden = work.settings.hidden
    plan: dict[str, Any] = {"layout": work.settings.layout, "num_sms": sms}
    out = empty(hidden, "bfloat16")
    fp8_outputs = {"out": empty(hidden, "float8_e4m3fn"), "out_scales": empty(work.scales.shape[1], "float32")}
    expert_rows = work.expert_rows
    if in_arena:
        expert_rows = empty(hidden, "bfloat16")
        expert_rows[...] = work.expert_rows

    dispatch = functools.partial(ep.dispatch, work.x, work.ids, work.weights, out=out, **plan)
    dispatch_fp8 = functools.partial(
        ep.dispatch, work.x_fp8, work.ids, work.weights, scales=work.scales, **fp8_outputs, **plan
    )
    route = dispatch().route
    dispatch_again = functools.partial(ep.dispatch, work.x, route=route, out=out, num_sms=sms)
    calls: dict[str, tuple[Any, Any]] = {
        names.DISPATCH: (lambda: dispatch().rows, work.is_dispatched),
        names.DISPATCH_REUSED: (lambda: dispatch_again().rows, work.is_dispatched),
        names.DISPATCH_FP8: (dispatch_fp8, lambda got: work.is_dispatched_fp8(got.rows, got.scales)),
        names.COMBINE: (lambda: ep.combine(expert_rows, route, num_sms=sms), work.is_combined),
        names.ROUND_TRIP: (lambda: ep.combine(expert_rows, dispatch().route, num_sms=sms), work.is_combined),
    }
    library = names.FERRY_ARENA if in_arena else names.FERRY_PLACED if work.placement else names.FERRY
    for call, (run, is_right) in calls.items():
        if in_arena:
            out[...] = 0  # or the check would pass on what the last case left
        yield Case(call, library, run, is_right, sms, exchange=ep)
