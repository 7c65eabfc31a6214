"""Small batches, as a serving engine sends them: cast on the way, with static shapes, in a CUDA graph."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import ferry
from ferry._arrays import Array
from ferry.bench import settings as names
from ferry.bench.trial import Trial
from ferry.bench.workload import Workload

# The layout that each of Ferry's lines uses.
LAYOUTS = {
    names.FERRY: "padded",
    names.FERRY_PLACED: "padded",
    names.FERRY_ARENA: "padded",
    names.FERRY_HOOKS: "padded",
    names.FERRY_EXPERT: "expert",
    names.FERRY_RANK: "rank",
}


def flat(rows: Array) -> Array:
    return rows.reshape(-1, rows.shape[-1])


def scattered(work: Workload, rows: Array, places: Array) -> Array:
    """Fills `rows` with what the experts give back for the tokens at `places`."""
    rows[...] = 0
    flat(rows)[places] = work.expert_rows
    return rows


def open_exchange(work: Workload, group: ferry.Group, with_arena: bool = True) -> ferry.Exchange:
    settings = work.settings
    padded_rows = work.local_experts * settings.ranks * settings.max_tokens * work.most_repeats
    return ferry.Exchange(
        group,
        settings.experts,
        settings.hidden,
        settings.topk,
        settings.max_tokens,
        work.hardware.device,
        arena_bytes=padded_rows * (6 * settings.hidden + 8) + 4096 if with_arena else 0,
        placement=work.placement,
    )


def barrier_trial(ep: ferry.Exchange) -> Trial:
    def is_right(_: None) -> bool:
        ep.check()
        return True

    return Trial(names.BARRIER, names.FERRY, ep.barrier, is_right, bytes_crossed=0)


class _Calls:
    """One line's calls, with the tensors that they need."""

    def __init__(self, work: Workload, ep: ferry.Exchange, library: str, sms: int | None) -> None:
        self._work, self._ep, self._sms = work, ep, sms
        self._hooked = library == names.FERRY_HOOKS
        self._in_arena = library == names.FERRY_ARENA
        layout = LAYOUTS[library]
        # Room for the worst case, as an engine must leave.
        rows_a_token = {"expert": work.settings.topk, "padded": work.most_repeats, "rank": 1}[layout]
        self._room = work.settings.ranks * work.settings.max_tokens * rows_a_token
        self._plan: dict[str, Any] = {"layout": layout, "capacity": self._room}
        self._shape = (work.local_experts, self._room) if layout == "padded" else (self._room,)

        self._plain: dict[str, Any] = {"out": self._arena(work.settings.hidden, "bfloat16")}
        self._cast: dict[str, Any] = {"cast": "fp8", "scale_order": "column"}
        if self._in_arena:
            self._cast["out"] = self._arena(work.settings.hidden, "float8_e4m3fn")
            columns = ep.empty((work.local_experts, work.scales.shape[1], self._room), work.hardware.dtype("float32"))
            self._cast["out_scales"] = columns.swapaxes(1, 2)

        first = self.dispatch()
        self.route = first.route
        rows = self._arena(work.settings.hidden, "bfloat16") if self._in_arena else first.rows
        self._expert_rows = scattered(work, rows, self._places(first))

    def dispatch(self) -> ferry.Dispatched:
        return self._dispatch(self._plain)

    def dispatch_cast(self) -> ferry.Dispatched:
        return self._dispatch(self._cast)

    def combine(self, route: ferry.Route) -> Array:
        return self._call(self._ep.combine, self._ep.combine_with_hook, self._expert_rows, route)

    def is_dispatched(self, got: ferry.Dispatched) -> bool:
        self._ep.check()
        places = self._places(got)
        if got.scales is None:
            return self._work.is_dispatched(flat(got.rows)[places])
        return self._work.is_dispatched_cast(got.rows, got.scales, places)

    def clear(self) -> None:
        """Or a check would pass on what the last trial left."""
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

    def _places(self, got: ferry.Dispatched) -> Array:
        """The rows in use."""
        if len(self._shape) == 1:
            return self._work.hardware.put(np.arange(int(got.used)))
        return self._work.hardware.put(np.flatnonzero(np.arange(self._room) < np.array(got.counts.tolist())[:, None]))


def ferry_decode_trials(work: Workload, ep: ferry.Exchange, library: str, sms: int | None) -> Iterator[Trial]:
    calls = _Calls(work, ep, library, sms)
    padded = LAYOUTS[library] == "padded"
    runs: dict[str, tuple[Callable[[], Any], Callable[[Any], bool]]] = {
        names.DISPATCH: (calls.dispatch, calls.is_dispatched),
        names.DISPATCH_CAST: (calls.dispatch_cast, calls.is_dispatched),
        names.COMBINE: (lambda: calls.combine(calls.route), work.is_combined),
        names.ROUND_TRIP_CAST: (lambda: calls.combine(calls.dispatch_cast().route), work.is_combined),
    }
    for call, (run, is_right) in runs.items():
        calls.clear()
        crossed = work.bytes_crossed(call, slots_out=library == names.FERRY_ARENA, slots_back=padded)
        yield Trial(call, library, run, is_right, sms, crossed, ep.window_bytes, ep)
