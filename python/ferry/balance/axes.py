"""Tells what the axes of an array mean, where no name says so. Experts' ids and loads are both whole numbers."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferry._native import MAX_TOPK
from ferry.errors import InvalidValue
from ferry.placement import MAX_SEATS

ONE_LAYER, TOKENS_FIRST, LAYERS_FIRST = ID_AXES = "tokens,topk", "tokens,layers,topk", "layers,tokens,topk"
LAYERS, STEPS = LOAD_AXES = "layers,experts", "steps,layers,experts"

_MOST_MODEL_LAYERS = 128

# A token seldom has an id twice, but padding may give it that.
_MOST_REPEATING = 0.01

# Rows of loads have no two equal numbers only by chance. Where so many such pairs are due, that chance is e^-20.
_TIES_DUE = 20


def check_axes(axes: str | None, shape: tuple[int, ...]) -> None:
    if axes and len(shape) != axes.count(",") + 1:
        raise InvalidValue(f"its array has shape {shape}, which is not [{axes}]; check --axes")


def order_of_ids(shape: tuple[int, ...], notes: list[str]) -> str:
    """Whether the tokens or the layers come first."""
    short, long = sorted(shape[:2])
    if not (long == 1 or short <= _MOST_MODEL_LAYERS < long):
        raise InvalidValue(
            f"its ids have shape {shape}; which axis is the layers? Pass --axes {TOKENS_FIRST}, as vLLM saves them, "
            f"or --axes {LAYERS_FIRST}"
        )
    axes = LAYERS_FIRST if shape[0] == short else TOKENS_FIRST
    notes.append(f"The array of shape {shape} is taken as experts' ids, [{axes}]. If it is not, pass --axes.")
    return axes


def holds_ids(array: NDArray[Any], experts: int | None) -> bool:
    """Whether an array with three axes is a routing, and not steps of loads."""
    if experts == array.shape[-1] or not _may_be_ids(array, experts):
        return False
    if experts or array.shape[-1] == 1 or array.shape[1] > _MOST_MODEL_LAYERS or _cannot_be_loads(array):
        return True
    raise InvalidValue(
        f"its array has shape {array.shape}; does it hold loads, or experts' ids? Pass --axes {STEPS}, "
        f"--axes {TOKENS_FIRST} or --axes {LAYERS_FIRST}"
    )


def check_not_ids(loads: NDArray[Any], experts: int | None, notes: list[str]) -> None:
    """Of rows that would be read as layers. A routing and a placement are both rows of ids."""
    seated = np.unique(loads)
    if len(seated) > MAX_TOPK and seated[-1] == len(seated) - 1 and all(np.isin(seated, row).all() for row in loads):
        notes.append(
            f"Every layer has all the numbers from 0 to {len(seated) - 1}. Is this a placement, and not loads?"
        )
    if experts in loads.shape or not _may_be_ids(loads, experts):
        return
    if (experts or 0) > loads.shape[1] or len(loads) > _MOST_MODEL_LAYERS or _cannot_be_loads(loads[None]):
        raise InvalidValue(
            f"it has {len(loads)} rows of {loads.shape[1]} numbers; are they tokens' experts, or layers' loads? "
            f"Pass --axes {ONE_LAYER} or --axes {LAYERS}"
        )


def is_constant(array: NDArray[Any]) -> NDArray[np.bool_]:
    """Which rows repeat one number. Engines leave dense layers and padding so."""
    constant: NDArray[np.bool_] = (array == array[..., :1]).all(-1) & (array.shape[-1] > 1)
    return constant


def _may_be_ids(array: NDArray[Any], experts: int | None) -> bool:
    if array.shape[-1] > MAX_TOPK:
        return False
    rows = array[~is_constant(array)]
    if not rows.size or not ((rows >= -1) & (rows < (experts or MAX_SEATS)) & (rows == np.floor(rows))).all():
        return False
    return _repeating(rows) <= _MOST_REPEATING


def _repeating(rows: NDArray[Any]) -> float:
    """The fraction of the rows that have an id twice."""
    rows = np.sort(rows)
    return float(((rows[:, 1:] == rows[:, :-1]) & (rows[:, 1:] >= 0)).any(1).mean())


def _cannot_be_loads(steps: NDArray[Any]) -> bool:
    """In a step of loads, all layers have the same total. Of an array that `_may_be_ids`."""
    totals = np.ma.masked_array(steps.sum(-1), is_constant(steps))
    rows = steps[~is_constant(steps)]
    chances = np.unique(rows, return_counts=True)[1] / rows.size
    ties_due = len(rows) * math.comb(rows.shape[1], 2) * (chances**2).sum()
    return bool(ties_due >= _TIES_DUE and not _repeating(rows) and (totals.max(1) > totals.min(1)).any())
