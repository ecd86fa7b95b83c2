"""Elementary functions on float64 vectors, in plain arithmetic that needs no library."""

import math
from collections.abc import Sequence

from strida.kernel.control import subroutine
from strida.kernel.types import FLOAT64, INT64
from strida.kernel.values import Value, clamp, constant, is_nan, multiply_add, sqrt, where

MANTISSA_BITS = 52
EXPONENT_BIAS = 1023
SMALLEST_NORMAL = 2.0**-1022
SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
# Adding this to a float64 below 2**51 leaves the nearest integer in the low bits.
ROUNDER = 1.5 * 2.0**MANTISSA_BITS
ROUNDER_BITS = 0x4338000000000000
LONGEST_PRODUCT = 8


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Coefficients start with the constant term."""
    total = constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


def log2(x: Value) -> Value:
    """For x that is not negative."""
    tiny = x < SMALLEST_NORMAL
    bits = where(tiny, x * 2.0**64, x).bits_as(INT64)
    # x = m * 2**exponent with m between 0.707 and 1.414, and ln m = 2 atanh((m - 1) / (m + 1)).
    exponent = (bits - SQRT_HALF_BITS) >> MANTISSA_BITS
    m = (bits - (exponent << MANTISSA_BITS)).bits_as(FLOAT64)
    s = (m - 1) / (m + 1)
    series = polynomial(s * s, [2 / math.log(2) / (2 * k + 1) for k in range(11)])
    result = multiply_add(s, series, where(tiny, exponent - 64, exponent).to(FLOAT64))
    return where(x == 0, -math.inf, where(is_nan(x) | (x == math.inf), x, result))


def exp2(x: Value) -> Value:
    bounded = clamp(x, -1100, 1100)
    rounded = bounded + ROUNDER
    fraction = bounded - (rounded - ROUNDER)
    series = polynomial(fraction, [math.log(2) ** k / math.factorial(k) for k in range(14)])
    # In two steps, since 2**exponent itself may be out of range.
    exponent = rounded.bits_as(INT64) - ROUNDER_BITS
    half = exponent >> 1
    return series * _power_of_two(half) * _power_of_two(exponent - half)


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + EXPONENT_BIAS) << MANTISSA_BITS).bits_as(FLOAT64)


def power(x: Value, p: float) -> Value:
    """x**p for x that is not negative."""
    if p == 0:
        return constant(1, x.type)
    if p == 0.5:
        return sqrt(x)
    if p in range(1, LONGEST_PRODUCT + 1):
        return math.prod([x] * (int(p) - 1), start=x)
    return _any_power(x, p=p)


@subroutine
def _any_power(x: Value, *, p: float) -> Value:
    return exp2(log2(x) * p)
