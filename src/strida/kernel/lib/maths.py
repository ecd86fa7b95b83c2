"""Elementary functions on float32 and float64 vectors, in plain arithmetic that needs no library.

Each is within a few units in the last place, and is right at NaN, the infinities and both zeros.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from strida.kernel.lang.control import subroutine
from strida.kernel.lang.types import FLOAT32, FLOAT64, INT32, INT64, Type
from strida.kernel.lang.values import Expr, constant, is_nan, multiply_add, sqrt, where

LN2 = math.log(2)
LONGEST_PRODUCT = 8


class FloatFormat(NamedTuple):
    """The layout of a float type, and the constants that the approximations use for it."""

    integer: Type  # Of the same width.
    mantissa_bits: int
    exponent_bias: int
    sqrt_half_bits: int
    # ln 2 as a sum. The first part has so few bits that its product with any exponent is exact.
    ln2: tuple[float, float]
    exp_range: tuple[float, float]  # Below it exp is zero, and at its top infinite.
    exp_terms: int
    log_terms: int
    saturation: float  # From here on, tanh and expm1(-x) round to their limits.
    # Weighted least-squares fits at Chebyshev points: erf(x) / x - 1 in x * x, for x up to 1,
    # and log(1 - erf(x)) in x - 1, from there to where erf rounds to 1.
    erf_near: tuple[float, ...]
    erf_far: tuple[float, ...]
    erf_saturation: float

    @property
    def rounder(self) -> float:
        """Adding this to a small float leaves the nearest integer in the low bits."""
        return 1.5 * 2.0**self.mantissa_bits


# fmt: off
FORMATS = {
    FLOAT32: FloatFormat(
        INT32, 23, 127, 0x3F3504F3, (0.693359375, -2.1219444005469057e-4), (-104, 89), 8, 4, 20,
        (0.128379166, -0.376126269, 0.112835975, -0.0268543288, 0.00518931194, -0.000801885499,
         7.88249711e-05),
        (-1.84960552, -2.63896686, -0.843117797, -0.0415030535, 0.00989525301, -0.00182963569,
         0.00018655171),
        4,
    ),
    FLOAT64: FloatFormat(
        INT64, 52, 1023, 0x3FE6A09E667F3BCD, (0.6931471803691238, 1.9082149292705877e-10),
        (-745.2, 710), 14, 10, 40,
        (0.1283791670955126, -0.3761263890318375, 0.11283791670954882, -0.026866170645077334,
         0.005223977624823223, -0.0008548326981129666, 0.00012055331122299266,
         -1.4925595519506043e-05, 1.6461004480962034e-06, -1.6350354461959655e-07,
         1.4660051998394848e-08, -1.1373902296430911e-09, 5.958930743134941e-11),
        (-1.8496055099332482, -2.638967514234788, -0.8431072563586866, -0.04156109804159179,
         0.010033825371928505, -0.0019779025510959767, 0.0002373224078962554,
         2.6278094448532506e-05, -2.715957480596495e-05, 9.60960724352212e-06,
         -2.0605669406249576e-06, 1.4353832208517946e-07, 9.713692640519622e-08,
         -5.185047792207241e-08, 1.4849384331745716e-08, -2.849581657658107e-09,
         3.660080614374357e-10, -2.8608882469579202e-11, 1.0305267765735484e-12),
        6,
    ),
}
# Minimax fits for float32: log2 of the normal distribution's tail, and 2**x from -0.5 to 0.5.
TAIL_END = 5.6
LOG2_OF_TAIL = (-1, -1.15111167, -0.459136195, -0.0527531396, 0.00747781852, -0.0004796407,
                -3.61307644e-05, 6.46125005e-06)
SMALL_EXP2 = (1, 0.693146978, 0.240222421, 0.0555073375, 0.00967151286, 0.00132647271)
# fmt: on


def format_of(x: Expr) -> FloatFormat:
    return FORMATS[x.type.vector(1)]


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Horner's rule. The coefficients start with the constant term."""
    total = constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


def copysign(magnitude: Expr, sign: Expr) -> Expr:
    integer = format_of(sign).integer
    bits = magnitude.bits_as(integer) & integer.highest | sign.bits_as(integer) & integer.lowest
    return bits.bits_as(sign.type)


def _at_most(x: Expr, limit: float) -> Expr:
    """min(x, limit) in one instruction. A NaN passes through."""
    return where(x > limit, limit, x)


def _nearest(x: Expr, factor: float) -> tuple[Expr, Expr]:
    """x * factor rounded to a whole number, as a float and as an integer."""
    fmt = format_of(x)
    shifted = multiply_add(x, factor, fmt.rounder)
    rounder_bits = (fmt.exponent_bias + fmt.mantissa_bits) * 2 + 1 << fmt.mantissa_bits - 1
    return shifted - fmt.rounder, shifted.bits_as(fmt.integer) - rounder_bits


def _power_of_two(exponent: Expr, like: Expr) -> Expr:
    fmt = format_of(like)
    return ((exponent + fmt.exponent_bias) << fmt.mantissa_bits).bits_as(like.type)


