"""Normalisation layers."""

from collections.abc import Sequence

import numpy as np

from strida.core import shapes
from strida.core.errors import ShapeError
from strida.core.layout import pooled_axes
from strida.core.pool_config import as_size
from strida.functions.arithmetic import sqrt
from strida.functions.types import cast, floating
from strida.nn.activations import rounded_like
from strida.nn.compiling import compiled
from strida.nn.statistics import inverse_rms, moments
from strida.tensor.tensor import ArrayLike, Tensor, as_tensor
from strida.transforms.gradients import stop_gradient


def _affine(x: Tensor, weight: ArrayLike | None, bias: ArrayLike | None) -> Tensor:
    x = x if weight is None else x * cast(weight, x.dtype)
    return x if bias is None else x + cast(bias, x.dtype)


@compiled("x", "weight", "bias")
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Zero mean and unit variance along `axis`: by default as many last axes as the weight has."""
    x = as_tensor(x)
    statistics = moments(floating(x), _normalised_axes(axis, weight))
    return rounded_like(
        _affine(statistics.centred_times(statistics.inverse_std(eps)), weight, bias), x
    )


def _normalised_axes(
    axis: int | Sequence[int] | None, weight: ArrayLike | None
) -> int | Sequence[int]:
    rank = 1 if weight is None else as_tensor(weight).ndim
    return tuple(range(-rank, 0)) if axis is None else axis


@compiled("x", "weight")
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] | None = None,
    eps: float | None = None,
) -> Tensor:
    """x over its root mean square along `axis`: by default as many last axes as the weight has.

    `eps` is by default the machine epsilon of the type in which it is computed.
    """
    wide = floating(x)
    if weight is not None and shapes.broadcast(wide.shape, as_tensor(weight).shape) != wide.shape:
        raise ShapeError(f"weight has shape {as_tensor(weight).shape} for x {wide.shape}")
    eps = float(np.finfo(wide.dtype).eps) if eps is None else eps
    factor = inverse_rms(wide, _normalised_axes(axis, weight), eps)
    return rounded_like(_affine(wide * factor, weight, None), x)


@compiled("x", "weight", "bias")
def instance_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    layout: str | None = None,
) -> Tensor:
    """Zero mean and unit variance over the spatial axes, for each channel of each sample."""
    x = as_tensor(x)
    channel, spatial = _channel_and_spatial_axes(x, layout)
    if not spatial:
        raise ShapeError(f"x {x.shape} has no spatial axis after N and C")
    weight, bias = _per_channel(x, channel, weight=weight, bias=bias)
    return layer_norm(x, weight, bias, axis=spatial, eps=eps)


@compiled("x", "weight", "bias")
def group_norm(
    x: ArrayLike,
    num_groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    layout: str | None = None,
) -> Tensor:
    """Zero mean and unit variance over each group of neighbouring channels of each sample."""
    x, groups = as_tensor(x), as_size(num_groups, "num_groups")
    channel, spatial = _channel_and_spatial_axes(x, layout)
    if x.shape[channel] % groups:
        raise ShapeError(f"{x.shape[channel]} channels cannot form {groups} groups")

    def grouped(each: Tensor) -> Tensor:
        before, after = each.shape[:channel], each.shape[channel + 1 :]
        return each.reshape(*before, groups, x.shape[channel] // groups, *after)

    vectors = _per_channel(x, channel, weight=weight, bias=bias)
    weight, bias = (None if each is None else grouped(each) for each in vectors)
    axes = sorted([channel + 1, *(axis + (axis > channel) for axis in spatial)])
    return layer_norm(grouped(x), weight, bias, axis=tuple(axes), eps=eps).reshape(x.shape)


def _channel_and_spatial_axes(x: Tensor, layout: str | None) -> tuple[int, tuple[int, ...]]:
    if layout is None:
        if x.ndim < 2:
            raise ShapeError(f"x {x.shape} must have the axes N and C, or a layout")
        return 1, tuple(range(2, x.ndim))
    spatial = pooled_axes(x.shape, layout)
    if "C" not in layout:
        raise ShapeError(f"layout {layout!r} has no C for the channels")
    return layout.index("C"), spatial


def _require_per_channel(x: Tensor, axis: int, **vectors: ArrayLike | None) -> None:
    for name, given in vectors.items():
        if given is not None and (shape := as_tensor(given).shape) != (x.shape[axis],):
            raise ShapeError(f"{name} has shape {shape} for axis {axis} of x {x.shape}")


def _per_channel(x: Tensor, axis: int, **vectors: ArrayLike | None) -> list[Tensor | None]:
    """Vectors with an entry for each channel, shaped to broadcast against x."""
    _require_per_channel(x, axis, **vectors)
    shape = shapes.with_extent((1,) * x.ndim, axis, x.shape[axis])
    return [None if each is None else as_tensor(each).reshape(shape) for each in vectors.values()]


@compiled("x", "mean", "var", "weight", "bias")
def batch_norm(
    x: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    axis: int = 1,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Normalise each channel. Returns y, and the running mean and variance for the next call.

    In training the batch's own statistics are used, and the running ones move toward them by
    `momentum`, the variance toward the unbiased one.
    """
    x, mean, var = as_tensor(x), as_tensor(mean), as_tensor(var)
    axis, wide = shapes.as_axis(axis, x.ndim), floating(x)
    _require_per_channel(x, axis, mean=mean, var=var, weight=weight, bias=bias)

    def along(vector: ArrayLike) -> Tensor:
        return cast(vector, wide.dtype).reshape(shapes.with_extent((1,) * x.ndim, axis, -1))

    weight, bias = (None if vector is None else along(vector) for vector in (weight, bias))
    if not training:
        scale = _affine(1 / sqrt(along(var) + eps), weight, None)
        y = _affine(wide - along(mean), scale, bias)
        return rounded_like(y, x), (mean, var)
    count = x.size // max(x.shape[axis], 1)
    if count < 2:
        raise ShapeError(f"training needs more than one value for each channel, but x is {x.shape}")
    statistics = moments(wide, shapes.other_axes([axis], x.ndim))
    scale = _affine(statistics.inverse_std(eps), weight, None)
    y = _affine(statistics.centred_times(scale), None, bias)

    def update_running(running: Tensor, toward: Tensor) -> Tensor:
        return cast(
            running * (1 - momentum) + stop_gradient(toward).reshape(-1) * momentum, running.dtype
        )

    unbiased = statistics.variance * (count / (count - 1))
    return rounded_like(y, x), (
        update_running(mean, statistics.mean),
        update_running(var, unbiased),
    )
