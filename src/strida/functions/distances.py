"""Distances between arrays, and between all pairs of their sub-tensors."""

from strida.core import dtypes, shapes
from strida.core.dtypes import DType
from strida.core.errors import ShapeError
from strida.functions import arithmetic, reductions
from strida.functions.arranging import concat
from strida.functions.products import as_matrix
from strida.functions.types import cast
from strida.functions.views import broadcast_arrays
from strida.tensor.eager import composite
from strida.tensor.tensor import ArrayLike, Ints, Tensor, as_tensor

__all__ = ["distance", "pairwise_distance"]

METRICS = ("euclidean", "manhattan", "cosine", "dot")
# The differences of a block of pairs should stay in the cache.
BLOCK_ELEMENTS = 2**17


def _operands(x: ArrayLike, y: ArrayLike, metric: str) -> tuple[Tensor, Tensor, DType]:
    """Both in the type to compute in, and the type of the result."""
    shapes.one_of(metric, METRICS, "metric")
    x, y = as_tensor(x), as_tensor(y)
    dtypes.require(x.dtype, dtypes.ORDERED, "x")
    dtypes.require(y.dtype, dtypes.ORDERED, "y")
    result = dtypes.inexact(dtypes.promoted(x.dtype, y.dtype))
    return cast(x, dtypes.accumulator(result)), cast(y, dtypes.accumulator(result)), result


def _length(x: Tensor, axes: Ints | None) -> Tensor:
    return arithmetic.root(reductions.sum(x * x, axes))


def _cosine(dots: Tensor, lengths: Tensor) -> Tensor:
    return 1 - arithmetic.clip(dots / lengths, -1, 1)


def _distance(x: Tensor, y: Tensor, metric: str, axes: Ints | None) -> Tensor:
    if metric == "euclidean":
        return arithmetic.root(reductions.sum(arithmetic.squared_difference(x, y), axes))
    if metric == "manhattan":
        return reductions.sum(abs(x - y), axes)
    dots = reductions.sum(x * y, axes)
    if metric == "dot":
        return dots
    x, y = broadcast_arrays(x, y)
    return _cosine(dots, _length(x, axes) * _length(y, axes))


@composite
def distance(
    x: ArrayLike, y: ArrayLike, metric: str = "euclidean", axes: Ints | None = None
) -> Tensor:
    """The distance along `axes`, after broadcasting. "cosine" is 1 minus the similarity."""
    x, y, dtype = _operands(x, y, metric)
    return cast(_distance(x, y, metric, axes), dtype)


@composite
def pairwise_distance(
    x: ArrayLike, y: ArrayLike, metric: str = "euclidean", axes: Ints | None = (1,)
) -> Tensor:
    """The matrix of distances from each of `x.subtensors(axes)` to each of `y.subtensors(axes)`."""
    x, y, dtype = _operands(x, y, metric)
    (a, spanned), (b, other) = _one_per_row(x, axes), _one_per_row(y, axes)
    if spanned != other:
        raise ShapeError(f"axes {axes} span shape {spanned} in x, but {other} in y")
    if metric == "dot":
        return cast(a @ b.T, dtype)
    if metric == "cosine":
        return cast(_cosine(a @ b.T, _length(a, 1)[:, None] * _length(b, 1)), dtype)
    # Real differences, because |a|² + |b|² - 2ab loses all digits for points that are close.
    rows = max(BLOCK_ELEMENTS // max(b.size, 1), 1)
    starts = range(0, max(len(a), 1), rows)
    return cast(concat([_distance(a[n : n + rows, None], b, metric, 2) for n in starts]), dtype)


def _one_per_row(x: Tensor, axes: Ints | None) -> tuple[Tensor, tuple[int, ...]]:
    spanned = tuple(sorted(shapes.as_axes(axes, x.ndim)))
    matrix = as_matrix(x, shapes.other_axes(spanned, x.ndim), spanned)
    return matrix, tuple(x.shape[axis] for axis in spanned)
