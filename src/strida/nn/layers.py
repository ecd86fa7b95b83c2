"""Layers with weights."""

from typing import Any

from strida.core import shapes
from strida.core.errors import ShapeError
from strida.core.layout import pooled_axes
from strida.core.pool_config import PoolConfig, as_size, per_axis, sizes
from strida.core.spec import Shape
from strida.functions.views import permute_dims
from strida.nn.compiling import compiled
from strida.nn.transposing import transposed
from strida.ops.convolution import Convolution, check_ranks
from strida.tensor.dispatch import emit
from strida.tensor.tensor import Tensor, as_tensor


@compiled("x", "w", "bias")
def linear(x: Any, w: Any, bias: Any = None) -> Tensor:
    """x @ w.T + bias, for weights of O, I."""
    if w.ndim != 2 or x.shape[-1:] != w.shape[1:]:
        raise ShapeError(
            f"x {x.shape} needs weights of O, I with its last extent as I, not {w.shape}"
        )
    return _biased(x @ w.T, bias, -1)


def _biased(y: Tensor, bias: Any, axis: int) -> Tensor:
    if bias is None:
        return y
    if bias.shape != (y.shape[axis],):
        raise ShapeError(f"the bias has shape {bias.shape} for {y.shape[axis]} output channels")
    return y + as_tensor(bias).reshape(-1, *[1] * (y.ndim - axis % y.ndim - 1))


class _Arrangement:
    """Between an array's own layout and N, C, spatial."""

    def __init__(self, shape: Shape, layout: str | None) -> None:
        spatial = pooled_axes(shape, layout)
        others = (0, 1) if layout is None else [layout.find(letter) for letter in "NC"]
        self.order = (*(axis for axis in others if axis >= 0), *spatial)
        self.absent = [axis < 0 for axis in others]
        self.is_usual = self.order == tuple(range(len(spatial) + 2))

    def forward(self, x: Tensor) -> Tensor:
        key = tuple(None if is_absent else slice(None) for is_absent in self.absent)
        return x if self.is_usual else permute_dims(x, self.order)[key]

    def back(self, y: Tensor) -> Tensor:
        if self.absent[1] and y.shape[1] != 1:
            raise ShapeError(f"the layout has no C for the {y.shape[1]} output channels")
        key = tuple(0 if is_absent else slice(None) for is_absent in self.absent)
        return y if self.is_usual else permute_dims(y[key], shapes.inverse_order(self.order))


def _options(
    x: Shape, w: Shape, stride: Any, padding: Any, dilation: Any, groups: Any
) -> Convolution:
    check_ranks(x, w)
    config = PoolConfig(w[2:], stride=stride, padding=padding, dilation=dilation)
    return Convolution(*config._spelled_out(x[2:], w[2:]), as_size(groups, "groups"))


@compiled("x", "w", "bias")
def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    layout: str | None = None,
) -> Tensor:
    """Convolution over one to three axes, with weights of O, I / groups, spatial.

    As in other frameworks the weights are not mirrored. The options are those of pooling.
    """
    arrangement = _Arrangement(x.shape, layout)
    x = arrangement.forward(x)
    y = emit("conv", [x, w], tuple(_options(x.shape, w.shape, stride, padding, dilation, groups)))
    return arrangement.back(_biased(y, bias, 1))


@compiled("x", "w", "bias")
def conv_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    layout: str | None = None,
) -> Tensor:
    """The gradient of `conv` by its input, with weights of I, O / groups, spatial.

    `padding` is cut from the result, and `output_padding` added at its end. With "same" padding,
    the result is `stride` times as large as x.
    """
    arrangement = _Arrangement(x.shape, layout)
    x = arrangement.forward(x)
    check_ranks(x.shape, w.shape)
    strides = per_axis(sizes(stride, "stride"), x.ndim - 2, "stride")
    grown = (*x.shape[:2], *(size * step for size, step in zip(x.shape[2:], strides, strict=True)))
    options = _options(grown, w.shape, strides, padding, dilation, groups)
    more = per_axis(sizes(output_padding, "output_padding", least=0), x.ndim - 2, "output_padding")
    if isinstance(padding, str) and padding != "valid":
        reaches = zip(w.shape[2:], options.dilation, strides, strict=True)
        more = tuple(max(step - (window - 1) * gap - 1, 0) for window, gap, step in reaches)
    cuts = [(before, after - n) for (before, after), n in zip(options.padding, more, strict=True)]
    return arrangement.back(
        _biased(transposed(x, w, options._replace(padding=tuple(cuts))), bias, 1)
    )
