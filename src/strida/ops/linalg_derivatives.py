"""The gradient rules of the factorisations and solvers in `linalg.py`."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from strida.core import dtypes
from strida.core.dtypes import Array
from strida.core.spec import Shape
from strida.ops.derivatives import SlicesRead
from strida.ops.emitting import Operators, TensorLike, cast

# NumPy factorises in float64 whatever the type. A value is off by this much of the largest.
LAPACK_ERROR = 32 * float(np.finfo(np.float64).eps)


def solve_by_right(f: Operators, dy: TensorLike, x: TensorLike, shape2: Shape) -> TensorLike:
    return f.solve(x.mT, dy[..., None])[..., 0] if len(shape2) == 1 else f.solve(x.mT, dy)


def solve_by_matrix(
    f: Operators, dy: TensorLike, x: TensorLike, y: TensorLike, shape2: Shape
) -> TensorLike:
    right = solve_by_right(f, dy, x, shape2)
    return -(right[..., None] * y[..., None, :] if len(shape2) == 1 else right @ y.mT)


def _eps(x: TensorLike) -> float:
    return float(dtypes.float_info(x.dtype).eps)


def determinant(f: Operators, dy: TensorLike, x: TensorLike, y: TensorLike) -> TensorLike:
    """The cofactors. A singular matrix has them too, though it has no inverse."""
    eye, det = np.eye(x.shape[-1], dtype=bool), y[..., None, None]
    # Rounding leaves most singular matrices a tiny determinant, and the terms of the usual
    # formula's own derivative then cancel. This measure ignores how rows and columns are scaled.
    sensitivity = abs(x * f.inv(f.where(det == 0, eye, x)).mT)
    is_near = f.any(sensitivity > _eps(x) ** -0.5, axis=(-2, -1), keepdims=True)
    is_near = is_near & ~f.any(f.isinf(x), axis=(-2, -1), keepdims=True)  # SVD needs finite input.
    is_singular = (det == 0) | is_near
    # Each formula gets the identity in place of the matrices that the other one is for.
    usual = det * f.inv(f.where(is_singular, eye, x)).mT
    u, values, vh = f.several("svd", f.where(is_singular, x, eye), full_matrices=False)
    others = f.prod(f.where(eye, 1, values[..., None]), axis=-2, keepdims=True)
    singular = f.det(u @ vh)[..., None, None] * ((u * others) @ vh)
    return dy[..., None, None] * f.where(is_singular, singular, usual)


def _symmetric(x: TensorLike) -> TensorLike:
    """A symmetric matrix can only change symmetrically."""
    return (x + x.mT) * 0.5


def cholesky(f: Operators, dy: TensorLike, y: TensorLike, upper: bool) -> TensorLike:
    lower, dy = (y.mT, dy.mT) if upper else (y, dy)
    size = y.shape[-1]
    halved_triangle = (np.tri(size) - np.eye(size) / 2).astype(y.dtype)
    inverse = f.inv(lower)
    return _symmetric(inverse.mT @ ((lower.mT @ dy) * halved_triangle) @ inverse)


def _reciprocal(f: Operators, x: TensorLike) -> TensorLike:
    """Zero where x is."""
    return f.where(x == 0, 0, 1 / f.where(x == 0, 1, x))


def _nan_where(f: Operators, is_undefined: TensorLike, gradient: TensorLike) -> TensorLike:
    """Makes whole matrices NaN. As a product, it does so for higher derivatives too."""
    flags = f.any(is_undefined, axis=(-2, -1), keepdims=True)
    return gradient * cast(f, f.where(flags, np.nan, 1.0), gradient.dtype)


def _has_gradient(f: Operators, columns: TensorLike) -> TensorLike:
    return f.any(columns != 0, axis=-2, keepdims=True)


def _may_hide_gradient(shape: Shape, slices: SlicesRead, own: int, values: int) -> Array:
    """The elements of result `own` whose gradient may be zero although the loss depends on them.

    At repeated values, a function of the values that is zero there may have multiplied the vectors.
    That cannot be if the loss does not read the values, or reads only slices of other vectors.
    """
    if slices[values] == []:
        return np.full(shape, False)
    keys = slices[own]
    is_read = np.full(shape, keys is None)
    for key in keys or ():
        is_read[(*key, ...)] = True
    return is_read


def _turning(
    f: Operators, values: TensorLike, overlaps: TensorLike, is_read: TensorLike, may_hide: Array
) -> tuple[TensorLike, TensorLike]:
    """The gradient of how each pair of vectors turns, and the pairs for which it is undetermined.

    It is a difference of two overlaps, divided by the gap between the values. A gap that rounding
    could have made is a tie if it is also small beside its own values, or if the overlaps cancel.
    """
    across, eps = values[..., None, :], _eps(values)
    gaps, difference = across - across.mT, overlaps - overlaps.mT
    largest, tolerance = f.max(abs(across), axis=-1, keepdims=True), math.pow(eps, 2 / 3)
    is_near = abs(gaps) <= max(8 * eps, 1000 * LAPACK_ERROR) * largest
    is_tie = abs(gaps) <= tolerance * abs(across) + LAPACK_ERROR * largest
    cancels = abs(difference) < tolerance * abs(overlaps + overlaps.mT)
    is_undetermined = (is_read & is_near & (is_tie | cancels)) | ((gaps == 0) & may_hide)
    is_pair = ~np.eye(values.shape[-1], dtype=bool)
    return difference * _reciprocal(f, gaps), is_undetermined & is_pair


def eigh(
    f: Operators,
    dy: TensorLike,
    dy2: TensorLike,
    y: TensorLike,
    y2: TensorLike,
    used: Sequence[bool],
    slices: SlicesRead,
) -> TensorLike:
    through_values = y2 * dy[..., None, :]
    if not y.size or not used[1]:
        return _symmetric(through_values @ y2.mT)
    may_hide = np.any(_may_hide_gradient(y2.shape, slices, 1, 0), -2, keepdims=True)
    turning, repeats = _turning(f, y, y2.mT @ dy2, _has_gradient(f, dy2), may_hide)
    return _nan_where(f, repeats, _symmetric((through_values + y2 @ turning * 0.5) @ y2.mT))


def eigvalsh(f: Operators, dy: TensorLike, x: TensorLike) -> TensorLike:
    _, vectors = f.several("eigh", x)
    return (vectors * dy[..., None, :]) @ vectors.mT


def svdvals(f: Operators, dy: TensorLike, x: TensorLike) -> TensorLike:
    u, _, vh = f.several("svd", x, full_matrices=False)
    return (u * dy[..., None, :]) @ vh


def svd(
    f: Operators,
    dy: TensorLike,
    dy2: TensorLike,
    dy3: TensorLike,
    y: TensorLike,
    y2: TensorLike,
    y3: TensorLike,
    used: Sequence[bool],
    slices: SlicesRead,
) -> TensorLike:
    if not y2.size or not (used[0] or used[2]):
        rank = y2.shape[-1]
        return (y[..., :rank] * dy2[..., None, :]) @ y3[..., :rank, :]
    left = y, dy, _may_hide_gradient(y.shape, slices, 0, 1)
    right = y3.mT, dy3.mT, _may_hide_gradient(y3.shape, slices, 2, 1).mT
    if y.shape[-2] >= y3.shape[-1]:
        return _tall_svd_derivative(f, left, y2, dy2, right)
    return _tall_svd_derivative(f, right, y2, dy2, left).mT


def _first_columns(
    f: Operators, basis: TensorLike, gradient: TensorLike, rank: int
) -> tuple[TensorLike, TensorLike]:
    """An orthogonal matrix and its gradient, without the columns that were added to complete it.

    One added column is the normal of the others, and turns with them. Several are arbitrary.
    """
    first, added, of_added = basis[..., :rank], basis[..., rank:], gradient[..., rank:]
    if added.shape[-1] == 1:
        return first, gradient[..., :rank] - added @ (of_added.mT @ first)
    return first, _nan_where(f, of_added != 0, gradient[..., :rank])


_Side: TypeAlias = tuple[TensorLike, TensorLike, Array]


def _tall_svd_derivative(
    f: Operators, longer: _Side, values: TensorLike, dvalues: TensorLike, shorter: _Side
) -> TensorLike:
    """U and V each come with their gradient, and with where it may be hidden."""
    (whole_u, whole_du, u_may_hide), (v, dv, v_may_hide) = longer, shorter
    rank, across = values.shape[-1], values[..., None, :]
    u, du = _first_columns(f, whole_u, whole_du, rank)
    u_may_hide, v_may_hide = (
        np.any(x[..., :rank], -2, keepdims=True) for x in (u_may_hide, v_may_hide)
    )
    left, right = u.mT @ whole_du[..., :rank], v.mT @ dv
    is_read = _has_gradient(f, whole_du[..., :rank]) | _has_gradient(f, dv)
    turning, repeats = _turning(f, values, left + right, is_read, u_may_hide | v_may_hide)
    opposed = left - right
    inner = turning + (opposed - opposed.mT) * _reciprocal(f, across + across.mT)
    result = u * dvalues[..., None, :] + u @ inner * 0.5
    if u.shape[-2] > rank:
        # U can also turn out of its own span, where the singular values are all zero.
        result = result + (du - u @ left) * _reciprocal(f, across)
        is_zero = across <= LAPACK_ERROR * across[..., :1]
        reads_added = f.any(whole_du[..., rank:] != 0, axis=(-2, -1), keepdims=True)
        repeats = (
            repeats
            | (is_zero & (_has_gradient(f, du) | reads_added))
            | ((across == 0) & u_may_hide)
        )
    return _nan_where(f, repeats, result @ v.mT)


def qr(
    f: Operators, dy: TensorLike, dy2: TensorLike, x: TensorLike, y: TensorLike, y2: TensorLike
) -> TensorLike:
    rank = min(x.shape[-2:])
    (q, dq), r, dr = _first_columns(f, y, dy, rank), y2[..., :rank, :rank], dy2[..., :rank, :]
    # A wide matrix is a square one with further columns, which Q merely turns.
    dq = dq + x[..., rank:] @ dr[..., rank:].mT
    inner = r @ dr[..., :rank].mT - dq.mT @ q
    lower = np.tri(rank, dtype=bool)
    mirrored = f.where(lower, inner, inner.mT)
    # From the first column that depends on earlier ones, the factors are arbitrary.
    rounding = LAPACK_ERROR * f.sum(abs(r), axis=-2, keepdims=True)
    is_zero = (abs(r) <= rounding) & np.eye(rank, dtype=bool)
    is_read = _has_gradient(f, dq) | _has_gradient(f, dr[..., :rank])
    is_undetermined = f.any(is_zero, axis=-1, keepdims=True) & is_read & lower.T
    square = f.solve(f.where(is_zero, 1, r), (dq + q @ mirrored).mT).mT
    return _nan_where(f, is_undetermined, f.concat(square, q @ dr[..., rank:], axis=-1))


def pinv(f: Operators, dy: TensorLike, x: TensorLike, y: TensorLike) -> TensorLike:
    off_columns, off_rows = dy.mT - x @ (y @ dy.mT), dy.mT - (dy.mT @ y) @ x
    return off_columns @ y @ y.mT + y.mT @ y @ off_rows - y.mT @ dy @ y.mT
