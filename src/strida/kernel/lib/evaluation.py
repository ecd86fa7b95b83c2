"""Iterations an expression into kernel values."""

from collections.abc import Callable

from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr
from strida.kernel.lib import scalar
from strida.ops.computation import Computation


class Evaluation:
    """An expression at one position. What is not `known` is worked out once, when first needed.

    `fetch` gives an input as it lies in memory. For a term, it may give a value that was kept.
    """

    def __init__(
        self,
        computation: Computation,
        fetch: Callable[[int], Expr | None],
        known: dict[int, Expr] | None = None,
    ) -> None:
        self.computation, self.fetch = computation, fetch
        self.known = dict(known or {})

    def __getitem__(self, number: int) -> Expr:
        if number not in self.known:
            term, fetched = self.computation.term(number), self.fetch(number)
            if fetched is not None:
                self.known[number] = scalar.from_memory(fetched, self.computation.dtype(number))
            else:
                assert term is not None
                operands = [self[operand] for operand in term.operands]
                self.known[number] = scalar.apply(term.op, operands, term.dtype)
        return self.known[number]

    def stored(self, number: int) -> Expr:
        """In the form that it has in memory."""
        return self[number].to(Type.of(self.computation.dtype(number)))


def cost(computation: Computation) -> int:
    """About how many vector instructions it takes."""
    return sum(scalar.COSTS.get(term.op, 1) for term in computation.terms)


def computed_types(computation: Computation) -> list[Type]:
    dtypes = [*computation.inputs, *(term.dtype for term in computation.terms)]
    return [Type.of(dtype).computed for dtype in dtypes]
