"""Softmax, LogSoftmax and Hardmax."""

import math

import strida as sd
from strida import nn
from strida.core import dtypes, shapes
from strida.functions.types import cast, floating
from strida.nn.activations import constant_where
from strida.onnx.operators.table import operator
from strida.tensor.tensor import Tensor

LONGEST_HALF_SUM = 2048  # float16 counts no further in steps of one.


def axes_from(x: Tensor, axis: int) -> tuple[int, ...]:
    return tuple(range(shapes.as_axis(axis, x.ndim), x.ndim))


def _softmax_axes(x: Tensor, axis: int | None, opset: int) -> tuple[int, ...]:
    """Before opset 13, it spans every axis from the given one on."""
    if opset >= 13:
        return (shapes.as_axis(-1 if axis is None else axis, x.ndim),)
    return axes_from(x, min(1, x.ndim - 1) if axis is None else axis)


@operator("Softmax")
def softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    axes = _softmax_axes(x, axis, opset)
    if not (
        dtypes.is_half(x.dtype) and 0 < math.prod([x.shape[n] for n in axes]) <= LONGEST_HALF_SUM
    ):
        return nn.softmax(x, axes)
    # ONNX's definition rounds the powers and their sum to the half type.
    wide = floating(x)
    largest = sd.stop_gradient(wide).max(axes, keepdims=True)
    powers = sd.exp(cast(constant_where(largest == -math.inf, wide - largest), x.dtype))
    return powers / powers.sum(axes, keepdims=True)


@operator("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    return nn.log_softmax(x, _softmax_axes(x, axis, opset))


@operator("Hardmax")
def hardmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    axes = _softmax_axes(x, axis, opset)
    spanned = [size if n in axes else 1 for n, size in enumerate(x.shape)]
    places = sd.arange(math.prod(spanned)).reshape(*spanned)
    return cast(places == sd.argmax(x, axes, keepdims=True), x.dtype)
