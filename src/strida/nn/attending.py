"""Scaled dot-product attention."""

import math
from typing import Any

import numpy as np

from strida.core import dtypes, shapes
from strida.core.dims import Expression, is_surely_same, larger
from strida.core.errors import DTypeError, ShapeError
from strida.core.spec import Shape
from strida.functions.arithmetic import where
from strida.functions.types import cast, result_type
from strida.functions.views import broadcast_to
from strida.nn.compiling import compiled
from strida.ops.dot_product_attention import FORWARD, Causality
from strida.tensor.dispatch import emit
from strida.tensor.tensor import ArrayLike, Tensor, as_tensor


@compiled("q", "k", "v", "mask")
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """softmax(q @ k.mT * scale + mask) @ v, as PyTorch's `scaled_dot_product_attention`.

    The last axes are heads, steps and features, and k and v may have fewer heads than q. A mask of
    bools is true where a query may attend. With `causal`, query n attends to the keys up to n.
    """
    q, k, v = as_tensor(q), as_tensor(k), as_tensor(v)
    _check_shapes(q, k, v)
    if (dtype := result_type(q, k, v)).kind == "c":
        raise DTypeError(f"it needs real numbers, not {dtype}")
    working = dtypes.accumulator(dtype := dtypes.inexact(dtype))
    scaled = cast(cast(q, working) * _checked_scale(scale, q.shape[-1]), working)
    groups = _groups(q, k, v)
    shared = [x.shape[:-2] if groups is None else (*x.shape[:-3], 1) for x in (k, v)]
    scores = (*shapes.broadcast(q.shape[:-2], *shared), q.shape[-2], k.shape[-2])
    bias = [] if mask is None else [_as_bias(as_tensor(mask), scores, working)]
    # The compiler fuses only a product that has the shape of the scores.
    stack = shapes.broadcast(scores[:-2], *(x.shape[:-2] for x in bias))
    inputs = [broadcast_to(scaled, stack + q.shape[-2:]), cast(k, working), cast(v, working), *bias]
    if groups is None:
        return cast(emit(FORWARD, inputs, Causality(bool(causal))), dtype)
    y = emit(FORWARD, [_grouped(x, groups, stack[-1]) for x in inputs], Causality(bool(causal)))
    return cast(y.reshape(*stack, *y.shape[-2:]), dtype)


def _checked_scale(scale: Any, features: int) -> Any:
    if scale is None:
        return 1 / larger(features, 1) ** 0.5
    return scale if isinstance(scale, Tensor | Expression) else dtypes.as_number(scale, "scale")


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> None:
    given = f"q has shape {q.shape}, k {k.shape} and v {v.shape}"
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise ShapeError(f"it needs axes of steps and of features, but {given}")
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(f"k needs the features of q and the steps of v, but {given}")


def _as_bias(mask: Tensor, scores: Shape, dtype: dtypes.DType) -> Tensor:
    """Its leading axes may be longer than those of the scores."""
    pairs = zip(mask.shape[::-1], scores[::-1], strict=False)
    if not all(n in (size, 1) or (axis > 1 and size == 1) for axis, (n, size) in enumerate(pairs)):
        raise ShapeError(f"the mask of shape {mask.shape} does not fit the scores, of {scores}")
    mask = mask[(None,) * (2 - mask.ndim)]
    if mask.dtype == dtypes.BOOL:
        return where(mask, np.array(0, dtype), -math.inf)
    if not dtypes.is_float(mask.dtype):  # Zeros and ones could mean either.
        raise DTypeError(f"the mask must hold bools, or floats to add, not {mask.dtype}")
    return cast(mask, dtype)


def _groups(q: Tensor, k: Tensor, v: Tensor) -> int | None:
    """The number of heads of keys, if several of q's share each and they do not just broadcast."""
    for x in (k, v):
        if q.ndim < 3 or x.ndim < 3 or is_surely_same(q.shape[-3], x.shape[-3]):
            continue
        heads, groups = q.shape[-3], x.shape[-3]
        if 1 in (heads, groups) or heads == groups:
            continue
        others = [y.shape[-3] for y in (k, v) if y.ndim > 2]
        if not groups or heads % groups or any(n not in (groups, heads, 1) for n in others):
            raise ShapeError(
                f"the {heads} heads of q cannot share those of {k.shape} and {v.shape}"
            )
        return groups
    return None


def _grouped(x: Tensor, groups: int, heads: int) -> Tensor:
    """The axis of heads as two: the keys' head, and the heads that share it."""
    if x.ndim < 3:
        return x
    if x.shape[-3] == heads:
        return x.reshape(*x.shape[:-3], groups, heads // groups, *x.shape[-2:])
    return x[..., None, :, :]
