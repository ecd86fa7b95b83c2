"""Activations. At a kink, the gradient is PyTorch's."""

import math
from collections.abc import Callable

import strida as sd
from strida import nn
from strida.functions.types import cast, floating
from strida.nn.activations import constant_where
from strida.onnx.operators.table import operator
from strida.tensor.tensor import Tensor

SELU_ALPHA, SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    """A value that lies on a bound keeps its whole gradient."""
    if min is not None and max is not None:
        return sd.clip(x, min, max)
    if min is not None:
        return sd.where((x >= min) | sd.isnan(x), x, min)
    return x if max is None else sd.where((x <= max) | sd.isnan(x), x, max)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return nn.leaky_relu(x, alpha)


@operator("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return sd.where(x > 0, x, x * slope)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return sd.where(x > alpha, x, 0)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _exponential_unit(x, alpha, 1)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Tensor:
    return cast(elu(floating(x), alpha=alpha) * gamma, x.dtype)


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _exponential_unit(x, alpha, 1 / alpha)


def _exponential_unit(x: Tensor, alpha: float, rate: float) -> Tensor:
    wide = floating(x)
    # Where it is not chosen, the exponential must not overflow, or its gradient is 0 * inf.
    negative = sd.where(wide > 0, 0, wide)
    curve = sd.expm1(negative if rate == 1 else negative * rate) * alpha
    return cast(sd.where(wide > 0, wide, curve), x.dtype)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    line = x * alpha + beta
    return sd.clip(constant_where((line <= 0) | (line >= 1), line), 0, 1)


@operator("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Softplus")
def softplus(x: Tensor) -> Tensor:
    return cast(sd.logaddexp(floating(x), 0), x.dtype)


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    """The gradient of x / (1 + |x|) cancels for a large x, and the other form for a small one."""
    wide = floating(x)
    ratio = 1 / (1 + abs(wide))
    return cast(sd.where(ratio < 0.5, sd.copysign(1 - ratio, wide), wide * ratio), x.dtype)


@operator("Mish")
def mish(x: Tensor) -> Tensor:
    wide = floating(x)
    return cast(wide * sd.tanh(softplus(wide)), x.dtype)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    if alpha == 1:
        return nn.silu(x)
    wide = floating(x)
    return cast(wide * nn.sigmoid(wide * alpha), x.dtype)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return nn.gelu(x, approximate=approximate)


# The activations that recurrent and fused operators select by name, with their default parameters.
NAMED: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "affine": (lambda x, a, b: x * a + b, (1.0, 0.0)),
    "celu": (lambda x, a: celu(x, alpha=a), (1.0,)),
    "clip": (clip, (-math.inf, math.inf)),
    "elu": (lambda x, a: elu(x, alpha=a), (1.0,)),
    "hardsigmoid": (lambda x, a, b: hard_sigmoid(x, alpha=a, beta=b), (0.2, 0.5)),
    "hardswish": (hard_swish, ()),
    "leakyrelu": (lambda x, a: leaky_relu(x, alpha=a), (0.01,)),
    "parametricsoftplus": (lambda x, a, b: softplus(x * b) * a, (1.0, 1.0)),
    "relu": (nn.relu, ()),
    "scaledtanh": (lambda x, a, b: sd.tanh(x * b) * a, (1.0, 1.0)),
    "selu": (lambda x, a, g: selu(x, alpha=a, gamma=g), (SELU_ALPHA, SELU_GAMMA)),
    "sigmoid": (nn.sigmoid, ()),
    "silu": (swish, ()),
    "softplus": (softplus, ()),
    "softsign": (softsign, ()),
    "tanh": (sd.tanh, ()),
    "thresholdedrelu": (lambda x, a: thresholded_relu(x, alpha=a), (1.0,)),
}
