"""Finds things in what a file holds: dictionaries and lists, with numbers or arrays in them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferry.balance.archives import Npz
from ferry.balance.json_reader import unwrap
from ferry.errors import InvalidValue


def holders(data: Any, name: str) -> Iterator[Mapping[str, Any]]:
    """Every dictionary, at any depth, that has a member of this name."""
    if isinstance(data, Mapping) and name in data:
        yield data
    elif isinstance(data, dict) or _is_records(data):
        for each in data.values() if isinstance(data, dict) else data:
            if isinstance(each, dict | list):
                yield from holders(each, name)


def _is_records(data: Any) -> bool:
    return isinstance(data, list) and bool(data) and isinstance(data[0], dict)


def records_in(data: Any, names: Sequence[str]) -> list[Mapping[str, Any]]:
    """Those of a list, or of an object's only list of them. An object that has one of `names` is itself a record."""
    if isinstance(data, dict) and not any(name in data for name in names):
        lists = [each for each in data.values() if _is_records(each)]
        data = lists[0] if len(lists) == 1 else data
    records = data if _is_records(data) else [data]
    return records if all(isinstance(each, Mapping) for each in records) else []


def has_format(data: Any, name: str) -> bool:
    """Whether `data` is one of Ferry's own files."""
    return isinstance(data, dict) and isinstance(data.get("format"), str) and data["format"] == name


def is_wanted(name: str, column: str | None) -> bool:
    """A member that `--column` names comes before those that an engine's format would give."""
    return column in (None, name)


def chosen_member(data: Any, column: str | None) -> Any:
    """For a file in no engine's format: an array, a `Table`, or JSON's lists and dictionaries."""
    if isinstance(data, Npz):
        if column not in data and (column or len(data) > 1):
            raise InvalidValue(f"it holds the arrays {list(data)!r:.200}; choose one with --column")
        return data[column or next(iter(data))]
    return data if isinstance(data, np.ndarray) else unwrap(_with_lists(data), column)


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_lists(each) for name, each in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], dict | list | np.ndarray):
        return list(map(_with_lists, value))
    return value.tolist() if isinstance(value, np.ndarray) else value


def depth(value: Any) -> int:
    """The number of axes, going by the first entry of each."""
    if isinstance(value, list):
        return 1 + (depth(value[0]) if value else 0)
    return value.ndim if isinstance(value, np.ndarray) else 0


def as_array(name: str, value: Any) -> NDArray[Any]:
    try:
        array = None if _has_text(value) else np.asarray(value)
    except ValueError:
        raise InvalidValue(f"{name} has rows of different lengths; make them agree") from None
    if array is None or array.dtype.kind not in "iuf":
        raise InvalidValue(f"{name} holds something other than numbers; save plain numbers")
    return array


def _has_text(value: Any) -> bool:
    """NumPy would make every number as long as the longest text."""
    kinds = set(map(type, value)) if isinstance(value, list) else set()
    return str in kinds or (list in kinds and any(map(_has_text, value)))
