"""The metadata of ImageJ's stacks, and the summary that Micro-Manager adds to it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from tifffile import PHOTOMETRIC, TiffPage

from strida.core.spec import Spec
from strida.core.text import printable
from strida.volumes import units
from strida.volumes.description import CHANNELS, TIME, Axis, Channel, Description, Fact, Scaling
from strida.volumes.formats.tiff import tags

AXES = "TZCYXS"
TYPES = ("uint8", "uint16", "int16", "float32")
# What resampling leaves true. Outlines and the labels of planes are not among it.
LASTING = (
    "Info",
    "LUTs",
    "Ranges",
    "min",
    "max",
    "mode",
    "vunit",
    "cf",
    "c0",
    "c1",
    "c2",
    "c3",
    "c4",
)
BY_CHANNEL = ("LUTs", "Ranges", "mode")
STRAIGHT_LINE = 0  # Among the functions that calibrate values.
UNIT_WORDS = {"micrometer": "micron", "second": "sec", "angstrom": "\\u00C5"}


def described(description: Description, metadata: Mapping[str, Any], page: TiffPage) -> Description:
    spacings = tags.spacings(page) | {"Z": metadata.get("spacing", 1)}
    axes = []
    for axis in description.axes:
        letter = axis.role.lower()
        unit = units.named(metadata.get(f"{letter}unit", metadata.get("unit")))
        if axis.role == TIME:
            unit = units.named(metadata.get("tunit", "sec"))
            axis = axis.calibrated(metadata.get("finterval"), unit)
        elif (spacing := spacings.get(axis.role)) and (unit or spacing != 1):
            axis = axis.calibrated(spacing, unit, -metadata.get(f"{letter}origin", 0) * spacing)
        axes.append(axis)
    own = {key: metadata[key] for key in LASTING if key in metadata}
    own["is_inverted"] = page.photometric == PHOTOMETRIC.MINISWHITE
    own["has_channels"] = metadata.get("channels", 1) > 1
    if metadata.get("cf") == STRAIGHT_LINE:
        scaling = Scaling(metadata.get("c1", 1), metadata.get("c0", 0))
        description = description.but(scalings=(scaling,))
    private = {**description.private, "imagej": own}
    return description.but(axes=tuple(axes), channels=_channels_of(metadata), private=private)


def _channels_of(metadata: Mapping[str, Any]) -> tuple[Channel, ...]:
    """A channel is named if all its planes have the same label."""
    count, labels = metadata.get("channels", 1), metadata.get("Labels", [])
    tables = np.reshape(metadata.get("LUTs", []), (-1, 3, 256))
    channels = []
    for n in range(count if count > 1 else 0):
        names = set(labels[n::count]) if isinstance(labels, list) else set()
        colour = tuple(tables[n, :, -1].tolist()) if n < len(tables) else None
        channels.append(Channel(names.pop() if len(names) == 1 else "", colour))
    return tuple(channels)


def with_summary(description: Description, summary: Mapping[str, Any]) -> Description:
    size = summary.get("PixelSize_um"), "micrometer"
    known = {"X": size, "Y": size, "Z": (summary.get("z-step_um"), "micrometer")}
    known[TIME] = summary.get("Interval_ms"), "millisecond"
    axes = (x.calibrated(*known[x.role]) if x.role in known else x for x in description.axes)
    channels = tuple(Channel(str(name)) for name in summary.get("ChNames", ()))
    return description.but(axes=tuple(axes), channels=channels or description.channels)


def holds(spec: Spec, description: Description) -> bool:
    roles, colour = description.roles, description.colour
    is_plain = "S" not in roles or (spec.dtype == np.uint8 and spec.shape[roles.index("S")] == 3)
    is_known = set("YX") <= set(roles) <= set(AXES) and colour is not None
    return spec.dtype.name in TYPES and is_known and is_plain


def options_of(spec: Spec, description: Description) -> dict[str, Any]:
    """For tifffile's writer. The axes must be in ImageJ's order."""
    metadata = {**description.private["imagej"], "axes": description.roles}
    options = {"photometric": "miniswhite"} if metadata.pop("is_inverted") else {}
    if metadata.pop("has_channels") and not description.channels:
        metadata = {key: value for key, value in metadata.items() if key not in BY_CHANNEL}
    if Fact.SCALING in description.dropped:
        del metadata["cf"]
    for axis in description.axes:
        if axis.is_calibrated:
            metadata |= _calibration_of(axis, description.axis("X").unit)
    if CHANNELS in description.roles and Fact.CHANNEL_NAMES in description.facts:
        planes = int(np.prod(spec.shape[: description.roles.index(CHANNELS)]))
        metadata["Labels"] = [channel.name for channel in description.channels] * planes
    x, y = description.axis("X"), description.axis("Y")
    if x.is_calibrated:
        options |= {"resolution": (1 / x.spacing, 1 / y.spacing), "resolutionunit": "none"}  # type: ignore[dict-item]
    return options | {"metadata": metadata}


def _calibration_of(axis: Axis, common_unit: str | None) -> dict[str, object]:
    letter, entries = axis.role.lower(), dict[str, object]()
    if axis.unit and (axis.role in ("X", TIME) or axis.unit != common_unit):
        symbol = units.UNITS[axis.unit].symbol if axis.unit in units.UNITS else axis.unit
        word = printable(UNIT_WORDS.get(axis.unit, symbol))
        # The description is ASCII, and ImageJ reads Java's escapes in it.
        escaped = "".join(c if c.isascii() else f"\\u{ord(c):04X}" for c in word)
        entries["unit" if letter == "x" else f"{letter}unit"] = escaped
    if axis.role in ("Z", TIME):
        entries["spacing" if letter == "z" else "finterval"] = axis.spacing
    if axis.origin and axis.role != TIME:
        entries[f"{letter}origin"] = -axis.origin / axis.spacing
    return entries
