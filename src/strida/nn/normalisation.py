"""Normalisation layers."""

from typing import Any

from strida.array.arithmetic import sqrt
from strida.array.tensor import Tensor
from strida.array.types import cast, floating
from strida.core import shapes
from strida.core.errors import ShapeError
from strida.nn.activations import rounded_like
from strida.nn.compiling import compiled
from strida.transforms.gradients import stop_gradient


def moments(x: Tensor, axes: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, x without it, and the variance. The folded axes are kept."""
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    return mean, centred, (centred * centred).mean(axes, keepdims=True)


def _affine(x: Tensor, weight: Any, bias: Any) -> Tensor:
    x = x if weight is None else x * cast(weight, x.dtype)
    return x if bias is None else x + cast(bias, x.dtype)


@compiled("x", "weight", "bias")
def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, *, axis: Any = None, eps: float = 1e-5
) -> Tensor:
    """Zero mean and unit variance along `axis`: by default as many last axes as the weight has."""
    axes = tuple(range(-getattr(weight, "ndim", 1), 0)) if axis is None else axis
    _, centred, variance = moments(floating(x), axes)
    return rounded_like(_affine(centred * (1 / sqrt(variance + eps)), weight, bias), x)


@compiled("x", "mean", "var", "weight", "bias")
def batch_norm(
    x: Any,
    mean: Any,
    var: Any,
    weight: Any = None,
    bias: Any = None,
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
    axis, wide = shapes.as_axis(axis, x.ndim), floating(x)
    for name, given in {"mean": mean, "var": var, "weight": weight, "bias": bias}.items():
        if given is not None and given.shape != (x.shape[axis],):
            raise ShapeError(f"{name} has shape {given.shape} for axis {axis} of x {x.shape}")

    def along(vector: Any) -> Any:
        return (
            None
            if vector is None
            else cast(vector, wide.dtype).reshape(shapes.with_extent((1,) * x.ndim, axis, -1))
        )

    if not training:
        scale = _affine(1 / sqrt(along(var) + eps), along(weight), None)
        y = _affine(wide, scale, _affine(-along(mean) * scale, None, along(bias)))
        return rounded_like(y, x), (mean, var)
    count = x.size // max(x.shape[axis], 1)
    if count < 2:
        raise ShapeError(f"training needs more than one value for each channel, but x is {x.shape}")
    axes = shapes.other_axes([axis], x.ndim)
    own_mean = wide.mean(axes, keepdims=True)
    # The gradient reaches the mean through `drift`, which is zero, and not through each centred
    # value. That leaves the backward pass one fold of x fewer.
    centred, drift = wide - stop_gradient(own_mean), own_mean - stop_gradient(own_mean)
    own_var = (centred * centred).mean(axes, keepdims=True) - drift * drift
    scale = _affine(1 / sqrt(own_var + eps), along(weight), None)
    y = _affine(centred, scale, _affine(-drift * scale, None, along(bias)))

    def moved(running: Tensor, toward: Tensor) -> Tensor:
        return cast(
            running * (1 - momentum) + stop_gradient(toward).reshape(-1) * momentum, running.dtype
        )

    return rounded_like(y, x), (moved(mean, own_mean), moved(var, own_var * (count / (count - 1))))
