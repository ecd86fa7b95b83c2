"""Looking rows up in a table."""

from strida.core import dtypes, shapes
from strida.core.errors import BoundsError, ShapeError
from strida.functions.indexing import take
from strida.functions.types import cast
from strida.nn.activations import constant_where
from strida.nn.compiling import compiled
from strida.ops.attributes import UpperBound
from strida.tensor.dispatch import emit
from strida.tensor.tensor import ArrayLike, Tensor, as_tensor


@compiled("indices", "weight")
def embedding(indices: ArrayLike, weight: ArrayLike, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` at the indices. The row `padding_idx` gets no gradient."""
    indices, weight = as_tensor(indices), as_tensor(weight)
    if weight.ndim != 2:
        raise ShapeError(f"the weight must have a row for each index, not the shape {weight.shape}")
    count = weight.shape[0]
    indices = checked_below(indices, count, "an index into the embedding table")
    rows = take(weight, indices, axis=0)
    if padding_idx is None:
        return rows
    if not -count <= (padding_idx := shapes.as_int(padding_idx, "padding_idx")) < count:
        raise BoundsError(f"padding_idx is {padding_idx}, but the table has {count} rows")
    return constant_where((indices == padding_idx % count)[..., None], rows)


def checked_below(values: Tensor, bound: int, subject: str) -> Tensor:
    """The integers as int64. A compiled program too refuses one outside 0 to bound - 1.

    A gather alone would count a negative index from the end, and could not say what it stands for.
    """
    dtypes.require(values.dtype, dtypes.SIGNED + dtypes.UNSIGNED, subject)
    flat = cast(values, dtypes.INT64).reshape(values.size)
    checked: Tensor = emit("check_lengths", [flat], UpperBound(bound, subject))
    return checked.reshape(values.shape)
