"""Creates a TIFF for a result, in the dialect that holds most of its description."""

import functools
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tifffile
from tifffile import COMPRESSION

from strida.core.dtypes import Array
from strida.core.files import FileError
from strida.core.spec import Spec
from strida.tensor.devices import CPU
from strida.volumes import views
from strida.volumes.description import (
    CHANNELS,
    OTHER,
    POSITIONS,
    SAMPLES,
    TIME,
    UNKNOWN,
    Axis,
    Colour,
    Description,
    Fact,
    Model,
)
from strida.volumes.formats import npy
from strida.volumes.formats.draft import Draft, in_order
from strida.volumes.formats.tiff import geotiff, imagej, ome_xml, tags
from strida.volumes.raw import RawFile
from strida.volumes.stores import Store

CODES = {POSITIONS: "R", OTHER: "T", UNKNOWN: "Q"}  # Other roles are tifffile's codes as they are.
LARGEST_CLASSIC_BYTES = 2**32 - 2**26  # It leaves room for the directories.
# After a predictor, higher levels gain a few percent for twice the time.
TILE, LEVEL, ENCODED_BYTES = 256, 1, 16 * 2**20


def create_tiff(path: Path, spec: Spec, description: Description) -> Draft:
    """ImageJ's stacks stay ImageJ's, and OME-XML is added where the tags are not enough."""
    if isinstance(description.placement, geotiff.Georeference):
        return _create_plain(path, spec, description)
    own = description.private
    if "imagej" in own and "ome" not in own and imagej.holds(spec, description):
        return in_order(_create_imagej, imagej.AXES, path, spec, description)
    beyond_tags = {Fact.ORIGIN, Fact.INTERVAL, Fact.CHANNEL_NAMES} & description.facts
    is_volume = description.axis("Z").is_calibrated
    has_lengths = any(ome_xml.holds_axis(x) and x.unit != "inch" for x in description.axes)
    needs_ome = (
        is_volume
        or "ome" in own
        or (beyond_tags and (has_lengths or CHANNELS in description.roles))
    )
    if needs_ome and ome_xml.holds(spec, description):
        return create_ome_tiff(path, spec, description)
    return _create_in_pages(path, spec, description)


def _create_in_pages(path: Path, spec: Spec, description: Description) -> Draft:
    """Viewers take a page for Y by X, so those axes go last. Channels after them are samples."""
    roles = description.roles
    if description.colour is None and not any(axis.name for axis in description.axes):
        return _create_plain(path, spec, description)  # A bare array keeps its order.
    if roles.endswith("YXC") and SAMPLES not in roles:
        axes = (*description.axes[:-1], Axis(SAMPLES))
        guess = Colour(Model.RGB if spec.shape[-1] == 3 else Model.GREY)
        description = description.but(axes=axes, colour=description.colour or guess)
    elif roles.count("Y") == roles.count("X") == 1 and not roles.endswith(("YX", "YXS")):
        return in_order(_create_plain, ("Y", "X", SAMPLES), path, spec, description)
    return _create_plain(path, spec, description)


def create_ome_tiff(path: Path, spec: Spec, description: Description) -> Draft:
    description = description.with_others_as_time()
    if not ome_xml.holds(spec, description):
        raise FileError(
            f"OME-TIFF cannot hold {spec.dtype} with the axes {description.roles}; use .zarr"
        )
    return in_order(_create_ome, ("P", "TCZ", "Y", "X", "S"), path, spec, description)


def _samples_of(spec: Spec, description: Description) -> tuple[int, str | None]:
    """How many samples a page's pixels have, and tifffile's word for where they lie."""
    for ending, axis, planar in (("YXS", -1, "contig"), ("SYX", -3, "separate")):
        if description.roles.endswith(ending):
            return spec.shape[axis], planar if spec.shape[axis] > 1 else None
    return 1, None


def _page_options(spec: Spec, description: Description) -> tuple[dict[str, Any], set[Fact]]:
    """What all dialects share, and the facts that it holds."""
    if spec.dtype.kind not in "iuf" or not spec.size or len(spec.shape) < 2:
        raise FileError(f"TIFF cannot hold {spec}; use .npy")
    samples, planar = _samples_of(spec, description)
    options = tags.colour_options(spec, description, samples) | {"planarconfig": planar}
    options |= {"shape": spec.shape, "dtype": spec.dtype}
    has_bands = CHANNELS not in description.roles
    if has_bands and len(description.scalings) == 1:
        description = description.but(scalings=description.scalings * samples)
    options["extratags"] = list(geotiff.tags_of(description, has_bands))
    kept = {Fact.NODATA, Fact.PROFILE} | (
        {Fact.CHANNEL_NAMES, Fact.SCALING} if has_bands else set()
    )
    palette = description.colour.palette if description.colour else None
    if "colormap" in options and palette is not None and palette.shape[1] == 3:
        kept.add(Fact.PALETTE)
    if isinstance(description.placement, geotiff.Georeference):
        kept |= {Fact.PLACEMENT, Fact.SPACING}
    elif resolution := tags.resolution_options(description):
        options |= resolution
        kept |= set() if description.axis("Z").is_calibrated else {Fact.SPACING}
    return options, kept


