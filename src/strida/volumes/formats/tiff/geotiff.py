"""Georeferencing, and what GDAL adds to it: the missing value, masks, and facts about bands."""

import functools
import html
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from tifffile import TiffPage

from strida.core import dtypes
from strida.core.dtypes import Array, DType, Number
from strida.core.files import decoding
from strida.core.text import printable
from strida.volumes import colours
from strida.volumes.description import SAMPLES, Channel, Description, Fact, Scaling, Step
from strida.volumes.formats.attributes import missing_value
from strida.volumes.stores import Store
from strida.volumes.views import Converted

PIXEL_SCALE, TIE_POINTS, TRANSFORMATION, RPC = 33550, 33922, 34264, 50844
KEYS, DOUBLE_KEYS, TEXT_KEYS, METADATA, NODATA = 34735, 34736, 34737, 42112, 42113
MODEL_TYPE, RASTER_TYPE, LINEAR_UNIT = 1024, 1025, 3076  # Among the keys.
GEOGRAPHIC, PIXEL_IS_POINT = 2, 2
LINEAR_UNITS = {9001: "meter", 9002: "foot"}
RPC_OFFSETS, RPC_SCALES = {"Y": 2, "X": 3}, {"Y": 7, "X": 8}  # Among its coefficients.

Tag = tuple[int, str, int, Any, bool]  # As tifffile's writer takes it.


class Georeference(NamedTuple):
    """Raster coordinates count from a pixel's corner, or with PixelIsPoint from its centre."""

    keys: Mapping[int, Any]  # The tags that give the coordinate reference system.
    affine: Array | None = None  # 4 by 4, from raster coordinates to the map's.
    control_points: Array | None = None  # Rows of (column, row, 0, x, y, z).
    rpc: Array | None = None  # Rational polynomials, from the ground to pixels' centres.

    def key(self, code: int) -> int | None:
        entries = np.reshape(self.keys.get(KEYS, ()), (-1, 4))[1:].tolist()
        return next((value for key, tag, _, value in entries if key == code and not tag), None)

    @property
    def centre(self) -> float:
        """The raster coordinate of the first pixel's centre."""
        return 0.0 if self.key(RASTER_TYPE) == PIXEL_IS_POINT else 0.5

    def resampled(self, steps: Mapping[str, Step]) -> "Georeference":
        own = {role: steps.get(role, Step()) for role in "XY"}
        strides = np.array([step.stride for step in own.values()])
        shifts = np.array([step.first for step in own.values()]) + self.centre * (1 - strides)
        affine, points, rpc = (None if x is None else x.copy() for x in self[1:])
        if affine is not None:
            affine[:, 3] += affine[:, :2] @ shifts
            affine[:, :2] *= strides
        if points is not None:
            points[:, :2] = (points[:, :2] - shifts) / strides
        if rpc is not None:
            for role, step in own.items():
                rpc[RPC_OFFSETS[role]] = (rpc[RPC_OFFSETS[role]] - step.first) / step.stride
                rpc[RPC_SCALES[role]] /= step.stride
        return Georeference(self.keys, affine, points, rpc)

    def tags(self) -> Iterator[Tag]:
        numbers: dict[int, Any] = {TIE_POINTS: self.control_points, RPC: self.rpc}
        if (a := self.affine) is not None:
            if a[0, 1] == a[1, 0] == 0 and a[0, 0] > 0 > a[1, 1]:  # North is up.
                numbers[PIXEL_SCALE] = a[0, 0], -a[1, 1], a[2, 2]
                numbers[TIE_POINTS] = 0, 0, 0, *a[:3, 3]
            else:
                numbers[TRANSFORMATION] = a
        for code, value in (numbers | {**self.keys}).items():
            if code == TEXT_KEYS:
                yield code, "s", 0, value, True
            elif value is not None:
                flat = np.ravel(value).tolist()
                yield code, "H" if code == KEYS else "d", len(flat), flat, True


