"""Operators that copy elements into a new arrangement."""

import math
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np

from strida.core import dtypes, shapes
from strida.core.dtypes import Array, DType
from strida.core.errors import ShapeError
from strida.core.spec import UNKNOWN, Shape, Spec
from strida.ops import traits
from strida.ops.attributes import (
    AlongAxis,
    MemoryOrder,
    Positions,
    Repeats,
    Shifts,
    TileCounts,
    ToType,
    Triangle,
)
from strida.ops.definition import define
from strida.ops.derivatives import ALL_INPUTS, UNCHANGED, Derivative, Gradients
from strida.ops.emitting import Operators, TensorLike


def _infer_copy(x: Spec, order: str) -> Spec:
    shapes.one_of(order, ("C", "F"), "order")
    return x


def _copy(x: Array, order: Literal["C", "F"]) -> Array:
    if order != "C" and order != "F":
        raise ValueError("not an order")
    return x.copy(order)


def _concat(parts: Sequence[Array], axis: int) -> Array:
    try:
        return np.concatenate(parts, axis)
    except np.exceptions.DTypePromotionError:
        dtype = dtypes.promoted(*{part.dtype for part in parts})
        return np.concatenate([part.astype(dtype) for part in parts], axis)


def _stack(parts: Sequence[Array], axis: int) -> Array:
    key = shapes.along(shapes.as_axis(axis, parts[0].ndim + 1), None)
    return _concat([part[key] for part in parts], axis)


def _infer_stack(parts: Sequence[Spec], axis: int) -> Spec:
    shape = parts[0].shape
    axis = shapes.as_axis(axis, len(shape) + 1)
    for part in parts:
        if part.shape != shape:
            raise ShapeError(f"the arrays need one shape, but have {shape} and {part.shape}")
    dtype = dtypes.promoted(*{part.dtype for part in parts})
    return Spec((*shape[:axis], len(parts), *shape[axis:]), dtype)


def _stack_gradient(f: Operators, dy: TensorLike, axis: int) -> Gradients:
    return [f.index(dy, key=shapes.along(axis % dy.ndim, n)) for n in range(dy.shape[axis])]


def _infer_concat(parts: Sequence[Spec], axis: int) -> Spec:
    first = parts[0]
    axis = shapes.as_axis(axis, first.ndim)
    rest = shapes.with_extent(first.shape, axis, 0)
    for part in parts:
        if part.ndim != first.ndim or shapes.with_extent(part.shape, axis, 0) != rest:
            raise ShapeError(
                f"shapes {first.shape} and {part.shape} may differ only on axis {axis}"
            )
    shape = shapes.with_extent(rest, axis, sum(part.shape[axis] for part in parts))
    return Spec(shape, dtypes.promoted(*{part.dtype for part in parts}))


def _concat_gradient(f: Operators, dy: TensorLike, specs: Sequence[Spec], axis: int) -> Gradients:
    bounds = accumulate((part.shape[axis] for part in specs), initial=0)
    return [
        f.index(dy, key=shapes.along(axis % dy.ndim, slice(*pair))) for pair in pairwise(bounds)
    ]


def _with_an_axis(x: Spec) -> Spec:
    """NumPy repeats an array without axes as a vector of one element."""
    return x if x.ndim else Spec((1,), x.dtype)


def _infer_repeat(x: Spec, repeats: int, axis: int) -> Spec:
    x = _with_an_axis(x)
    axis = shapes.as_axis(axis, x.ndim)
    if shapes.as_int(repeats, "repeats") < 0:
        raise ShapeError(f"repeats must not be negative, but is {repeats}")
    return Spec(shapes.with_extent(x.shape, axis, x.shape[axis] * repeats), x.dtype)


def _repeat_derivative(
    f: Operators, dy: TensorLike, shape: Shape, repeats: int, axis: int
) -> TensorLike:
    shape = shape or (1,)
    after = axis % len(shape) + 1
    return f.sum(f.reshape(dy, to=(*shape[:after], repeats, *shape[after:])), axis=after)


def _repeat_each(x: Array, counts: Array, axis: int) -> Array:
    return x.repeat(counts.astype(np.int64, casting="same_kind", copy=False), axis)


def _infer_repeat_each(x: Spec, counts: Spec, axis: int) -> Spec:
    x = _with_an_axis(x)
    axis = shapes.as_axis(axis, x.ndim)
    dtypes.require(counts.dtype, ("bool", *dtypes.SIGNED, *dtypes.UNSIGNED), "repeats")
    if counts.shape not in ((), (1,), (x.shape[axis],)):
        raise ShapeError(f"repeats has shape {counts.shape} for {x.shape[axis]} elements")
    return Spec(shapes.with_extent(x.shape, axis, UNKNOWN), x.dtype)


