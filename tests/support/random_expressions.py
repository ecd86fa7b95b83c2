"""Random arithmetic that runs on Python's numbers and on symbolic extents alike."""

import math
import operator

from strida.core import dims
from strida.core.dims.expressions import apply, symbol

LOWS = {"a": 2, "b": 2, "c": 0, "d": -40}
NUMBERS = (-7, -2, -1, 0, 1, 2, 2, 3, 4, 6, 8, 32)
UNGUARDED = (
    *[operator.add, operator.sub, operator.mul] * 2, dims.smaller, dims.larger, dims.less, dims.gcd,
    lambda x, y: dims.choose(dims.less(x, 5), x, y),
    lambda x, y: x // 2 + y % 3,
    lambda x, y: (6 * x + 4 * y + 3) // 8,
    lambda x, y: -(-x // 4) * 4 - y // -3 + x % -5,
    lambda x, y: x**2 - y,
)  # fmt: skip
GUARDED = (
    *[operator.floordiv, operator.mod] * 2, min, max,
    lambda x, y: x * y // y,
    lambda x, y: abs(x) + y.bit_length(),
    lambda x, y: x if x <= y else y - 1,
    lambda x, y: x if 3 * x + 1 > -2 * y else y,
    lambda x, y: x + 1 if x == y else y,
    lambda x, y: x if 2 * y != 6 else 7,
    lambda x, y: x or y,
    lambda x, y: x ^ y,
    lambda x, y: math.floor(x / y * 1.5),
    lambda x, y: math.ceil(apply("float32", x * 0.6)) + math.trunc(y / -3),
    lambda x, y: x if x / 3 >= y * 0.25 else round(y / 2),
    lambda x, y: math.floor((x * x + 1) ** 0.5 + y // 2.5 + y % 1.5),
)  # fmt: skip


def random_formula(rng, operations, depth=3):
    """A function of a dict of values."""
    if not depth or rng.random() < 0.15:
        name, number = rng.choice(list(LOWS)), rng.choice(NUMBERS)
        return operator.itemgetter(name) if rng.random() < 0.7 else lambda values: number
    left, right = (random_formula(rng, operations, depth - 1) for _ in range(2))
    operation = rng.choice(operations)
    return lambda values: operation(left(values), right(values))


def random_values(rng):
    return {name: low + rng.randrange(rng.choice([2, 8, 80])) for name, low in LOWS.items()}


def symbols_for(values):
    scope = dims.Scope()
    return scope, {name: symbol(scope, name, value, LOWS[name]) for name, value in values.items()}


def point_for(scope, values):
    return {scope.symbols[name].number: value for name, value in values.items()}


def outcome(formula, values):
    """None for a division by zero."""
    try:
        return formula(values)
    except ZeroDivisionError:
        return None
