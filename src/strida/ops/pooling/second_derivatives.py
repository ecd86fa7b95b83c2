"""The gradients of the pooling gradients, for second derivatives.

dx is linear in dy: each tap gets a *weight* times its window's dy. Except for plain sums and means,
these rules copy out every window's taps, so they take memory in proportion to the window.
"""

import math
from collections.abc import Sequence

import numpy as np

from strida.core import dtypes, shapes
from strida.core.spec import Shape
from strida.core.window import Geometry
from strida.ops.derivatives import Gradients
from strida.ops.emitting import Operators, TensorLike, cast
from strida.ops.pooling.attributes import Pooling
from strida.ops.pooling.reference import PADDING, local_indices_of, taps_of


class _Windows:
    """Moves values between an array's shape and (planes, windows, taps)."""

    def __init__(self, f: Operators, geometry: Geometry) -> None:
        self.f, self.geometry, self.taps = f, geometry, taps_of(geometry)
        self.order = shapes.other_axes(geometry.axes, len(geometry.input_shape)) + geometry.axes

    def _flat(self, shape: Shape) -> Shape:
        extents = [shape[axis] for axis in self.order]
        pooled = len(self.geometry.axes)
        return math.prod(extents[:-pooled]), math.prod(extents[-pooled:])

    def planes(self, value: TensorLike) -> TensorLike:
        moved = self.f.permute_dims(value, axes=self.order)
        return self.f.reshape(moved, to=self._flat(value.shape))

    def unplaned(self, planes: TensorLike, shape: Shape) -> TensorLike:
        moved = self.f.reshape(planes, to=tuple(shape[axis] for axis in self.order))
        return self.f.permute_dims(moved, axes=shapes.inverse_order(self.order))

    def gathered(self, value: TensorLike) -> TensorLike:
        return self.f.gather(self.planes(value), np.maximum(self.taps, 0), key=(False, True))

    def scattered(self, shares: TensorLike) -> TensorLike:
        shape, elements = self.geometry.input_shape, np.maximum(self.taps, 0)
        planes = self.f.scatter_add(shares, elements, to=self._flat(shape), key=(False, True))
        return self.unplaned(planes, shape)


def gradient(
    name: str, f: Operators, incoming: TensorLike, xs: Sequence[TensorLike], pooling: Pooling
) -> Gradients:
    """`incoming` is the gradient of dx. `name` is the forward operator's."""
    if not pooling.gradient_reads_x and not pooling.local_argmax:
        pooled = f.apply(name, [incoming], pooling._replace(input_shape=None))
        return (*[None] * (len(xs) - 1), pooled)
    windows = _Windows(f, pooling.geometry(incoming.shape))
    taken, by_x = windows.gathered(incoming), None
    if pooling.local_argmax:
        argmax = windows.planes(xs[0])[..., None]
        weights = (argmax == local_indices_of(windows.geometry)) & (windows.taps >= 0)
    else:
        values, is_real = _real_taps(f, windows, xs[0], pooling)
        if pooling.sorts:
            is_median = (values == windows.planes(xs[2])[..., None]) | f.isnan(values)
            weights = _winners(f, cast(f, is_median, values.dtype), is_real, "first")
        else:
            weights = _weights(f, windows, values, is_real, pooling)
    along = f.sum(f.where(weights != 0, weights * taken, 0), axis=-1, keepdims=True)
    if pooling.reducer == "lp" and pooling.p not in (1, math.inf) and dtypes.is_float(xs[0].dtype):
        ratios, norms = _norm_ratios(f, values, pooling.p)
        bent = (ratios ** (pooling.p - 2) * taken - weights * along) * (pooling.p - 1) / norms
        is_curved = is_real if pooling.p == 2 else values != 0
        shares = f.where(is_curved, bent * windows.planes(xs[1])[..., None], 0)
        by_x = cast(f, windows.scattered(shares), xs[0].dtype)
    by_dy = cast(f, windows.unplaned(along, xs[1].shape), xs[1].dtype)
    return (by_x, by_dy, *[None] * (len(xs) - 2))


def _real_taps(
    f: Operators, windows: _Windows, x: TensorLike, pooling: Pooling
) -> tuple[TensorLike, TensorLike]:
    """The taps as floats, with zero for those that are padding or missing."""
    values, nodata = windows.gathered(x), pooling.nodata_in(x.dtype)
    is_real = f.broadcast_to(windows.taps >= 0, to=values.shape)
    if nodata is not None:
        is_real = is_real & ~(f.isnan(values) if math.isnan(nodata) else values == nodata)
    return f.where(is_real, cast(f, values, dtypes.inexact(values.dtype)), 0), is_real


def _winners(f: Operators, scores: TensorLike, is_real: TensorLike, ties: str) -> TensorLike:
    best = f.max(f.where(is_real, scores, -math.inf), axis=-1, keepdims=True)
    wins = is_real & ((scores == best) | f.isnan(scores))
    if ties == "first":
        return wins & (f.cumulative_sum(wins, axis=-1) == 1)
    return wins / f.maximum(f.sum(wins, axis=-1, keepdims=True), 1) if ties == "split" else wins


def _norm_ratios(f: Operators, values: TensorLike, p: float) -> tuple[TensorLike, TensorLike]:
    """Each magnitude over its window's norm, and the norms. Both are 1 in place of 0."""
    norms = f.sum(abs(values) ** p, axis=-1, keepdims=True) ** (1 / p)
    norms = f.where(norms == 0, 1, norms)
    return f.where(values == 0, 1, abs(values) / norms), norms


def _weights(
    f: Operators, windows: _Windows, values: TensorLike, is_real: TensorLike, pooling: Pooling
) -> TensorLike:
    if pooling.selects:
        return _winners(f, values if pooling.reducer == "max" else -values, is_real, pooling.ties)
    if pooling.reducer == "sum":
        return is_real
    if pooling.reducer == "avg":
        padding = (windows.taps == PADDING).sum(-1, keepdims=True) * pooling.count_include_pad
        return is_real / f.maximum(f.sum(is_real, axis=-1, keepdims=True) + padding, 1)
    if pooling.p == math.inf:
        return f.sign(values) * _winners(f, abs(values), is_real, "split")
    return f.sign(values) * _norm_ratios(f, values, pooling.p)[0] ** (pooling.p - 1)
