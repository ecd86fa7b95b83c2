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


def _align(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A per-tensor, per-axis or per-block scale or zero point, shaped to broadcast against x."""
    if parameter.size == 1:
        return parameter.reshape(())
    if not block_size:
        return along(parameter, axis, x.ndim) if parameter.ndim == 1 else parameter
    axis = shapes.as_axis(axis, x.ndim)
    return sd.repeat(parameter, block_size, axis=axis)[shapes.along(axis, slice(x.shape[axis]))]


def _minus_zero_point(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    wide = cast(x, INT32)
    return wide if zero is None else wide - cast(_align(zero, x, axis, block_size), INT32)


def _round_and_saturate(x: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    levels, limits = sd.round(cast(x, dtypes.accumulator(x.dtype))), np.iinfo(dtype)
    levels = levels if zero is None else levels + cast(zero, levels.dtype)
    return cast(sd.clip(levels, float(limits.min), float(limits.max)), dtype)


@operator("QuantizeLinear")
def quantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    working = dtype_of(precision) if precision else dtypes.inexact(scale.dtype)
    ratio = cast(x, working) / cast(_align(scale, x, axis, block_size), working)
    dtype = dtype_of(output_dtype) if output_dtype else UINT8 if zero is None else zero.dtype
    zero = None if zero is None else _align(zero, x, axis, block_size)
    return _round_and_saturate(ratio, zero, dtype)


@operator("DequantizeLinear")
def dequantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    y = cast(_minus_zero_point(x, zero, axis, block_size), FLOAT32) * _align(
        scale, x, axis, block_size
    )
    return cast(y, dtype_of(output_dtype) if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear")
def quantise_by_range(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The range includes zero. If that is all it holds, as for an empty x, the scale is 1."""
    values = x if x.size else tensor(0, x.dtype)
    low, high = sd.minimum(values.min(), 0), sd.maximum(values.max(), 0)
    scale = sd.where(high == low, 1, (high - low) / 255)
    zero = _round_and_saturate(-low / scale, None, UINT8)
    return quantise(x, scale, zero), scale, zero


@operator("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return _minus_zero_point(a, a_zero, -2) @ _minus_zero_point(b, b_zero, -1)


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
    factor = _align(a_scale, a, -2) * _align(b_scale, b, -1) / scale
    return _round_and_saturate(cast(sums, FLOAT32) * factor, zero, zero.dtype)


@operator("ConvInteger", attributes_of=conv)
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    return conv(_minus_zero_point(x, x_zero, 1), _minus_zero_point(w, w_zero, 0), **attributes)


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
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    sums = conv(
        _minus_zero_point(x, x_zero, 1), _minus_zero_point(w, w_zero, 0), bias, **attributes
    )
    return _round_and_saturate(
        cast(sums, FLOAT32) * _align(x_scale * w_scale / scale, sums, 1), zero, zero.dtype
    )
