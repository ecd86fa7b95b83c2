"""Filters that pick an element by its order: extremes, medians and other ranks."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from strida.core.errors import ArgumentError, DTypeError
from strida.core.spec import Shape
from strida.ndimage.arguments import (
    Axes,
    FilterError,
    Ints,
    Modes,
    array_for,
    chosen_axes,
    for_each,
    lines_of,
    modes_of,
    number_of,
    numbers_for,
    one_axis,
    window_of,
)
from strida.ndimage.running import converted, filtered, own_type, public, refuse_complex, selected
from strida.ops.filtering import Filtering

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


def extreme(
    reducer: str, x: Any, sizes: list[int], footprint: Any, output: Any, mode: Modes, cval: float,
    origin: Ints, axes: Shape,
) -> Any:  # fmt: skip
    """A whole rectangle is separable."""
    refuse_complex(x.dtype)
    if footprint is not None and not footprint.any():
        raise ArgumentError("an all-zero footprint is not supported")
    is_separable = footprint is None or bool(footprint.all())
    if is_separable:
        lines = zip(sizes, for_each(origin, axes, "origin"), axes, strict=True)
        windows = [window_of([int(n)], shift, (axis,), x.ndim) for n, shift, axis in lines if n > 1]
    else:
        windows = [window_of(sizes, origin, axes, x.ndim, footprint)]
    modes = modes_of(mode, axes, x.ndim, is_separable)
    return converted(selected(x, reducer, windows, modes, cval), output or own_type(x))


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
    window_of([size], origin, axes, x.ndim)  # Here a size of 1 or less is checked too.
    return extreme(reducer, x, [size], None, output, mode, cval, origin, axes)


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
        if footprint is None or footprint.all():
            sizes, origin = lines_of(window, axes)
        return extreme(
            "max" if rank else "min", x, sizes, footprint, output, mode, cval, origin, axes
        )
    result = selected(x, "rank", [window], modes_of(mode, axes, x.ndim, False), cval, rank)
    return converted(result, output or own_type(x))


# fmt: off
@public
def maximum_filter(input: Any, size: Ints | None = None, footprint: Any = None, output: Any = None,
                   mode: Modes = "reflect", cval: float = 0.0, origin: Ints = 0, *,
                   axes: Axes = None) -> Any:
    """The largest element of each window."""
    axes = chosen_axes(axes, input.ndim)
    return extreme("max", input, *sizes_of(size, footprint, axes), output, mode, cval, origin, axes)


@public
def minimum_filter(input: Any, size: Ints | None = None, footprint: Any = None, output: Any = None,
                   mode: Modes = "reflect", cval: float = 0.0, origin: Ints = 0, *,
                   axes: Axes = None) -> Any:
    """The smallest element of each window."""
    axes = chosen_axes(axes, input.ndim)
    return extreme("min", input, *sizes_of(size, footprint, axes), output, mode, cval, origin, axes)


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
