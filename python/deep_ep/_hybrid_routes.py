"""The routes of `HybridEPBuffer`, whose tokens choose experts by a map and may choose any number."""

from typing import Any, NamedTuple

import torch

import ferry
from deep_ep._errors import InvalidValue, unnamed
from deep_ep._plan import Plan, combine_unweighted
from deep_ep._scope import ARRIVALS, RECEIVED, ROWS, SCALES, SENT, SUMMARY, TOPK_WEIGHTS, BufferScope
from deep_ep._tensors import Payload, Tensor, maybe_view, round_up, view
from ferry import _native
from ferry._runtime.arrays import Shape
from ferry._runtime.streams import is_capturing
from ferry.results import COUNTS_AT, NEEDED_AT, OVERFLOW_AT


class Permuted(NamedTuple):
    """The rows of a dispatch with permutation, or of one along its handle."""

    rows: Tensor
    scales: Tensor | None
    probs: Tensor | None


class TokenRoute:
    """A row for each token and rank. Probabilities and the map travel in calls of their own."""

    def __init__(self, scope: BufferScope, payload: Payload, routing_map: Tensor) -> None:
        runtime = scope.runtime
        tokens, experts = routing_map.shape
        self.local = slice(runtime.rank * experts // runtime.ranks, (runtime.rank + 1) * experts // runtime.ranks)
        in_rank = routing_map.reshape(tokens, runtime.ranks, experts // runtime.ranks).any(2)
        no_counts = torch.zeros(runtime.ranks, dtype=torch.int32, device=scope.runtime.device)
        extras = _native.RoutingExtras.by_ranks(view("routing_map", in_rank), view("", no_counts))
        self.route, _ = scope.dispatch(payload, None, None, extras, layout="rank")
        self._tables = scope.outputs[SENT], scope.outputs[RECEIVED]  # which the route points into
        self.experts = experts

    def send(self, scope: BufferScope, rows: Tensor) -> Tensor:
        return scope.dispatch_along(Payload(rows), self.route)[0]

    def local_map(self, scope: BufferScope, routing_map: Tensor) -> Tensor:
        return self.send(scope, routing_map)[:, self.local].bool()

    def combine(self, scope: BufferScope, rows: Any) -> Tensor:
        return scope.combine(rows, self.route, [])


def _rows_wanted(given: int | None, needed: int) -> int:
    if given is not None and given < needed:
        raise InvalidValue(f"num_permuted_tokens is {given}, and {needed} rows came; raise it, or pass None")
    return needed if given is None else given


def _with_rows(scope: BufferScope, rows: int | None) -> None:
    def reshape(output: int, shape: Shape) -> Shape:
        return (_rows_wanted(rows, shape[0]), *shape[1:]) if output in (ROWS, SCALES, TOPK_WEIGHTS) else shape

    scope.reshape = None if rows is None else reshape


# torchtitan passes no probs on a rank with no rows, and still needs those of its own tokens.
def _wants_probs(hidden: Tensor, probs: Tensor | None) -> bool:
    return probs is not None or len(hidden) == 0


class ListedRoute:
    """Ferry's expert layout, on each token's experts listed in rising order. It serves up to 32 a token."""

    def __init__(self, scope: BufferScope, routing_map: Tensor, probs: Tensor | None, width: int) -> None:
        tokens, self.experts = routing_map.shape
        self.ids = scope.empty((tokens, width))
        self._weights = None if probs is None else scope.empty((tokens, width), torch.float32)
        views = view("routing_map", routing_map), maybe_view("probs", probs), view("", self.ids)
        try:
            scope.runtime.native.list_experts(*views, maybe_view("", self._weights), scope.num_sms, scope.stream)
        except ferry.Error as error:
            raise unnamed(error) from None

    def plan_and_dispatch(
        self, scope: BufferScope, payload: Payload, multiple: int, rows: int | None, blocks: bool
    ) -> Permuted:
        """Raises `Overflow` on all ranks if it blocks and a token has more experts than the lists hold."""
        runtime = scope.runtime
        local = self.experts // runtime.ranks
        source_ends, expert_ends = scope.empty((runtime.ranks,)), scope.empty((local,))
        extras = _native.RoutingExtras.listed(False, 0, view("", source_ends), view("", expert_ends), 1, None, None)
        _with_rows(scope, rows if blocks else None)
        room = {} if blocks else {"capacity": rows, "overflow": "drop"}
        route, counts = scope.dispatch(
            payload, self.ids, self._weights, extras, align=multiple, num_experts=self.experts, **room
        )
        made, self._weights = scope.outputs, None
        self.plan = Plan(route, made[SENT], made[RECEIVED], made[ARRIVALS], expert_ends)
        summary = made[SUMMARY]
        self.counts = summary[COUNTS_AT : COUNTS_AT + local]
        if counts is None:
            self.padded_counts, self.arrived = summary[COUNTS_AT + local :].diff().long(), source_ends[-1:]
            self.overflow = (summary[NEEDED_AT : NEEDED_AT + 1] > route.rows).int()
        else:
            self.padded_counts = on_host([round_up(each, multiple) for each in counts], torch.int64, scope)
            self.overflow = summary[OVERFLOW_AT : OVERFLOW_AT + 1].clone()  # with a version of its own
            self.arrived = on_host([route.max_arrivals], torch.int32, scope)
        return Permuted(made[ROWS], made[SCALES], made[TOPK_WEIGHTS])

    def places(self, least_rows: int) -> Tensor:
        """int32 [tokens received or more, local experts]: each pair's row, or -1."""
        rows = self.plan.arrivals[:, 2:].contiguous()
        places = rows.new_full((max(least_rows, len(rows)), len(self.counts)), -1)
        # A slot that is elsewhere falls on expert 0, where its -1 loses to any row.
        return places.scatter_reduce_(1, torch.bucketize(rows, self.plan.expert_ends, right=True), rows, "amax")

    def dispatch(self, scope: BufferScope, payload: Payload, probs: Tensor | None, rows: int | None) -> Permuted:
        weights = None if probs is None else Payload(probs.gather(1, self.ids.clamp(min=0).long()))
        is_cut = rows is not None and self._route_for(scope, rows).rows < self.plan.route.rows
        _with_rows(scope, None if is_cut else rows)
        received, scales = scope.dispatch_along(payload, self.plan.route)
        _with_rows(scope, None)
        if is_cut:  # afterwards, since the padding may reach further
            received, scales = received[:rows].clone(), None if scales is None else scales[:rows].clone()
        return Permuted(
            received, scales, None if weights is None else self.plan.send_weights(scope, weights, len(received))
        )

    def _route_for(self, scope: BufferScope, rows: int) -> _native.Route:
        """A caller may leave out the rows after the last one in use. The host then waits, to find that one."""
        if rows >= self.plan.route.rows or is_capturing(scope.runtime.cuda_index):
            return self.plan.route
        scope.runtime.exchange.check()
        route = _native.Route(self.plan.route)
        if self.plan.arrivals.numel() == 0 or rows > int(self.plan.arrivals[:, 2:].max()):
            route.rows = rows
        return route

    def combine(self, scope: BufferScope, hidden: Tensor, probs: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if probs is None and _wants_probs(hidden, probs):
            probs = scope.empty((0,), torch.float32)
        route = self._route_for(scope, len(hidden))
        combined, weights = combine_unweighted(scope, route, hidden, probs, [], peers_may_weigh=True)
        if weights is None:
            return combined, None
        dense = weights.new_zeros(len(weights), self.experts)
        return combined, dense.scatter_add_(1, self.ids.clamp(min=0).long(), weights)


class DenseRoute:
    """For tokens with more experts than Ferry lists: they cross once for each rank, and PyTorch permutes them."""

    def __init__(self, scope: BufferScope, by_token: TokenRoute, routing_map: Tensor, multiple: int) -> None:
        self._tokens, self.experts = by_token, by_token.experts
        chosen = self._tokens.local_map(scope, routing_map)
        counts = chosen.sum(0)
        padded = (counts + multiple - 1) // multiple * multiple
        self._places = torch.where(chosen, padded.cumsum(0) - padded + chosen.cumsum(0) - 1, -1)
        self._arrivals, self._experts = chosen.nonzero(as_tuple=True)
        self.counts = counts.int()
        self.padded_counts = on_host(padded.tolist(), torch.int64, scope)
        self._rows = int(self.padded_counts.sum())
        self.arrived = on_host([len(chosen)], torch.int32, scope)
        self.overflow = self.counts.new_zeros(1)

    def places(self, least_rows: int) -> Tensor:
        spare = max(0, least_rows - len(self._places))
        return torch.nn.functional.pad(self._places.int(), (0, 0, 0, spare), value=-1)

    def permute(
        self, scope: BufferScope, received: tuple[Tensor, Tensor | None], probs: Tensor | None, rows: int | None
    ) -> Permuted:
        # This rank's refusal takes the place of the barrier.
        scope.has_begun = False
        return self._permute(scope, received, probs, _rows_wanted(rows, self._rows))

    def _permute(
        self, scope: BufferScope, received: tuple[Tensor, Tensor | None], probs: Tensor | None, length: int
    ) -> Permuted:
        scope.has_begun = True
        scope.runtime.exchange.barrier()
        scope.runtime.exchange.check()
        by_token = None if probs is None else self._tokens.send(scope, probs)[:, self._tokens.local]
        places = self._places[self._arrivals, self._experts]

        def spread(values: Tensor) -> Tensor:
            out = values.new_zeros((length, *values.shape[1:]))
            out[places] = values
            return out

        values, scales = received
        return Permuted(
            spread(values.view(torch.uint8)[self._arrivals]).view(values.dtype),
            None if scales is None else spread(scales[self._arrivals]),
            None if by_token is None else spread(by_token[self._arrivals, self._experts]),
        )

    def dispatch(self, scope: BufferScope, payload: Payload, probs: Tensor | None, rows: int | None) -> Permuted:
        if rows is None or not self._holds_all_in_use(rows):
            rows = _rows_wanted(rows, self._rows)
        return self._permute(scope, scope.dispatch_along(payload, self._tokens.route), probs, rows)

    def _holds_all_in_use(self, rows: int) -> bool:
        return rows >= self._rows or rows > int(self._places.max())

    def combine(self, scope: BufferScope, hidden: Tensor, probs: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if not self._holds_all_in_use(len(hidden)):
            raise InvalidValue(f"hidden has fewer than the {self._rows} rows of its dispatch; pass them all")
        sums = hidden.new_zeros((len(self._places), hidden.shape[1]), dtype=torch.float32)
        for places in self._places.unbind(1):
            (arrivals,) = (places >= 0).nonzero(as_tuple=True)
            sums[arrivals] += hidden[places[arrivals]].float()
        combined = self._tokens.combine(scope, sums.to(hidden.dtype))
        dense = sums.new_zeros((len(sums), self.experts))
        if probs is not None:
            places = self._places[self._arrivals, self._experts]
            dense[self._arrivals, self._tokens.local.start + self._experts] = probs[places]
        combined_probs = self._tokens.combine(scope, dense)
        return combined, combined_probs if _wants_probs(hidden, probs) else None


def on_host(values: list[int], dtype: torch.dtype, scope: BufferScope) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu", pin_memory=scope.runtime.cuda_index >= 0)