def _scaled(x: Expr, exponent: Expr) -> Expr:
    """x * 2**exponent, in two steps, since 2**exponent itself may be out of range."""
    half = exponent >> 1
    return x * _power_of_two(half, x) * _power_of_two(exponent - half, x)


def _exp_parts(x: Expr) -> tuple[Expr, Expr]:
    """q and n, with exp(x) = (1 + q) * 2**n."""
    whole, exponent = _nearest(x, 1 / LN2)
    high, low = format_of(x).ln2
    return _small_expm1(multiply_add(whole, -low, multiply_add(whole, -high, x))), exponent


def _small_expm1(r: Expr) -> Expr:
    series = [1 / math.factorial(k) for k in range(2, format_of(r).exp_terms)]
    return multiply_add(polynomial(r, series), r * r, r)


def exp(x: Expr) -> Expr:
    lowest, highest = format_of(x).exp_range
    # Working out a result that underflows is very slow on some processors, and masks are full of
    # such arguments.
    vanishes = x < lowest
    q, exponent = _exp_parts(where(vanishes, 0, _at_most(x, highest)))
    return where(vanishes, 0, _scaled(q + 1, exponent))


def exp_of_negative(x: Expr) -> Expr:
    """exp(x) for float32 x <= 0, to within 2e-7, as suits the weights of a softmax.

    At the lower bound the scale has no exponent bits, so minus infinity gives exactly zero.
    """
    lowest = -format_of(x).exponent_bias * LN2
    bounded = where(x < lowest, lowest, x)
    whole, scale = _nearest_power_of_two(bounded, 1 / LN2)
    return polynomial(multiply_add(bounded, 1 / LN2, -whole), SMALL_EXP2) * scale


def exp2(x: Expr) -> Expr:
    lowest, highest = (end / LN2 for end in format_of(x).exp_range)
    bounded = where(x < lowest, lowest, _at_most(x, highest))
    whole, exponent = _nearest(bounded, 1)
    return _scaled(_small_expm1((bounded - whole) * LN2) + 1, exponent)


def expm1(x: Expr) -> Expr:
    fmt = format_of(x)
    bounded = where(x < -fmt.saturation, -fmt.saturation, _at_most(x, fmt.exp_range[1]))
    q, exponent = _exp_parts(bounded)
    half = _power_of_two(exponent - 1, x)
    return where(abs(x) < 2.0**-60, x, multiply_add(half, q, half - 0.5) * 2)


def tanh(x: Expr) -> Expr:
    q, exponent = _exp_parts(_at_most(abs(x), format_of(x).saturation) * 2)
    scale = _power_of_two(exponent, x)
    grown = multiply_add(scale, q, scale - 1)
    return copysign(grown / (grown + 2), x)


def erf(x: Expr) -> Expr:
    fmt, size = format_of(x), abs(x)
    near = multiply_add(polynomial(x * x, fmt.erf_near), size, size)
    q, exponent = _exp_parts(polynomial(_at_most(size, fmt.erf_saturation) - 1, fmt.erf_far))
    scale = _power_of_two(exponent, x)
    return copysign(where(size < 1, near, 1 - multiply_add(scale, q, scale)), x)


def _nearest_power_of_two(x: Expr, factor: float) -> tuple[Expr, Expr]:
    """n and 2**n, where n is x * factor rounded to a whole number."""
    fmt = format_of(x)
    rounder = fmt.rounder + fmt.exponent_bias
    shifted = multiply_add(x, factor, rounder)
    bits = shifted.bits_as(fmt.integer) << fmt.mantissa_bits
    return shifted - rounder, bits.bits_as(x.type)


def _pade_parts(r: Expr) -> tuple[Expr, Expr]:
    """even and odd, with exp(r) = (even + odd) / (even - odd), for |r| up to ln 2 / 2.

    This Padé approximant takes half the steps of a series, for a caller that divides anyway.
    """
    order, square = format_of(r).exp_terms // 2 - 1, r * r
    terms = [math.comb(order, k) / math.perm(2 * order, k) for k in range(order + 1)]
    return polynomial(square, terms[::2]), polynomial(square, terms[1::2]) * r


def sigmoid(x: Expr) -> Expr:
    """1 / (1 + exp(-x)). What would be subnormal is zero."""
    fmt = format_of(x)
    limit = math.floor((fmt.exponent_bias - 1) * LN2)
    bounded = _at_most(where(x < -limit, -limit, x), fmt.saturation)
    (whole, scale), (high, low) = _nearest_power_of_two(bounded, -1 / LN2), fmt.ln2
    even, odd = _pade_parts(multiply_add(whole, low, multiply_add(whole, high, bounded)))
    numerator = even + odd
    return where(x < -limit, 0, numerator / multiply_add(scale, even - odd, numerator))


