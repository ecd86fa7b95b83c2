"""The rules by which each window's gradient is shared among its input elements.

A backward kernel first reduces each window to a small *saved state*, such as its argmax and its dy.
Each input element then sums its shares from the windows over it. So every element of dx has one
writer and a fixed order of summation, and no atomics are needed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from strida.kernel.lang.calling import Arguments
from strida.kernel.lang.types import INT32, Type
from strida.kernel.lang.values import TRUE, Expr, as_expr, maximum, where
from strida.kernel.lib.maths import power_parts, times_power_of_two
from strida.kernel.lib.window.extremes import holds
from strida.kernel.lib.window.parameters import Scalar, operand, read
from strida.kernel.lib.window.powers import raised
from strida.kernel.lib.window.reducer import Reducer, State, is_present


class InputElements(NamedTuple):
    """A vector of input elements. Where a gradient does not read their values, they are zero."""

    values: Expr
    indices: Callable[[Type], Expr]  # Their row-major positions in their plane, in a given type.


class Share(NamedTuple):
    """What one window contributes to a vector of elements, and the lanes that receive it."""

    amount: Expr
    is_due: Expr = TRUE


@dataclass(frozen=True)
class Gradient(ABC):
    """A rule for sharing dy. `reducer` recomputes what the rule must know of each window."""

    reducer: Reducer
    total: Type  # In which shares are added.
    nodata: Scalar | None

    def bound(self, arguments: Arguments) -> Self:
        """A copy whose run-time parameters have been read, for use in one kernel."""
        reducer = self.reducer.bound(arguments)
        return replace(self, reducer=reducer, nodata=read(self.nodata, arguments))

    @property
    def fields(self) -> tuple[Type, ...]:
        """The types of the saved state's parts."""
        return self.reducer.fields[0], self.total

    @property
    def reads_values(self) -> bool:
        """Whether `share` or `settle` looks at the elements' values."""
        return True

    @property
    def is_linear(self) -> bool:
        """Whether the sum of an element's shares is its share of the sum of the saved states."""
        return False

    def saved_state(self, results: State, dy: Expr) -> State:
        """A window's saved state, from the reducer's results and its dy in the type `total`."""
        return results[0], dy

    @abstractmethod
    def share(self, saved: State, elements: InputElements) -> Share: ...

    def settle(self, total: Expr, values: Expr) -> Expr:
        """An element's gradient, from the sum of its shares."""
        if self.nodata is None:
            return total
        return where(is_present(values, self.nodata), total, 0)


@dataclass(frozen=True)
class ToFirst(Gradient):
    """Max or min with ties="first": the window's argmax gets dy."""

    @property
    def fields(self) -> tuple[Type, ...]:
        return self.reducer.fields[1], self.total

    @property
    def reads_values(self) -> bool:
        return False

    def saved_state(self, results: State, dy: Expr) -> State:
        return results[1], dy

    def share(self, saved: State, elements: InputElements) -> Share:
        return Share(saved[1], saved[0] == elements.indices(self.fields[0]))

    def settle(self, total: Expr, values: Expr) -> Expr:
        return total  # A missing element is never the first extreme.


@dataclass(frozen=True)
class ToSavedArgmax(Gradient):
    """Like `ToFirst`, but the forward pass saved a local argmax, so x is not read."""

    @property
    def fields(self) -> tuple[Type, ...]:
        return INT32, self.total

    @property
    def reads_values(self) -> bool:
        return False

    def saved_state(self, results: State, dy: Expr) -> State:
        return results[0].to(INT32), dy

    def share(self, saved: State, elements: InputElements) -> Share:
        return Share(saved[1], saved[0] == elements.indices(INT32) & 0xFF)


@dataclass(frozen=True)
class ToAllTies(Gradient):
    """Max or min with ties="all": every element that equals the extreme gets dy."""

    def share(self, saved: State, elements: InputElements) -> Share:
        return Share(saved[1], holds(elements.values.to(saved[0].type), saved[0]))


@dataclass(frozen=True)
class SplitAmongTies(ToAllTies):
    """Max or min with ties="split": the elements that equal the extreme divide dy equally."""

    def saved_state(self, results: State, dy: Expr) -> State:
        return results[0], dy / maximum(results[1], 1).to(self.total)


@dataclass(frozen=True)
class Evenly(Gradient):
    """Sums and means: every element gets dy, or dy over the mean's divisor."""

    @property
    def fields(self) -> tuple[Type, ...]:
        return (self.total,)

    @property
    def reads_values(self) -> bool:
        return self.nodata is not None

    @property
    def is_linear(self) -> bool:
        return True

    def saved_state(self, results: State, dy: Expr) -> State:
        return (dy / results[0].to(self.total) if results else dy,)

    def share(self, saved: State, elements: InputElements) -> Share:
        return Share(saved[0])


@dataclass(frozen=True)
class OfNorm(Gradient):
    """An element's share is dy * (|x| / norm) ** (p - 1), with the sign of x."""

    p: Scalar

    def bound(self, arguments: Arguments) -> Self:
        return replace(super().bound(arguments), p=read(self.p, arguments))

    def share(self, saved: State, elements: InputElements) -> Share:
        norm, dy = saved
        return Share(dy * raised(abs(elements.values.to(norm.type)) / norm, operand(self.p) - 1))

    def settle(self, total: Expr, values: Expr) -> Expr:
        x = values.to(values.type.computed)
        return super().settle(where(x == 0, 0, where(x < 0, -total, total)), values)


@dataclass(frozen=True)
class OfSmallNorm(OfNorm):
    """Like `OfNorm`, with one power for each window and one for each element.

    An element's gradient is |x| ** (p - 1) times the sum of its windows' dy / norm ** (p - 1). Both
    must be in range, as they are for float32. The reducer gives norm ** p.
    """

    @property
    def fields(self) -> tuple[Type, ...]:
        return (self.total,)

    @property
    def is_linear(self) -> bool:
        return True

    def saved_state(self, results: State, dy: Expr) -> State:
        return (dy / raised(results[0], 1 - 1 / operand(self.p), is_rough=True) if results else dy,)

    def share(self, saved: State, elements: InputElements) -> Share:
        # This does not depend on the window, so it is worked out once.
        slope = raised(abs(elements.values.to(self.total)), operand(self.p) - 1, is_rough=True)
        return Share(saved[0] * slope)


@dataclass(frozen=True)
class OfWideNorm(OfNorm):
    """Like `OfSmallNorm` for any range. Powers of two are kept apart until a share is made."""

    def saved_state(self, results: State, dy: Expr) -> State:
        m, n = power_parts(results[0], as_expr(operand(self.p) - 1))
        return n, dy / m

    def share(self, saved: State, elements: InputElements) -> Share:
        # This does not depend on the window, so it is worked out once.
        m, n = power_parts(abs(elements.values.to(self.total)), as_expr(operand(self.p) - 1))
        return Share(times_power_of_two(saved[1] * m, n - saved[0]))


@dataclass(frozen=True)
class OfLargestMagnitude(OfNorm):
    """The limit for infinite p: the largest magnitudes split the gradient."""

    def saved_state(self, results: State, dy: Expr) -> State:
        return results[0], dy / maximum(results[1], 1).to(self.total)

    def share(self, saved: State, elements: InputElements) -> Share:
        return Share(saved[1], holds(abs(elements.values.to(saved[0].type)), saved[0]))
