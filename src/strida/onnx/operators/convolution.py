"""Convolution. `kernel_shape` is ignored, since the weights have that shape."""

from collections.abc import Sequence

from strida import nn
from strida.core import shapes
from strida.nn.transposing import transposed
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import along
from strida.onnx.operators.windows import AUTO_PADS, pad_pairs, window_options
from strida.ops.convolution import Convolution, check_ranks
from strida.tensor.tensor import Tensor


@operator("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    return nn.conv(
        x, w, bias, groups=group, **window_options(x, auto_pad, pads, strides, dilations)
    )


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    shapes.one_of(auto_pad or "NOTSET", AUTO_PADS, "auto_pad")
    check_ranks(x.shape, w.shape)
    rank, crops = x.ndim - 2, []
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    for n, (before, after) in enumerate(pad_pairs(pads, rank)):
        full_size = (x.shape[2 + n] - 1) * strides[n] + (w.shape[2 + n] - 1) * dilations[n] + 1
        added = output_padding[n] if output_padding else 0
        size = full_size + added - before - after
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[n - rank] if output_shape else x.shape[2 + n] * strides[n]
            excess = max(full_size + added - size, 0)
            before = excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2
        crops.append((before, full_size - before - size))
    y = transposed(x, w, Convolution(tuple(strides), tuple(crops), tuple(dilations), group))
    return y if bias is None else y + along(bias, 1, y.ndim)
