"""The functions that work on each element alone. `ops/elementwise.py` has their meanings."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy import ndarray

from strida.core import dtypes
from strida.core.dtypes import PYTHON_NUMBERS, Array, DType
from strida.core.errors import NUMPY_ERRORS, DTypeError
from strida.core.spec import Spec, Strided
from strida.ops.attributes import NO_ATTRIBUTES
from strida.ops.elementwise import ASTYPE, OPERATORS
from strida.tensor.devices import CPU
from strida.tensor.dispatch import emit
from strida.tensor.eager import composite, compute, compute_all
from strida.tensor.symbolic import Symbolic
from strida.tensor.tensor import ArrayLike, Tensor, as_tensor, wrap

__all__ = [
    "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and",
    "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
    "ceil", "clip", "conj", "copysign", "cos", "cosh", "divide", "equal", "erf", "exp", "expm1",
    "floor", "floor_divide", "greater", "greater_equal", "hypot", "imag", "isfinite", "isinf",
    "isnan", "less", "less_equal", "log", "log1p", "log2", "log10", "logaddexp", "logical_and",
    "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "multiply", "negative",
    "nextafter", "not_equal", "positive", "pow", "real", "reciprocal", "remainder", "round", "sign",
    "signbit", "sin", "sinh", "sqrt", "square", "subtract", "tan", "tanh", "trunc", "where",
]  # fmt: skip

Unary: TypeAlias = Callable[[ArrayLike], Tensor]
Binary: TypeAlias = Callable[[ArrayLike, ArrayLike], Tensor]

F = TypeVar("F", Unary, Binary)

# From this many elements, a result goes into pooled memory, where NumPy would get fresh pages.
LARGE = 2**22


def _pooled(function: Callable[..., Any], *operands: Any) -> Any:
    """The function's result, in pooled memory if the first operand shows its shape and type."""
    first = operands[0]
    arrays = [operand for operand in operands if type(operand) is np.ndarray]
    if not isinstance(function, np.ufunc) or not first.flags.c_contiguous:
        return function(*operands)
    if any(array.shape != first.shape[first.ndim - array.ndim :] for array in arrays):
        return function(*operands)
    types: tuple[Any, ...] = tuple(
        [getattr(operand, "dtype", type(operand)) for operand in operands]
    )
    return function(*operands, _allocator(function, first.shape, types)())


@functools.lru_cache(256)
def _allocator(
    function: np.ufunc, shape: tuple[int, ...], types: tuple[DType | type, ...]
) -> Callable[[], Array]:
    strong = [dtypes.BOOL if type_ is bool else type_ for type_ in types]
    result = Spec(shape, function.resolve_dtypes((*strong, None))[-1])
    return CPU.allocator(Strided.dense(result, tuple(range(len(shape)))))


def _named(function: F, name: str) -> F:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{OPERATORS[name].summary}, for each element."
    return function


def _unary(name: str) -> Unary:
    operator = OPERATORS[name]
    function = operator.function

    def call(x: ArrayLike, /) -> Tensor:
        if type(x) is Tensor and (a := x._host) is not None:
            try:
                result = function(a) if a.size < LARGE else _pooled(function, a)
                return wrap(result if type(result) is ndarray else np.asarray(result))
            except NUMPY_ERRORS:
                pass
        tensor: Tensor = compute_all(operator, (x,))
        return tensor

    return _named(call, name)


