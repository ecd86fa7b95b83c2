"""The fused operators that onnxruntime's optimiser writes into models."""

import math
from collections.abc import Sequence
from typing import Any

import strida as sd
from strida import nn
from strida.array.tensor import Tensor
from strida.array.types import cast, floating
from strida.core import shapes
from strida.core.errors import ModelError, ShapeError
from strida.nn.normalisation import moments
from strida.onnx.operators import elementwise
from strida.onnx.operators.arranging import parts_of
from strida.onnx.operators.convolution import conv
from strida.onnx.operators.products import gemm
from strida.onnx.operators.recurrent import ACTIVATIONS
from strida.onnx.operators.table import operator


def _plus(x: Tensor, more: Any) -> Tensor:
    return x if more is None else x + cast(more, x.dtype)


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(x: Tensor, bias: Any = None) -> Tensor:
    return nn.gelu(_plus(x, bias))


@operator("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Any = None) -> Tensor:
    return nn.gelu(_plus(x, bias), approximate="tanh")


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * nn.sigmoid(x * alpha)


def _activated(y: Tensor, name: str, parameters: Sequence[float]) -> Tensor:
    shapes.one_of(
        name, ("Clip", "HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Tanh"), "activation"
    )
    activate, defaults = (elementwise.clip, (0, 0)) if name == "Clip" else ACTIVATIONS[name.lower()]
    return activate(y, *(parameters or defaults)[: len(defaults)])


@operator("com.microsoft.FusedConv", attributes_of=conv)
def fused_conv(
    x: Tensor,
    w: Tensor,
    bias: Any = None,
    more: Any = None,
    *,
    activation: str = "",
    activation_params: Any = (),
    **attributes: Any,
) -> Tensor:
    y = _plus(conv(x, w, bias, **attributes), more)
    return _activated(y, activation, activation_params) if activation else y


@operator("com.microsoft.FusedGemm", attributes_of=gemm)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Any = None,
    *,
    activation: str,
    activation_alpha: float = 0.01,
    activation_beta: float = 0.0,
    **attributes: Any,
) -> Tensor:
    return _activated(gemm(a, b, c, **attributes), activation, (activation_alpha, activation_beta))


@operator("com.microsoft.FusedMatMul", attributes_of=gemm)
def fused_matmul(
    a: Tensor, b: Tensor, *, transBatchA: int = 0, transBatchB: int = 0, **attributes: Any
) -> Tensor:
    a, b = (
        sd.moveaxis(x, 0, -2) if moves else x for x, moves in ((a, transBatchA), (b, transBatchB))
    )
    return gemm(a, b, **attributes)


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Any = None,
    bias: Any = None,
    *,
    epsilon: float = 1e-12,
    outputs: int,
) -> tuple[Tensor, ...]:
    total = _plus(x, bias) + skip
    y = nn.layer_norm(total, gamma, beta, eps=epsilon)
    if outputs == 1:
        return (y,)
    mean, _, variance = moments(floating(total), -1)
    return y, mean, 1 / sd.sqrt(variance + epsilon), total


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    words: Tensor,
    segments: Any,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Any,
    gamma: Tensor,
    beta: Tensor,
    mask: Any = None,
    positions: Any = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    positions = sd.arange(words.shape[1]) if positions is None else positions
    total = sd.take(word_table, words, axis=0) + sd.take(position_table, positions, axis=0)
    total = total if segments is None else total + sd.take(segment_table, segments, axis=0)
    lengths = sd.zeros(len(words)) if mask is None else sd.count_nonzero(mask == 1, 1)
    return nn.layer_norm(total, gamma, beta, eps=epsilon), cast(lengths, sd.int32), total


@operator("com.microsoft.Attention")
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Any = None,
    mask: Any = None,
    past: Any = None,
    score_bias: Any = None,
    past_length: Any = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Any = (),
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> tuple[Tensor, ...]:
    if do_rotary or past_present_share_buffer:
        raise ModelError("strida has neither do_rotary nor past_present_share_buffer")
    batch, length, _ = x.shape
    q, k, v = (
        sd.permute_dims(
            part.reshape(batch, length, num_heads, part.shape[2] // num_heads), (0, 2, 1, 3)
        )
        for part in parts_of(
            _plus(x @ weights, bias), list(qkv_hidden_sizes) or [weights.shape[1] // 3] * 3, 2
        )
    )
    if past is not None:
        k, v = sd.concat([past[0], k], axis=2), sd.concat([past[1], v], axis=2)
    scores, keys = (
        _plus(q @ k.mT * (scale or 1 / math.sqrt(q.shape[3])), score_bias),
        sd.arange(k.shape[2]),
    )
    if mask is not None:
        scores = sd.where(_is_attended(mask, batch, keys), scores, scores + mask_filter_value)
    if unidirectional:
        scores = sd.where(keys <= keys[len(keys) - length :, None], scores, -math.inf)
    y = sd.permute_dims(nn.softmax(scores) @ v, (0, 2, 1, 3)).reshape(
        batch, length, num_heads * v.shape[3]
    )
    return (y,) if outputs == 1 else (y, sd.stack([k, v]))


def _is_attended(mask: Tensor, batch: int, keys: Tensor) -> Tensor:
    """A mask has ones for the keys that count, or is a vector of their ends and then starts."""
    if mask.ndim in (2, 3):
        return (mask[:, None] if mask.ndim == 3 else mask[:, None, None]) > 0
    if mask.shape not in ((batch,), (2 * batch,)):
        raise ShapeError(f"a mask of shape {mask.shape} is not supported for a batch of {batch}")
    bounds = mask.reshape(-1, batch, 1, 1, 1)
    return (keys < bounds[0]) & (keys >= (bounds[1] if len(bounds) == 2 else 0))
