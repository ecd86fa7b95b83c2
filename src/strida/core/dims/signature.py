"""Turns the shapes of a call into symbolic ones, for a trace that is to be compiled."""

from collections.abc import Sequence
from typing import TypeAlias

from strida.core.dims.expressions import symbol
from strida.core.dims.scope import Scope

# For each of some integers, the name of its symbol, or None if it is not expected to change.
Labels: TypeAlias = Sequence[str | None]

# Extents of 0 and 1 take other paths everywhere, so they stay numbers, and symbols are larger.
SMALLEST_SYMBOL = 2


class Signature:
    """Integers with the same label and the same value become one symbol."""

    def __init__(self, is_symbolic: bool = True) -> None:
        self.scope, self.is_symbolic = Scope(), is_symbolic
        self.rows: list[tuple[int, ...]] = []
        self.pattern: list[tuple[int, ...]] = []
        self._names: dict[tuple[str, int], str] = {}

    def add(self, row: tuple[int, ...], labels: Labels) -> tuple[int, ...]:
        """The next row of the call, as the trace is to see it."""
        self.rows.append(row)
        self.pattern.append(tuple(map(self._entry, row, labels)))
        return self.pattern[-1]

    def _entry(self, value: int, label: str | None) -> int:
        if label is None or value < SMALLEST_SYMBOL or not self.is_symbolic:
            return value
        if (label, value) not in self._names:
            name = label
            while name in self.scope.symbols:
                name += "_"
            self._names[label, value] = name
        made: int = symbol(self.scope, self._names[label, value], value, SMALLEST_SYMBOL)
        return made
