"""Reducers that add: sums, means and norms."""

from dataclasses import dataclass, replace
from typing import Self

from strida.kernel.lang.calling import Arguments
from strida.kernel.lang.control import otherwise, when
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.types import FLOAT32, FLOAT64, INT32, INT64, UINT64, Type
from strida.kernel.lang.values import Expr, as_expr, constant, maximum, where
from strida.kernel.lib.maths import is_product, power_parts, root_of_parts
from strida.kernel.lib.window.parameters import Scalar, operand, read
from strida.kernel.lib.window.powers import POWER_COST, raised, small_power_of_two
from strida.kernel.lib.window.reducer import Counts, Reducer, State

# A quotient that is not a tie lies at least 1 / (2 * divisor) from one. A float resolves that if
# the sum is below these limits, with a bit to spare for multiplying by a rounded reciprocal.
EXACT_IN_FLOAT32 = 2**21
EXACT_IN_FLOAT64 = 2**50
LOWEST_EXPONENT = -(2.0**20)  # Below that of any power in a `WideNorm`.


@dataclass(frozen=True)
class Sum(Reducer):
    total: Type
    result: Type

    @property
    def identity(self) -> State:
        # Adding -0.0 changes nothing, whereas adding 0.0 turns -0.0 into 0.0.
        return (constant(-0.0 if self.total.is_float else 0, self.total),)

    def lift(self, elements: Expr, index: Expr) -> State:
        return (elements.to(self.total),)

    def combine(self, a: State, b: State, in_order: bool = False) -> State:
        return tuple(x + y for x, y in zip(a, b, strict=True))

    def finish(self, state: State, counts: Counts) -> State:
        return (state[0].to(self.result),)


@dataclass(frozen=True)
class Mean(Sum):
    counts_padding: bool

    def divisor(self, counts: Counts) -> Expr:
        return counts.padded() if self.counts_padding else counts.real()

    def finish(self, state: State, counts: Counts) -> State:
        return (state[0] / self.divisor(counts).to(self.total),)

    def was_rounded_up(self, state: State, counts: Counts, stored: Expr) -> Expr:
        """Whether the mean lies below `stored`, its value in the result's type."""
        return self.finish(state, counts)[0] < stored.to(self.total)


