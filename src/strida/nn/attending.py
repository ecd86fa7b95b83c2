"""Scaled dot-product attention."""

import math

import numpy as np

from strida.core import dtypes
from strida.core.dims import is_surely_same, larger
from strida.core.errors import DTypeError, ShapeError
from strida.functions.arithmetic import where
from strida.functions.types import cast, result_type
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
    scale = 1 / larger(q.shape[-1], 1) ** 0.5 if scale is None else scale
    inputs = [cast(q, working) * scale, cast(k, working), cast(v, working)]
    inputs += [] if mask is None else [_as_bias(as_tensor(mask), working)]
    if (groups := _groups(q, k, v)) is None:
        return cast(emit(FORWARD, inputs, Causality(bool(causal))), dtype)
    y = emit(FORWARD, [_grouped(x, groups, q.shape[-3]) for x in inputs], Causality(bool(causal)))
    return cast(y.reshape(*y.shape[:-4], q.shape[-3], *y.shape[-2:]), dtype)


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> None:
    shapes = f"q has shape {q.shape}, k {k.shape} and v {v.shape}"
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise ShapeError(f"it needs axes of steps and of features, but {shapes}")
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(f"k needs the features of q and the steps of v, but {shapes}")


def _as_bias(mask: Tensor, dtype: dtypes.DType) -> Tensor:
    mask = mask[(None,) * (2 - mask.ndim)]
    if mask.dtype == dtypes.BOOL:
        return where(mask, np.array(0, dtype), -math.inf)
    if not dtypes.is_float(mask.dtype):  # Zeros and ones could mean either.
        raise DTypeError(f"the mask must hold bools, or floats to add, not {mask.dtype}")
    return cast(mask, dtype)


def _groups(q: Tensor, k: Tensor, v: Tensor) -> int | None:
    """The number of heads of keys, if several of q's share each and they do not just broadcast."""
    if q.ndim < 3 or k.ndim < 3 or is_surely_same(q.shape[-3], k.shape[-3]):
        return None
    heads, groups = q.shape[-3], k.shape[-3]
    if 1 in (heads, groups) or heads == groups:
        return None
    if not groups or heads % groups:
        raise ShapeError(f"the {heads} heads of q cannot share {groups} heads of keys")
    return groups


def _grouped(x: Tensor, groups: int, heads: int) -> Tensor:
    """The axis of heads as two: the keys' head, and the heads that share it."""
    if x.ndim < 3:
        return x
    if x.shape[-3] == heads:
        return x.reshape(*x.shape[:-3], groups, heads // groups, *x.shape[-2:])
    return x[..., None, :, :]
