"""Convolution of N, C, spatial arrays with weights of O, I / groups, spatial."""

import math
from typing import Any, NamedTuple

import numpy as np

from strida.core import dtypes
from strida.core.dtypes import Array
from strida.core.errors import DTypeError, ShapeError
from strida.core.spec import Shape, Spec
from strida.core.window import Windows
from strida.ops.definition import define

MOST_SPATIAL_AXES = 3
TYPES = (*dtypes.FLOATS, "int32", "int64")


class Convolution(NamedTuple):
    """The operator's options. Each of the first three has an entry for each spatial axis."""

    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int = 1
    is_direct: bool = False  # Whether it must add up its products as written, without Winograd.

    def windows(self, x: Shape, w: Shape) -> tuple[Windows, ...]:
        """Unlike those of pooling, they may lie wholly in the padding."""
        found = []
        axes = zip(x[2:], w[2:], self.stride, self.dilation, self.padding, strict=True)
        for size, window, stride, dilation, (before, after) in axes:
            room = size + before + after - (window - 1) * dilation - 1
            if room < 0 or min(window, stride, dilation) < 1 or min(before, after) < 0:
                raise ShapeError(
                    f"no window fits: weights {w} with dilation {self.dilation} and stride "
                    f"{self.stride} do not lie within {x} with padding {self.padding}"
                )
            found.append(Windows(size, room // stride + 1, window, stride, dilation, before, after))
        return tuple(found)


def check_ranks(x: Shape, w: Shape) -> None:
    if not 1 <= len(x) - 2 <= MOST_SPATIAL_AXES or len(w) != len(x):
        raise ShapeError(
            f"x {x} and the weights {w} each need two axes and then one to three spatial ones"
        )


def _infer(x: Spec, w: Spec, *options: Any) -> Spec:
    convolution = Convolution(*options)
    check_ranks(x.shape, w.shape)
    dtypes.require(x.dtype, TYPES, "x")
    if w.dtype != x.dtype:
        raise DTypeError(f"x is {x.dtype}, but the weights are {w.dtype}; convert with astype")
    groups = convolution.groups
    if groups < 1 or x.shape[1] != w.shape[1] * groups or w.shape[0] % groups:
        raise ShapeError(
            f"x has {x.shape[1]} channels, but weights {w.shape} in {groups} groups need "
            f"{w.shape[1] * groups}, and a first extent that the groups divide"
        )
    sizes = [windows.outputs for windows in convolution.windows(x.shape, w.shape)]
    return Spec((x.shape[0], w.shape[0], *sizes), x.dtype)


def _reference(x: Array, w: Array, *options: Any) -> Array:
    """One product for each tap."""
    result = _infer(Spec(x.shape, x.dtype), Spec(w.shape, w.dtype), *options)
    convolution, wide = Convolution(*options), np.float64 if dtypes.is_float(x.dtype) else x.dtype
    windows, groups = convolution.windows(x.shape, w.shape), convolution.groups
    padded = np.pad(x.astype(wide), [(0, 0), (0, 0), *convolution.padding])
    pixels = math.prod(result.shape[2:])
    total = np.zeros((len(x), groups, len(w) // groups, pixels), wide)
    for tap in np.ndindex(w.shape[2:]):
        starts = [(each, n * each.dilation) for each, n in zip(windows, tap, strict=True)]
        key = [
            slice(n, n + (each.outputs - 1) * each.stride + 1, each.stride) for each, n in starts
        ]
        cells = padded[:, :, *key].reshape(len(x), groups, w.shape[1], pixels)
        total += w[(..., *tap)].astype(wide).reshape(groups, len(w) // groups, w.shape[1]) @ cells
    return total.reshape(result.shape).astype(x.dtype)


CONV = define(
    "conv",
    "Convolution, without a bias",
    _reference,
    _infer,
    options=Convolution._fields,
    in_numpy=False,
)
