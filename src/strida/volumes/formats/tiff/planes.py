"""The pixels of a TIFF series. tifffile decodes each strip or tile, in the caller's thread."""

import functools
import io
import itertools
import math
import mmap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
import tifffile

from strida.chunked.jobs import Box, key_of
from strida.core.dtypes import Array, Number
from strida.core.files import FileError, decoding
from strida.core.rounding import ceil_div
from strida.core.spec import Shape
from strida.volumes.raw import Dense
from strida.volumes.stores import BufferedStore, chunks_in

ORIENTATION = 274  # The number of the tag.
# For each orientation, whether the stored rows and columns run backward. From 5 on they swap too.
FLIPS = {2: "X", 3: "YX", 4: "Y", 5: "", 6: "Y", 7: "YX", 8: "X"}
OLD_JPEG, JPEG, THUNDERSCAN = 6, 7, 32809
YCBCR = tifffile.PHOTOMETRIC.YCBCR


def needs_libtiff(page: tifffile.TiffPage) -> bool:
    """Whether tifffile cannot decode it, or would leave it in YCbCr."""
    if page.compression in (OLD_JPEG, THUNDERSCAN):
        return True
    is_converted = page.compression in tifffile.TIFF.IMAGE_COMPRESSIONS and page.planarconfig == 1
    return page.photometric == YCBCR and page.bitspersample == 8 and not is_converted


def check_decodable(page: tifffile.TiffPage) -> None:
    if page.dtype is None:
        raise FileError(f"its samples of {page.bitspersample} bits are of no type that is known")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS and not needs_libtiff(page):
        name = getattr(page.compression, "name", page.compression)
        raise FileError(f"its compression, {name}, has no decoder")


class Page(NamedTuple):
    """All that reading a page needs, once its file is closed."""

    path: str
    number: int
    offsets: Sequence[int]  # Of its strips or tiles.
    lengths: Sequence[int]
    decode: Callable[[bytes, int], tuple[Any, ...]]


def pages_of(series: tifffile.TiffPageSeries) -> list[Page]:
    def record(page: Any) -> Page:
        key, handle = page.keyframe, page.parent.filehandle
        is_closed = handle.closed  # tifffile closes the other files of a series, and reads lazily.
        if is_closed:
            handle.open()
        decode = functools.partial(
            key.decode, jpegtables=page.jpegtables, jpegheader=key.jpegheader
        )
        if is_closed:
            handle.close()
        return Page(handle.path, page.index, page.dataoffsets, page.databytecounts, decode)

    return list(map(record, series))


Reopen = Callable[[], list[Page]]


class Planes(BufferedStore):
    """A series of pages, whose axes are the last of the array's."""

    def __init__(
        self, path: Path, series: tifffile.TiffPageSeries, reopen: Reopen, fill: Number
    ) -> None:
        """`reopen` gives the series to another process. `fill` stands for tiles with no data."""
        page = series.keyframe
        super().__init__(path, series.shape, np.dtype(series.dtype))
        self._reopen, self._fill_value, self.opened = reopen, fill, pages_of(series)
        self.page_axes = _page_axes(series.shape, page.shaped)
        self._is_raw = all(x is not None and x.keyframe and x.keyframe.is_final for x in series)
        self._dense = Dense(page.shaped, self.dtype.newbyteorder(page.parent.byteorder))
        tile = (page.tiledepth, page.tilelength, page.tilewidth)
        strip = (1, page.rowsperstrip, page.imagewidth)
        self._segment = (1, *(tile if page.is_tiled else strip), page.shaped[-1])
        self._set_chunks(self._dense.run if self._is_raw else self._segment)

    def _set_chunks(self, of_page: Shape) -> None:
        own = dict(zip(self.page_axes, of_page, strict=True))
        self.chunks = tuple(own.get(axis, 1) for axis in range(len(self.shape)))

    @functools.cached_property
    def opened(self) -> list[Page]:
        return self._reopen()

    def _fill(self, block: Array, box: Box) -> None:
        count = min((axis for axis in self.page_axes if axis is not None), default=len(box))
        inner = tuple((0, 1) if axis is None else box[axis] for axis in self.page_axes)
        targets = block.reshape(-1, *(stop - start for start, stop in inner))
        places = itertools.product(*itertools.starmap(range, box[:count]))
        for target, place in zip(targets, places, strict=True):
            page = self.opened[int(np.ravel_multi_index(place, self.shape[:count])) if place else 0]
            with open(page.path, "rb", buffering=0) as file, decoding():
                self._fill_from_page(target, inner, page, file)

    def _fill_from_page(self, target: Array, box: Box, page: Page, file: io.FileIO) -> None:
        """The box has a page's five axes: planar samples, depth, rows, columns and samples."""
        if self._is_raw and page.offsets[0]:
            self._dense.fill(target.view(self._dense.dtype), box, file, page.offsets[0])
            if not self._dense.dtype.isnative:
                target.byteswap(inplace=True)
            return
        for index, segment, common in chunks_in(box, self._segment):
            number = 0
            for place, size, length in zip(index, self._dense.shape, self._segment, strict=True):
                number = number * ceil_div(size, length) + place
            data = _decoded(page, number, file)
            part = self._fill_value if data is None else data[None][key_of(common, segment)]
            target[key_of(common, box)] = part


def _decoded(page: Page, number: int, file: io.FileIO) -> Array | None:
    """None for a strip or tile that was never written, as in a sparse GeoTIFF."""
    if number >= len(page.offsets) or not (page.offsets[number] and page.lengths[number]):
        return None
    file.seek(page.offsets[number])
    data: Array = page.decode(file.read(page.lengths[number]), number)[0]
    return data


class RenderedPlanes(Planes):
    """Pages that libtiff decodes whole, into 8-bit RGB."""

    def __init__(self, path: Path, series: tifffile.TiffPageSeries, reopen: Reopen) -> None:
        super().__init__(path, series, reopen, 0)
        page = series.keyframe
        leading = series.shape[: len(series.shape) - len(page.shape)]
        self.shape, self.dtype = (*leading, page.imagelength, page.imagewidth, 3), np.dtype("u1")
        self.shards = (1,) * len(self.shape)
        self.page_axes = (None, None, *range(len(leading), len(self.shape)))
        self._set_chunks((1, 1, *self.shape[-3:]))
        # libtiff mirrors the page as if its orientation were one of the first four.
        flips = FLIPS.get((page.tags.valueof(ORIENTATION, 1) - 1) % 4 + 1, "")
        self._flipped = tuple(map("YX".index, flips))

    def _fill_from_page(self, target: Array, box: Box, page: Page, file: io.FileIO) -> None:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            pixels = imagecodecs.tiff_decode(content, index=page.number, asrgb=True)
        target[0, 0] = np.flip(pixels, self._flipped)[key_of(box[2:])]


def _page_axes(shape: Shape, page: Shape) -> tuple[int | None, ...]:
    """For each of a page's five axes, the array's axis, or None for a 1 that it leaves out."""
    axes: list[int | None] = []
    last = len(shape) - 1
    for size in reversed(page):
        while size > 1 and last >= 0 and shape[last] == 1:
            last -= 1
        if last >= 0 and shape[last] == size:
            axes.append(last)
            last -= 1
        elif size == 1:
            axes.append(None)
        else:
            raise FileError(f"its pages of {math.prod(page)} samples do not fit its shape {shape}")
    return tuple(reversed(axes))
