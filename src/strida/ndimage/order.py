"""Filters that pick an element by its order: extremes, medians and other ranks."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from strida.core.errors import ArgumentError, DTypeError
from strida.core.shapes import with_extent
from strida.core.spec import Shape
from strida.ndimage.arguments import (
    Axes,
    FilterError,
    Ints,
    Modes,
    array_for,
    chosen_axes,
    for_each,
    modes_of,
    number_of,
    numbers_for,
    one_axis,
    window_of,
)
from strida.ndimage.running import converted, filtered, own_type, public, refuse_complex, selected
from strida.ops.filtering import Filtering, Window

__all__ = [
    "maximum_filter", "maximum_filter1d", "median_filter", "minimum_filter", "minimum_filter1d",
    "percentile_filter", "rank_filter",
]  # fmt: skip


def sizes_of(size: Ints | None, footprint: Any, axes: Shape) -> tuple[list[int], Any]:
    """The window's sizes, and its footprint as an array or None."""
    if footprint is None:
        if size is None:
            raise FilterError("no footprint or size is given")
        return numbers_for(size, axes, "size"), None
    if size is not None:
        warnings.warn("ignoring size because footprint is set", UserWarning, stacklevel=5)
    footprint = array_for(footprint, bool, axes, "footprint")
    return list(footprint.shape), footprint


def flat_window(sizes: list[int], footprint: Any, origin: Ints, axes: Shape, ndim: int) -> Window:
    """The window of SciPy's maximum and minimum filters.

    Unlike its other filters, they take a rectangle's sizes in the order of `axes`, and take no
    notice of an axis whose size is below 2.
    """
    if footprint is not None and not footprint.any():
        raise ArgumentError("an all-zero footprint is not supported")
    if footprint is not None and not footprint.all():
        return window_of(sizes, origin, axes, ndim, footprint)
    shape, before = [1] * ndim, [0] * ndim
    for size, shift, axis in zip(sizes, for_each(origin, axes, "origin"), axes, strict=True):
        if size > 1:
            line = window_of([int(size)], shift, (axis,), ndim)
            shape[axis], before[axis] = line.shape[axis], line.before[axis]
    return Window(tuple(shape), tuple(before))


def _line_of(rectangle: Window, axis: int) -> Window:
    ndim = len(rectangle.shape)
    return Window(
        with_extent((1,) * ndim, axis, rectangle.shape[axis]),
        with_extent((0,) * ndim, axis, rectangle.before[axis]),
    )


def extreme(
    reducer: str, x: Any, window: Window, output: Any, mode: Modes, cval: float, axes: Shape
) -> Any:
    """A whole rectangle is separable."""
    refuse_complex(x.dtype)
    is_separable = window.footprint is None
    lines = [_line_of(window, axis) for axis in axes if window.shape[axis] > 1]
    modes = modes_of(mode, axes, x.ndim, is_separable)
    result = selected(x, reducer, lines if is_separable else [window], modes, cval)
    return converted(result, output or own_type(x))


def with_heights(
    reducer: str, x: Any, heights: Any, footprint: Any, output: Any, mode: Modes, cval: float,
    origin: Ints, axes: Shape,
) -> Any:  # fmt: skip
    """The extreme of the elements plus the heights of a structuring element."""
    refuse_complex(x.dtype, output)
    window = window_of(heights.shape, origin, axes, x.ndim, footprint, heights)
    modes, cval = modes_of(mode, axes, x.ndim, False), number_of(cval, "cval")
    return filtered(x, Filtering(reducer, (window,), modes, cval, output or own_type(x)))


def _along(
    reducer: str, x: Any, size: int, axis: int, output: Any, mode: str, cval: float, origin: int
) -> Any:
    axes = (one_axis(axis, x.ndim),)
    return extreme(reducer, x, window_of([size], origin, axes, x.ndim), output, mode, cval, axes)


