"""The later APIs of any `deep_ep` package: `ElasticBuffer` and `HybridEPBuffer`."""

from collections.abc import Callable, Iterator
from typing import Any

from ferry.bench import settings as names
from ferry.bench.case import Case
from ferry.bench.libraries.loading import import_deep_ep, torch_world
from ferry.bench.settings import Api
from ferry.bench.workload import Workload

# Takes an earlier handle or None, and returns the rows, their weights and a handle.
Dispatch = Callable[[Any], tuple[Any, Any, Any]]
Combine = Callable[[Any, Any], Any]


def open_elastic_buffer(work: Workload) -> Any:
    settings = work.settings
    return import_deep_ep(str(settings.peer), "ElasticBuffer").ElasticBuffer(
        torch_world(),
        num_max_tokens_per_rank=settings.max_tokens or work.tokens,
        hidden=settings.hidden,
        num_topk=settings.topk,
        deterministic=True,
    )


def _elastic(work: Workload, sms: int | None) -> tuple[Dispatch, Combine]:
    settings, (x, ids, weights), buffer = work.settings, work.torch_inputs(), open_elastic_buffer(work)

    def dispatch(handle: Any) -> tuple[Any, Any, Any]:
        routing = (
            {"topk_idx": ids, "topk_weights": weights, "do_cpu_sync": not settings.decode} if handle is None else {}
        )
        rows, _, row_weights, handle, _ = buffer.dispatch(
            x, num_experts=settings.experts, num_sms=sms or 0, handle=handle, do_expand=work.by_expert, **routing
        )
        return rows, row_weights, handle

    return dispatch, lambda rows, handle: buffer.combine(rows, handle)[0]


def _hybrid(work: Workload, sms: int | None) -> tuple[Dispatch, Combine]:
    settings = work.settings
    x, ids, weights = work.torch_inputs()
    probs = weights.new_zeros(work.tokens, settings.experts).scatter(1, ids, weights)
    routing_map = probs.bool().scatter(1, ids, True)
    buffer = import_deep_ep(str(settings.peer), "HybridEPBuffer").HybridEPBuffer(
        torch_world(),
        settings.hidden,
        work.tokens,
        work.local_experts,
        num_sms_dispatch_api=sms,
        num_sms_combine_api=sms,
    )

    def dispatch(handle: Any) -> tuple[Any, Any, Any]:
        given = (
            {"routing_map": routing_map, "probs": probs} if handle is None else {"num_permuted_tokens": work.num_rows}
        )
        rows, row_weights, _, _, handle = buffer.dispatch_with_permute(hidden=x, handle=handle, **given)
        return rows, row_weights, handle

    return dispatch, lambda rows, handle: buffer.combine_with_unpermute(hidden=rows, handle=handle)[0]


def cases(work: Workload) -> Iterator[Case]:
    for sms in work.settings.budgets:
        dispatch, combine = (_elastic if work.settings.api == Api.ELASTIC else _hybrid)(work, sms)
        yield from _cases(work, dispatch, combine, sms)


def _cases(work: Workload, dispatch: Dispatch, combine: Combine, sms: int | None) -> Iterator[Case]:
    used, is_combined = slice(work.num_rows), work.is_combined
    expert_rows, weights, handle = dispatch(None)
    # These combines apply no weights, so the experts do.
    expert_rows[used] = work.hardware.to_torch(work.expert_rows) * (weights[used, None] if work.by_expert else 1)

    def is_dispatched(got: Any) -> bool:
        return work.is_dispatched(got[0][used])

    yield Case(names.DISPATCH, names.DEEP_EP, lambda: dispatch(None), is_dispatched, sms)
    yield Case(names.COMBINE, names.DEEP_EP, lambda: combine(expert_rows, handle), is_combined, sms)
    if not work.settings.decode:
        yield Case(names.DISPATCH_REUSED, names.DEEP_EP, lambda: dispatch(handle), is_dispatched, sms)
        yield Case(names.ROUND_TRIP, names.DEEP_EP, lambda: combine(expert_rows, dispatch(None)[2]), is_combined, sms)
