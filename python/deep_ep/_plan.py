"""A route that lists its arrivals, as the handles of `ElasticBuffer` and `HybridEPBuffer` hold it."""

from typing import Any, NamedTuple

import torch

from deep_ep._scope import BufferScope
from deep_ep._tensors import Payload, Tensor, maybe_view
from ferry import _native

EXPERT_LAYOUT = _native.LAYOUTS.index("expert")


class Plan(NamedTuple):
    route: _native.Route
    sent: Tensor
    received: Tensor
    arrivals: Tensor
    """[tokens received, 2 + topk]. From column 2 on: each slot's row, or if not expanded its local expert; or -1."""
    expert_ends: Tensor

    @property
    def is_expanded(self) -> bool:
        return self.route.layout == EXPERT_LAYOUT

    def by_token(self) -> _native.Route:
        """The same route with a row for each token received."""
        return self.route.by_token(len(self.arrivals)) if self.is_expanded else self.route

    def local_experts(self) -> Tensor:
        """[tokens received, topk]; -1 for a slot that is not here."""
        places = self.arrivals[:, 2:]
        if not self.is_expanded:
            return places
        return torch.where(places < 0, -1, torch.bucketize(places.contiguous(), self.expert_ends, right=True))

    def send_weights(self, scope: BufferScope, weights: Payload, expanded_rows: int | None) -> Tensor:
        """Sends [tokens, topk] along the route: all of a token's to each rank, or each slot's to its row."""
        by_token, _ = scope.dispatch_along(weights, self.by_token())
        if expanded_rows is None:
            return by_token
        scope.make_current()
        places = self.arrivals[:, 2:].flatten()
        with_spare = scope.keep(by_token.new_zeros(expanded_rows + 1))
        is_row = (places >= 0) & (places < expanded_rows)  # a caller can reach the table
        with_spare.scatter_(0, torch.where(is_row, places, expanded_rows).long(), by_token.flatten())
        return with_spare[:expanded_rows]


def combine_unweighted(
    scope: BufferScope,
    route: _native.Route,
    x: Any,
    weights: Any,
    biases: list[Any],
    by_slot: bool = False,
    peers_may_weigh: bool = False,
    node_sums: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Each of `weights` goes home to its own top-k slot. Rows past the route's are left alone."""
    combined_weights = None if weights is None else scope.empty((route.tokens, route.topk), torch.float32)
    extras = _native.CombineExtras(
        by_slot, maybe_view("topk_weights", _cut(weights, route)), maybe_view("", combined_weights), peers_may_weigh
    )
    return scope.combine(_cut(x, route), route, biases, extras, node_sums), combined_weights


def _cut(tensor: Any, route: _native.Route) -> Any:
    is_longer = isinstance(tensor, Tensor) and tensor.dim() > 0 and tensor.shape[0] > route.rows
    return tensor[: route.rows] if is_longer and route.layout == EXPERT_LAYOUT else tensor
