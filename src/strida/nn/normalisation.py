"""Normalisation layers."""

from typing import Any

from strida.core import shapes
from strida.core.errors import ShapeError
from strida.functions.arithmetic import sqrt
from strida.functions.types import cast, floating
from strida.nn.activations import rounded_like
from strida.nn.compiling import compiled
from strida.nn.statistics import moments
from strida.tensor.tensor import Tensor
from strida.transforms.gradients import stop_gradient


def _affine(x: Tensor, weight: Any, bias: Any) -> Tensor:
    x = x if weight is None else x * cast(weight, x.dtype)
    return x if bias is None else x + cast(bias, x.dtype)


@compiled("x", "weight", "bias")
def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, *, axis: Any = None, eps: float = 1e-5
) -> Tensor:
    """Zero mean and unit variance along `axis`: by default as many last axes as the weight has."""
    axes = tuple(range(-getattr(weight, "ndim", 1), 0)) if axis is None else axis
    own = moments(floating(x), axes)
    return rounded_like(_affine(own.centred_times(own.inverse_std(eps)), weight, bias), x)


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
        y = _affine(wide - along(mean), scale, along(bias))
        return rounded_like(y, x), (mean, var)
    count = x.size // max(x.shape[axis], 1)
    if count < 2:
        raise ShapeError(f"training needs more than one value for each channel, but x is {x.shape}")
    own = moments(wide, shapes.other_axes([axis], x.ndim))
    scale = _affine(own.inverse_std(eps), along(weight), None)
    y = _affine(own.centred_times(scale), None, along(bias))

    def moved(running: Tensor, toward: Tensor) -> Tensor:
        return cast(
            running * (1 - momentum) + stop_gradient(toward).reshape(-1) * momentum, running.dtype
        )

    unbiased = own.variance * (count / (count - 1))
    return rounded_like(y, x), (moved(mean, own.mean), moved(var, unbiased))