def normal_cdf(x: Expr) -> Expr:
    """(1 + erf(x / sqrt(2))) / 2. In float32 it has that formula's error, in half the steps."""
    if format_of(x) is not FORMATS[FLOAT32]:
        return multiply_add(erf(x * math.sqrt(0.5)), 0.5, 0.5)
    logarithm = polynomial(_at_most(abs(x), TAIL_END), LOG2_OF_TAIL)
    whole, exponent = _nearest(logarithm, 1)
    tail = polynomial(logarithm - whole, SMALL_EXP2) * _power_of_two(exponent, x)
    return where(x < -TAIL_END, 0, where(x < 0, tail, 1 - tail))


def _log_parts(x: Expr) -> tuple[Expr, Expr]:
    """log(m) and n, with x = m * 2**n and m between 0.707 and 1.414."""
    fmt = format_of(x)
    is_subnormal = x < 2.0 ** (1 - fmt.exponent_bias)
    bits = where(is_subnormal, x * 2.0**64, x).bits_as(fmt.integer)
    exponent = (bits - fmt.sqrt_half_bits) >> fmt.mantissa_bits
    f = (bits - (exponent << fmt.mantissa_bits)).bits_as(x.type) - 1
    # log(1 + f) = 2 atanh(s), and 2s = f - s f, so the leading term is exact.
    s = f / (f + 2)
    series = polynomial(s * s, [2 / (2 * k + 3) for k in range(fmt.log_terms)])
    log_m = multiply_add(s, multiply_add(series, s * s, -f), f)
    return log_m, where(is_subnormal, exponent - 64, exponent).to(INT32).to(x.type)


def _with_log_limits(x: Expr, result: Expr) -> Expr:
    limit = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, limit)


def log(x: Expr) -> Expr:
    (log_m, exponent), (high, low) = _log_parts(x), format_of(x).ln2
    return _with_log_limits(x, multiply_add(exponent, high, multiply_add(exponent, low, log_m)))


def log2(x: Expr) -> Expr:
    log_m, exponent = _log_parts(x)
    return _with_log_limits(x, multiply_add(log_m, 1 / LN2, exponent))


def log1p(x: Expr) -> Expr:
    u = x + 1
    lost = (x - (u - 1)) / u  # What rounding took from u, times the slope there.
    return where(u == 1, x, log(u) + where(is_nan(lost), 0, lost))


def is_product(p: float) -> bool:
    """Whether `power` takes no more than a few products and a square root."""
    return 2 * p in range(2 * LONGEST_PRODUCT + 1)


def power(x: Expr, p: float) -> Expr:
    """x**p for x that is not negative."""
    if not is_product(p):
        return _any_power(x, p=p)
    factors = [x] * int(p) + ([sqrt(x)] if p % 1 else [])
    return math.prod(factors[1:], start=factors[0]) if factors else constant(1, x.type)


def power_parts(x: Expr, p: Expr) -> tuple[Expr, Expr]:
    """m and a whole float n, with x**p = m * 2**n even where that is out of range.

    x is not negative. If it is zero, infinite or NaN, m is x for a positive p, and otherwise 1 / x.
    """
    log_m, exponent = _log_parts(x)
    rest = log_m * (p / LN2)
    whole, _ = _nearest(multiply_add(exponent, p, rest), 1)
    # With p in two halves, both products are exact, on processors without a fused step too.
    high = p.to(FLOAT32).to(p.type)
    fraction = multiply_add(exponent, p - high, multiply_add(exponent, high, -whole)) + rest
    limit = where(p > 0, x, where(x == 0, math.inf, where(x == math.inf, 0, x)))
    return where((x > 0) & (x < math.inf), _small_expm1(fraction * LN2) + 1, limit), whole


def times_power_of_two(x: Expr, n: Expr) -> Expr:
    """x * 2**n, for a whole float n of any size."""
    most = 2 * (format_of(x).exponent_bias - 1)
    return _scaled(x, _nearest(_at_most(where(n < -most, -most, n), most), 1)[1])


def root_of_parts(m: Expr, n: Expr, p: Expr) -> Expr:
    """(m * 2**n) ** (1 / p), the inverse of `power_parts`."""
    whole, _ = _nearest(n / p, 1)
    high = p.to(FLOAT32).to(p.type)
    rest = multiply_add(whole, high - p, multiply_add(whole, -high, n))
    return times_power_of_two(exp2((rest + log2(m)) / p), whole)


@subroutine
def _any_power(x: Expr, *, p: float) -> Expr:
    return exp2(log2(x) * p)


# pi as a sum. The first part's product with a whole number below LARGEST_ANGLE is exact.
PI = (3.1415926534682512, 1.2154201013012384e-10)
LARGEST_ANGLE = 2.0**19


def sine(x: Expr, quarter_turns: int) -> Expr:
    """sin(x + quarter_turns * pi / 2) for float32 up to LARGEST_ANGLE, worked out in float64."""
    wide = x.to(FLOAT64)
    whole, halves = _nearest(wide + quarter_turns * math.pi / 2, 1 / math.pi)
    whole -= quarter_turns / 2
    r = multiply_add(whole, -PI[1], multiply_add(whole, -PI[0], wide))
    value = r * polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)])
    return (value.bits_as(INT64) ^ (halves << 63)).bits_as(FLOAT64).to(FLOAT32)
