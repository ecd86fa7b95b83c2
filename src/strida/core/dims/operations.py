"""The operations of expressions, apart from the sums and products of integers."""

import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from strida.core.rounding import short_fraction

# Each as Python source over the operands a, b and c. A condition is 1 or 0. Dividing by zero does
# not fail, since a program also evaluates the sizes of the plans that it does not run.
INTEGER_SOURCES = {
    "floordiv": "{a} // ({b} or 1)",
    "mod": "{a} % ({b} or 1)",
    "min": "{a} if {a} < {b} else {b}",
    "max": "{a} if {a} > {b} else {b}",
    "gcd": "gcd({a}, {b})",
    "less": "1 if {a} < {b} else 0",
    "differ": "1 if {a} != {b} else 0",
    "both": "{a} and {b}",
    "choose": "{b} if {a} else {c}",
    "opaque": "{a}",
    "floor": "floor({a})",
    "bits": "bits({a})",
    "numerator": "short_fraction({a}).numerator",
    "denominator": "short_fraction({a}).denominator",
}
REAL_SOURCES = {
    "add": "{a} + {b}",
    "sub": "{a} - {b}",
    "mul": "{a} * {b}",
    "truediv": "{a} / ({b} or 1)",
    "real_floordiv": "{a} // ({b} or 1)",
    "real_mod": "{a} % ({b} or 1)",
    "pow": "power({a}, {b})",
    "float32": "float32({a})",
}
SOURCES = INTEGER_SOURCES | REAL_SOURCES

# All that the sources name.
NAMESPACE: dict[str, Any] = {
    "bits": lambda x: struct.unpack("q", struct.pack("d", x))[0],
    "float32": lambda x: float(np.float32(x)),
    "floor": math.floor,
    "gcd": math.gcd,
    "inf": math.inf,
    "nan": math.nan,
    "short_fraction": short_fraction,
    "power": lambda x, p: math.sqrt(x) if p == 0.5 else math.pow(x, p),
}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: eval(f"lambda a, b=0, c=0: {source.format(a='a', b='b', c='c')}", NAMESPACE)
    for name, source in SOURCES.items()
}


def arity(operation: str) -> int:
    return sum(f"{{{operand}}}" in SOURCES[operation] for operand in "abc")
