"""Expressions as a table of plain values, for files. docs/graphs.md gives the format."""

import math
from collections.abc import Sequence
from typing import Any

from strida.core.dims import operations
from strida.core.dims.expressions import Dim, Expression, apply, symbol
from strida.core.dims.scope import Scope, in_order

# Far above real use. A few products of products would otherwise fill any memory.
MOST_TERMS, MOST_FACTORS, MOST_BITS = 256, 64, 2**16


class ExpressionWriter:
    def __init__(self) -> None:
        self.table: list[list[Any]] = []
        self._rows: dict[int, int] = {}

    def row_of(self, expression: Expression) -> int:
        """It enters the table behind all that it depends on."""
        for each in in_order([expression], self._rows):
            self.table.append([each.op, *self._operands(each)])
            self._rows[each.number] = len(self._rows)
        return self._rows[expression.number]

    def _operands(self, x: Expression) -> list[Any]:
        if x.op == "symbol":
            return [x.operands[0], x.scope.home.value_of(x)]
        if x.op == "polynomial":
            return [[factor, *(self._rows[n] for n in term)] for term, factor in x.terms.items()]
        return [self._operand(operand) for operand in x.operands]

    def _operand(self, x: Any) -> Any:
        if isinstance(x, Expression):
            return [self._rows[x.number]]
        return x if math.isfinite(x) else repr(x)


def read_expressions(table: Sequence[Sequence[Any]], scope: Scope) -> list[Any]:
    """The expression in each row. It raises ValueError, or a like error, for a malformed table."""
    made: list[Any] = []
    for op, *operands in table:
        with scope.visiting():  # Dividing would record a guard.
            made.append(_expression(scope, made, op, operands))
        _require_small(made[-1])
    return made


def _expression(scope: Scope, made: list[Any], op: str, operands: list[Any]) -> Any:
    if op == "symbol":
        return _symbol(scope, *operands)
    if op == "polynomial":
        return sum(_term(made, *term) for term in operands)
    return _operation(op, [_operand(made, x) for x in operands])


def _symbol(scope: Scope, name: str, value: int) -> Any:
    if type(name) is not str or type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"a symbol cannot be {name!r:.40} with the value {value!r:.40}")
    return symbol(scope, name, value)


def _term(made: list[Any], factor: int, *rows: int) -> Any:
    if type(factor) is not int or len(rows) > MOST_FACTORS:
        raise ValueError("a term is malformed")
    for row in rows:
        _require_small(factor := factor * made[row])
    return factor


def _operand(made: list[Any], x: Any) -> Any:
    return made[x[0]] if type(x) is list else x if type(x) is int else float(x)


def _operation(op: str, operands: list[Any]) -> Any:
    is_huge_power = op == "pow" and type(operands[-1]) is int and operands[-1] > 1
    if len(operands) != operations.arity(op) or (is_huge_power and type(operands[0]) is Dim):
        raise ValueError(f"{op} cannot have these operands")
    return apply(op, *operands)


def _require_small(x: Any) -> None:
    if type(x) is Dim:
        x = max(-x.low, x.high) if len(x.terms) <= MOST_TERMS else 1 << MOST_BITS
    if type(x) is int and x.bit_length() > MOST_BITS:
        raise ValueError("an expression over its extents is too large")
