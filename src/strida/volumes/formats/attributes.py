"""The conventions by which the attributes of a Zarr or HDF5 array describe it.

Those for values come from the CF conventions. Those for geometry are common in microscopy, where an
offset is that of the first element's corner.
"""

import base64
import json
import math
import numbers
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from strida.core import dtypes
from strida.core.dtypes import DType, Number
from strida.core.errors import DTypeError
from strida.volumes.description import Axis, Description, Scaling, Step

MISSING = ("_FillValue", "missing_value", "nodata")
SCALING = ("scale_factor", "add_offset")
SPACINGS = {
    "element_size_um": "micrometer", "resolution": None, "voxel_size": None, "pixel_size": None,
    "spacing": None,
}  # fmt: skip
OFFSET = "offset"
# These hold for the input's grid or its neighbours only, in forms that differ between programs.
OUTDATED = (
    "GeoTransform", "actual_range", "coordinates", "downsamplingFactors", "grid_mapping", "origin",
    "pixelResolution", "scale", "spatial:bbox", "spatial:shape", "spatial:transform", "transform",
    "translation",
)  # fmt: skip


def missing_value(value: object, dtype: DType) -> Number | None:
    """None unless it is a number that an element could equal."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    with suppress(ValueError, struct.error, DTypeError):
        if isinstance(value, str):  # xarray writes the bytes of a float in Zarr 3.
            is_encoded = value.endswith("=")
            value = struct.unpack("<d", base64.b64decode(value))[0] if is_encoded else float(value)
        if isinstance(value, int | float) and dtypes.is_float(dtype):
            return float(dtype.type(value))
        if isinstance(value, int | float) and dtype.kind in "iu":
            return dtypes.held_as(value, dtype, "nodata")
    return None


def _by_axis(value: object, description: Description) -> dict[int, float]:
    """A list of numbers may cover all axes, the spatial ones, or the last few."""
    if not isinstance(value, list) or not all(isinstance(x, numbers.Real) for x in value):
        return {}
    count, spatial = len(description.axes), description.spatial
    axes: Sequence[int] = spatial if len(value) == len(spatial) else range(count)[-len(value) :]
    return dict(zip(axes, value, strict=True)) if 0 < len(value) <= count else {}


def described(axes: Sequence[Axis], attributes: Mapping[str, Any], dtype: DType) -> Description:
    missing = (missing_value(attributes.get(key), dtype) for key in MISSING)
    description = Description(
        tuple(axes), attributes=attributes, nodata=next((x for x in missing if x is not None), None)
    )
    factor, offset = attributes.get(SCALING[0], 1), attributes.get(SCALING[1], 0)
    if isinstance(factor, int | float) and isinstance(offset, int | float):
        description = description.but(scalings=(Scaling(factor, offset),))
    key = next((key for key in SPACINGS if _by_axis(attributes.get(key), description)), None)
    if key is None:
        return description
    corners, axes = _by_axis(attributes.get(OFFSET), description), list(axes)
    for n, spacing in _by_axis(attributes[key], description).items():
        origin = corners[n] + spacing / 2 if n in corners else 0.0
        axes[n] = axes[n].calibrated(spacing, SPACINGS[key], origin)
    return description.but(axes=tuple(axes))


def resampled(description: Description, steps: Sequence[Step]) -> dict[str, Any]:
    """The attributes of a result. What cannot be brought up to date is left out."""
    attributes = dict(description.attributes)
    if all(step == Step() for step in steps):
        return attributes
    spacings: dict[int, float] = {}
    for key in [key for key in SPACINGS if key in attributes]:
        old = _by_axis(attributes.pop(key), description)
        if old:
            attributes[key] = [spacing * steps[n].stride for n, spacing in old.items()]
        spacings = spacings or old
    if corners := _by_axis(attributes.get(OFFSET), description):
        moved = [x + spacings.get(n, 1) * steps[n].edge for n, x in corners.items()]
        attributes[OFFSET] = attributes[OFFSET] if moved == [*corners.values()] else moved
    return {key: value for key, value in attributes.items() if key not in OUTDATED}


def to_store(description: Description, dtype: DType) -> dict[str, Any]:
    """The attributes, brought into line with the missing value and the scaling.

    JSON has no NaN, so that missing value is left to the array's fill value. An infinity is
    written as a string, under a name that xarray does not try to decode.
    """
    attributes, nodata = dict(description.attributes), description.nodata
    for key in MISSING:
        if nodata is None or missing_value(attributes.get(key), dtype) != nodata:
            attributes.pop(key, None)
    if nodata is not None and not math.isnan(nodata) and not attributes.keys() & MISSING:
        is_finite = math.isfinite(nodata)
        attributes |= {"missing_value": nodata} if is_finite else {"nodata": json.dumps(nodata)}
    scalings = set(description.scalings) - {Scaling()}
    if not description.scalings:
        return {key: value for key, value in attributes.items() if key not in SCALING}
    if len(set(description.scalings)) == len(scalings) == 1 and not attributes.keys() & SCALING:
        attributes |= dict(zip(SCALING, scalings.pop(), strict=True))
    return attributes
