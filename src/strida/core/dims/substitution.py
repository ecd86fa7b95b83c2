"""Finds and replaces the expressions in shapes, attributes and other nested values."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from strida.core.dims.expressions import COMPARES_FORMS, Dim, Expression, Real, apply
from strida.core.dims.scope import Point, Scope, in_order

T = TypeVar("T")

_SCALARS = frozenset({int, str, bool, float, type(None)})


def expressions_in(value: object) -> Iterator[Expression]:
    """It looks into tuples, lists and slices."""
    if isinstance(value, Expression):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            if type(item) not in _SCALARS:
                yield from expressions_in(item)
    elif type(value) is slice:
        yield from expressions_in((value.start, value.stop, value.step))


def has_dims(value: object) -> bool:
    return next(expressions_in(value), None) is not None


def scope_of(value: object) -> Scope | None:
    return next((expression.scope for expression in expressions_in(value)), None)


def mapped(value: T, change: Callable[[Any], Any]) -> T:
    """With `change` applied to all that is in its tuples, lists, dicts and slices but scalars."""
    kind: Any = type(value)
    result: Any = value
    if isinstance(value, tuple | list):
        items = [item if type(item) in _SCALARS else mapped(item, change) for item in value]
        result = kind._make(items) if hasattr(kind, "_make") else kind(items)
    elif isinstance(value, dict):
        result = {name: mapped(item, change) for name, item in value.items()}
    elif isinstance(value, slice):
        result = slice(*mapped((value.start, value.stop, value.step), change))
    elif kind not in _SCALARS:
        result = change(value)
    return result  # type: ignore[no-any-return]


def specialised(value: T) -> T:
    """With numbers in place of expressions, and the guards that this takes."""
    if not has_dims(value):
        return value
    return mapped(value, lambda x: x.specialised() if isinstance(x, Expression) else x)


def substituted(value: T, symbols: Point) -> T:
    """With each symbol replaced by a number, or by an expression of another scope.

    `symbols` gains what the other expressions become, so that further calls need not redo them.
    """

    def replaced(x: Any) -> Any:
        if not isinstance(x, Expression):
            return x
        for each in in_order([x], symbols):
            symbols[each.number] = _rebuilt(each, symbols)
        return symbols[x.number]

    return mapped(value, replaced)


def _rebuilt(expression: Expression, known: Point) -> Any:
    if expression.op == "polynomial":
        terms = expression.terms.items()
        return sum([factor * math.prod([known[n] for n in term]) for term, factor in terms])
    operands = [known[x.number] if type(x) in (Dim, Real) else x for x in expression.operands]
    return apply(expression.op, *operands)


class Form:
    """A key for a value with expressions in it, which compares them as written and not by value."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        token = COMPARES_FORMS.set(True)
        try:
            return hash(self.value)
        finally:
            COMPARES_FORMS.reset(token)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Form) and is_surely_same(self.value, other.value)


def is_surely_same(a: object, b: object) -> bool:
    """Whether they are equal for all extents. It records no guard, so it suits only a shortcut."""
    token = COMPARES_FORMS.set(True)
    try:
        return bool(a == b)
    finally:
        COMPARES_FORMS.reset(token)


def agree(a: object, b: object) -> bool:
    """Whether they are equal, with guards only if they are. For an optimisation that may be missed.

    Unrelated extents are equal now and then, and a guard against that would cost a new trace.
    """
    if is_surely_same(a, b):
        return True
    if (scope := scope_of((a, b))) is None:
        return False
    with scope.visiting() as trial:
        are_equal = bool(a == b)
    if are_equal:
        scope.visit.require_all(trial.guards)
    return are_equal


def distinct(values: Iterable[T]) -> list[T]:
    """Without those that are surely the same as an earlier one. A set would specialise them."""
    listed, token = list(values), COMPARES_FORMS.set(True)
    try:
        return list(dict.fromkeys(listed))
    finally:
        COMPARES_FORMS.reset(token)
