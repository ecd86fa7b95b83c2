"""Gathers and scatters: reading and writing at indices."""

import math
from collections.abc import Sequence

import numpy as np

import strida as sd
from strida.core import shapes
from strida.core.errors import BoundsError, ShapeError
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import (
    along,
    concrete_if_known,
    number,
    on_host,
    specialised,
    tensor,
)
from strida.ops.attributes import GatherKey, ScatterKey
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


def _gathered(x: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    result: Tensor = emit("gather", [x, *coordinates], GatherKey((True,) * len(coordinates)))
    return result


def _element_coordinates(indices: Tensor, axis: int) -> list[Tensor]:
    axis = shapes.as_axis(axis, indices.ndim)
    return [
        indices if n == axis else along(sd.arange(size), n, indices.ndim)
        for n, size in enumerate(indices.shape)
    ]


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return _gathered(x, _element_coordinates(indices, axis))


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch = [along(sd.arange(x.shape[n]), n, indices.ndim - 1) for n in range(batch_dims)]
    return _gathered(x, [*batch, *sd.unstack(indices, axis=-1)])


def _scattered(x: Tensor, coordinates: Sequence[Tensor], updates: Tensor, reduction: str) -> Tensor:
    """Where indices repeat and there is no reduction, the last one wins."""
    shapes.one_of(reduction, ("none", *REDUCTIONS), "reduction")
    key = (True,) * len(coordinates)
    wanted = (*shapes.broadcast(*(each.shape for each in coordinates)), *x.shape[len(key) :])
    if updates.shape != wanted:
        raise ShapeError(f"the updates have shape {updates.shape}, but must have {wanted}")
    if reduction == "none":
        assigned: Tensor = emit("scatter", [x, updates, *coordinates], GatherKey(key))
        return assigned
    if reduction == "add" and any_symbolic([x, updates, *coordinates]):
        return sd.add(x, emit("scatter_add", [updates, *coordinates], ScatterKey(x.shape, key)))
    return _reduced_on_host(x, coordinates, updates, reduction)


def _reduced_on_host(
    x: Tensor, coordinates: Sequence[Tensor], updates: Tensor, reduction: str
) -> Tensor:
    key, result = tuple(map(on_host, coordinates)), on_host(x).copy()
    _gathered(tensor(result), list(map(tensor, key)))  # It checks the indices.
    REDUCTIONS[reduction].at(result, key, on_host(updates))
    if reduction == "mean":
        np.add.at(counts := np.ones(x.shape), key, 1)
        result = (result // counts if x.dtype.kind in "iu" else result / counts).astype(x.dtype)
    return tensor(result)


@operator("Scatter", "ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scattered(x, _element_coordinates(indices, axis), updates, reduction)


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scattered(x, sd.unstack(concrete_if_known(indices), axis=-1), updates, reduction)


@operator("TensorScatter")
def update_cache(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    shapes.one_of(mode, ("linear", "circular"), "mode")
    capacity, length = cache.shape[axis], update.shape[axis]
    first = np.zeros(len(cache), np.int64) if starts is None else on_host(starts)
    if mode == "linear" and not ((first >= 0) & (first + length <= capacity)).all():
        raise BoundsError(f"{length} steps from {first.tolist()} do not fit a cache of {capacity}")
    steps = (
        along(sd.arange(capacity), axis, cache.ndim) - along(tensor(first), 0, cache.ndim)
    ) % capacity
    new = sd.take_along_axis(update, sd.minimum(steps, length - 1), axis=axis)
    return sd.where(steps < length, new, cache)


@operator("Col2Im")
def columns_to_image(
    x: Tensor,
    image: Tensor,
    block: Tensor,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    sizes, window = specialised(image).tolist(), specialised(block).tolist()
    rank, lead = len(sizes), (len(x), x.shape[1] // math.prod(window))
    pads, ones = pads or (0,) * 2 * rank, (1,) * rank
    padded = [size + pads[n] + pads[rank + n] for n, size in enumerate(sizes)]
    coordinates = []
    for n, (taps, gap, step) in enumerate(
        zip(window, dilations or ones, strides or ones, strict=True)
    ):
        starts = sd.arange(0, padded[n] - (taps - 1) * gap, step)
        coordinates.append(
            along(sd.arange(taps) * gap, n, 2 * rank) + along(starts, rank + n, 2 * rank)
        )
    values = x.reshape(*lead, *shapes.broadcast(*(each.shape for each in coordinates)))
    key = (False, False, *[True] * rank)
    whole: Tensor = emit("scatter_add", [values, *coordinates], ScatterKey((*lead, *padded), key))
    return whole[(..., *(slice(pads[n], pads[n] + size) for n, size in enumerate(sizes)))]
