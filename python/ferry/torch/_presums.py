"""An expert-layout combine in two parts: each token's rows on this rank are summed into the arena, with the whole GPU,
and the homes read those sums in place. The order and the rounding are those of the plain call.
"""

from typing import Any

import torch
from torch import Tensor

from ferry import _native
from ferry._arguments import LAYOUTS
from ferry._calls import CombineCall, DispatchCall
from ferry._launch import Launch
from ferry._native import Gradients, Output
from ferry._streams import current_stream
from ferry.exchange import Exchange
from ferry.results import Dispatched, Route
from ferry.torch._swiglu import has_triton

_FIRST_SLOT = 2  # the column of `Dispatched::arrivals`


class ListingDispatch(DispatchCall):
    """Also finds `places`, [tokens received, topk]: each slot's row, or -1."""

    def _extras(self) -> _native.RoutingExtras:
        return _native.RoutingExtras.with_arrivals()

    def run(self, exchange: _native.Exchange, launch: Launch) -> Dispatched:
        got = super().run(exchange, launch)
        self.places: Tensor = launch.outputs[Output.ARRIVALS][:, _FIRST_SLOT:]
        return got


def await_peers(ep: Exchange) -> None:
    """Ranks end their experts at different times. A barrier waits for the last on one SM, and a call on all of its."""
    ep._native.barrier(current_stream(ep._cuda_index), Gradients.ROWS)


def combine_presummed(
    ep: Exchange, rows: Tensor, route: Route, places: Tensor, options: Any, awaits_peers: bool
) -> Tensor:
    """Unweighted."""
    try:
        sums = _sum_for_each_token(ep, rows, places)
    except Exception as error:  # out of memory, say: the peers must not wait for these rows
        ep._refuse(error, "combine")
    if awaits_peers:
        await_peers(ep)
    by_token = _native.Route(route._native)
    by_token.layout, by_token.align, by_token.rows = LAYOUTS.index("rank"), 1, len(places)
    plan = Route(by_token, route._tables, route._summary, route._host_counts, route._stream)
    out: Tensor = ep._run_as_operator(CombineCall(sums, plan, options))
    return out


def _sum_for_each_token(ep: Exchange, rows: Tensor, places: Tensor) -> Tensor:
    sums = _room_for(ep, rows, len(places))
    if len(rows) == 0:
        return sums.zero_()
    if rows.is_cuda and has_triton():
        from ferry.torch._presum_kernel import sum_rows

        sum_rows(rows.contiguous(), places, sums)
        return sums
    total = torch.zeros_like(sums, dtype=torch.float32)
    for place in places.unbind(1):
        total += torch.where(place[:, None] >= 0, rows.index_select(0, place.clamp(min=0)), 0)
    return sums.copy_(total)


def _room_for(ep: Exchange, rows: Tensor, count: int) -> Tensor:
    shape = count, rows.shape[1]
    pool = ep._open_pool()
    room = pool.empty(shape, (shape[1], 1), rows.dtype) if pool is not None and pool.share() else None
    return rows.new_empty(shape) if room is None else room
