"""Linear algebra, as in the Array API standard. Each function takes a stack of matrices too."""

import math
from typing import NamedTuple

import numpy as np

from strida.core import dtypes, shapes
from strida.core.dims import larger
from strida.core.dtypes import DTypeLike
from strida.core.errors import ShapeError
from strida.functions import arithmetic, reductions
from strida.functions.arranging import copy, stack
from strida.functions.creation import eye
from strida.functions.products import matmul, tensordot, vecdot
from strida.functions.types import cast, floating
from strida.functions.views import broadcast_to, matrix_transpose, moveaxis, unstack
from strida.ops import linalg
from strida.ops.views import DIAGONAL
from strida.tensor.eager import composite, compute, compute_all, fresh
from strida.tensor.tensor import ArrayLike, Ints, Tensor, as_tensor, wrap

__all__ = [
    "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "matmul",
    "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "outer", "pinv", "qr",
    "slogdet", "solve", "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip

LONGEST_DOT_PRODUCT = 4096


class Eigen(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QR(NamedTuple):
    Q: Tensor
    R: Tensor


class SignedLog(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def cholesky(x: ArrayLike, /, *, upper: bool = False) -> Tensor:
    """The triangular factor of a positive definite matrix."""
    return compute(linalg.CHOLESKY, x, upper)


def det(x: ArrayLike, /) -> Tensor:
    return compute(linalg.DET, x)


def slogdet(x: ArrayLike, /) -> SignedLog:
    """The determinant as a sign and a logarithm, which cannot overflow."""
    return SignedLog(*compute_all(linalg.SLOGDET, (x,)))


def inv(x: ArrayLike, /) -> Tensor:
    return compute(linalg.INV, x)


def solve(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The y for which x1 @ y is x2."""
    result: Tensor = compute_all(linalg.SOLVE, (x1, x2))
    return result


def eig(x: ArrayLike, /) -> Eigen:
    """Eigenvalues and eigenvectors, always complex."""
    return Eigen(*compute_all(linalg.EIG, (x,)))


def eigvals(x: ArrayLike, /) -> Tensor:
    return compute(linalg.EIGVALS, x)


def eigh(x: ArrayLike, /) -> Eigen:
    """For a Hermitian matrix, of which the lower triangle is read. Eigenvalues rise."""
    return Eigen(*compute_all(linalg.EIGH, (x,)))


def eigvalsh(x: ArrayLike, /) -> Tensor:
    return compute(linalg.EIGVALSH, x)


@composite
def qr(x: ArrayLike, /, *, mode: str = "reduced") -> QR:
    shapes.one_of(mode, ("reduced", "complete"), "mode")
    return QR(*compute_all(linalg.QR, (x,), mode))


def svd(x: ArrayLike, /, *, full_matrices: bool = True) -> SVD:
    """x as U @ diag(S) @ Vh. Singular values fall."""
    return SVD(*compute_all(linalg.SVD, (x,), full_matrices))


def svdvals(x: ArrayLike, /) -> Tensor:
    return compute(linalg.SVDVALS, x)


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Tensor:
    """A view of each matrix's diagonal, `offset` above the main one."""
    return compute(DIAGONAL, x, offset)


@composite
def trace(x: ArrayLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    return reductions.sum(diagonal(x, offset=offset), -1, dtype=dtype)


def _matrices(x: ArrayLike) -> Tensor:
    tensor = as_tensor(x)
    if tensor.ndim < 2:
        raise ShapeError(f"it needs a matrix or a stack of them, not shape {tensor.shape}")
    return tensor


def _tolerance(x: Tensor, rtol: ArrayLike | None) -> Tensor:
    if rtol is None:
        rtol = larger(*x.shape[-2:]) * float(
            np.finfo(dtypes.accumulator(dtypes.inexact(x.dtype))).eps
        )
    return as_tensor(rtol)


@composite
def pinv(x: ArrayLike, /, *, rtol: ArrayLike | None = None) -> Tensor:
    """The pseudo-inverse. Singular values up to `rtol` times the largest count as zero."""
    x = _matrices(x)
    result: Tensor = compute_all(linalg.PINV, (x, _tolerance(x, rtol)))
    return result


@composite
def matrix_rank(x: ArrayLike, /, *, rtol: ArrayLike | None = None) -> Tensor:
    """How many singular values exceed `rtol` times the largest."""
    x = _matrices(x)
    values = svdvals(x)
    return reductions.count_nonzero(values > values[..., :1] * _tolerance(x, rtol)[..., None], -1)


@composite
def matrix_power(x: ArrayLike, n: int, /) -> Tensor:
    """x multiplied by itself n times. A negative n inverts it first."""
    base, n = _matrices(x), shapes.as_int(n, "n")
    if base.shape[-1] != base.shape[-2]:
        raise ShapeError(f"it needs a square matrix or a stack of them, not shape {base.shape}")
    if n == 0:
        return copy(
            broadcast_to(
                eye(base.shape[-1], dtype=base.dtype, device=base._peer_device), base.shape
            )
        )
    result = base = inv(base) if n < 0 else base
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result
        if bit == "1":
            result = result @ base
    return copy(result) if n == 1 else result


@composite
def outer(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    a, b = as_tensor(x1), as_tensor(x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ShapeError(f"it takes two vectors, not shapes {a.shape} and {b.shape}")
    return a[:, None] * b


@composite
def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Tensor:
    """The cross product of vectors of three elements. The other axes broadcast."""
    a, b = unstack(x1, axis=axis), unstack(x2, axis=axis)
    if len(a) != 3 or len(b) != 3:
        raise ShapeError(f"the vectors need 3 elements, but have {len(a)} and {len(b)}")
    parts = [a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return fresh(moveaxis(stack(parts, axis=-1), -1, axis))


def _largest(x: Tensor, axis: Ints | None, keepdims: bool = False) -> Tensor:
    """Of magnitudes, so the largest of none is zero."""
    return (reductions.max if x.size else reductions.sum)(x, axis, keepdims=keepdims)


def _like_input(result: Tensor, x: Tensor) -> Tensor:
    return cast(result, x.dtype) if dtypes.is_half(x.dtype) else result


def vector_norm(
    x: ArrayLike, /, *, axis: Ints | None = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """The p-norm along axes. `ord` may also be inf, -inf, or 0 to count what is not zero."""
    if type(x) is Tensor and axis is None and ord == 2 and not keepdims:
        array = x._host
        # A dot product is quick to start, but loses accuracy on long vectors.
        if array is not None and array.size < LONGEST_DOT_PRODUCT and array.dtype.char in "fd":
            return wrap(np.array(math.sqrt(np.vdot(array, array)), array.dtype))
    return _vector_norm(x, axis, keepdims, ord)


@composite
def _vector_norm(x: ArrayLike, axis: Ints | None, keepdims: bool, p: float) -> Tensor:
    x = as_tensor(x)
    return _like_input(_p_norm(floating(x), axis, keepdims, dtypes.as_number(p, "ord")), x)


def _p_norm(x: Tensor, axis: Ints | None, keepdims: bool, p: float) -> Tensor:
    if p == 2:
        squares = arithmetic.squared_difference(x, 0) if x.dtype.kind == "c" else x * x
        return arithmetic.root(reductions.sum(squares, axis, keepdims=keepdims))
    sizes = abs(x)
    if p == math.inf:
        return _largest(sizes, axis, keepdims)
    if p == -math.inf:
        return reductions.min(sizes, axis, keepdims=keepdims)
    if p == 0:
        return reductions.sum(sizes != 0, axis, dtype=sizes.dtype, keepdims=keepdims)
    if p == 1:
        return reductions.sum(sizes, axis, keepdims=keepdims)
    return arithmetic.root(reductions.sum(sizes**p, axis, keepdims=keepdims), p)


@composite
def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """1 and inf take the largest column or row sum, and 2 the largest singular value.

    Their negatives take the smallest. "fro" is Frobenius's norm, and "nuc" the nuclear one.
    """
    shapes.one_of(ord, ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf), "ord")
    x = _matrices(x)
    values = floating(x)
    if ord == "fro":
        norm = _p_norm(values, (-2, -1), False, 2)
    elif isinstance(ord, str):
        norm = reductions.sum(svdvals(values), -1)
    else:
        axis = -2 if abs(ord) == 1 else -1
        sizes = svdvals(values) if abs(ord) == 2 else reductions.sum(abs(values), axis)
        norm = _largest(sizes, -1) if ord > 0 else reductions.min(sizes, -1)
    return _like_input(fresh(norm[..., None, None]) if keepdims else norm, x)
