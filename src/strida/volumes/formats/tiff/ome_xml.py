"""The OME-XML of an OME-TIFF: its calibration, its channels, and the files of its series."""

import math
from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from strida.core.spec import Spec
from strida.core.text import printable
from strida.volumes import units
from strida.volumes.description import (
    CHANNELS,
    POSITIONS,
    SPACE,
    TIME,
    Axis,
    Channel,
    Description,
    Stage,
)

TYPES = ("int8", "int16", "int32", "uint8", "uint16", "uint32", "float32", "float64")
# For each role: the attribute with its spacing, the one with a plane's place, and the default unit.
ATTRIBUTES = {role: (f"PhysicalSize{role}", f"Position{role}", "µm") for role in SPACE} | {
    TIME: ("TimeIncrement", "DeltaT", "s")
}
REWRITTEN = ("ID", "Name", "Color", "SamplesPerPixel")  # Of a channel. The rest is copied.


class Document:
    def __init__(self, text: str | None) -> None:
        try:
            root = ElementTree.fromstring(text or "")
        except ElementTree.ParseError as error:
            raise ValueError(f"its OME-XML: {error}") from None
        self.images = [x for x in root.iterfind("{*}Image") if x.find(".//{*}TiffData") is not None]
        self.count = len(self.images)
        names = (uuid.get("FileName") for uuid in root.iterfind(".//{*}TiffData/{*}UUID"))
        self.files = list(dict.fromkeys(filter(None, names)))
        link = root.find("{*}BinaryOnly")
        self.metadata_file = None if link is None else link.get("MetadataFile")

    def described(self, description: Description, number: int | None) -> Description:
        """With no number, each image is one position of the array."""
        if not self.images:
            return description
        first = _described(description, self.images[number or 0])
        if number is not None or POSITIONS not in description.roles:
            return first
        return first.but(stages=stages_of(first, [_described(description, x) for x in self.images]))


def stages_of(first: Description, every: Sequence[Description]) -> tuple[Stage, ...]:
    return tuple(
        Stage(
            each.private["ome"]["Name"],
            {
                a.role: a.origin - b.origin
                for a, b in zip(_axes_of(each), _axes_of(first), strict=True)
            },
        )
        for each in every
    )


def _axes_of(description: Description) -> list[Axis]:
    """The array's own, and then the depth and the time if it has only one plane or frame."""
    single = description.private.get("ome", {}).get("single", ())
    return [*description.axes, *(x for x in single if x.role not in description.roles)]


def axis_for(role: str, description: Description) -> Axis:
    """Of a stack of such images. One plane may know how far it is from the next."""
    return next((x for x in _axes_of(description) if x.role == role), Axis(role))


def _described(description: Description, image: Element) -> Description:
    pixels = image.find("{*}Pixels")
    assert pixels is not None  # Its TiffData lie in it.
    channels = pixels.findall("{*}Channel")
    own = {
        "Name": image.get("Name", ""),
        "Channel": [{k: v for k, v in x.items() if k not in REWRITTEN} for x in channels],
        "single": [_calibrated(Axis(x), image, pixels) for x in "ZT" if x not in description.roles],
    }
    return description.but(
        axes=tuple(_calibrated(axis, image, pixels) for axis in description.axes),
        channels=tuple(map(_channel_of, channels)) or description.channels,
        private={**description.private, "ome": own},
    )


def _calibrated(axis: Axis, image: Element, pixels: Element) -> Axis:
    if axis.role not in ATTRIBUTES:
        return axis
    size, place, default = ATTRIBUTES[axis.role]
    if size not in pixels.attrib:
        return axis
    unit, origin = units.named(pixels.get(f"{size}Unit", default)), None
    planes = pixels.iterfind("{*}Plane[@TheZ='0'][@TheT='0']")
    label = image.iterfind("{*}StageLabel")
    for element, key in (*((x, place) for x in planes), *((x, axis.role) for x in label)):
        if key in element.attrib:
            given = units.named(element.get(f"{key}Unit", default)) or unit
            origin = units.converted(float(element.attrib[key]), given, unit)
            break
    return axis.calibrated(float(pixels.attrib[size]), unit, origin or 0.0)


def _channel_of(element: Element) -> Channel:
    packed = element.get("Color")
    colour = None if packed is None else tuple((int(packed) % 2**32).to_bytes(4)[:3])
    return Channel(element.get("Name", ""), colour)


def holds(spec: Spec, description: Description) -> bool:
    return spec.dtype.name in TYPES and set("YX") <= set(description.roles) <= set("PTCZYXS")


def holds_axis(axis: Axis) -> bool:
    """Its units come from a fixed list."""
    return axis.is_calibrated and axis.unit in units.UNITS and axis.role in ATTRIBUTES


def metadata_of(spec: Spec, description: Description, stage: Stage | None) -> dict[str, Any]:
    """For tifffile's writer, which escapes the text. The axes end with those of a page."""
    own, roles = description.private.get("ome", {}), description.roles
    metadata: dict[str, Any] = {"axes": roles}
    if name := stage.name if stage else own.get("Name"):
        metadata["Name"] = printable(name)
    stack = [n for n, role in enumerate(roles) if role not in "YXS"]
    places = np.indices([spec.shape[n] for n in stack]).reshape(len(stack), -1) if stack else ()
    count, planes = math.prod(spec.shape[n] for n in stack), dict[str, list[object]]()
    for n, axis in enumerate(_axes_of(description)):
        if holds_axis(axis):
            (size, place, _), symbol = ATTRIBUTES[axis.role], units.UNITS[str(axis.unit)].symbol
            metadata |= {size: axis.spacing, f"{size}Unit": symbol}
            if origin := axis.origin + (stage.offsets.get(axis.role, 0) if stage else 0):
                steps = places[stack.index(n)] if n in stack else np.zeros(count)
                planes[place] = (origin + steps * axis.spacing).tolist()
                planes[f"{place}Unit"] = [symbol] * count
    channels = spec.shape[roles.index(CHANNELS)] if CHANNELS in roles else 1
    if len(description.channels) == channels:
        metadata["Channel"] = _channel_metadata(description.channels, own.get("Channel", ()))
    return metadata | {"Plane": planes}


def _channel_metadata(
    channels: Sequence[Channel], others: Sequence[dict[str, str]]
) -> list[dict[str, object]]:
    entries = []
    for n, channel in enumerate(channels):
        entries.append(dict[str, object](others[n] if n < len(others) else {}))
        if channel.name:
            entries[-1]["Name"] = printable(channel.name)
        if channel.colour:
            entries[-1]["Color"] = int.from_bytes(bytes([*channel.colour, 255]), signed=True)
    return entries
