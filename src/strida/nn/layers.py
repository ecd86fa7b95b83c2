"""Layers with weights."""

import math
from collections.abc import Sequence
from typing import Any

from strida.array.dispatch import emit
from strida.array.tensor import Tensor, as_tensor
from strida.array.views import flip, permute_dims
from strida.core import shapes
from strida.core.errors import ShapeError
from strida.core.layout import pooled_axes
from strida.core.pool_config import PoolConfig, as_size, per_axis, sizes
from strida.core.rounding import ceil_div
from strida.core.spec import Shape
from strida.nn.compiling import compiled
from strida.ops.convolution import Convolution, check_ranks
from strida.transforms.recorder import lifted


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


def transposed(x: Tensor, w: Tensor, options: Convolution) -> Tensor:
    """Each phase of the stride is a plain convolution, and their results are interleaved.

    Padding is cut from the result, or where it is negative added as zeros.
    """
    strides, rank, groups = options.stride, x.ndim - 2, options.groups
    if w.shape[0] != x.shape[1] or w.shape[0] % groups:
        raise ShapeError(
            f"x {x.shape} in {groups} groups needs weights of I, O / groups, not {w.shape}"
        )
    extents = [
        (size - 1) * gap + 1 for size, gap in zip(w.shape[2:], options.dilation, strict=True)
    ]
    phases = _weights_by_phase(lifted(w, x), extents, options)
    full = tuple((size - 1, size - 1) for size in phases.shape[2:])
    y = emit("conv", [x, phases], tuple(Convolution((1,) * rank, full, (1,) * rank, groups)))

    # With the channels last, as they lie in memory, the interleaving copies whole rows.
    batch, _, *coarse = y.shape
    y = permute_dims(y, (0, *range(2, y.ndim), 1)).reshape(
        batch, *coarse, groups, *strides, w.shape[1]
    )
    pairs = [axis for n in range(rank) for axis in (1 + n, rank + 2 + n)]
    fine = [size * step for size, step in zip(coarse, strides, strict=True)]
    y = permute_dims(y, (0, *pairs, rank + 1, y.ndim - 1)).reshape(
        batch, *fine, groups * w.shape[1]
    )
    ends = zip(x.shape[2:], strides, extents, options.padding, strict=True)
    bounds = [
        (before, (n - 1) * step + extent - after) for n, step, extent, (before, after) in ends
    ]
    return _cropped(permute_dims(y, (0, rank + 1, *range(1, rank + 1))), bounds)


def _weights_by_phase(w: Tensor, extents: Sequence[int], options: Convolution) -> Tensor:
    """Weights of (groups, phases, O), I / groups, spatial."""
    strides, rank, groups = options.stride, w.ndim - 2, options.groups
    taps = [ceil_div(extent, step) for extent, step in zip(extents, strides, strict=True)]
    shape = (*w.shape[:2], *(count * step for count, step in zip(taps, strides, strict=True)))
    if shape != w.shape:
        key = (slice(None), slice(None), *map(slice, [0] * rank, extents, options.dilation))
        w = emit("embed", [w], (shape, "index", (key,)))
    split = [size for pair in zip(taps, strides, strict=True) for size in pair]
    w = w.reshape(groups, shape[0] // groups, shape[1], *split)
    tap_axes, phase_axes = tuple(range(3, w.ndim, 2)), range(4, w.ndim, 2)
    w = permute_dims(flip(w, axis=tap_axes), (0, *phase_axes, 2, 1, *tap_axes))
    return w.reshape(groups * math.prod(strides) * shape[1], shape[0] // groups, *taps)


def _cropped(y: Tensor, bounds: Sequence[tuple[int, int]]) -> Tensor:
    """The spatial axes from a start to a stop, which may lie outside them."""
    if any(start >= stop for start, stop in bounds):
        raise ShapeError("the padding cuts away the whole result")
    y = y[(..., *(slice(max(start, 0), max(stop, 0)) for start, stop in bounds))]
    shape = (*y.shape[:2], *(stop - start for start, stop in bounds))
    if y.shape == shape:
        return y
    starts = [max(-start, 0) for start, _ in bounds]
    key = [slice(start, start + size) for start, size in zip(starts, y.shape[2:], strict=True)]
    result: Tensor = emit("embed", [y], (shape, "index", ((slice(None), slice(None), *key),)))
    return result
