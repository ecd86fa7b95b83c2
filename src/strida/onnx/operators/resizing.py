"""Resize and Upsample. Positions are exact fractions, so rounding errors never settle a tie."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

import strida as sd
from strida.core import shapes
from strida.core.dtypes import Array
from strida.core.errors import ArgumentError, ShapeError
from strida.nn.resizing import MODES, Filter, interpolated, picked
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import along, ints, known, tensor
from strida.tensor.tensor import Tensor

HALF = Fraction(1, 2)
LARGEST_DENOMINATOR = 2048  # Such fractions near 1 are further apart than float32's numbers.
ROUNDINGS = ("ceil", "floor", "round_prefer_ceil", "round_prefer_floor")
CROP = "tf_crop_and_resize"
TRANSFORMS = ("align_corners", "asymmetric", "half_pixel", "half_pixel_symmetric",
              "pytorch_half_pixel", CROP, "tf_half_pixel_for_nn")  # fmt: skip


class _Places(NamedTuple):
    """Where the new cells of an axis lie among the old ones."""

    first: Fraction
    step: Fraction
    length: int

    def _ratios(self, shift: Fraction | int = 0) -> tuple[Array, int]:
        """Numerators as Python's integers, which cannot overflow, and their one denominator."""
        first = self.first + shift
        denominator = math.lcm(first.denominator, self.step.denominator)
        cells = np.arange(self.length, dtype=object)
        return int(first * denominator) + cells * int(self.step * denominator), denominator

    def as_floats(self) -> Array:
        numerators, denominator = self._ratios()
        return (numerators / denominator).astype(np.float64)

    def nearest(self, rounding: str, size: int) -> Array:
        shift = {"round_prefer_ceil": HALF, "round_prefer_floor": -HALF}.get(rounding, 0)
        numerators, denominator = self._ratios(shift)
        if rounding in ("ceil", "round_prefer_floor"):
            numerators = numerators + denominator - 1
        cells: Array = (numerators // denominator).clip(0, size - 1).astype(np.int64)
        return cells


class _Axis(NamedTuple):
    old: int
    new: int
    scale: Fraction

    def places(self, transform: str, region: Any = None) -> _Places:
        if self.new < 0 or (self.new and not self.old):
            raise ShapeError(f"an axis of {self.old} cells cannot become one of {self.new}")
        if not self.new:
            return _Places(Fraction(0), Fraction(1), 0)
        step, last = 1 / self.scale, self.old - 1
        first = (step - 1) / 2
        if transform == "asymmetric" or (transform == "pytorch_half_pixel" and self.new == 1):
            first = Fraction(0)
        elif transform == "tf_half_pixel_for_nn":
            first = step / 2
        elif transform == "half_pixel_symmetric":
            first += (self.old - self.new * step) / 2
        elif transform == "align_corners":
            first, step = Fraction(0), Fraction(last, max(self.new - 1, 1))
        elif transform == CROP:
            start, end = (_as_fraction(share) * last for share in region)
            first = start if self.new > 1 else (start + end) / 2
            step = (end - start) / max(self.new - 1, 1)
        return _Places(first, step, self.new)


def _as_fraction(number: float) -> Fraction:
    """A short fraction that is the same float32, such as 3/10 for 0.3, or else the number."""
    if not math.isfinite(number):
        raise ArgumentError(f"scales and regions must be finite, but one is {number}")
    exact = Fraction(number)
    short = exact.limit_denominator(LARGEST_DENOMINATOR)
    return short if np.float32(short) == number else exact


def _axes(old: list[int], scales: Any, sizes: Any, policy: str) -> list[_Axis]:
    shapes.one_of(policy, ("stretch", "not_larger", "not_smaller"), "keep_aspect_ratio_policy")
    if sizes is None or not sizes.size:
        factors = known(scales).astype(np.float32)
        ratios = list(map(_as_fraction, factors.tolist()))
        lengths = (factors * np.array(old, np.float32)).tolist()
        return list(map(_Axis, old, map(math.floor, lengths), ratios))
    new = ints(sizes)
    ratios = [Fraction(b, a) if a else Fraction(1) for a, b in zip(old, new, strict=True)]
    if policy == "stretch":
        return list(map(_Axis, old, new, ratios))
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [_Axis(size, math.floor(size * ratio + HALF), ratio) for size in old]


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
    shapes.one_of(nearest_mode, ROUNDINGS, "nearest_mode")
    chosen = shapes.as_axes(axes, x.ndim) if axes else range(x.ndim)
    found = _axes([x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    regions = known(roi).reshape(2, -1).T.tolist() if transform == CROP else [None] * len(found)
    if transform != CROP and all(each.old == each.new for each in found):
        return x  # As in onnxruntime, even if the scales are not quite 1.
    places, filters = {}, {}
    for axis, each, region in zip(chosen, found, regions, strict=True):
        if each.scale != 1 or region not in (None, [0, 1]):
            places[axis] = each.places(transform, region)
            stretch = max(float(1 / each.scale), 1) if antialias and each.new else 1
            filters[axis] = Filter(mode, cubic_coeff_a, stretch, bool(exclude_outside))
    y = _sampled(x, places, filters, mode, dict.fromkeys(places, nearest_mode))
    for axis in places if transform == CROP else ():
        positions = places[axis].as_floats()
        is_outside = tensor((positions < 0) | (positions > x.shape[axis] - 1))
        y = sd.where(along(is_outside, axis, x.ndim), tensor(extrapolation_value, x.dtype), y)
    return y


@operator("Upsample")
def upsample(x: Tensor, scales: Any, *, mode: str = "nearest") -> Tensor:
    found = dict(enumerate(_axes(list(x.shape), scales, None, "stretch")))
    if all(each.old == each.new for each in found.values()):
        return x
    changed = {axis: each for axis, each in found.items() if each.scale != 1}
    places = {axis: each.places("asymmetric") for axis, each in changed.items()}
    roundings = {axis: "floor" if each.scale > 1 else "ceil" for axis, each in changed.items()}
    return _sampled(x, places, dict.fromkeys(places, Filter(mode)), mode, roundings)


def _sampled(
    x: Tensor,
    places: dict[int, _Places],
    filters: dict[int, Filter],
    mode: str,
    roundings: dict[int, str],
) -> Tensor:
    shapes.one_of(mode, MODES, "mode")
    if mode == "nearest":
        return picked(x, {a: each.nearest(roundings[a], x.shape[a]) for a, each in places.items()})
    taps = {a: filters[a].taps(each.as_floats(), x.shape[a]) for a, each in places.items()}
    return interpolated(x, taps)
