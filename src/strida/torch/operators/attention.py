"""Scaled dot-product attention, under the name of PyTorch's fused kernel for the CPU."""

import math
from collections.abc import Sequence

import strida as sd
from strida import nn
from strida.tensor.tensor import Tensor
from strida.torch.operators.table import Unsupported, pulled_back, rule


@rule("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float,
    is_causal: bool,
    mask: Tensor | None,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    if dropout:
        raise Unsupported("it has dropout")
    y = nn.attention(q, k, v, mask, causal=is_causal, scale=scale)
    return y, _logsumexp(q, k, is_causal, mask, scale)


def _logsumexp(
    q: Tensor, k: Tensor, is_causal: bool, mask: Tensor | None, scale: float | None
) -> Tensor:
    """Of each query's scores. Only PyTorch's own gradient reads it, so it is seldom computed."""
    if k.shape[1] != q.shape[1]:
        k = sd.repeat(k, q.shape[1] // k.shape[1], axis=1)
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if mask is None else scores + mask
    if is_causal:
        is_past = sd.arange(k.shape[-2]) <= sd.arange(q.shape[-2])[:, None]
        scores = sd.where(is_past, scores, -math.inf)
    largest = sd.max(scores, -1)
    total = sd.sum(sd.exp(scores - largest[..., None]), -1)
    return sd.where(largest == -math.inf, 0, largest + sd.log(total))


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    y: Tensor | None,
    logsumexp: Tensor | None,
    dropout: float,
    is_causal: bool,
    mask: Tensor | None,
    scale: float | None,
) -> Sequence[Tensor]:
    def forward(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return nn.attention(q, k, v, mask, causal=is_causal, scale=scale)

    if dropout:
        raise Unsupported("it has dropout")
    return pulled_back(forward, dy, q, k, v)
