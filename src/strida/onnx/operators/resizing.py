"""Resize and Upsample. Positions are exact fractions, so rounding errors never settle a tie."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

import strida as sd
from strida.core import shapes
from strida.core.dtypes import Array
from strida.core.errors import ArgumentError, ModelError, ShapeError
from strida.nn.resizing import MODES, Filter, interpolate, take_indices
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import along, ints, specialised, tensor
from strida.tensor.tensor import Tensor

HALF = Fraction(1, 2)
LARGEST_DENOMINATOR = 2048  # Such fractions near 1 are further apart than float32's numbers.
ROUNDINGS = ("ceil", "floor", "round_prefer_ceil", "round_prefer_floor")
CROP = "tf_crop_and_resize"
TRANSFORMS = ("align_corners", "asymmetric", "half_pixel", "half_pixel_symmetric",
              "pytorch_half_pixel", CROP, "tf_half_pixel_for_nn")  # fmt: skip


class _Coordinates(NamedTuple):
    """The input coordinates of an axis's output elements, as an arithmetic progression."""

    first: Fraction
    step: Fraction
    length: int

    def _ratios(self, shift: Fraction | int = 0) -> tuple[Array, int]:
        """Numerators as Python's integers, which cannot overflow, and their one denominator."""
        first = self.first + shift
        denominator = math.lcm(first.denominator, self.step.denominator)
        indices = np.arange(self.length, dtype=object)
        return int(first * denominator) + indices * int(self.step * denominator), denominator

    def as_floats(self) -> Array:
        numerators, denominator = self._ratios()
        return (numerators / denominator).astype(np.float64)

    def nearest(self, rounding: str, size: int) -> Array:
        shift = {"round_prefer_ceil": HALF, "round_prefer_floor": -HALF}.get(rounding, 0)
        numerators, denominator = self._ratios(shift)
        if rounding in ("ceil", "round_prefer_floor"):
            numerators = numerators + denominator - 1
        indices: Array = (numerators // denominator).clip(0, size - 1).astype(np.int64)
        return indices


class _Axis(NamedTuple):
    old: int
    new: int
    scale: Fraction

    def coordinates(self, transform: str, region: Sequence[float] = (0, 1)) -> _Coordinates:
        if self.new < 0 or (self.new and not self.old):
            raise ShapeError(f"an axis of {self.old} elements cannot become one of {self.new}")
        if not self.new:
            return _Coordinates(Fraction(0), Fraction(1), 0)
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
            start, end = (_as_fraction(bound) * last for bound in region)
            first = start if self.new > 1 else (start + end) / 2
            step = (end - start) / max(self.new - 1, 1)
        return _Coordinates(first, step, self.new)


def _as_fraction(number: float) -> Fraction:
    """A short fraction that is the same float32, such as 3/10 for 0.3, or else the number."""
    if not math.isfinite(number):
        raise ArgumentError(f"scales and regions must be finite, but one is {number}")
    exact = Fraction(number)
    short = exact.limit_denominator(LARGEST_DENOMINATOR)
    return short if np.float32(short) == number else exact


def _axes(
    old: list[int], scales: Tensor | Sequence[float] | None, sizes: Tensor | None, policy: str
) -> list[_Axis]:
    shapes.one_of(policy, ("stretch", "not_larger", "not_smaller"), "keep_aspect_ratio_policy")
    if sizes is None or not sizes.size:
        if scales is None:
            raise ModelError("it needs either scales or sizes")
        factors = specialised(scales).astype(np.float32)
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
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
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
        return upsample(x, roi, mode=mode)  # The second input was the scales.
    shapes.one_of(transform := coordinate_transformation_mode, TRANSFORMS, "the transformation")
    shapes.one_of(nearest_mode, ROUNDINGS, "nearest_mode")
    chosen = shapes.as_axes(axes, x.ndim) if axes else range(x.ndim)
    found = _axes([x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    regions = [[0.0, 1.0]] * len(found)
    if transform == CROP:
        if roi is None or roi.size != 2 * len(found):
            raise ModelError(f"{CROP} needs a roi with a start and an end for each resized axis")
        regions = specialised(roi).reshape(2, -1).T.tolist()
    if transform != CROP and all(each.old == each.new for each in found):
        return x  # As in onnxruntime, even if the scales are not quite 1.
    coordinates, filters = {}, {}
    for axis, each, region in zip(chosen, found, regions, strict=True):
        if each.scale != 1 or region != [0, 1]:
            coordinates[axis] = each.coordinates(transform, region)
            stretch = max(float(1 / each.scale), 1) if antialias and each.new else 1
            filters[axis] = Filter(mode, cubic_coeff_a, stretch, bool(exclude_outside))
    y = _sampled(x, coordinates, filters, mode, dict.fromkeys(coordinates, nearest_mode))
    for axis in coordinates if transform == CROP else ():
        positions = coordinates[axis].as_floats()
        is_outside = tensor((positions < 0) | (positions > x.shape[axis] - 1))
        y = sd.where(along(is_outside, axis, x.ndim), tensor(extrapolation_value, x.dtype), y)
    return y


@operator("Upsample")
def upsample(
    x: Tensor, scales: Tensor | Sequence[float] | None, *, mode: str = "nearest"
) -> Tensor:
    found = dict(enumerate(_axes(list(x.shape), scales, None, "stretch")))
    if all(each.old == each.new for each in found.values()):
        return x
    changed = {axis: each for axis, each in found.items() if each.scale != 1}
    coordinates = {axis: each.coordinates("asymmetric") for axis, each in changed.items()}
    roundings = {axis: "floor" if each.scale > 1 else "ceil" for axis, each in changed.items()}
    return _sampled(x, coordinates, dict.fromkeys(coordinates, Filter(mode)), mode, roundings)


def _sampled(
    x: Tensor,
    coordinates: dict[int, _Coordinates],
    filters: dict[int, Filter],
    mode: str,
    roundings: dict[int, str],
) -> Tensor:
    shapes.one_of(mode, MODES, "mode")
    if mode == "nearest":
        return take_indices(
            x, {a: each.nearest(roundings[a], x.shape[a]) for a, each in coordinates.items()}
        )
    taps = {a: filters[a].taps(each.as_floats(), x.shape[a]) for a, each in coordinates.items()}
    return interpolate(x, taps)
