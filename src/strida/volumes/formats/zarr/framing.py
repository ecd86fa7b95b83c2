"""The files of a Zarr array's chunks: finding them, and refusing those that are cut or damaged.

Most codecs notice a cut themselves. Blosc reads past the end of its buffer instead, JPEG fills in
grey, and zarr takes the missing part of a shard for chunks that were never written.
"""

import functools
import math
import os
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import imagecodecs
import numpy as np

from strida.core.dtypes import Array
from strida.core.files import FileError
from strida.core.spec import Shape
from strida.volumes.stamps import Stamp

SHARDING = "sharding_indexed"
KEY_PART = re.compile(r"(c|\d+)(\.\d+)*")  # Between the slashes of a key such as c/0/1 or 0.1.
BLOSC = ("blosc", "numcodecs.blosc", "imagecodecs_blosc", "imagecodecs_blosc2")
BLOSC_LENGTH = slice(12, 16)  # The end of its header, which has the compressed length.
JPEG, JPEG_END = "imagecodecs_jpeg", b"\xff\xd9"
ZLIB_WINDOW_BITS = {"zlib": zlib.MAX_WBITS, "gzip": zlib.MAX_WBITS + 16}
INDEX_ENTRY_BYTES, CHECKSUM_BYTES, NOT_WRITTEN = 16, 4, 2**64 - 1

Content = bytes | bytearray | memoryview
# Gives so many bytes (the first argument) from an offset.
Reader = Callable[[int, int], bytes]


def stored_entries(folder: Path | str, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """The key and the status of each chunk's file, and of each folder of them."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if KEY_PART.fullmatch(entry.name):
                key = prefix + entry.name
                try:
                    yield key, os.stat(entry)  # On Windows, a listing's own may be out of date.
                except FileNotFoundError:  # Such as a link whose target is gone.
                    raise FileError(f"its chunk {key} is listed, but cannot be found") from None
                if entry.is_dir():
                    yield from stored_entries(entry.path, f"{key}/")


class Codec(Protocol):
    """A compressor of numcodecs."""

    codec_id: str

    def encode(self, buffer: Array | bytes, /) -> bytes: ...
    def decode(self, buffer: Content, /) -> bytes | Array: ...


class ShardIndex(NamedTuple):
    entries: int
    nbytes: int
    dtype: str
    is_at_start: bool


class Framing(NamedTuple):
    """The outermost codec of a stored chunk. A shard has an index, and chunks of its own."""

    codec: str | None
    shard: "tuple[ShardIndex, Framing] | None" = None


def file_shape(metadata: Mapping[str, Any]) -> Shape:
    """Of the box that one file holds, whether that is a chunk or a shard."""
    if metadata["zarr_format"] == 2:
        return tuple(metadata["chunks"])
    return tuple(metadata["chunk_grid"]["configuration"]["chunk_shape"])


def framing_of(metadata: Mapping[str, Any]) -> Framing:
    if metadata["zarr_format"] == 2:
        codecs = filter(None, [*(metadata["filters"] or ()), metadata["compressor"]])
        return Framing([None, *(codec["id"] for codec in codecs)][-1])
    return _framing_of_codecs(metadata["codecs"], math.prod(file_shape(metadata)))


def _framing_of_codecs(codecs: Sequence[Mapping[str, Any]], elements: int) -> Framing:
    name = codecs[-1]["name"]
    if name != SHARDING:
        return Framing(name)
    options = codecs[-1]["configuration"]
    inner_elements = math.prod(options["chunk_shape"])
    serializer, *checksums = options["index_codecs"]
    entries = elements // inner_elements
    index = ShardIndex(
        entries,
        entries * INDEX_ENTRY_BYTES + len(checksums) * CHECKSUM_BYTES,
        ">u8" if serializer.get("configuration", {}).get("endian") == "big" else "<u8",
        options["index_location"] == "start",
    )
    return Framing(name, (index, _framing_of_codecs(options["codecs"], inner_elements)))


def check_file(path: str, framing: Framing) -> None:
    """For a chunk or a shard that zarr is about to decode. It may have no file."""
    try:
        stamp = Stamp.of(os.stat(path))
    except FileNotFoundError:
        return
    _check_version(path, stamp, framing)


@functools.lru_cache(256)  # A shard is read in many pieces.
def _check_version(path: str, stamp: Stamp, framing: Framing) -> None:
    with open(path, "rb", buffering=0) as file:

        def read(count: int, offset: int) -> bytes:
            file.seek(offset)
            return file.read(count)

        _check_frame(read, 0, stamp.size, framing)


def _check_frame(read: Reader, start: int, size: int, framing: Framing) -> None:
    if not size:
        raise ValueError("it is empty")
    if framing.shard:
        _check_shard(read, start, size, *framing.shard)
    elif framing.codec in BLOSC:
        if size < BLOSC_LENGTH.stop:
            raise ValueError("it ends inside its Blosc header")
        declared = int.from_bytes(read(4, start + BLOSC_LENGTH.start), "little")
        if declared != size:
            raise ValueError(f"it has {size} bytes, and its Blosc header says {declared}")
    elif framing.codec == JPEG and (size < 2 or read(2, start + size - 2) != JPEG_END):
        raise ValueError("it lacks the end of its JPEG data")


def _check_shard(read: Reader, start: int, size: int, index: ShardIndex, inner: Framing) -> None:
    if size < index.nbytes:
        raise ValueError(f"it has {size} bytes, and its index alone needs {index.nbytes}")
    index_at, data_end = (0, size) if index.is_at_start else (size - index.nbytes,) * 2
    table = np.frombuffer(read(index.entries * INDEX_ENTRY_BYTES, start + index_at), index.dtype)
    for offset, length in table.reshape(-1, 2).tolist():
        if offset == length == NOT_WRITTEN:
            continue
        if offset + length > data_end:
            raise ValueError("its index points past its end")
        _check_frame(read, start + offset, length, inner)


def decompress(content: Content, compressor: Codec | None) -> Content:
    """The decoded content of a whole chunk."""
    name = compressor.codec_id if compressor else None
    if (
        name == "blosc"
        and len(content) == int.from_bytes(content[BLOSC_LENGTH], "little") > BLOSC_LENGTH.stop
    ):
        # numcodecs takes longer to look at its argument than to decode a small chunk.
        return imagecodecs.blosc_decode(content, numthreads=1)  # type: ignore[arg-type]
    _check_frame(lambda count, at: bytes(content[at : at + count]), 0, len(content), Framing(name))
    if name in ZLIB_WINDOW_BITS:
        return _inflate(content, ZLIB_WINDOW_BITS[name])
    decoded = compressor.decode(content) if compressor else content
    return decoded.tobytes("A") if isinstance(decoded, np.ndarray) else decoded


def _inflate(content: Content, window_bits: int) -> bytes:
    """Unlike numcodecs, it refuses bytes that belong to no stream."""
    parts = []
    while content:
        stream = zlib.decompressobj(window_bits)
        parts.append(stream.decompress(content))
        if not stream.eof:
            raise ValueError("it ends inside its compressed data")
        content = stream.unused_data
    return b"".join(parts)
