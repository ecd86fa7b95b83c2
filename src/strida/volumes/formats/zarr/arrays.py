"""Zarr arrays in folders.

zarr's own reads and writes pass through one event loop, at about a millisecond for each chunk. So
chunks with common codecs, in files or in shards, go straight to those, in the caller's thread.
"""

import functools
import json
import math
import stat
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from strida.chunked.jobs import Box, key_of, shape_of
from strida.core.dtypes import Array
from strida.core.files import FileError, decoding, file_errors
from strida.core.rounding import ceil_div
from strida.core.spec import Shape
from strida.volumes.description import Axis, Description
from strida.volumes.formats import attributes
from strida.volumes.formats.zarr import codecs, framing, shards
from strida.volumes.formats.zarr.framing import Content
from strida.volumes.helpers import shared_map
from strida.volumes.stamps import Stamp, check_stamps, digest, stamps_of
from strida.volumes.stores import DRAFT_LOST, Order, Store, chunks_in, from_extra

DOCUMENT = "zarr.json"  # Zarr 3 has one for each node. Zarr 2 has .zarray, .zgroup and .zattrs.
NAMES_KEY = "_ARRAY_DIMENSIONS"  # Zarr 2 has no index for them, so xarray made this one.
REMEMBERED_INDICES = 64  # A shard is read in many pieces.


def read_json(path: Path) -> Any:
    with decoding(str(path)):
        return json.loads(path.read_bytes())


def is_array(path: Path) -> bool:
    if (path / DOCUMENT).is_file():
        return bool(read_json(path / DOCUMENT).get("node_type") == "array")
    return (path / ".zarray").is_file()


