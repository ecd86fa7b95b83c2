"""Reading an image at places that come from the data."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import strida as sd
from strida.core import dtypes, shapes
from strida.functions.types import cast, floating
from strida.onnx.operators.pooling import pad_pairs
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import along
from strida.tensor.dispatch import emit
from strida.tensor.tensor import Tensor

CUBIC_A = -0.75


def _taps(place: Tensor, mode: str) -> list[tuple[Tensor, Any]]:
    """The cells around a place, with their weights."""
    if mode == "nearest":
        return [(sd.round(place), 1.0)]
    cell = sd.floor(place)
    t = sd.where(sd.isfinite(place), place - cell, 0)  # A NaN weight would reach the gradients.
    if mode == "linear":
        return [(cell, 1 - t), (cell + 1, t)]

    def near(d: Tensor) -> Tensor:
        return ((CUBIC_A + 2) * d - (CUBIC_A + 3)) * d * d + 1

    def far(d: Tensor) -> Tensor:
        return CUBIC_A * (((d - 5) * d + 8) * d - 4)

    return [
        (cell - 1, far(t + 1)),
        (cell, near(t)),
        (cell + 1, near(1 - t)),
        (cell + 2, far(2 - t)),
    ]


def _reflected(place: Tensor, size: int, align_corners: bool) -> Tensor:
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    return low + span - abs((place - low) % (2 * span) - span) if span else place * 0


def weighted_cells(
    x: Tensor, samples: Tensor, taps: Sequence[Sequence[tuple[Tensor, Any]]]
) -> list[Tensor]:
    """For each choice of one tap along each axis, that cell of x times its weight.

    Cells outside x are zero. The results have the places' shape, and then the channels.
    """
    x, terms = sd.moveaxis(floating(x), 1, -1), []
    for corner in itertools.product(*taps):
        cells = [cell for cell, _ in corner]
        are_real = [(c >= 0) & (c < size) for c, size in zip(cells, x.shape[1:], strict=False)]
        indices = [
            cast(sd.where(real, c, 0), dtypes.INT64)
            for real, c in zip(are_real, cells, strict=True)
        ]
        values = emit("gather", [x, samples, *indices], ((True,) * (x.ndim - 1),))
        weight = math.prod([weight for _, weight in corner], start=sd.ones_like(cells[0]))
        is_real = functools.reduce(sd.logical_and, are_real)
        terms.append(sd.where(is_real[..., None], values, 0) * weight[..., None])
    return terms


def linear_taps(places: Sequence[Tensor]) -> list[list[tuple[Tensor, Any]]]:
    return [_taps(place, "linear") for place in places]


@operator("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    shapes.one_of(mode := mode.removeprefix("bi"), ("nearest", "linear", "cubic"), "mode")
    shapes.one_of(padding_mode, ("zeros", "border", "reflection"), "padding_mode")

    def kept_inside(place: Tensor, size: int) -> Tensor:
        if padding_mode == "reflection":
            place = _reflected(place, size, bool(align_corners))
        return place if padding_mode == "zeros" else sd.clip(place, 0.0, size - 1.0)

    taps = []
    for size, share in zip(x.shape[2:], sd.unstack(floating(grid), axis=-1)[::-1], strict=True):
        place = (share + 1) / 2 * (size - 1) if align_corners else ((share + 1) * size - 1) / 2
        if mode == "cubic":
            taps.append([(kept_inside(cell, size), weight) for cell, weight in _taps(place, mode)])
        else:
            taps.append(_taps(kept_inside(place, size), mode))
    terms = weighted_cells(x, along(sd.arange(len(x)), 0, x.ndim - 1), taps)
    return cast(sd.moveaxis(functools.reduce(sd.add, terms), -1, 1), x.dtype)


@operator("DeformConv")
def deformable_conv(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Any = None,
    mask: Any = None,
    *,
    dilations: Any = (),
    group: int = 1,
    kernel_shape: Any = (),
    offset_group: int = 1,
    pads: Any = (),
    strides: Any = (),
) -> Tensor:
    """Each offset group is a sample of its own, and its taps become channels of a 1x1 product."""
    (batch, channels, *sizes), rank, grid = x.shape, x.ndim - 2, offsets.shape[2:]
    count, taps, ones = batch * offset_group, math.prod(w.shape[2:]), (1,) * rank
    shifts = floating(offsets).reshape(count, taps, rank, -1)
    starts = np.indices(grid).reshape(rank, -1) * np.array(strides or ones)[:, None]
    steps = np.indices(w.shape[2:]).reshape(rank, -1) * np.array(dilations or ones)[:, None]
    places = [
        shifts[:, :, n] + (steps[n, :, None] + starts[n] - before).astype(shifts.dtype)
        for n, (before, _) in enumerate(pad_pairs(pads, rank))
    ]
    terms = weighted_cells(
        x.reshape(count, -1, *sizes), along(sd.arange(count), 0, 3), linear_taps(places)
    )
    cells = functools.reduce(sd.add, terms)
    cells = cells if mask is None else cells * mask.reshape(count, taps, -1, 1)
    columns = sd.moveaxis(cells, -1, 1).reshape(batch, group, channels // group * taps, -1)
    y = (w.reshape(group, len(w) // group, -1) @ columns).reshape(batch, len(w), *grid)
    return cast(y if bias is None else y + along(bias, 1, y.ndim), x.dtype)
