"""Filters: a window at every element, over borders that continue the array.

Unlike pooling's padding, a border has values, so every window is whole and the result has the
input's shape.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from strida.core import dtypes, shapes
from strida.core.dtypes import Array, DType, Number
from strida.core.errors import ArgumentError, ShapeError, TracingError
from strida.core.spec import Shape, Spec
from strida.ops.attributes import BasicIndex
from strida.ops.derivatives import Derivative
from strida.ops.emitting import Operators, TensorLike, cast
from strida.ops.registry import Operator, add

# How an axis a b c d continues: d c b a, a a a a, c d c b, a b c d, or with a given value.
MODES = ("reflect", "nearest", "mirror", "wrap", "constant")
REDUCERS = ("max", "min", "rank", "sum", "mean")


class Window(NamedTuple):
    shape: Shape  # With an extent for each of the array's axes.
    before: Shape  # How many of its elements lie before the result's own.
    footprint: tuple[bool, ...] | None = None  # Those that are taps, in row-major order, or all.
    # One for each tap. A sum multiplies by them, and a maximum or minimum adds them.
    weights: tuple[float, ...] | None = None

    @property
    def mask(self) -> Array:
        if self.footprint is None:
            return np.ones(self.shape, bool)
        return np.reshape(self.footprint, self.shape)

    @property
    def taps(self) -> int:
        return math.prod(self.shape) if self.footprint is None else sum(self.footprint)


class Filtering(NamedTuple):
    """Several windows are the passes of a separable filter, and lie along different axes.

    The array is continued once, for all of them. Integers are truncated after each pass.
    """

    reducer: str
    windows: tuple[Window, ...]
    modes: tuple[str, ...]  # One for each axis.
    cval: Number
    dtype: DType  # Of the result.
    rank: int = 0

    @property
    def is_linear(self) -> bool:
        return self.reducer in ("sum", "mean")

    @property
    def selects(self) -> bool:
        """Whether each result is one of the window's elements."""
        return not self.is_linear and self.windows[0].weights is None

    @property
    def margins(self) -> list[tuple[int, int]]:
        """For each axis, how far the windows reach before and after an element."""
        reaches = [
            [(b, n - 1 - b) for n, b in zip(w.shape, w.before, strict=True)] for w in self.windows
        ]
        return [(sum(b for b, _ in x), sum(a for _, a in x)) for x in zip(*reaches, strict=True)]


def border_indices(size: int, before: int, after: int, mode: str) -> Array:
    """The element at each place of a continued axis, for any mode but "constant"."""
    places = np.arange(-before, size + after)
    if mode == "nearest":
        return places.clip(0, size - 1)
    period = {"wrap": size, "reflect": 2 * size, "mirror": max(2 * size - 2, 1)}[mode]
    places %= period
    return np.where(places < size, places, period - places - (mode == "reflect"))


def _infer(inputs: Sequence[Spec], filtering: Filtering) -> tuple[Spec, ...]:
    (x,) = inputs
    dtypes.require(x.dtype, dtypes.ORDERED, "input")
    shapes.one_of(filtering.reducer, REDUCERS, "reducer")
    if not x.ndim or len(filtering.modes) != x.ndim or not set(filtering.modes) <= set(MODES):
        raise ArgumentError(f"the modes {filtering.modes} do not suit the shape {x.shape}")
    if not filtering.windows or (filtering.reducer == "rank" and len(filtering.windows) > 1):
        raise ArgumentError(f"a {filtering.reducer} cannot have {len(filtering.windows)} windows")
    for window in filtering.windows:
        _check_window(window, x.ndim, filtering)
    dtypes.require(
        filtering.dtype, (x.dtype.name,) if filtering.selects else dtypes.NUMBERS, "output"
    )
    if filtering.selects:
        dtypes.held_as(filtering.cval, x.dtype, "cval")
    return (Spec(x.shape, filtering.dtype),)


