"""Times the combines of a `deep_ep` package, and Ferry's own, with and without the arguments that change their cost.

ferry run -n 8 benchmarks/combine_arguments.py --peer python
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import typer

from ferry._hardware import DeviceChoice
from ferry.bench.case import Case, Run
from ferry.bench.libraries.deep_ep_elastic_hybrid import open_elastic_buffer
from ferry.bench.libraries.deep_ep_low_latency import open_buffer
from ferry.bench.libraries.deep_ep_normal import NormalBuffer
from ferry.bench.settings import DEEP_EP
from ferry.bench.workload import Workload
from ferry.cli.options import Device
from harness import SMS, TOLERANCE, TUNING_CALLS, Baseline, Harness, Hidden, Iterations, Tokens

_DECODING_TOKENS = 128
_FP8_TOLERANCE = 2.0**-4

# A line's name, the plain call, and the call with the argument.
Lines = Iterator[tuple[str, Run, Run]]


def _normal(work: Workload) -> Lines:
    settings = work.settings
    baseline = NormalBuffer(str(settings.peer), settings.hidden, settings.experts, SMS)
    config = baseline.first_config
    x, ids, weights = work.torch_inputs()
    rows, _, row_weights, _, handle, _ = baseline.plan_and_dispatch(x, ids, weights, config)
    rows = rows.clone()  # out of the arena
    combine = functools.partial(baseline.buffer.combine, rows, handle, config=config)
    yield "Buffer.combine, topk_weights", combine, functools.partial(combine, topk_weights=row_weights)
    baseline.buffer.destroy()


def _expanded(work: Workload) -> Lines:
    settings = work.settings
    x, ids, weights = work.torch_inputs()
    buffer = open_elastic_buffer(work)
    rows, _, row_weights, handle, _ = buffer.dispatch(
        x, topk_idx=ids, topk_weights=weights, num_experts=settings.experts, num_sms=SMS, do_expand=True
    )
    combine = functools.partial(buffer.combine, rows, handle)
    yield "expanded ElasticBuffer.combine, topk_weights", combine, functools.partial(combine, topk_weights=row_weights)


def _low_latency(work: Workload) -> Lines:
    settings = work.settings
    x, ids, weights = work.torch_inputs()
    buffer, _ = open_buffer(settings)
    rows, _, handle, *_ = buffer.low_latency_dispatch(x, ids, settings.max_tokens, settings.experts, use_fp8=False)
    in_place = buffer.get_next_low_latency_combine_buffer(handle).copy_(rows)

    def combine(results: Any, **arguments: bool) -> Run:
        return lambda: buffer.low_latency_combine(results, ids, weights, handle, **arguments)

    yield "low_latency_combine, use_logfmt", combine(rows), combine(rows, use_logfmt=True)
    yield "low_latency_combine, zero_copy", combine(rows), combine(in_place, zero_copy=True)
    buffer.destroy()


def _native(work: Workload) -> Lines:
    layout: Any = work.settings.layout
    with work.open_exchange() as ep:
        got = ep.dispatch(*work.torch_inputs(), layout=layout)

        def combine(**options: Any) -> Run:
            return lambda: [ep.combine(got.rows, got.route, num_sms=SMS, **options)]

        yield f"Exchange.combine, {layout} layout, out_dtype", combine(), combine(out_dtype="float32")
        if layout == "padded":
            yield "Exchange.combine, padded layout, cast", combine(), combine(cast="fp8")


def main(
    peer: Baseline,
    tokens: Tokens = 4096,
    hidden: Hidden = 7168,
    iterations: Iterations = 20,
    device: Device = DeviceChoice.AUTO,
) -> None:
    """Time combines with and without each argument that changes their cost, and check that the sums agree."""
    harness, rows = Harness(device, peer), []
    large, small = harness.workload(tokens, hidden), harness.workload(min(tokens, _DECODING_TOKENS), hidden, True)
    for lines, work in (
        (_normal, large),
        (_expanded, large),
        (_low_latency, small),
        (_native, large),
        (_native, small),
    ):
        for name, plain, varied in lines(work):
            tolerance = _FP8_TOLERANCE if name.endswith("cast") else TOLERANCE
            harness.compare(f"{name} changes the sums", varied()[0], plain()[0], tolerance)
            cases = (Case(name, DEEP_EP, run, is_right=bool) for run in (plain, varied))  # checked above
            times = [np.median(harness.time(case, iterations, TUNING_CALLS, in_graph=work is small)) for case in cases]
            rows.append([name, str(work.tokens), *(f"{each:,.0f}" for each in times)])
    title = f"Microseconds at hidden size {hidden}: the median of {iterations} runs, on the slowest rank of each"
    harness.report(title, ["call, argument", "tokens", "plain", "with the argument"], rows)


if __name__ == "__main__":
    typer.run(main)
