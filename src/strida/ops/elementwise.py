"""Operators that work on each element alone, after broadcasting."""

import functools
import math
from typing import Any, TypeAlias

import numpy as np

from strida.core import dtypes, shapes
from strida.core.dims import is_surely_same
from strida.core.dtypes import Array, DType
from strida.core.errors import DTypeError, ShapeError
from strida.core.spec import Spec
from strida.ops import traits
from strida.ops.attributes import ToType
from strida.ops.definition import define, result_type
from strida.ops.derivatives import UNCHANGED, Derivative
from strida.ops.emitting import Operators, TensorLike
from strida.ops.registry import ArrayOperator, NumpyFunction

LN2 = math.log(2)
LN10 = math.log(10)


def _round(x: Array) -> Array:
    return x.copy(order="K") if x.dtype.kind in "biu" else np.rint(x)


def _real(x: Array) -> Array:
    return x.real if x.dtype.kind == "c" else x.view()


def _conj(x: Array) -> Array:
    return np.conjugate(x) if x.dtype.kind == "c" else x.copy(order="K")


def squared_difference(a: Any, b: Any) -> Any:
    difference = np.subtract(a, b)
    if difference.dtype.kind == "c":
        return np.square(difference.real) + np.square(difference.imag)
    difference *= difference
    return difference


def _where(condition: Array, a: Array | complex, b: Array | complex) -> Array:
    if type(a) is int or type(b) is int:  # NumPy would wrap an integer that does not fit.
        dtype = np.result_type(a, b)
        a, b = np.asarray(a, dtype), np.asarray(b, dtype)
    return np.where(condition, a, b)


def _clip(x: Any, low: Any, high: Any) -> Any:
    result = np.asarray(x).clip(low, high)
    # NumPy has no loop for bfloat16, and answers in float32.
    return result.astype(np.result_type(x, low, high)) if x.dtype.kind == "V" else result


def _astype(x: Array, dtype: DType) -> Array:
    if x.dtype.kind == "c":
        _infer_astype(Spec(x.shape, x.dtype), dtype)
    return x.astype(dtype)


def _infer_astype(x: Spec, dtype: DType) -> Spec:
    if x.dtype.kind == "c" and dtype.kind not in "bc":
        raise DTypeError(f"{dtype} would drop the imaginary part of {x.dtype}; use real or abs")
    return Spec(x.shape, dtype)


def _share(f: Operators, dy: TensorLike, wins: TensorLike, ties: TensorLike) -> TensorLike:
    return f.where(wins, dy, f.where(ties, dy * 0.5, 0))


def _pow_by_base(f: Operators, dy: TensorLike, x: TensorLike, x2: TensorLike) -> TensorLike:
    # The exponent 0 would give 0 * inf at x = 0.
    return dy * x2 * x ** f.where(x2 == 0, 1, f.astype(x2, dtype=dy.dtype) - 1)


def _pow_by_exponent(f: Operators, dy: TensorLike, x: TensorLike, y: TensorLike) -> TensorLike:
    # A negative base gives NaN without a warning, since x ** 2 comes here too.
    base = f.where(x < 0, math.nan, f.astype(x, dtype=y.dtype))
    return dy * y * f.log(f.where(x == 0, 1, base))


def _ratio(f: Operators, top: TensorLike, bottom: TensorLike) -> TensorLike:
    """Zero over zero is taken as zero."""
    return top / f.where(bottom == 0, 1, bottom)


def _over_squared_length(f: Operators, top: TensorLike, other: TensorLike) -> TensorLike:
    """The squares themselves could leave the range of the type."""
    length = f.hypot(top, other)
    return _ratio(f, _ratio(f, top, length), length)


def _share_of_exp(f: Operators, own: TensorLike, other: TensorLike) -> TensorLike:
    """exp(own) / (exp(own) + exp(other)), where equal infinities tie as other values do."""
    ties = f.isinf(own) & (own == other)
    return f.exp(-f.logaddexp(f.where(ties, 0, other) - f.where(ties, 0, own), 0))


def _acosh_derivative(f: Operators, dy: TensorLike, x: TensorLike) -> TensorLike:
    return dy / (f.sqrt(x - 1) * f.sqrt(x + 1))  # x * x would overflow.


D = Derivative
_FLAT = D("", lambda f, dy: f.where(False, dy, 0))

# A summary, NumPy's function, and the derivative for each input.
Row: TypeAlias = tuple[str, NumpyFunction, *tuple[Derivative, ...]]

