"""Rounding whole numbers, and undoing the rounding of a fraction."""

from fractions import Fraction

import numpy as np

CACHE_LINE = 64  # In bytes. Buffers start at multiples of it, which suits the widest vectors too.
LARGEST_DENOMINATOR = 2048  # Such fractions near 1 are further apart than float32's numbers.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def power_of_two_from(number: int) -> int:
    return 1 << (number - 1).bit_length()


def power_of_two_within(number: int) -> int:
    return 1 << number.bit_length() - 1


def short_fraction(number: float) -> Fraction:
    """A short fraction that is the same float32, such as 3/10 for 0.3, or else the number."""
    exact = Fraction(number)
    short = exact.limit_denominator(LARGEST_DENOMINATOR)
    return short if np.float32(short) == number else exact
