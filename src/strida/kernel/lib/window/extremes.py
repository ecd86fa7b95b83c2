"""Reducers that find the largest or smallest element. A NaN beats every number."""

from collections.abc import Callable
from dataclasses import dataclass

from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, constant, is_nan, maximum, minimum, where
from strida.kernel.lib.window.reducer import Reducer, State


@dataclass(frozen=True)
class Extreme(Reducer):
    """The maximum or the minimum."""

    largest: bool
    value: Type

    @property
    def identity(self) -> State:
        return (constant(self.value.lowest if self.largest else self.value.highest, self.value),)

    @property
    def idempotent(self) -> bool:
        return True

    def lift(self, elements: Expr, index: Expr) -> State:
        return (elements.to(self.value),)

    def combine(self, a: State, b: State, in_order: bool = False) -> State:
        return (maximum(a[0], b[0]) if self.largest else minimum(a[0], b[0]),)

    def beats(self, a: Expr, b: Expr) -> Expr:
        return ~(a <= b if self.largest else a >= b) & ~is_nan(b)


def holds(elements: Expr, extreme: Expr) -> Expr:
    """Whether elements equal the extreme of a window that includes them."""
    return (elements == extreme) | is_nan(elements)


@dataclass(frozen=True)
class FirstExtreme(Extreme):
    """The extreme and its argmax: the lowest index at which it is found."""

    index: Type

    @property
    def identity(self) -> State:
        # Above every real index, with room for `moved` to add one.
        return (*super().identity, constant(self.index.highest // 2, self.index))

    def lift(self, elements: Expr, index: Expr) -> State:
        return elements.to(self.value), index.to(self.index).spread(elements.lanes)

    def moved(self, state: State, further: Callable[[Type], Expr]) -> State:
        return state[0], state[1] + further(self.index)

    def combine(self, a: State, b: State, in_order: bool = False) -> State:
        b_wins = self.beats(b[0], a[0])
        if not in_order:
            b_wins |= ~self.beats(a[0], b[0]) & (b[1] < a[1])
        return where(b_wins, b[0], a[0]), where(b_wins, b[1], a[1])


@dataclass(frozen=True)
class CountedExtreme(Extreme):
    """The extreme, and the number of elements that hold it."""

    count: Type

    @property
    def identity(self) -> State:
        return (*super().identity, constant(0, self.count))

    @property
    def idempotent(self) -> bool:
        return False

    def lift(self, elements: Expr, index: Expr) -> State:
        return elements.to(self.value), constant(1, self.count.vector(elements.lanes))

    def combine(self, a: State, b: State, in_order: bool = False) -> State:
        (extreme,) = super().combine(a, b)
        return extreme, where(holds(a[0], extreme), a[1], 0) + where(holds(b[0], extreme), b[1], 0)
