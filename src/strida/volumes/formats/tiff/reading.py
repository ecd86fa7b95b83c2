"""Opens a TIFF file: finds its image among its pages and among the files beside it."""

import functools
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile

from strida.core.files import FileError, decoding, file_errors
from strida.volumes import views
from strida.volumes.description import POSITIONS, SAMPLES, Axis, Colour, Description, Model
from strida.volumes.formats.tiff import checks, geotiff, imagej, ome_xml, samples, tags
from strida.volumes.formats.tiff.planes import (
    FLIPS,
    ORIENTATION,
    Page,
    Planes,
    RenderedPlanes,
    check_decodable,
    needs_libtiff,
    pages_of,
)
from strida.volumes.raw import RawFile
from strida.volumes.stamps import stamps_of
from strida.volumes.stores import Store

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
SIDE_IMAGES = ("Label", "Macro", "Map", "Overview", "Thumbnail")  # Of a scanned slide.

# Without a handler its remarks would go to standard error, beside the message about the damage.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in MAGIC


class _Opener(NamedTuple):
    """It can be sent to a worker, which an open file cannot."""

    path: Path
    options: dict[str, Any]

    def open(self) -> tifffile.TiffFile:
        return tifffile.TiffFile(self.path, **self.options)

    def pages(self, number: int) -> list[Page]:
        with self.open() as file:
            return pages_of(file.series[number])


def open_tiff(path: Path, part: str | None = None) -> Store:
    """`part` numbers one of several images in the file."""
    checks.check_extents(path)
    with decoding():
        opener = _opener_of(path)
        with opener.open() as file:
            ome = ome_xml.Document(file.ome_metadata) if file.is_ome else None
            checks.check_parts(file, ome.files if ome else (), ome.count if ome else 0)
            numbers = _chosen(file, part)
            images = [_open_series(path, opener, file, number, ome) for number in numbers]
            if len(images) > 1:
                return _as_positions(path, images, file.series[numbers[0]].kind)
            return images[0]


def open_companion(path: Path, part: str | None) -> Store:
    """The OME-XML of a series, in a file of its own."""
    with decoding():
        files = ome_xml.Document(path.read_text("utf-8")).files
    if not files:
        raise FileError("it lists no TIFF files")
    checks.require_files(path.parent, files)
    return open_tiff(path.parent / files[0], part)


def _opener_of(path: Path) -> _Opener:
    with tifffile.TiffFile(path) as file:
        elsewhere = ome_xml.Document(file.ome_metadata).metadata_file if file.is_ome else None
        if elsewhere is None:
            # A stack that was written page by page calls each page an image of its own.
            is_by_page = file.is_shaped and len(file.series) == len(file.pages) > 1
            return _Opener(path.resolve(), {"is_shaped": False} if is_by_page else {})
    checks.require_files(path.parent, [elsewhere])
    if is_tiff(other := path.parent / elsewhere):
        with file_errors("read its part", other):
            checks.check_extents(other)
        return _Opener(other.absolute(), {})
    return _Opener(path.absolute(), {"omexml": other.read_text("utf-8")})


def _chosen(file: tifffile.TiffFile, part: str | None) -> list[int]:
    """The numbers of the series to read, without thumbnails, masks and a slide's label."""

    def is_main(series: tifffile.TiffPageSeries) -> bool:
        is_side = series.kind != "ome" and series.name in SIDE_IMAGES
        return not (series.keyframe.is_reduced or series.keyframe.is_mask or is_side)

    every = range(len(file.series))
    numbers = [n for n in every if is_main(file.series[n])] or list(every)
    if part is None:
        return numbers
    if not part.isdecimal() or int(part) >= len(numbers):
        raise FileError(f"it has no image {part!r}; its images are 0 to {len(numbers) - 1}")
    return [numbers[int(part)]]


def _as_positions(path: Path, images: list[Store], kind: str) -> Store:
    """The images of an OME-TIFF that differ only in their places."""

    def traits(image: Store) -> object:
        described = image.description
        return image.spec, described.channels, [x._replace(origin=0) for x in described.axes]

    first = images[0].description
    if kind != "ome" or any(traits(each) != traits(images[0]) for each in images):
        shapes = ", ".join(dict.fromkeys(f"{each.dtype} {each.shape}" for each in images))
        raise FileError(
            f"it holds {len(images)} separate images ({shapes}); "
            f"name one by its number, from {path}/0 to {path}/{len(images) - 1}"
        )
    stack = views.Stacked(images, Axis(POSITIONS))
    stages = ome_xml.stages_of(first, [each.description for each in images])
    stack.description = stack.description.but(stages=stages)
    return stack