@dataclass(frozen=True)
class IntegerMean(Mean):
    """An exact mean of integers, rounded half to even.

    It divides in the float type `exact`, which holds the sum with enough bits to spare.
    """

    exact: Type
    volume: int | None  # The taps of a whole window, if that is known while compiling.

    def finish(self, state: State, counts: Counts) -> State:
        (total,), divisor = state, self.divisor(counts)
        if self.volume is None or divisor.lanes > 1:
            return (self._divide(total, divisor),)
        mean = Variable(self.result.vector(total.lanes))
        with when(divisor == self.volume):
            mean.set(self._divide_by_constant(total, self.volume))
        with otherwise():
            mean.set(self._divide(total, divisor))
        return (mean.get(),)

    def was_rounded_up(self, state: State, counts: Counts, stored: Expr) -> Expr:
        return state[0] < stored.to(self.total) * self.divisor(counts).to(self.total)

    def _divide(self, total: Expr, divisor: Expr) -> Expr:
        return self._rounded(self._as_float(total) / self._as_float(divisor))

    def _divide_by_constant(self, total: Expr, divisor: int) -> Expr:
        """Divide by multiplying and shifting where that is exact, since vector division is slow."""
        fits = self.result.highest * divisor + divisor // 2 <= self.total.highest
        is_cheap = self.total.bits == 16 or divisor.bit_count() == 1
        if self.total.kind == "uint" and fits and is_cheap:
            bias = divisor // 2 if divisor % 2 else divisor // 2 - 1 + (total // divisor & 1)
            return ((total + bias) // divisor).to(self.result)
        if divisor % 2:  # No ties, so the reciprocal's own rounding does no harm.
            return self._rounded(self._as_float(total) * (1 / divisor))
        return self._divide(total, constant(divisor))

    def _as_float(self, value: Expr) -> Expr:
        """Convert through a signed type, since not every processor converts unsigned ones."""
        return value.to(INT32 if self.exact == FLOAT32 else INT64).to(self.exact)

    def _rounded(self, mean: Expr) -> Expr:
        """Adding 1.5 * 2**mantissa leaves the nearest integer, ties to even, in the low bits."""
        mantissa, bits = (23, INT32) if self.exact == FLOAT32 else (52, INT64)
        rounded = (mean + 1.5 * 2.0**mantissa).bits_as(bits)
        if self.result.bits > mantissa:
            rounded = rounded << (bits.bits - mantissa + 1) >> (bits.bits - mantissa + 1)
        return rounded.to(self.result)


@dataclass(frozen=True)
class WideIntegerMean(Mean):
    """An integer mean whose sum may need more than 64 bits.

    It sums the elements' high and low 32 bits separately, which is exact for under 2**31 taps.
    """

    @property
    def identity(self) -> State:
        return constant(0, INT64), constant(0, UINT64)

    def lift(self, elements: Expr, index: Expr) -> State:
        wide = elements.to(self.total)
        return (wide >> 32).to(INT64), wide.to(UINT64) & 0xFFFFFFFF

    def finish(self, state: State, counts: Counts) -> State:
        divisor = self.divisor(counts).to(UINT64)
        # Long division in two steps. The bias makes a signed sum positive, and is even.
        bias = 2**31 if self.total.kind == "int" else 0
        high = state[0].to(UINT64) + divisor * bias
        low = (high % divisor << 32) + state[1]
        quotient = (high // divisor - bias << 32) + low // divisor
        rounds_up = low % divisor * 2 + (quotient & 1) > divisor
        return (where(rounds_up, quotient + 1, quotient).to(self.result),)

    def was_rounded_up(self, state: State, counts: Counts, stored: Expr) -> Expr:
        """The remainder is small, so the low 64 bits of the sum and of the product give it."""
        total = (state[0].to(UINT64) << 32) + state[1]
        product = stored.to(self.total).to(UINT64) * self.divisor(counts).to(UINT64)
        return (total - product).to(INT64) < 0


@dataclass(frozen=True)
class MeanOffNodata(Reducer):
    """A mean that gives the nearest other value where it would equal `nodata`."""

    inner: Mean
    element: Type
    nodata: Scalar
    below: Scalar
    above: Scalar

    def bound(self, arguments: Arguments) -> Self:
        nodata, below, above = (read(x, arguments) for x in (self.nodata, self.below, self.above))
        return replace(self, nodata=nodata, below=below, above=above)

    @property
    def identity(self) -> State:
        return self.inner.identity

    def lift(self, elements: Expr, index: Expr) -> State:
        return self.inner.lift(elements, index)

    def combine(self, a: State, b: State, in_order: bool = False) -> State:
        return self.inner.combine(a, b, in_order)

    def finish(self, state: State, counts: Counts) -> State:
        stored = self.inner.finish(state, counts)[0].to(self.element).to(self.element.computed)
        is_below = self.inner.was_rounded_up(state, counts, stored)
        nearest = where(is_below, operand(self.below), operand(self.above))
        return (where(stored == operand(self.nodata), nearest, stored),)


@dataclass(frozen=True)
class Divisor(Reducer):
    """Reads no elements, and gives only the divisor of a mean, for its gradient.

    With `counts_padding=None` it stands for a plain sum, and gives nothing.
    """

    counts_padding: bool | None

    @property
    def identity(self) -> State:
        return ()

    def lift(self, elements: Expr, index: Expr) -> State:
        return ()

    def combine(self, a: State, b: State, in_order: bool = False) -> State:
        return ()

    def finish(self, state: State, counts: Counts) -> State:
        if self.counts_padding is None:
            return ()
        return (counts.padded() if self.counts_padding else counts.real(),)


@dataclass(frozen=True)
class PowerSum(Reducer):
    """The sum of |x| ** p, for elements whose powers cannot overflow or underflow float64."""

    p: Scalar
    is_rough: bool = False

    @property
    def lift_cost(self) -> int:
        if not isinstance(self.p, float | int) or not is_product(self.p):
            return POWER_COST
        return POWER_COST // 4 if self.p % 1 else 1

    def bound(self, arguments: Arguments) -> Self:
        return replace(self, p=read(self.p, arguments))

    @property
    def identity(self) -> State:
        return (constant(0, FLOAT64),)

    def lift(self, elements: Expr, index: Expr) -> State:
        return (raised(abs(elements.to(FLOAT64)), operand(self.p), self.is_rough),)

    def combine(self, a: State, b: State, in_order: bool = False) -> State:
        return (a[0] + b[0],)


@dataclass(frozen=True)
class Norm(PowerSum):
    """The p-norm, as the root of that sum."""

    def finish(self, state: State, counts: Counts) -> State:
        return (raised(state[0], 1 / operand(self.p), self.is_rough),)


@dataclass(frozen=True)
class WideNorm(Norm):
    """The p-norm, safe from overflow, for a p that is given at run time.

    Its state is m and n, where the sum of powers is m * 2**n. So it raises each element once, where
    `ScaledNorm` takes a power for every pair of states.
    """

    @property
    def identity(self) -> State:
        return constant(0, FLOAT64), constant(LOWEST_EXPONENT, FLOAT64)

    def lift(self, elements: Expr, index: Expr) -> State:
        return power_parts(abs(elements.to(FLOAT64)), as_expr(operand(self.p)))

    def combine(self, a: State, b: State, in_order: bool = False) -> State:
        a_leads, exponent = a[1] >= b[1], where(a[1] >= b[1], a[1], b[1])
        lesser = where(a_leads, b[0], a[0]) * small_power_of_two(-abs(a[1] - b[1]))
        return where(a_leads, a[0], b[0]) + lesser, exponent

    def finish(self, state: State, counts: Counts) -> State:
        return (root_of_parts(state[0], state[1], as_expr(operand(self.p))),)


@dataclass(frozen=True)
class ScaledNorm(Norm):
    """The p-norm, safe from overflow. Its state is a scale and a sum of (|x| / scale) ** p."""

    @property
    def identity(self) -> State:
        return constant(0, FLOAT64), constant(0, FLOAT64)

    def lift(self, elements: Expr, index: Expr) -> State:
        return abs(elements.to(FLOAT64)), constant(1, FLOAT64.vector(elements.lanes))

    def combine(self, a: State, b: State, in_order: bool = False) -> State:
        a_leads, scale = a[0] >= b[0], maximum(a[0], b[0])
        # Equal scales may both be zero or infinite.
        ratio = where(a[0] == b[0], 1, where(a_leads, b[0], a[0]) / scale)
        rescaled = where(a_leads, b[1], a[1]) * raised(ratio, operand(self.p))
        return scale, where(a_leads, a[1], b[1]) + rescaled

    def finish(self, state: State, counts: Counts) -> State:
        scale, total = state
        return (where(scale == 0, 0, scale * raised(total, 1 / operand(self.p))),)