class ZarrArray(Store):
    """A chunk with no file holds the fill value, so only a look at all files shows a lost one."""

    def __init__(self, path: Path, is_draft: bool = False) -> None:
        self.path, self._is_draft = path.resolve(), is_draft
        stamps = stamps_of([path / (DOCUMENT if (path / DOCUMENT).exists() else ".zarray")])
        super().__init__(path, self.opened.shape, self.opened.dtype)
        self.stamps = stamps
        self.fingerprint: int | None = None  # Of all its files, once they are watched.
        metadata = self.opened.metadata.to_dict()
        self._framing = framing.framing_of(metadata)
        self.chunks, self.shards = self.opened.chunks, framing.file_shape(metadata)
        self._encoding = codecs.direct_encoding(self.opened.metadata)
        self._fill, self._tables = self.opened.fill_value, dict[str, Array]()
        self.order = self._encoding.order if self._encoding else "C"
        self.description = self._described(metadata)

    @functools.cached_property
    def opened(self) -> Any:
        zarr = from_extra("zarr")
        from_extra("imagecodecs.numcodecs").register_codecs(verbose=False)
        store = zarr.storage.LocalStore(self.path, read_only=not self._is_draft)
        try:
            return zarr.open_array(store, mode="r+" if self._is_draft else "r")
        except json.JSONDecodeError as error:
            raise FileError(f"its metadata is damaged or incomplete ({error})") from error

    @property
    def names(self) -> list[str] | None:
        found = getattr(self.opened.metadata, "dimension_names", None) or self.opened.attrs.get(
            NAMES_KEY
        )
        return list(found) if found and len(found) == len(self.shape) else None

    def _described(self, metadata: dict[str, Any]) -> Description:
        own = {key: value for key, value in self.opened.attrs.items() if key != NAMES_KEY}
        axes = [Axis.named(name) for name in self.names or [""] * len(self.shape)]
        description = attributes.described(axes, own, self.spec.dtype)
        # xarray keeps the missing value as Zarr 2's fill value. Others use that for a background.
        is_xarray = metadata["zarr_format"] == 2 and (self._fill or "scale_factor" in own)
        is_marker = (
            self.names and self._fill is not None and (is_xarray or self._fill != self._fill)
        )
        if description.nodata is None and is_marker:
            fill = np.asarray(self._fill).item()
            description = description.but(nodata=attributes.missing_value(fill, self.spec.dtype))
        storage = {"zarr_format": metadata["zarr_format"], "dtype": self.spec.dtype}
        storage |= {"chunks": self.chunks, "shards": self.opened.shards, "fill_value": self._fill}
        if codecs.is_lossless(metadata, self.dtype):
            storage["compressors"] = self.opened.compressors or None
        return description.but(private={"zarr": storage})

    def watched(self) -> Self:
        """Record the state of its files, for `check_unchanged`."""
        self.fingerprint = self._current_fingerprint()
        return self

    def _current_fingerprint(self) -> int:
        entries = framing.stored_entries(self.path)
        of_metadata = sum(digest(*stamp) for stamp in self.stamps.values())
        return of_metadata + sum(digest(key, *Stamp.of(status)) for key, status in entries)

    def _is_unchanged(self) -> bool:
        return self.fingerprint is None or self._current_fingerprint() == self.fingerprint

    def _tally(self) -> int:
        return tally_of(self.path)

    def audit(self, boxes: Iterable[Box]) -> tuple[int, int]:
        """The tally of the files under these boxes, and a checksum of what they hold."""
        tally = checksum = 0
        with file_errors("read", self.name):
            for box in boxes:
                for key, _, _ in self._files_in(box):
                    with suppress(FileNotFoundError):
                        content = (self.path / key).read_bytes()
                        tally += digest(key, len(content))
                        checksum = zlib.crc32(content, checksum)
        return tally, checksum

    def _files_in(self, box: Box) -> Iterator[tuple[str, Box, Box]]:
        """For each chunk or shard: its key, its whole box, and the part of that within `box`."""
        for index, whole, common in chunks_in(box, self.shards):
            yield self.opened.metadata.encode_chunk_key(index), whole, common

    def _numbers_in(self, box: Box) -> list[int]:
        """Those of one file's chunks that lie under a box, in row-major order."""
        numbers = [0]
        for (start, stop), chunk, shard in zip(box, self.chunks, self.shards, strict=True):
            across = shard // chunk
            places = [n % across for n in range(start // chunk, ceil_div(stop, chunk))]
            numbers = [number * across + place for number in numbers for place in places]
        return numbers

    def _read(self, box: Box) -> Array:
        if self._encoding is None:
            return self._read_through_zarr(box)
        # Whole chunks, so that they are copied with no look at their places in the box.
        spans = list(zip(box, self.chunks, strict=True))
        outer = tuple((a // size * size, ceil_div(b, size) * size) for (a, b), size in spans)
        is_one_chunk, (dtype, order, _) = shape_of(outer) == self.chunks, self._encoding
        block = np.empty(() if is_one_chunk else shape_of(outer), dtype, order)
        for key, _, within in self._files_in(outer):
            with decoding(f"its chunk {key}"):
                chunks = self._decoded(self._encoding, key, within)
            if is_one_chunk:
                block = np.frombuffer(chunks[0], dtype).reshape(self.chunks, order=order)
            else:
                _tile(block[key_of(within, outer)], chunks, self.chunks, order)
        return block[key_of(box, outer)]

    def _decoded(self, encoding: codecs.Encoding, key: str, box: Box) -> list[Content]:
        """The chunks of one file that lie under a box."""
        contents = self._contents(key, box)
        nbytes, blank = math.prod(self.chunks) * self.dtype.itemsize, b""
        if any(each is None for each in contents):
            blank = np.full(self.chunks, self._fill or 0, encoding.dtype).tobytes()
        return [blank if each is None else encoding.decode(each, nbytes) for each in contents]

    def _contents(self, key: str, box: Box) -> list[Content | None]:
        """Their encoded bytes, or None for any that is absent."""
        numbers = self._numbers_in(box)
        try:
            with open(f"{self.path}/{key}", "rb", buffering=0) as file:
                if self._framing.shard is None:
                    return [file.readall()]
                if (table := self._tables.get(key)) is None:
                    if len(self._tables) >= REMEMBERED_INDICES:
                        self._tables = {}
                    table = self._tables[key] = shards.read_index(file, self._framing.shard[0])
                return shards.read_chunks(file, table[numbers])
        except FileNotFoundError:
            check_stamps(self.stamps)  # The whole folder may be away, if only for a moment.
            return [None] * len(numbers)

    def _read_through_zarr(self, box: Box) -> Array:
        keys = [key for key, _, _ in self._files_in(box)]
        for key in keys:
            with decoding(f"its chunk {key}"):
                framing.check_file(f"{self.path}/{key}", self._framing)
        if not keys:
            return np.empty(shape_of(box), self.dtype)
        suspects = f"one of its chunks {keys[0]} to {keys[-1]}"
        with decoding(suspects if len(keys) > 1 else f"its chunk {keys[0]}"):
            block = np.asarray(self.opened[key_of(box)])
        check_stamps(self.stamps)
        return block

    def _write(self, box: Box, block: Array) -> int:
        """The box has whole chunks. They are not written atomically, since this is a draft."""
        if self._encoding is None:
            return self._write_through_zarr(box, block)
        tally, encode = 0, functools.partial(self._encoded, self._encoding, box, block)
        for key, _, within in self._files_in(box):
            file = self.path / key
            # As in zarr, a chunk that holds only the fill value is not stored.
            encoded = shared_map(encode, chunks_in(within, self.chunks))
            numbered = zip(self._numbers_in(within), encoded, strict=True)
            chunks = [(number, content) for number, content in numbered if content is not None]
            if not chunks:
                file.unlink(missing_ok=True)  # An earlier run may have left one.
                continue
            shard = self._framing.shard
            parts = shards.content_of(chunks, shard[0]) if shard else [chunks[0][1]]
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("wb") as opened:
                opened.writelines(parts)
            tally += digest(key, sum(map(len, parts)))
        return tally

    def _encoded(
        self, encoding: codecs.Encoding, box: Box, block: Array, place: tuple[Shape, Box, Box]
    ) -> bytes | None:
        _, chunk, common = place
        fill = np.full((), self._fill or 0, encoding.dtype)
        if common == chunk:
            data = np.asarray(block[key_of(chunk, box)], encoding.dtype, encoding.order)
        else:
            data = np.full(self.chunks, fill, encoding.dtype, encoding.order)
            data[key_of(common, chunk)] = block[key_of(common, box)]
        bits, blank = (x.reshape(-1, order="A").view(f"u{fill.itemsize}") for x in (data, fill))
        if self._fill is not None and bits[0] == blank[0] and (bits == blank[0]).all():
            return None
        return encoding.encode(data)

    def _write_through_zarr(self, box: Box, block: Array) -> int:
        files = list(self._files_in(box))
        for key, _, _ in files:  # zarr would read what an earlier run left of one at an edge.
            (self.path / key).unlink(missing_ok=True)
        self.opened[key_of(box)] = block
        tally = 0
        for key, _, common in files:
            try:
                tally += digest(key, (self.path / key).stat().st_size)
            except FileNotFoundError:
                data = block[key_of(common, box)]
                blank = np.full_like(data, self._fill or 0)
                if not np.array_equal(data, blank, equal_nan=True):
                    raise FileError(DRAFT_LOST) from None
        return tally


def _tile(block: Array, chunks: list[Content], shape: Shape, order: Order) -> None:
    """Fill a block with whole chunks, in one copy: each call of NumPy's may hand over the GIL."""
    if order == "F":  # Only Zarr 2 has it, where a file is one chunk.
        block, shape = block.T, shape[::-1]
    grid = [size // side for size, side in zip(block.shape, shape, strict=True)]
    # With a chunk's row as one element, NumPy's inner loop is not a few bytes long.
    row = np.dtype((np.void, shape[-1] * block.itemsize))
    sides = [*shape[:-1], 1]
    rows = np.frombuffer(b"".join(chunks), row).reshape(*grid, *sides)
    split = block.view(row).reshape([n for pair in zip(grid, sides, strict=True) for n in pair])
    split.transpose(*range(0, split.ndim, 2), *range(1, split.ndim, 2))[...] = rows


def tally_of(folder: Path) -> int:
    """What writing all the chunks in an array's folder must have returned."""
    entries = framing.stored_entries(folder)
    return sum(
        digest(key, status.st_size) for key, status in entries if stat.S_ISREG(status.st_mode)
    )
