"""The fused operators that onnxruntime's optimiser writes into models."""

import math
from collections.abc import Sequence
from typing import Any

import strida as sd
from strida import nn
from strida.core import shapes
from strida.core.errors import ModelError, ShapeError
from strida.functions.types import cast, floating
from strida.nn.statistics import moments
from strida.onnx.operators import activations
from strida.onnx.operators.arranging import parts_of
from strida.onnx.operators.attention import attended, joined_heads, split_heads
from strida.onnx.operators.convolution import conv
from strida.onnx.operators.products import gemm
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import tensor
from strida.tensor.tensor import Tensor


def _add_optional(x: Tensor, addend: Tensor | None) -> Tensor:
    return x if addend is None else x + cast(addend, x.dtype)


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return nn.gelu(_add_optional(x, bias))


@operator("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return nn.gelu(_add_optional(x, bias), approximate="tanh")


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return activations.swish(x, alpha=alpha)


def _activated(y: Tensor, name: str, parameters: Sequence[float | None]) -> Tensor:
    """A parameter that is left out has the activation's own default."""
    if not name:
        return y
    shapes.one_of(name.lower(), tuple(activations.NAMED), "activation")
    activate, defaults = activations.NAMED[name.lower()]
    given = {n: value for n, value in enumerate(parameters) if value is not None}
    return activate(y, *(given.get(n, default) for n, default in enumerate(defaults)))


@operator("com.microsoft.FusedConv", attributes_of=conv)
def fused_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    y = _add_optional(conv(x, w, bias, **attributes), addend)
    return _activated(y, activation, activation_params)


@operator("com.microsoft.FusedGemm", attributes_of=gemm)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Tensor:
    second = activation_gamma if activation == "Selu" else activation_beta
    return _activated(gemm(a, b, c, **attributes), activation, (activation_alpha, second))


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
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: int,
) -> tuple[Tensor, ...]:
    total = _add_optional(x, bias) + skip
    y = nn.layer_norm(total, gamma, beta, eps=epsilon)
    if outputs == 1:
        return (y,)
    statistics = moments(floating(total), -1)
    return y, statistics.mean, statistics.inverse_std(epsilon), total


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    words: Tensor,
    segments: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    positions = sd.arange(words.shape[1]) if positions is None else positions
    total = sd.take(word_table, words, axis=0) + sd.take(position_table, positions, axis=0)
    if segments is not None:
        if segment_table is None:
            raise ModelError("it has segment_ids, but no segment_embedding to look them up in")
        total = total + sd.take(segment_table, segments, axis=0)
    lengths = sd.zeros(words.shape[0]) if mask is None else sd.count_nonzero(mask == 1, 1)
    return nn.layer_norm(total, gamma, beta, eps=epsilon), cast(lengths, sd.int32), total


@operator("com.microsoft.Attention")
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> tuple[Tensor, ...]:
    if do_rotary or past_present_share_buffer:
        raise ModelError("strida has neither do_rotary nor past_present_share_buffer")
    batch, length, _ = x.shape
    widths = list(qkv_hidden_sizes) or [weights.shape[1] // 3] * 3
    projected = _add_optional(x @ weights, bias)
    q, k, v = (split_heads(part, num_heads) for part in parts_of(projected, widths, 2))
    if past is not None:
        k, v = sd.concat([past[0], k], axis=2), sd.concat([past[1], v], axis=2)
    scores, keys = q @ k.mT * (scale or 1 / math.sqrt(q.shape[3])), sd.arange(k.shape[2])
    # A mask's finite value closes no row, so the search for closed ones is seldom needed.
    may_close_rows = score_bias is not None or mask_filter_value == -math.inf
    masked = _add_optional(tensor([0], x.dtype), score_bias) if may_close_rows else scores
    if mask is not None:
        masked = sd.where(_is_attended(mask, batch, keys), masked, masked + mask_filter_value)
    if unidirectional:
        masked = sd.where(keys <= keys[keys.size - length :, None], masked, -math.inf)
    y = joined_heads(attended(scores, masked, v)[0] if may_close_rows else nn.softmax(masked) @ v)
    return (y,) if outputs == 1 else (y, sd.stack([k, v]))


def _is_attended(mask: Tensor, batch: int, keys: Tensor) -> Tensor:
    """Which keys are attended. The mask has a 1 for each, or lists their ends, then starts."""
    if mask.ndim in (2, 3):
        return (mask[:, None] if mask.ndim == 3 else mask[:, None, None]) > 0
    if mask.shape not in ((batch,), (2 * batch,)):
        raise ShapeError(f"a mask of shape {mask.shape} is not supported for a batch of {batch}")
    bounds = mask.reshape(-1, batch, 1, 1, 1)
    return (keys < bounds[0]) & (keys >= (bounds[1] if bounds.shape[0] == 2 else 0))
