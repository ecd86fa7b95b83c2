"""Scaled dot-product attention. A query that may attend to nothing gives zeros, and no gradient."""

import math

import strida as sd
from strida import nn
from strida.core import dtypes, shapes
from strida.core.errors import ModelError, ShapeError
from strida.core.onnx_types import CODES, dtype_of
from strida.functions.types import cast, floating
from strida.onnx.operators.arranging import checked_lengths, pad
from strida.onnx.operators.subgraphs import OnnxSubgraph, tensors_only
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import along, tensor
from strida.tensor.symbolic import Symbolic
from strida.tensor.tensor import Tensor


@operator("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    opset: int,
    outputs: int,
) -> tuple[Tensor, ...]:
    shapes.one_of(qk_matmul_output_mode, (0, 1, 2, 3), "qk_matmul_output_mode")
    dtype, has_joined_heads = q.dtype, q.ndim == 3
    if has_joined_heads:
        q = split_heads(q, q_num_heads)
        k, v = split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    k, v = present = append_to_cache(k, v, past_k, past_v)
    batch, heads, queries, depth = q.shape
    keys = sd.arange(k.shape[2])
    bias = None if mask is None else _as_bias(mask, keys.size, opset, floating(q).dtype)
    offset: Tensor | int = 0 if past_k is None else past_k.shape[2]
    allowed = []
    if lengths is not None:
        ends = along(checked_lengths(lengths, batch, keys.size), 0, 4)
        allowed.append(keys < ends)
        offset = ends - queries if past_k is None else offset
        # The unused end of a cache may hold anything, and a weight of zero does not undo a NaN.
        k, v = (sd.where(keys[:, None] < ends, x, 0) for x in (k, v))
    positions = sd.arange(queries)[:, None] + offset
    if left_window_size >= 0:
        allowed.append(keys >= positions - left_window_size)
    if is_causal or right_window_size >= 0:
        allowed.append(keys <= positions + (0 if is_causal else right_window_size))
    for is_allowed in allowed:
        bias = sd.where(
            is_allowed, tensor(0, floating(q).dtype) if bias is None else bias, -math.inf
        )

    q, k, v = grouped(floating(q), k.shape[1]), floating(k)[:, :, None], floating(v)[:, :, None]
    products = q @ k.mT * (1 / math.sqrt(depth) if scale is None else scale)
    scores = sd.tanh(products / softcap) * softcap if softcap else products
    bias = None if bias is None else grouped(bias, k.shape[1])
    wide = cast(scores, dtypes.FLOAT64) if softmax_precision == CODES["double"] else scores
    y, weights = attended(wide, bias, v)

    y = cast(y, dtype).reshape(batch, heads, queries, v.shape[-1])
    results = (joined_heads(y) if has_joined_heads else y, *present)
    if outputs < 4:
        return results
    stages = (products, scores, scores if bias is None else scores + bias, weights)
    stage = cast(stages[qk_matmul_output_mode], dtype)
    return *results, stage.reshape(batch, heads, queries, keys.size)


