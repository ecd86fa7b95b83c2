"""Functions that fold axes away. `axis` is an integer, a tuple, or None for all the axes."""

import math
from typing import Any

from strida.array.arithmetic import divide, sqrt, squared_difference
from strida.array.eager import composite, compute
from strida.array.tensor import Tensor, as_tensor
from strida.array.types import cast, floating
from strida.array.views import reshape
from strida.core import dtypes, shapes
from strida.core.errors import ArgumentError
from strida.ops import reductions
from strida.ops.registry import ArrayOperator

__all__ = [
    "all", "any", "argmax", "argmin", "count_nonzero", "cumulative_prod", "cumulative_sum", "max",
    "mean", "min", "prod", "std", "sum", "var",
]  # fmt: skip


def sum(x: Any, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """Small integers are summed in 64 bits, and half types in float32."""
    return compute(reductions.SUM, x, axis, dtypes.optional_dtype(dtype, "sum"), keepdims)


def prod(x: Any, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    return compute(reductions.PROD, x, axis, dtypes.optional_dtype(dtype, "prod"), keepdims)


def max(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """NaN propagates."""
    return compute(reductions.MAX, x, axis, keepdims)


def min(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """NaN propagates."""
    return compute(reductions.MIN, x, axis, keepdims)


def all(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return compute(reductions.ALL, x, axis, keepdims)


def any(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return compute(reductions.ANY, x, axis, keepdims)


def argmax(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """Where the first maximum lies. Over several axes: its row-major position within them."""
    return compute(reductions.ARGMAX, x, axis, keepdims)


def argmin(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """Where the first minimum lies. Over several axes: its row-major position within them."""
    return compute(reductions.ARGMIN, x, axis, keepdims)


def count_nonzero(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return compute(reductions.COUNT_NONZERO, x, axis, keepdims)


def mean(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """Integers give float64. The mean of no elements is NaN."""
    return compute(reductions.MEAN, x, axis, keepdims)


def _variance(x: Tensor, axis: Any, correction: float, keepdims: bool) -> Tensor:
    values = floating(x)
    squares = squared_difference(values, mean(values, axis, keepdims=True))
    total = sum(squares, axis, keepdims=keepdims)
    count = x.size // total.size if total.size else 0
    freedom = count - dtypes.as_number(correction, "correction")
    return divide(total, freedom if freedom > 0 else math.nan)


def _like_input(result: Tensor, x: Tensor) -> Tensor:
    return cast(result, x.dtype) if dtypes.is_half(x.dtype) else result


@composite
def var(x: Any, /, axis: Any = None, *, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The sum of squared deviations over N - correction. Use 1 for the sample variance."""
    x = as_tensor(x)
    return _like_input(_variance(x, axis, correction, keepdims), x)


@composite
def std(x: Any, /, axis: Any = None, *, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The square root of `var`."""
    x = as_tensor(x)
    return _like_input(sqrt(_variance(x, axis, correction, keepdims)), x)


def _running(operator: ArrayOperator, x: Any, axis: Any, dtype: Any, initial: bool) -> Tensor:
    x = as_tensor(x)
    if axis is None:
        if x.ndim > 1:
            raise ArgumentError(f"shape {x.shape} has several axes, so it needs `axis`")
        x, axis = x if x.ndim else reshape(x, 1), 0
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    return compute(operator, x, shapes.as_axis(axis, x.ndim), dtype, initial)


@composite
def cumulative_sum(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    return _running(reductions.CUMULATIVE_SUM, x, axis, dtype, include_initial)


@composite
def cumulative_prod(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    return _running(reductions.CUMULATIVE_PROD, x, axis, dtype, include_initial)
