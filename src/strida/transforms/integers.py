"""Tells when a graph's int64 arithmetic on int arguments would not give what Python's does."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

LOWEST, HIGHEST = -(2**63), 2**63 - 1
_ALWAYS_EXACT = frozenset(["__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"])


class Origin(NamedTuple):
    """Where a traced int comes from."""

    log: "IntegerLog"
    position: int


class IntegerLog:
    """The operations on a trace's int arguments, to be repeated with each call's own."""

    def __init__(self) -> None:
        self.arguments: list[int] = []  # Their positions among the leaves.
        self.needs_check = False
        self._steps: list[tuple[Callable[..., object], Sequence[int]]] = []
        self._values: list[object] = []  # The arguments, then constants and results.
        self._results: list[int] = []

    def argument(self, leaf_position: int) -> Origin:
        self.arguments.append(leaf_position)
        return Origin(self, self._add(None))

    def result(self, method: str, operands: Sequence[Origin | int]) -> Origin:
        positions = [x.position if isinstance(x, Origin) else self._add(x) for x in operands]
        self._steps.append((getattr(int, method), positions))
        self._results.append(self._add(None))
        self.needs_check |= method not in _ALWAYS_EXACT
        return Origin(self, self._results[-1])

    def _add(self, value: int | None) -> int:
        self._values.append(value)
        return len(self._values) - 1

    def is_exact(self, leaves: Sequence[object]) -> bool:
        """False after an overflow, a negative power or a division by zero."""
        values = self._values.copy()
        values[: len(self.arguments)] = [leaves[n] for n in self.arguments]
        for (method, operands), position in zip(self._steps, self._results, strict=True):
            try:
                value = values[position] = method(*[values[n] for n in operands])
            except (ArithmeticError, ValueError):
                return False
            if not (isinstance(value, int) and LOWEST <= value <= HIGHEST):
                return False
        return True
