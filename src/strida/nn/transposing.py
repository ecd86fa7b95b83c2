"""Transposed convolution, composed from plain ones.

Each *phase* of the stride, which is the results with one remainder, is a plain convolution of x
with some of the taps.
"""

import math
from collections.abc import Sequence

from strida.core.errors import ShapeError
from strida.core.window import Windows
from strida.functions.views import flip, permute_dims
from strida.ops.attributes import BasicIndex, IntoView
from strida.ops.convolution import Convolution, transposed_by_phase
from strida.ops.emitting import Operators
from strida.tensor.dispatch import emit
from strida.tensor.tensor import Tensor, as_tensor
from strida.transforms.recorder import lifted


def transposed(x: Tensor, w: Tensor, options: Convolution) -> Tensor:
    """Padding is cut from the result, or where it is negative added as zeros."""
    if w.shape[0] != x.shape[1] or w.shape[0] % options.groups:
        raise ShapeError(
            f"x {x.shape} in {options.groups} groups needs weights of I, O / groups, not {w.shape}"
        )
    axes, w = _windows(x, w, options), lifted(w, x)
    if all(axis.dilation == 1 and axis.window % axis.stride == 0 for axis in axes):
        return _all_phases_at_once(x, w, axes, options.groups)
    # Filling up the shorter phases with taps of zero would carry a NaN to results that it never
    # reaches.
    return as_tensor(transposed_by_phase(Operators(emit), x, w, axes, options))


def _windows(x: Tensor, w: Tensor, options: Convolution) -> list[Windows]:
    """Those of the convolution that this transposes. Its input has the result's shape."""
    found = []
    axes = zip(x.shape[2:], w.shape[2:], *options[:3], strict=True)
    for count, window, stride, (before, after), dilation in axes:
        size = (count - 1) * stride + (window - 1) * dilation + 1 - before - after
        if size < 1:
            raise ShapeError("the padding cuts away the whole result")
        found.append(Windows(size, count, window, stride, dilation, before, after))
    return found


def _all_phases_at_once(x: Tensor, w: Tensor, axes: Sequence[Windows], groups: int) -> Tensor:
    """Phases with equally many taps are the output channels of one convolution."""
    strides, rank = [axis.stride for axis in axes], len(axes)
    phases = _weights_by_phase(w, strides, groups)
    full = tuple((size - 1, size - 1) for size in phases.shape[2:])
    y = emit("conv", [x, phases], Convolution((1,) * rank, full, (1,) * rank, groups))

    # With the channels last, as they lie in memory, the interleaving copies whole rows.
    batch, _, *coarse = y.shape
    y = permute_dims(y, (0, *range(2, y.ndim), 1))
    y = y.reshape(batch, *coarse, groups, *strides, w.shape[1])
    pairs = [axis for n in range(rank) for axis in (1 + n, rank + 2 + n)]
    fine = [size * step for size, step in zip(coarse, strides, strict=True)]
    y = permute_dims(y, (0, *pairs, rank + 1, y.ndim - 1))
    y = y.reshape(batch, *fine, groups * w.shape[1])
    bounds = [(axis.before, axis.before + axis.size) for axis in axes]
    return _cropped(permute_dims(y, (0, rank + 1, *range(1, rank + 1))), bounds)


def _weights_by_phase(w: Tensor, strides: Sequence[int], groups: int) -> Tensor:
    """Weights of (groups, phases, O), I / groups, spatial."""
    inputs, outputs, *window = w.shape
    taps = [size // step for size, step in zip(window, strides, strict=True)]
    split = [size for pair in zip(taps, strides, strict=True) for size in pair]
    w = w.reshape(groups, inputs // groups, outputs, *split)
    tap_axes, phase_axes = tuple(range(3, w.ndim, 2)), range(4, w.ndim, 2)
    w = permute_dims(flip(w, axis=tap_axes), (0, *phase_axes, 2, 1, *tap_axes))
    return w.reshape(groups * math.prod(strides) * outputs, inputs // groups, *taps)


def _cropped(y: Tensor, bounds: Sequence[tuple[int, int]]) -> Tensor:
    """The spatial axes from a start to a stop, which may lie outside them."""
    y = y[(..., *(slice(max(start, 0), max(stop, 0)) for start, stop in bounds))]
    shape = (*y.shape[:2], *(stop - start for start, stop in bounds))
    if y.shape == shape:
        return y
    starts = [max(-start, 0) for start, _ in bounds]
    key = [slice(start, start + size) for start, size in zip(starts, y.shape[2:], strict=True)]
    part = BasicIndex((slice(None), slice(None), *key))
    result: Tensor = emit("embed", [y], IntoView(shape, "index", part))
    return result
