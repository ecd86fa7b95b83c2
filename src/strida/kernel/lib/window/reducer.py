"""The interface between a pooling operator's arithmetic and the schedules that order its loops.

A reducer lifts each element into a *state*, combines states in pairs, and finishes the last state
into the results. Schedules know nothing else about it. Reducers are frozen dataclasses, because
they are part of a kernel's configuration.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeAlias

from strida.kernel.lang.calling import Arguments
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, constant, is_nan, maximum, take, where
from strida.kernel.lib.window.parameters import Scalar, like, operand, read

State: TypeAlias = tuple[Expr, ...]


class Counts(NamedTuple):
    """The number of taps in each lane's window. Few reducers ask, so they are functions."""

    real: Callable[[], Expr]
    padded: Callable[[], Expr]


class Reducer(ABC):
    """The arithmetic of a reduction over a window: identity, lift, combine and finish."""

    @property
    @abstractmethod
    def identity(self) -> State:
        """The state of no elements, as scalar constants."""

    @property
    def idempotent(self) -> bool:
        """Whether an element may be combined twice."""
        return False

    @property
    def lift_cost(self) -> int:
        """About how many loads take as long as reading and lifting a vector of elements."""
        return 1

    def bound(self, arguments: Arguments) -> Self:
        """A copy whose run-time parameters have been read, for use in one kernel."""
        return self

    @abstractmethod
    def lift(self, elements: Expr, index: Expr) -> State:
        """The state of single elements.

        `index` is their row-major position in their plane, or a part of it that `moved` completes.
        """

    def moved(self, state: State, further: Callable[[Type], Expr]) -> State:
        """The state with `further(index type)` added to any indices in it."""
        return state

    @abstractmethod
    def combine(self, a: State, b: State, in_order: bool = False) -> State:
        """The state of a's and b's elements together.

        `in_order` makes an argmax cheaper. It promises that a has real elements, and that any of
        b's elements which are not in a come after all of a's.
        """

    def finish(self, state: State, counts: Counts) -> State:
        """The window's results. The caller converts them to the output arrays' types."""
        return state

    @property
    def fields(self) -> tuple[Type, ...]:
        return tuple(value.type for value in self.identity)

    def empty(self, lanes: int) -> State:
        return tuple(value.spread(lanes) for value in self.identity)

    def only(self, condition: Expr, state: State) -> State:
        """The state in lanes where the condition holds, and the identity elsewhere."""
        pairs = zip(state, self.identity, strict=True)
        return tuple(where(condition, value, identity) for value, identity in pairs)

    def reduce(self, states: Iterable[State], in_order: bool = False) -> State:
        return functools.reduce(lambda a, b: self.combine(a, b, in_order), states)


class StateVariable:
    """A `Variable` for each field of a state."""

    def __init__(self, initial: State) -> None:
        self._variables = [Variable(value) for value in initial]

    def get(self) -> State:
        return tuple(variable.get() for variable in self._variables)

    def set(self, state: State) -> None:
        for variable, value in zip(self._variables, state, strict=True):
            variable.set(value)


def take_lanes(states: Sequence[State], lanes: Sequence[int | None]) -> State:
    return tuple(take(field, lanes) for field in zip(*states, strict=True))


def is_present(elements: Expr, nodata: Scalar) -> Expr:
    elements = elements.to(elements.type.computed)
    if isinstance(nodata, float) and nodata != nodata:
        return ~is_nan(elements)
    return elements != operand(nodata)


@dataclass(frozen=True)
class Magnitudes(Reducer):
    """Applies another reducer to the elements' absolute values."""

    inner: Reducer

    @property
    def identity(self) -> State:
        return self.inner.identity

    @property
    def idempotent(self) -> bool:
        return self.inner.idempotent

    def lift(self, elements: Expr, index: Expr) -> State:
        return self.inner.lift(abs(elements.to(self.fields[0])), index)

    def combine(self, a: State, b: State, in_order: bool = False) -> State:
        return self.inner.combine(a, b, in_order)


@dataclass(frozen=True)
class Skipping(Reducer):
    """Leaves out the elements that hold `nodata`, and counts the others in a last field."""

    inner: Reducer
    nodata: Scalar
    count: Type
    # Whether a window whose elements are all missing gives `nodata`, with -1 as its index. A
    # gradient's reducer leaves this off, since nothing reads such a window's results.
    marks_empty: bool = False

    def bound(self, arguments: Arguments) -> Self:
        return replace(self, inner=self.inner.bound(arguments), nodata=read(self.nodata, arguments))

    @property
    def identity(self) -> State:
        return (*self.inner.identity, constant(0, self.count))

    @property
    def idempotent(self) -> bool:
        return self.inner.idempotent

    @property
    def lift_cost(self) -> int:
        return self.inner.lift_cost

    def lift(self, elements: Expr, index: Expr) -> State:
        state = (*self.inner.lift(elements, index), constant(1, self.count))
        return self.only(is_present(elements, self.nodata), state)

    def moved(self, state: State, further: Callable[[Type], Expr]) -> State:
        return (*self.inner.moved(state[:-1], further), state[-1])

    def combine(self, a: State, b: State, in_order: bool = False) -> State:
        # Reducers that may see an element twice need only know whether they saw any.
        count = a[-1] | b[-1] if self.idempotent else a[-1] + b[-1]
        return (*self.inner.combine(a[:-1], b[:-1]), count)

    def finish(self, state: State, counts: Counts) -> State:
        present = state[-1]

        def with_padding() -> Expr:
            padding = counts.padded().to(self.count) - counts.real().to(self.count)
            return maximum(present + padding, 1)

        results = self.inner.finish(state[:-1], Counts(lambda: maximum(present, 1), with_padding))
        if not self.marks_empty:
            return results
        marks = like(self.nodata, results[0]), -1
        return tuple(where(present == 0, *pair) for pair in zip(marks, results, strict=False))
