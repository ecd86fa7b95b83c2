"""Takes the large tensors out of an ONNX file before protobuf parses it.

Protobuf would hold each weight three times: in the file's bytes, in the message, and in the array.
Here the wire format is followed only as far as the `raw_data` of large tensors, which is read
straight into its final memory. A short token takes its place in the message.
"""

import io
import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from strida.core.allocation import Slabs
from strida.core.dtypes import Array
from strida.core.errors import ModelError

# The fields of a message that lead to raw data, by number. None stands for the data itself.
Routes: TypeAlias = Mapping[int, "Routes | None"]

TENSOR: Routes = {9: None}  # raw_data
ATTRIBUTE: Routes = {5: TENSOR}  # t
NODE: Routes = {5: ATTRIBUTE}  # attribute
GRAPH: Routes = {1: NODE, 5: TENSOR}  # node, initializer
MODEL: Routes = {7: GRAPH}  # graph

VARINT, DELIMITED = 0, 2  # Wire types.
FIXED_BYTES = {1: 8, 5: 4}  # By wire type.
LONGEST_VARINT = 10
SMALLEST_DETACHED = 2**15
# Stepping over a field in Python takes as long as protobuf needs for this many bytes.
BYTES_PER_FIELD = 2**10
TOKEN_BYTES = 16


class _Field(NamedTuple):
    """A length-delimited field. Positions count from the start of the file."""

    number: int
    length_at: int
    start: int
    stop: int


def split(file: io.BufferedIOBase) -> tuple[bytes, dict[bytes, Array]]:
    """The model with tokens for its large raw data, and the bytes that each token stands for."""
    splitter = _Splitter(file if file.seekable() else io.BytesIO(file.read()))
    return splitter.message(0, splitter.file.seek(0, os.SEEK_END), MODEL), splitter.detached


class _Splitter:
    def __init__(self, file: io.BufferedIOBase) -> None:
        self.file, self.slabs = file, Slabs()
        self.detached: dict[bytes, Array] = {}

    def message(self, start: int, stop: int, routes: Routes) -> bytes:
        pieces, copied = [], start
        for field in self._large_fields(start, stop):
            if field.number in routes:
                pieces.append(self._read(copied, field.length_at))
                content = self._content(field, routes[field.number])
                pieces += [_encoded(len(content)), content]
                copied = field.stop
        return b"".join([*pieces, self._read(copied, stop)])

    def _content(self, field: _Field, routes: Routes | None) -> bytes:
        if routes is not None:
            return self.message(field.start, field.stop, routes)
        token = os.urandom(TOKEN_BYTES)  # So no tensor's own data is taken for one.
        data = self.detached[token] = self.slabs.take(field.stop - field.start)
        self.file.seek(field.start)
        _check_length(self.file.readinto(data.data), data.size)
        return token

    def _large_fields(self, position: int, stop: int) -> Iterator[_Field]:
        """It ends at anything irregular, which is left for protobuf to accept or to refuse."""
        for _ in range((stop - position) // BYTES_PER_FIELD):
            self.file.seek(position)
            head = self.file.read(min(2 * LONGEST_VARINT, stop - position))
            try:
                tag, tag_end = _decoded(head, 0)
                number, wire_type = divmod(tag, 8)
                if wire_type in (VARINT, DELIMITED):
                    value, head_end = _decoded(head, tag_end)
                else:
                    value, head_end = 0, tag_end + FIXED_BYTES[wire_type]
            except LookupError:
                return
            length_at, start = position + tag_end, position + head_end
            position = start + value if wire_type == DELIMITED else start
            if position > stop:
                return
            if position - start >= SMALLEST_DETACHED:
                yield _Field(number, length_at, start, position)

    def _read(self, start: int, stop: int) -> bytes:
        self.file.seek(start)
        content = self.file.read(stop - start)
        _check_length(len(content), stop - start)
        return content


def _check_length(received: int, wanted: int) -> None:
    if received != wanted:
        raise ModelError("it was cut short while it was being read")


def _decoded(data: bytes, position: int) -> tuple[int, int]:
    """A varint's value, and where it ends."""
    value = shift = 0
    while (byte := data[position]) & 0x80:
        value |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
    return value | byte << shift, position + 1


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)
