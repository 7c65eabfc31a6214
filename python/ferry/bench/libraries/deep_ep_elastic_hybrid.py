"""The later APIs of any `deep_ep` package: `ElasticBuffer` and `HybridEPBuffer`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ferry.bench import settings as names
from ferry.bench.case import Case
from ferry.bench.libraries.loading import import_deep_ep, torch_world
from ferry.bench.settings import Api
from ferry.bench.workload import Workload

# hybrid-ep wants the same number of tokens on every rank, and a multiple of this.
_HYBRID_TOKEN_MULTIPLE = 16


class _Calls(NamedTuple):
    dispatch: Callable[[Any], tuple[Any, Any, Any]]  # from an earlier handle or None to the rows, weights and handle
    combine: Callable[[Any, Any], Any]
    used_rows: Callable[[Any], Any]  # from a handle to their indices, by expert, source rank and token


def open_elastic_buffer(work: Workload) -> Any:
    settings = work.settings
    return import_deep_ep(str(settings.peer), "ElasticBuffer").ElasticBuffer(
        torch_world(),
        num_max_tokens_per_rank=settings.max_tokens or work.tokens,
        hidden=settings.hidden,
        num_topk=settings.topk,
    )


def _elastic(work: Workload, sms: int | None) -> _Calls:
    settings, (x, ids, weights), buffer = work.settings, work.torch_inputs(), open_elastic_buffer(work)

    def dispatch(handle: Any) -> tuple[Any, Any, Any]:
        routing = (
            {"topk_idx": ids, "topk_weights": weights, "do_cpu_sync": not settings.decode} if handle is None else {}
        )
        rows, _, row_weights, handle, _ = buffer.dispatch(
            x, num_experts=settings.experts, num_sms=sms or 0, handle=handle, do_expand=work.by_expert, **routing
        )
        return rows, row_weights, handle

    def used_rows(handle: Any) -> Any:
        """DeepEP is quicker when it need not keep an order, so the order is read from each handle."""
        tokens = handle.recv_src_metadata[: int(handle.psum_num_recv_tokens_per_scaleup_rank[-1])].cpu().numpy()
        sources, rows = tokens[:, 0], tokens[:, 2:]
        if work.by_expert:
            sources = sources[np.nonzero(rows >= 0)[0]][rows[rows >= 0].argsort()]
        return work.in_source_order(sources)

    return _Calls(dispatch, lambda rows, handle: buffer.combine(rows, handle)[0], used_rows)


def _hybrid(work: Workload, sms: int | None) -> _Calls:
    settings = work.settings
    own_x, ids, weights = work.torch_inputs()
    tokens = work.tokens + -work.tokens % _HYBRID_TOKEN_MULTIPLE
    x = torch.nn.functional.pad(own_x, (0, 0, 0, tokens - len(own_x)))
    probs = weights.new_zeros(tokens, settings.experts)
    routing_map = probs.bool()
    token, slot = (ids >= 0).nonzero().T
    probs[token, ids[token, slot]], routing_map[token, ids[token, slot]] = weights[token, slot], True
    buffer = import_deep_ep(str(settings.peer), "HybridEPBuffer").HybridEPBuffer(
        torch_world(),
        settings.hidden,
        tokens,
        work.local_experts,
        num_sms_dispatch_api=sms,
        num_sms_combine_api=sms,
        enable_custom_allgather=True,  # or the routing would go through gloo
    )

    def dispatch(handle: Any) -> tuple[Any, Any, Any]:
        given = (
            {"routing_map": routing_map, "probs": probs} if handle is None else {"num_permuted_tokens": work.num_rows}
        )
        rows, row_weights, _, _, handle = buffer.dispatch_with_permute(hidden=x, handle=handle, **given)
        return rows, row_weights, handle

    def combine(rows: Any, handle: Any) -> Any:
        return buffer.combine_with_unpermute(hidden=rows, handle=handle)[0][: len(own_x)]

    return _Calls(dispatch, combine, lambda _: work.hardware.put(np.arange(work.num_rows)))


def cases(work: Workload) -> Iterator[Case]:
    for sms in work.settings.budgets:
        yield from _cases(work, (_elastic if work.settings.api == Api.ELASTIC else _hybrid)(work, sms), sms)


def _cases(work: Workload, calls: _Calls, sms: int | None) -> Iterator[Case]:
    dispatch, combine, used_rows = calls
    case = functools.partial(Case, library=names.DEEP_EP, sms=sms)

    def is_dispatched(got: Any) -> bool:
        return work.is_dispatched(got[0][used_rows(got[2])])

    def results_of(got: Any) -> Any:
        """These combines apply no weights, so the experts do."""
        (rows, weights, handle), results = got, work.hardware.to_torch(work.expert_rows)
        used = used_rows(handle)
        rows[used] = (results * weights[used, None]).to(rows.dtype) if work.by_expert else results
        return rows

    def is_round_trip(_: Any) -> bool:
        got = dispatch(None)  # the results must follow the order that this dispatch happens to give
        return work.is_combined(combine(results_of(got), got[2]))

    yield case(names.DISPATCH, run=lambda: dispatch(None), is_right=is_dispatched)
    first = dispatch(None)
    results, handle = results_of(first), first[2]
    yield case(names.COMBINE, run=lambda: combine(results, handle), is_right=work.is_combined)
    if not work.settings.decode:
        yield case(names.DISPATCH_REUSED, run=lambda: dispatch(handle), is_right=is_dispatched)
        yield case(names.ROUND_TRIP, run=lambda: combine(results, dispatch(None)[2]), is_right=is_round_trip)
