"""What the baseline tags of a TIFF say: its axes, its colours and its resolution."""

from typing import Any

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC, RESUNIT, SAMPLEFORMAT, TiffPage, TiffPageSeries

from strida.core.dtypes import Array
from strida.core.spec import Spec
from strida.volumes import units
from strida.volumes.description import POSITIONS, UNKNOWN, Axis, Colour, Description, Model

X_RESOLUTION, Y_RESOLUTION, INK_SET = 282, 283, 332
ROLES = {code: code for code in "TCSZYX"} | {"R": POSITIONS}
MODELS = {
    PHOTOMETRIC.MINISWHITE: Model.GREY,
    PHOTOMETRIC.MINISBLACK: Model.GREY,
    PHOTOMETRIC.RGB: Model.RGB,
    PHOTOMETRIC.PALETTE: Model.PALETTE,
    PHOTOMETRIC.SEPARATED: Model.CMYK,
}
RESOLUTION_UNITS = {
    RESUNIT.INCH: "inch",
    RESUNIT.CENTIMETER: "centimeter",
    RESUNIT.MILLIMETER: "millimeter",
    RESUNIT.MICROMETER: "micrometer",
}
PLACEHOLDER_DPI = (1, 72, 96)  # Programs write these where they know of no size.
LARGEST_RATIONAL = 2**32 - 1
STEEPEST_RAMP = 16  # From one entry of a display table to the next, of 255.


def described(series: TiffPageSeries) -> Description:
    page = series.keyframe
    unit, axes = RESOLUTION_UNITS.get(page.resolutionunit), []  # type: ignore[call-overload]
    is_placeholder = unit == "inch" and spacings(page)["X"] in [1 / n for n in PLACEHOLDER_DPI]
    for code in series.axes:
        axes.append(Axis(ROLES.get(code, UNKNOWN)))
        if unit and not is_placeholder:
            axes[-1] = axes[-1].calibrated(spacings(page).get(code), unit)
    if len(series.axes) < 2 and axes:
        axes[-1] = axes[-1]._replace(role="X")
    return Description(tuple(axes), _colour_of(page), page.iccprofile or None)


def spacings(page: TiffPage) -> dict[str, float | None]:
    """The size of a pixel along X and Y, in whatever unit the file means."""

    def spacing(code: int) -> float | None:
        value = page.tags.valueof(code)
        return value[1] / value[0] if isinstance(value, tuple) and value[0] else None

    return {"X": spacing(X_RESOLUTION), "Y": spacing(Y_RESOLUTION) or spacing(X_RESOLUTION)}


def _colour_of(page: TiffPage) -> Colour:
    model, extras = MODELS.get(page.photometric, Model.OTHER), page.extrasamples  # type: ignore[call-overload]
    if page.photometric == PHOTOMETRIC.YCBCR and page.compression != 1 and page.dtype == np.uint8:
        model = Model.RGB  # Its decoder converts it.
    is_signed = page.sampleformat == SAMPLEFORMAT.INT  # A negative amount of ink means nothing.
    if model is Model.CMYK and (page.tags.valueof(INK_SET, 1) != 1 or is_signed):
        model = Model.OTHER
    palette = _palette_of(page) if model is Model.PALETTE else None
    if page.samplesperpixel < Colour(model).samples or (model is Model.PALETTE and palette is None):
        model = Model.GREY
    first = page.samplesperpixel - len(extras)
    for sample, kind in enumerate(extras, first):
        if kind in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA) and sample > 0:
            return Colour(model, sample, kind == EXTRASAMPLE.ASSOCALPHA, palette)
    return Colour(model, palette=palette)


def _palette_of(page: TiffPage) -> Array | None:
    """In 8 bits, unless that would lose some. Old writers use only the low 8."""
    if page.colormap is None or page.colormap.ndim != 2:
        return None
    table: Array = page.colormap.T
    if table.max() < 256:
        return table.astype(np.uint8)
    if page.bitspersample <= 8 or not (table % 257).any():
        return (table >> 8).astype(np.uint8)
    return table


def with_display_table(description: Description) -> Description:
    """Microscopy programs store intensities as a palette image, with a smooth ramp of colours."""
    colour = description.colour
    if colour is None or colour.palette is None:
        return description
    steps = np.abs(np.diff(colour.palette.astype(int), axis=0))
    is_ramp = steps.max() <= STEEPEST_RAMP * np.iinfo(colour.palette.dtype).max / 255
    return description.but(colour=colour._replace(model=Model.GREY)) if is_ramp else description


def colour_options(spec: Spec, description: Description, samples: int) -> dict[str, Any]:
    """For tifffile's writer. A bare array with 3 or 4 samples is taken for RGB or RGBA."""
    guess = Colour(Model.RGB if samples in (3, 4) else Model.GREY, {2: 1, 4: 3}.get(samples))
    colour, options = description.colour or guess, dict[str, Any]()
    if samples < colour.samples:
        colour = Colour(Model.GREY)
    names = {Model.RGB: "rgb", Model.CMYK: "separated"}
    options["photometric"] = names.get(colour.model, "minisblack")
    if colour.palette is not None and samples == 1 and spec.dtype.name in ("uint8", "uint16"):
        table = np.zeros((3, 256**spec.dtype.itemsize), np.uint16)
        entries = colour.palette[: table.shape[1], :3].T.astype(np.uint16)
        table[:, : entries.shape[1]] = entries * (257 if colour.palette.itemsize == 1 else 1)
        options |= {"photometric": "palette", "colormap": table}
    if samples > 1:
        alpha = "assocalpha" if colour.is_premultiplied else "unassalpha"
        extras = range(colour.samples, samples)
        options["extrasamples"] = [alpha if n == colour.alpha else "unspecified" for n in extras]
    return options | ({"iccprofile": description.profile} if description.profile else {})


def resolution_options(description: Description) -> dict[str, Any]:
    """Empty unless the pixels have a length that the tags can hold."""
    x, y = description.axis("X"), description.axis("Y")
    unit = "inch" if x.unit == "inch" else "centimeter"
    sizes = [units.converted(axis.spacing, axis.unit, unit) for axis in (x, y)]
    resolution = [1 / size for size in sizes if size and 1 / LARGEST_RATIONAL < size < 2**16]
    return {"resolution": resolution, "resolutionunit": unit} if len(resolution) == 2 else {}
