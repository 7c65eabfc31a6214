"""Times how long the calls of a `deep_ep.Buffer` keep the host busy.

ferry run -n 2 benchmarks/host_time.py --peer DIR
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import typer

from ferry._hardware import Cpu, DeviceChoice
from ferry.bench.libraries.deep_ep_low_latency import open_buffer
from ferry.bench.libraries.deep_ep_normal import NormalBuffer
from ferry.bench.workload import Workload
from ferry.cli.options import Device
from harness import SMS, Baseline, Harness, Hidden, Iterations, Tokens

_CALLS_IN_A_ROW = 25  # too few to fill a GPU's queue

# A call's name, the call, and where its event is among its results.
Calls = Iterator[tuple[str, Callable[..., Any], int]]


def _normal_calls(work: Workload) -> Calls:
    settings = work.settings
    x, ids, weights = work.torch_inputs()
    baseline = NormalBuffer(str(settings.peer), settings.hidden, settings.experts, SMS)
    buffer, config = baseline.buffer, baseline.first_config
    layout = functools.partial(buffer.get_dispatch_layout, ids, settings.experts)
    per_rank, _, per_expert, in_rank, _ = layout()
    counts = {"num_tokens_per_rank": per_rank, "is_token_in_rank": in_rank, "num_tokens_per_expert": per_expert}
    dispatch = functools.partial(buffer.dispatch, x, **counts, topk_idx=ids, topk_weights=weights, config=config)
    rows, *_, handle, _ = dispatch()
    yield "get_dispatch_layout", layout, 4
    yield "dispatch", dispatch, 5
    yield "dispatch with a handle", functools.partial(buffer.dispatch, x, handle=handle, config=config), 5
    yield "combine", functools.partial(buffer.combine, rows, handle, config=config), 2
    buffer.destroy()


def _low_latency_calls(work: Workload) -> Calls:
    settings = work.settings
    x, ids, weights = work.torch_inputs()
    buffer, _ = open_buffer(settings)
    dispatch = functools.partial(buffer.low_latency_dispatch, x, ids, settings.max_tokens, settings.experts)
    yield "low_latency_dispatch", dispatch, 3
    rows, _, handle, *_ = dispatch(use_fp8=False)
    yield "low_latency_combine", functools.partial(buffer.low_latency_combine, rows, ids, weights, handle), 1
    buffer.destroy()


def _awaited(call: Callable[..., Any], event_at: int) -> None:
    call(async_finish=True)[event_at].current_stream_wait()


def _host_microseconds(harness: Harness, run: Callable[[], object], iterations: int) -> float:
    times = []
    for _ in range(iterations):
        harness.hardware.synchronize()
        harness.barrier()
        times += Cpu().time_each(run, _CALLS_IN_A_ROW)
    return harness.largest(float(np.median(times)))


def main(
    peer: Baseline,
    tokens: Tokens = 4,
    hidden: Hidden = 7168,
    iterations: Iterations = 7,
    device: Device = DeviceChoice.AUTO,
) -> None:
    """Time each call of a deep_ep.Buffer until it returns, and with async_finish until the wait on its event does."""
    harness, rows = Harness(device, peer), []
    for calls, decode in ((_normal_calls, False), (_low_latency_calls, True)):
        for name, call, event_at in calls(harness.workload(tokens, hidden, decode)):
            runs = call, functools.partial(_awaited, call, event_at)
            rows.append([name, *(f"{_host_microseconds(harness, run, iterations):,.0f}" for run in runs)])
    title = f"The host's microseconds for {tokens} tokens a rank: the median of {iterations * _CALLS_IN_A_ROW} calls"
    harness.report(title, ["call", "plain", "asynchronous"], rows)


if __name__ == "__main__":
    typer.run(main)
