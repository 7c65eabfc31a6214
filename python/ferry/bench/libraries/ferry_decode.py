"""Small batches, as a serving engine sends them: cast on the way, with static shapes, in a CUDA graph."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import ferry
from ferry._runtime.arrays import Array
from ferry.bench import settings as names
from ferry.bench.case import Case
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
}


def _flat(rows: Array) -> Array:
    return rows.reshape(-1, rows.shape[-1])


def scattered(work: Workload, rows: Array, indices: Array) -> Array:
    """Fills `rows` with what the experts give back for the tokens at `indices`."""
    rows[...] = 0
    _flat(rows)[indices] = work.expert_rows
    return rows


def _barrier_case(ep: ferry.Exchange) -> Case:
    def is_right(_: None) -> bool:
        ep.check()
        return True

    return Case(names.BARRIER, names.FERRY, ep.barrier, is_right, bytes_crossed=0)


class _Calls:
    """One line's calls, with the tensors that they need."""

    def __init__(self, work: Workload, ep: ferry.Exchange, library: str, sms: int | None) -> None:
        self._work, self._ep, self._sms = work, ep, sms
        self._hooked = library == names.FERRY_HOOKS
        self._in_arena = library == names.FERRY_ARENA
        layout = _LAYOUTS[library]
        # Room for the worst case, as an engine must leave.
        rows_a_token = {"expert": work.settings.topk, "padded": work.most_repeats, "rank": 1}[layout]
        self._capacity = work.settings.ranks * work.settings.max_tokens * rows_a_token
        self._plan: dict[str, Any] = {"layout": layout, "capacity": self._capacity}
        self._shape = (work.local_experts, self._capacity) if layout == "padded" else (self._capacity,)

        self._plain: dict[str, Any] = {"out": self._arena(work.settings.hidden, "bfloat16")}
        self._cast: dict[str, Any] = {"cast": "fp8", "scale_order": "column"}
        if self._in_arena:
            self._cast["out"] = self._arena(work.settings.hidden, "float8_e4m3fn")
            columns = ep.empty(
                (work.local_experts, work.scales.shape[1], self._capacity), work.hardware.dtype("float32")
            )
            self._cast["out_scales"] = columns.swapaxes(1, 2)

        first = self.dispatch()
        self.route = first.route
        rows = self._arena(work.settings.hidden, "bfloat16") if self._in_arena else first.rows
        self._expert_rows = scattered(work, rows, self._used_rows(first))

    def dispatch(self) -> ferry.Dispatched:
        return self._dispatch(self._plain)

    def dispatch_cast(self) -> ferry.Dispatched:
        return self._dispatch(self._cast)

    def combine(self, route: ferry.Route) -> Array:
        return self._call(self._ep.combine, self._ep.combine_with_hook, self._expert_rows, route)

    def is_dispatched(self, got: ferry.Dispatched) -> bool:
        self._ep.check()
        indices = self._used_rows(got)
        if got.scales is None:
            return self._work.is_dispatched(_flat(got.rows)[indices])
        return self._work.is_dispatched_cast(got.rows, got.scales, indices)

    def clear(self) -> None:
        """Or a check would pass on what the last case left."""
        for options in (self._plain, self._cast):
            if options.get("out") is not None:
                options["out"].view(self._work.hardware.dtype("uint8"))[...] = 0

    def _arena(self, width: int, dtype: str) -> Array:
        return self._ep.empty((*self._shape, width), self._work.hardware.dtype(dtype)) if self._in_arena else None

    def _dispatch(self, options: dict[str, Any]) -> ferry.Dispatched:
        work, ep = self._work, self._ep
        got: ferry.Dispatched = self._call(
            ep.dispatch, ep.dispatch_with_hook, work.x, work.ids, work.weights, **self._plan, **options
        )
        return got

    def _call(self, whole: Callable[..., Any], hooked: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if not self._hooked:
            return whole(*arguments, num_sms=self._sms, **options)
        result, hook = hooked(*arguments, num_sms=self._sms, **options)
        hook()
        return result

    def _used_rows(self, got: ferry.Dispatched) -> Array:
        """The rows in use."""
        if len(self._shape) == 1:
            return self._work.hardware.put(np.arange(int(got.used)))
        return self._work.hardware.put(
            np.flatnonzero(np.arange(self._capacity) < np.array(got.counts.tolist())[:, None])
        )


def cases(work: Workload, ep: ferry.Exchange, library: str, sms: int | None) -> Iterator[Case]:
    calls = _Calls(work, ep, library, sms)
    padded = _LAYOUTS[library] == "padded"
    runs: dict[str, tuple[Callable[[], Any], Callable[[Any], bool]]] = {
        names.DISPATCH: (calls.dispatch, calls.is_dispatched),
        names.DISPATCH_CAST: (calls.dispatch_cast, calls.is_dispatched),
        names.COMBINE: (lambda: calls.combine(calls.route), work.is_combined),
        names.ROUND_TRIP_CAST: (lambda: calls.combine(calls.dispatch_cast().route), work.is_combined),
    }
    for call, (run, is_right) in runs.items():
        calls.clear()
        crossed = work.bytes_crossed(call, slots_out=library == names.FERRY_ARENA, slots_back=padded)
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
        for tokens, sms, line in itertools.product(settings.batches, settings.budgets, lines):
            work = workload(tokens, _LAYOUTS[line])
            yield from ((work, case) for case in cases(work, ep, line, sms))
