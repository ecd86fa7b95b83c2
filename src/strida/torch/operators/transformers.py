"""The fused layers that PyTorch's own attention and encoder modules call in inference."""

import math
from collections.abc import Sequence
from typing import Any

import strida as sd
from strida import nn
from strida.core.spec import Spec
from strida.tensor.tensor import Tensor
from strida.torch.operators.table import rule

KEY_PADDING = 1  # The kind of mask that has the axes batch and keys.


def _attend(
    inputs: Sequence[Tensor],
    heads: int,
    weights: Sequence[Tensor],
    mask: Tensor | None,
    mask_type: int | None,
) -> tuple[Tensor, Tensor]:
    """The result, and each head's weights of attention. A mask is zero where a query may attend."""
    joint, joint_bias, last, last_bias = weights
    width = joint.shape[1]
    parts = zip(inputs, joint.reshape(3, width, width), joint_bias.reshape(3, width), strict=True)
    q, k, v = (
        sd.moveaxis(nn.linear(x, w, bias).reshape(*x.shape[:2], heads, width // heads), 2, 1)
        for x, w, bias in parts
    )
    scores = q @ k.mT / math.sqrt(width // heads)
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == KEY_PADDING else mask) == 0
        scores = sd.where(mask, scores, -math.inf)
    y = sd.moveaxis(nn.attention(q, k, v, mask), 1, 2).reshape(inputs[0].shape)
    return nn.linear(y, last, last_bias), nn.softmax(scores)


@rule("_native_multi_head_attention")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    *rest: Any,
    like: Sequence[Spec | None],
) -> tuple[Tensor, Tensor | None]:
    *weights, mask, gives_weights, averages, mask_type = rest
    y, attended = _attend((query, key, value), heads, weights, mask, mask_type)
    if not gives_weights:
        return y, like[1] and sd.zeros(like[1].shape)
    return y, sd.mean(attended, 1) if averages else attended


@rule("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    of_attention, (uses_gelu, norms_first, eps) = rest[:4], rest[4:7]
    first_norm, second_norm, widening, narrowing = (rest[n : n + 2] for n in range(7, 15, 2))
    mask, mask_type = rest[15:]

    def attention(x: Tensor) -> Tensor:
        return _attend((x, x, x), heads, of_attention, mask, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        wide = nn.linear(x, *widening)
        return nn.linear(nn.gelu(wide) if uses_gelu else nn.relu(wide), *narrowing)

    for block, norm in ((attention, first_norm), (feed_forward, second_norm)):
        if norms_first:
            x = x + block(nn.layer_norm(x, *norm, eps=eps))
        else:
            x = nn.layer_norm(x + block(x), *norm, eps=eps)
    return x
