"""Refuses TIFF files that are cut short.

tifffile makes the best of one: it stops at the last page that it can reach, drops the tags that it
cannot read, and fills missing planes with zeros.
"""

import json
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import tifffile

from strida.core.files import FileError, file_errors

COMPRESSION, SUB_IFDS, FIBICS_XML = 259, 330, 51023
STRIPS, TILES = (273, 279), (324, 325)  # The tags with their offsets and their lengths.
FOLLOWED = (COMPRESSION, SUB_IFDS, *STRIPS, *TILES)
PLANNED = {"R": "Positions", "C": "Channels", "Z": "Slices", "T": "Frames"}  # By Micro-Manager.
ITEM_BYTES = {
    int(kind): struct.calcsize(f"<{code}") for kind, code in tifffile.TIFF.DATA_FORMATS.items()
}


class _Format(NamedTuple):
    """The parts of an image file directory (IFD), which describes one page."""

    tags: struct.Struct  # How many entries follow.
    entry: struct.Struct  # A tag's code, type and length, and its value or the offset of that.
    offset: struct.Struct


class _Directories:
    """Reads no more of them than where things lie, which is far quicker than loading pages."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size = file, file.seek(0, 2)
        magic = self._read(0, 4, "its header")
        self.codes: set[int] = set()  # Of the tags that were met.
        self.order = "<" if magic.startswith(b"II") else ">"
        codes = ("Q", "HHQQ", "Q") if b"+" in magic else ("H", "HHII", "I")
        self.format = _Format(*(struct.Struct(self.order + code) for code in codes))

    def _require(self, end: int, part: str) -> None:
        if end > self.size:
            raise FileError(
                f"it is cut short or damaged: it has {self.size} bytes, and {part} needs {end}"
            )

    def _read(self, offset: int, count: int, part: str) -> bytes:
        self._require(offset + count, part)
        self.file.seek(offset)
        return self.file.read(count)

    def _number(self, field: struct.Struct, offset: int, part: str) -> int:
        return int(field.unpack(self._read(offset, field.size, part))[0])

    def check(self) -> None:
        # The header is twice as long as an offset, and ends with the first.
        offset = self._number(self.format.offset, self.format.offset.size, "its header")
        if not offset:
            raise FileError("it has no pages")
        seen: set[int] = set()
        while offset:
            if offset in seen:
                raise FileError("it is damaged: its pages form a loop")
            seen.add(offset)
            part = f"page {len(seen)}"
            offset, levels = self._check_page(offset, part)
            for level in filter(None, levels):
                self._check_page(level, f"a smaller level of {part}")

    def _check_page(self, offset: int, part: str) -> tuple[int, tuple[int, ...]]:
        """Returns the offsets of the next page, and of this one's smaller levels."""
        start = offset + self.format.tags.size
        length = self._number(self.format.tags, offset, part) * self.format.entry.size
        # Zeros stand where a copy stopped, but Fibics microscopes end their files with them too.
        if not length and FIBICS_XML not in self.codes:
            raise FileError(f"it is damaged: {part} is blank")
        tags = dict(self._followed_tags(start, length, part))
        for segments in (STRIPS, TILES):
            offsets, lengths = (tags.get(code, ()) for code in segments)
            if segments == STRIPS and tags.get(COMPRESSION, (1,)) == (1,) and len(lengths) > 1:
                # Some writers overstate a last, shorter strip. The decoder counts its bytes.
                lengths = (*lengths[:-1], 0)
            self._require(max(map(sum, zip(offsets, lengths, strict=False)), default=0), part)
        return self._number(self.format.offset, start + length, part), tags.get(SUB_IFDS, ())

    def _followed_tags(
        self, start: int, length: int, part: str
    ) -> Iterator[tuple[int, tuple[int, ...]]]:
        """It checks that the values of all tags lie within the file."""
        entry, inline_bytes = self.format.entry, self.format.offset.size
        entries = entry.iter_unpack(self._read(start, length, part))
        for number, (code, kind, count, offset) in enumerate(entries, 1):
            self.codes.add(code)
            nbytes = count * ITEM_BYTES.get(kind, 0)
            if nbytes > inline_bytes:
                self._require(offset + nbytes, part)
            else:
                offset = start + number * entry.size - inline_bytes
            if code in FOLLOWED:
                if kind not in ITEM_BYTES:
                    raise FileError(f"it is damaged: tag {code} of {part} has no known type")
                dtype = f"{self.order}u{ITEM_BYTES[kind]}"
                yield code, tuple(np.frombuffer(self._read(offset, nbytes, part), dtype).tolist())


