"""Operators that select elements by their values. All but TopK have data-dependent shapes."""

import numpy as np

import strida as sd
from strida.core import shapes
from strida.core.errors import ShapeError
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import ints, on_host, tensor
from strida.tensor.tensor import Tensor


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
    x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    count, axis = ints(k)[0], shapes.as_axis(axis, x.ndim)
    if not 0 <= count <= x.shape[axis]:
        raise ShapeError(f"axis {axis} of shape {x.shape} does not have {count} elements")
    order = sd.argsort(x, axis=axis, descending=bool(largest))[shapes.along(axis, slice(count))]
    return sd.take_along_axis(x, order, axis=axis), order
