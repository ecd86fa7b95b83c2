"""Pooling in plain NumPy: slow, and meant to be obviously right.

Every window's taps are copied out along a last axis, in row-major order, and reduced there.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from strida.core import dtypes
from strida.core.dtypes import Array
from strida.core.spec import Shape
from strida.core.window import Geometry, Windows
from strida.ops.pooling.attributes import Pooling, position_of_dy

PADDING = -1
ABSENT = -2  # Ceil-mode overhang, or the filler after a short adaptive bin.


def to_planes(array: Array, axes: tuple[int, ...]) -> Array:
    """The array as a matrix with one row for each sample's channel."""
    moved = np.moveaxis(array, axes, range(-len(axes), 0))
    elements = math.prod(array.shape[axis] for axis in axes)
    return moved.reshape(math.prod(moved.shape[: -len(axes)]), elements)


def from_planes(planes: Array, shape: Shape, axes: tuple[int, ...]) -> Array:
    others = [size for axis, size in enumerate(shape) if axis not in axes]
    moved = planes.reshape(others + [shape[axis] for axis in axes])
    return np.moveaxis(moved, range(-len(axes), 0), axes)


def _axis_taps(windows: Windows) -> Array:
    table = np.full((windows.outputs, windows.window), ABSENT)
    for output in range(windows.outputs):
        for tap, element in enumerate(windows.taps(output)):
            if element < windows.size + windows.after:
                table[output, tap] = element if 0 <= element < windows.size else PADDING
    return table


def taps_of(geometry: Geometry) -> Array:
    """For each window and tap, the element's index in its plane, or PADDING or ABSENT."""
    table = np.zeros((1, 1), np.int64)
    for windows in geometry.windows:
        outer, inner = table[:, None, :, None], _axis_taps(windows)[None, :, None, :]
        worse = np.minimum(outer, inner)
        table = np.where(worse < 0, worse, outer * windows.size + inner)
        table = table.reshape(table.shape[0] * table.shape[1], -1)
    return table


def local_indices_of(geometry: Geometry) -> Array:
    """For each window and real tap, the local argmax that would name that element."""
    sizes = [windows.size for windows in geometry.windows]
    indices = np.zeros((), np.int64)
    elements = np.unravel_index(np.maximum(taps_of(geometry), 0), sizes)
    for coordinates, windows in zip(elements, geometry.windows, strict=True):
        indices = indices * windows.extent + coordinates
    return indices.astype(np.uint8)


class _Gathered:
    """The taps of every window of every plane, as arrays of (planes, windows, taps)."""

    def __init__(self, x: Array, pooling: Pooling) -> None:
        self.geometry = pooling.geometry(x.shape)
        self.taps = taps_of(self.geometry)
        self.nodata = pooling.nodata_in(x.dtype)
        self.planes = to_planes(x, self.geometry.axes)
        self.values = _widened(self.planes)[:, np.maximum(self.taps, 0)]
        self.valid = np.broadcast_to(self.taps >= 0, self.values.shape)
        if self.nodata is not None:
            missing = (
                np.isnan(self.values) if math.isnan(self.nodata) else self.values == self.nodata
            )
            self.valid = self.valid & ~missing
        self.zeroed = np.where(self.valid, self.values, 0)
        self.divisor = self.valid.sum(axis=-1)
        if pooling.count_include_pad:
            self.divisor += (self.taps == PADDING).sum(axis=-1)
        self.divisor = np.maximum(self.divisor, 1)

    def equal_to(self, extreme: Array) -> Array:
        """The valid taps that hold their window's extreme. A NaN is always the extreme."""
        same: Array = (self.values == extreme[..., None]) | (self.values != self.values)
        return same & self.valid

    def extreme(self, reducer: str) -> Array:
        some_valid = np.take_along_axis(self.values, self.valid.argmax(-1)[..., None], -1)
        filled = np.where(self.valid, self.values, some_valid)
        return np.asarray(filled.max(axis=-1) if reducer == "max" else filled.min(axis=-1))

    def by_sorting(self, reducer: str) -> Array:
        """The lower middle value, or the smallest of the most frequent. Any NaN wins."""
        order = np.lexsort((self.values, ~self.valid))
        values, count = (
            np.take_along_axis(self.values, order, -1),
            self.valid.sum(-1, keepdims=True),
        )
        place, taps = np.maximum(count - 1, 0) // 2, np.arange(values.shape[-1])
        if reducer == "mode":
            starts_run = (values != np.roll(values, 1, -1)) | (taps == 0)
            lengths = taps + 1 - np.maximum.accumulate(np.where(starts_run, taps, 0), axis=-1)
            place = np.where(taps < count, lengths, 0).argmax(-1, keepdims=True)
        picked, largest = np.take_along_axis(values, place, -1)[..., 0], self.extreme("max")
        return np.where(largest != largest, largest, picked)

    def norm(self, p: float) -> Array:
        magnitudes = np.abs(self.zeroed.astype(np.float64))
        largest: Array = magnitudes.max(axis=-1)
        if p == math.inf:
            return largest
        scale = np.where(np.isfinite(largest) & (largest > 0), largest, 1.0)
        return np.asarray(scale * ((magnitudes / scale[..., None]) ** p).sum(axis=-1) ** (1 / p))


