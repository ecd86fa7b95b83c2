"""Reads a safetensors file with plain reads, straight into the arrays that it returns.

The safetensors package maps the file, for its header at least, and touching a mapped page that
another process has cut away kills this one with SIGBUS.

The file is an 8-byte length, a JSON header of that length, and then the arrays without gaps.
"""

import json
import math
import os
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import numpy as np

from strida.core import dtypes
from strida.core.dtypes import Array, DType
from strida.core.errors import ModelError
from strida.core.spec import Shape

METADATA_KEY = "__metadata__"
LENGTH_BYTES = 8
MOST_HEADER_BYTES = 100_000_000  # The format's own limit.
NUMPY_TYPES = {
    "BOOL": "?", "U8": "u1", "U16": "<u2", "U32": "<u4", "U64": "<u8", "I8": "i1", "I16": "<i2",
    "I32": "<i4", "I64": "<i8", "F16": "<f2", "F32": "<f4", "F64": "<f8", "C64": "<c8",
}  # fmt: skip


class _Entry(NamedTuple):
    """One array of the header. Its offsets count from the header's end."""

    start: int
    end: int
    name: str
    shape: Shape
    dtype: DType


def read_safetensors(path: Path) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays, in the order of their names, and the metadata."""
    try:
        with path.open("rb") as file:
            before = os.fstat(file.fileno())
            entries, metadata = _read_header(file, before.st_size)
            arrays = {entry.name: _read_array(file, entry) for entry in entries}
            after = os.fstat(file.fileno())
    except OSError as error:
        raise ModelError(f"it cannot be read: {error}") from None
    except ModelError:
        raise
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(f"it is cut short, damaged, or not a checkpoint ({error})") from None
    # Overwritten in place, it may have given some old arrays and some new ones.
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise ModelError("it changed while it was read")
    return {name: arrays[name] for name in sorted(arrays)}, metadata


def _read_header(file: BufferedReader, file_bytes: int) -> tuple[list[_Entry], dict[str, str]]:
    """The entries in file order. They are checked against the file's size before any allocation."""
    length = int.from_bytes(file.read(LENGTH_BYTES), "little")
    data_bytes = file_bytes - LENGTH_BYTES - length
    if data_bytes < 0 or length > MOST_HEADER_BYTES:
        raise ValueError("it has no complete header")
    header = json.loads(file.read(length).decode())
    metadata = dict(header.pop(METADATA_KEY, None) or {})
    entries = []
    for name, fields in header.items():
        start, end = fields["data_offsets"]
        entries.append(_Entry(start, end, name, tuple(fields["shape"]), _dtype(fields["dtype"])))
    entries.sort()
    offset = 0
    for start, end, name, shape, dtype in entries:
        if not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError(f"{name} has the shape {shape}")
        if start != offset or end - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"the offsets of {name} are wrong")
        offset = end
    if offset != data_bytes:
        raise ValueError(f"its arrays need {offset} bytes, and it has {data_bytes}")
    return entries, metadata


def _dtype(code: str) -> DType:
    if code == "BF16":
        return dtypes.bfloat16()
    if code not in NUMPY_TYPES:
        raise ModelError(f"it holds the type {code}, which strida lacks")
    return np.dtype(NUMPY_TYPES[code])


def _read_array(file: BufferedReader, entry: _Entry) -> Array:
    array = np.empty(entry.shape, entry.dtype)
    if file.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
        raise ModelError("it was cut short while it was read")
    return array