UNARY: dict[str, Row] = {
    "abs": ("The magnitude", np.abs, D("x", lambda f, dy, x: dy * f.sign(x))),
    "acos": (
        "The inverse cosine",
        np.acos,
        D("x", lambda f, dy, x: -dy / f.sqrt((1 - x) * (1 + x))),
    ),
    "acosh": ("The inverse of cosh", np.acosh, D("x", _acosh_derivative)),
    "asin": ("The inverse sine", np.asin, D("x", lambda f, dy, x: dy / f.sqrt((1 - x) * (1 + x)))),
    "asinh": ("The inverse of sinh", np.asinh, D("x", lambda f, dy, x: dy / f.hypot(x, 1))),
    "atan": ("The inverse tangent", np.atan, D("x", lambda f, dy, x: dy / (1 + x * x))),
    "atanh": ("The inverse of tanh", np.atanh, D("x", lambda f, dy, x: dy / ((1 - x) * (1 + x)))),
    "bitwise_invert": ("Each bit flipped", np.invert),
    "ceil": ("Rounded up", np.ceil, _FLAT),
    "conj": ("The complex conjugate", _conj, UNCHANGED),
    "cos": ("The cosine", np.cos, D("x", lambda f, dy, x: -dy * f.sin(x))),
    "cosh": ("The hyperbolic cosine", np.cosh, D("x", lambda f, dy, x: dy * f.sinh(x))),
    "exp": ("e to the power of x", np.exp, D("y", lambda f, dy, y: dy * y)),
    "expm1": ("exp(x) - 1, accurate near zero", np.expm1, D("x", lambda f, dy, x: dy * f.exp(x))),
    "floor": ("Rounded down", np.floor, _FLAT),
    "imag": ("The imaginary part", np.imag, _FLAT),
    "isfinite": ("Whether x is neither infinite nor NaN", np.isfinite),
    "isinf": ("Whether x is infinite", np.isinf),
    "isnan": ("Whether x is NaN", np.isnan),
    "log": ("The natural logarithm", np.log, D("x", lambda f, dy, x: dy / x)),
    "log10": ("The logarithm to base 10", np.log10, D("x", lambda f, dy, x: dy / (x * LN10))),
    "log1p": ("log(1 + x), accurate near zero", np.log1p, D("x", lambda f, dy, x: dy / (1 + x))),
    "log2": ("The logarithm to base 2", np.log2, D("x", lambda f, dy, x: dy / (x * LN2))),
    "logical_not": ("Whether x is false", np.logical_not),
    "negative": ("-x", np.negative, D("", lambda f, dy: -dy)),
    "positive": ("+x", np.positive, UNCHANGED),
    "real": ("The real part", _real, UNCHANGED),
    "reciprocal": ("1 / x", np.reciprocal, D("y", lambda f, dy, y: -dy * y * y)),
    "round": ("Rounded to the nearest whole number, halves to even", _round, _FLAT),
    "sign": ("-1, 0 or 1", np.sign, _FLAT),
    "signbit": ("Whether the sign bit is set", np.signbit),
    "sin": ("The sine", np.sin, D("x", lambda f, dy, x: dy * f.cos(x))),
    "sinh": ("The hyperbolic sine", np.sinh, D("x", lambda f, dy, x: dy * f.cosh(x))),
    "sqrt": ("The square root", np.sqrt, D("y", lambda f, dy, y: dy * 0.5 / y)),
    "square": ("x * x", np.square, D("x", lambda f, dy, x: dy * 2 * x)),
    "tan": ("The tangent", np.tan, D("y", lambda f, dy, y: dy * (1 + y * y))),
    "tanh": ("The hyperbolic tangent", np.tanh, D("y", lambda f, dy, y: dy * (1 - y * y))),
    "trunc": ("Rounded toward zero", np.trunc, _FLAT),
}

