"""Generates `bind`, which checks new shapes against guards, and evaluates sizes for them.

It is straight-line Python. Its source holds numbers and operators, and never a user's name.
"""

import functools
import marshal
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeGuard

from strida.core.dims.expressions import LARGEST_SYMBOL, Dim, Expression, apply, less
from strida.core.dims.operations import NAMESPACE, SOURCES
from strida.core.dims.scope import Guard, Guards, Point, Scope, in_order

# What a call is known by: some rows of integers, such as the shape of each input.
Rows: TypeAlias = tuple[tuple[int, ...], ...]
# What they must be. Each entry is a number, a symbol, another expression, or None for anything.
Pattern: TypeAlias = Sequence[Sequence[int | None]]


class Binder:
    """`bind(rows)` gives the values of some nested expressions, or None if the rows do not fit."""

    bind: Callable[[Rows], tuple[Any, ...] | None]

    def __init__(self, code: bytes) -> None:
        """`code` is that of the module that defines `bind`, as `marshal` writes it."""
        self._code, namespace = code, dict(NAMESPACE)
        exec(marshal.loads(code), namespace)
        self.bind = namespace.pop("bind")

    @classmethod
    def of(cls, scope: Scope, pattern: Pattern, guards: Guards, wanted: Sequence[Any]) -> "Binder":
        source = _Writer(scope).function(pattern, guards, wanted)
        return cls(marshal.dumps(compile(source, "<bind>", "exec")))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._code,)


def point_of(pattern: Pattern, rows: Rows) -> Point:
    """The symbols' values, for rows that fit."""
    entries = (pair for row in zip(pattern, rows, strict=True) for pair in zip(*row, strict=True))
    return {entry.number: value for entry, value in entries if _is_symbol(entry)}


def as_condition(scope: Scope, guards: Guards) -> int:
    """An expression that is 1 where all the guards pass, and 0 elsewhere."""
    conditions = []
    for number, (low, high, excluded) in guards.items():
        x: Any = scope.expressions[number]
        conditions += [] if low is None else [less(low - 1, x)]
        conditions += [] if high is None else [less(x, high + 1)]
        conditions += [apply("differ", x, n) for n in _excluded(Guard(low, high, excluded))]
    return functools.reduce(functools.partial(apply, "both"), conditions, 1)


def _excluded(guard: Guard) -> list[int]:
    """Those that its bounds do not rule out anyway."""
    return sorted(filter(Guard(guard.low, guard.high).admits, guard.excluded))


def _is_symbol(entry: object) -> TypeGuard[Dim]:
    return type(entry) is Dim and entry.op == "symbol"


class _Writer:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.lines: list[str] = []
        self.defined: set[int] = set()

    def function(self, pattern: Pattern, guards: Guards, wanted: Sequence[Any]) -> str:
        rows = [f"r{n}" for n in range(len(pattern))]
        self.lines.append(f"{_tuple(rows)} = rows")
        for name, row in zip(rows, pattern, strict=True):
            self._read_symbols(name, row)
        self._check_rows(rows, pattern)
        # A guard that only one value passes is the likeliest to fail, so it comes first.
        for number, guard in sorted(guards.items(), key=lambda item: item[1].low != item[1].high):
            self._check(self._name(self.scope.expressions[number]), guard)
        self.lines.append(f"return {self._name(wanted)}")
        body = "".join(f"\n  {line}" for line in self.lines)
        # The trace would have failed in the same way, and the caller repeats it for the error.
        failure = "except (ArithmeticError, LookupError, ValueError):\n  return"
        return f"def bind(rows):\n try:{body}\n {failure}"

    def _read_symbols(self, name: str, row: Sequence[Any]) -> None:
        for position, entry in enumerate(row):
            if _is_symbol(entry) and entry.number not in self.defined:
                self.defined.add(entry.number)
                self.lines.append(f"v{entry.number} = {name}[{position}]")
                self._check(f"v{entry.number}", Guard(entry.low, LARGEST_SYMBOL))

    def _check_rows(self, names: list[str], pattern: Pattern) -> None:
        expected = [
            _tuple([f"{name}[{n}]" if x is None else self._name(x) for n, x in enumerate(row)])
            for name, row in zip(names, pattern, strict=True)
        ]
        self.lines.append(f"if rows != {_tuple(expected)}: return")

    def _check(self, name: str, guard: Guard) -> None:
        failures = [] if guard.low is None else [f"{name} < {guard.low}"]
        failures += [] if guard.high is None else [f"{name} > {guard.high}"]
        failures += [f"{name} == {n}" for n in _excluded(guard)]
        self.lines.append(f"if {' or '.join(failures)}: return")

    def _name(self, x: Any) -> str:
        """It defines the expression at its first use."""
        if isinstance(x, tuple | list):
            return _tuple(list(map(self._name, x)))
        if not isinstance(x, Expression):
            return f"({x!r})" if x < 0 else repr(x)
        if x.number not in self.defined:
            for each in in_order([x], self.defined):
                self.lines.append(f"v{each.number} = {self._source(each)}")
                self.defined.add(each.number)
        return f"v{x.number}"

    def _source(self, x: Expression) -> str:
        if x.op != "polynomial":
            return SOURCES[x.op].format(
                **dict(zip("abc", map(self._name, x.operands), strict=False))
            )
        products = (
            [*([] if factor == 1 and term else [str(factor)]), *(f"v{n}" for n in term)]
            for term, factor in x.terms.items()
        )
        return " + ".join(map(" * ".join, products))


def _tuple(items: Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