def _check_window(window: Window, rank: int, filtering: Filtering) -> None:
    is_placed = len(window.shape) == len(window.before) == rank and all(
        0 <= before < size for size, before in zip(window.shape, window.before, strict=False)
    )
    is_whole = window.footprint is None or len(window.footprint) == math.prod(window.shape)
    is_weighted = window.weights is not None
    needs_weights = {"sum": True, "mean": False, "rank": False}.get(filtering.reducer)
    is_alike = is_weighted == (not filtering.selects if needs_weights is None else needs_weights)
    if not (is_placed and is_whole and is_alike and 0 <= filtering.rank < window.taps):
        raise ShapeError(
            f"the window of shape {window.shape} does not suit the {filtering.reducer}"
        )
    if window.weights is not None and len(window.weights) != window.taps:
        raise ShapeError(f"{len(window.weights)} weights do not suit {window.taps} taps")


def _tap_keys(shape: Shape, window: Window) -> Iterator[tuple[slice, ...]]:
    """For each tap, the part of a continued array that it reads."""
    for corner in np.argwhere(window.mask).tolist():
        ends = zip(corner, shape, window.shape, strict=True)
        yield tuple(slice(start, start + size - extent + 1) for start, size, extent in ends)


@np.errstate(all="ignore")
def _reference(inputs: Sequence[Array], filtering: Filtering) -> tuple[Array, ...]:
    (x,) = inputs
    if not x.size:
        return (np.empty(x.shape, filtering.dtype),)
    values = x if filtering.selects and not dtypes.is_float(x.dtype) else x.astype(np.float64)
    cval = np.array(filtering.cval).astype(x.dtype) if filtering.selects else filtering.cval
    for axis, (margins, mode) in enumerate(zip(filtering.margins, filtering.modes, strict=True)):
        if mode == "constant":
            widths = [margins if n == axis else (0, 0) for n in range(x.ndim)]
            values = np.pad(values, widths, constant_values=cval)
        else:
            values = values.take(border_indices(x.shape[axis], *margins, mode), axis)
    truncates = not (filtering.selects or dtypes.is_float(filtering.dtype))
    for window in filtering.windows:
        values = values.astype(np.float64) if truncates else values
        taps = np.stack([values[key] for key in _tap_keys(values.shape, window)], axis=-1)
        values = _reduced(taps, window, filtering)
        values = _truncated(values, filtering.dtype) if truncates else values
    return (values.astype(filtering.dtype),)


def _reduced(taps: Array, window: Window, filtering: Filtering) -> Array:
    if filtering.is_linear:
        return np.asarray(
            taps.mean(-1) if window.weights is None else (taps * window.weights).sum(-1)
        )
    if filtering.reducer == "rank":
        ordered = np.sort(taps)  # A NaN comes last.
        return np.where(
            ordered[..., -1] != ordered[..., -1], ordered[..., -1], ordered[..., filtering.rank]
        )
    taps = taps if window.weights is None else taps + window.weights
    return np.asarray(taps.max(-1) if filtering.reducer == "max" else taps.min(-1))


def _truncated(values: Array, dtype: DType) -> Array:
    """Toward zero. A value outside the type's range wraps."""
    is_high = (values >= 2**63) & (dtype == np.uint64)
    whole = np.where(is_high, values - 2**64, values).astype(np.int64)
    return whole.astype(dtype)


def continued(
    f: Operators,
    x: TensorLike,
    axis: int,
    margins: Sequence[int],
    mode: str,
    cvals: Sequence[Number],
) -> TensorLike:
    """With a border before and after one axis. Each side has its own constant."""
    parts, size = [x], x.shape[axis]
    for place, width in ((0, margins[0]), (2, margins[1])):
        if width and mode == "constant":
            # The zeros come from x, so that they are on its device.
            nothing, shape = shapes.along(axis, slice(0)), shapes.with_extent(x.shape, axis, width)
            zeros = f.embed(x[nothing], to=shape, view="index", view_attributes=BasicIndex(nothing))
            value = np.array(cvals[bool(place)]).astype(x.dtype)[()]
            parts.insert(place, f.where(True, value, zeros))
        elif width:
            every = border_indices(int(size), width * (not place), width * bool(place), mode)
            indices = every[-width:] if place else every[:width]
            parts.insert(place, f.gather(x, indices, key=(*[False] * axis, True)))
    return f.concat(*parts, axis=axis) if len(parts) > 1 else x