BINARY: dict[str, Row] = {
    "add": ("x1 + x2", np.add, UNCHANGED, UNCHANGED),
    "atan2": (
        "The angle of the point (x2, x1)",
        np.atan2,
        D("x x2", lambda f, dy, x, x2: dy * _over_squared_length(f, x2, x)),
        D("x x2", lambda f, dy, x, x2: -dy * _over_squared_length(f, x, x2)),
    ),
    "bitwise_and": ("x1 & x2", np.bitwise_and),
    "bitwise_left_shift": ("x1 << x2", np.left_shift),
    "bitwise_or": ("x1 | x2", np.bitwise_or),
    "bitwise_right_shift": ("x1 >> x2", np.right_shift),
    "bitwise_xor": ("x1 ^ x2", np.bitwise_xor),
    "copysign": (
        "x1 with the sign of x2",
        np.copysign,
        D("x y", lambda f, dy, x, y: dy * f.sign(x) * f.sign(y)),
    ),
    "divide": (
        "x1 / x2",
        np.divide,
        D("x2", lambda f, dy, x2: dy / x2),
        D("x2 y", lambda f, dy, x2, y: -dy * y / x2),
    ),
    "equal": ("x1 == x2", np.equal),
    "floor_divide": ("x1 // x2", np.floor_divide, _FLAT, _FLAT),
    "greater": ("x1 > x2", np.greater),
    "greater_equal": ("x1 >= x2", np.greater_equal),
    "hypot": (
        "The length of the vector (x1, x2)",
        np.hypot,
        D("x y", lambda f, dy, x, y: dy * _ratio(f, x, y)),
        D("x2 y", lambda f, dy, x2, y: dy * _ratio(f, x2, y)),
    ),
    "less": ("x1 < x2", np.less),
    "less_equal": ("x1 <= x2", np.less_equal),
    "logaddexp": (
        "log(exp(x1) + exp(x2)), without overflow",
        np.logaddexp,
        D("x x2", lambda f, dy, x, x2: dy * _share_of_exp(f, x, x2)),
        D("x x2", lambda f, dy, x, x2: dy * _share_of_exp(f, x2, x)),
    ),
    "logical_and": ("Whether both are true", np.logical_and),
    "logical_or": ("Whether either is true", np.logical_or),
    "logical_xor": ("Whether exactly one is true", np.logical_xor),
    "maximum": (
        "The larger, or NaN if either is",
        np.maximum,
        D("x x2", lambda f, dy, x, x2: _share(f, dy, x > x2, x == x2)),
        D("x x2", lambda f, dy, x, x2: _share(f, dy, x2 > x, x == x2)),
    ),
    "minimum": (
        "The smaller, or NaN if either is",
        np.minimum,
        D("x x2", lambda f, dy, x, x2: _share(f, dy, x < x2, x == x2)),
        D("x x2", lambda f, dy, x, x2: _share(f, dy, x2 < x, x == x2)),
    ),
    "multiply": (
        "x1 * x2",
        np.multiply,
        D("x2", lambda f, dy, x2: dy * x2),
        D("x", lambda f, dy, x: dy * x),
    ),
    "nextafter": ("The neighbour of x1 toward x2", np.nextafter, UNCHANGED),
    "not_equal": ("x1 != x2", np.not_equal),
    "pow": ("x1 ** x2", np.pow, D("x x2", _pow_by_base), D("x y", _pow_by_exponent)),
    "remainder": (
        "x1 % x2",
        np.remainder,
        UNCHANGED,
        D("x x2", lambda f, dy, x, x2: -dy * (x // x2)),
    ),
    "squared_difference": (
        "The squared magnitude of x1 - x2",
        squared_difference,
        D("x x2", lambda f, dy, x, x2: dy * 2 * (x - x2)),
        D("x x2", lambda f, dy, x, x2: dy * 2 * (x2 - x)),
    ),
    "subtract": ("x1 - x2", np.subtract, UNCHANGED, D("", lambda f, dy: -dy)),
}

TERNARY: dict[str, Row] = {
    "clip": (
        "x, kept between two bounds",
        _clip,
        D("x y", lambda f, dy, x, y: f.where(y == x, dy, 0)),
        D("x x2 y", lambda f, dy, x, x2, y: f.where((y != x) & (y == x2), dy, 0)),
        D(
            "x x2 x3 y",
            lambda f, dy, x, x2, x3, y: f.where((y != x) & (y != x2) & (y == x3), dy, 0),
        ),
    ),
    "where": (
        "x1 where the condition holds, and x2 elsewhere",
        _where,
        D("x", lambda f, dy, x: f.where(x, dy, 0), of=1),
        D("x", lambda f, dy, x: f.where(x, 0, dy), of=2),
    ),
}

# Besides ELEMENTWISE and FUSIBLE, which they all have.
FURTHER_TRAITS = [
    (traits.ALIAS, ["real"]),
    (traits.COMMUTATIVE, ["add", "equal", "maximum", "multiply"]),
    (traits.COMPARISON, ["equal", "not_equal", "greater", "greater_equal", "less", "less_equal"]),
    (traits.GATE, ["normal_cdf", "sigmoid"]),
    (traits.INEXACT, ["erf", "normal_cdf", "sigmoid"]),
    (traits.NONEXPANSIVE, ["add", "subtract", "maximum", "minimum"]),
    (traits.VIEW, ["imag", "real"]),
]


def define_elementwise(
    name: str,
    summary: str,
    function: NumpyFunction,
    *derivatives: Derivative,
    in_numpy: bool = True,
) -> ArrayOperator:
    def infer(*specs: Spec) -> Spec:
        if (
            isinstance(function, np.ufunc) and len(specs) != function.nin
        ):  # One more would be `out`.
            raise ShapeError(f"it takes {function.nin} inputs, not {len(specs)}")
        shape = specs[0].shape
        for other, _ in specs[1:]:
            if other and not is_surely_same(other, shape):
                shape = shapes.broadcast(*(spec.shape for spec in specs))
                break
        return Spec(shape, result_type(function, specs))

    own = [traits.ELEMENTWISE, traits.FUSIBLE]
    own += [trait for trait, names in FURTHER_TRAITS if name in names]
    return define(name, summary, function, infer, *derivatives, traits=own, in_numpy=in_numpy)


OPERATORS = {
    name: define_elementwise(name, *row) for name, row in (UNARY | BINARY | TERNARY).items()
}
ASTYPE = define(
    "astype",
    "x in another type",
    _astype,
    _infer_astype,
    UNCHANGED,
    record=ToType,
    traits=[traits.FUSIBLE],
)


def _erf(x: Array) -> Array:
    x = np.asarray(x)
    if x.dtype.kind == "c":
        raise TypeError("erf takes real numbers")
    values = np.frompyfunc(math.erf, 1, 1)(x.astype(np.float64))
    return np.asarray(values, np.float64).astype(dtypes.inexact(x.dtype))


def _sigmoid(x: Array) -> Array:
    wide = np.asarray(x).astype(np.float64, casting="same_kind")
    return np.asarray(np.exp(-np.logaddexp(0, -wide))).astype(dtypes.inexact(np.asarray(x).dtype))


def _normal_cdf(x: Array) -> Array:
    wide = np.asarray(x).astype(np.float64, casting="same_kind")
    return np.asarray((_erf(wide * math.sqrt(0.5)) + 1) / 2).astype(
        dtypes.inexact(np.asarray(x).dtype)
    )


def _narrow(x: Array, dtype: DType) -> Array:
    limits = np.iinfo(dtype)
    if not limits.min <= int(x) <= limits.max:
        raise DTypeError(f"Python integer {x} out of bounds for {dtype}")
    return x.astype(dtype)


# fmt: off
OPERATORS["erf"] = define_elementwise(
    "erf", "The error function", _erf,
    Derivative("x", lambda f, dy, x: dy * f.exp(-x * x) * (2 / math.sqrt(math.pi))), in_numpy=False)
OPERATORS["sigmoid"] = define_elementwise(
    "sigmoid", "1 / (1 + exp(-x))", _sigmoid,
    Derivative("x y", lambda f, dy, x, y: dy * y * f.sigmoid(-x)))
OPERATORS["normal_cdf"] = define_elementwise(
    "normal_cdf", "The normal distribution's function", _normal_cdf,
    Derivative("x", lambda f, dy, x: dy * f.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))))