def _widened(array: Array) -> Array:
    return array.astype(np.float64) if dtypes.is_float(array.dtype) else array


def _exact_mean(zeroed: Array, divisor: Array) -> Array:
    """Python's integers never overflow; halves go to even."""
    total, count = zeroed.astype(object).sum(axis=-1), divisor.astype(object)
    quotient, twice_remainder = total // count, total % count * 2
    round_up = (twice_remainder > count) | ((twice_remainder == count) & (quotient % 2 == 1))
    return np.asarray(np.where(round_up, quotient + 1, quotient))


def _reduce(windows: _Gathered, pooling: Pooling, dtype: dtypes.DType) -> Array:
    if pooling.selects:
        return windows.extreme(pooling.reducer)
    if pooling.sorts:
        return windows.by_sorting(pooling.reducer)
    if pooling.reducer == "lp":
        return windows.norm(pooling.p)
    if pooling.reducer == "sum":
        return np.asarray(windows.zeroed.sum(axis=-1))
    if dtypes.is_float(dtype):
        return np.asarray(windows.zeroed.sum(axis=-1) / windows.divisor)
    return _exact_mean(windows.zeroed, windows.divisor)


def _move_off(nodata: dtypes.Number, means: Array, windows: _Gathered) -> None:
    """Replace each mean that equals `nodata` with the nearest other value, the larger of two."""
    total = windows.zeroed.astype(object).sum(axis=-1)
    is_below = total < windows.divisor.astype(object) * nodata
    below, above = dtypes.neighbours(nodata, means.dtype)
    is_hit = _widened(means) == nodata
    means[is_hit & is_below], means[is_hit & ~is_below] = below, above


@np.errstate(all="ignore")
def forward(inputs: Sequence[Array], pooling: Pooling) -> tuple[Array, ...]:
    (x,) = inputs
    windows = _Gathered(x, pooling)
    reduced = _reduce(windows, pooling, x.dtype)
    results = [reduced.astype(pooling.result_type(x.dtype))]
    empty = ~windows.valid.any(axis=-1)
    if windows.nodata is not None:
        if pooling.avoids_nodata(x.dtype):
            _move_off(windows.nodata, results[0], windows)
        results[0][empty] = windows.nodata
    if pooling.return_indices:
        first = windows.equal_to(reduced).argmax(axis=-1)
        table = local_indices_of(windows.geometry) if pooling.local_argmax else windows.taps
        picked = table[np.arange(len(table)), first]
        results.append(picked if pooling.local_argmax else np.where(empty, -1, picked))
    geometry = windows.geometry
    return tuple(from_planes(result, geometry.output_shape, geometry.axes) for result in results)


def _share_among(winners: Array, dy: Array, ties: str) -> Array:
    if ties == "first":
        winners = winners & (winners.cumsum(axis=-1) == 1)
    if ties == "split":
        dy = dy / np.maximum(winners.sum(axis=-1, keepdims=True), 1)
    return np.where(winners, dy, 0.0)


def _norm_shares(windows: _Gathered, dy: Array, p: float) -> Array:
    values = windows.zeroed.astype(np.float64)
    norm = windows.norm(p)[..., None]
    if p == math.inf:
        winners = windows.valid & ((np.abs(values) == norm) | np.isnan(values))
        shares = _share_among(winners, dy, "split")
    else:
        shares = dy * (np.abs(values) / norm) ** (p - 1)
    return np.where(values == 0, 0.0, np.where(values < 0, -shares, shares))


def _shares(windows: _Gathered, dy: Array, y: Array | None, pooling: Pooling) -> Array:
    """What each tap receives of its window's gradient."""
    if pooling.sorts:
        return _share_among(windows.equal_to(windows.by_sorting("median")), dy, "first")
    if pooling.selects:
        extreme = windows.extreme(pooling.reducer) if y is None else y
        return _share_among(windows.equal_to(extreme), dy, pooling.ties)
    if pooling.reducer == "lp":
        return _norm_shares(windows, dy, pooling.p)
    if pooling.reducer == "avg":
        dy = dy / windows.divisor[..., None]
    return np.where(windows.valid, dy, 0.0)


@np.errstate(all="ignore")
def backward(inputs: Sequence[Array], pooling: Pooling) -> tuple[Array, ...]:
    dy = inputs[position_of_dy(len(inputs))]
    x = (
        inputs[0]
        if len(inputs) > 1 and not pooling.local_argmax
        else np.zeros(pooling.input_shape or (), dy.dtype)
    )
    windows = _Gathered(x, pooling)
    axes = windows.geometry.axes
    y = _widened(to_planes(inputs[2], axes)) if len(inputs) > 2 else None
    incoming = _widened(to_planes(dy, axes))[..., None]
    if pooling.local_argmax:
        is_argmax = to_planes(inputs[0], axes)[..., None] == local_indices_of(windows.geometry)
        shares = np.where(is_argmax, incoming, 0.0)
    else:
        shares = _shares(windows, incoming, y, pooling)
    dx = np.zeros(windows.planes.shape)
    for window, tap in itertools.product(*map(range, windows.taps.shape)):
        if windows.taps[window, tap] >= 0:
            dx[:, windows.taps[window, tap]] += shares[:, window, tap]
    return (from_planes(dx.astype(dy.dtype), x.shape, axes),)
