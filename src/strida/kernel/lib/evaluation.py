"""Generates the code of a `Computation`, the formula of a fused loop or epilogue."""

from collections.abc import Callable

from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr
from strida.kernel.lib import scalar
from strida.ops.computation import Computation

ELEMENTARY_COSTS = range(20, 100)  # A call to the C library costs more.


class Evaluation:
    """The values of a computation at one position, indexed by their numbers.

    A value that is not in `known` is generated when it is first needed. `fetch` loads an input in
    its storage type. For a term, it returns a cached value, or None to have it computed.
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
        """A value converted to its storage type."""
        return self[number].to(Type.of(self.computation.dtype(number)))


def cost(computation: Computation) -> int:
    """About how many vector instructions a computation takes."""
    return sum(scalar.COSTS.get(term.op, 1) for term in computation.terms)


def elementary_terms(computation: Computation) -> int:
    """How many of its terms are elementary functions that are computed in line, such as exp."""
    return sum(scalar.COSTS.get(term.op, 1) in ELEMENTARY_COSTS for term in computation.terms)


def computed_types(computation: Computation) -> list[Type]:
    dtypes = [*computation.inputs, *(term.dtype for term in computation.terms)]
    return [Type.of(dtype).computed for dtype in dtypes]
