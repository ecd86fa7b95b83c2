"""Arithmetic, comparisons and conversions."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import strida as sd
from strida.core import dtypes
from strida.core.dims import Dim, Expression
from strida.core.spec import Spec
from strida.functions.types import cast
from strida.tensor.tensor import Tensor, as_tensor
from strida.torch.operators.table import Unsupported, rule, working
from strida.torch.sharing import DTYPES

Operand = Any  # A tensor, or a number.
TORCH_TYPES = {ours: theirs for theirs, ours in DTYPES.items()}

SAME_NAME = """abs acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp expm1 floor hypot
    log log10 log1p log2 maximum minimum reciprocal round sin sinh sqrt tan tanh trunc"""
for _name in SAME_NAME.split():
    rule(_name, types="promoted")(getattr(sd, _name))
for _name in ("isinf", "isnan", "logical_and", "logical_not", "logical_or", "logical_xor"):
    rule(_name)(getattr(sd, _name))
for _name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
    rule(f"{_name}.Tensor", f"{_name}.Scalar", types="promoted")(getattr(sd, _name))
rule("bitwise_not")(sd.bitwise_invert)
rule("neg")(sd.negative)
rule("mul.Tensor", "mul.Scalar", types="promoted")(sd.multiply)
rule("div.Tensor", "div.Scalar", "true_divide.Tensor", types="promoted")(sd.divide)


def scaled(x: Operand, factor: Operand) -> Operand:
    return x if not isinstance(factor, Expression) and factor == 1 else x * factor


@rule("add.Tensor", "add.Scalar", types="promoted")
def add(a: Operand, b: Operand, alpha: Operand) -> Tensor:
    return sd.add(a, scaled(b, alpha))


@rule("sub.Tensor", "sub.Scalar", types="promoted")
def subtract(a: Operand, b: Operand, alpha: Operand) -> Tensor:
    return sd.subtract(a, scaled(b, alpha))


def _require_safe_divisor(divisor: Operand, like: Spec) -> None:
    if not dtypes.is_float(like.dtype) and (isinstance(divisor, Tensor) or divisor == 0):
        raise Unsupported("an integer divisor may be zero, for which PyTorch has an error")


@rule("div.Tensor_mode", "div.Scalar_mode", types="promoted")
def divide(a: Tensor, b: Operand, rounding: str | None, *, like: Spec) -> Tensor:
    if rounding is None:
        return sd.divide(a, b)
    _require_safe_divisor(b, like)
    if rounding == "floor":
        return sd.floor_divide(a, b)
    if dtypes.is_float(like.dtype):
        return sd.trunc(sd.divide(a, b))
    is_rounded_down = (sd.remainder(a, b) != 0) & ((a < 0) != bool(b < 0))
    return sd.floor_divide(a, b) + cast(is_rounded_down, like.dtype)


@rule("remainder.Tensor", "remainder.Scalar", types="promoted")
def remainder(a: Operand, b: Operand, *, like: Spec) -> Tensor:
    _require_safe_divisor(b, like)
    return sd.remainder(a, b)


@rule("fmod.Tensor", "fmod.Scalar", types="promoted")
def truncated_remainder(a: Tensor, b: Operand, *, like: Spec) -> Tensor:
    """It has the sign of a. `roll` works out its indices with it."""
    _require_safe_divisor(b, like)
    if dtypes.is_float(like.dtype):
        return sd.copysign(sd.remainder(sd.abs(a), abs(b)), a)
    return sd.subtract(a, divide(a, b, "trunc", like=like) * b)


@rule("rsqrt", types="promoted")
def inverse_root(x: Tensor) -> Tensor:
    return 1 / sd.sqrt(x)


@rule("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", types="promoted")
def power(base: Operand, exponent: Operand, *, like: Spec) -> Tensor:
    if isinstance(exponent, int | float):
        if exponent in (1, 2, 3):
            return functools.reduce(sd.multiply, [as_tensor(base)] * int(exponent))
        if exponent in (0.5, -0.5):
            return sd.sqrt(base) if exponent > 0 else inverse_root(base)
    if not dtypes.is_float(like.dtype):
        raise Unsupported("it is a power of integers")
    return sd.pow(base, exponent)


@rule("sign")
def sign(x: Tensor) -> Tensor:
    """PyTorch's sign of NaN is zero."""
    return x if x.dtype == dtypes.BOOL else sd.where(sd.isnan(x), 0, sd.sign(x))


@rule("clamp", "clamp.Tensor", "hardtanh", types="promoted")
def clamp(x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = x if low is None else sd.maximum(x, low)
    return x if high is None else sd.minimum(x, high)


@rule("where.self", types="kept")
def where(condition: Tensor, a: Operand, b: Operand, *, like: Spec) -> Tensor:
    return sd.where(condition, cast(a, like.dtype), cast(b, like.dtype))


def _comparison(compare: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def in_common_type(a: Tensor, b: Operand) -> Tensor:
        common = DTYPES[torch.result_type(_stand_in(a), _stand_in(b))]
        if isinstance(b, int | float):
            with np.errstate(over="ignore"):  # As in PyTorch, the number may wrap or overflow.
                b = np.array(b).astype(common)
        elif isinstance(b, Expression) and dtypes.is_float(common):
            return compare(cast(a, working(common)), b)
        return compare(*(cast(cast(x, common), working(common)) for x in (a, b)))

    return in_common_type


def _stand_in(x: Operand) -> Any:
    """What PyTorch promotes as it does x. A tensor without axes counts for less than others."""
    if isinstance(x, Tensor):
        return torch.empty([0] * min(x.ndim, 1), dtype=TORCH_TYPES[x.dtype], device="meta")
    return (0 if type(x) is Dim else 0.0) if isinstance(x, Expression) else x


COMPARISONS = {
    "eq": sd.equal,
    "ne": sd.not_equal,
    "lt": sd.less,
    "le": sd.less_equal,
    "gt": sd.greater,
    "ge": sd.greater_equal,
}
for _name, _compare in COMPARISONS.items():
    rule(f"{_name}.Tensor", f"{_name}.Scalar", types="kept")(_comparison(_compare))


@rule("_to_copy", "alias", "clone", "detach", "lift_fresh_copy", types="kept")
@rule("prims::convert_element_type", types="kept")
def same(x: Tensor) -> Tensor:
    return x


@rule("copy", types="kept")
def copy(destination: Tensor, source: Tensor) -> Tensor:
    return sd.broadcast_to(source, destination.shape)
