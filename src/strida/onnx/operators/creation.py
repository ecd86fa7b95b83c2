"""Operators that read a shape or create a tensor."""

import math

import numpy as np

import strida as sd
from strida.core import dtypes, shapes
from strida.core.dims import has_dims
from strida.core.dtypes import Array
from strida.core.onnx_types import CODES, dtype_of
from strida.functions.types import cast
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import along, filled, ints, number, tensor
from strida.tensor.tensor import Tensor

FLOAT = CODES["float"]


@operator("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return tensor(x.shape[start:end], np.int64)


@operator("Size")
def size_of(x: Tensor) -> Tensor:
    return tensor(x.size, np.int64)


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    value = np.zeros((), np.float32) if value is None else value
    return filled(value.reshape(()), ints(shape), value.dtype)


@operator("Range")
def range_of(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = FLOAT) -> Tensor:
    first, stop, step = number(start), number(limit), number(delta)
    if has_dims((first, stop, step)):
        return sd.arange(first, stop, step, dtype=start.dtype)
    count = math.ceil((stop - first) / step) if type(step) is float else -((first - stop) // step)
    return tensor(first + np.arange(max(count, 0)) * step, start.dtype)


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    return sd.eye(*x.shape, k=k, dtype=dtype_of(dtype) if dtype else x.dtype)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    count, axis = math.trunc(number(depth)), shapes.as_axis(axis, indices.ndim + 1)
    classes = sd.expand_dims(cast(indices, dtypes.INT64), axis)
    classes = sd.where(classes < 0, classes + count, classes)
    return sd.where(classes == along(sd.arange(count), axis, classes.ndim), values[1], values[0])
