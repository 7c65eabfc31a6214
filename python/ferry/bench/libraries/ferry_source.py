"""Decoding in the source layout. A route serves one combine there, so only round trips are timed."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import ferry
from ferry._runtime.arrays import Array
from ferry.bench import settings as names
from ferry.bench.case import Case
from ferry.bench.workload import Workload


def can_run(work: Workload, ep: ferry.Exchange) -> bool:
    return max(ep.network.nodes) == 0 and work.settings.hidden % 16 == 0


def cases(work: Workload, ep: ferry.Exchange, library: str, sms: int | None) -> Iterator[Case]:
    hardware = work.hardware
    send = functools.partial(
        ep.dispatch, topk_ids=work.ids, topk_weights=work.weights, layout="source", capacity=work.tokens, num_sms=sms
    )
    ordinary = work.xp.stack([work.values] * work.settings.ranks)

    def results_for(got: ferry.Dispatched) -> Array:
        return ep.combine_buffer(got.route, "bfloat16") if library == names.FERRY_SOURCE_BUFFER else ordinary

    def round_trip(dispatch: Any) -> Array:
        got = dispatch()
        return ep.combine(results_for(got), got.route, num_sms=sms)

    def is_right(dispatch: Any, is_cast: bool, _: Any) -> bool:
        got = dispatch()  # the views hold only until the combine
        used = hardware.put(np.flatnonzero((np.array(got.topk_ids.tolist()) >= 0).any(2)))
        if is_cast:
            arrived = work.is_dispatched_cast(got.rows, got.scales, used)
        else:
            rows, scales = (
                each.reshape(-1, each.shape[2]) for each in (got.rows.view(hardware.dtype("uint8")), got.scales)
            )
            arrived = work.is_dispatched_fp8(rows[used].view(got.rows.dtype), scales[used])
        results = work.scatter_results(results_for(got), used) if arrived else results_for(got)
        return work.is_combined(ep.combine(results, got.route, num_sms=sms)) and arrived

    dispatches = {
        names.ROUND_TRIP_FP8: functools.partial(send, work.x_fp8, scales=work.scales),
        names.ROUND_TRIP_CAST: functools.partial(send, work.x, cast="fp8"),
    }
    for call, dispatch in dispatches.items():
        check = functools.partial(is_right, dispatch, call == names.ROUND_TRIP_CAST)
        run = functools.partial(round_trip, dispatch)
        yield Case(call, library, run, check, sms, work.bytes_crossed(call), ep.window_bytes, ep)