def described(description: Description, page: TiffPage, path: Path) -> Description:
    if (text := page.tags.valueof(NODATA)) is not None and page.dtype is not None:
        description = description.but(nodata=_nodata_in(str(text), page.dtype))
    if (text := page.tags.valueof(METADATA)) is not None:
        description = _with_items(description, str(text), page.samplesperpixel)
    georeference = _georeference_of(page)
    if georeference.affine is None and georeference.control_points is None:
        georeference = georeference._replace(affine=_world_file_of(path, georeference.centre))
    if not georeference.keys and all(part is None for part in georeference[1:]):
        return description
    private = {**description.private, "compression": page.compression}
    return _placed(description.but(private=private), georeference)


def with_world_file(description: Description, path: Path) -> Description:
    """For a picture, which has no tags for its place."""
    affine = _world_file_of(path, 0.5)
    return description if affine is None else _placed(description, Georeference({}, affine))


def with_side_files(description: Description, path: Path, dtype: DType) -> Description:
    """GDAL keeps what a file itself cannot hold in x.tif.aux.xml, which then overrides the file.

    A CRS in there, or in x.prj, is text that no result can hold, so it is reported.
    """
    side, has_crs = path.with_name(f"{path.name}.aux.xml"), path.with_suffix(".prj").is_file()
    own = description.placement if isinstance(description.placement, Georeference) else None
    if side.is_file():
        with decoding(f"its file {side}"):
            root = ElementTree.parse(side).getroot()
            if text := root.findtext("PAMRasterBand/NoDataValue"):
                description = description.but(nodata=_nodata_in(text, dtype))
            if text := root.findtext("GeoTransform"):
                place, affine = own or Georeference({}), np.diag([0.0, 0, 0, 1])
                affine[:2, [3, 0, 1]] = np.array(text.split(","), np.float64).reshape(2, 3)
                affine[:2, 3] += affine[:2, :2].sum(axis=1) * (0.5 - place.centre)
                description = _placed(description, place._replace(affine=affine))
        has_crs = has_crs or bool(root.findtext("SRS"))
    if has_crs and not (own and own.keys):
        return description.but(dropped=description.dropped | {Fact.PLACEMENT})
    return description


def _nodata_in(text: str, dtype: DType) -> Number | None:
    text = text.strip().replace(",", ".")
    number = int(text) if text.lstrip("-").isdecimal() else float(text or "nan")
    # Many writers print the lowest float32 with too few digits.
    if dtype == np.float32 and np.isclose(abs(number), most := float(np.finfo(dtype).max), 1e-5):
        number = most if number > 0 else -most
    return missing_value(number, np.dtype("u1") if dtype == dtypes.BOOL else dtype)


def _georeference_of(page: TiffPage) -> Georeference:
    def numbers(code: int) -> Array | None:
        value = page.tags.valueof(code)
        return None if value is None else np.array(value, np.float64).ravel()

    keys = {code: page.tags[code].value for code in (KEYS, DOUBLE_KEYS) if code in page.tags}
    if (text := page.tags.get(TEXT_KEYS)) is not None:  # Its bytes, since keys count in them.
        page.parent.filehandle.seek(text.valueoffset)
        keys[TEXT_KEYS] = page.parent.filehandle.read(text.count)
    scale, points, affine = map(numbers, (PIXEL_SCALE, TIE_POINTS, TRANSFORMATION))
    if scale is not None and scale[:2].all() and points is not None:
        affine = np.diag([scale[0], -scale[1], [*scale, 0][2], 1])
        affine[:3, 3] = points[3:6] - affine[:3, :3] @ points[:3]
    if affine is not None:
        return Georeference(keys, affine.reshape(4, 4), None, numbers(RPC))
    return Georeference(keys, None, None if points is None else points.reshape(-1, 6), numbers(RPC))


