"""Tensors that are made from numbers."""

from typing import Any

import strida as sd
from strida.core import dtypes
from strida.core.spec import Spec
from strida.functions.types import cast
from strida.tensor.tensor import Tensor
from strida.torch.operators.table import rule


@rule("scalar_tensor")
def filled(value: Any, *, like: Spec) -> Tensor:
    return sd.broadcast_to(cast(value, like.dtype), like.shape)


@rule("full", "full_like", "fill.Scalar", types="kept")
def full(model: object, value: Any, *, like: Spec) -> Tensor:
    return filled(value, like=like)


@rule("zeros", "zeros_like", "new_zeros", types="kept")
@rule("empty_like", "new_empty", "new_empty_strided", types="kept")
def zeros(*models: object, like: Spec) -> Tensor:
    return filled(0, like=like)


@rule("arange.start_step")
def arange(start: Any, end: Any, step: Any, *, like: Spec) -> Tensor:
    is_float = dtypes.is_float(like.dtype)
    counts = sd.arange(like.shape[0], dtype=dtypes.FLOAT64 if is_float else dtypes.INT64)
    values: Tensor = counts * step + start
    return values


@rule("prims::iota")
def iota(length: int, start: int, step: int, requires_grad: bool, *, like: Spec) -> Tensor:
    return arange(start, None, step, like=like)
