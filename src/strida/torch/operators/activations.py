"""Activations and softmax, with their gradients."""

import math

import strida as sd
from strida import nn
from strida.tensor.tensor import Tensor
from strida.torch.operators.table import pulled_back, rule

rule("relu")(nn.relu)
rule("leaky_relu")(nn.leaky_relu)
rule("silu")(nn.silu)
rule("sigmoid", types="promoted")(nn.sigmoid)


@rule("gelu")
def gelu(x: Tensor, approximate: str) -> Tensor:
    return nn.gelu(x, approximate=approximate)


@rule("gelu_backward")
def gelu_backward(dy: Tensor, x: Tensor, approximate: str) -> Tensor:
    return pulled_back(lambda x: gelu(x, approximate), dy, x)[0]


@rule("hardtanh_backward")
def hardtanh_backward(dy: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    return sd.where((x <= low) | (x >= high), 0, dy)


def axes_of(x: Tensor, axis: int) -> tuple[int, ...]:
    """PyTorch takes an axis even for a tensor that has none."""
    return (axis,) if x.ndim else ()


@rule("_softmax")
def softmax(x: Tensor, axis: int, half_to_float: bool) -> Tensor:
    return nn.softmax(x, axes_of(x, axis))


@rule("_safe_softmax", types="promoted")
def safe_softmax(x: Tensor, axis: int) -> Tensor:
    """A row that is all masked gives zeros."""
    is_masked = sd.all(x == -math.inf, axes_of(x, axis), keepdims=True)
    return sd.where(is_masked, 0, nn.softmax(x, axes_of(x, axis)))


@rule("_log_softmax")
def log_softmax(x: Tensor, axis: int, half_to_float: bool) -> Tensor:
    return nn.log_softmax(x, axes_of(x, axis))


@rule("_softmax_backward_data")
def softmax_backward(dy: Tensor, y: Tensor, axis: int, x_type: object) -> Tensor:
    return y * (dy - sd.sum(dy * y, axes_of(y, axis), keepdims=True))


@rule("_log_softmax_backward_data")
def log_softmax_backward(dy: Tensor, y: Tensor, axis: int, x_type: object) -> Tensor:
    return dy - sd.exp(y) * sd.sum(dy, axes_of(y, axis), keepdims=True)
