"""Lays JSON out as a table, so that one reader serves both."""

import json
from typing import Any

from ferry.balance.tables import TOTAL, Row, Table
from ferry.errors import InvalidValue


def as_table(document: Any, key: str | None) -> Table:
    """`key` chooses among the members of an object that holds several lists."""
    if isinstance(document, dict):
        return _from_object(document, key)
    if not isinstance(document, list) or not document:
        raise InvalidValue("it holds no numbers")
    if all(isinstance(entry, dict) for entry in document):
        return _from_records(document)
    if all(isinstance(entry, list) for entry in document):
        return _table(None, document)
    return _table(None, [document])


def _from_object(document: dict[str, Any], key: str | None) -> Table:
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):  # pandas' "split"
        return _table([str(name) for name in document["columns"]], document["data"])
    members = {name: value for name, value in document.items() if not TOTAL.match(name)}
    nested = {name: value for name, value in members.items() if isinstance(value, list | dict)}
    numbered = {name: value for name, value in members.items() if any(map(str.isdigit, name))}
    if numbered and not nested:
        return _table(["expert", "load"], [[name, value] for name, value in numbered.items()])
    if numbered.keys() & nested.keys():
        return _from_numbered({name: value for name, value in nested.items() if name in numbered})
    if len(nested) > 1 and any(name.lower().removesuffix("s") in ("expert", "expert_id") for name in nested):
        columns = [list(each.values()) if isinstance(each, dict) else each for each in nested.values()]
        if len({len(each) for each in columns}) == 1:
            return _table(list(nested), [list(row) for row in zip(*columns, strict=True)])
    likely = [name for name in nested if any(word in name.lower() for word in ("load", "count", "topk", "ids"))]
    for names in ([key] if key in nested else [], list(nested), likely):
        if len(names) == 1:
            return as_table(nested[names[0]], key)
    raise InvalidValue(
        f"it has the lists {list(nested)!r:.200}; choose one with --column" if nested else "it holds no list"
    )


def _from_numbered(members: dict[str, Any]) -> Table:
    """An object of layers, each with its experts; or, where the names say so, the other way round."""
    outer, inner = ("expert", "layer") if "expert" in next(iter(members)).lower() else ("layer", "expert")
    if outer == "layer" and any(map(_is_record, members.values())):
        return _from_records([{"layer": name, **entry} for name, entry in members.items() if isinstance(entry, dict)])
    rows = [
        [name, label, value]
        for name, entries in members.items()
        for label, value in (entries.items() if isinstance(entries, dict) else enumerate(entries))
    ]
    return _table([outer, inner, "load"], [row for row in rows if not TOTAL.match(str(row[1]))])


def _is_record(entry: Any) -> bool:
    return isinstance(entry, dict) and not any(character.isdigit() for name in entry for character in name)


def _from_records(records: list[dict[str, Any]]) -> Table:
    """A record may hold one load, or a list with one for each expert."""
    spread = []
    for record in records:
        lists = [value for value in record.values() if isinstance(value, list)]
        plain = {name: value for name, value in record.items() if not isinstance(value, list | dict)}
        if len(lists) > 1:
            raise InvalidValue("a record of it holds several lists; keep one")
        spread.append(plain | {f"#{index}": value for each in lists for index, value in enumerate(each)})
    names = list(dict.fromkeys(name for record in spread for name in record))
    if len(names) * len(spread) > 2**24:
        raise InvalidValue("its records have too many different members; give each the same ones")
    return _table(names, [[record.get(name) for name in names] for record in spread])


def _table(header: list[str] | None, rows: list[Any]) -> Table:
    if not rows or not all(isinstance(row, list) and row for row in rows):
        raise InvalidValue("it holds an empty list, or no numbers")
    width = len(rows[0] if header is None else header)
    for index, row in enumerate(rows):
        if len(row) != width:
            raise InvalidValue(f"entry {index} has {len(row)} values, where {width} were expected; make them agree")
    return Table(
        None if header is None else [name.lower() for name in header],
        [Row(f"entry {index}", [_cell(value) for value in row]) for index, row in enumerate(rows)],
    )


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.17e}"  # which leaves no doubt about the decimal mark
    return value.strip() if isinstance(value, str) else json.dumps(value)
