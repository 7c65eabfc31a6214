"""The experts that tokens chose, layer by layer."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferry._native import MAX_TOPK
from ferry.balance.axes import LOAD_AXES, TOKENS_FIRST, check_axes, is_constant, order_of_ids
from ferry.balance.layer_numbers import check_layers, numbers_in
from ferry.balance.load_tables import check_size, layer_indices
from ferry.balance.packing import Floats, Integers
from ferry.errors import InvalidValue
from ferry.placement import MAX_SEATS


@dataclass(frozen=True)
class Routing:
    layers: list[Integers]  # each [tokens, topk], where -1 is no expert
    layer_ids: list[int] | None = None  # the model's numbers for them

    def loads(self, experts: int | None, notes: list[str]) -> Floats:
        """How often each expert was chosen, [layers, experts]."""
        highest = max(int(ids.max()) for ids in self.layers)
        if highest < 0:
            raise InvalidValue("no token in it chose an expert; record while the model runs")
        if experts is None:
            experts = highest + 1
            notes.append(f"The highest id is {highest}, so {experts} experts are assumed. For more, pass --experts.")
        if highest >= experts:
            raise InvalidValue(f"it names expert {highest}, but there are {experts} experts; check --experts")
        check_size(len(self.layers), experts)
        return np.array([np.bincount(ids[ids >= 0], minlength=experts) for ids in self.layers], np.float64)


def by_layer(array: NDArray[Any], axes: str | None, notes: list[str]) -> Routing:
    if array.ndim not in (2, 3) or not array.size:
        raise InvalidValue(
            f"its array has shape {array.shape}; save [tokens, topk], [tokens, layers, topk] or [layers, tokens, topk]"
        )
    if axes in LOAD_AXES:
        raise InvalidValue(f"it holds experts' ids, and not [{axes}]; drop --axes")
    check_axes(axes, array.shape)
    if array.ndim == 2:
        return Routing([checked(array)])
    if (axes or order_of_ids(array.shape, notes)) != TOKENS_FIRST:
        check_layers(len(array))
        return Routing([checked(ids) for ids in array])

    # vLLM leaves the rows of dense layers at 0.
    check_layers(array.shape[1])
    layers = [checked(ids) for ids in array.swapaxes(0, 1)]
    unrouted = is_constant(array) | (~array.any((0, 2)) & array.any())
    if unrouted.any():
        notes.append("Rows that only repeat one id, as those of dense layers do, are taken to choose no expert.")
    return Routing([np.where(rows[:, None], -1, ids) for rows, ids in zip(unrouted.T, layers, strict=True)])


def by_label(ids: NDArray[Any], labels: list[str], notes: list[str]) -> Routing:
    """`ids` is [tokens, topk], and `labels` names each token's layer."""
    ids, layer_of = checked(ids), layer_indices(labels, len(labels), notes)
    check_layers(layer_of.max() + 1)
    return Routing([ids[layer_of == each] for each in range(layer_of.max() + 1)], numbers_in(labels))


def checked(ids: NDArray[Any]) -> Integers:
    if (topk := ids.shape[1] if ids.ndim == 2 else 1) > MAX_TOPK or ids.ndim != 2 or not topk:
        raise InvalidValue(f"it has {topk} ids a token; save a row of 1 to {MAX_TOPK} for each token")
    if len(wrong := np.argwhere(~((ids >= -1) & (ids < MAX_SEATS) & (ids == np.floor(ids))))):
        token, slot = wrong[0]
        raise InvalidValue(
            f"token {token} chose {ids[token, slot]}; an id is a whole number below {MAX_SEATS}, or -1 for no expert"
        )
    return np.ascontiguousarray(ids, np.int64)
