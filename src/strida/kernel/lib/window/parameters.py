"""`nodata` and `p` as run-time arguments, so that one kernel serves all their values.

A planner puts a `Parameter` in the kernel's configuration, and the number's bits among the launch's
sizes. The generator then calls `read`. Only the few values that give quicker code are compiled into
a kernel.
"""

import math
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from strida.core.dtypes import DType, Number, neighbours
from strida.kernel.lang.calling import Arguments
from strida.kernel.lang.types import FLOAT64, UINT32, UINT64, Type
from strida.kernel.lang.values import Expr
from strida.kernel.lib.maths import LONGEST_PRODUCT
from strida.ops.pooling.attributes import Pooling

T = TypeVar("T")

# For these, one of the powers p, p - 1 and 1 / p is a few products or a square root.
FIXED_POWERS = frozenset(
    [1.5, math.inf, *range(1, LONGEST_PRODUCT + 2), *(1 / n for n in range(2, LONGEST_PRODUCT + 1))]
)


class Parameter(NamedTuple):
    """A number that is given at run time, in 32-bit words, since a GPU's sizes may be no wider."""

    name: str
    type: Type

    def sizes(self, number: Number) -> dict[str, int]:
        held = np.array(number, f"{self.type.kind}{self.type.bits}")
        low, high = np.frombuffer(held.tobytes().ljust(8, b"\0"), "<i4").tolist()
        return {f"{self.name}.low": low, f"{self.name}.high": high}

    def read(self, arguments: Arguments) -> Expr:
        bits = arguments.size(f"{self.name}.low").to(UINT32)
        if self.type.bits == 64:
            bits = arguments.size(f"{self.name}.high").to(UINT64) << 32 | bits.to(UINT64)
        return bits.bits_as(self.type) if self.type.is_float else bits.to(self.type)


# In a configuration it is a number or a `Parameter`, and after `read` a number or an `Expr`.
Scalar: TypeAlias = Number | Parameter | Expr


class _Nan(float):
    """A NaN that equals itself, so that a configuration which holds it can be a cache's key."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Nan)

    def __hash__(self) -> int:
        return 0


def nodata_of(pooling: Pooling, dtype: DType) -> Number | Parameter | None:
    """`nodata` for a kernel's configuration.

    Two values are compiled in: NaN, which needs a different comparison, and zero, which often needs
    no masking.
    """
    nodata = pooling.nodata_in(dtype)
    if nodata is None:
        return None
    if nodata != nodata:
        return _Nan("nan")
    is_zero = nodata == 0 and math.copysign(1, nodata) > 0
    return nodata if is_zero else Parameter("nodata", Type.of(dtype).computed)


def substitutes_of(pooling: Pooling, dtype: DType) -> tuple[Parameter, ...]:
    """What a mean gives in place of `nodata`: the values below and above it, if it needs them."""
    if not pooling.avoids_nodata(dtype):
        return ()
    return tuple(Parameter(name, Type.of(dtype).computed) for name in ("below", "above"))


def power_of(pooling: Pooling) -> float | Parameter:
    return pooling.p if pooling.p in FIXED_POWERS else Parameter("p", FLOAT64)


def parameter_sizes(pooling: Pooling, dtype: DType) -> dict[str, int]:
    """The run-time sizes that carry `nodata` and `p`, for an array of this type."""
    sizes: dict[str, int] = {}
    nodata = pooling.nodata_in(dtype)
    for scalar, number in ((nodata_of(pooling, dtype), nodata), (power_of(pooling), pooling.p)):
        if isinstance(scalar, Parameter) and number is not None:
            sizes |= scalar.sizes(number)
    if nodata is not None and (substitutes := substitutes_of(pooling, dtype)):
        for parameter, number in zip(substitutes, neighbours(nodata, dtype), strict=True):
            sizes |= parameter.sizes(number)
    return sizes


def read(scalar: Parameter | T, arguments: Arguments) -> Expr | T:
    return scalar.read(arguments) if isinstance(scalar, Parameter) else scalar


def operand(scalar: Scalar) -> Number | Expr:
    assert not isinstance(scalar, Parameter), "the generator must read it first"
    return scalar


def like(scalar: Scalar, value: Expr) -> Number | Expr:
    """The scalar, in a type that can be combined with `value`."""
    return scalar.to(value.type) if isinstance(scalar, Expr) else operand(scalar)
