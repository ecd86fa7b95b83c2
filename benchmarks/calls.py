"""strida's public calls for a layer, written as a user would: results are allocated each time."""

import numpy as np

import strida as sd
from benchmarks.cases import Layer
from benchmarks.timing import Call


def forward(layer: Layer, x: np.ndarray) -> Call:
    window, stride, padding = layer.window, layer.stride, layer.padding
    if layer.op == "max":
        return lambda: sd.max_pool(x, window, stride=stride, padding=padding)
    if layer.op == "avg":
        return lambda: sd.avg_pool(
            x, window, stride=stride, padding=padding, count_include_pad=True
        )
    return lambda: sd.adaptive_avg_pool(x, 1)


def backward(layer: Layer, x: np.ndarray, dy: np.ndarray) -> Call:
    window, stride, padding = layer.window, layer.stride, layer.padding
    if layer.op == "max":
        return lambda: sd.max_pool_grad(x, dy, window, stride=stride, padding=padding)
    if layer.op == "avg":
        return lambda: sd.avg_pool_grad(
            x, dy, window, stride=stride, padding=padding, count_include_pad=True
        )
    return lambda: sd.adaptive_avg_pool_grad(x, dy, 1)


def forward_and_backward(layer: Layer, x: np.ndarray, dy: np.ndarray) -> Call:
    """The call returns (y, dx)."""
    pool, gradient = forward(layer, x), backward(layer, x, dy)
    return lambda: (pool(), gradient())


def one_pass(direction: str, layer: Layer, x: np.ndarray, dy: np.ndarray) -> Call:
    return forward(layer, x) if direction == "forward" else backward(layer, x, dy)
