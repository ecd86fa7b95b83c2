"""A shard is a file of encoded chunks, with an index of where each lies."""

import io
from collections.abc import Sequence

import numpy as np

from strida.core.dtypes import Array
from strida.volumes.formats.zarr.codecs import numcodec
from strida.volumes.formats.zarr.framing import INDEX_ENTRY_BYTES, NOT_WRITTEN, Content, ShardIndex
from strida.volumes.raw import CALL_BYTES, read_exactly


def _has_checksum(index: ShardIndex) -> bool:
    return index.nbytes > index.entries * INDEX_ENTRY_BYTES


def read_index(file: io.FileIO, index: ShardIndex) -> Array:
    """The offset and the length of each chunk, in row-major order."""
    size = file.seek(0, io.SEEK_END)
    if size < index.nbytes:
        raise ValueError(f"it has {size} bytes, and its index alone needs {index.nbytes}")
    file.seek(0 if index.is_at_start else size - index.nbytes)
    content = file.read(index.nbytes)
    checked = numcodec("crc32c").decode(content) if _has_checksum(index) else content
    table = np.frombuffer(checked, index.dtype).reshape(-1, 2)
    written = table[table[:, 0] != NOT_WRITTEN]
    end = size if index.is_at_start else size - index.nbytes
    if (written > end).any() or (written.sum(axis=1) > end).any():
        raise ValueError("its index points past its end")
    return table


def read_chunks(file: io.FileIO, entries: Array) -> list[Content | None]:
    """Those with these entries of the index. Ones that lie close together take a single read."""
    places = entries.tolist()
    chunks: list[Content | None] = [None] * len(places)
    runs: list[list[int]] = []
    end = -CALL_BYTES - 1
    for number in sorted(range(len(places)), key=places.__getitem__):
        if (offset := places[number][0]) != NOT_WRITTEN:
            if offset > end + CALL_BYTES:
                runs.append([])
            runs[-1].append(number)
            end = max(end, offset + places[number][1])
    for run in runs:
        start = places[run[0]][0]
        content = np.empty(max(sum(places[number]) for number in run) - start, np.uint8)
        read_exactly(file, content, start)
        for number in run:
            offset, length = places[number]
            chunks[number] = content.data[offset - start : offset - start + length]
    return chunks


def content_of(chunks: Sequence[tuple[int, bytes]], index: ShardIndex) -> list[bytes]:
    """The parts of the file that holds these chunks, which are given with their numbers."""
    table = np.full((index.entries, 2), NOT_WRITTEN, index.dtype)
    offset = index.nbytes if index.is_at_start else 0
    for number, content in chunks:
        table[number] = offset, len(content)
        offset += len(content)
    encoded = bytes(numcodec("crc32c").encode(table)) if _has_checksum(index) else table.tobytes()
    contents = [content for _, content in chunks]
    return [encoded, *contents] if index.is_at_start else [*contents, encoded]
