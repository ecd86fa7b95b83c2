"""The powers of Lp pooling, in float64. Their bases are never negative."""

import math

from strida.core.dtypes import Number
from strida.kernel.lang.control import subroutine
from strida.kernel.lang.types import FLOAT64, UINT64
from strida.kernel.lang.values import Expr, multiply_add, where
from strida.kernel.lib.maths import FORMATS, LN2, exp2, is_product, log2, polynomial, power

FORMAT = FORMATS[FLOAT64]
# Adding it leaves the biased exponent of 2**x in the low bits.
ROUNDER = FORMAT.rounder + FORMAT.exponent_bias
# Series for log2((1 + s) / (1 - s)) / s in s * s, and for 2**r, good to about 3e-10.
ROUGH_LOG2 = [2 / (2 * k + 1) / LN2 for k in range(6)]
ROUGH_EXP2 = [LN2**k / math.factorial(k) for k in range(9)]
POWER_COST = 16  # In loads.


def raised(x: Expr, p: Number | Expr, is_rough: bool = False) -> Expr:
    """x**p. A rough power suits a result in float32, and takes no subnormal x."""
    if not isinstance(p, Expr) and (is_product(p) or not is_rough):
        return power(x, p)
    return _rough_exp2(_rough_log2(x) * p) if is_rough else _raised_at_run_time(x, p)


@subroutine
def _raised_at_run_time(x: Expr, p: Expr) -> Expr:
    return exp2(log2(x) * p)


def small_power_of_two(n: Expr) -> Expr:
    """2**n for a whole float n up to 0. It stops short of the subnormals, which are slow."""
    lowest = FORMAT.mantissa_bits - FORMAT.exponent_bias
    return _from_exponent(where(n < lowest, lowest, n) + ROUNDER)


def _from_exponent(shifted: Expr) -> Expr:
    """2**n, from n + ROUNDER."""
    return (shifted.bits_as(UINT64) << FORMAT.mantissa_bits).bits_as(FLOAT64)


def _rough_log2(x: Expr) -> Expr:
    shift, bias = FORMAT.mantissa_bits, FORMAT.exponent_bias
    # Now the exponent's field steps up at the square root of 2, and not at 2.
    bits = x.bits_as(UINT64) + ((bias << shift) - FORMAT.sqrt_half_bits)
    m = ((bits & (1 << shift) - 1) + FORMAT.sqrt_half_bits).bits_as(FLOAT64)
    # As the mantissa of 2**52, it becomes a float without a conversion.
    exponent = (bits >> shift | bias + shift << shift).bits_as(FLOAT64) - (2.0**shift + bias)
    s = (m - 1) / (m + 1)
    logarithm = multiply_add(_in_halves(s * s, ROUGH_LOG2), s, exponent)
    return where(x == 0, -math.inf, where(x < math.inf, logarithm, x))


def _rough_exp2(x: Expr) -> Expr:
    """At the two bounds, the scale's bits are those of zero and of infinity."""
    bias = FORMAT.exponent_bias
    x = where(x < -bias, -bias, x)
    x = where(x > bias + 1, bias + 1, x)
    shifted = x + ROUNDER
    return _in_halves(x - (shifted - ROUNDER), ROUGH_EXP2) * _from_exponent(shifted)


def _in_halves(x: Expr, coefficients: list[float]) -> Expr:
    """A polynomial by its even and odd terms, whose two chains of steps run side by side."""
    even, odd = (polynomial(x * x, coefficients[first::2]) for first in (0, 1))
    return multiply_add(odd, x, even)