def _ranked(
    rank_among: Callable[[int], int], x: Any, size: Ints | None, footprint: Any, output: Any,
    mode: Modes, cval: float, origin: Ints, axes: Axes,
) -> Any:  # fmt: skip
    refuse_complex(x.dtype)
    sizes, footprint = sizes_of(size, footprint, axes := chosen_axes(axes, x.ndim))
    window = window_of(sizes, origin, axes, x.ndim, footprint)
    if not -window.taps <= (rank := rank_among(window.taps)) < window.taps:
        raise FilterError(f"rank {rank} is not within a footprint of {window.taps} elements")
    if (rank := rank % window.taps) in (0, window.taps - 1):
        return extreme("max" if rank else "min", x, window, output, mode, cval, axes)
    result = selected(x, "rank", [window], modes_of(mode, axes, x.ndim, False), cval, rank)
    return converted(result, output or own_type(x))


# fmt: off
@public
def maximum_filter(input: Any, size: Ints | None = None, footprint: Any = None, output: Any = None,
                   mode: Modes = "reflect", cval: float = 0.0, origin: Ints = 0, *,
                   axes: Axes = None) -> Any:
    """The largest element of each window."""
    axes = chosen_axes(axes, input.ndim)
    window = flat_window(*sizes_of(size, footprint, axes), origin, axes, input.ndim)
    return extreme("max", input, window, output, mode, cval, axes)


@public
def minimum_filter(input: Any, size: Ints | None = None, footprint: Any = None, output: Any = None,
                   mode: Modes = "reflect", cval: float = 0.0, origin: Ints = 0, *,
                   axes: Axes = None) -> Any:
    """The smallest element of each window."""
    axes = chosen_axes(axes, input.ndim)
    window = flat_window(*sizes_of(size, footprint, axes), origin, axes, input.ndim)
    return extreme("min", input, window, output, mode, cval, axes)


@public
def maximum_filter1d(input: Any, size: int, axis: int = -1, output: Any = None,
                     mode: str = "reflect", cval: float = 0.0, origin: int = 0) -> Any:
    """The largest element of each window along one axis."""
    return _along("max", input, size, axis, output, mode, cval, origin)


@public
def minimum_filter1d(input: Any, size: int, axis: int = -1, output: Any = None,
                     mode: str = "reflect", cval: float = 0.0, origin: int = 0) -> Any:
    """The smallest element of each window along one axis."""
    return _along("min", input, size, axis, output, mode, cval, origin)


@public
def median_filter(input: Any, size: Ints | None = None, footprint: Any = None, output: Any = None,
                  mode: str = "reflect", cval: float = 0.0, origin: Ints = 0, *,
                  axes: Axes = None) -> Any:
    """The middle element of each window, or the upper of two."""
    return _ranked(lambda taps: taps // 2, input, size, footprint, output, mode, cval, origin, axes)


@public
def rank_filter(input: Any, rank: int, size: Ints | None = None, footprint: Any = None,
                output: Any = None, mode: str = "reflect", cval: float = 0.0, origin: Ints = 0, *,
                axes: Axes = None) -> Any:
    """The element of each window that has `rank` others below it. -1 is the largest."""
    if not isinstance(rank, int | np.integer):
        raise DTypeError(f"rank must be an int, not {rank!r}")
    return _ranked(lambda _: int(rank), input, size, footprint, output, mode, cval, origin, axes)


@public
def percentile_filter(input: Any, percentile: float, size: Ints | None = None,
                      footprint: Any = None, output: Any = None, mode: str = "reflect",
                      cval: float = 0.0, origin: Ints = 0, *, axes: Axes = None) -> Any:
    """The element at this percentile of each window. A negative one counts from 100."""
    if not -100 <= number_of(percentile, "percentile") <= 100:
        raise FilterError(f"invalid percentile: {percentile} is not from -100 to 100")
    share = percentile + 100.0 * (percentile < 0)
    return _ranked(lambda taps: min(int(taps * share / 100), taps - 1),
                   input, size, footprint, output, mode, cval, origin, axes)
# fmt: on