def tiling(shape: Shape, counts: tuple[int, ...]) -> Shape:
    """The shape (count, extent, count, extent, ...) whose pairs merge into the result's axes."""
    rank = max(len(shape), len(counts))
    padded = ((1,) * (rank - len(values)) + values for values in (counts, shape))
    return tuple(size for pair in zip(*padded, strict=True) for size in pair)


def _infer_tile(x: Spec, counts: tuple[int, ...]) -> Spec:
    pairs = tiling(x.shape, shapes.as_shape(counts))
    return Spec(tuple(map(operator.mul, pairs[::2], pairs[1::2])), x.dtype)


def _tile_derivative(
    f: Operators, dy: TensorLike, shape: Shape, counts: tuple[int, ...]
) -> TensorLike:
    pairs = tiling(shape, shapes.as_shape(counts))
    return f.reshape(f.sum(f.reshape(dy, to=pairs), axis=tuple(range(0, len(pairs), 2))), to=shape)


def _infer_triangle(x: Spec, k: int) -> Spec:
    shapes.as_int(k, "k")
    if x.ndim < 2:
        raise ShapeError(f"it needs a matrix or a stack of them, not shape {x.shape}")
    return x


def _triangle(keeps: np.ufunc) -> Callable[[Array, int], Array]:
    def function(x: Array, k: int) -> Array:
        rows, columns = x.shape[-2:]
        k = max(-rows, min(shapes.as_int(k, "k"), columns))
        narrow = np.int16 if rows + columns < 2**15 else np.int64
        diagonal = np.arange(k, rows + k, dtype=narrow)[:, None]
        return np.where(keeps(np.arange(columns, dtype=narrow), diagonal), x, np.zeros((), x.dtype))

    return function


def _roll(x: Array, shifts: tuple[int, ...], axes: tuple[int, ...]) -> Array:
    if len(axes) != 1:
        _infer_roll(Spec(x.shape, x.dtype), shifts, axes)
        return np.roll(x, shifts, axes) if axes else x.copy()
    (shift,), axis = shifts, shapes.as_axis(axes[0], x.ndim)
    cut = -shift % (x.shape[axis] or 1)
    parts = x[shapes.along(axis, slice(cut, None))], x[shapes.along(axis, slice(cut))]
    return np.concatenate(parts, axis)


def _infer_roll(x: Spec, shifts: tuple[int, ...], axes: tuple[int, ...]) -> Spec:
    shifts = shapes.as_ints(shifts, "shift")
    if len(shifts) != len([shapes.as_axis(axis, x.ndim) for axis in axes]):
        raise ShapeError(f"there are {len(shifts)} shifts for {len(axes)} axes")
    return x


def _roll_derivative(
    f: Operators, dy: TensorLike, shifts: tuple[int, ...], axes: tuple[int, ...]
) -> TensorLike:
    return f.roll(dy, shifts=tuple(-shift for shift in shifts), axes=axes)


def _positions(shape: Shape, dtype: DType) -> Array:
    return np.arange(math.prod(shape), dtype=dtype).reshape(shape)


# fmt: off
define("positions", "Each element's own row-major position", _positions,
       lambda to, dtype: Spec(shapes.as_shape(to), dtype), record=Positions)
POSITIONS_LIKE = define("positions_like", "The positions of an array's elements",
                        lambda x, dtype: _positions(x.shape, dtype),
                        lambda x, dtype: Spec(x.shape, dtype), record=ToType)
COPY = define("copy", "The same elements in new memory", _copy, _infer_copy, UNCHANGED,
              record=MemoryOrder, traits=[traits.FUSIBLE])
CONCAT = define("concat", "Arrays joined along an axis", _concat, _infer_concat,
                Derivative("specs axis", _concat_gradient, of=ALL_INPUTS), is_variadic=True,
                record=AlongAxis)
STACK = define("stack", "Arrays joined along a new axis", _stack, _infer_stack,
               Derivative("axis", _stack_gradient, of=ALL_INPUTS), is_variadic=True,
               record=AlongAxis)
TILE = define("tile", "The whole array several times along each axis", np.tile, _infer_tile,
              Derivative("shape counts", _tile_derivative), record=TileCounts)
TRIL = define("tril", "Zeros above a diagonal", _triangle(np.less_equal), _infer_triangle,
              Derivative("k", lambda f, dy, k: f.tril(dy, k=k)), record=Triangle)
TRIU = define("triu", "Zeros below a diagonal", _triangle(np.greater_equal), _infer_triangle,
              Derivative("k", lambda f, dy, k: f.triu(dy, k=k)), record=Triangle)
REPEAT = define("repeat", "Each element several times in a row", np.ndarray.repeat, _infer_repeat,
                Derivative("shape repeats axis", _repeat_derivative), record=Repeats)
REPEAT_EACH = define("repeat_each", "Each element as often as its own count says", _repeat_each,
                     _infer_repeat_each, record=AlongAxis)
ROLL = define("roll", "Shifted along axes, wrapping around", _roll, _infer_roll,
              Derivative("shifts axes", _roll_derivative), record=Shifts)
# fmt: on
