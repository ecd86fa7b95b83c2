"""Reads the metadata of OME-Zarr 0.4 and 0.5 images, and adds levels to it."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from strida.core.files import FileError, file_errors, replacing
from strida.core.spec import Shape
from strida.volumes import units
from strida.volumes.description import (
    CHANNELS,
    OTHER,
    SPACE,
    TIME,
    Axis,
    Channel,
    Colour,
    Description,
    Model,
    Step,
)
from strida.volumes.formats import attributes
from strida.volumes.formats.zarr.arrays import DOCUMENT, ZarrArray, read_json

VERSIONS = ("0.4", "0.5")
ROLES = {"time": TIME, "channel": CHANNELS}
COLOUR_NAMES = {Model.GREY: ("grey",), Model.RGB: ("red", "green", "blue")}
ALPHA = "alpha"
# A number in a level's path that may count the levels, as in 0, s0 and scale0/image, but not ch0.
LEVEL_NUMBER = re.compile(r"(?:^|(?<=[/_.-]))(?:s|r|l|scale|level|res|resolution)?_?(\d+)", re.I)


def write_json(path: Path, content: object) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, indent=2).encode())


def is_group(path: Path) -> bool:
    return any((path / name).is_file() for name in (DOCUMENT, ".zgroup", ".zattrs"))


def _inside(folder: Path, name: str) -> Path:
    if Path(name).anchor or ".." in Path(name).parts or not Path(name).parts:
        raise FileError(f"its metadata names {name!r}, which does not lie inside it")
    return folder / name


class Group:
    """`ome` is OME's part of the attributes. Changes to it go into `document`."""

    def __init__(self, path: Path) -> None:
        self.path, self.is_version_3 = path, (path / DOCUMENT).is_file()
        self.file = path / (DOCUMENT if self.is_version_3 else ".zattrs")
        self.document = read_json(self.file) if self.file.is_file() else {}
        self.attributes = (
            self.document.get("attributes", {}) if self.is_version_3 else self.document
        )
        self.ome: dict[str, Any] = self.attributes.get("ome", self.attributes)

    @property
    def is_series(self) -> bool:
        """Whether it holds images named 0, 1 and so on, as bioformats2raw lays them out."""
        return "bioformats2raw.layout" in self.ome and "plate" not in self.ome


class Image(Group):
    """It stands for its first multiscale, as it does in viewers."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        if not self.ome.get("multiscales"):
            raise FileError(
                "it is not an OME-Zarr image, which is a group with `multiscales` and its levels "
                "inside; of a plate or a series, name one image, as in series.zarr/0"
            )
        self.multiscale = self.ome["multiscales"][0]
        self.version = self.ome.get("version") or self.multiscale.get("version", VERSIONS[0])
        if self.version not in VERSIONS:
            raise FileError(
                f"it is OME-Zarr {self.version}, and only {' and '.join(VERSIONS)} are known"
            )
        self.datasets: list[dict[str, Any]] = self.multiscale["datasets"]
        self.names = [axis["name"] for axis in self.multiscale["axes"]]

    @property
    def holds_labels(self) -> bool:
        path = self.path.resolve()
        is_listed = any(
            folder.name == "labels"
            and (
                folder == path.parent
                or path.relative_to(folder).as_posix() in listed_labels(folder)
            )
            for folder in path.parents
        )
        return is_listed or "image-label" in self.ome or self.multiscale.get("type") == "mode"

    def label_images(self) -> list["Image"]:
        return [
            Image(_inside(self.path / "labels", x)) for x in listed_labels(self.path / "labels")
        ]

    def level(self, number: int) -> ZarrArray:
        path = _inside(self.path, self.datasets[number]["path"])
        with file_errors("open the level", path):
            array = ZarrArray(path)
        if len(array.shape) != len(self.names):
            raise FileError(f"its axes {self.names} do not fit an array of shape {array.shape}")
        array.description = self._described(array.description, number, array.dtype == np.uint8)
        return array

    def _roles(self) -> list[str]:
        """By the axes' types. Their names decide only where they have none."""
        axes = self.multiscale["axes"]
        named = [Axis.named(axis["name"]).role for axis in axes]
        kinds = [
            x.get("type", "space" if role in SPACE else None)
            for x, role in zip(axes, named, strict=True)
        ]
        roles = [
            ROLES.get(kind, OTHER) if kind or role not in (TIME, CHANNELS) else role
            for kind, role in zip(kinds, named, strict=True)
        ]
        spatial = [n for n, kind in enumerate(kinds) if kind == "space"]
        by_name = [named[n] for n in spatial]
        is_named = len(set(by_name) & set(SPACE)) == len(spatial)
        for n, role in zip(spatial[::-1], by_name[::-1] if is_named else SPACE[::-1], strict=False):
            roles[n] = role
        return roles

    def _described(self, description: Description, number: int, is_bytes: bool) -> Description:
        scale, shift = transform_of(self.datasets[number], len(self.names))
        outer_scale, outer_shift = transform_of(self.multiscale, len(self.names))
        axes = []
        for n, (entry, role) in enumerate(zip(self.multiscale["axes"], self._roles(), strict=True)):
            axis, unit = Axis(role, entry["name"]), units.named(entry.get("unit"))
            spacing, origin = scale[n] * outer_scale[n], shift[n] * outer_scale[n] + outer_shift[n]
            is_calibrated = unit or spacing != 1 or origin
            origin = -origin if spacing < 0 else origin
            axes.append(axis.calibrated(spacing, unit, origin) if is_calibrated else axis)
        channels = tuple(map(_channel_of, self.ome.get("omero", {}).get("channels", ())))
        # A level's fill value is its background, unless an attribute says otherwise.
        is_declared = description.attributes.keys() & attributes.MISSING
        nodata = description.nodata
        return description.but(
            nodata=nodata if is_declared or nodata != nodata else None,
            axes=tuple(axes),
            channels=channels,
            colour=(is_bytes and self._palette())
            or _colour_named([channel.name for channel in channels]),
            holds_labels=self.holds_labels,
            private={**description.private, "ome-zarr": self},
        )

    def _palette(self) -> Colour | None:
        """The colours of labels, if they cover every value from zero, as a picture's do."""
        entries = self.ome.get("image-label", {}).get("colors", ())
        values = [entry.get("label-value") for entry in entries if "rgba" in entry]
        if len(values) < 2**8 or values != list(range(len(entries))):
            return None
        table = np.array([entry["rgba"] for entry in entries], np.uint8)
        return Colour(Model.PALETTE, palette=table[:, :3] if (table[:, 3] == 255).all() else table)

    def add_level(self, factors: Shape) -> str:
        """Describe a level that shrinks the last one, and return its path."""
        axes = zip(*transform_of(self.datasets[-1], len(factors)), factors, strict=True)
        new = [Axis(OTHER, "", scale, shift).resampled(Step.tiling(f)) for scale, shift, f in axes]
        path = _next_path([each["path"] for each in self.datasets])
        if _inside(self.path, path).exists():
            raise FileError(
                f"{self.path / path} is in the way: it exists, but is not listed as a level"
            )
        self.datasets.append(dataset_entry(path, new))
        return path


