"""Polynomials with integer coefficients, over variables that are known by their numbers."""

from typing import TypeAlias

# The variables that are multiplied, in ascending order. The constant term has none.
Monomial: TypeAlias = tuple[int, ...]
# No coefficient is zero.
Polynomial: TypeAlias = dict[Monomial, int]


def constant(number: int) -> Polynomial:
    return {(): number} if number else {}


def added(a: Polynomial, b: Polynomial, factor: int = 1) -> Polynomial:
    """a + factor * b"""
    total = dict(a)
    for monomial, coefficient in b.items():
        total[monomial] = total.get(monomial, 0) + factor * coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def multiplied(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for left, factor in a.items():
        shifted = {tuple(sorted(left + right)): coefficient for right, coefficient in b.items()}
        total = added(total, shifted, factor)
    return total


def leading(polynomial: Polynomial) -> Monomial:
    """The highest monomial, in an order that multiplication preserves."""
    return max(polynomial, key=lambda monomial: (len(monomial), monomial[::-1]))


def exact_quotient(dividend: Polynomial, divisor: Polynomial) -> Polynomial | None:
    """By long division. None if there is a remainder."""
    quotient: Polynomial = {}
    highest = leading(divisor)
    while dividend:
        top = leading(dividend)
        factor, remainder = divmod(dividend[top], divisor[highest])
        if remainder or (monomial := _without(top, highest)) is None:
            return None
        quotient[monomial] = factor
        dividend = added(dividend, multiplied({monomial: factor}, divisor), -1)
    return quotient


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for variable in factors:
        if variable not in rest:
            return None
        rest.remove(variable)
    return tuple(rest)
