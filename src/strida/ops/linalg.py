"""Factorisations and solvers, on stacks of matrices."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from strida.core import dtypes, shapes
from strida.core.dtypes import Array
from strida.core.errors import ShapeError
from strida.core.spec import Shape, Spec
from strida.ops.attributes import (
    Attributes,
    CholeskyFactor,
    NoAttributes,
    QrMode,
    SvdShape,
)
from strida.ops.definition import define, result_type, result_types
from strida.ops.derivatives import Derivative, SlicesRead
from strida.ops.emitting import Operators, TensorLike, cast
from strida.ops.registry import ArrayOperator

# NumPy factorises in float64 whatever the type. A value is off by this much of the largest.
LAPACK_ERROR = 32 * float(np.finfo(np.float64).eps)


def _matrices(x: Spec, square: bool) -> tuple[Shape, int, int]:
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        kind = "square matrix" if square else "matrix"
        raise ShapeError(f"it needs a {kind} or a stack of them, not shape {x.shape}")
    return x.shape[:-2], x.shape[-2], x.shape[-1]


def _taking_halves(function: Callable[..., Any], arrays: int = 1) -> Callable[..., Any]:
    """LAPACK has no half types, so they are computed in float32 and rounded."""

    def call(*arguments: Any) -> Any:
        given = arguments[:arrays]
        if not any(x.itemsize == 2 and dtypes.is_float(x.dtype) for x in given):
            return function(*arguments)
        dtype = dtypes.promoted(*(x.dtype for x in given))
        results = function(
            *(x.astype(dtypes.accumulator(dtype)) for x in given), *arguments[arrays:]
        )
        parts = results if isinstance(results, tuple) else (results,)
        rounded = tuple(part if part.dtype.kind == "c" else part.astype(dtype) for part in parts)
        return rounded if isinstance(results, tuple) else rounded[0]

    return call


_solve = _taking_halves(np.linalg.solve, 2)
_numpy_pinv = _taking_halves(lambda x, rtol: np.linalg.pinv(x, rtol=rtol))


def _define(
    name: str,
    summary: str,
    function: Callable[..., Any],
    results: Callable[..., list[Shape]],
    *derivatives: Derivative,
    square: bool = True,
    record: Callable[..., Attributes] = NoAttributes,
) -> ArrayOperator:
    """`results(rows, columns, *options)` gives the shapes for one matrix."""
    function = _taking_halves(function)

    def infer(x: Spec, *attributes: Any) -> list[Spec]:
        stack, rows, columns = _matrices(x, square)
        cores = results(rows, columns, *attributes)
        types = result_types(function, (x.dtype,), *attributes)
        return [Spec(stack + core, dtype) for core, dtype in zip(cores, types, strict=True)]

    return define(name, summary, function, infer, *derivatives, record=record)


def _complex(x: Array) -> Array:
    """NumPy gives real eigenvalues where it can, but a type must not depend on values."""
    return x.astype(np.result_type(x.dtype, np.complex64), copy=False)


def _qr_shapes(rows: int, columns: int, mode: str) -> list[Shape]:
    inner = rows if mode == "complete" else min(rows, columns)
    return [(rows, inner), (inner, columns)]


def _svd_shapes(rows: int, columns: int, full_matrices: bool) -> list[Shape]:
    rank = min(rows, columns)
    left, right = (rows, columns) if full_matrices else (rank, rank)
    return [(rows, left), (rank,), (right, columns)]


def _infer_solve(a: Spec, b: Spec) -> Spec:
    stack, size, _ = _matrices(a, square=True)
    if not b.ndim or b.shape[-2:][0] != size:
        raise ShapeError(f"matrices of shape {a.shape} need {size} rows, not shape {b.shape}")
    shape = shapes.broadcast(stack, b.shape[:-2]) + b.shape[-2:]
    return Spec(shape, result_type(_solve, [a, b]))


def _solve_by_right(f: Operators, dy: TensorLike, x: TensorLike, shape2: Shape) -> TensorLike:
    return f.solve(x.mT, dy[..., None])[..., 0] if len(shape2) == 1 else f.solve(x.mT, dy)


def _solve_by_matrix(
    f: Operators, dy: TensorLike, x: TensorLike, y: TensorLike, shape2: Shape
) -> TensorLike:
    right = _solve_by_right(f, dy, x, shape2)
    return -(right[..., None] * y[..., None, :] if len(shape2) == 1 else right @ y.mT)


def _eps(x: TensorLike) -> float:
    return float(dtypes.float_info(x.dtype).eps)


def _det_derivative(f: Operators, dy: TensorLike, x: TensorLike, y: TensorLike) -> TensorLike:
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


def _cholesky_derivative(f: Operators, dy: TensorLike, y: TensorLike, upper: bool) -> TensorLike:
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


def _eigh_derivative(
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


def _eigvalsh_derivative(f: Operators, dy: TensorLike, x: TensorLike) -> TensorLike:
    _, vectors = f.several("eigh", x)
    return (vectors * dy[..., None, :]) @ vectors.mT


def _svdvals_derivative(f: Operators, dy: TensorLike, x: TensorLike) -> TensorLike:
    u, _, vh = f.several("svd", x, full_matrices=False)
    return (u * dy[..., None, :]) @ vh


def _svd_derivative(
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


def _qr_derivative(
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


def _pinv_derivative(f: Operators, dy: TensorLike, x: TensorLike, y: TensorLike) -> TensorLike:
    off_columns, off_rows = dy.mT - x @ (y @ dy.mT), dy.mT - (dy.mT @ y) @ x
    return off_columns @ y @ y.mT + y.mT @ y @ off_rows - y.mT @ dy @ y.mT


def _pinv(x: Array, rtol: Array) -> Any:
    if not x.size:  # NumPy would skip its checks, and keep an integer type.
        return np.empty(*_infer_pinv(Spec(x.shape, x.dtype), Spec(rtol.shape, rtol.dtype)))
    return _numpy_pinv(x, rtol)


def _infer_pinv(x: Spec, rtol: Spec) -> Spec:
    stack, rows, columns = _matrices(x, square=False)
    if shapes.broadcast(stack, rtol.shape) != stack:
        raise ShapeError(f"rtol has shape {rtol.shape} for a stack of shape {stack}")
    return Spec((*stack, columns, rows), result_type(_numpy_pinv, [x], 0.0))


# fmt: off
CHOLESKY = _define("cholesky", "The triangular factor of a positive definite matrix",
                   lambda x, upper: np.linalg.cholesky(x, upper=upper),
                   lambda n, _, upper: [(n, n)], Derivative("y upper", _cholesky_derivative),
                   record=CholeskyFactor)
DET = _define("det", "The determinant", np.linalg.det, lambda n, _: [()],
              Derivative("x y", _det_derivative))
SLOGDET = _define("slogdet", "The sign and the logarithm of the determinant", np.linalg.slogdet,
                  lambda n, _: [(), ()],
                  Derivative("dy2 x", lambda f, dy, dy2, x: dy2[..., None, None] * f.inv(x).mT))
INV = _define("inv", "The inverse", np.linalg.inv, lambda n, _: [(n, n)],
              Derivative("y", lambda f, dy, y: -(y.mT @ dy @ y.mT)))
EIG = _define("eig", "Eigenvalues and eigenvectors",
              lambda x: tuple(map(_complex, np.linalg.eig(x))), lambda n, _: [(n,), (n, n)])
EIGVALS = _define("eigvals", "Eigenvalues", lambda x: _complex(np.linalg.eigvals(x)),
                  lambda n, _: [(n,)])
EIGH = _define("eigh", "Eigenvalues and eigenvectors of a Hermitian matrix", np.linalg.eigh,
               lambda n, _: [(n,), (n, n)], Derivative("dy2 y y2 used slices", _eigh_derivative))
EIGVALSH = _define("eigvalsh", "Eigenvalues of a Hermitian matrix", np.linalg.eigvalsh,
                   lambda n, _: [(n,)], Derivative("x", _eigvalsh_derivative))
QR = _define("qr", "The QR factorisation", np.linalg.qr, _qr_shapes,
             Derivative("dy2 x y y2", _qr_derivative), square=False, record=QrMode)
SVD = _define("svd", "The singular value decomposition", np.linalg.svd, _svd_shapes,
              Derivative("dy2 dy3 y y2 y3 used slices", _svd_derivative), square=False,
              record=SvdShape)
SVDVALS = _define("svdvals", "Singular values", np.linalg.svdvals,
                  lambda rows, columns: [(min(rows, columns),)],
                  Derivative("x", _svdvals_derivative), square=False)
PINV = define("pinv", "The pseudo-inverse", _pinv, _infer_pinv, Derivative("x y", _pinv_derivative))
SOLVE = define("solve", "The solution of a linear system", _solve, _infer_solve,
               Derivative("x y shape2", _solve_by_matrix), Derivative("x shape2", _solve_by_right))
# fmt: on
