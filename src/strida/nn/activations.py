"""Activations. The half types are computed in float32, and rounded once."""

import math

from strida.core import dtypes, shapes
from strida.functions.arithmetic import where
from strida.functions.types import cast, floating
from strida.nn.compiling import compiled
from strida.ops.attributes import NO_ATTRIBUTES, Axes, SoftmaxAxes
from strida.ops.reductions import axes_to_reduce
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
def leaky_relu(x: ArrayLike, negative_slope: float = 0.01) -> Tensor:
    """x where it is positive, and x times the slope elsewhere."""
    wide = floating(x)
    return rounded_like(where(wide > 0, wide, wide * negative_slope), x)


@compiled("x")
def sigmoid(x: ArrayLike) -> Tensor:
    """1 / (1 + exp(-x))"""
    return rounded_like(emit("sigmoid", [floating(x)], NO_ATTRIBUTES), x)


@compiled("x")
def silu(x: ArrayLike) -> Tensor:
    """x * sigmoid(x), which is also called swish."""
    wide = floating(x)
    return rounded_like(wide * sigmoid(wide), x)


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


@compiled("x")
def softmax(x: ArrayLike, axis: Axes = -1) -> Tensor:
    """exp(x), divided by its sum along the axes."""
    return _along_rows("softmax", as_tensor(x), axis)


@compiled("x")
def log_softmax(x: ArrayLike, axis: Axes = -1) -> Tensor:
    """The logarithm of the softmax, which stays finite where that underflows."""
    return _along_rows("log_softmax", as_tensor(x), axis)


def _along_rows(operator: str, x: Tensor, axis: Axes) -> Tensor:
    # Widened outside the operator, so that its gradient reads a result that is not yet rounded.
    return rounded_like(emit(operator, [floating(x)], SoftmaxAxes(axes_to_reduce(axis, x.ndim))), x)
