"""Opens a user's file as an array, JSON or a table of text, whatever its name."""

import codecs
import contextlib
import io
import json
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from ferry._files import MAX_FILE_BYTES, AnyPath, read_bytes
from ferry.balance.text_reader import text_table
from ferry.errors import InvalidType, InvalidValue

_MAX_TEXT_BYTES = 16 * 2**20
_STARTS_LIKE_JSON = re.compile(r'\s*(\{|\[\s*([-\d\[\]{"]|null|NaN|true|false))')
_LEADING_COMMENTS = re.compile(r"(\s*((#|//).*|/\*[\s\S]*?\*/))+")


@contextlib.contextmanager
def open_data(path: AnyPath, key: str | None) -> Iterator[Any]:
    """Gives an array, a `Table`, or what JSON holds. Errors in the block get the file's name."""
    content = read_bytes(path)
    try:
        yield _array(content, key) if content.startswith((b"\x93NUMPY", b"PK\x03\x04")) else _text(content)
    except (InvalidValue, InvalidType) as error:
        raise InvalidValue(f"{path}: {error}") from None


def _array(content: bytes, key: str | None) -> Any:
    try:
        content = _npz_member(content, key) if content.startswith(b"PK") else content
        array = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    except InvalidValue:
        raise
    except Exception as error:  # NumPy and zipfile raise a dozen kinds for a damaged file
        raise InvalidValue(f"it is cut short, or holds no plain array ({error}); save an array of numbers") from None
    if array.dtype.kind not in "iuf":
        raise InvalidValue(f"its array is of dtype {array.dtype!s:.80}; save an array of plain numbers")
    return array


def _npz_member(content: bytes, key: str | None) -> bytes:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if not names:
            raise InvalidValue("it is a workbook, a PyTorch file or another archive; save it as CSV, JSON or .npy")
        if key not in names and (key or len(names) > 1):
            raise InvalidValue(f"it holds the arrays {names!r:.200}; choose one with --column")
        member = archive.getinfo(f"{key or names[0]}.npy")
        if member.file_size > MAX_FILE_BYTES:
            raise InvalidValue(f"its array is longer than the limit of {MAX_FILE_BYTES >> 20} MiB")
        return archive.read(member)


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
    if len(content) > _MAX_TEXT_BYTES:
        raise InvalidValue(f"its text is longer than the limit of {_MAX_TEXT_BYTES >> 20} MiB; save it with numpy.save")
    if not text.strip():
        raise InvalidValue("it is empty")
    if (comments := _LEADING_COMMENTS.match(text)) and _STARTS_LIKE_JSON.match(text, comments.end()):
        raise InvalidValue("it has a comment before its JSON, and JSON has no comments; remove it")
    return _json(text) if _STARTS_LIKE_JSON.match(text) else text_table(text)


def _json(text: str) -> Any:
    try:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
            return [json.loads(line) for line in text.splitlines() if line.strip()]  # JSON Lines
    except (ValueError, RecursionError) as error:
        raise InvalidValue(f"it starts like JSON, but is not: {error}") from None
