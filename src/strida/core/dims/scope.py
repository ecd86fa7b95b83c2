"""The expressions of one trace, their values, and the guards that their comparisons record."""

import itertools
import math
import weakref
from collections.abc import Container, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from strida.core.dims.operations import FUNCTIONS

if TYPE_CHECKING:
    from strida.core.dims.expressions import Dim, Expression

# The values of expressions, by their numbers. It has at least those of the symbols.
Point: TypeAlias = dict[int, Any]


class Guard(NamedTuple):
    """The values that one integer expression may take."""

    low: int | None = None
    high: int | None = None
    excluded: frozenset[int] = frozenset()

    def admits(self, value: int) -> bool:
        is_above_low = self.low is None or self.low <= value
        is_below_high = self.high is None or value <= self.high
        return is_above_low and is_below_high and all(value != n for n in self.excluded)

    def narrowed(self, other: "Guard") -> "Guard":
        lows = [n for n in (self.low, other.low) if n is not None]
        highs = [n for n in (self.high, other.high) if n is not None]
        excluded = self.excluded | other.excluded
        return Guard(max(lows, default=None), min(highs, default=None), excluded)


# By the number of the expression.
Guards: TypeAlias = dict[int, Guard]


class Visit(NamedTuple):
    """Work that is done for one set of extents, and the guards that it has recorded."""

    scope: "Scope"
    point: Point
    guards: Guards

    def require(self, number: int, guard: Guard) -> None:
        known = self.guards.get(number)
        if known != guard:
            self.guards[number] = guard if known is None else known.narrowed(guard)

    def require_all(self, guards: Guards) -> None:
        for number, guard in guards.items():
            self.require(number, guard)

    def passes(self, guards: Guards) -> bool:
        expressions, value_of = self.scope.expressions, self.value_of
        return all(guard.admits(value_of(expressions[n])) for n, guard in guards.items())

    def value_of(self, expression: "Expression") -> Any:
        point = self.point
        if expression.number not in point:
            for each in in_order([expression], point):
                point[each.number] = _evaluated(each, point)
        return point[expression.number]


_VISIT: ContextVar[Visit | None] = ContextVar("visit", default=None)


class Scope:
    """It owns some symbols and all that is computed from them. Equal expressions are one object.

    Threads may share it, each on a visit of its own.
    """

    def __init__(self, is_replayed: bool = False, is_named: bool = False) -> None:
        """A replayed graph is not compiled itself, but built again for the extents of a run.

        Named extents are replayed too. They have no real values, so they cannot be specialised.
        """
        self.is_replayed, self.is_named = is_replayed or is_named, is_named
        self.symbols: dict[str, Dim] = {}
        self.expressions: dict[int, Expression] = {}
        self.interned: dict[Hashable, Any] = {}
        self.texts: dict[int, str] = {}
        self.numbers = itertools.count()
        self.home = Visit(self, {}, {})  # With the values that the symbols were made with.

    def __getstate__(self) -> list["Expression"]:
        """A copy can evaluate its expressions, which is all that a stored program needs."""
        return list(self.expressions.copy().values())

    def __setstate__(self, expressions: list["Expression"]) -> None:
        Scope.__init__(self)
        self.expressions = {each.number: each for each in expressions}
        self.numbers = itertools.count(max(self.expressions, default=0) + 1)
        for each in expressions:
            each.scope = self

    @property
    def visit(self) -> Visit:
        current = _VISIT.get()
        return current if current is not None and current.scope is self else self.home

    @contextmanager
    def visiting(self, point: Point | None = None) -> Iterator[Visit]:
        """Answer comparisons for other extents, or for the same, and collect their guards apart."""
        visit = Visit(self, self.visit.point if point is None else point, {})
        token = _VISIT.set(visit)
        try:
            yield visit
        finally:
            _VISIT.reset(token)


# For each scope that is being traced, its trace. Eager calls look for expressions among their
# arguments only if there is one.
OPEN_TRACES: dict[Scope, weakref.ref[Any]] = {}


def in_order(roots: Iterable["Expression"], known: Container[int] = ()) -> list["Expression"]:
    """The roots and all that they depend on, operands first. It stops at the `known` numbers."""
    found: dict[int, Expression] = {}
    pending = list(roots)
    while pending:
        expression = pending.pop()
        if expression.number not in found and expression.number not in known:
            found[expression.number] = expression
            pending += expression.dependencies
    return [found[number] for number in sorted(found)]


def _evaluated(expression: "Expression", point: Point) -> Any:
    if expression.op == "polynomial":
        terms = expression.terms.items()
        return sum([factor * math.prod([point[n] for n in term]) for term, factor in terms])
    operands = [x if type(x) in (int, float) else point[x.number] for x in expression.operands]
    return FUNCTIONS[expression.op](*operands)