def _folded(
    f: Operators, dy: TensorLike, axis: int, margins: Sequence[int], mode: str
) -> TensorLike:
    """The transpose of `continued`: a border's gradient goes to the elements that it repeats."""
    before, size = margins[0], int(dy.shape[axis]) - sum(margins)
    dx = dy[shapes.along(axis, slice(before, before + size))]
    if mode == "constant" or not any(margins):
        return dx
    key = (*[False] * axis, True)
    places = np.r_[:before, before + size : size + sum(margins)]
    sources = border_indices(size, before, margins[1], mode)[places]
    return dx + f.scatter_add(f.gather(dy, places, key=key), sources, to=dx.shape, key=key)


def _linear_gradient(f: Operators, dy: TensorLike, filtering: Filtering) -> TensorLike:
    """The mirrored filter, over the continued array's whole extent."""

    def mirrored(window: Window) -> Window:
        before = tuple(n - 1 - b for n, b in zip(window.shape, window.before, strict=True))
        footprint, weights = (each and each[::-1] for each in (window.footprint, window.weights))
        return Window(window.shape, before, footprint, weights)  # type: ignore[arg-type]

    for axis, margins in enumerate(filtering.margins):
        dy = continued(f, dy, axis, margins, "constant", (0, 0))
    windows, modes = tuple(map(mirrored, filtering.windows)), ("constant",) * dy.ndim
    return f.apply("filter", [dy], Filtering(filtering.reducer, windows, modes, 0, dy.dtype))


def _extreme_gradient(
    f: Operators, dy: TensorLike, x: TensorLike, filtering: Filtering
) -> TensorLike:
    """Each window's gradient goes to the first tap that holds its extreme."""
    x = cast(f, x, dy.dtype)
    for axis, (margins, mode) in enumerate(zip(filtering.margins, filtering.modes, strict=True)):
        x = continued(f, x, axis, margins, mode, [filtering.cval] * 2)
    passes, pick = [], f.maximum if filtering.reducer == "max" else f.minimum
    for window in filtering.windows:
        keys = list(_tap_keys(x.shape, window))
        taps = [x[key] for key in keys]
        if window.weights is not None:
            taps = [tap + weight for tap, weight in zip(taps, window.weights, strict=True)]
        shape, x = x.shape, functools.reduce(pick, taps)
        passes.append((shape, keys, taps, x))
    for shape, keys, taps, y in reversed(passes):
        shares = []
        for tap in taps:
            wins = (tap == y) | f.isnan(tap)
            shares.append(f.where(wins, dy, 0))
            dy = f.where(wins, 0, dy)
        dy = f.add_slices(*shares, to=shape, keys=tuple(keys))
    return dy


def _gradient(f: Operators, dy: TensorLike, x: TensorLike, filtering: Filtering) -> TensorLike:
    if filtering.reducer == "rank":
        raise TracingError("a rank filter has no gradient; median_pool has one")
    dx = (
        _linear_gradient(f, dy, filtering)
        if filtering.is_linear
        else _extreme_gradient(f, dy, x, filtering)
    )
    for axis, (margins, mode) in enumerate(zip(filtering.margins, filtering.modes, strict=True)):
        dx = _folded(f, dx, axis, margins, mode)
    return dx


# fmt: off
add(Operator("filter", "An extreme, a rank or a weighted sum of the window at each element",
             _infer, _reference, [Derivative("x attributes", _gradient)], record=Filtering))
# fmt: on
