"""Creates an OME-Zarr image of one level, or a series with an image for each position."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from strida.core.files import FileError
from strida.core.spec import Spec
from strida.volumes import colours, views
from strida.volumes.description import (
    CHANNELS,
    POSITIONS,
    SAMPLES,
    SPACE,
    TIME,
    Axis,
    Channel,
    Description,
    Fact,
    Model,
    Stage,
)
from strida.volumes.formats import attributes
from strida.volumes.formats.draft import Draft, in_order
from strida.volumes.formats.zarr import creation, ome
from strida.volumes.formats.zarr.arrays import ZarrArray
from strida.volumes.stores import Store, from_extra

ORDER = ("P", "T", "CSN", "Z", "Y", "X")
TYPES = {TIME: "time", CHANNELS: "channel", SAMPLES: "channel"} | dict.fromkeys(SPACE, "space")
KEPT = frozenset(Fact) - {Fact.PLACEMENT, Fact.PROFILE, Fact.PALETTE, Fact.SCALING, Fact.LABELS}
PRIMARIES = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
WHITE, SAMPLED_SIDE = (255, 255, 255), 512


def create_ome_zarr(path: Path, spec: Spec, description: Description) -> Draft:
    if "ome-zarr" not in description.private:
        description = description.with_others_as_time()
    roles = description.roles
    ranks = [next((n for n, x in enumerate(ORDER) if role in x), None) for role in roles]
    if None in ranks or len(set(ranks)) < len(ranks) or len(description.spatial) < 2:
        raise FileError(
            "OME-Zarr has two or three axes of space, and at most one each of time and channels, "
            f"but the result has {description.layout}"
        )
    storage = _storage_of(spec, description)
    return in_order(functools.partial(_create, storage), ORDER, path, spec, description)


def _storage_of(spec: Spec, description: Description) -> dict[str, Any]:
    """zarr's options for a level: those of a Zarr input, or chunks that suit the input's own."""
    order = description.order_by(ORDER)
    storage = dict(description.private.get("zarr", {}))
    if "ome-zarr" not in description.private:
        storage = {"zarr_format": 3}
    if (wanted := description.private.get("zarr_format")) not in (None, storage["zarr_format"]):
        storage = {"zarr_format": wanted}
    if "chunks" not in storage:
        grain = description.private.get("grain", (1,) * len(order))
        storage["chunks"] = creation.chunks_for(spec, description, grain)
    for key in ("chunks", "shards"):
        if storage.get(key):
            storage[key] = [storage[key][n] for n in order if description.roles[n] != POSITIONS]
    if storage["zarr_format"] == 2:
        storage["chunk_key_encoding"] = {"name": "v2", "separator": "/"}
    return storage


def create_group(path: Path, zarr_format: int, own: dict[str, Any], others: Any = ()) -> None:
    """`own` is OME's part of its attributes."""
    zarr = from_extra("zarr")
    own = {"ome": {**own, "version": "0.5"}} if zarr_format == 3 and own else own
    store = zarr.storage.LocalStore(path)
    zarr.create_group(store, zarr_format=zarr_format, attributes=dict(others) | own)


def _create(storage: dict[str, Any], path: Path, spec: Spec, description: Description) -> Draft:
    kept = set(KEPT) | ({Fact.SCALING} if len(set(description.scalings)) == 1 else set())
    kept |= {Fact.PALETTE} if description.model is Model.PALETTE else set()
    if POSITIONS not in description.roles:
        level = _create_image(path, spec, description, storage, None)
        return Draft(path, level, description, kept, functools.partial(_set_windows, [path]))
    create_group(path, storage["zarr_format"], {"bioformats2raw.layout": 3})
    one, image = Spec(spec.shape[1:], spec.dtype), description.but(axes=description.axes[1:])
    paths = [path / str(n) for n in range(spec.shape[0])]
    places = zip(paths, description.stages_for(len(paths)), strict=True)
    levels = [_create_image(each, one, image, storage, stage) for each, stage in places]
    sink = views.Stacked(levels, Axis(POSITIONS))
    return Draft(path, sink, description, kept, functools.partial(_set_windows, paths))


