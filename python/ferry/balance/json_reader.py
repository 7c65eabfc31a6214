"""Lays JSON out as a table, so that one reader serves text and JSON."""

import json
import re
from typing import Any

from ferry.balance.tables import TOTAL, Row, Table
from ferry.errors import InvalidValue

_MAX_CELLS = 2**24


def unwrap(value: Any, key: str | None) -> Any:
    """The data in an object that only holds it. `key` chooses among several members."""
    if not isinstance(value, dict):
        return value
    nested = _nested(value)
    if _has_expert_column(nested) or (key not in nested and _numbered(nested or value)):
        return value
    if isinstance(value.get("columns"), list) and "data" in value:  # `data` alone would lose the names
        raise InvalidValue('it has its "columns" apart from its "data"; save records, with orient="records" in pandas')
    if not nested:
        raise InvalidValue("it holds no list")
    if key not in nested and len(nested) > 1:
        raise InvalidValue(f"it has the lists {list(nested)!r:.200}; choose one with --column")
    return unwrap(nested[key] if key in nested else next(iter(nested.values())), key)


def json_table(value: Any, key: str | None) -> Table:
    value = unwrap(value, key)
    if isinstance(value, dict):
        return _from_object(value, key)
    if not isinstance(value, list) or not value:
        raise InvalidValue("it holds no numbers")
    if all(isinstance(entry, dict) for entry in value):
        return _from_records(value, key)
    return _table(None, value if all(isinstance(entry, list) for entry in value) else [value])


def _nested(members: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in members.items() if isinstance(each, list | dict) and not TOTAL.match(name)}


def _numbered(members: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in members.items() if re.search(r"\d", name) and not TOTAL.match(name)}


def _items(entries: list[Any] | dict[str, Any]) -> dict[Any, Any]:
    return entries if isinstance(entries, dict) else dict(enumerate(entries))


def _has_expert_column(nested: dict[str, Any]) -> bool:
    named = any(re.fullmatch(r"expert(_id)?s?", name, re.I) for name in nested)
    return named and len(nested) > 1 and len(set(map(len, nested.values()))) == 1


def _from_object(members: dict[str, Any], key: str | None) -> Table:
    """An object by expert, by column or by layer."""
    nested = _nested(members)
    if not nested:
        return _table(["expert", "load"], [list(item) for item in _numbered(members).items()])
    if _has_expert_column(nested):
        columns = [_items(each).values() for each in nested.values()]
        return _table(list(nested), [list(row) for row in zip(*columns, strict=True)])
    nested = _numbered(nested)
    outer, inner = ("expert", "layer") if "expert" in next(iter(nested)).lower() else ("layer", "expert")
    if all(isinstance(each, dict) for each in nested.values()) and not any(map(_numbered, nested.values())):
        return _from_records([{outer: name, **each} for name, each in nested.items()], key)
    rows = [[name, label, load] for name, each in nested.items() for label, load in _items(each).items()]
    return _table([outer, inner, "load"], [row for row in rows if not TOTAL.match(str(row[1]))])


def _from_records(records: list[dict[str, Any]], key: str | None) -> Table:
    """A record may hold one load, or a list with one for each expert."""
    flat = []
    for record in records:
        lists = {name: value for name, value in record.items() if isinstance(value, list)}
        if len(lists) > 1 and key not in lists:
            raise InvalidValue(f"a record has the lists {list(lists)!r:.200}; choose one with --column")
        values = lists[key] if key in lists else next(iter(lists.values()), [])
        plain = {name: value for name, value in record.items() if not isinstance(value, list | dict)}
        flat.append(plain | {f"#{index}": value for index, value in enumerate(values)})
    names = list(dict.fromkeys(name for record in flat for name in record))
    if len(names) * len(flat) > _MAX_CELLS:
        raise InvalidValue("its records have too many different members; give each the same ones")
    return _table(names, [[record.get(name) for name in names] for record in flat])


def _table(header: list[str] | None, rows: list[list[Any]]) -> Table:
    if not rows or not all(rows):
        raise InvalidValue("it holds an empty list, or no numbers")
    if sum(map(len, rows)) > _MAX_CELLS:
        raise InvalidValue(f"it has more than {_MAX_CELLS:,} numbers; save them with numpy.save")
    for index, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise InvalidValue(f"entry {index} has {len(row)} values, and entry 0 has {len(rows[0])}; make them agree")
    return Table(
        header and [name.lower() for name in header],
        [Row(f"entry {index}", [_cell(value) for value in row]) for index, row in enumerate(rows)],
    )


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.17e}"  # which leaves no doubt about the decimal mark
    return value.strip() if isinstance(value, str) else json.dumps(value, default=repr)
