"""Resizing. Along each axis, a result is a weighted sum of a few gathered elements.

Indices and weights are tensors. NumPy works them out for concrete extents, so they are constants
of the graph. For symbolic extents the same lines are traced.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from strida.core import dtypes, shapes
from strida.core.dims import has_dims, is_surely_same, larger
from strida.core.dtypes import Array
from strida.core.errors import ArgumentError, ShapeError
from strida.core.layout import pooled_axes
from strida.core.pool_config import Sizes, per_axis, sizes
from strida.functions.arithmetic import clip, floor, maximum, minimum, round, where
from strida.functions.creation import arange, asarray
from strida.functions.indexing import take_along_axis
from strida.functions.reductions import argmax
from strida.functions.types import cast
from strida.nn.compiling import compiled
from strida.ops.attributes import GatherKey
from strida.tensor.dispatch import emit
from strida.tensor.symbolic import Symbolic
from strida.tensor.tensor import ArrayLike, Tensor, as_array, as_tensor

MODES = ("nearest", "linear", "cubic")
# With more taps than this, one gather of them all is better than a gather for each.
MOST_SEPARATE_TAPS = 4
CUBIC_A = -0.75  # The cubic kernel's parameter in PyTorch and ONNX.

T = TypeVar("T", Array, Tensor)


def cubic_near(distance: T, a: float) -> T:
    """Keys' cubic convolution kernel, at distances up to 1."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def cubic_far(distance: T, a: float) -> T:
    """The same kernel at distances from 1 to 2."""
    weight: T = a * (((distance - 5) * distance + 8) * distance - 4)
    return weight


