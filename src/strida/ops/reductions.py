"""Reductions along axes, and cumulative sums and products."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from strida.core import dtypes, shapes
from strida.core.dims import is_surely_same, larger
from strida.core.dtypes import Array, DType
from strida.core.errors import ShapeError
from strida.core.spec import Shape, Spec
from strida.ops import traits
from strida.ops.attributes import Axes, Cumulative, Reduce, TypedReduce, Variance
from strida.ops.definition import define, result_type
from strida.ops.derivatives import Derivative
from strida.ops.elementwise import squared_difference
from strida.ops.emitting import Operators, TensorLike, cast
from strida.ops.registry import NumpyFunction

# For fewer elements, starting one of NumPy's reductions takes longer than finding the winner.
FEW = 256


def _arithmetic(reduce: NumpyFunction) -> NumpyFunction:
    def function(x: Array, axis: Axes, dtype: DType | None, keepdims: bool) -> Any:
        result = x.dtype if dtype is None else dtype
        if result.itemsize == 2 and dtypes.is_float(result):
            halves = x.astype(result, copy=False)
            return reduce(halves, axis, dtypes.FLOAT32, None, keepdims or False).astype(result)
        return reduce(x, axis, dtype, None, keepdims or False)

    return function


def _mean(x: Array, axis: Axes, keepdims: bool) -> Any:
    dtype = dtypes.inexact(x.dtype)
    total = np.add.reduce(x, axis, dtypes.accumulator(dtype), keepdims=keepdims or False)
    count = x.size // total.size if x.size else math.nan
    return (total / count).astype(dtype) if dtype.itemsize == 2 else total / count


def _spread(finish: NumpyFunction) -> NumpyFunction:
    def function(x: Array, axis: Axes, correction: float, keepdims: bool) -> Any:
        if x.itemsize == 2 and dtypes.is_float(x.dtype):
            return function(x.astype(dtypes.FLOAT32), axis, correction, keepdims).astype(x.dtype)
        # A NumPy number, which reducing all the axes gives, is quicker to work with.
        squares = squared_difference(x, _mean(x, axis, keepdims=axis is not None))
        total = np.add.reduce(squares, axis, keepdims=keepdims or False)
        return finish(total / freedom(x.size // (total.size or 1), correction))

    return function


def freedom(count: int, correction: float) -> float:
    """The divisor of a variance."""
    return (count - correction) * 1.0 if count > correction and count else math.nan


def _extreme(reduce: NumpyFunction, find: NumpyFunction) -> NumpyFunction:
    def function(x: Array, axis: Axes, keepdims: bool) -> Any:
        if axis is None and not keepdims and 0 < x.size < FEW and x.dtype.kind in "iuf":
            return x.flat[find(x)]
        return reduce(x, axis, None, None, keepdims or False)

    return function


def _truth(reduce: NumpyFunction) -> NumpyFunction:
    return lambda x, axis, keepdims: reduce(x, axis, dtypes.BOOL, None, keepdims or False)


def _position(find: NumpyFunction) -> NumpyFunction:
    def function(x: Array, axis: Axes, keepdims: bool) -> Any:
        if type(axis) is not tuple:
            return find(x, axis, keepdims=True) if keepdims else find(x, axis)
        axes = tuple(sorted(shapes.as_axes(axis, x.ndim)))
        kept = shapes.reduced_shape(x.shape, axes, keepdims)
        moved = x.transpose(shapes.other_axes(axes, x.ndim) + axes)
        return find(moved.reshape(*kept, math.prod(x.shape[axis] for axis in axes)), -1)

    return function


def _count_nonzero(x: Array, axis: Axes, keepdims: bool) -> Any:
    return np.count_nonzero(x, axis, keepdims=bool(keepdims))


def _cumulative(ufunc: np.ufunc, with_initial: Callable[..., Array]) -> NumpyFunction:
    def function(x: Array, axis: int, dtype: DType | None, include_initial: bool) -> Array:
        result = x.dtype if dtype is None else dtype
        if result.itemsize == 2 and dtypes.is_float(result):
            return function(x, axis, dtypes.FLOAT32, include_initial).astype(result)
        if include_initial:
            return with_initial(x, axis=axis, dtype=dtype, include_initial=True)
        return ufunc.accumulate(x, axis, dtype)

    return function


def _widened(x: Spec, dtype: DType | None) -> DType:
    return result_type(np.add.reduce, [x]) if dtype is None else dtype


def axes_to_reduce(axis: Axes, ndim: int) -> tuple[int, ...]:
    """As in NumPy, axis 0 or -1 of an array without axes reduces nothing."""
    if not ndim and np.issubdtype(type(axis), np.integer) and axis in (0, -1):
        return ()
    return shapes.as_axes(axis, ndim)


def _reduced_shape(x: Spec, axis: Axes, keepdims: bool, needs_elements: bool = False) -> Shape:
    axes = axes_to_reduce(axis, x.ndim)
    if needs_elements and any(x.shape[axis] == 0 for axis in axes):
        raise ShapeError(f"it needs at least one element, but {x} has none along axes {axes}")
    return shapes.reduced_shape(x.shape, axes, keepdims)


def _infer_arithmetic(x: Spec, axis: Axes, dtype: DType | None, keepdims: bool) -> Spec:
    return Spec(_reduced_shape(x, axis, keepdims), _widened(x, dtype))


def _infer_mean(x: Spec, axis: Axes, keepdims: bool) -> Spec:
    return Spec(_reduced_shape(x, axis, keepdims), dtypes.inexact(x.dtype))


def _infer_spread(x: Spec, axis: Axes, correction: float, keepdims: bool) -> Spec:
    dtypes.as_number(correction, "correction")
    dtype = np.finfo(x.dtype).dtype if x.dtype.kind == "c" else dtypes.inexact(x.dtype)
    return Spec(_reduced_shape(x, axis, keepdims), dtype)


def _infer_reduction(dtype: DType | None, needs_elements: bool) -> Callable[..., Spec]:
    def infer(x: Spec, axis: Axes, keepdims: bool) -> Spec:
        shape = _reduced_shape(x, axis, keepdims, needs_elements)
        return Spec(shape, x.dtype if dtype is None else dtype)

    return infer


def _infer_cumulative(x: Spec, axis: int, dtype: DType | None, include_initial: bool) -> Spec:
    axis = shapes.as_axis(axis, x.ndim)
    length = x.shape[axis] + bool(include_initial)
    return Spec(shapes.with_extent(x.shape, axis, length), _widened(x, dtype))


def _with_axes_kept(f: Operators, value: TensorLike, shape: Shape, axis: Axes) -> TensorLike:
    """A result with its reduced axes back, at extent 1."""
    kept = shapes.reduced_shape(shape, axes_to_reduce(axis, len(shape)), keepdims=True)
    return value if is_surely_same(value.shape, kept) else f.reshape(value, to=kept)


def _sum_derivative(f: Operators, dy: TensorLike, shape: Shape, axis: Axes) -> TensorLike:
    return f.broadcast_to(_with_axes_kept(f, dy, shape, axis), to=shape)


def _mean_derivative(f: Operators, dy: TensorLike, shape: Shape, axis: Axes) -> TensorLike:
    count = math.prod(shape[n] for n in axes_to_reduce(axis, len(shape)))
    wide = cast(f, dy, dtypes.accumulator(dy.dtype))
    return _sum_derivative(f, wide / larger(count, 1), shape, axis)


def _as_multiplied(f: Operators, x: TensorLike, dy: TensorLike) -> TensorLike:
    """x in a type as wide as its product was taken in, so that the rule overflows no sooner."""
    return cast(f, x, dtypes.accumulator(dtypes.promoted(x.dtype, dy.dtype)))


def _var_derivative(
    f: Operators, dy: TensorLike, x: TensorLike, axis: Axes, correction: float
) -> TensorLike:
    count = math.prod(x.shape[n] for n in axes_to_reduce(axis, x.ndim))
    wide = f.astype(x, dtype=dtypes.accumulator(x.dtype))
    deviations = wide - f.mean(wide, axis=axis, keepdims=True)
    return deviations * (2 / freedom(count, correction)) * _with_axes_kept(f, dy, x.shape, axis)


def _std_derivative(
    f: Operators, dy: TensorLike, x: TensorLike, y: TensorLike, axis: Axes, correction: float
) -> TensorLike:
    """Zero where all the elements are equal."""
    return _var_derivative(f, dy / f.where(y == 0, 1, y), x, axis, correction) * 0.5


def _prod_derivative(f: Operators, dy: TensorLike, x: TensorLike, axis: Axes) -> TensorLike:
    """The product of the other elements, without dividing by a zero."""
    x = _as_multiplied(f, x, dy)
    is_zero = x == 0
    factors = f.where(is_zero, 1, x)
    other_zeros = f.sum(is_zero, axis=axis, keepdims=True) - is_zero
    others = f.prod(factors, axis=axis, keepdims=True) / factors
    # With one other zero this is zero too, but written so that it has the right derivative.
    lone_zero = f.sum(f.where(is_zero, x, 0), axis=axis, keepdims=True) - f.where(is_zero, x, 0)
    others = f.where(other_zeros == 0, others, f.where(other_zeros == 1, others * lone_zero, 0))
    return _with_axes_kept(f, dy, x.shape, axis) * others


def _extreme_derivative(
    f: Operators, dy: TensorLike, x: TensorLike, y: TensorLike, axis: Axes
) -> TensorLike:
    """Ties share the gradient."""
    wins = (x == _with_axes_kept(f, y, x.shape, axis)) | f.isnan(x)
    count = f.sum(wins, axis=axis, dtype=dtypes.accumulator(dy.dtype), keepdims=True)
    return f.where(wins, _with_axes_kept(f, dy, x.shape, axis) / count, 0)


def _sums_to_the_end(f: Operators, value: TensorLike, axis: int) -> TensorLike:
    return f.flip(f.cumulative_sum(f.flip(value, axis=axis), axis=axis), axis=axis)


def _without_initial(
    f: Operators, value: TensorLike, axis: int, include_initial: bool
) -> TensorLike:
    key = shapes.along(axis % value.ndim, slice(1, None))
    return f.index(value, key=key) if include_initial else value


def _cumulative_sum_derivative(
    f: Operators, dy: TensorLike, axis: int, include_initial: bool
) -> TensorLike:
    return _sums_to_the_end(f, _without_initial(f, dy, axis, include_initial), axis)


def _cumulative_prod_derivative(
    f: Operators, dy: TensorLike, x: TensorLike, axis: int, include_initial: bool
) -> TensorLike:
    """The product before each element, times all that follows it. No zero is divided by."""
    x, axis = _as_multiplied(f, x, dy), axis % x.ndim

    def part(value: TensorLike, start: int | None, stop: int | None) -> TensorLike:
        return f.index(value, key=shapes.along(axis, slice(start, stop)))

    # following[i] = dy[i] + x[i + 1] * following[i + 1], in steps that double.
    following, factors, step = _without_initial(f, dy, axis, include_initial), part(x, 1, None), 1
    while step < x.shape[axis]:
        nearer = part(following, None, -step) + factors * part(following, step, None)
        following = f.concat(nearer, part(following, -step, None), axis=axis)
        factors, step = part(factors, None, -step) * part(factors, step, None), 2 * step
    return part(f.cumulative_prod(x, axis=axis, include_initial=True), None, -1) * following


_infer_extreme = _infer_reduction(None, needs_elements=True)
_infer_position = _infer_reduction(dtypes.INT64, needs_elements=True)
_infer_truth = _infer_reduction(dtypes.BOOL, needs_elements=False)
_infer_count = _infer_reduction(dtypes.INT64, needs_elements=False)

# fmt: off
SUM = define("sum", "The sum along axes", _arithmetic(np.add.reduce), _infer_arithmetic,
             Derivative("shape axis", _sum_derivative), record=TypedReduce,
             traits=[traits.REDUCTION])
MEAN = define("mean", "The mean along axes", _mean, _infer_mean,
              Derivative("shape axis", _mean_derivative), record=Reduce)
VAR = define("var", "The variance along axes", _spread(lambda variance: variance), _infer_spread,
             Derivative("x axis correction", _var_derivative), record=Variance)
STD = define("std", "The standard deviation along axes", _spread(np.sqrt), _infer_spread,
             Derivative("x y axis correction", _std_derivative), record=Variance)
PROD = define("prod", "The product along axes", _arithmetic(np.multiply.reduce), _infer_arithmetic,
              Derivative("x axis", _prod_derivative), record=TypedReduce, traits=[traits.REDUCTION])
MAX = define("max", "The largest element along axes",
             _extreme(np.maximum.reduce, np.ndarray.argmax), _infer_extreme,
             Derivative("x y axis", _extreme_derivative), record=Reduce, traits=[traits.REDUCTION])
MIN = define("min", "The smallest element along axes",
             _extreme(np.minimum.reduce, np.ndarray.argmin), _infer_extreme,
             Derivative("x y axis", _extreme_derivative), record=Reduce, traits=[traits.REDUCTION])
ALL = define("all", "Whether every element is true", _truth(np.logical_and.reduce), _infer_truth,
             record=Reduce)
ANY = define("any", "Whether any element is true", _truth(np.logical_or.reduce), _infer_truth,
             record=Reduce)
ARGMAX = define("argmax", "Where the first largest element is", _position(np.ndarray.argmax),
                _infer_position, record=Reduce)
ARGMIN = define("argmin", "Where the first smallest element is", _position(np.ndarray.argmin),
                _infer_position, record=Reduce)
COUNT_NONZERO = define("count_nonzero", "How many elements are not zero", _count_nonzero,
                       _infer_count, record=Reduce)
CUMULATIVE_SUM = define("cumulative_sum", "Running sums", _cumulative(np.add, np.cumulative_sum),
                        _infer_cumulative,
                        Derivative("axis include_initial", _cumulative_sum_derivative),
                        record=Cumulative)
CUMULATIVE_PROD = define("cumulative_prod", "Running products",
                         _cumulative(np.multiply, np.cumulative_prod), _infer_cumulative,
                         Derivative("x axis include_initial", _cumulative_prod_derivative),
                         record=Cumulative)
# fmt: on
