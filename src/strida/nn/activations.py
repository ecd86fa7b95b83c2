"""Activations. The half types are computed in float32, and rounded once."""

import math
from typing import Any

from strida.array.arithmetic import exp, log1p, where
from strida.array.dispatch import emit
from strida.array.tensor import Tensor
from strida.array.types import cast, floating
from strida.core import dtypes, shapes
from strida.nn.compiling import compiled
from strida.transforms.gradients import stop_gradient


def rounded_like(result: Tensor, x: Tensor) -> Tensor:
    return cast(result, dtypes.inexact(x.dtype))


@compiled("x")
def relu(x: Any) -> Tensor:
    """max(x, 0). NaN stays, and the gradient at zero is zero."""
    return where(x <= 0, 0, x)


@compiled("x")
def sigmoid(x: Any) -> Tensor:
    return rounded_like(emit("sigmoid", [floating(x)], ()), x)


@compiled("x")
def gelu(x: Any, *, approximate: str = "none") -> Tensor:
    """x times the normal distribution's function of x, or with "tanh" the usual approximation."""
    shapes.one_of(approximate, ("none", "tanh"), "approximate")
    wide = floating(x)
    if approximate == "none":
        return rounded_like(wide * emit("normal_cdf", [wide], ()), x)
    inner = wide * (1 + 0.044715 * wide * wide) * math.sqrt(8 / math.pi)
    return rounded_like(wide * emit("sigmoid", [inner], ()), x)


def _shifted(x: Tensor, axis: Any) -> Tensor:
    wide = floating(x)
    return wide - stop_gradient(wide).max(axis, keepdims=True) if x.size else wide


@compiled("x")
def softmax(x: Any, axis: Any = -1) -> Tensor:
    powers = exp(_shifted(x, axis))
    return rounded_like(powers * (1 / powers.sum(axis, keepdims=True)), x)


@compiled("x")
def log_softmax(x: Any, axis: Any = -1) -> Tensor:
    shifted = _shifted(x, axis)
    return rounded_like(shifted - log_of_powers(shifted, axis), x)


def log_of_powers(shifted: Tensor, axis: Any) -> Tensor:
    """log(sum(exp(shifted))) where the largest is zero. Adding its 1 would swallow tiny terms."""
    ones = cast(shifted == 0, shifted.dtype)
    rest = (exp(shifted) - ones).sum(axis, keepdims=True)
    return log1p(rest + (ones.sum(axis, keepdims=True) - 1))