def _binary(name: str) -> Binary:
    operator = OPERATORS[name]
    function = operator.function

    def call(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
        a = x1._host if type(x1) is Tensor else None
        b = x2._host if type(x2) is Tensor else x2 if type(x2) in PYTHON_NUMBERS else None
        if a is not None and b is not None:
            try:
                result = function(a, b) if a.size < LARGE else _pooled(function, a, b)
                return wrap(result if type(result) is ndarray else np.asarray(result))
            except NUMPY_ERRORS:
                pass
        tensor: Tensor = compute_all(operator, (x1, x2))
        return tensor

    return _named(call, name)


abs = _unary("abs")
acos = _unary("acos")
acosh = _unary("acosh")
asin = _unary("asin")
asinh = _unary("asinh")
atan = _unary("atan")
atanh = _unary("atanh")
bitwise_invert = _unary("bitwise_invert")
ceil = _unary("ceil")
conj = _unary("conj")
cos = _unary("cos")
cosh = _unary("cosh")
exp = _unary("exp")
expm1 = _unary("expm1")
floor = _unary("floor")
isfinite = _unary("isfinite")
isinf = _unary("isinf")
isnan = _unary("isnan")
log = _unary("log")
log10 = _unary("log10")
log1p = _unary("log1p")
log2 = _unary("log2")
logical_not = _unary("logical_not")
negative = _unary("negative")
positive = _unary("positive")
reciprocal = _unary("reciprocal")
round = _unary("round")
sign = _unary("sign")
signbit = _unary("signbit")
sin = _unary("sin")
sinh = _unary("sinh")
sqrt = _unary("sqrt")
square = _unary("square")
tan = _unary("tan")
tanh = _unary("tanh")
trunc = _unary("trunc")

add = _binary("add")
atan2 = _binary("atan2")
bitwise_and = _binary("bitwise_and")
bitwise_left_shift = _binary("bitwise_left_shift")
bitwise_or = _binary("bitwise_or")
bitwise_right_shift = _binary("bitwise_right_shift")
bitwise_xor = _binary("bitwise_xor")
copysign = _binary("copysign")
divide = _binary("divide")
equal = _binary("equal")
floor_divide = _binary("floor_divide")
greater = _binary("greater")
greater_equal = _binary("greater_equal")
hypot = _binary("hypot")
less = _binary("less")
less_equal = _binary("less_equal")
logaddexp = _binary("logaddexp")
logical_and = _binary("logical_and")
logical_or = _binary("logical_or")
logical_xor = _binary("logical_xor")
maximum = _binary("maximum")
minimum = _binary("minimum")
multiply = _binary("multiply")
nextafter = _binary("nextafter")
not_equal = _binary("not_equal")
pow = _binary("pow")
remainder = _binary("remainder")
squared_difference = _binary("squared_difference")
subtract = _binary("subtract")


def erf(x: ArrayLike, /) -> Tensor:
    """The error function. Integers give float64."""
    result: Tensor = emit("erf", (x,), NO_ATTRIBUTES)
    return result


def root(total: Tensor, p: float = 2) -> Tensor:
    """The p-th root that finishes a norm. Its gradient at zero is taken as zero."""
    if not isinstance(total, Symbolic) or p < 0:
        return sqrt(total) if p == 2 else total ** (1 / p)
    is_zero = total == 0
    safe = where(is_zero, 1, total)
    return where(is_zero, 0, sqrt(safe) if p == 2 else safe ** (1 / p))


def real(x: ArrayLike, /) -> Tensor:
    """A view of the real parts."""
    return compute(OPERATORS["real"], x)


def imag(x: ArrayLike, /) -> Tensor:
    """A view of the imaginary parts. Those of a real array are read-only zeros."""
    return compute(OPERATORS["imag"], x)


def where(condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """x1 where the condition holds, and x2 elsewhere."""
    result: Tensor = compute_all(OPERATORS["where"], (condition, x1, x2))
    return result


def clip(x: ArrayLike, /, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Tensor:
    """x, in its own type, kept between the bounds that are given. NaN propagates."""
    host = x._host if type(x) is Tensor else None
    if host is not None and type(min) is type(max) is float and host.dtype.kind == "f":
        return wrap(np.asarray(host.clip(min, max)))
    return _clip(x, min, max)


@composite
def _clip(x: ArrayLike, low: ArrayLike | None, high: ArrayLike | None) -> Tensor:
    x = as_tensor(x)
    low, high = _bound(low, x), _bound(high, x)
    result: Tensor
    if low is not None and high is not None:
        result = compute_all(OPERATORS["clip"], (x, low, high))
    elif low is not None:
        result = maximum(x, low)
    elif high is not None:
        result = minimum(x, high)
    else:
        result = compute(ASTYPE, x, x.dtype)
    return result


def _bound(value: ArrayLike | None, x: Tensor) -> ArrayLike | None:
    """A bound in x's type. One beyond the range of an integer type stands for its end."""
    if value is None or (type(value) in (int, float) and x.dtype.kind == "f"):
        return value
    if type(value) is float and value.is_integer() and x.dtype.kind in "iu":
        value = int(value)
    if type(value) is int and x.dtype.kind in "iu":
        limits = np.iinfo(x.dtype)
        return sorted((limits.min, value, limits.max))[1]
    bound = as_tensor(value)
    if dtypes.kind_rank(bound.dtype) > dtypes.kind_rank(x.dtype):
        raise DTypeError(f"the result is {x.dtype}, which cannot hold a {bound.dtype} bound")
    if bound.dtype != x.dtype and x.dtype.kind in "iu" and bound.dtype.kind in "iu":
        limits = np.iinfo(x.dtype)
        bound = clip(bound, limits.min, limits.max)
    return bound if bound.dtype == x.dtype else compute_all(ASTYPE, (bound,), x.dtype)
