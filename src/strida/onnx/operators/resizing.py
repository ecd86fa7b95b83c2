"""Resize and Upsample."""

import math
from typing import Any, NamedTuple

import numpy as np

import strida as sd
from strida.array.tensor import Tensor
from strida.core import shapes
from strida.core.dtypes import Array
from strida.core.errors import ShapeError
from strida.nn.resizing import MODES, Filter, interpolated, picked
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import along, ints, known, tensor

ROUNDINGS: dict[str, Any] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
}
CROP = "tf_crop_and_resize"
TRANSFORMS = ("align_corners", "asymmetric", "half_pixel", "half_pixel_symmetric",
              "pytorch_half_pixel", CROP, "tf_half_pixel_for_nn")  # fmt: skip


class _Axis(NamedTuple):
    old: int
    new: int
    scale: float
    length: float  # The new extent before it is rounded.

    def places(self, transform: str, region: Any, dtype: Any) -> Array:
        """Where each new cell lies among the old ones."""
        cells, scale, last = np.arange(self.new, dtype=dtype), dtype(self.scale), self.old - 1
        places: Array = (cells + 0.5) / scale - 0.5
        if transform == "asymmetric":
            places = cells / scale
        elif transform == "tf_half_pixel_for_nn":
            places = (cells + 0.5) / scale
        elif transform == "half_pixel_symmetric":
            places += self.old / 2 * (1 - self.new / self.length)
        elif transform == "pytorch_half_pixel" and self.new == 1:
            places = cells
        elif transform == "align_corners":
            places = cells * last / (self.new - 1) if self.new > 1 else cells
        elif transform == CROP:
            shares = cells / (self.new - 1) if self.new > 1 else cells + 0.5
            places = (region[0] + shares * (region[1] - region[0])) * last
        return places


def _axes(old: list[int], scales: Any, sizes: Any, policy: str) -> list[_Axis]:
    shapes.one_of(policy, ("stretch", "not_larger", "not_smaller"), "keep_aspect_ratio_policy")
    if sizes is None or not sizes.size:
        factors = known(scales).astype(np.float32)
        lengths = (factors * np.array(old, np.float32)).tolist()
        return list(map(_Axis, old, map(math.floor, lengths), factors.tolist(), lengths))
    new = ints(sizes)
    ratios = [after / before if before else 1.0 for before, after in zip(old, new, strict=True)]
    if policy == "stretch":
        return list(map(_Axis, old, new, ratios, new))
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [_Axis(size, math.floor(size * ratio + 0.5), ratio, size * ratio) for size in old]


@operator("Resize")
def resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Tensor:
    if opset < 11:
        return upsample(x, roi, mode=mode)
    shapes.one_of(transform := coordinate_transformation_mode, TRANSFORMS, "the transformation")
    shapes.one_of(nearest_mode, tuple(ROUNDINGS), "nearest_mode")
    chosen = shapes.as_axes(axes, x.ndim) if axes else range(x.ndim)
    found = _axes([x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    regions = known(roi).reshape(2, -1).T.tolist() if transform == CROP else [None] * len(found)
    if transform != CROP and all(each.old == each.new for each in found):
        return x  # As in onnxruntime, even if the scales are not quite 1.
    # Which cell is nearest can hang on the last bit, so that is settled in onnxruntime's type.
    dtype = np.float32 if mode == "nearest" else np.float64
    places, filters = {}, {}
    for axis, each, region in zip(chosen, found, regions, strict=True):
        if each.scale != 1 or region not in (None, [0, 1]):
            places[axis] = each.places(transform, region, dtype)
            stretch = max(1 / each.scale, 1) if antialias else 1
            filters[axis] = Filter(mode, cubic_coeff_a, stretch, bool(exclude_outside))
    y = _sampled(x, places, filters, mode, dict.fromkeys(places, nearest_mode))
    for axis in places if transform == CROP else ():
        is_outside = tensor((places[axis] < 0) | (places[axis] > x.shape[axis] - 1))
        y = sd.where(along(is_outside, axis, x.ndim), tensor(extrapolation_value, x.dtype), y)
    return y


@operator("Upsample")
def upsample(x: Tensor, scales: Any, *, mode: str = "nearest") -> Tensor:
    found = dict(enumerate(_axes(list(x.shape), scales, None, "stretch")))
    if all(each.old == each.new for each in found.values()):
        return x
    changed = {axis: each for axis, each in found.items() if each.scale != 1}
    places = {axis: each.places("asymmetric", None, np.float32) for axis, each in changed.items()}
    roundings = {axis: "floor" if each.scale > 1 else "ceil" for axis, each in changed.items()}
    return _sampled(x, places, dict.fromkeys(places, Filter(mode)), mode, roundings)


def _sampled(
    x: Tensor,
    places: dict[int, Array],
    filters: dict[int, Filter],
    mode: str,
    roundings: dict[int, str],
) -> Tensor:
    shapes.one_of(mode, MODES, "mode")
    if any(not len(each) for each in places.values()):
        raise ShapeError(f"an axis of shape {x.shape} would be left without cells")
    if mode != "nearest":
        return interpolated(x, {a: filters[a].taps(each, x.shape[a]) for a, each in places.items()})
    cells = {a: ROUNDINGS[roundings[a]](each).astype(np.int64) for a, each in places.items()}
    return picked(x, {axis: each.clip(0, x.shape[axis] - 1) for axis, each in cells.items()})
