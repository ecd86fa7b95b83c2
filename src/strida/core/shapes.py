"""Checks on the axes and shapes that users give, and broadcasting."""

import operator
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any, cast

from strida.core.dims import Dim, larger, smaller
from strida.core.dims.substitution import scope_of
from strida.core.errors import ArgumentError, BoundsError, DTypeError, ShapeError, StridaError
from strida.core.rounding import ceil_div
from strida.core.spec import Shape


def as_int(value: Any, role: str) -> int:
    """A symbolic extent stays one."""
    try:
        if type(value) is Dim:
            return cast(int, value)
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError as error:
        if isinstance(error, StridaError):
            raise
    raise DTypeError(f"{role} must be an integer, not {value!r}")


def as_ints(value: Any, role: str) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    if isinstance(value, tuple | list | range) or getattr(value, "ndim", 0) > 0:
        return tuple([item if type(item) is int else as_int(item, role) for item in value])
    return (as_int(value, role),)


def as_shape(value: object) -> Shape:
    shape = as_ints(value, "each extent of a shape")
    if any(extent < 0 for extent in shape):
        raise ShapeError(f"shape {shape} has a negative extent")
    return shape


def as_axis(value: object, ndim: int) -> int:
    axis = value if type(value) is int else operator.index(as_int(value, "axis"))
    if not -ndim <= axis < ndim:
        raise BoundsError(f"axis {axis} is out of range for an array with {ndim} axes")
    return axis % ndim


def as_axes(value: object, ndim: int) -> tuple[int, ...]:
    """Distinct axes that are not negative, in the order given. None stands for all of them."""
    if value is None:
        return tuple(range(ndim))
    if type(value) is int:
        return (as_axis(value, ndim),)
    axes = tuple([as_axis(axis, ndim) for axis in as_ints(value, "axis")])
    if len(set(axes)) != len(axes):
        raise ShapeError(f"axes {value} name an axis twice")
    return axes


def other_axes(axes: Iterable[int], ndim: int) -> tuple[int, ...]:
    return tuple(sorted(set(range(ndim)).difference(axes)))


def inverse_order(axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def moved_order(ndim: int, source: object, destination: object) -> tuple[int, ...]:
    """The permutation that moves some axes, and keeps the rest in order."""
    sources, destinations = as_axes(source, ndim), as_axes(destination, ndim)
    if len(sources) != len(destinations):
        raise ShapeError(f"there are {len(destinations)} places for {len(sources)} axes")
    order = [axis for axis in range(ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, axis)
    return tuple(order)


def reduced_shape(shape: Shape, axes: tuple[int, ...], keepdims: bool) -> Shape:
    if keepdims:
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def are_equal(a: Shape, b: Shape) -> bool:
    """Tuples compare their items before their lengths, which would record needless guards."""
    return len(a) == len(b) and a == b


def with_extent(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def sliced(size: int, part: slice) -> tuple[int, int, int]:
    """The first position, the number of positions and the step that a slice selects."""
    if Dim not in map(type, (size, part.start, part.stop, part.step)):
        positions = range(size)[part]
        return positions.start, len(positions), positions.step
    step = 1 if part.step is None else operator.index(part.step)
    if not step:
        raise ShapeError("a slice's step cannot be zero")
    # A graph that is replayed serves more extents if the bounds go into its expressions.
    scope = scope_of((size, part))
    assert scope is not None
    least, most = (smaller, larger) if scope.is_replayed else (min, max)
    ends = (0, size) if step > 0 else (size - 1, -1)
    low, high = ends[::-1] if step < 0 else ends

    def clamped(position: int | None, default: int) -> int:
        if position is None:
            return default
        if position < 0:
            return most(position + size, low)
        # A named n has no value to compare, so `table[:n]` is taken to have n rows. A run in which
        # it has fewer is refused.
        is_trusted = scope.is_named and isinstance(position, Dim) and type(size) is int
        return position if is_trusted else least(position, high)

    first, stop = clamped(part.start, ends[0]), clamped(part.stop, ends[1])
    return first, most(ceil_div(stop - first, step), 0), step


def along(axis: int, index: object) -> tuple[Any, ...]:
    """The key that applies `index` to one axis, which must not be negative."""
    return (slice(None),) * axis + (index,)


def broadcast(*shapes: Shape) -> Shape:
    result = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        common = sizes[0]
        for size in sizes[1:]:
            if size is common or (type(size) is int and size == 1):
                continue
            if (type(common) is int and common == 1) or (size != common and common == 1):
                common = size
            elif size == common:
                common = size if type(size) is int else common  # A number is the simpler form.
            elif size != 1:
                raise ShapeError(
                    f"shapes {' and '.join(map(str, shapes))} do not broadcast: counted from the "
                    "last axis, extents must be equal or 1"
                )
        result.append(common)
    return tuple(reversed(result))


def one_of(value: object, choices: tuple[object, ...], role: str) -> None:
    if value not in choices:
        raise ArgumentError(f"{role} must be one of {', '.join(map(repr, choices))}, not {value!r}")
