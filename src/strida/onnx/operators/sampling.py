"""Sampling an image at coordinates that come from the data."""

import functools
import itertools
import math
from collections.abc import Sequence

import strida as sd
from strida.core import dtypes, shapes
from strida.core.dims import larger
from strida.core.errors import ShapeError
from strida.functions.types import cast, floating
from strida.nn.resizing import CUBIC_A, cubic_far, cubic_near
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import along, ints
from strida.onnx.operators.windows import pad_pairs
from strida.ops.attributes import GatherKey
from strida.tensor.dispatch import emit
from strida.tensor.tensor import Tensor

# One term of an interpolation along an axis: an index, held as a float, and its weight.
Tap = tuple[Tensor, Tensor | float]


def _taps(coordinate: Tensor, mode: str) -> list[Tap]:
    """The indices around a coordinate, with their interpolation weights."""
    if mode == "nearest":
        return [(sd.round(coordinate), 1.0)]
    index = sd.floor(coordinate)
    # A NaN weight would reach the gradients.
    t = sd.where(sd.isfinite(coordinate), coordinate - index, 0)
    if mode == "linear":
        return [(index, 1 - t), (index + 1, t)]
    return [
        (index - 1, cubic_far(t + 1, CUBIC_A)),
        (index, cubic_near(t, CUBIC_A)),
        (index + 1, cubic_near(1 - t, CUBIC_A)),
        (index + 2, cubic_far(2 - t, CUBIC_A)),
    ]


def _reflected(coordinate: Tensor, size: int, align_corners: bool) -> Tensor:
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    return low + span - abs((coordinate - low) % (2 * span) - span) if span else coordinate * 0


def weighted_taps(x: Tensor, batch_indices: Tensor, taps: Sequence[Sequence[Tap]]) -> list[Tensor]:
    """For each choice of one tap along each axis, that element of x times its weight.

    Elements outside x are zero. The results have the coordinates' shape, and then the channels.
    """
    x, terms = sd.moveaxis(floating(x), 1, -1), []
    for corner in itertools.product(*taps):
        positions = [index for index, _ in corner]
        are_inside = [
            (c >= 0) & (c < size) for c, size in zip(positions, x.shape[1:], strict=False)
        ]
        indices = [
            cast(sd.where(inside, c, 0), dtypes.INT64)
            for inside, c in zip(are_inside, positions, strict=True)
        ]
        values = emit("gather", [x, batch_indices, *indices], GatherKey((True,) * (x.ndim - 1)))
        weight = functools.reduce(sd.multiply, [w for _, w in corner], sd.ones_like(positions[0]))
        is_inside = functools.reduce(sd.logical_and, are_inside)
        terms.append(sd.where(is_inside[..., None], values, 0) * weight[..., None])
    return terms


def linear_taps(coordinates: Sequence[Tensor]) -> list[list[Tap]]:
    return [_taps(coordinate, "linear") for coordinate in coordinates]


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

    def kept_inside(coordinate: Tensor, size: int) -> Tensor:
        if padding_mode == "reflection":
            coordinate = _reflected(coordinate, size, bool(align_corners))
        return coordinate if padding_mode == "zeros" else sd.clip(coordinate, 0.0, size - 1.0)

    taps = []
    for size, normalised in zip(
        x.shape[2:], sd.unstack(floating(grid), axis=-1)[::-1], strict=True
    ):
        coordinate = (
            (normalised + 1) / 2 * (size - 1)
            if align_corners
            else ((normalised + 1) * size - 1) / 2
        )
        if mode == "cubic":
            taps.append(
                [(kept_inside(index, size), weight) for index, weight in _taps(coordinate, mode)]
            )
        else:
            taps.append(_taps(kept_inside(coordinate, size), mode))
    terms = weighted_taps(x, along(sd.arange(x.shape[0]), 0, x.ndim - 1), taps)
    return cast(sd.moveaxis(functools.reduce(sd.add, terms), -1, 1), x.dtype)


@operator("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    """ONNX's own function for it squeezes away a batch of one."""
    batch, _, *grid = ints(size)
    rank, wide = len(grid), floating(theta)
    if rank not in (2, 3) or theta.shape != (batch, rank, rank + 1):
        raise ShapeError(f"theta of shape {theta.shape} does not suit the size {tuple(ints(size))}")
    # The last axis of the result has x first, which runs along the grid's last axis.
    *columns, y = (wide[:, *[None] * rank, :, n] for n in range(rank + 1))
    for column, axis in zip(columns, reversed(range(rank)), strict=True):
        extent = grid[axis]
        centred = 2 * sd.arange(extent, dtype=wide.dtype) + (1 - extent)
        places = centred / (larger(extent - 1, 1) if align_corners else extent)
        y = y + column * along(places, axis + 1, rank + 2)
    return cast(y, theta.dtype)


def _coordinates(shape: Sequence[int], spacings: Sequence[int]) -> list[Tensor]:
    """For each axis, the coordinates of all the points of a grid, in row-major order."""
    return [
        sd.broadcast_to(along(sd.arange(size) * spacing, axis, len(shape)), shape).reshape(-1)
        for axis, (size, spacing) in enumerate(zip(shape, spacings, strict=True))
    ]


@operator("DeformConv")
def deformable_conv(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    """Each offset group is a sample of its own, and its taps become channels of a 1x1 product."""
    (batch, channels, *sizes), rank, grid = x.shape, x.ndim - 2, offsets.shape[2:]
    count, taps, ones = batch * offset_group, math.prod(w.shape[2:]), (1,) * rank
    shifts = floating(offsets).reshape(count, taps, rank, -1)
    starts, steps = (
        _coordinates(grid, strides or ones),
        _coordinates(w.shape[2:], dilations or ones),
    )
    coordinates = [
        shifts[:, :, n] + cast(steps[n][:, None] + starts[n] - before, shifts.dtype)
        for n, (before, _) in enumerate(pad_pairs(pads, rank))
    ]
    terms = weighted_taps(
        x.reshape(count, -1, *sizes), along(sd.arange(count), 0, 3), linear_taps(coordinates)
    )
    sampled = functools.reduce(sd.add, terms)
    sampled = sampled if mask is None else sampled * mask.reshape(count, taps, -1, 1)
    columns = sd.moveaxis(sampled, -1, 1).reshape(batch, group, channels // group * taps, -1)
    y = (w.reshape(group, w.shape[0] // group, -1) @ columns).reshape(batch, w.shape[0], *grid)
    return cast(y if bias is None else y + along(bias, 1, y.ndim), x.dtype)
