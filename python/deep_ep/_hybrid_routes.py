"""The routes of `HybridEPBuffer`, whose tokens choose experts by a map and may choose any number."""

from typing import Any, NamedTuple

import torch

import ferry
from deep_ep._errors import InvalidValue, translated
from deep_ep._flight import ARRIVALS, RECEIVED, ROWS, SCALES, SENT, SUMMARY, TOPK_WEIGHTS, Flight, Shape
from deep_ep._plan import Plan, combine_unweighted
from deep_ep._tensors import EXPERT_LAYOUT, INT32, RANK_LAYOUT, Payload, Tensor, maybe_view, round_up, view
from ferry import _native
from ferry._streams import is_capturing
from ferry.results import COUNTS_AT, NEEDED_AT, OVERFLOW_AT

_NO_EXTRAS = _native.CombineOptions((), False, None, None)


class Permuted(NamedTuple):
    """The rows of a dispatch with permutation, or of one along its handle."""

    rows: Tensor
    scales: Tensor | None
    probs: Tensor | None


class TokenRoute:
    """A row for each token and rank. Probabilities and the map travel in calls of their own."""

    def __init__(self, flight: Flight, payload: Payload, routing_map: Tensor) -> None:
        link = flight.link
        tokens, experts = routing_map.shape
        self.local = slice(link.rank * experts // link.ranks, (link.rank + 1) * experts // link.ranks)
        in_rank = routing_map.reshape(tokens, link.ranks, experts // link.ranks).any(2)
        no_counts = torch.zeros(link.ranks, dtype=torch.int32, device=flight.link.device)
        extras = _native.RoutingExtras.by_ranks(view("routing_map", in_rank), view("", no_counts))
        no_ids = 0, INT32, link.cuda_index, (tokens, 0), (0, 1)
        self.route, _ = flight.dispatch(
            payload.native, _native.Routing(no_ids, None, RANK_LAYOUT, 1, None, False, None, extras)
        )
        self._tables = flight.outputs[SENT], flight.outputs[RECEIVED]  # which the route points into
        self.experts = experts

    def send(self, flight: Flight, rows: Tensor) -> Tensor:
        return flight.dispatch_along(Payload(rows).native, self.route)[0]

    def local_map(self, flight: Flight, routing_map: Tensor) -> Tensor:
        return self.send(flight, routing_map)[:, self.local].bool()

    def combine(self, flight: Flight, name: str, rows: Any) -> Tensor:
        combined: Tensor = flight.combine(view(name, rows), self.route, _NO_EXTRAS)
        return combined


def _rows_wanted(given: int | None, needed: int) -> int:
    if given is not None and given < needed:
        raise InvalidValue(f"num_permuted_tokens is {given}, and {needed} rows came; raise it, or pass None")
    return needed if given is None else given


def _with_rows(flight: Flight, rows: int | None) -> None:
    def reshape(output: int, shape: Shape) -> Shape:
        return (_rows_wanted(rows, shape[0]), *shape[1:]) if output in (ROWS, SCALES, TOPK_WEIGHTS) else shape

    flight.reshape = None if rows is None else reshape


# torchtitan passes no probs on a rank with no rows, and still needs those of its own tokens.
def _wants_probs(hidden: Tensor, probs: Tensor | None) -> bool:
    return probs is not None or len(hidden) == 0


class ListedRoute:
    """Ferry's expert layout, on each token's experts listed in rising order. It serves up to 32 a token."""

    def __init__(self, flight: Flight, routing_map: Tensor, probs: Tensor | None, width: int) -> None:
        tokens, self.experts = routing_map.shape
        self.ids = flight.empty((tokens, width))
        self._weights = None if probs is None else flight.empty((tokens, width), torch.float32)
        views = view("routing_map", routing_map), maybe_view("probs", probs), view("", self.ids)
        try:
            flight.link.native.list_experts(*views, maybe_view("", self._weights), flight)
        except ferry.Error as error:
            raise translated(type(error)(str(error).partition("list_experts: ")[2] or str(error))) from None

    def plan_and_dispatch(
        self, flight: Flight, payload: Payload, multiple: int, rows: int | None, blocks: bool
    ) -> Permuted:
        """Raises `Overflow` on all ranks if it blocks and a token has more experts than the lists hold."""
        link = flight.link
        local = self.experts // link.ranks
        source_ends, expert_ends = flight.empty((link.ranks,)), flight.empty((local,))
        extras = _native.RoutingExtras.listed(False, 0, view("", source_ends), view("", expert_ends), 1, None, None)
        capacity = None if blocks else rows
        _with_rows(flight, rows if blocks else None)
        routing = _native.Routing(
            view("", self.ids),
            maybe_view("", self._weights),
            EXPERT_LAYOUT,
            multiple,
            capacity,
            not blocks,
            self.experts,
            extras,
        )
        route, counts = flight.dispatch(payload.native, routing)
        made, self._weights = flight.outputs, None
        self.plan = Plan(route, made[SENT], made[RECEIVED], made[ARRIVALS], expert_ends)
        summary = made[SUMMARY]
        self.counts = summary[COUNTS_AT : COUNTS_AT + local]
        if counts is None:
            self.padded_counts, self.arrived = summary[COUNTS_AT + local :].diff().long(), source_ends[-1:]
            self.overflow = (summary[NEEDED_AT : NEEDED_AT + 1] > route.rows).int()
        else:
            self.padded_counts = on_host([round_up(each, multiple) for each in counts], torch.int64, flight)
            self.overflow = summary[OVERFLOW_AT : OVERFLOW_AT + 1].clone()  # with a version of its own
            self.arrived = on_host([route.max_arrivals], torch.int32, flight)
        return Permuted(made[ROWS], made[SCALES], made[TOPK_WEIGHTS])

    def places(self, least_rows: int) -> Tensor:
        """int32 [tokens received or more, local experts]: each pair's row, or -1."""
        rows = self.plan.arrivals[:, 2:].contiguous()
        places = rows.new_full((max(least_rows, len(rows)), len(self.counts)), -1)
        # A slot that is elsewhere falls on expert 0, where its -1 loses to any row.
        return places.scatter_reduce_(1, torch.bucketize(rows, self.plan.expert_ends, right=True), rows, "amax")

    def dispatch(self, flight: Flight, payload: Payload, probs: Tensor | None, rows: int | None) -> Permuted:
        weights = None if probs is None else Payload(probs.gather(1, self.ids.clamp(min=0).long()))
        is_cut = rows is not None and self._route_for(flight, rows).rows < self.plan.route.rows
        _with_rows(flight, None if is_cut else rows)
        received, scales = flight.dispatch_along(payload.native, self.plan.route)
        _with_rows(flight, None)
        if is_cut:  # afterwards, since the padding may reach further
            received, scales = received[:rows].clone(), None if scales is None else scales[:rows].clone()
        return Permuted(
            received, scales, None if weights is None else self.plan.send_weights(flight, weights, len(received))
        )

    def _route_for(self, flight: Flight, rows: int) -> _native.Route:
        """A caller may leave out the rows after the last one in use. The host then waits, to find that one."""
        if rows >= self.plan.route.rows or is_capturing(flight.link.cuda_index):
            return self.plan.route
        flight.link.exchange.check()
        route = _native.Route(self.plan.route)
        if self.plan.arrivals.numel() == 0 or rows > int(self.plan.arrivals[:, 2:].max()):
            route.rows = rows
        return route

    def combine(self, flight: Flight, hidden: Tensor, probs: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if probs is None and _wants_probs(hidden, probs):
            probs = flight.empty((0,), torch.float32)
        route = self._route_for(flight, len(hidden))
        combined, weights = combine_unweighted(flight, route, hidden, probs, [], peers_may_weigh=True)
        if weights is None:
            return combined, None
        dense = weights.new_zeros(len(weights), self.experts)
        return combined, dense.scatter_add_(1, self.ids.clamp(min=0).long(), weights)


class CrowdedRoute:
    """For tokens with more experts than Ferry lists: they cross once for each rank, and PyTorch permutes them."""

    def __init__(self, flight: Flight, by_token: TokenRoute, routing_map: Tensor, multiple: int) -> None:
        self._tokens, self.experts = by_token, by_token.experts
        chosen = self._tokens.local_map(flight, routing_map)
        counts = chosen.sum(0)
        padded = (counts + multiple - 1) // multiple * multiple
        self._places = torch.where(chosen, padded.cumsum(0) - padded + chosen.cumsum(0) - 1, -1)
        self._arrivals, self._experts = chosen.nonzero(as_tuple=True)
        self.counts = counts.int()
        self.padded_counts = on_host(padded.tolist(), torch.int64, flight)
        self._rows = int(self.padded_counts.sum())
        self.arrived = on_host([len(chosen)], torch.int32, flight)
        self.overflow = self.counts.new_zeros(1)

    def places(self, least_rows: int) -> Tensor:
        spare = max(0, least_rows - len(self._places))
        return torch.nn.functional.pad(self._places.int(), (0, 0, 0, spare), value=-1)

    def permute(
        self, flight: Flight, received: tuple[Tensor, Tensor | None], probs: Tensor | None, rows: int | None
    ) -> Permuted:
        # This rank's refusal takes the place of the barrier.
        flight.has_begun = False
        return self._permute(flight, received, probs, _rows_wanted(rows, self._rows))

    def _permute(
        self, flight: Flight, received: tuple[Tensor, Tensor | None], probs: Tensor | None, length: int
    ) -> Permuted:
        flight.has_begun = True
        flight.link.exchange.barrier()
        flight.link.exchange.check()
        by_token = None if probs is None else self._tokens.send(flight, probs)[:, self._tokens.local]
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

    def dispatch(self, flight: Flight, payload: Payload, probs: Tensor | None, rows: int | None) -> Permuted:
        if rows is None or not self._holds_all_in_use(rows):
            rows = _rows_wanted(rows, self._rows)
        return self._permute(flight, flight.dispatch_along(payload.native, self._tokens.route), probs, rows)

    def _holds_all_in_use(self, rows: int) -> bool:
        return rows >= self._rows or rows > int(self._places.max())

    def combine(self, flight: Flight, hidden: Tensor, probs: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if not self._holds_all_in_use(len(hidden)):
            raise InvalidValue(f"hidden has fewer than the {self._rows} rows of its dispatch; pass them all")
        sums = hidden.new_zeros((len(self._places), hidden.shape[1]), dtype=torch.float32)
        for places in self._places.unbind(1):
            (arrivals,) = (places >= 0).nonzero(as_tuple=True)
            sums[arrivals] += hidden[places[arrivals]].float()
        combined = self._tokens.combine(flight, "hidden", sums.to(hidden.dtype))
        dense = sums.new_zeros((len(sums), self.experts))
        if probs is not None:
            places = self._places[self._arrivals, self._experts]
            dense[self._arrivals, self._tokens.local.start + self._experts] = probs[places]
        combined_probs = self._tokens.combine(flight, "probs", dense)
        return combined, combined_probs if _wants_probs(hidden, probs) else None


def on_host(values: list[int], dtype: torch.dtype, flight: Flight) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu", pin_memory=flight.link.cuda_index >= 0)
