"""Softmax and its logarithm.

A row is *masked* if it holds only minus infinity. Its result is NaN, and its gradient is zero, so
that a caller can replace it. With `return_masked`, a second result says which rows are masked.
"""

import math
from collections.abc import Sequence

import numpy as np

from strida.core import dtypes, shapes
from strida.core.dtypes import BOOL, Array, DType
from strida.core.errors import DTypeError
from strida.core.spec import Spec
from strida.ops import traits
from strida.ops.attributes import Axes, SoftmaxAxes
from strida.ops.definition import define
from strida.ops.derivatives import Derivative, Saving
from strida.ops.emitting import Operators, TensorLike
from strida.ops.reductions import axes_to_reduce


def _result_type(dtype: DType) -> DType:
    if dtype.kind == "c":
        raise DTypeError(f"it needs real numbers, not {dtype}")
    return dtypes.inexact(dtype)


def _infer(x: Spec, axis: Axes, return_masked: bool) -> tuple[Spec, ...]:
    rows = shapes.reduced_shape(x.shape, axes_to_reduce(axis, x.ndim), keepdims=True)
    y = Spec(x.shape, _result_type(x.dtype))
    return (y, Spec(rows, BOOL)) if return_masked else (y,)


def _shifted(x: Array, axis: Axes) -> tuple[Array, Array]:
    """A new array of x minus its row's maximum, and whether each row is masked."""
    wide = x.astype(dtypes.accumulator(_result_type(x.dtype)), copy=False)
    largest = np.maximum.reduce(wide, axis, keepdims=True, initial=-math.inf)
    return np.asarray(wide - largest), largest == -math.inf


@np.errstate(all="ignore")
def _softmax(x: Array, axis: Axes, return_masked: bool) -> Array | tuple[Array, Array]:
    y, is_masked = _shifted(x, axis)
    np.exp(y, out=y)
    y *= 1 / np.add.reduce(y, axis, keepdims=True)
    y = y.astype(_result_type(x.dtype), copy=False)
    return (y, is_masked) if return_masked else y


@np.errstate(all="ignore")
def _log_softmax(x: Array, axis: Axes, return_masked: bool) -> Array | tuple[Array, Array]:
    y, is_masked = _shifted(x, axis)
    # The maximum's exponential is 1, which would swallow tiny terms, so it is left to log1p.
    is_largest, powers = y == 0, np.exp(y)
    powers -= is_largest
    ties = np.add.reduce(is_largest, axis, y.dtype, keepdims=True) - 1
    y -= np.log1p(np.add.reduce(powers, axis, keepdims=True) + ties)
    y = y.astype(_result_type(x.dtype), copy=False)
    return (y, is_masked) if return_masked else y


def _softmax_derivative(
    f: Operators, dy: TensorLike, y: TensorLike, y2: TensorLike, axis: Axes
) -> TensorLike:
    return f.where(y2, 0, y * (dy - f.sum(dy * y, axis=axis, keepdims=True)))


def _log_softmax_derivative(
    f: Operators, dy: TensorLike, y: TensorLike, y2: TensorLike, axis: Axes
) -> TensorLike:
    return f.where(y2, 0, dy - f.exp(y) * f.sum(dy, axis=axis, keepdims=True))


def _with_masked_rows(specs: Sequence[Spec], attributes: SoftmaxAxes) -> Saving:
    """One flag for each row spares the gradient from keeping x."""
    return Saving(
        attributes if attributes.return_masked else attributes._replace(return_masked=True)
    )


# fmt: off
SOFTMAX = define("softmax", "Exponentials divided by their sum along axes", _softmax, _infer,
                 Derivative("y y2 axis", _softmax_derivative, saving=_with_masked_rows),
                 record=SoftmaxAxes, traits=[traits.SOFTMAX])
LOG_SOFTMAX = define("log_softmax", "The logarithm of the softmax", _log_softmax, _infer,
                     Derivative("y y2 axis", _log_softmax_derivative, saving=_with_masked_rows),
                     record=SoftmaxAxes, traits=[traits.SOFTMAX])
# fmt: on
