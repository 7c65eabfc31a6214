"""Opens binary files of arrays: NumPy's, PyTorch's and safetensors. None of them can run code."""

import contextlib
import io
import math
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferry._files import MAX_FILE_BYTES
from ferry.errors import Error, InvalidValue, ResourceError

NPY_MAGIC, _ZIP_MAGIC = b"\x93NUMPY", b"PK\x03\x04"

# Compression, references and tensors' strides let a few bytes stand for any number of values.
_FREE_VALUES, _VALUES_A_BYTE = 2**22, 64


class Npz(Mapping[str, NDArray[Any]]):
    """Reads an array only when asked, since those beside it may be large or pickled."""

    def __init__(self, archive: zipfile.ZipFile, file_bytes: int) -> None:
        self._archive, self._file_bytes = archive, file_bytes
        self._members = {each.filename[:-4]: each for each in archive.infolist() if each.filename.endswith(".npy")}

    def __getitem__(self, name: str) -> NDArray[Any]:
        member = self._members[name]
        _check_size(member.file_size)
        with _refusing_damage():
            return read_npy(self._archive.read(member), self._file_bytes)

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)


def is_archive(content: bytes) -> bool:
    # safetensors starts with the length of its header, in 64 bits, and then the header's JSON.
    return content.startswith((NPY_MAGIC, _ZIP_MAGIC)) or content[4:9] == b"\0\0\0\0{"


def read_archive(content: bytes) -> Any:
    """An array, an `Npz`, or dictionaries and lists that hold arrays."""
    if content.startswith(NPY_MAGIC):
        return read_npy(content, len(content))
    if not content.startswith(_ZIP_MAGIC):
        import safetensors.numpy

        with _refusing_damage():
            return plain_values(safetensors.numpy.load(content), len(content))
    with _refusing_damage():
        archive = zipfile.ZipFile(io.BytesIO(content))
    if any(name.endswith("/data.pkl") for name in archive.namelist()):
        _check_size(sum(each.file_size for each in archive.infolist()))
        return _read_pytorch(content)
    if not (arrays := Npz(archive, len(content))):
        raise InvalidValue("it is a workbook or another archive; save it as CSV, JSON or .npy")
    return arrays


def read_npy(content: bytes, file_bytes: int) -> NDArray[Any]:
    with _refusing_damage():
        array: NDArray[Any] = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    if array.dtype.kind not in "iuf":
        raise InvalidValue(f"its array is of dtype {array.dtype!s:.80}; save an array of plain numbers")
    _check_expansion(array, file_bytes)
    return array


def plain_values(document: Any, file_bytes: int) -> Any:
    """Only what JSON can hold, and arrays in place of tensors."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {str(plain(name)): plain(each) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if hasattr(value, "detach"):
            return (value.double() if value.is_floating_point() else value).detach().numpy()
        return value if isinstance(value, int | float | str | np.ndarray | None) else type(value).__name__

    _check_expansion(document, file_bytes)
    return plain(document)


def _check_expansion(document: Any, file_bytes: int) -> None:
    counted: dict[int, int] = {}

    def count(value: Any) -> int:
        if isinstance(value, str):
            return 1 + len(value)
        if not isinstance(value, dict | list | tuple):
            # An array with no numbers may still have a billion rows.
            return math.prod(max(length, 1) for length in getattr(value, "shape", ()))
        if id(value) not in counted:
            counted[id(value)] = 1 + sum(map(count, [*value, *value.values()] if isinstance(value, dict) else value))
        return counted[id(value)]

    if count(document) > min(_FREE_VALUES + _VALUES_A_BYTE * file_bytes, MAX_FILE_BYTES):
        raise InvalidValue(
            f"its {file_bytes:,} bytes unpack to too many values; save the numbers with numpy.savez, uncompressed"
        )


def _read_pytorch(content: bytes) -> Any:
    try:
        import torch
    except ImportError:
        raise ResourceError("reading PyTorch's files needs PyTorch; run `pip install 'torch>=2.6'`") from None
    if torch.__version__ < "2.6":  # PyTorch compares it as a version
        raise ResourceError("PyTorch before 2.6 may run code in a file that it reads; run `pip install 'torch>=2.6'`")

    with _refusing_damage():
        try:
            return plain_values(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True), len(content))
        except pickle.UnpicklingError:
            raise InvalidValue(
                "it holds objects that only running code could restore; save tensors in plain lists and dictionaries"
            ) from None


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InvalidValue(f"its array is longer than the limit of {MAX_FILE_BYTES >> 20} MiB")


@contextlib.contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # the libraries raise a dozen kinds for a damaged file
        raise InvalidValue(
            f"it is cut short, or holds no plain array ({error!s:.200}); save an array of numbers"
        ) from None
