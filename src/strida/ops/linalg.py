"""Factorisations and solvers, on stacks of matrices."""

from collections.abc import Callable
from typing import Any

import numpy as np

from strida.core import dtypes, shapes
from strida.core.dtypes import Array
from strida.core.errors import ShapeError
from strida.core.spec import Shape, Spec
from strida.ops import linalg_derivatives as rules
from strida.ops.attributes import (
    Attributes,
    CholeskyFactor,
    NoAttributes,
    QrMode,
    SvdShape,
)
from strida.ops.definition import define, result_type, result_types
from strida.ops.derivatives import Derivative
from strida.ops.registry import ArrayOperator, NumpyFunction


def _matrices(x: Spec, square: bool) -> tuple[Shape, int, int]:
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        kind = "square matrix" if square else "matrix"
        raise ShapeError(f"it needs a {kind} or a stack of them, not shape {x.shape}")
    return x.shape[:-2], x.shape[-2], x.shape[-1]


def _taking_halves(function: NumpyFunction, arrays: int = 1) -> NumpyFunction:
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
    function: NumpyFunction,
    results: Callable[..., list[Shape]],
    *derivatives: Derivative,
    square: bool = True,
    record: Callable[..., Attributes] = NoAttributes,
) -> ArrayOperator:
    """`results(rows, columns, *options)` gives the shapes for one matrix."""
    function = _taking_halves(function)

    def infer(x: Spec, *options: object) -> list[Spec]:
        stack, rows, columns = _matrices(x, square)
        cores = results(rows, columns, *options)
        types = result_types(function, (x.dtype,), *options)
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
                   lambda n, _, upper: [(n, n)], Derivative("y upper", rules.cholesky),
                   record=CholeskyFactor)
DET = _define("det", "The determinant", np.linalg.det, lambda n, _: [()],
              Derivative("x y", rules.determinant))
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
               lambda n, _: [(n,), (n, n)], Derivative("dy2 y y2 used slices", rules.eigh))
EIGVALSH = _define("eigvalsh", "Eigenvalues of a Hermitian matrix", np.linalg.eigvalsh,
                   lambda n, _: [(n,)], Derivative("x", rules.eigvalsh))
QR = _define("qr", "The QR factorisation", np.linalg.qr, _qr_shapes,
             Derivative("dy2 x y y2", rules.qr), square=False, record=QrMode)
SVD = _define("svd", "The singular value decomposition", np.linalg.svd, _svd_shapes,
              Derivative("dy2 dy3 y y2 y3 used slices", rules.svd), square=False, record=SvdShape)
SVDVALS = _define("svdvals", "Singular values", np.linalg.svdvals,
                  lambda rows, columns: [(min(rows, columns),)], Derivative("x", rules.svdvals),
                  square=False)
PINV = define("pinv", "The pseudo-inverse", _pinv, _infer_pinv, Derivative("x y", rules.pinv))
SOLVE = define("solve", "The solution of a linear system", _solve, _infer_solve,
               Derivative("x y shape2", rules.solve_by_matrix),
               Derivative("x shape2", rules.solve_by_right))
# fmt: on
