"""Normalisation layers."""

from collections.abc import Sequence

from strida.core import shapes
from strida.core.errors import ShapeError
from strida.functions.arithmetic import sqrt
from strida.functions.types import cast, floating
from strida.nn.activations import rounded_like
from strida.nn.compiling import compiled
from strida.nn.statistics import moments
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
    x, rank = as_tensor(x), 1 if weight is None else as_tensor(weight).ndim
    axes = tuple(range(-rank, 0)) if axis is None else axis
    statistics = moments(floating(x), axes)
    return rounded_like(
        _affine(statistics.centred_times(statistics.inverse_std(eps)), weight, bias), x
    )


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
    for name, given in {"mean": mean, "var": var, "weight": weight, "bias": bias}.items():
        if given is not None and (shape := as_tensor(given).shape) != (x.shape[axis],):
            raise ShapeError(f"{name} has shape {shape} for axis {axis} of x {x.shape}")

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
