"""The least and the greatest value of an expression. They decide many comparisons with no guard."""

from typing import Any

from strida.core.dims.polynomials import Polynomial
from strida.core.dims.scope import Scope

LARGEST_FLOAT = 2**1024


def of(x: Any) -> tuple[int, int]:
    return (x, x) if type(x) is int else (x.low, x.high)


def of_polynomial(scope: Scope, terms: Polynomial) -> tuple[int, int]:
    total_low = total_high = 0
    for term, factor in terms.items():
        low = high = factor
        for number in term:
            least, most = of(scope.expressions[number])
            corners = low * least, low * most, high * least, high * most
            low, high = min(corners), max(corners)
        total_low, total_high = total_low + low, total_high + high
    return total_low, total_high


def of_operation(op: str, operands: tuple[Any, ...]) -> tuple[int, int]:
    if op in ("less", "differ", "both"):
        return 0, 1
    if op == "denominator":
        return 1, LARGEST_FLOAT
    if op in ("floor", "bits", "numerator"):
        return -LARGEST_FLOAT, LARGEST_FLOAT
    lows, highs = zip(*map(of, operands), strict=True)
    if op in ("min", "max"):
        extreme = min if op == "min" else max
        return extreme(lows), extreme(highs)
    if op in ("choose", "opaque"):
        return min(lows[-2:]), max(highs[-2:])
    if op == "gcd":
        return int(max(lows) > 0), max(map(abs, lows + highs))
    if lows[1] < 0:
        largest = max(map(abs, lows + highs))
        return -largest, largest
    divisors = max(lows[1], 1), max(highs[1], 1)
    if op == "mod":
        return 0, divisors[1] - 1
    corners = [a // b for a in (lows[0], highs[0]) for b in divisors]
    return min(corners), max(corners)
