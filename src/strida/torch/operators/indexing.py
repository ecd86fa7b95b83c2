"""Reading and writing at tensors of indices."""

from collections.abc import Sequence
from typing import Any

import strida as sd
from strida import nn
from strida.core import dtypes, shapes
from strida.core.spec import Spec
from strida.functions.types import cast
from strida.nn.lookup import checked_below
from strida.ops.attributes import GatherKey, ScatterKey
from strida.tensor.dispatch import emit
from strida.tensor.tensor import Tensor
from strida.torch.operators.arranging import slice_of
from strida.torch.operators.table import Unsupported, rule

Key = Sequence[Tensor | None]  # For each leading axis its indices, or None for the whole axis.


def _parts(key: Key) -> tuple[tuple[bool, ...], list[Tensor]]:
    indices = [each for each in key if each is not None]
    if any(each.dtype.kind != "i" for each in indices):
        raise Unsupported("it is indexed by a mask")
    return tuple(each is not None for each in key), indices


@rule("index.Tensor", "_unsafe_index.Tensor", types="kept")
def index(x: Tensor, key: Key) -> Tensor:
    is_indexed, indices = _parts(key)
    result: Tensor = emit("gather", [x, *indices], GatherKey(is_indexed))
    return result


def _summed_at(values: Tensor, key: Key, shape: Sequence[int]) -> Tensor:
    is_indexed, indices = _parts(key)
    result: Tensor = emit("scatter_add", [values, *indices], ScatterKey(tuple(shape), is_indexed))
    return result


@rule("index_put", "_unsafe_index_put", types="kept")
def index_put(x: Tensor, key: Key, values: Tensor, accumulates: bool = False) -> Tensor:
    values, mask = cast(values, x.dtype), key[0]
    if len(key) == 1 and mask is not None and mask.dtype == dtypes.BOOL and not values.ndim:
        mask = mask[(..., *[None] * (x.ndim - mask.ndim))]
        return sd.where(mask, x + values if accumulates else values, x)
    if accumulates:
        return x + _summed_at(values, key, x.shape)
    is_indexed, indices = _parts(key)
    result: Tensor = emit("scatter", [x, values, *indices], GatherKey(is_indexed))
    return result


def _along(x: Tensor, axis: int, indices: Tensor) -> Key:
    return [*[None] * (axis % x.ndim), indices]


def _checked(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """These operators refuse a negative index, where plain indexing counts from the end."""
    if not x.ndim:
        raise Unsupported("it indexes a tensor without axes")
    return checked_below(indices, x.shape[axis], "an index")


@rule("index_select", types="kept")
def index_select(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    indices = _checked(x, axis, indices).reshape(indices.size)
    return index(x, _along(x, axis, indices))


def _coordinates(x: Tensor, axis: int, indices: Tensor) -> Key:
    """The indices along one axis, and each element's own position along the others."""
    checked, ones = _checked(x, axis, indices), (1,) * x.ndim
    if indices.ndim != x.ndim:
        raise Unsupported("its indices have another number of axes than its input")
    return [
        checked
        if n == axis % x.ndim
        else sd.arange(size).reshape(shapes.with_extent(ones, n, size))
        for n, size in enumerate(indices.shape)
    ]


@rule("gather", types="kept")
def gather(x: Tensor, axis: int, indices: Tensor, sparse_grad: bool) -> Tensor:
    return index(x, _coordinates(x, axis, indices))


@rule("scatter.src", "scatter.value", types="kept")
def scatter(
    x: Tensor, axis: int, indices: Tensor, values: Any, accumulates: bool = False
) -> Tensor:
    key, values = _coordinates(x, axis, indices), cast(values, x.dtype)
    used = values[tuple(map(slice, indices.shape))] if values.ndim else values
    return index_put(x, key, used, accumulates)


@rule("scatter_add")
def scatter_add(x: Tensor, axis: int, indices: Tensor, values: Tensor) -> Tensor:
    return scatter(x, axis, indices, values, accumulates=True)


@rule("slice_scatter", types="kept")
def slice_scatter(
    x: Tensor, values: Tensor, axis: int, start: int | None, end: int | None, step: int
) -> Tensor:
    positions = sd.arange(x.shape[axis])[slice_of(start, end, step)]
    return index_put(x, _along(x, axis, positions), values)


@rule("select_scatter", types="kept")
def select_scatter(x: Tensor, values: Tensor, axis: int, position: int) -> Tensor:
    size = x.shape[axis]
    is_chosen = sd.arange(size) == position % size
    is_chosen = is_chosen.reshape(shapes.with_extent((1,) * x.ndim, axis % x.ndim, size))
    return sd.where(is_chosen, sd.expand_dims(cast(values, x.dtype), axis=axis), x)


@rule("embedding", types="kept")
def embedding(table: Tensor, indices: Tensor, *options_of_gradient: object) -> Tensor:
    return nn.embedding(indices, table)


@rule("embedding_dense_backward")
def embedding_backward(
    dy: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool, *, like: Spec
) -> Tensor:
    if by_frequency:
        counts = _summed_at(cast(1, dy.dtype), [indices], (rows,))
        dy = dy / index(counts, [indices])[..., None]
    if padding >= 0:
        dy = sd.where((indices == padding)[..., None], 0, dy)
    return _summed_at(dy, [indices], like.shape)
