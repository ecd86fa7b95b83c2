"""Activations. The half types are computed in float32, and rounded once."""

import math
from typing import Any

from strida.core import dtypes, shapes
from strida.functions.arithmetic import exp, log1p, where
from strida.functions.types import cast, floating
from strida.nn.compiling import compiled
from strida.ops.attributes import NO_ATTRIBUTES
from strida.tensor.dispatch import emit
from strida.tensor.tensor import ArrayLike, Tensor, as_tensor
from strida.transforms.gradients import stop_gradient


def rounded_like(result: Tensor, x: ArrayLike) -> Tensor:
    """A result that was computed in a wider type, in the float type that suits x."""
    return cast(result, dtypes.inexact(as_tensor(x).dtype))


def constant_where(condition: Tensor, x: Tensor) -> Tensor:
    """x, with a gradient of zero where the condition holds, even if a NaN comes back.

    It leaves no trace in a compiled forward pass.
    """
    return where(condition, stop_gradient(x), x)


@compiled("x")
def relu(x: ArrayLike) -> Tensor:
    """max(x, 0). NaN stays, and the gradient at zero is zero."""
    x = as_tensor(x)
    return where(x <= 0, 0, x)


@compiled("x")
def sigmoid(x: ArrayLike) -> Tensor:
    """1 / (1 + exp(-x))"""
    return rounded_like(emit("sigmoid", [floating(x)], NO_ATTRIBUTES), x)


@compiled("x")
def gelu(x: ArrayLike, *, approximate: str = "none") -> Tensor:
    """x times the normal CDF of x, or with "tanh" the usual approximation."""
    shapes.one_of(approximate, ("none", "tanh"), "approximate")
    wide = floating(x)
    if approximate == "none":
        return rounded_like(wide * emit("normal_cdf", [wide], NO_ATTRIBUTES), x)
    # Far beyond the point where the sigmoid is flat, the cube overflows.
    near = constant_where(abs(wide) > 100, wide)
    inner = near * (1 + 0.044715 * near * near) * math.sqrt(8 / math.pi)
    return rounded_like(wide * emit("sigmoid", [inner], NO_ATTRIBUTES), x)


def below_largest(x: Tensor, axis: Any) -> Tensor:
    """x minus the largest of its row.

    A row of minus infinities gives NaN, which a caller can replace, and has no gradient.
    """
    wide = floating(x)
    if not x.size:
        return wide
    largest = stop_gradient(wide).max(axis, keepdims=True)
    return constant_where(largest == -math.inf, wide - largest)


@compiled("x")
def softmax(x: Any, axis: Any = -1) -> Tensor:
    powers = exp(below_largest(x, axis))
    return rounded_like(powers * (1 / powers.sum(axis, keepdims=True)), x)


@compiled("x")
def log_softmax(x: Any, axis: Any = -1) -> Tensor:
    shifted = below_largest(x, axis)
    return rounded_like(shifted - log_of_powers(shifted, axis), x)


def log_of_powers(shifted: Tensor, axis: Any) -> Tensor:
    """log(sum(exp(shifted))) where the largest is zero. Adding its 1 would swallow tiny terms."""
    ones = cast(shifted == 0, shifted.dtype)
    rest = (exp(shifted) - ones).sum(axis, keepdims=True)
    return log1p(rest + (ones.sum(axis, keepdims=True) - 1))
