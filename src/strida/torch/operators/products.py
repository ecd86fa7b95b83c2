"""Matrix products and convolution."""

from collections.abc import Sequence
from typing import Any

import strida as sd
from strida import nn
from strida.core import shapes
from strida.tensor.tensor import Tensor
from strida.torch.operators.elementwise import scaled
from strida.torch.operators.table import pulled_back, rule
from strida.torch.windows import per_axis

rule("mm", "bmm")(sd.matmul)


@rule("addmm", "baddbmm")
def product_plus(bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    """With a beta of zero, not even a NaN in the bias counts."""
    if a.dtype.kind != "f":
        beta, alpha = int(beta), int(alpha)
    product: Tensor = scaled(a @ b, alpha)
    return product if beta == 0 else sd.add(product, scaled(bias, beta))


@rule("convolution")
def convolution(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    rank = x.ndim - 2
    options: dict[str, Any] = {
        "stride": per_axis(stride, rank),
        "padding": per_axis(padding, rank),
        "dilation": per_axis(dilation, rank),
        "groups": groups,
    }
    if is_transposed:
        return nn.conv_transpose(
            x, w, bias, output_padding=per_axis(output_padding, rank), **options
        )
    return nn.conv(x, w, bias, **options)


@rule("convolution_backward")
def convolution_backward(
    dy: Tensor, x: Tensor, w: Tensor, bias_shape: object, *rest: Any
) -> tuple[Tensor, ...]:
    options = rest[:-1]  # The last says which are wanted. The others are dead code.
    dx, dw = pulled_back(lambda x, w: convolution(x, w, None, *options), dy, x, w)
    return dx, dw, sd.sum(dy, shapes.other_axes([1], dy.ndim))
