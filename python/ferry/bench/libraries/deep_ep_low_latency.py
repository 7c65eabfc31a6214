"""The low-latency calls of any `deep_ep.Buffer`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ferry._runtime.arrays import Array
from ferry.bench import settings as names
from ferry.bench.case import Case
from ferry.bench.libraries.loading import import_deep_ep, torch_world
from ferry.bench.settings import Settings
from ferry.bench.workload import Workload, Workloads


def open_buffer(settings: Settings) -> tuple[Any, int]:
    """The buffer, and its size."""
    buffer_class = import_deep_ep(str(settings.peer)).Buffer
    size = buffer_class.get_low_latency_rdma_size_hint(
        settings.max_tokens, settings.hidden, settings.ranks, settings.experts
    )
    queues = settings.experts // settings.ranks
    return buffer_class(
        torch_world(), 0, size, low_latency_mode=True, num_qps_per_rank=queues, explicitly_destroy=True
    ), size


def _used_rows(work: Workload, handle: Any) -> Array:
    """The rows in use, by expert, source rank and token. In the buffer their order changes from call to call."""
    tokens, ranges = (each.cpu().numpy() for each in handle[:2])
    indices = [
        expert * tokens.shape[1] + first + np.argsort(tokens[expert, first : first + count], kind="stable")
        for expert, runs in enumerate(ranges.tolist())
        for first, count in (divmod(run, 1 << 32) for run in runs)
    ]
    return work.hardware.put(np.concatenate(indices))


def cases(work: Workload, buffer: Any, size: int) -> Iterator[Case]:
    settings = work.settings
    from_torch = work.hardware.from_torch
    x, ids, weights = work.torch_inputs()

    def dispatch(cast: bool) -> Any:
        return buffer.low_latency_dispatch(x, ids, settings.max_tokens, settings.experts, use_fp8=cast)

    def combine(handle: Any) -> Any:
        return buffer.low_latency_combine(expert_rows, ids, weights, handle)[0]

    def round_trip() -> Any:
        handle = dispatch(True)[2]
        return combine(handle), handle

    def is_dispatched(got: Any) -> bool:
        return work.is_dispatched(from_torch(got[0].flatten(0, 1))[_used_rows(work, got[2])])

    def is_dispatched_cast(got: Any) -> bool:
        rows, scales = (from_torch(each.contiguous()) for each in got[0])
        return work.is_dispatched_cast(rows, scales, _used_rows(work, got[2]))

    def is_round_trip(got: Any) -> bool:
        # The experts' rows must follow the order that this dispatch happened to give.
        work.scatter_results(from_torch(expert_rows), _used_rows(work, got[1]))
        return work.is_combined(combine(got[1]))

    expert_rows, _, first_handle, *_ = dispatch(False)
    work.scatter_results(from_torch(expert_rows), _used_rows(work, first_handle))
    runs: dict[str, tuple[Any, Any]] = {
        names.DISPATCH: (lambda: dispatch(False), is_dispatched),
        names.DISPATCH_CAST: (lambda: dispatch(True), is_dispatched_cast),
        names.COMBINE: (lambda: combine(first_handle), work.is_combined),
        names.ROUND_TRIP_CAST: (round_trip, is_round_trip),
    }
    for call, (run, is_right) in runs.items():
        crossed = work.bytes_crossed(call, slots_out=True, slots_back=True)
        # These calls take no SM budget, so they go beside Ferry's largest.
        yield Case(call, names.DEEP_EP, run, is_right, settings.budgets[0], crossed, size)


def all_cases(settings: Settings, workload: Workloads) -> Iterator[tuple[Workload, Case]]:
    """Every batch, on one buffer."""
    buffer, size = open_buffer(settings)
    for work in (workload(tokens, "padded") for tokens in settings.batches):
        yield from ((work, case) for case in cases(work, buffer, size))
    buffer.destroy()
