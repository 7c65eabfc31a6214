"""Routes as operators take them: a number in a CPU tensor, whose storage keeps the route alive."""

import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ferry._runtime.runtime import Runtime
from ferry.errors import InvalidValue
from ferry.results import COUNTS_AT, Route


@dataclass(eq=False)
class Held:
    """Nothing in it may have a gradient function, which would keep the handle, and so this, for ever."""

    runtime: Runtime
    route: Route
    slots: Tensor | None = None
    """Padded layout: the top-k slot of each row, if the weights need a gradient."""
    arrivals: Tensor | None = None
    """Expert layout: the rows of each token received, if unweighted combines are to reduce them locally first."""


_numbers = itertools.count(1)
_held: weakref.WeakValueDictionary[int, Held] = weakref.WeakValueDictionary()


def new_number() -> Tensor:
    return torch.full((1,), next(_numbers), dtype=torch.int64, device="cpu")


def hold(number: Tensor, held: Held) -> Tensor:
    """The route's handle. A copy of it serves too, for as long as it lives itself."""
    handle = number.clone()
    handle.untyped_storage().ferry_route = _held[int(number)] = held  # type: ignore[attr-defined]
    return handle


def held_by(handle: Tensor) -> Held:
    held = getattr(handle.untyped_storage(), "ferry_route", None) or _held.get(int(handle))
    if held is None:
        raise InvalidValue(
            "the route is gone, as when a compiled graph's saved tensors are replaced by copies; "
            "have the saved-tensor hooks leave CPU tensors as they are"
        )
    return held


class GraphRoute(Route):
    """The route of an operator's dispatch. While a graph is traced there is no native route yet."""

    def __init__(
        self,
        handle: Tensor,
        weights: Tensor | None,
        edge: Tensor | None,
        summary: Tensor,
        layout: str,
        tokens: int,
        shape: Any,
        syncs: bool,
    ) -> None:
        self._handle = handle
        self._weights = weights
        self._edge = self._first_edge = edge
        self._edge_for_all: Tensor | None = None  # for ranks whose rows lead to their dispatch by themselves
        self._summary = summary
        self._layout = layout
        self._tokens = tokens
        self._shape = shape  # of the rows, less their width
        self._syncs = syncs

    def with_edge_to(self, rows: Tensor) -> "GraphRoute":
        """The same route, which also leads a backward pass to the dispatch along it that returned `rows`."""
        first = self._first_edge
        route = GraphRoute(
            self._handle, self._weights, first, self._summary, self._layout, self._tokens, self._shape, self._syncs
        )
        parts = [rows] if first is None else [rows, first]
        route._edge = torch.cat([each[..., :0].flatten().float() for each in parts])  # empty, so it keeps no rows
        route._edge_for_all = first  # a rank with no rows cannot know whether the others used the first's
        return route

    @property
    def layout(self) -> str:
        return self._layout

    @property
    def num_tokens(self) -> int:
        return self._tokens

    @property
    def num_rows(self) -> int:
        rows: int = self._shape[0] * self._shape[1] if self._layout == "padded" else self._shape[0]
        return rows

    @property
    def _native(self) -> Any:  # type: ignore[override]
        return held_by(self._handle).route._native

    @property
    def _tables(self) -> Any:  # type: ignore[override]
        return held_by(self._handle).route._tables

    @property
    def _stream(self) -> int:  # type: ignore[override]
        return held_by(self._handle).route._stream

    @property
    def _host_counts(self) -> list[int] | None:  # type: ignore[override]
        if not torch.compiler.is_compiling():
            return held_by(self._handle).route._host_counts
        return self._summary[COUNTS_AT : COUNTS_AT + self._seats].tolist() if self._syncs else None


def graph_route(runtime: Runtime, route: Route) -> GraphRoute:
    """Lets operators use the route of a plain dispatch."""
    if isinstance(route, GraphRoute):
        return route
    summary = torch.as_tensor(route._summary)
    weights = None if route._weights is None else torch.as_tensor(route._weights).detach()
    shape = (route._seats, route._native.group_rows) if route.layout == "padded" else (route.num_rows,)
    handle = hold(new_number(), Held(runtime, route))
    return GraphRoute(
        handle, weights, None, summary, route.layout, route.num_tokens, shape, route._host_counts is not None
    )