NARROW = define("narrow", "An integer in a smaller type, which must hold it", _narrow,
                _infer_astype, record=ToType)
STOP_GRADIENT = define("stop_gradient", "x, as a constant to every gradient", np.ndarray.view,
                       lambda x: x, traits=[traits.VIEW, traits.ALIAS, traits.STOPS_GRADIENT])
# fmt: on


@functools.lru_cache(None, typed=True)  # A dtype equals the Python class that it stands for.
def operand_types(name: str, *given: Any) -> tuple[DType, ...]:
    """The types in which an elementwise operator computes.

    `given` has a dtype for each array, and the class (`float`, say) of each Python number.
    """
    function = OPERATORS[name].function
    if all(isinstance(type_, type) for type_ in given):  # NumPy would compare ints as objects.
        given = tuple(map(np.dtype, given))
    if isinstance(function, np.ufunc):
        strong = tuple(dtypes.BOOL if type_ is bool else type_ for type_ in given)
        return tuple(function.resolve_dtypes((*strong, None))[:-1])
    samples = [type_() if isinstance(type_, type) else type_ for type_ in given]
    if name == "where":
        return (dtypes.BOOL, *[dtypes.promoted(*samples[1:])] * 2)
    dtype = dtypes.promoted(*samples)
    return (dtypes.inexact(dtype) if name in traits.INEXACT else dtype,) * len(given)
