"""Functions that reduce along axes. `axis` is an integer, a tuple, or None for all the axes."""

from strida.core import dtypes
from strida.core.dtypes import DTypeLike
from strida.core.errors import ArgumentError, blame
from strida.functions.views import reshape
from strida.ops import reductions
from strida.ops.registry import ArrayOperator
from strida.tensor.eager import compute
from strida.tensor.tensor import ArrayLike, Ints, Tensor, as_tensor

__all__ = [
    "all", "any", "argmax", "argmin", "count_nonzero", "cumulative_prod", "cumulative_sum", "max",
    "mean", "min", "prod", "std", "sum", "var",
]  # fmt: skip


def sum(
    x: ArrayLike,
    /,
    axis: Ints | None = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
) -> Tensor:
    """Small integers are summed in 64 bits, and half types in float32."""
    return compute(reductions.SUM, x, axis, dtypes.optional_dtype(dtype, "sum"), keepdims)


def prod(
    x: ArrayLike,
    /,
    axis: Ints | None = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
) -> Tensor:
    return compute(reductions.PROD, x, axis, dtypes.optional_dtype(dtype, "prod"), keepdims)


def max(x: ArrayLike, /, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
    """NaN propagates."""
    return compute(reductions.MAX, x, axis, keepdims)


def min(x: ArrayLike, /, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
    """NaN propagates."""
    return compute(reductions.MIN, x, axis, keepdims)


def all(x: ArrayLike, /, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
    return compute(reductions.ALL, x, axis, keepdims)


def any(x: ArrayLike, /, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
    return compute(reductions.ANY, x, axis, keepdims)


def argmax(x: ArrayLike, /, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
    """Where the first maximum lies. Over several axes: its row-major position within them."""
    return compute(reductions.ARGMAX, x, axis, keepdims)


def argmin(x: ArrayLike, /, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
    """Where the first minimum lies. Over several axes: its row-major position within them."""
    return compute(reductions.ARGMIN, x, axis, keepdims)


def count_nonzero(x: ArrayLike, /, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
    return compute(reductions.COUNT_NONZERO, x, axis, keepdims)


def mean(x: ArrayLike, /, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
    """Integers give float64. The mean of no elements is NaN."""
    return compute(reductions.MEAN, x, axis, keepdims)


def var(
    x: ArrayLike, /, axis: Ints | None = None, *, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """The sum of squared deviations over N - correction. Use 1 for the sample variance."""
    return compute(reductions.VAR, x, axis, correction, keepdims)


def std(
    x: ArrayLike, /, axis: Ints | None = None, *, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """The square root of `var`."""
    return compute(reductions.STD, x, axis, correction, keepdims)


def _running(
    operator: ArrayOperator, x: ArrayLike, axis: Ints | None, dtype: DTypeLike | None, initial: bool
) -> Tensor:
    if axis is None:
        with blame(operator.name):
            x = as_tensor(x)
            if x.ndim > 1:
                raise ArgumentError(f"shape {x.shape} has several axes, so it needs `axis`")
        x, axis = x if x.ndim else reshape(x, 1), 0
    return compute(operator, x, axis, dtypes.optional_dtype(dtype, operator.name), initial)


def cumulative_sum(
    x: ArrayLike,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    return _running(reductions.CUMULATIVE_SUM, x, axis, dtype, include_initial)


def cumulative_prod(
    x: ArrayLike,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    return _running(reductions.CUMULATIVE_PROD, x, axis, dtype, include_initial)
