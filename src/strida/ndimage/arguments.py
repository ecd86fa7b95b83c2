"""Checks SciPy's arguments, and turns them into the windows of the filter operator."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from strida.core import dtypes, shapes
from strida.core.dtypes import Array, Number
from strida.core.errors import ArgumentError, DTypeError, ShapeError, StridaError
from strida.core.spec import Shape
from strida.ops.filtering import MODES, Window

Axes: TypeAlias = int | Sequence[int] | None
Ints: TypeAlias = int | Sequence[int]
Modes: TypeAlias = str | Sequence[str]

SYNONYMS = {"grid-mirror": "reflect", "grid-wrap": "wrap", "grid-constant": "constant"}
MOST_TAPS = 2**22


class FilterError(ArgumentError, RuntimeError):
    """An argument for which SciPy raises a RuntimeError."""


class AxisError(ArgumentError, np.exceptions.AxisError):
    """An axis that the array lacks."""

    def __str__(self) -> str:
        return str(self.args[0])  # NumPy's would leave out the function's name.


def one_axis(axis: int, ndim: int) -> int:
    if not isinstance(axis, int | np.integer):
        raise DTypeError(f"the axis {axis!r} cannot be interpreted as an integer")
    if not -ndim <= axis < ndim:
        raise AxisError(f"axis {axis} is out of range for an array with {ndim} axes")
    return int(axis) % ndim


def chosen_axes(axes: Axes, ndim: int) -> Shape:
    if axes is None:
        return tuple(range(ndim))
    chosen = tuple(one_axis(n, ndim) for n in (axes if isinstance(axes, Iterable) else [axes]))
    if len(set(chosen)) < len(chosen):
        raise ArgumentError(f"axes must be unique, but are {axes}")
    return chosen


def for_each(value: Any, axes: Shape, name: str) -> list[Any]:
    """One value for all the axes, or a sequence with one for each."""
    if isinstance(value, str) or not np.iterable(value):
        return [value] * len(axes)
    if len(values := list(value)) != len(axes):
        raise FilterError(
            f"{name} must have length {len(axes)}, one for each axis, not {len(values)}"
        )
    return values


def number_of(value: Any, name: str) -> Number:
    """A real number, which may come as any kind of array without axes."""
    return dtypes.as_number(np.asarray(value) if hasattr(value, "shape") else value, name)


def numbers_for(value: Any, axes: Shape, name: str) -> list[Any]:
    """`for_each`, of real numbers."""
    return [number_of(each, name) for each in for_each(value, axes, name)]


def modes_of(mode: Modes, axes: Shape, ndim: int, is_separable: bool) -> tuple[str, ...]:
    """One for each of the array's axes."""
    if not is_separable and not isinstance(mode, str):
        raise FilterError("a sequence of modes is not supported by a filter that is not separable")
    modes = [MODES[0]] * ndim
    for axis, name in zip(axes, for_each(mode, axes, "mode"), strict=True):
        if not isinstance(name, str) or SYNONYMS.get(name, name) not in MODES:
            raise FilterError(
                f"the mode {name!r} is not supported; it must be one of {', '.join(MODES)}"
            )
        modes[axis] = SYNONYMS.get(name, name)
    return tuple(modes)


def reversed_origins(origin: Ints, sizes: Sequence[int], axes: Shape) -> list[int]:
    """Those of the mirrored window, for a convolution or a dilation."""
    origins = (shapes.as_int(n, "origin") for n in for_each(origin, axes, "origin"))
    return [-n - int(size % 2 == 0) for n, size in zip(origins, sizes, strict=True)]


def array_for(value: Any, dtype: type | None, axes: Shape, name: str) -> Array:
    """A footprint or weights, which are fixed when the filter is compiled."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        if isinstance(error, StridaError):
            raise
        raise ShapeError(f"{name} must have rows of equal length") from None
    if array.dtype.kind not in "biufc":
        raise DTypeError(f"{name} must hold numbers, not {array.dtype}")
    if array.ndim != len(axes):
        raise FilterError(f"{name}.ndim ({array.ndim}) must match len(axes) ({len(axes)})")
    if not array.size:
        raise FilterError(f"{name} must not be empty, but has the shape {array.shape}")
    return array if dtype is None else array.astype(dtype, copy=False)


def _as_given(axes: Shape, ndim: int) -> Shape:
    """SciPy takes no notice of the order of `axes` if they are all the array's."""
    return axes if len(axes) < ndim else tuple(range(ndim))


def by_origin(sizes: Sequence[int], axes: Shape, ndim: int) -> list[int]:
    """A footprint's sizes, in the order of its origins."""
    return [sizes[sorted(axes).index(axis)] for axis in _as_given(axes, ndim)]


def window_of(
    sizes: Sequence[int],
    origin: Ints,
    axes: Shape,
    ndim: int,
    footprint: Array | None = None,
    weights: Array | None = None,
) -> Window:
    """As in SciPy, sizes follow the order of the array's axes, and origins that of `axes`."""
    shape, before, origins = [1] * ndim, [0] * ndim, for_each(origin, axes, "origin")
    for axis, size, shift in zip(
        _as_given(axes, ndim), by_origin(sizes, axes, ndim), origins, strict=True
    ):
        shape[axis] = size = shapes.as_int(size, "size")
        before[axis] = size // 2 + shapes.as_int(shift, "origin")
        if size < 1:
            raise FilterError(f"incorrect filter size: {size} is below 1")
        if not 0 <= before[axis] < size:
            raise ArgumentError(
                f"invalid origin: for a size of {size} it must be from {-(size // 2)} to "
                f"{(size - 1) // 2}, not {shift}"
            )
    if (elements := math.prod(shape)) > MOST_TAPS:
        raise ShapeError(f"a window of {elements} elements is past the limit of {MOST_TAPS}")
    mask = None if footprint is None or footprint.all() else footprint.ravel()
    values = None if weights is None else weights.ravel()
    values = values if values is None or mask is None else values[mask]
    flat = (None if each is None else tuple(each.tolist()) for each in (mask, values))
    return Window(tuple(shape), tuple(before), *flat)
