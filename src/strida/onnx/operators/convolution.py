"""Convolution. The weights' own shape stands for `kernel_shape`."""

from typing import Any

from strida import nn
from strida.core import shapes
from strida.nn.transposing import transposed
from strida.onnx.operators.pooling import AUTO_PADS, pad_pairs, window_options
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import along
from strida.ops.convolution import Convolution, check_ranks
from strida.tensor.tensor import Tensor


@operator("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Any = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = (),
    group: int = 1,
    kernel_shape: Any = (),
    pads: Any = (),
    strides: Any = (),
) -> Tensor:
    return nn.conv(
        x, w, bias, groups=group, **window_options(x, auto_pad, pads, strides, dilations)
    )


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Any = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = (),
    group: int = 1,
    kernel_shape: Any = (),
    output_padding: Any = (),
    output_shape: Any = (),
    pads: Any = (),
    strides: Any = (),
) -> Tensor:
    shapes.one_of(auto_pad or "NOTSET", AUTO_PADS, "auto_pad")
    check_ranks(x.shape, w.shape)
    rank, cuts = x.ndim - 2, []
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    for n, (before, after) in enumerate(pad_pairs(pads, rank)):
        whole = (x.shape[2 + n] - 1) * strides[n] + (w.shape[2 + n] - 1) * dilations[n] + 1
        added = output_padding[n] if output_padding else 0
        size = whole + added - before - after
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[n - rank] if output_shape else x.shape[2 + n] * strides[n]
            spare = max(whole + added - size, 0)
            before = spare // 2 if auto_pad == "SAME_UPPER" else spare - spare // 2
        cuts.append((before, whole - before - size))
    y = transposed(x, w, Convolution(strides, tuple(cuts), dilations, group))
    return y if bias is None else y + along(bias, 1, y.ndim)
