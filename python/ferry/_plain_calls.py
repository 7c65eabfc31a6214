"""A short way for the usual calls on plain PyTorch tensors. Each returns None if the general one must be taken."""

import sys

from ferry import _native
from ferry._arrays import Array, SharedVersion, bump_versions, has_gradient, has_operators, view_of
from ferry._calls import CombineOptions, DispatchOptions
from ferry._streams import ArenaStreams
from ferry.results import Dispatched, Route


class PlainCalls:
    """The caller has seen to it that neither the rows nor the weights need gradients, and that no hook is open."""

    def __init__(self, exchange: _native.Exchange, cuda_index: int, arena_streams: ArenaStreams) -> None:
        self._exchange, self._cuda_index, self._arena_streams = exchange, cuda_index, arena_streams
        self._native: _native.PlainCalls | None = None
        self._adapter: _native.TensorAdapter | None = None
        self.load_version = SharedVersion()  # of `Exchange.expert_load`

    def dispatch(
        self, x: Array, topk_ids: Array | None, topk_weights: Array | None, options: DispatchOptions
    ) -> Dispatched | None:
        native = self._native or self._open(x)
        given_scales = options.get("scales")
        if native is None or (given_scales is not None and has_gradient(given_scales)):
            return None
        made = native.dispatch(x, topk_ids, topk_weights, options)
        if made is None:
            return None
        if self.load_version.holder is not None:
            bump_versions((self.load_version.holder,))
        rows, scales, ids, weights, plan, tables, summary, host_counts, stream = made
        route = Route(plan, tables, summary, host_counts, stream)
        route._weights = weights
        self._arena_streams.keep_for(stream, (x, topk_ids, topk_weights, given_scales))
        return Dispatched(rows, scales, ids, weights, route)

    def combine(self, rows: Array, route: Route, options: CombineOptions) -> Array | None:
        native = self._native or self._open(rows)
        if native is None or type(route) is not Route or route._link is not None:
            return None
        made = native.combine(rows, route._native, options)
        if made is None:
            return None
        sums, stream = made
        self._arena_streams.keep_for(stream, (rows, route))
        return sums

    def _open(self, first: Array) -> _native.PlainCalls | None:
        torch = sys.modules.get("torch")
        if torch is not None and type(first) is torch.Tensor and has_operators(torch):
            self._native = _native.PlainCalls(self._exchange, self._torch_adapter())
        return self._native

    def adapter_for(self, first: Array) -> _native.TensorAdapter | None:
        torch = sys.modules.get("torch")
        return self._torch_adapter() if torch is not None and isinstance(first, torch.Tensor) else None

    def _torch_adapter(self) -> _native.TensorAdapter:
        if self._adapter is None:
            self._adapter = _native.TensorAdapter(view_of, self._cuda_index, True)
        return self._adapter
