"""Rotary position embedding (RoPE), which turns pairs of features by their token's angles."""

import strida as sd
from strida.core.errors import ModelError, ShapeError
from strida.functions.types import cast, floating
from strida.nn.lookup import checked_below
from strida.onnx.operators.attention import joined_heads, split_heads
from strida.onnx.operators.table import operator
from strida.tensor.tensor import Tensor


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    """Without positions, `cos` and `sin` have a row for each token."""
    if x.ndim not in (3, 4):
        raise ShapeError(f"the input must have three or four axes, not the shape {x.shape}")
    heads = split_heads(x, num_heads) if x.ndim == 3 else x
    if positions is not None:
        cos, sin = rows_at(positions, cos, sin)
    if (width := rotary_embedding_dim or heads.shape[3]) != 2 * cos.shape[-1]:
        raise ShapeError(f"cos_cache has {cos.shape[-1]} angles in a row, to turn {width} features")
    y = rotated(heads, cos, sin, interleaved)
    return joined_heads(y) if x.ndim == 3 else y


@operator("com.microsoft.RotaryEmbedding")
def microsoft_rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A single position is that of the first token. The table's width may imply the heads."""
    if is_packed_batching or scale != 1:
        raise ModelError("strida has neither is_packed_batching nor a scale other than 1")
    if positions.shape in ((), (1,)):
        positions = positions.reshape(1, 1) + sd.arange(x.shape[-2])
    if not (num_heads or rotary_embedding_dim):
        num_heads = x.shape[-1] // (2 * cos.shape[-1])
    options = {"interleaved": interleaved, "rotary_embedding_dim": rotary_embedding_dim}
    return rotary_embedding(x, cos, sin, positions, num_heads=num_heads, **options)


def rows_at(positions: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The tables' rows for each token. A position that they lack is refused."""
    if cos.ndim != 2 or sin.shape != cos.shape:
        raise ShapeError(
            f"cos_cache {cos.shape} and sin_cache {sin.shape} must be matrices of one shape"
        )
    positions = checked_below(positions, cos.shape[0], "a position in the rotary table")
    return sd.take(cos, positions, axis=0), sd.take(sin, positions, axis=0)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """x is of batch, head, step and feature. The features that have no angle stay as they are."""
    _require_angles_for(x, cos, sin)
    wide, half = floating(x), cos.shape[2]
    cos, sin = (cast(each, wide.dtype)[:, None] for each in (cos, sin))
    if interleaved:
        real, imaginary = wide[..., : 2 * half : 2], wide[..., 1 : 2 * half : 2]
    else:
        real, imaginary = wide[..., :half], wide[..., half : 2 * half]
    parts = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    if interleaved:
        parts = [sd.stack(parts, axis=-1).reshape(*x.shape[:3], 2 * half)]
    if 2 * half < x.shape[3]:
        parts.append(wide[..., 2 * half :])
    return cast(sd.concat(parts, axis=-1) if len(parts) > 1 else parts[0], x.dtype)


def _require_angles_for(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    batch, _, steps, depth = x.shape
    if cos.shape[:-1] not in ((batch, steps), (1, steps)) or sin.shape != cos.shape:
        raise ShapeError(
            f"{batch} sequences of {steps} tokens need a position each, "
            f"but the cosines have the shape {cos.shape} and the sines {sin.shape}"
        )
    if 2 * cos.shape[2] > depth:
        raise ShapeError(f"cos_cache has {cos.shape[2]} angles in a row, for heads of {depth}")
