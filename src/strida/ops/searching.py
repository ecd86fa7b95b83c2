"""Sorting, searching and sets."""

import numpy as np

from strida.core import dtypes, shapes
from strida.core.dtypes import INT64, Array
from strida.core.errors import ShapeError
from strida.core.spec import UNKNOWN, Spec
from strida.ops.attributes import Membership, SearchSide, SortOrder
from strida.ops.definition import define
from strida.ops.derivatives import Derivative
from strida.ops.emitting import Operators, TensorLike

_POSITIONS = Spec((UNKNOWN,), INT64)


def _sort(x: Array, axis: int, descending: bool, stable: bool) -> Array:
    # Only the two zeros, and NaNs, are equal and yet can be told apart. Without them the much
    # faster unstable sort gives the same result.
    if descending:
        return np.flip(_sort(np.flip(x, axis), axis, False, stable), axis)
    result = x.copy(order="K")
    result.sort(axis)
    if stable and x.dtype.kind not in "biu" and _has_both_zeros(x):
        result[...] = x
        result.sort(axis, stable=True)
    return result


def _has_both_zeros(x: Array) -> bool:
    if x.dtype.kind == "c":
        return True
    # -0.0 has the bits of the lowest signed integer.
    bits = x.view(f"i{x.itemsize}")
    return bool(x.size and bits.min() == -(1 << 8 * x.itemsize - 1))


def _argsort(x: Array, axis: int, descending: bool, stable: bool) -> Array:
    shapes.as_axis(axis, x.ndim)
    if not descending:
        return x.argsort(axis, stable=bool(stable))
    # Sorting the reversed line and reversing the result keeps equal elements in order.
    backward = np.flip(np.flip(x, axis).argsort(axis, stable=bool(stable)), axis)
    positions: Array = x.shape[axis] - 1 - backward
    return positions


def _infer_sort(x: Spec, axis: int, descending: bool, stable: bool) -> Spec:
    shapes.as_axis(axis, x.ndim)
    return x


def _sort_derivative(
    f: Operators, dy: TensorLike, x: TensorLike, axis: int, descending: bool
) -> TensorLike:
    order = f.argsort(x, axis=axis, descending=descending, stable=True)
    indices: list[Array | TensorLike] = list(np.indices(x.shape, sparse=True))
    indices[axis] = order
    return f.scatter_add(dy, *indices, to=x.shape, key=(True,) * x.ndim)


def _infer_searchsorted(line: Spec, values: Spec, side: str) -> Spec:
    shapes.one_of(side, ("left", "right"), "side")
    if line.ndim != 1:
        raise ShapeError(f"the sorted array must have one axis, not shape {line.shape}")
    return Spec(values.shape, INT64)


def _infer_nonzero(x: Spec) -> list[Spec]:
    if x.ndim == 0:
        raise ShapeError("it needs an array with at least one axis")
    return [_POSITIONS] * x.ndim


def _distinct(x: Spec) -> Spec:
    return Spec((UNKNOWN,), x.dtype)


def _places(x: Spec) -> Spec:
    return Spec(x.shape, INT64)


# fmt: off
SORT = define("sort", "Sorted along an axis", _sort, _infer_sort,
              Derivative("x axis descending", _sort_derivative), record=SortOrder)
ARGSORT = define("argsort", "The positions that would sort an axis", _argsort,
                 lambda *arguments: _places(_infer_sort(*arguments)), record=SortOrder)
SEARCHSORTED = define("searchsorted", "Where values belong in a sorted array",
                      np.ndarray.searchsorted, _infer_searchsorted, record=SearchSide)
NONZERO = define("nonzero", "The positions of the elements that are not zero", np.ndarray.nonzero,
                 _infer_nonzero)
ISIN = define("isin", "Whether each element is in another array",
              lambda x, among, invert: np.isin(x, among, invert=invert),
              lambda x, among, invert: Spec(x.shape, dtypes.BOOL), record=Membership)
UNIQUE_VALUES = define("unique_values", "The distinct elements",
                       lambda x: np.unique(x, equal_nan=False), _distinct)
UNIQUE_COUNTS = define("unique_counts", "The distinct elements, and how often each occurs",
                       np.unique_counts, lambda x: [_distinct(x), _POSITIONS])
UNIQUE_INVERSE = define("unique_inverse", "The distinct elements, and which one each element is",
                        np.unique_inverse, lambda x: [_distinct(x), _places(x)])
UNIQUE_ALL = define("unique_all", "The distinct elements, with positions, inverse and counts",
                    np.unique_all, lambda x: [_distinct(x), _POSITIONS, _places(x), _POSITIONS])
# fmt: on
