"""Products of vectors, matrices and tensors."""

import math
from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from strida.core import shapes
from strida.core.errors import NUMPY_ERRORS, BoundsError, ShapeError
from strida.functions.views import moveaxis, permute_dims, reshape
from strida.ops.products import MATMUL, VECDOT
from strida.tensor.eager import composite, compute_all, fresh
from strida.tensor.tensor import ArrayLike, Ints, Tensor, as_tensor, wrap

__all__ = ["matmul", "tensordot", "vecdot"]


def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The matrix product. Leading axes broadcast, and a vector is a row or a column as needed."""
    if type(x1) is type(x2) is Tensor and x1._host is not None and x2._host is not None:
        try:
            result = MATMUL.function(x1._host, x2._host)
            return wrap(result if type(result) is ndarray else np.asarray(result))
        except NUMPY_ERRORS:
            pass
    product: Tensor = compute_all(MATMUL, (x1, x2))
    return product


@composite
def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Tensor:
    """The dot product along an axis, with x1 conjugated. The other axes broadcast."""
    if axis != -1:
        x1, x2 = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    result: Tensor = compute_all(VECDOT, (x1, x2))
    return result


@composite
def tensordot(x1: ArrayLike, x2: ArrayLike, /, *, axes: int | Sequence[Ints] = 2) -> Tensor:
    """The sum of products over pairs of axes: two lists of them, or x1's last n and x2's first."""
    a, b = as_tensor(x1), as_tensor(x2)
    left, right = _paired_axes(axes, a, b)
    if [a.shape[axis] for axis in left] != [b.shape[axis] for axis in right]:
        raise ShapeError(f"axes {left} of shape {a.shape} do not match axes {right} of {b.shape}")
    rows, columns = shapes.other_axes(left, a.ndim), shapes.other_axes(right, b.ndim)
    product = matmul(as_matrix(a, rows, left), as_matrix(b, right, columns))
    shape = (*[a.shape[n] for n in rows], *[b.shape[n] for n in columns])
    return fresh(reshape(product, shape))


def _paired_axes(
    axes: int | Sequence[Ints], a: Tensor, b: Tensor
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if isinstance(axes, tuple | list):
        if len(axes) != 2:
            raise ShapeError(f"axes must be a count or two lists of axes, not {axes}")
        return shapes.as_axes(axes[0], a.ndim), shapes.as_axes(axes[1], b.ndim)
    count = shapes.as_int(axes, "axes")
    if not 0 <= count <= min(a.ndim, b.ndim):
        raise BoundsError(f"shapes {a.shape} and {b.shape} do not have {count} axes to pair")
    return tuple(range(a.ndim - count, a.ndim)), tuple(range(count))


def as_matrix(x: Tensor, rows: tuple[int, ...], columns: tuple[int, ...]) -> Tensor:
    """x with one group of axes merged into rows, and the other into columns."""
    shape = x.shape
    extents = math.prod([shape[n] for n in rows]), math.prod([shape[n] for n in columns])
    return reshape(permute_dims(x, rows + columns), extents)
