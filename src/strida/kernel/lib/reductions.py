"""The running value of a sum, product, maximum or minimum."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, constant, maximum, minimum, take, where

COMBINE: dict[str, Callable[[Expr, Expr], Expr]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": maximum,
    "min": minimum,
}


class Reduction(NamedTuple):
    """A sum, product, maximum or minimum in a fused loop.

    Short runs of elements are combined directly, and each run's result is then added to a *total*.
    A float sum's total is compensated (Knuth's TwoSum): a second part collects the rounding errors
    of the first. So a sum's error is that of one short run, however long the sum is.
    """

    name: str
    type: Type  # One lane's.

    @property
    def parts(self) -> int:
        return 2 if self.name == "sum" and self.type.is_float else 1

    def identity(self, lanes: int) -> Expr:
        numbers = {"sum": 0, "prod": 1, "max": self.type.lowest, "min": self.type.highest}
        return constant(numbers[self.name], self.type.vector(lanes))

    def combine(self, a: Expr, b: Expr) -> Expr:
        return COMBINE[self.name](a, b)

    def combine_states(self, a: tuple[Expr, ...], b: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return (self.combine(a[0], b[0]),)

    def added(self, total: list[Expr], run: Expr) -> list[Expr]:
        """The total after one more run."""
        high = self.combine(total[0], run)
        if self.parts == 1:
            return [high]
        taken = high - total[0]
        return [high, total[1] + ((total[0] - (high - taken)) + (run - taken))]

    def result(self, total: list[Expr]) -> Expr:
        if self.parts == 1:
            return total[0]
        return where(abs(total[0]) < math.inf, total[0] + total[1], total[0])

    def across_lanes(self, vector: Expr) -> Expr:
        """The horizontal reduction of a vector to a scalar."""
        while (half := vector.lanes // 2) > 0:
            vector = self.combine(
                take([vector], range(half)), take([vector], range(half, 2 * half))
            )
        return vector