def _open_series(
    path: Path, opener: _Opener, file: tifffile.TiffFile, number: int, ome: ome_xml.Document | None
) -> Store:
    series = file.series[number]
    check_decodable(page := series.keyframe)
    checks.check_planes(file, series)
    description = _described(path, file, series, ome)
    store = _stored(path, opener, file, number, description)
    store.stamps = stamps_of(_other_files(path, series))
    for other in store.stamps:
        with file_errors("read its part", other):
            checks.check_extents(other)
    store.is_picture = series.size == page.size and page.imagedepth == 1
    if not isinstance(store, RenderedPlanes):
        store = samples.plain(store, page)
    if description.placement is None:
        return _upright(store, series)
    for n, mask in enumerate(file.series):
        if mask.keyframe.is_mask and mask.shape == (page.imagelength, page.imagewidth):
            valid = _stored(path, opener, file, n, Description.of_roles("YX"))
            return geotiff.masked(store, valid) if store.is_picture else store
    return store


def _described(
    path: Path, file: tifffile.TiffFile, series: Any, ome: ome_xml.Document | None
) -> Description:
    description = geotiff.described(tags.described(series), series.keyframe, path)
    description = geotiff.with_side_files(description, path, series.dtype)
    if file.is_imagej:
        description = imagej.described(description, file.imagej_metadata or {}, series.keyframe)
    if series.kind == "mmstack":
        description = imagej.with_summary(description, file.micromanager_metadata["Summary"])  # type: ignore[index]
    if ome is not None and series.kind in ("ome", "mmstack"):
        number = file.series.index(series) if series.kind == "ome" else None
        description = ome.described(description, number)
    is_microscopy = file.is_imagej or file.is_ome
    return tags.with_display_table(description) if is_microscopy else description


def _stored(
    path: Path, opener: _Opener, file: tifffile.TiffFile, number: int, description: Description
) -> Store:
    series, reopen = file.series[number], functools.partial(opener.pages, number)
    store: Store
    if needs_libtiff(series.keyframe) or _has_several_palettes(series):
        store = RenderedPlanes(path, series, reopen)
        axes = (*(x for x in description.axes if x.role != SAMPLES), Axis(SAMPLES))
        description = description.but(axes=axes, colour=Colour(Model.RGB))
    elif series.dataoffset is not None and not _other_files(path, series):
        dtype = series.dtype.newbyteorder(file.byteorder)
        store = RawFile(path, series.dataoffset, series.shape, dtype)
    else:
        store = Planes(path, series, reopen, description.nodata or 0)
    store.description = description
    return store


def _own_pages(series: tifffile.TiffPageSeries) -> list[tifffile.TiffPage]:
    """The pages of a stack that no metadata ties together, so that their tags may differ."""
    if series.kind not in ("generic", "uniform"):
        return [series.keyframe]
    return [page.aspage() for page in series if page is not None]


def _has_several_palettes(series: tifffile.TiffPageSeries) -> bool:
    if series.keyframe.photometric != tifffile.PHOTOMETRIC.PALETTE:
        return False
    return len({np.asarray(page.colormap).tobytes() for page in _own_pages(series)}) > 1


def _other_files(path: Path, series: tifffile.TiffPageSeries) -> set[Path]:
    """An OME-TIFF may keep planes in the files beside it."""
    pages = series if series.dataoffset is None else [series.keyframe]
    files = {page.parent for page in pages if page is not None}
    return {Path(file.filehandle.path).resolve() for file in files} - {path.resolve()}


def _upright(store: Store, series: tifffile.TiffPageSeries) -> Store:
    orientation, *others = {page.tags.valueof(ORIENTATION, 1) for page in _own_pages(series)}
    if others:
        raise FileError("its pages are turned in different ways")
    if orientation not in FLIPS:
        return store
    roles = store.description.roles
    order, (y, x) = list(range(len(roles))), map(roles.index, "YX")
    if orientation >= 5:
        order[y], order[x] = x, y
    upright = views.rearranged(store, order, [roles.index(role) for role in FLIPS[orientation]])
    axes = zip(upright.description.axes, roles, strict=True)
    upright.description = store.description.but(axes=tuple(a._replace(role=r) for a, r in axes))
    return upright
