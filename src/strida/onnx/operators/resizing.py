"""Resize and Upsample. Positions are exact fractions, so rounding errors never settle a tie."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

import strida as sd
from strida.core import dtypes, shapes
from strida.core.dims import has_dims, larger
from strida.core.dims.expressions import apply
from strida.core.dims.substitution import specialised as fixed
from strida.core.dtypes import Array
from strida.core.errors import ArgumentError, ModelError, ShapeError
from strida.core.rounding import LARGEST_DENOMINATOR, short_fraction
from strida.functions.types import cast
from strida.nn.resizing import MODES, Filter, clamped, interpolate, take_indices
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import along, ints, numbers, specialised, tensor
from strida.tensor.tensor import Tensor

EXACT_IN_FLOAT32, EXACT_IN_FLOAT64 = 2**24, 2**53  # The whole numbers up to these.
ROUNDINGS = ("ceil", "floor", "round_prefer_ceil", "round_prefer_floor")
CROP = "tf_crop_and_resize"
TRANSFORMS = ("align_corners", "asymmetric", "half_pixel", "half_pixel_symmetric",
              "pytorch_half_pixel", CROP, "tf_half_pixel_for_nn")  # fmt: skip


class _Ratio(NamedTuple):
    """A fraction whose parts may be symbolic extents, which `Fraction` would specialise."""

    numerator: int
    denominator: int

    def is_below(self, other: "_Ratio") -> bool:
        return self.numerator * other.denominator < other.numerator * self.denominator


ONE = _Ratio(1, 1)


class _Coordinates(NamedTuple):
    """Output element j of an axis is at the input coordinate (first + j * step) / denominator."""

    first: int
    step: int
    denominator: int
    length: int

    def _is_short(self) -> bool:
        """Whether float64 holds all its integers. A region with a tiny bound can exceed that."""
        first, step = larger(self.first, -self.first), larger(self.step, -self.step)
        return first + step * self.length + self.denominator <= EXACT_IN_FLOAT64

    def _numerators(self) -> Tensor:
        return sd.arange(self.length) * self.step + self.first

    def _long_ratios(self) -> tuple[Array, int]:
        """The numerators and the denominator as Python's integers, which cannot overflow."""
        first, step, denominator, length = fixed(self)
        return np.arange(length, dtype=object) * step + first, denominator

    def as_floats(self) -> Tensor:
        if self._is_short():
            return cast(self._numerators(), dtypes.FLOAT64) / self.denominator
        return tensor(np.divide(*self._long_ratios()), dtypes.FLOAT64)

    def nearest(self, rounding: str, size: int) -> Tensor:
        # Each rounding is a floor after a shift, and twice the denominator makes a half whole.
        half = self.denominator
        shift = {"ceil": 2 * half - 1, "round_prefer_ceil": half, "round_prefer_floor": half - 1}
        first = 2 * self.first + shift.get(rounding, 0)
        shifted = _Coordinates(first, 2 * self.step, 2 * half, self.length)
        if shifted._is_short():
            return clamped(shifted._numerators() // shifted.denominator, size)
        return tensor(np.floor_divide(*shifted._long_ratios()).clip(0, int(size) - 1), dtypes.INT64)


class _Axis(NamedTuple):
    old: int
    new: int
    scale: _Ratio

    @property
    def is_scaled(self) -> bool:
        return self.scale.numerator != self.scale.denominator

    @property
    def stretch(self) -> float:
        """How much wider the filter is with antialiasing."""
        up, down = self.scale
        return down / up if self.new and up < down else 1

    def coordinates(self, transform: str, region: Sequence[float] = (0, 1)) -> _Coordinates:
        old, new, (up, down) = self
        if new < 0 or (not old and new):
            raise ShapeError(f"an axis of {old} elements cannot become one of {new}")
        if not new:
            return _Coordinates(0, 1, 1, 0)
        if transform == "align_corners":
            return _Coordinates(0, old - 1, larger(new - 1, 1), new)
        if transform == CROP:
            return self._cropped(*map(_as_fraction, region))
        first = down - up
        if transform == "asymmetric" or (transform == "pytorch_half_pixel" and new == 1):
            first = 0
        elif transform == "tf_half_pixel_for_nn":
            first = down
        elif transform == "half_pixel_symmetric":
            first += old * up - new * down
        return _Coordinates(first, 2 * down, 2 * up, new)

    def _cropped(self, start: Fraction, end: Fraction) -> _Coordinates:
        denominator, gaps = math.lcm(start.denominator, end.denominator), self.new - 1
        low, high = (int(bound * denominator) * (self.old - 1) for bound in (start, end))
        if not gaps:
            return _Coordinates(low + high, 0, 2 * denominator, 1)
        return _Coordinates(low * gaps, high - low, denominator * gaps, self.new)


def _as_fraction(number: float) -> Fraction:
    if not math.isfinite(number):
        raise ArgumentError(f"scales and regions must be finite, but one is {number}")
    return short_fraction(number)


def _scaled_axis(old: int, factor: float) -> _Axis:
    """The new length is the floor of a product in float32."""
    length = apply("float32", apply("float32", old) * factor)
    if has_dims(factor):  # Before opset 11, exporters divide the wanted size by the shape.
        scale = _Ratio(apply("numerator", factor), apply("denominator", factor))
        return _Axis(old, math.floor(length), scale)
    scale = _Ratio(*_as_fraction(factor).as_integer_ratio())
    up, down = factor.as_integer_ratio()
    if abs(up) <= LARGEST_DENOMINATOR and old * abs(up) <= EXACT_IN_FLOAT32:
        # Nothing is rounded, and later shape rules can see that 2 * n is twice n.
        return _Axis(old, old * up // down, scale)
    return _Axis(old, math.floor(length), scale)


def _axes(
    old: list[int], scales: Tensor | Sequence[float] | None, sizes: Tensor | None, policy: str
) -> list[_Axis]:
    shapes.one_of(policy, ("stretch", "not_larger", "not_smaller"), "keep_aspect_ratio_policy")
    if sizes is None or not sizes.size:
        if scales is None:
            raise ModelError("it needs either scales or sizes")
        factors = [apply("float32", factor) for factor in numbers(scales)]
        return [_scaled_axis(*pair) for pair in zip(old, factors, strict=True)]
    new = ints(sizes)
    ratios = [_Ratio(b, a) if a else ONE for a, b in zip(old, new, strict=True)]
    if policy == "stretch":
        return list(map(_Axis, old, new, ratios))
    ratio = ratios[0]
    for other in ratios[1:]:
        ratio = other if other.is_below(ratio) == (policy == "not_larger") else ratio
    up, down = ratio
    return [_Axis(size, (2 * size * up + down) // (2 * down), ratio) for size in old]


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
        if each.is_scaled or region != [0, 1]:
            coordinates[axis] = each.coordinates(transform, region)
            stretch = each.stretch if antialias else 1
            filters[axis] = Filter(mode, cubic_coeff_a, stretch, bool(exclude_outside))
    y = _sampled(x, coordinates, filters, mode, dict.fromkeys(coordinates, nearest_mode))
    for axis in coordinates if transform == CROP else ():
        positions = coordinates[axis].as_floats()
        is_outside = (positions < 0) | (positions > x.shape[axis] - 1)
        y = sd.where(along(is_outside, axis, x.ndim), tensor(extrapolation_value, x.dtype), y)
    return y


@operator("Upsample")
def upsample(
    x: Tensor, scales: Tensor | Sequence[float] | None, *, mode: str = "nearest"
) -> Tensor:
    found = dict(enumerate(_axes(list(x.shape), scales, None, "stretch")))
    if all(each.old == each.new for each in found.values()):
        return x
    changed = {axis: each for axis, each in found.items() if each.is_scaled}
    coordinates = {axis: each.coordinates("asymmetric") for axis, each in changed.items()}
    roundings = {
        axis: "ceil" if each.scale.is_below(ONE) else "floor" for axis, each in changed.items()
    }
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
