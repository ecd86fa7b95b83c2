"""The layers of neural networks, as functions. Each is compiled when it is called on its own."""

from strida.nn.activations import gelu, log_softmax, relu, sigmoid, softmax
from strida.nn.attending import attention
from strida.nn.initialisers import (
    kaiming_normal,
    kaiming_uniform,
    xavier_normal,
    xavier_uniform,
)
from strida.nn.layers import conv, conv_transpose, linear
from strida.nn.losses import cross_entropy
from strida.nn.normalisation import batch_norm, layer_norm
from strida.nn.randomness import dropout
from strida.nn.resizing import resize

__all__ = [
    "attention",
    "batch_norm", "conv", "conv_transpose", "cross_entropy", "dropout", "gelu", "kaiming_normal",
    "kaiming_uniform", "layer_norm", "linear", "log_softmax", "relu", "resize", "sigmoid",
    "softmax", "xavier_normal", "xavier_uniform",
]  # fmt: skip
