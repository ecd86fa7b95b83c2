"""Expressions and guards as people read them. Different expressions have different texts."""

import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from strida.core.dims.scope import Guard

if TYPE_CHECKING:
    from strida.core.dims.expressions import Expression

INFIX = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "less": "<", "differ": "!=", "both": "and",
}  # fmt: skip


def as_text(expression: "Expression") -> str:
    op, operands = expression.op, expression.operands
    if op == "symbol":
        return str(operands[0] if operands[0].isidentifier() else repr(operands[0]))
    if op == "polynomial":
        terms = sorted(expression.terms.items(), key=lambda item: (item[1] < 0, not item[0], item))
        texts = [_term(expression, term, factor) for term, factor in terms]
        signed = [f"- {text[1:]}" if text[0] == "-" else f"+ {text}" for text in texts[1:]]
        return " ".join([texts[0], *signed])
    if op in INFIX:
        return f" {INFIX[op]} ".join(map(_enclosed, operands))
    return f"{op}({', '.join(map(repr, operands))})"


def _term(polynomial: "Expression", term: tuple[int, ...], factor: int) -> str:
    atoms = [polynomial.scope.expressions[number] for number in term]
    if factor == len(atoms) == 1:
        return repr(atoms[0])
    product = " * ".join(map(_enclosed, atoms))
    if not atoms or abs(factor) != 1:
        return " * ".join(filter(None, [str(factor), product]))
    return product if factor > 0 else f"-{product}"


def _enclosed(x: Any) -> str:
    return f"({x!r})" if getattr(x, "op", "") in (*INFIX, "polynomial") else repr(x)


def guard_as_text(expression: "Expression", guard: Guard) -> str:
    if guard.low is not None and guard.low == guard.high:
        return f"{expression} == {guard.low}"
    bounds = ((">=", guard.low), ("<=", guard.high), *(("!=", n) for n in sorted(guard.excluded)))
    return " and ".join(f"{expression} {sign} {n}" for sign, n in bounds if n is not None)


def caller() -> str:
    """The line that is using an expression."""
    frames = reversed(traceback.extract_stack())
    frame = next(f for f in frames if Path(f.filename).parent != Path(__file__).parent)
    return f"{frame.filename}:{frame.lineno}"
