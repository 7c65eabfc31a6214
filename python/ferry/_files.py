"""Reads and writes Ferry's own small files."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from ferry.errors import InvalidType, InvalidValue

MAX_FILE_BYTES = 256 * 2**20

AnyPath = str | os.PathLike[str]


def as_path(path: AnyPath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidType(f"path is a {type(path).__name__}; pass a file's name")
    return Path(path)


def read_bytes(path: AnyPath) -> bytes:
    try:
        with as_path(path).open("rb") as file:
            too_long = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
            content = b"" if too_long else file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidValue(f"cannot read {path}: {error.strerror}") from None
    if too_long or len(content) > MAX_FILE_BYTES:
        raise InvalidValue(f"{path} is longer than the limit of {MAX_FILE_BYTES >> 20} MiB; pass a part of it")
    return content


def write_atomically(path: AnyPath, content: bytes) -> None:
    """A reader sees the old file or the new one, and a failure leaves the old one."""
    given = as_path(path)
    try:
        if given.exists() and not given.is_file():  # a pipe or a device, which must not be replaced
            given.write_bytes(content)
            return
        target = Path(os.path.realpath(given))
        temporary = target.with_name(f".ferry-{uuid.uuid4().hex}")
        try:
            with temporary.open("xb") as file:
                file.write(content)
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise InvalidValue(f"cannot write {path}: {error.strerror}") from None


def write_layers(path: AnyPath, head: dict[str, Any], layers: list[Any]) -> None:
    """JSON with a line for each layer, so that two files compare well."""
    lines = ",\n".join(f"  {json.dumps(layer)}" for layer in layers)
    write_atomically(path, f'{json.dumps(head)[:-1]}, "layers": [\n{lines}\n]}}\n'.encode())


def check_version(path: AnyPath, document: dict[str, Any], newest: int) -> None:
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise InvalidValue(f'{path} has {version!r:.40} for its "version"; this Ferry writes {newest}')
    if version > newest:
        raise InvalidValue(f"{path} is of version {version}, and this Ferry reads up to {newest}; upgrade Ferry")
