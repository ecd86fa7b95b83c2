"""Quantised operators. Products of integers are summed exactly, in int32."""

from typing import Any

import numpy as np

import strida as sd
from strida.core import dtypes, shapes
from strida.core.dtypes import FLOAT32, DType
from strida.core.onnx_types import dtype_of
from strida.functions.types import cast
from strida.onnx.operators.convolution import conv
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import along, tensor
from strida.tensor.tensor import Tensor

INT32, UINT8 = np.dtype("int32"), np.dtype("uint8")


def _spread(parameter: Any, x: Tensor, axis: int, block_size: int = 0) -> Any:
    """A scale or a zero point for the whole tensor, for each slice along an axis, or each block."""
    if parameter is None or parameter.size == 1:
        return None if parameter is None else parameter.reshape(())
    if not block_size:
        return along(parameter, axis, x.ndim) if parameter.ndim == 1 else parameter
    axis = shapes.as_axis(axis, x.ndim)
    return sd.repeat(parameter, block_size, axis=axis)[shapes.along(axis, slice(x.shape[axis]))]


def _centred(x: Tensor, zero: Any, axis: int, block_size: int = 0) -> Tensor:
    wide = cast(x, INT32)
    return wide if zero is None else wide - cast(_spread(zero, x, axis, block_size), INT32)


def _rounded(x: Tensor, zero: Any, dtype: DType) -> Tensor:
    steps, ends = sd.round(cast(x, dtypes.accumulator(x.dtype))), np.iinfo(dtype)
    steps = steps if zero is None else steps + cast(zero, steps.dtype)
    return cast(sd.clip(steps, float(ends.min), float(ends.max)), dtype)


@operator("QuantizeLinear")
def quantise(
    x: Tensor,
    scale: Tensor,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    working = dtype_of(precision) if precision else dtypes.inexact(scale.dtype)
    ratio = cast(x, working) / cast(_spread(scale, x, axis, block_size), working)
    dtype = dtype_of(output_dtype) if output_dtype else getattr(zero, "dtype", UINT8)
    return _rounded(ratio, _spread(zero, x, axis, block_size), dtype)


@operator("DequantizeLinear")
def dequantise(
    x: Tensor,
    scale: Tensor,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    y = cast(_centred(x, zero, axis, block_size), FLOAT32) * _spread(scale, x, axis, block_size)
    return cast(y, dtype_of(output_dtype) if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear")
def quantise_by_range(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The range takes in zero. If that is all it holds, as for an empty x, the scale is 1."""
    values = x if x.size else tensor(0, x.dtype)
    low, high = sd.minimum(values.min(), 0), sd.maximum(values.max(), 0)
    scale = sd.where(high == low, 1, (high - low) / 255)
    zero = _rounded(-low / scale, None, UINT8)
    return quantise(x, scale, zero), scale, zero


@operator("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Any = None, b_zero: Any = None) -> Tensor:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


@operator("QLinearMatMul")
def matmul_quantised(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    sums = matmul_integer(a, b, a_zero, b_zero)
    factor = _spread(a_scale, a, -2) * _spread(b_scale, b, -1) / scale
    return _rounded(cast(sums, FLOAT32) * factor, zero, zero.dtype)


@operator("ConvInteger", attributes_of=conv)
def conv_integer(
    x: Tensor, w: Tensor, x_zero: Any = None, w_zero: Any = None, **attributes: Any
) -> Tensor:
    return conv(_centred(x, x_zero, 1), _centred(w, w_zero, 0), **attributes)


@operator("QLinearConv", attributes_of=conv)
def conv_quantised(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Any = None,
    **attributes: Any,
) -> Tensor:
    sums = conv(_centred(x, x_zero, 1), _centred(w, w_zero, 0), bias, **attributes)
    return _rounded(
        cast(sums, FLOAT32) * _spread(x_scale * w_scale / scale, sums, 1), zero, zero.dtype
    )
