"""The layers of neural networks, as functions. Each is compiled when it is called on its own."""

from strida.nn.activations import gelu, leaky_relu, log_softmax, relu, sigmoid, silu, softmax
from strida.nn.attending import attention
from strida.nn.initialisers import (
    kaiming_normal,
    kaiming_uniform,
    xavier_normal,
    xavier_uniform,
)
from strida.nn.layers import conv, conv_transpose, linear
from strida.nn.lookup import embedding
from strida.nn.losses import cross_entropy
from strida.nn.normalisation import batch_norm, group_norm, instance_norm, layer_norm, rms_norm
from strida.nn.randomness import dropout
from strida.nn.resizing import resize

__all__ = [
    "attention", "batch_norm", "conv", "conv_transpose", "cross_entropy", "dropout", "embedding",
    "gelu", "group_norm", "instance_norm", "kaiming_normal", "kaiming_uniform", "layer_norm",
    "leaky_relu", "linear", "log_softmax", "relu", "resize", "rms_norm", "sigmoid", "silu",
    "softmax", "xavier_normal", "xavier_uniform",
]  # fmt: skip