@operator("ai.onnx.preview.FlexAttention")
def flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    prob_mod: OnnxSubgraph | None = None,
    scale: float | None = None,
    score_mod: OnnxSubgraph | None = None,
    softmax_precision: int = 0,
) -> Tensor:
    """The two subgraphs change the scores and the weights, in the type of the softmax."""
    dtype, (batch, heads, queries, depth) = q.dtype, q.shape
    q, k, v = grouped(floating(q), k.shape[1]), floating(k)[:, :, None], floating(v)[:, :, None]
    products = q @ k.mT * (1 / math.sqrt(depth) if scale is None else scale)
    working = dtype_of(softmax_precision) if softmax_precision else products.dtype
    scores = cast(products, working).reshape(batch, heads, queries, k.shape[-2])
    if score_mod is None:
        weights = nn.softmax(scores)
    else:
        (scores,) = tensors_only(score_mod.run(scores))
        is_closed = sd.all(scores == -math.inf, axis=-1, keepdims=True)
        weights = sd.where(is_closed, 0, nn.softmax(scores))
    (weights,) = [weights] if prob_mod is None else tensors_only(prob_mod.run(weights))
    y = cast(weights, v.dtype).reshape(products.shape) @ v
    return cast(y, dtype).reshape(batch, heads, queries, v.shape[-1])


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From batch, step and feature to batch, head, step and feature."""
    if x.ndim != 3:
        raise ShapeError(f"the shape {x.shape} is not of batch, step and feature")
    batch, steps, features = x.shape
    if heads < 1 or features % heads:
        raise ShapeError(f"{features} features cannot be split among {heads} heads")
    return sd.permute_dims(x.reshape(batch, steps, heads, features // heads), (0, 2, 1, 3))


def joined_heads(x: Tensor) -> Tensor:
    batch, heads, steps, features = x.shape
    return sd.permute_dims(x, (0, 2, 1, 3)).reshape(batch, steps, heads * features)


def attended(scores: Tensor, bias: Tensor | None, v: Tensor) -> tuple[Tensor, Tensor]:
    """softmax(scores + bias) @ v, and that softmax. Both are zero where the bias closes a row."""
    is_closed = None if bias is None else _closed_rows(bias)
    if bias is not None:
        scores = scores + (bias if is_closed is None else sd.where(is_closed, 0, bias))
    weights = cast(nn.softmax(scores), v.dtype)
    # Closed rows are cleared last, since a step between the softmax and v would part their kernel.
    y = weights @ v
    if is_closed is None:
        return y, weights
    return sd.where(is_closed, 0, y), sd.where(is_closed, 0, weights)


def _closed_rows(bias: Tensor) -> Tensor | None:
    """The rows that hold only minus infinity, or None if it is known that there are none."""
    is_closed = sd.all(bias == -math.inf, axis=-1, keepdims=True)
    return is_closed if isinstance(is_closed, Symbolic) or sd.any(is_closed) else None


def append_to_cache(
    k: Tensor, v: Tensor, past_k: Tensor | None, past_v: Tensor | None
) -> tuple[Tensor, Tensor]:
    if (past := checked_cache(k, v, past_k, past_v)) is None:
        return k, v
    return sd.concat([past[0], k], axis=2), sd.concat([past[1], v], axis=2)


def checked_cache(
    k: Tensor, v: Tensor, past_k: Tensor | None, past_v: Tensor | None
) -> tuple[Tensor, Tensor] | None:
    """The past keys and values, if there are any. The new ones must be able to follow them."""
    if (past_k is None) != (past_v is None):
        raise ModelError("it needs both past_key and past_value, or neither")
    if past_k is None or past_v is None:
        return None
    for name, past, new in (("past_key", past_k, k), ("past_value", past_v, v)):
        batch, heads, _, depth = new.shape
        if past.shape[:2] + past.shape[3:] != (batch, heads, depth):
            raise ShapeError(
                f"the cache {name} has shape {past.shape}, but must have "
                f"({batch}, {heads}, any length, {depth}) by batch, head, step and feature"
            )
    if past_k.shape[2] != past_v.shape[2]:
        raise ShapeError(f"the cache has {past_k.shape[2]} keys, but {past_v.shape[2]} values")
    return past_k, past_v


def _as_bias(mask: Tensor, keys: int, opset: int, dtype: dtypes.DType) -> Tensor:
    """From opset 24 on, the keys that a short mask leaves out are masked."""
    is_bool = mask.dtype == dtypes.BOOL
    bias = sd.where(mask, tensor(0, dtype), -math.inf) if is_bool else cast(mask, dtype)
    if opset >= 24 and bias.ndim and bias.shape[-1] < keys:
        return pad(bias, [0, keys - bias.shape[-1]], -math.inf, [-1])
    return bias


def grouped(x: Tensor, groups: int) -> Tensor:
    """The axis of heads as two: the keys' head, and the heads that share it."""
    batch, heads, *rest = (1,) * (4 - x.ndim) + x.shape
    if heads == 1:
        return x.reshape(batch, 1, 1, *rest)
    if heads % groups:
        raise ShapeError(f"{heads} heads cannot share {groups} heads of keys")
    return x.reshape(batch, groups, heads // groups, *rest)