class Filter(NamedTuple):
    mode: str  # linear or cubic.
    cubic_a: float = CUBIC_A
    stretch: float = 1.0  # Above 1 to smooth away what a smaller grid cannot hold.
    excludes_outside: bool = False  # Or else the edge is repeated.

    def taps(self, positions: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """The indices and their weights. Each tap has a dense row, which loads as vectors."""
        reach = math.ceil((1 if self.mode == "linear" else 2) * self.stretch)
        indices = cast(floor(positions), dtypes.INT64) + arange(1 - reach, reach + 1)[:, None]
        t, a = abs(indices - positions) / self.stretch, self.cubic_a
        if self.mode == "linear":
            weights = maximum(1 - t, 0)
        else:
            weights = where(t <= 1, cubic_near(t, a), where(t < 2, cubic_far(t, a), 0))
        if self.excludes_outside:
            weights = weights * ((indices >= 0) & (indices < size))
        totals = weights.sum(0)
        return clamped(indices, size), weights / where(totals == 0, 1, totals)


def clamped(indices: Tensor, size: int) -> Tensor:
    """Each as the nearest index of an axis of this size."""
    return minimum(maximum(indices, 0), size - 1)


def take_indices(x: Tensor, indices: Mapping[int, Tensor]) -> Tensor:
    """x at the given indices along each of some axes. Neighbouring axes share one gather."""
    axes = sorted(axis for axis in indices if not _is_identity(indices[axis], x.shape[axis]))
    while axes:
        run = [axes.pop(0)]
        while axes and axes[0] == run[-1] + 1:
            run.append(axes.pop(0))
        key = tuple(axis in run for axis in range(run[-1] + 1))
        grid = [indices[a].reshape([indices[a].size if a == b else 1 for b in run]) for a in run]
        x = emit("gather", [x, *grid], GatherKey(key))
    return x


def _is_identity(indices: Tensor, size: int) -> bool:
    if isinstance(indices, Symbolic) or has_dims(size):
        return False
    return np.array_equal(as_array(indices), np.arange(size))


def interpolate(x: Tensor, taps: Mapping[int, tuple[Tensor, Tensor]]) -> Tensor:
    """Integers are rounded to the nearest that their type holds."""
    is_exact_in_float32 = dtypes.is_half(x.dtype) or x.dtype.itemsize <= 2
    result = cast(x, dtypes.FLOAT32 if is_exact_in_float32 else dtypes.inexact(x.dtype))
    for axis in _by_growth(x.shape, {axis: taps[axis][0].shape[1] for axis in sorted(taps)}):
        result = _weighted_sum(result, axis, *taps[axis])
    if x.dtype.kind in "iu":
        result = clip(round(result), float(np.iinfo(x.dtype).min), float(np.iinfo(x.dtype).max))
    return cast(result, x.dtype)


def _by_growth(old: Sequence[int], new: Mapping[int, int]) -> list[int]:
    """The axes that grow least come first, which keeps the intermediate results small.

    Only a factor of two counts, or the order would change with every rounding of an extent.
    """
    remaining, order = list(new), []
    while remaining:
        first = remaining[0]
        for axis in remaining[1:]:
            if 2 * new[axis] * larger(old[first], 1) <= new[first] * larger(old[axis], 1):
                first = axis
        remaining.remove(first)
        order.append(first)
    return order


def _weighted_sum(x: Tensor, axis: int, indices: Tensor, weights: Tensor) -> Tensor:
    def factors(part: Tensor) -> Tensor:
        column = part.reshape(*part.shape, *[1] * (x.ndim - axis - 1))
        return column if isinstance(column, Symbolic) else asarray(column, device=x._peer_device)

    # A tap without weight must not bring in a NaN that the result does not depend on.
    heaviest = take_along_axis(indices, argmax(weights, axis=0, keepdims=True), axis=0)
    indices, weights = where(weights == 0, heaviest, indices), cast(weights, x.dtype)
    if (count := indices.shape[0]) > MOST_SEPARATE_TAPS:
        indices, weights = asarray(indices.T, order="C"), asarray(weights.T, order="C")
        every: Tensor = emit("gather", [x, indices], GatherKey((False,) * axis + (True,)))
        return (every * factors(weights)).sum(axis + 1)
    first, *others = (
        take_indices(x, {axis: indices[tap]}) * factors(weights[tap]) for tap in range(count)
    )
    return sum(others, first)


@compiled("x")
def resize(
    x: ArrayLike,
    size: Sizes | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    layout: str | None = None,
) -> Tensor:
    """The spatial axes at another size, or `scale` times as large, as PyTorch's `interpolate`."""
    x = as_tensor(x)
    shapes.one_of(mode, MODES, "mode")
    axes = pooled_axes(x.shape, layout)
    old = [x.shape[axis] for axis in axes]
    new, steps = _grid(old, size, scale)
    if size is None and mode != "cubic" and not antialias:
        # PyTorch then leaves an axis alone if it keeps its size.
        steps = [1 if a == b else step for a, b, step in zip(old, new, steps, strict=True)]
    if mode == "nearest":
        indices = {
            axis: clamped(cast(floor(arange(n, dtype="f4") * step), dtypes.INT64), x.shape[axis])
            for axis, n, step in zip(axes, new, steps, strict=True)
            if not is_surely_same(n, x.shape[axis])
        }
        return take_indices(x, indices)
    taps = {}
    for axis, before, after, step in zip(axes, old, new, steps, strict=True):
        step = (before - 1) / larger(after - 1, 1) if align_corners else step
        positions = arange(after, dtype="f8") * step + (0 if align_corners else (step - 1) / 2)
        smoothing = Filter(mode, -0.5, max(step, 1), True) if antialias else Filter(mode)
        taps[axis] = smoothing.taps(positions, before)
    return interpolate(x, taps)


def _grid(
    old: list[int], size: Sizes | None, scale: float | Sequence[float] | None
) -> tuple[list[int], list[float]]:
    """The new extents, and how many input elements one output element spans."""
    if (size is None) == (scale is None):
        raise ArgumentError("give either size or scale")
    if size is not None:
        new = list(per_axis(sizes(size, "size"), len(old), "size"))
        steps = [before / after for before, after in zip(old, new, strict=True)]
    else:
        given = scale if isinstance(scale, tuple | list) else [scale] * len(old)
        factors = [dtypes.as_number(each, "scale") for each in given]
        if len(factors) != len(old) or not all(0 < each < math.inf for each in factors):
            raise ArgumentError(
                f"scale needs a positive number for each of {len(old)} axes, not {scale}"
            )
        new = [math.floor(before * each) for before, each in zip(old, factors, strict=True)]
        steps = [1 / each for each in factors]
    if 0 in old or 0 in new:
        raise ShapeError(f"extents {tuple(old)} cannot become {tuple(new)}: each needs an element")
    return new, steps
