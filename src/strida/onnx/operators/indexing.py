"""Reading and writing at indices, and operators whose result's shape depends on the data."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import strida as sd
from strida.core import shapes
from strida.core.errors import BoundsError, ShapeError
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import along, concrete_if_known, known, number, on_host, tensor
from strida.tensor.dispatch import emit
from strida.tensor.symbolic import Symbolic, any_symbolic
from strida.tensor.tensor import Tensor

REDUCTIONS = {
    "add": np.add,
    "mean": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if indices.ndim or isinstance(indices, Symbolic):
        return sd.take(x, indices, axis=axis)
    return x[(*shapes.along(shapes.as_axis(axis, x.ndim), number(indices)), ...)]


def _gathered(x: Tensor, places: Sequence[Tensor]) -> Tensor:
    result: Tensor = emit("gather", [x, *places], ((True,) * len(places),))
    return result


def _element_places(indices: Tensor, axis: int) -> list[Tensor]:
    axis = shapes.as_axis(axis, indices.ndim)
    return [
        indices if n == axis else along(sd.arange(size), n, indices.ndim)
        for n, size in enumerate(indices.shape)
    ]


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return _gathered(x, _element_places(indices, axis))


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch = [along(sd.arange(x.shape[n]), n, indices.ndim - 1) for n in range(batch_dims)]
    return _gathered(x, [*batch, *sd.unstack(indices, axis=-1)])


def _scattered(x: Tensor, places: Sequence[Tensor], updates: Tensor, reduction: str) -> Tensor:
    """Where indices repeat and there is no reduction, the last one wins."""
    shapes.one_of(reduction, ("none", *REDUCTIONS), "reduction")
    if reduction == "add" and any_symbolic([x, updates, *places]):
        return sd.add(x, emit("scatter_add", [updates, *places], (x.shape, (True,) * len(places))))
    key = tuple(map(on_host, places))
    if (
        wanted := _gathered(sd.broadcast_to(tensor(False), x.shape), places).shape
    ) != updates.shape:
        raise ShapeError(f"the updates have shape {updates.shape}, but must have {wanted}")
    if reduction == "none" and any_symbolic([x, updates]):
        # With the places known, each element of the result has one source.
        sources = np.arange(x.size).reshape(x.shape)
        sources[key] = x.size + np.arange(updates.size).reshape(updates.shape)
        return sd.take(sd.concat([x.reshape(-1), updates.reshape(-1)]), sources)
    result = on_host(x).copy()
    if reduction == "none":
        result[key] = on_host(updates)
    else:
        REDUCTIONS[reduction].at(result, key, on_host(updates))
    if reduction == "mean":
        np.add.at(counts := np.ones(x.shape), key, 1)
        result = (result // counts if x.dtype.kind in "iu" else result / counts).astype(x.dtype)
    return tensor(result)


@operator("Scatter", "ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scattered(x, _element_places(indices, axis), updates, reduction)


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scattered(x, sd.unstack(concrete_if_known(indices), axis=-1), updates, reduction)


@operator("TensorScatter")
def update_cache(
    cache: Tensor, update: Tensor, starts: Any = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    shapes.one_of(mode, ("linear", "circular"), "mode")
    room, length = cache.shape[axis], update.shape[axis]
    first = np.zeros(len(cache), np.int64) if starts is None else on_host(starts)
    if mode == "linear" and not ((first >= 0) & (first + length <= room)).all():
        raise BoundsError(f"{length} steps from {first.tolist()} do not fit a cache of {room}")
    steps = (along(sd.arange(room), axis, cache.ndim) - along(tensor(first), 0, cache.ndim)) % room
    new = sd.take_along_axis(update, sd.minimum(steps, length - 1), axis=axis)
    return sd.where(steps < length, new, cache)


@operator("NonZero")
def nonzero(x: Tensor) -> Tensor:
    return tensor(np.stack(np.nonzero(np.atleast_1d(on_host(x)))))


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return sd.take(
        x.reshape(-1) if axis is None else x, np.flatnonzero(on_host(condition)), axis=axis
    )


@operator("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    array = on_host(x).reshape(-1) if axis is None else on_host(x)
    comparable = array.astype(np.float32) if array.dtype.kind == "V" else array
    _, first, inverse, counts = np.unique(comparable, True, True, True, axis)
    order = np.arange(len(first)) if sorted else first.argsort()
    values, inverse = array.take(first[order], axis), order.argsort()[inverse.reshape(-1)]
    return tuple(map(tensor, (values, first[order], inverse, counts[order])))


@operator("TopK")
def top_k(
    x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    count, axis = int(known(k).item()), shapes.as_axis(axis, x.ndim)
    if not 0 <= count <= x.shape[axis]:
        raise ShapeError(f"axis {axis} of shape {x.shape} does not have {count} elements")
    order = sd.argsort(x, axis=axis, descending=bool(largest))[shapes.along(axis, slice(count))]
    return sd.take_along_axis(x, order, axis=axis), order


@operator("Col2Im")
def columns_to_image(
    x: Tensor,
    image: Tensor,
    block: Tensor,
    *,
    dilations: Any = (),
    pads: Any = (),
    strides: Any = (),
) -> Tensor:
    sizes, window = known(image).tolist(), known(block).tolist()
    rank, lead = len(sizes), (len(x), x.shape[1] // math.prod(window))
    pads, ones = pads or (0,) * 2 * rank, (1,) * rank
    padded = [size + pads[n] + pads[rank + n] for n, size in enumerate(sizes)]
    places = []
    for n, (taps, gap, step) in enumerate(
        zip(window, dilations or ones, strides or ones, strict=True)
    ):
        starts = sd.arange(0, padded[n] - (taps - 1) * gap, step)
        places.append(along(sd.arange(taps) * gap, n, 2 * rank) + along(starts, rank + n, 2 * rank))
    values = x.reshape(*lead, *shapes.broadcast(*(each.shape for each in places)))
    key = (False, False, *[True] * rank)
    whole: Tensor = emit("scatter_add", [values, *places], ((*lead, *padded), key))
    return whole[(..., *(slice(pads[n], pads[n] + size) for n, size in enumerate(sizes)))]
