"""Functions that copy elements into a new arrangement."""

from collections.abc import Sequence

import numpy as np

from strida.core import shapes
from strida.core.dims import Dim
from strida.core.errors import ArgumentError, DTypeError, ShapeError, blame
from strida.functions.arithmetic import not_equal, subtract
from strida.functions.indexing import take
from strida.functions.views import broadcast_to, expand_dims, reshape
from strida.ops import arranging
from strida.ops.views import INDEX
from strida.tensor.eager import composite, compute, compute_all, fresh
from strida.tensor.symbolic import Symbolic
from strida.tensor.tensor import ArrayLike, Ints, Tensor, as_tensor

__all__ = ["concat", "diff", "meshgrid", "repeat", "roll", "stack", "tile", "tril", "triu"]


def copy(x: ArrayLike, order: str = "C") -> Tensor:
    """The same elements in new memory, dense in "C" or "F" order."""
    return compute(arranging.COPY, x, order)


def _parts(arrays: object, function: str) -> Sequence[ArrayLike]:
    if isinstance(arrays, (list, tuple)) and arrays:
        return arrays
    if isinstance(arrays, Sequence) and not isinstance(arrays, str) and arrays:
        return list(arrays)
    with blame(function):
        if isinstance(arrays, list | tuple):
            raise ArgumentError("it needs at least one array")
        raise DTypeError(f"it takes a list or tuple of arrays, not a {type(arrays).__name__}")


def concat(arrays: Sequence[ArrayLike], /, *, axis: int | None = 0) -> Tensor:
    """Arrays joined along one of their axes. With None they are flattened first."""
    parts = _parts(arrays, "concat")
    if axis is None:
        parts, axis = [reshape(part, -1) for part in parts], 0
    result: Tensor = compute_all(arranging.CONCAT, parts, axis)
    return result


def stack(arrays: Sequence[ArrayLike], /, *, axis: int = 0) -> Tensor:
    """Arrays of one shape, joined along a new axis."""
    result: Tensor = compute_all(arranging.STACK, _parts(arrays, "stack"), axis)
    return result


@composite
def repeat(x: ArrayLike, repeats: ArrayLike, /, *, axis: int | None = None) -> Tensor:
    """Each element several times in a row. `repeats` is one count, or one for each element."""
    if axis is None:
        x, axis = reshape(x, -1), 0
    if isinstance(repeats, int | np.integer | Dim):
        return compute(arranging.REPEAT, x, shapes.as_int(repeats, "repeats"), axis)
    if isinstance(x, Symbolic) and not isinstance(repeats, Symbolic):
        axis = shapes.as_axis(axis, x.ndim)
        return take(x, repeat(np.arange(x.shape[axis]), repeats), axis=axis)
    result: Tensor = compute_all(arranging.REPEAT_EACH, (x, repeats), axis)
    return result


@composite
def tile(x: ArrayLike, repetitions: Ints, /) -> Tensor:
    """The whole array several times along each axis. Counts and axes are matched from the last."""
    counts = shapes.as_ints(repetitions, "each repetition")
    if any(count < 0 for count in counts):
        raise ShapeError(f"repetitions must not be negative, but are {counts}")
    return compute(arranging.TILE, x, counts)


@composite
def roll(x: ArrayLike, /, shift: Ints, *, axis: Ints | None = None) -> Tensor:
    """Shifted along axes, wrapping around. Without an axis, the flattened array is shifted."""
    if axis is None:
        x = as_tensor(x)
        return fresh(reshape(roll(reshape(x, -1), shift, axis=0), x.shape))
    shifts, axes = shapes.as_ints(shift, "shift"), shapes.as_ints(axis, "axis")
    return compute(arranging.ROLL, x, shifts * len(axes) if len(shifts) == 1 else shifts, axes)


def tril(x: ArrayLike, /, *, k: int = 0) -> Tensor:
    """Each matrix with zeros above its k-th diagonal."""
    return compute(arranging.TRIL, x, k)


def triu(x: ArrayLike, /, *, k: int = 0) -> Tensor:
    """Each matrix with zeros below its k-th diagonal."""
    return compute(arranging.TRIU, x, k)


@composite
def meshgrid(*arrays: ArrayLike, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Each vector repeated over the grid that they span. "xy" swaps the first two axes."""
    shapes.one_of(indexing, ("xy", "ij"), "indexing")
    vectors = [as_tensor(x) for x in arrays]
    if any(vector.ndim != 1 for vector in vectors):
        raise ShapeError(f"it takes vectors, not shapes {[vector.shape for vector in vectors]}")
    axes = list(range(len(vectors)))
    if indexing == "xy" and len(axes) > 1:
        axes[:2] = 1, 0
    shape = tuple(vectors[axis].size for axis in axes)
    return tuple(
        copy(broadcast_to(expand_dims(vector, shapes.other_axes([axis], len(axes))), shape))
        for vector, axis in zip(vectors, axes, strict=True)
    )


@composite
def diff(
    x: ArrayLike,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> Tensor:
    """The differences between neighbours along an axis, taken n times."""
    result = as_tensor(x)
    axis = shapes.as_axis(axis, result.ndim)
    if shapes.as_int(n, "n") < 0:
        raise ArgumentError(f"n must not be negative, but is {n}")
    if prepend is not None or append is not None:
        edge = shapes.with_extent(result.shape, axis, 1)
        parts = [as_tensor(part) for part in (prepend, result, append) if part is not None]
        result = concat([p if p.ndim else broadcast_to(p, edge) for p in parts], axis=axis)
    later, earlier = shapes.along(axis, slice(1, None)), shapes.along(axis, slice(-1))
    difference = not_equal if result.dtype.kind == "b" else subtract
    for _ in range(n):
        result = difference(compute(INDEX, result, later), compute(INDEX, result, earlier))
    return result if n else copy(result)