def _reserve(path: Path, spec: Spec, images: list[dict[str, Any]], **dialect: Any) -> list[Store]:
    """Write all but the pixels, and give the place that is left for those of each image."""
    is_big = spec.nbytes > LARGEST_CLASSIC_BYTES and not dialect.get("imagej")
    # It warns that a large ImageJ file gets one directory only, which is what ImageJ does.
    with warnings.catch_warnings(action="ignore"):
        with tifffile.TiffWriter(path, bigtiff=is_big, **dialect) as file:
            places = [file.write(returnoffset=True, **options) for options in images]
    return [
        RawFile(path, place[0], options["shape"], spec.dtype)
        for place, options in zip(filter(None, places), images, strict=True)
    ]


def _create_plain(path: Path, spec: Spec, description: Description) -> Draft:
    options, kept = _page_options(spec, description)
    axes = "".join(CODES.get(role, role) for role in description.roles)
    options["metadata"] = None if Fact.PLACEMENT in kept and len(axes) == 2 else {"axes": axes}
    compression = description.private.get("compression", COMPRESSION.NONE)
    if compression == COMPRESSION.NONE or not axes.endswith(("YX", "YXS")):
        (sink,) = _reserve(path, spec, [options], ome=False)
        return Draft(path, sink, description, kept)
    sink = npy.create_raw(path.with_suffix(".npy"), spec, "C")
    options["compression"] = "zstd" if compression == COMPRESSION.ZSTD else "zlib"
    finish = functools.partial(_compress, path, sink, axes.index("Y"), options)
    return Draft(path, sink, description, kept, finish)


def _compress(path: Path, pixels: Store, rows_axis: int, options: dict[str, Any]) -> None:
    tifffile.imwrite(
        path,
        _tiles_of(pixels, rows_axis),
        bigtiff=pixels.spec.nbytes > LARGEST_CLASSIC_BYTES // 2,
        ome=False,
        tile=(TILE, TILE),
        compressionargs={"level": LEVEL},
        predictor="colormap" not in options and pixels.dtype.name not in ("int64", "uint64"),
        maxworkers=CPU.get_num_threads(),
        buffersize=ENCODED_BYTES,
        **options,
    )


def _tiles_of(pixels: Store, rows_axis: int) -> Iterator[Array]:
    height, width = pixels.shape[rows_axis : rows_axis + 2]
    for place in itertools.product(*map(range, pixels.shape[:rows_axis])):
        for top in range(0, height, TILE):
            rows = top, min(top + TILE, height)
            band = pixels.read((*((n, n + 1) for n in place), rows, *pixels.whole[rows_axis + 1 :]))
            band = band.reshape(band.shape[rows_axis:])
            yield from (band[:, left : left + TILE] for left in range(0, width, TILE))


def _create_imagej(path: Path, spec: Spec, description: Description) -> Draft:
    options, kept = _page_options(spec, description.but(channels=(), scalings=()))
    options |= imagej.options_of(spec, description)
    (sink,) = _reserve(path, spec, [options], imagej=True)
    kept |= {Fact.SPACING, Fact.ORIGIN, Fact.INTERVAL, Fact.CHANNEL_NAMES, Fact.SCALING}
    return Draft(path, sink, description, kept)


def _create_ome(path: Path, spec: Spec, description: Description) -> Draft:
    """Each position is an image of its own."""
    has_positions = POSITIONS in description.roles
    one = Spec(spec.shape[has_positions:], spec.dtype)
    image = description.but(axes=description.axes[has_positions:])
    options, kept = _page_options(one, image)
    stages = description.stages_for(spec.shape[0]) if has_positions else [None]
    images = [options | {"metadata": ome_xml.metadata_of(one, image, stage)} for stage in stages]
    sinks = _reserve(path, spec, images, ome=True)
    kept.add(Fact.CHANNEL_NAMES)
    if all(ome_xml.holds_axis(x) for x in image.axes if x.is_calibrated and x.role != TIME):
        kept |= {Fact.SPACING, Fact.ORIGIN, Fact.STAGES}
    if ome_xml.holds_axis(image.axis(TIME)):
        kept.add(Fact.INTERVAL)
    sink = views.Stacked(sinks, Axis(POSITIONS)) if has_positions else sinks[0]
    return Draft(path, sink, description, kept)
