"""Batch, layer and group normalisation, with their gradients."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import strida as sd
from strida.core import dtypes, shapes
from strida.core.spec import Shape, Spec
from strida.functions.types import cast
from strida.nn.statistics import moments
from strida.tensor.tensor import Tensor
from strida.torch.operators.table import rule

Axes = tuple[int, ...]
Results = tuple[Tensor | None, ...]


class Normalised(NamedTuple):
    """The statistics keep their axes at extent 1."""

    y: Tensor
    mean: Tensor
    inverse_std: Tensor
    variance: Tensor


def _normalised(
    x: Tensor, axes: Axes, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Normalised:
    statistics = moments(x, axes)
    inverse_std = statistics.inverse_std(eps)
    y = _affine(statistics.centred_times(inverse_std), weight, bias)
    return Normalised(y, statistics.mean, inverse_std, statistics.variance)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _through_statistics(dy: Tensor, normal: Tensor, axes: Axes) -> Tensor:
    """dy, without the parts that the mean and the variance take out."""
    count = math.prod(dy.shape[axis] for axis in axes)
    total, along = (sd.sum(each, axes, keepdims=True) for each in (dy, dy * normal))
    return dy - total / count - normal * (along / count)


def _shaped(shape: Shape, *tensors: Tensor | None) -> list[Tensor | None]:
    return [None if each is None else each.reshape(shape) for each in tensors]


def _per_channel(x: Tensor) -> Shape:
    return shapes.with_extent((1,) * x.ndim, 1, x.shape[1])


@rule("native_layer_norm")
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Results:
    return _normalised(x, tuple(range(-len(shape), 0)), weight, bias, eps)[:3]


@rule("native_layer_norm_backward")
def layer_norm_backward(
    dy: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> Results:
    rows, normal = tuple(range(x.ndim - len(shape))), (x - mean) * inverse_std
    dx = _through_statistics(_affine(dy, weight), normal, tuple(range(-len(shape), 0)))
    return dx * inverse_std, sd.sum(dy * normal, rows), sd.sum(dy, rows)


def _grouped(x: Tensor, groups: int) -> tuple[Tensor, Shape, Axes]:
    """x with its channels in groups, the shape of a weight for that, and the axes of a group."""
    x = x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    return x, (*x.shape[1:3], *[1] * (x.ndim - 3)), tuple(range(2, x.ndim))


@rule("native_group_norm")
def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> Results:
    grouped, of_weights, axes = _grouped(x, groups)
    weight, bias = _shaped(of_weights, weight, bias)
    y, mean, inverse_std, _ = _normalised(grouped, axes, weight, bias, eps)
    return y.reshape(x.shape), *_shaped((batch, groups), mean, inverse_std)


@rule("native_group_norm_backward")
def group_norm_backward(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    wanted: Sequence[bool],
) -> Results:
    grouped, of_weights, axes = _grouped(x, groups)
    of_groups = (batch, groups, *[1] * len(axes))
    dy, inverse_std = dy.reshape(grouped.shape), inverse_std.reshape(of_groups)
    normal = (grouped - mean.reshape(of_groups)) * inverse_std
    dx = _through_statistics(_affine(dy, *_shaped(of_weights, weight)), normal, axes) * inverse_std
    sums = (sd.sum(each, (0, *axes[1:])) for each in (dy * normal, dy))
    return dx.reshape(x.shape), *_shaped((channels,), *sums)


@rule("_native_batch_norm_legit_no_training")
def batch_norm_by_running_statistics(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
    *,
    like: Sequence[Spec],
) -> Results:
    shape = _per_channel(x)
    scale = _affine(1 / sd.sqrt(variance + eps), weight)
    y = _affine(x - mean.reshape(shape), *_shaped(shape, scale, bias))
    return y, sd.zeros(like[1].shape), sd.zeros(like[2].shape)


def _by_batch(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Normalised:
    weight, bias = _shaped(_per_channel(x), weight, bias)
    normalised = _in_one_pass if x.dtype == dtypes.FLOAT32 else _normalised
    y, *statistics = normalised(x, shapes.other_axes([1], x.ndim), weight, bias, eps)
    return Normalised(y, *(each.reshape(x.shape[1]) for each in statistics))


def _in_one_pass(
    x: Tensor, axes: Axes, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Normalised:
    """`_normalised` for float32 that does not stay in the cache between two passes.

    Sums in float64 have the digits to spare, if they are taken about one of the elements.
    """
    first = tuple(slice(1) if axis in axes else slice(None) for axis in range(x.ndim))
    pivot = cast(sd.where(sd.isfinite(x[first]), x[first], 0), dtypes.FLOAT64)
    deviations = cast(x, dtypes.FLOAT64) - pivot
    shift, squares = (sd.mean(each, axes, keepdims=True) for each in (deviations, deviations**2))
    variance = abs(squares - shift**2)
    mean, inverse_std = (
        cast(each, x.dtype) for each in (pivot + shift, 1 / sd.sqrt(variance + eps))
    )
    y = _affine(x - mean, _affine(inverse_std, weight), bias)
    return Normalised(y, mean, inverse_std, cast(variance, x.dtype))


@rule("_native_batch_norm_legit.no_stats")
def batch_norm_without_running_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, trains: bool, momentum: float, eps: float
) -> Results:
    return _by_batch(x, weight, bias, eps)[:3]


@rule("_native_batch_norm_legit_functional")
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    trains: bool,
    momentum: float,
    eps: float,
    *,
    like: Sequence[Spec],
) -> Results:
    """The last two results are the new running statistics."""
    if not trains:
        arguments = x, weight, bias, mean, variance, momentum, eps
        return *batch_norm_by_running_statistics(*arguments, like=like), mean, variance
    batch, count = _by_batch(x, weight, bias, eps), x.size // x.shape[1]
    unbiased = batch.variance * count / (count - 1)
    pairs = (mean, batch.mean), (variance, unbiased)
    return *batch[:3], *(old * (1 - momentum) + new * momentum for old, new in pairs)


@rule("native_batch_norm_backward")
def batch_norm_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    trains: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Results:
    if not trains:
        mean, inverse_std = running_mean, 1 / sd.sqrt(running_variance + eps)
    shape, axes = _per_channel(x), shapes.other_axes([1], x.ndim)
    normal = (x - mean.reshape(shape)) * inverse_std.reshape(shape)
    dx = _through_statistics(dy, normal, axes) if trains else dy
    sums = (sd.sum(each, axes, keepdims=True) for each in (dy * normal, dy))
    return dx * _affine(inverse_std, weight).reshape(shape), *_shaped((x.shape[1],), *sums)
