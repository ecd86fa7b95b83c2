"""Operators that only move elements."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal

import strida as sd
from strida.core import dtypes, shapes
from strida.core.dims import has_dims, larger, smaller
from strida.core.errors import ShapeError
from strida.core.rounding import ceil_div
from strida.functions.types import cast
from strida.nn.resizing import clamped, take_indices
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import along, ints, number, tensor
from strida.ops.attributes import UpperBound
from strida.tensor.dispatch import emit
from strida.tensor.tensor import Tensor


@operator("Reshape")
def reshape(x: Tensor, shape: Tensor | Sequence[int], *, allowzero: int = 0) -> Tensor:
    wanted = ints(shape)
    return x.reshape(tuple(n if n or allowzero else x.shape[a] for a, n in enumerate(wanted)))


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Tensor | Sequence[int] | None = None) -> Tensor:
    given = [] if axes is None else ints(axes)
    return sd.squeeze(x, tuple(given or [axis for axis, n in enumerate(x.shape) if n == 1]))


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Tensor | Sequence[int]) -> Tensor:
    return sd.expand_dims(x, tuple(ints(axes)))


@operator("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] = ()) -> Tensor:
    return sd.permute_dims(x, tuple(perm or reversed(range(x.ndim))))


@operator("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return sd.broadcast_to(x, shapes.broadcast(x.shape, tuple(ints(shape))))


@operator("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return sd.tile(x, tuple(ints(repeats)))


@operator("Concat")
def concat(*parts: Tensor, axis: int = 1) -> Tensor:
    """Exporters write empty parts whose other extents do not fit, and onnxruntime takes them."""
    full = [part for part in parts if part.shape[axis]] or parts[:1]
    return full[0] if len(full) == 1 else sd.concat(full, axis=axis)


def parts_of(x: Tensor, lengths: list[int], axis: int) -> list[Tensor]:
    """x split along an axis into views of these lengths."""
    axis = shapes.as_axis(axis, x.ndim)
    if sum(lengths) != x.shape[axis] or any(length < 0 for length in lengths):
        raise ShapeError(f"axis {axis} of shape {x.shape} cannot be split into {lengths}")
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [x[shapes.along(axis, slice(*pair))] for pair in bounds]


@operator("Split")
def split(
    x: Tensor,
    split: Tensor | Sequence[int] | None = None,
    *,
    axis: int = 0,
    num_outputs: int = 0,
    outputs: int,
) -> tuple[Tensor, ...]:
    size, count = x.shape[axis], num_outputs or outputs
    if count != outputs:
        raise ShapeError(f"num_outputs is {count}, but it has {outputs} outputs")
    longest = ceil_div(size, count)
    even = [larger(smaller(longest, size - n * longest), 0) for n in range(count)]
    return tuple(parts_of(x, ([] if split is None else ints(split)) or even, axis))


@operator("Slice")
def slice_of(
    x: Tensor,
    starts: Tensor | Sequence[int],
    ends: Tensor | Sequence[int],
    axes: Tensor | Sequence[int] | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    first, key = ints(starts), [slice(None)] * x.ndim
    chosen = range(len(first)) if axes is None else shapes.as_axes(tuple(ints(axes)), x.ndim)
    strides = [1] * len(first) if steps is None else ints(steps)
    for axis, start, end, step in zip(chosen, first, ints(ends), strides, strict=True):
        # Going backward, ONNX starts at the first element where Python would find none.
        size = x.shape[axis]
        key[axis] = slice(min(max(start, -size), size), min(max(end, -size - 1), size), step)
    return x[(*key, ...)]


@operator("Pad")
def pad(
    x: Tensor,
    pads: Tensor | Sequence[int],
    value: Tensor | float | None = None,
    axes: Tensor | Sequence[int] | None = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Tensor:
    """Negative padding crops."""
    shapes.one_of(mode, ("constant", "edge", "reflect", "wrap"), "mode")
    amounts = ints(pads)
    chosen = range(x.ndim) if axes is None else shapes.as_axes(tuple(ints(axes)), x.ndim)
    for axis, before, after in zip(
        chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True
    ):
        if has_dims((before, after)) or before or after:
            x = _padded(x, axis, before, after, mode, value)
    return x


def _padded(
    x: Tensor, axis: int, before: int, after: int, mode: str, value: Tensor | float | None
) -> Tensor:
    size = x.shape[axis]
    if size + before + after < 0:
        raise ShapeError(f"axis {axis} of shape {x.shape} cannot be padded by {before} and {after}")
    if mode != "constant":
        return take_indices(x, {axis: _padding_indices(size, before, after, mode)})
    fill = value.reshape(()) if isinstance(value, Tensor) else tensor(value or 0, x.dtype)
    if has_dims((before, after)) and size:
        # Padding to a multiple is often zero, and a concatenation would take a trace for that.
        positions = sd.arange(-before, size + after)
        is_inside = along((positions >= 0) & (positions < size), axis, x.ndim)
        return sd.where(is_inside, take_indices(x, {axis: clamped(positions, size)}), fill)
    added, cut = (max(before, 0), max(after, 0)), (max(-before, 0), max(-after, 0))
    ends = [sd.broadcast_to(fill, shapes.with_extent(x.shape, axis, n)) for n in added]
    x = concat(ends[0], x, ends[1], axis=axis)
    return parts_of(x, [cut[0], x.shape[axis] - sum(cut), cut[1]], axis)[1]


def _padding_indices(size: int, before: int, after: int, mode: str) -> Tensor:
    """Where each element of a padded axis comes from. The axis is cropped first."""
    first, kept = larger(-before, 0), size + smaller(before, 0) + smaller(after, 0)
    if kept < 1 and (kept or size + before + after):
        raise ShapeError(f"an axis of {size} with pads {before} and {after} has nothing to repeat")
    positions = sd.arange(size + before + after) - larger(before, 0)
    if mode == "edge":
        return clamped(positions, kept) + first
    if mode == "wrap":
        return positions % larger(kept, 1) + first
    period = larger(2 * kept - 2, 1)
    phases = positions % period
    return sd.minimum(phases, period - phases) + first


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    shapes.one_of(mode, ("DCR", "CRD"), "mode")
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        blocks = sd.permute_dims(x.reshape(n, b, b, c // b**2, h, w), (0, 3, 4, 1, 5, 2))
    else:
        blocks = sd.permute_dims(x.reshape(n, c // b**2, b, b, h, w), (0, 1, 4, 2, 5, 3))
    return blocks.reshape(n, c // b**2, h * b, w * b)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    shapes.one_of(mode, ("DCR", "CRD"), "mode")
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = sd.permute_dims(x.reshape(n, c, h // b, b, w // b, b), order)
    return blocks.reshape(n, c * b * b, h // b, w // b)


@operator("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return (sd.triu if upper else sd.tril)(x, k=0 if k is None else number(k))


def checked_lengths(lengths: Tensor, batch: int, steps: int) -> Tensor:
    """The sequences' lengths as int64. A compiled program too refuses one that is out of range."""
    if lengths.shape != (batch,):
        raise ShapeError(f"there are {batch} sequences, but lengths of shape {lengths.shape}")
    checked: Tensor = emit("check_lengths", [cast(lengths, dtypes.INT64)], UpperBound(steps + 1))
    return checked


@operator("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    times = along(sd.arange(x.shape[time_axis]), time_axis, x.ndim)
    lengths = checked_lengths(lengths, x.shape[batch_axis], x.shape[time_axis])
    ends = along(lengths, batch_axis, x.ndim)
    return sd.take_along_axis(x, sd.where(times < ends, ends - 1 - times, times), axis=time_axis)
