"""Small batches, as a serving engine sends them: cast on the way, with static shapes, in a CUDA graph."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import ferry
from ferry._runtime.arrays import Array
from ferry.bench import settings as names
from ferry.bench.case import Case, Run
from ferry.bench.libraries import ferry_source
from ferry.bench.settings import Settings
from ferry.bench.workload import Workload, Workloads

# The layout that each of Ferry's lines uses.
_LAYOUTS = {
    names.FERRY: "padded",
    names.FERRY_PLACED: "padded",
    names.FERRY_ARENA: "padded",
    names.FERRY_HOOKS: "padded",
    names.FERRY_EXPERT: "expert",
    names.FERRY_RANK: "rank",
    names.FERRY_RANK_ARENA: "rank",
}
_BY_SOURCE = (names.FERRY_SOURCE, names.FERRY_SOURCE_BUFFER)


def _flat(rows: Array) -> Array:
    return rows.reshape(-1, rows.shape[-1])


def _barrier_case(ep: ferry.Exchange) -> Case:
    def is_right(_: None) -> bool:
        ep.check()
        return True

    return Case(names.BARRIER, names.FERRY, ep.barrier, is_right, bytes_crossed=0)


def _calling_its_hook(hooked: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        result, hook = hooked(*arguments, **options)
        hook()
        return result

    return call


def _used_rows(work: Workload, got: ferry.Dispatched) -> Array:
    """Their indices among the flattened rows."""
    if got.rows.ndim == 2:
        return work.hardware.put(np.arange(int(got.used)))
    return work.hardware.put(np.flatnonzero(np.arange(got.rows.shape[1]) < np.array(got.counts.tolist())[:, None]))


def cases(work: Workload, ep: ferry.Exchange, library: str, sms: int | None) -> Iterator[Case]:
    settings, dtype, layout = work.settings, work.hardware.dtype, _LAYOUTS[library]
    in_arena = library in (names.FERRY_ARENA, names.FERRY_RANK_ARENA)
    # Room for the worst case, as an engine must leave.
    rows_a_token = {"expert": settings.topk, "padded": work.most_repeats, "rank": 1}[layout]
    capacity = settings.ranks * settings.max_tokens * rows_a_token

    plain: dict[str, Any] = {"out": None}
    cast: dict[str, Any] = {"cast": "fp8", "scale_order": "column"}
    fp8: dict[str, Any] = {"scales": work.scales}
    groups = (work.local_experts,) if layout == "padded" else ()
    shape, scale_columns = (*groups, capacity, settings.hidden), work.scales.shape[1]
    if in_arena:
        plain["out"], cast["out"] = ep.empty(shape, dtype("bfloat16")), ep.empty(shape, dtype("float8_e4m3fn"))
        columns = ep.empty((*groups, scale_columns, capacity), dtype("float32"))
        cast["out_scales"] = columns.swapaxes(-1, -2)
        fp8 |= {"out": cast["out"], "out_scales": columns.reshape(*groups, capacity, scale_columns)}

    hooked = library == names.FERRY_HOOKS
    send: Any = _calling_its_hook(ep.dispatch_with_hook) if hooked else ep.dispatch
    combine: Any = _calling_its_hook(ep.combine_with_hook) if hooked else ep.combine

    def dispatch(rows: Array = work.x, **options: Any) -> Any:
        return send(rows, work.ids, work.weights, layout=layout, capacity=capacity, num_sms=sms, **options)

    def is_dispatched(got: ferry.Dispatched) -> bool:
        ep.check()
        indices = _used_rows(work, got)
        if got.scales is None:
            return work.is_dispatched(_flat(got.rows)[indices])
        return work.is_dispatched_cast(got.rows, got.scales, indices)

    first = dispatch(**plain)
    results = ep.empty(shape, dtype("bfloat16")) if in_arena else first.rows
    work.scatter_results(results, _used_rows(work, first))

    def round_trip_fp8() -> Any:
        got = dispatch(work.x_fp8, **fp8)
        return got, combine(results, got.route, num_sms=sms)

    def is_round_trip_fp8(both: Any) -> bool:
        (got, sums), used = both, slice(work.num_rows)
        return work.is_dispatched_fp8(got.rows[used], got.scales[used]) and work.is_combined(sums)

    runs: dict[str, tuple[Run, Callable[[Any], bool]]] = {
        names.DISPATCH: (lambda: dispatch(**plain), is_dispatched),
        names.DISPATCH_CAST: (lambda: dispatch(**cast), is_dispatched),
        names.COMBINE: (lambda: combine(results, first.route, num_sms=sms), work.is_combined),
        names.ROUND_TRIP_CAST: (lambda: combine(results, dispatch(**cast).route, num_sms=sms), work.is_combined),
    }
    if layout == "rank":  # as the peers that do not group by expert are timed
        runs[names.ROUND_TRIP_FP8] = round_trip_fp8, is_round_trip_fp8
    for call, (run, is_right) in runs.items():
        if in_arena:  # or a check would pass on what the last case left
            plain["out"][...] = cast["out"].view(dtype("uint8"))[...] = 0
        crossed = work.bytes_crossed(call, slots_out=library == names.FERRY_ARENA, slots_back=layout == "padded")
        yield Case(call, library, run, is_right, sms, crossed, ep.window_bytes, ep)


def all_cases(settings: Settings, workload: Workloads) -> Iterator[tuple[Workload, Case]]:
    """Every batch, budget and line, on one exchange."""
    first = workload(settings.batches[0], "padded")
    placed = first.placement is not None
    lines = [line for line in _LAYOUTS if (line == names.FERRY_PLACED) == placed]
    padded_rows = first.local_experts * settings.ranks * settings.max_tokens * first.most_repeats
    with first.open_exchange(None if placed else padded_rows) as ep:
        if not placed:
            yield first, _barrier_case(ep)
        if not placed and ferry_source.can_run(first, ep):
            lines += _BY_SOURCE
        for tokens, sms, line in itertools.product(settings.batches, settings.budgets, lines):
            work = workload(tokens, _LAYOUTS.get(line, "rank"))
            cases_of_line = ferry_source.cases if line in _BY_SOURCE else cases
            yield from ((work, case) for case in cases_of_line(work, ep, line, sms))
