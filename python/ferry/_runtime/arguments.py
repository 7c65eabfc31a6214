"""Converts plain Python arguments for the native library, which checks their values."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

from ferry import _native
from ferry._cards import current_card
from ferry._runtime.arrays import code_of_dtype
from ferry.errors import InvalidType, InvalidValue
from ferry.options import CombineOptions, DispatchOptions

# The native library takes a choice's position.
CHOICES = {
    "layout": _native.LAYOUTS,
    "cast": _native.CASTS,
    "scale_order": ("row", "column"),
    "overflow": ("error", "drop"),
}


def refuse_keyword(name: str, call: str) -> NoReturn:
    known = (DispatchOptions if call == "dispatch" else CombineOptions).__optional_keys__
    raise InvalidType(f"there is no argument {name!r}; the keywords are {', '.join(sorted(known))}")


def integer(name: str, value: Any, bits: int = 64) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidType(f"{name} is {value!r}; pass an integer") from None
    if number.bit_length() >= bits:
        raise InvalidValue(f"{name} is {number}, which is far out of range; pass a smaller number")
    return number


def optional_integer(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value)


def integers(name: str, values: Any) -> list[int]:
    try:
        entries = list(values)
    except TypeError:
        raise InvalidType(f"{name} is {values!r}; pass a sequence of integers") from None
    return [integer(f"an entry of {name}", entry) for entry in entries]


def as_number(name: str, value: Any) -> float | None:
    try:
        return float(value) if isinstance(value, numbers.Real) else None
    except OverflowError:
        raise InvalidValue(f"{name} is far out of range; pass a smaller number") from None


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int):
        raise InvalidType(f"{name} is a {type(value).__name__}; pass True or False")
    return bool(value)


def dtype_code(name: str, value: Any) -> int:
    if (code := code_of_dtype(value)) is None:
        raise InvalidType(f"{name} is {value!r}; use one of {', '.join(_native.DTYPE_NAMES)}")
    return code


def seconds(name: str, value: Any) -> float | None:
    if hasattr(value, "total_seconds"):
        value = value.total_seconds()
    if value is not None and not isinstance(value, int | float):
        raise InvalidType(f"{name} is {value!r}; pass a number of seconds")
    return value


def choice(name: str, value: Any, choices: Sequence[str | None]) -> int:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise InvalidValue(f"{name} is {value!r}; use one of {', '.join(map(repr, choices))}")
    return choices.index(value)


def cuda_index(device: Any) -> int:
    """The card that `device` names, or -1 for the CPU. Plain "cuda" is PyTorch's current card."""
    kind, colon, index = str(device).partition(":")
    if kind == "cpu":
        return -1
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise InvalidValue(f'device is {device!r}; use "cpu", "cuda" or "cuda:N"')
    if colon:
        return integer("the index of device", int(index), bits=32)
    return current_card()
