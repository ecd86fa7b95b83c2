"""Linear filters: means, Gaussians, and correlation with any weights."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from strida.core import dtypes
from strida.core.dtypes import Array, DType
from strida.core.errors import ArgumentError, ShapeError
from strida.core.spec import Shape
from strida.ndimage.arguments import (
    MOST_TAPS,
    Axes,
    Ints,
    Modes,
    array_for,
    by_origin,
    chosen_axes,
    for_each,
    modes_of,
    number_of,
    numbers_for,
    one_axis,
    reversed_origins,
    window_of,
)
from strida.ndimage.running import converted, filtered, own_type, public
from strida.ops.filtering import Filtering, Window

__all__ = [
    "convolve", "convolve1d", "correlate", "correlate1d", "gaussian_filter", "gaussian_filter1d",
    "uniform_filter", "uniform_filter1d",
]  # fmt: skip

SMALLEST_SIGMA = 1e-15  # An axis with no larger one is left as it is.

# A filter with real weights, as a function of a real array, the border's value and a result's type.
Real = Callable[[Any, Any, DType], Any]


def _in_passes(reducer: str, windows: Sequence[Window], modes: tuple[str, ...]) -> Real:
    def apply(x: Any, cval: float, dtype: DType) -> Any:
        cval = number_of(cval, "cval") if "constant" in modes else 0
        # Each pass has the constant for its border, which only a zero stays through the others.
        for part in [[window] for window in windows] if cval and windows else [windows]:
            x = filtered(x, Filtering(reducer, tuple(part), modes, cval, dtype))
        return x

    return apply


def _applied(x: Any, cval: complex, output: Any, real: Real, imaginary: Real | None = None) -> Any:
    """`imaginary` is the filter with the imaginary parts of complex weights."""
    if not np.iscomplexobj(cval):
        cval = number_of(cval, "cval")
    elif x.dtype.kind != "c":
        raise ArgumentError("cval is complex, but the input is real")
    is_complex = x.dtype.kind == "c" or imaginary is not None
    if not is_complex and (output is None or output.kind != "c"):
        return real(x, cval.real, output or own_type(x))
    dtype = np.promote_types(output or own_type(x), np.complex64)
    parts = (
        [(x.real, cval.real, 1), (x.imag, cval.imag, 1j)] if x.dtype.kind == "c" else [(x, cval, 1)]
    )
    filters = [(real, 1), *([(imaginary, 1j)] if imaginary else [])]
    terms = (
        each(part, border, np.finfo(dtype).dtype).astype(dtype) * (unit * own)
        for part, border, unit in parts
        for each, own in filters
    )
    return functools.reduce(lambda a, b: a + b, terms)


def _correlated(
    x: Any, weights: Array, output: Any, mode: str, cval: complex, origin: Ints, axes: Shape,
    skips_zeros: bool,
) -> Any:  # fmt: skip
    modes = modes_of(mode, axes, x.ndim, False)

    def with_weights(values: Array) -> Real:
        footprint = values != 0 if skips_zeros and values.any() else None
        window = window_of(values.shape, origin, axes, x.ndim, footprint, values.astype(float))
        sums = _in_passes("sum", [window], modes)
        if skips_zeros and not values.any():  # Zero times an infinity would be NaN.
            return lambda part, _, dtype: sums(converted(part, dtypes.BOOL), 0, dtype)
        return sums

    imaginary = with_weights(-weights.imag) if weights.dtype.kind == "c" else None
    return _applied(x, cval, output, with_weights(weights.real), imaginary)


def _convolved(
    x: Any, weights: Array, output: Any, mode: str, cval: complex, origin: Ints, axes: Shape,
    skips_zeros: bool,
) -> Any:  # fmt: skip
    origins = reversed_origins(origin, by_origin(weights.shape, axes, x.ndim), axes)
    mirrored = np.flip(weights).conj()
    return _correlated(x, np.asarray(mirrored), output, mode, cval, origins, axes, skips_zeros)


def _gaussian(sigma: float, order: int, truncate: float, radius: int | None) -> Array:
    """The weights that correlate with a Gaussian's derivative. The Gaussian's own add up to 1."""
    sigma = float(number_of(sigma, "sigma"))
    if radius is None:
        if not math.isfinite(reach := number_of(truncate, "truncate") * sigma):
            raise ArgumentError(f"sigma {sigma} and truncate {truncate} must be finite")
        radius = int(reach + 0.5)
    if not isinstance(radius, numbers.Integral) or radius < 0:
        raise ArgumentError(f"the radius must be an int that is not negative, not {radius}")
    if not isinstance(order, numbers.Integral) or order < 0:
        raise ArgumentError(f"the order must be an int that is not negative, not {order}")
    if not sigma or radius > MOST_TAPS // 2:
        raise ShapeError(f"sigma {sigma} with a radius of {radius} gives no usable window")
    places = np.arange(-int(radius), int(radius) + 1) / sigma
    bell = np.exp(-0.5 * places**2)
    hermite = np.polynomial.hermite_e.hermeval(places, [0] * order + [1])
    return np.asarray(bell / bell.sum() * hermite / sigma ** int(order))


# fmt: off
@public
def correlate(input: Any, weights: Any, output: Any = None, mode: str = "reflect",
              cval: complex = 0.0, origin: Ints = 0, *, axes: Axes = None) -> Any:
    """The weighted sum of each window. Elements under a weight of zero are left out."""
    weights = array_for(weights, None, axes := chosen_axes(axes, input.ndim), "weights")
    return _correlated(input, weights, output, mode, cval, origin, axes, skips_zeros=True)


@public
def convolve(input: Any, weights: Any, output: Any = None, mode: str = "reflect",
             cval: complex = 0.0, origin: Ints = 0, *, axes: Axes = None) -> Any:
    """`correlate` with the weights mirrored."""
    weights = array_for(weights, None, axes := chosen_axes(axes, input.ndim), "weights")
    return _convolved(input, weights, output, mode, cval, origin, axes, skips_zeros=True)


@public
def correlate1d(input: Any, weights: Any, axis: int = -1, output: Any = None,
                mode: str = "reflect", cval: complex = 0.0, origin: int = 0) -> Any:
    """The weighted sum of each window along one axis."""
    weights = array_for(weights, None, axes := (one_axis(axis, input.ndim),), "weights")
    return _correlated(input, weights, output, mode, cval, origin, axes, skips_zeros=False)


@public
def convolve1d(input: Any, weights: Any, axis: int = -1, output: Any = None,
               mode: str = "reflect", cval: complex = 0.0, origin: int = 0) -> Any:
    """`correlate1d` with the weights mirrored."""
    weights = array_for(weights, None, axes := (one_axis(axis, input.ndim),), "weights")
    return _convolved(input, weights, output, mode, cval, origin, axes, skips_zeros=False)


@public
def uniform_filter(input: Any, size: Ints = 3, output: Any = None, mode: Modes = "reflect",
                   cval: complex = 0.0, origin: Ints = 0, *, axes: Axes = None) -> Any:
    """The mean of each window, one axis after another."""
    axes, ndim = chosen_axes(axes, input.ndim), input.ndim
    sizes = numbers_for(size, axes, "size")
    lines = zip(sizes, for_each(origin, axes, "origin"), axes, strict=True)
    windows = [window_of([int(n)], shift, (axis,), ndim) for n, shift, axis in lines if n > 1]
    means = _in_passes("mean", windows, modes_of(mode, axes, ndim, True))
    return _applied(input, cval, output, means)


@public
def uniform_filter1d(input: Any, size: int, axis: int = -1, output: Any = None,
                     mode: str = "reflect", cval: complex = 0.0, origin: int = 0) -> Any:
    """The mean of each window along one axis."""
    axes = (one_axis(axis, input.ndim),)
    window = window_of([size], origin, axes, input.ndim)
    means = _in_passes("mean", [window], modes_of(mode, axes, input.ndim, False))
    return _applied(input, cval, output, means)


@public
def gaussian_filter(input: Any, sigma: float | Sequence[float], order: Ints = 0,
                    output: Any = None, mode: Modes = "reflect", cval: complex = 0.0,
                    truncate: float = 4.0, *, radius: Ints | None = None, axes: Axes = None) -> Any:
    """A Gaussian blur, or a derivative of one. It reaches `radius`, or else `truncate` sigmas."""
    axes, windows = chosen_axes(axes, input.ndim), []
    named = {"sigma": sigma, "order": order, "radius": radius}
    each = (for_each(value, axes, name) for name, value in named.items())
    for axis, width, derivative, reach in zip(axes, *each, strict=True):
        if number_of(width, "sigma") > SMALLEST_SIGMA:
            weights = _gaussian(width, derivative, truncate, reach)
            windows.append(window_of(weights.shape, 0, (axis,), input.ndim, None, weights))
    blur = _in_passes("sum", windows, modes_of(mode, axes, input.ndim, True))
    return _applied(input, cval, output, blur)


@public
def gaussian_filter1d(input: Any, sigma: float, axis: int = -1, order: int = 0, output: Any = None,
                      mode: str = "reflect", cval: complex = 0.0, truncate: float = 4.0, *,
                      radius: int | None = None) -> Any:
    """A Gaussian blur along one axis, or a derivative of one."""
    weights, axes = _gaussian(sigma, order, truncate, radius), (one_axis(axis, input.ndim),)
    return _correlated(input, weights, output, mode, cval, 0, axes, skips_zeros=False)
# fmt: on