def _create_image(
    path: Path, spec: Spec, description: Description, storage: dict[str, Any], stage: Stage | None
) -> ZarrArray:
    offsets = stage.offsets if stage else {}
    axes = [x._replace(origin=x.origin + offsets.get(x.role, 0)) for x in description.axes]
    source: ome.Image | None = description.private.get("ome-zarr")
    if source is None:
        axes = [axis._replace(name="") for axis in axes]
        geometry = (*attributes.SPACINGS, attributes.OFFSET)  # The multiscale has it from now on.
        others = {k: v for k, v in description.attributes.items() if k not in geometry}
        description = description.but(attributes=others)
    name = stage.name if stage else description.private.get("ome", {}).get("Name")
    multiscale = {
        "name": name or (source.multiscale.get("name") if source else None) or "image",
        "axes": [_axis_entry(axis, source) for axis in axes],
        "datasets": [ome.dataset_entry("0", axes)],
    }
    multiscale |= {"type": "mode"} if description.holds_labels else {}
    multiscale |= {"version": "0.4"} if storage["zarr_format"] == 2 else {}
    own = _display_entries(spec, description) | {"multiscales": [multiscale]}
    others = {}
    if source is not None:
        is_true = {"omero": bool(description.channels), "image-label": description.holds_labels}
        own |= {key: value for key, value in source.ome.items() if is_true.get(key)}
        others = {k: v for k, v in source.attributes.items() if k not in (*own, *is_true, "ome")}
    create_group(path, storage["zarr_format"], own, others)
    return creation.create_array(path / "0", spec, description.but(axes=tuple(axes)), storage)


def _axis_entry(axis: Axis, source: ome.Image | None) -> dict[str, str]:
    own = {x["name"]: x.get("type") for x in source.multiscale["axes"]} if source else {}
    entry = {
        "name": axis.label,
        "type": TYPES.get(axis.role, own.get(axis.name)),
        "unit": axis.unit,
    }
    return {key: value for key, value in entry.items() if value}


def _display_entries(spec: Spec, description: Description) -> dict[str, Any]:
    """The colours of labels, or the names and colours of channels."""
    colour, axis = description.colour, description.channel_axis
    if colour is not None and colour.palette is not None and colour.model is Model.PALETTE:
        table = colour.palette >> 8 * (colour.palette.itemsize - 1)
        entries = [{"label-value": n, "rgba": [*x, 255][:4]} for n, x in enumerate(table.tolist())]
        return {"image-label": {"colors": entries}}
    count, channels = 1 if axis is None else spec.shape[axis], description.channels
    if len(channels) != count or not any(any(channel) for channel in channels):
        names = [*ome.COLOUR_NAMES.get(colour.model, ())] if colour else []
        names += [ome.ALPHA] if colour and colour.alpha == len(names) else []
        if len(names) != count or count == 1:
            return {}
        channels = tuple(Channel(name, PRIMARIES.get(name)) for name in names)
    return {"omero": {"channels": [_channel_entry(channel) for channel in channels]}}


def _channel_entry(channel: Channel) -> dict[str, Any]:
    colour = bytes(channel.colour or WHITE).hex().upper()
    return {"label": channel.name, "color": colour, "active": channel.name != ome.ALPHA}


def _set_windows(paths: Sequence[Path]) -> None:
    """Viewers need the range in which to show each channel."""
    for image in map(ome.Image, paths):
        entries = image.ome.get("omero", {}).get("channels", ())
        if any("window" not in entry for entry in entries):
            level = image.level(-1)
            for number, entry in enumerate(entries):
                entry.setdefault("window", _window_of(level, number))
            ome.write_json(image.file, image.document)


def _window_of(level: Store, channel: int) -> dict[str, float]:
    """From the middle of the image. Bytes are shown over their whole range."""
    box = []
    for axis, size in zip(level.description.axes, level.shape, strict=True):
        side = min(size, SAMPLED_SIDE if axis.role in "YX" else 1)
        first = channel if axis.role == CHANNELS else (size - side) // 2
        box.append((first, first + side))
    values = level.read(tuple(box)).astype(np.float64)
    values = values[np.isfinite(values) & (values != level.description.nodata)]
    is_fixed = level.dtype == np.uint8 or not values.size
    full = colours.full_scale(level.dtype)
    start, end = (0.0, full) if is_fixed else (float(values.min()), float(values.max()))
    is_integer = level.dtype.kind in "iu"
    lowest, highest = (float(np.iinfo(level.dtype).min), full) if is_integer else (start, end)
    return {"min": lowest, "max": highest, "start": start, "end": end}
