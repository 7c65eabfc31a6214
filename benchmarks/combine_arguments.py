"""Times the combines of a `deep_ep` package with and without the arguments that change their cost.

ferry run -n 8 benchmarks/combine_arguments.py --peer python
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import typer

from ferry._hardware import DeviceChoice
from ferry.bench.baseline_trials import torch_world
from ferry.bench.peer_decode_trials import open_buffer
from ferry.bench.peer_trials import PeerBuffer, import_peer
from ferry.bench.workload import Workload
from harness import SMS, TOPK, Device, Harness, Hidden, Iterations, Peer, Tokens, torch_inputs

_DECODING_TOKENS = 128

# A line's name, the plain call, and the call with the argument.
Lines = Iterator[tuple[str, Callable[[], Any], Callable[[], Any]]]


def _normal(work: Workload) -> Lines:
    settings = work.settings
    peer = PeerBuffer(str(settings.peer), settings.hidden, settings.experts, SMS)
    config = next(iter(peer.configs.values()))
    x, ids, weights = torch_inputs(work)
    rows, _, row_weights, _, handle, _ = peer.plan_and_dispatch(x, ids, weights, config)
    rows = rows.clone()  # out of the arena
    combine = functools.partial(peer.buffer.combine, rows, handle, config=config)
    yield "Buffer.combine, topk_weights", combine, functools.partial(combine, topk_weights=row_weights)
    peer.buffer.destroy()


def _expanded(work: Workload) -> Lines:
    settings = work.settings
    x, ids, weights = torch_inputs(work)
    buffer = import_peer(str(settings.peer), "ElasticBuffer").ElasticBuffer(
        torch_world(), num_max_tokens_per_rank=work.tokens, hidden=settings.hidden, num_topk=TOPK, deterministic=True
    )
    rows, _, row_weights, handle, _ = buffer.dispatch(
        x, topk_idx=ids, topk_weights=weights, num_experts=settings.experts, num_sms=SMS, do_expand=True
    )
    combine = functools.partial(buffer.combine, rows, handle)
    yield "expanded ElasticBuffer.combine, topk_weights", combine, functools.partial(combine, topk_weights=row_weights)


def _low_latency(work: Workload) -> Lines:
    settings = work.settings
    x, ids, weights = torch_inputs(work)
    buffer, _ = open_buffer(settings)
    rows, _, handle, *_ = buffer.low_latency_dispatch(x, ids, settings.max_tokens, settings.experts, use_fp8=False)
    in_place = buffer.get_next_low_latency_combine_buffer(handle).copy_(rows)

    def combine(results: Any, **arguments: bool) -> Callable[[], Any]:
        return lambda: buffer.low_latency_combine(results, ids, weights, handle, **arguments)

    yield "low_latency_combine, use_logfmt", combine(rows), combine(rows, use_logfmt=True)
    yield "low_latency_combine, zero_copy", combine(rows), combine(in_place, zero_copy=True)
    buffer.destroy()


def main(
    peer: Peer,
    tokens: Tokens = 4096,
    hidden: Hidden = 7168,
    iterations: Iterations = 20,
    device: Device = DeviceChoice.AUTO,
) -> None:
    """Time combines with and without topk_weights, use_logfmt and zero_copy, and check that the sums agree."""
    harness, rows = Harness(device, peer), []
    large, small = harness.workload(tokens, hidden), harness.workload(min(tokens, _DECODING_TOKENS), hidden, True)
    for lines, work in ((_normal, large), (_expanded, large), (_low_latency, small)):
        for name, plain, varied in lines(work):
            harness.compare(f"{name} changes the sums", varied()[0], plain()[0])
            times = [harness.microseconds(run, iterations, in_graph=work is small) for run in (plain, varied)]
            rows.append([name, str(work.tokens), *(f"{each:,.0f}" for each in times)])
    title = f"Microseconds at hidden size {hidden}: the median of {iterations} runs, on the slowest rank of each"
    harness.report(title, ["call, argument", "tokens", "plain", "with the argument"], rows)


if __name__ == "__main__":
    typer.run(main)