def check_extents(path: Path) -> None:
    """Every page, tag, strip and tile must lie within the file."""
    with path.open("rb") as file:
        _Directories(file).check()


def require_files(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if not (folder / name).is_file():
            raise FileError(f"it is incomplete: its part {name} is missing")


def check_parts(file: tifffile.TiffFile, names: Sequence[str], images: int) -> None:
    """The files and the images that its OME-XML lists must be there.

    A file that was renamed still lists its old name, so names count only if planes are missing.
    """
    first, is_short = file.series[0], False
    if first.kind == "mmstack":
        summary = file.micromanager_metadata["Summary"]  # type: ignore[index]
        sizes = dict(zip(first.axes, first.shape, strict=True))
        lacking = [
            key for axis, key in PLANNED.items() if sizes.get(axis, 1) < int(summary.get(key, 1))
        ]
        if lacking and len(names) > 1:
            require_files(Path(file.filehandle.dirname), names)
        if set(lacking) - {"Frames"}:  # An acquisition may be stopped between two frames.
            raise FileError(f"it is incomplete: some of its {lacking[0].lower()} are missing")
    else:
        is_short = sum(series.kind == "ome" for series in file.series) < images
    has_gaps = any(page is None for x in file.series if x.dataoffset is None for page in x)
    if (is_short or has_gaps) and len(names) > 1:
        require_files(Path(file.filehandle.dirname), names)
        for name in names:
            with file_errors("read its part", other := Path(file.filehandle.dirname, name)):
                check_extents(other)
    if is_short and first.kind == "ome":
        raise FileError(
            f"it is incomplete: it lists {images} images, and {len(file.series)} can be read"
        )


def check_planes(file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> None:
    """Every plane that the file's metadata lists must be there."""
    if file.is_imagej and series.kind == "generic":  # tifffile's way out when they are not.
        metadata = file.imagej_metadata or {}
        listed = math.prod(metadata.get(axis, 1) for axis in ("frames", "slices", "channels"))
        _require_planes(len(series) * series.keyframe.samplesperpixel, listed)
    if (description := series.keyframe.shaped_description or "").startswith("{"):
        listed = math.prod(json.loads(description).get("shape", ()))
        if listed % series.keyframe.size == 0:  # Or an editor has kept it from another picture.
            _require_planes(series.size // series.keyframe.size, listed // series.keyframe.size)
    if series.dataoffset is not None:
        size = series.keyframe.parent.filehandle.size
        _require_planes(
            (size - series.dataoffset) // series.keyframe.nbytes,
            series.size // series.keyframe.size,
        )
        return
    pages = [page for page in series if page is not None and not _is_blank(page)]
    _require_planes(len(pages), series.size // series.keyframe.size)
    segments = math.prod(series.keyframe.chunked)
    for page in pages:
        # Philips scanners leave out a last row of tiles that would be blank.
        if min(len(page.dataoffsets), len(page.databytecounts)) < segments and not file.is_philips:
            raise FileError("it is damaged: a page lists too few strips or tiles")


def _is_blank(page: tifffile.TiffPage | tifffile.TiffFrame) -> bool:
    """tifffile's stand-in for a page of a Micro-Manager stack that lies past the file's end."""
    return page.offset == 0 and tuple(page.dataoffsets) == (0,)


def _require_planes(found: int, listed: int) -> None:
    if found < listed:
        raise FileError(f"it is incomplete: it lists {listed} planes, and {found} can be read")
