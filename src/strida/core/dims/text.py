"""Expressions and guards as people read them. Different expressions have different texts."""

import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from strida.core.dims.scope import Guard, Point, Scope, in_order

if TYPE_CHECKING:
    from strida.core.dims.expressions import Expression

LONGEST_TEXT, MOST_LISTED_SYMBOLS = 200, 16
INFIX = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "less": "<", "differ": "!=", "both": "and",
}  # fmt: skip


def as_text(expression: "Expression") -> str:
    """Shared operands can double a text at each level, so a long one gives way to its number."""
    texts = expression.scope.texts
    for each in in_order([expression], texts):
        text = _written_out(each)
        is_long = len(text) > LONGEST_TEXT and each.op != "symbol"
        texts[each.number] = f"<expression {each.number}>" if is_long else text
    return texts[expression.number]


def _written_out(expression: "Expression") -> str:
    op, operands = expression.op, expression.operands
    if op == "symbol":
        return str(operands[0] if operands[0].isidentifier() else repr(operands[0]))
    if op == "polynomial":
        # In an order that does not depend on which was made first, with the constant last.
        terms = [(not term, _term(expression, term, n)) for term, n in expression.terms.items()]
        texts = [text for _, text in sorted(terms, key=lambda pair: (pair[1][0] == "-", *pair))]
        signed = [f"- {text[1:]}" if text[0] == "-" else f"+ {text}" for text in texts[1:]]
        return " ".join([texts[0], *signed])
    if op in INFIX:
        return f" {INFIX[op]} ".join(map(_enclosed, operands))
    return f"{op}({', '.join(map(repr, operands))})"


def _term(polynomial: "Expression", term: tuple[int, ...], factor: int) -> str:
    atoms = [polynomial.scope.expressions[number] for number in term]
    if factor == len(atoms) == 1:
        return repr(atoms[0])
    product = " * ".join(sorted(map(_enclosed, atoms)))
    if not atoms or abs(factor) != 1:
        return " * ".join(filter(None, [str(factor), product]))
    return product if factor > 0 else f"-{product}"


def _enclosed(x: Any) -> str:
    return f"({x!r})" if getattr(x, "op", "") in (*INFIX, "polynomial") else repr(x)


def names_in(shape: Sequence[Any]) -> tuple[Any, ...]:
    """As users write it: with the name of each symbol, and the text of any other expression."""
    return tuple(
        n if isinstance(n, int) else n.operands[0] if n.op == "symbol" else repr(n) for n in shape
    )


def guard_as_text(expression: "Expression", guard: Guard) -> str:
    if guard.low is not None and guard.low == guard.high:
        return f"{expression} == {guard.low}"
    bounds = ((">=", guard.low), ("<=", guard.high), *(("!=", n) for n in sorted(guard.excluded)))
    return " and ".join(f"{expression} {sign} {n}" for sign, n in bounds if n is not None)


def values_as_text(scope: Scope, point: Point | None = None) -> str:
    """For an error's message. By default the values are those that the symbols were made with."""
    point = point or scope.home.point
    known = [f"{x} = {point[x.number]}" for x in scope.symbols.values() if x.number in point]
    more = ["..."] * (len(known) > MOST_LISTED_SYMBOLS)
    return f"with {', '.join(known[:MOST_LISTED_SYMBOLS] + more)}"


def caller() -> str:
    """The line that is using an expression."""
    frames = reversed(traceback.extract_stack())
    skipped = str(Path(__file__).parent), str(Path(np.__file__).parent)
    frame = next(frame for frame in frames if not frame.filename.startswith(skipped))
    return f"{frame.filename}:{frame.lineno}"
