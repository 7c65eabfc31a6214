"""Opens a user's file as arrays, JSON, YAML or a table of text, whatever its name."""

import codecs
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from ferry._files import AnyPath, read_bytes
from ferry.balance.archives import is_archive, plain_values, read_archive
from ferry.balance.text_reader import text_table
from ferry.errors import InvalidType, InvalidValue

TENSORRT_LLM_MAP = "initial_global_assignments"

_MAX_TEXT_BYTES = 16 * 2**20
_STARTS_LIKE_JSON = re.compile(r'\s*(\{|\[\s*([-\d\[\]{"]|null|NaN|true|false))')
_IS_TENSORRT_LLM = re.compile(rf"(^|\r) *['\"]?{TENSORRT_LLM_MAP}['\"]? *:", re.MULTILINE)
_LEADING_COMMENTS = re.compile(r"(\s*((#|//).*|/\*[\s\S]*?\*/))+")


@contextlib.contextmanager
def open_data(path: AnyPath) -> Iterator[Any]:
    """Gives a `Table`, or what an archive, JSON or YAML holds. Errors in the block get the file's name."""
    content = read_bytes(path)
    try:
        yield read_archive(content) if is_archive(content) else _text(content)
    except (InvalidValue, InvalidType) as error:
        raise InvalidValue(f"{path}: {error}") from None
    except RecursionError:
        raise InvalidValue(f"{path}: its lists are nested too deeply; save plain lists of numbers") from None


def _text(content: bytes) -> Any:
    try:
        text = content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise InvalidValue(
            "it is a pickle, other binary data, or text that is not UTF-8; "
            "save it as CSV or JSON in UTF-8, or with numpy.save"
        )
    if _STARTS_LIKE_JSON.match(text):
        return _json(text)
    if len(content) > _MAX_TEXT_BYTES:
        raise InvalidValue(f"its text is longer than the limit of {_MAX_TEXT_BYTES >> 20} MiB; save it with numpy.save")
    if not text.strip():
        raise InvalidValue("it is empty")
    if (comments := _LEADING_COMMENTS.match(text)) and _STARTS_LIKE_JSON.match(text, comments.end()):
        raise InvalidValue("it has a comment before its JSON, and JSON has no comments; remove it")
    return _yaml(text) if _IS_TENSORRT_LLM.search(text) else text_table(text)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if not (isinstance(error, json.JSONDecodeError) and error.msg == "Extra data"):
            raise InvalidValue(f"it starts like JSON, but is not: {error}") from None
    # `splitlines` would also part the lines at characters that JSON's strings may hold.
    return [_json_line(line, number) for number, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()]


def _json_line(line: str, number: int) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        raise InvalidValue(
            f"it starts like JSON Lines, but line {number} is not whole JSON; mend or remove it"
        ) from None


def _yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def flatten_mapping(self, node: yaml.MappingNode) -> None:
            """Leaves << to be refused, because a few lines of merges can take any amount of memory."""

    try:
        document = yaml.load(text, Loader)
    except Exception as error:  # a value that does not fit its tag raises one of many kinds
        raise InvalidValue(f"it looks like YAML, but is not plain YAML: {' '.join(str(error).split()):.300}") from None
    return plain_values(document, len(text))
