"""Arithmetic, comparisons and conversions."""

import functools
from collections.abc import Callable
from typing import TypeVar

import strida as sd
from strida import nn
from strida.core import dtypes, shapes
from strida.core.onnx_types import dtype_of
from strida.functions.types import cast
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import ints, is_known, on_host, tensor
from strida.tensor.tensor import Tensor, wrap
from strida.transforms.recorder import TracedExtents

T = TypeVar("T")

UNARY = {
    "Abs": sd.abs, "Acos": sd.acos, "Acosh": sd.acosh, "Asin": sd.asin, "Asinh": sd.asinh,
    "Atan": sd.atan, "Atanh": sd.atanh, "BitwiseNot": sd.bitwise_invert, "Ceil": sd.ceil,
    "Cos": sd.cos, "Cosh": sd.cosh, "Exp": sd.exp, "Expm1": sd.expm1, "Floor": sd.floor,
    "IsNaN": sd.isnan, "Log": sd.log, "Log1p": sd.log1p, "Neg": sd.negative, "Not": sd.logical_not,
    "Reciprocal": sd.reciprocal, "Relu": nn.relu, "Round": sd.round, "Sigmoid": nn.sigmoid,
    "Sign": sd.sign, "Sin": sd.sin, "Sinh": sd.sinh, "Sqrt": sd.sqrt, "Tan": sd.tan,
    "Tanh": sd.tanh,
}  # fmt: skip
BINARY = {
    "Add": sd.add, "And": sd.logical_and, "BitwiseAnd": sd.bitwise_and, "BitwiseOr": sd.bitwise_or,
    "BitwiseXor": sd.bitwise_xor, "Equal": sd.equal, "Greater": sd.greater,
    "GreaterOrEqual": sd.greater_equal, "Less": sd.less, "LessOrEqual": sd.less_equal,
    "Mul": sd.multiply, "Or": sd.logical_or, "Sub": sd.subtract, "Xor": sd.logical_xor,
}  # fmt: skip
VARIADIC = {"Max": sd.maximum, "Min": sd.minimum, "Sum": sd.add}


def _require_same_type(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if a.dtype != b.dtype:
        raise sd.DTypeError(f"ONNX does not mix types, but these are {a.dtype} and {b.dtype}")
    return a, b


def _define(name: str, function: Callable[..., Tensor]) -> None:
    if name in UNARY:
        operator(name)(lambda x: function(x))
    elif name in BINARY:
        operator(name)(lambda a, b: function(*_require_same_type(a, b)))
    else:
        operator(name)(lambda first, *others: functools.reduce(function, others, first))


for _name, _function in (UNARY | BINARY | VARIADIC).items():
    _define(_name, _function)


@operator("Identity")
def identity(x: T) -> T:
    """x is a tensor, a sequence or an optional."""
    return x


@operator("Mean")
def mean(first: Tensor, *others: Tensor) -> Tensor:
    return sum(others, first) / (1 + len(others))


@operator("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    """Integers are rounded toward zero."""
    if dtypes.is_float(a.dtype):
        return a / b
    are_extents = TracedExtents in (type(a), type(b)) and is_known(a) and is_known(b)
    if are_extents and all(n >= 0 for n in (*ints(a), *ints(b))):
        return a // b  # The test for a remainder would be a guard, which every other extent fails.
    return a // b + cast((a % b != 0) & ((a < 0) != (b < 0)), a.dtype)


@operator("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if not fmod:
        return a % b
    if not dtypes.is_float(a.dtype):
        return a - divide(a, b) * b
    # Unlike abs and copysign, a factor passes the gradient on at zero.
    sign = sd.copysign(tensor(1, a.dtype), sd.stop_gradient(a))
    return a * sign % abs(b) * sign


@operator("Pow")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    if exponent.size == 1 and exponent.ndim <= x.ndim:
        exponent = exponent.reshape(())  # So that a known small power becomes products.
    if dtypes.is_float(x.dtype):
        return x ** cast(exponent, x.dtype)
    if dtypes.is_float(exponent.dtype):
        return cast(x**exponent, x.dtype)
    whole = x ** cast(abs(exponent), x.dtype)
    return sd.where((exponent < 0) & (abs(x) != 1), 0, whole)


@operator("Erf")
def erf(x: Tensor) -> Tensor:
    return cast(sd.erf(x), x.dtype)


@operator("BitShift")
def shift(x: Tensor, bits: Tensor, *, direction: str) -> Tensor:
    shapes.one_of(direction, ("LEFT", "RIGHT"), "direction")
    return x << bits if direction == "LEFT" else x >> bits


@operator("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return sd.isinf(x) & sd.where(x < 0, bool(detect_negative), bool(detect_positive))


@operator("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return sd.where(condition, a, b)


@operator("Cast")
def convert(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The last two options concern only 8-bit floats."""
    return cast(x, dtype_of(to))


@operator("CastLike")
def convert_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(x, like.dtype)


@operator("BitCast")
def reinterpret(x: Tensor, *, to: int) -> Tensor:
    result = on_host(x).copy().view(dtype_of(to))
    if result.itemsize != x.dtype.itemsize:
        raise sd.DTypeError(f"{x.dtype} and {result.dtype} differ in width")
    return wrap(result.view("u1") != 0 if result.dtype == dtypes.BOOL else result)
