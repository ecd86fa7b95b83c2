"""Turns an expression into kernel values."""

from collections.abc import Callable

from strida.kernel import scalar
from strida.kernel.types import Type
from strida.kernel.values import Value
from strida.ops.expression import Expression


class Evaluation:
    """An expression at one position. What is not `known` is worked out once, when first needed.

    `fetch` gives an input as it lies in memory. For a term, it may give a value that was kept.
    """

    def __init__(
        self,
        expression: Expression,
        fetch: Callable[[int], Value | None],
        known: dict[int, Value] | None = None,
    ) -> None:
        self.expression, self.fetch = expression, fetch
        self.known = dict(known or {})

    def __getitem__(self, number: int) -> Value:
        if number not in self.known:
            term, fetched = self.expression.term(number), self.fetch(number)
            if fetched is not None:
                self.known[number] = scalar.from_memory(fetched, self.expression.dtype(number))
            else:
                assert term is not None
                operands = [self[operand] for operand in term.operands]
                self.known[number] = scalar.apply(term.op, operands, term.dtype)
        return self.known[number]

    def stored(self, number: int) -> Value:
        """In the form that it has in memory."""
        return self[number].to(Type.of(self.expression.dtype(number)))


def cost(expression: Expression) -> int:
    """About how many vector instructions it takes."""
    return sum(scalar.COSTS.get(term.op, 1) for term in expression.terms)


def computed_types(expression: Expression) -> list[Type]:
    dtypes = [*expression.inputs, *(term.dtype for term in expression.terms)]
    return [Type.of(dtype).computed for dtype in dtypes]