def listed_labels(labels: Path) -> list[str]:
    return list(Group(labels).ome.get("labels", []))


def transform_of(entry: dict[str, Any], rank: int) -> tuple[list[float], list[float]]:
    """The scale and the translation of a level or a multiscale."""
    given = {
        x["type"]: x[x["type"]]
        for x in entry.get("coordinateTransformations", ())
        if x["type"] != "identity"
    }
    return given.get("scale", [1.0] * rank), given.get("translation", [0.0] * rank)


def dataset_entry(path: str, axes: Sequence[Axis]) -> dict[str, Any]:
    transforms = [
        {"type": "scale", "scale": [float(axis.spacing) for axis in axes]},
        {"type": "translation", "translation": [float(axis.origin) for axis in axes]},
    ]
    return {"path": path, "coordinateTransformations": transforms}


def _next_path(paths: Sequence[str]) -> str:
    """The last one with its level's number raised, or else a number beside it."""
    last = paths[-1]
    numbers = list(LEVEL_NUMBER.finditer(last))
    if len(paths) > 1:
        earlier = [found[0] for found in LEVEL_NUMBER.finditer(paths[-2])]
        numbers = [x for n, x in enumerate(numbers) if earlier[n : n + 1] != [x[0]]]
    if not numbers:
        return (Path(last).parent / str(len(paths))).as_posix()
    found = numbers[-1]
    return f"{last[: found.start(1)]}{int(found[1]) + 1:0{len(found[1])}}{last[found.end(1) :]}"


def _channel_of(entry: dict[str, Any]) -> Channel:
    digits = re.fullmatch("#?([0-9A-Fa-f]{6})", str(entry.get("color")))
    return Channel(
        str(entry.get("label") or ""), tuple(bytes.fromhex(digits[1])) if digits else None
    )


def _colour_named(names: Sequence[str]) -> Colour:
    """The format has no colour model, so a picture's channels are known by their labels."""
    for model, own in COLOUR_NAMES.items():
        if list(names) in ([*own], [*own, ALPHA]):
            return Colour(model, len(own) if ALPHA in names else None)
    return Colour(Model.GREY)


def open_image(path: Path) -> ZarrArray:
    """Its first level. A series of one image stands for that image."""
    group = Group(path)
    if group.is_series and not (path / "1").exists():
        path = path / "0"
    elif not group.ome.keys() & {"multiscales", "plate", "well", "bioformats2raw.layout"}:
        raise FileError(
            "it is a group, but neither a Zarr array nor an OME-Zarr image; name an array in it"
        )
    return Image(path).level(0).watched()
