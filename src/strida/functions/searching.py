"""Sorting, searching and sets."""

from typing import NamedTuple

from strida.functions.indexing import take
from strida.ops import searching
from strida.tensor.eager import composite, compute, compute_all
from strida.tensor.tensor import ArrayLike, Tensor

__all__ = [
    "argsort", "isin", "nonzero", "searchsorted", "sort", "unique_all", "unique_counts",
    "unique_inverse", "unique_values",
]  # fmt: skip


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def sort(
    x: ArrayLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """NaN counts as the largest value."""
    return compute(searching.SORT, x, axis, descending, stable)


def argsort(
    x: ArrayLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """The positions that would sort an axis."""
    return compute(searching.ARGSORT, x, axis, descending, stable)


@composite
def searchsorted(
    x1: ArrayLike, x2: ArrayLike, /, *, side: str = "left", sorter: ArrayLike | None = None
) -> Tensor:
    """Where each element of x2 belongs in x1, which is sorted, or is put in order by `sorter`."""
    line = x1 if sorter is None else take(x1, sorter)
    result: Tensor = compute_all(searching.SEARCHSORTED, (line, x2), side)
    return result


def nonzero(x: ArrayLike, /) -> tuple[Tensor, ...]:
    """For each axis, the positions of the elements that are not zero."""
    return tuple(compute_all(searching.NONZERO, (x,)))


def isin(x1: ArrayLike, x2: ArrayLike, /, *, invert: bool = False) -> Tensor:
    """Whether each element of x1 occurs in x2."""
    result: Tensor = compute_all(searching.ISIN, (x1, x2), invert)
    return result


def unique_values(x: ArrayLike, /) -> Tensor:
    """The distinct elements, in rising order. Each NaN is distinct."""
    return compute(searching.UNIQUE_VALUES, x)


def unique_counts(x: ArrayLike, /) -> UniqueCounts:
    return UniqueCounts(*compute_all(searching.UNIQUE_COUNTS, (x,)))


def unique_inverse(x: ArrayLike, /) -> UniqueInverse:
    return UniqueInverse(*compute_all(searching.UNIQUE_INVERSE, (x,)))


def unique_all(x: ArrayLike, /) -> UniqueAll:
    return UniqueAll(*compute_all(searching.UNIQUE_ALL, (x,)))