def world_file_beside(path: Path) -> Path | None:
    suffix = path.suffix.lower()
    endings = (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld") if suffix else ()
    names = [path.with_suffix(case(end)) for end in endings for case in (str.lower, str.upper)]
    return next(filter(Path.is_file, names), None)


def _world_file_of(path: Path, centre: float) -> Array | None:
    """The six numbers in a file such as x.tfw, of which the last two are the first centre."""
    if (found := world_file_beside(path)) is None:
        return None
    affine = np.diag([0.0, 0, 0, 1])
    with decoding(f"its world file {found}"):
        numbers = np.array(found.read_text("utf-8-sig").replace(",", ".").split(), np.float64)
        affine[:2, [0, 1, 3]] = numbers.reshape(3, 2).T
    affine[:2, 3] -= affine[:2, :2].sum(axis=1) * centre
    return affine


def _placed(description: Description, georeference: Georeference) -> Description:
    """The axes get the map's spacing, and an origin that is measured along their directions."""
    axes = list(description.axes)
    if (affine := georeference.affine) is not None:
        unit = LINEAR_UNITS.get(georeference.key(LINEAR_UNIT) or 0)
        unit = "degree" if georeference.key(MODEL_TYPE) == GEOGRAPHIC else unit
        first = affine[:2, 3] + affine[:2, :2].sum(axis=1) * georeference.centre
        for role, step in zip("XY", affine[:2, :2].T, strict=True):
            if (length := float(np.hypot(*step))) and role in description.roles:
                n = description.roles.index(role)
                axes[n] = axes[n].calibrated(length, unit, first @ step / length)
    return description.but(axes=tuple(axes), placement=georeference)


def _with_items(description: Description, text: str, bands: int) -> Description:
    """GDAL escapes the text of its items twice."""
    by_role: dict[str, dict[int, str]] = {"description": {}, "scale": {}, "offset": {}}
    others = []
    for item in ElementTree.fromstring(text).iter("Item"):
        if (role := item.get("role")) in by_role:
            by_role[role][int(item.get("sample", 0))] = html.unescape(item.text or "")
        # The statistics and the compression settings would be untrue of a result.
        elif item.get("domain") != "IMAGE_STRUCTURE" and "STATISTICS_" not in item.get("name", ""):
            others.append((item.attrib, item.text))
    names, factors, offsets = by_role.values()
    return description.but(
        channels=tuple(Channel(names.get(n, "")) for n in range(bands)) if names else (),
        scalings=tuple(
            Scaling(float(factors.get(n, 1)), float(offsets.get(n, 0))) for n in range(bands)
        ),
        private={**description.private, "gdal": others},
    )


def tags_of(description: Description, has_bands: bool) -> Iterator[Tag]:
    """`has_bands` says that the channels are the samples of a page, as GDAL's bands are."""
    if isinstance(description.placement, Georeference):
        yield from description.placement.tags()
    if description.nodata is not None:
        yield NODATA, "s", 0, repr(description.nodata), True
    root = ElementTree.Element("GDALMetadata")
    for attributes, text in description.private.get("gdal", ()):
        ElementTree.SubElement(root, "Item", attributes).text = text
    for role, band, text in _band_facts(description) if has_bands else ():
        attributes = {"name": role.upper(), "sample": str(band), "role": role}
        ElementTree.SubElement(root, "Item", attributes).text = html.escape(
            printable(text), quote=False
        )
    if len(root):
        yield METADATA, "s", 0, ElementTree.tostring(root), True


def _band_facts(description: Description) -> Iterator[tuple[str, int, str]]:
    for band, channel in enumerate(description.channels):
        if channel.name:
            yield "description", band, channel.name
    for band, scaling in enumerate(description.scalings):
        if scaling != Scaling():
            yield from (
                ("scale", band, repr(scaling.factor)),
                ("offset", band, repr(scaling.offset)),
            )


def masked(store: Store, valid: Store) -> Store:
    """What a mask leaves out gets the missing value, NaN, or else an alpha of zero."""
    description, colour = store.description, store.description.colour
    if description.nodata is None and store.dtype.kind == "f":
        description = description.but(nodata=float("nan"))
    if description.nodata is not None:
        return Converted(
            [store, valid], functools.partial(_blanked, description.nodata), description
        )
    if colour is None or colour.alpha is not None:
        return store
    bands = store.shape[description.roles.index(SAMPLES)] if SAMPLES in description.roles else 1
    with_alpha = description.but(colour=colour._replace(alpha=bands))
    return Converted([store, valid], _with_alpha, with_alpha)


def _blanked(nodata: Number, pixels: Array, valid: Array) -> Array:
    return np.where(valid, pixels, pixels.dtype.type(nodata))


def _with_alpha(pixels: Array, valid: Array) -> Array:
    opaque = pixels.dtype.type(colours.full_scale(pixels.dtype))
    return np.concat([pixels, (valid != 0) * opaque], axis=-1)
