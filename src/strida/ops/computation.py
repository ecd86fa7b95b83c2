"""The attributes of fused steps: several operators that one kernel computes."""

from typing import Generic, NamedTuple

from strida.core.dtypes import DType
from strida.core.spec import Shape
from strida.ops.attributes import A


class Term(NamedTuple):
    """An elementwise operator or a reduction. Operands count the inputs and then the terms."""

    op: str
    operands: tuple[int, ...]
    dtype: DType
    # Whether it has one value for each reduced row, as a mean and its root do.
    is_reduced: bool = False


class Computation(NamedTuple):
    """A fused formula. It has no shapes, so one kernel serves them all."""

    inputs: tuple[DType, ...]
    terms: tuple[Term, ...]
    outputs: tuple[int, ...]
    # The inputs that have no memory: each element is its own offset from the first.
    counters: tuple[int, ...] = ()

    def dtype(self, number: int) -> DType:
        count = len(self.inputs)
        return self.inputs[number] if number < count else self.terms[number - count].dtype

    def term(self, number: int) -> Term | None:
        return self.terms[number - len(self.inputs)] if number >= len(self.inputs) else None

    def with_input_first(self, first: int) -> "Computation":
        """The same formula with one input moved to the front. It must have no counters."""
        order = [first, *(n for n in range(len(self.inputs)) if n != first)]
        moved = {old: new for new, old in enumerate(order)}
        terms = [
            term._replace(operands=tuple([moved.get(n, n) for n in term.operands]))
            for term in self.terms
        ]
        return Computation(tuple([self.inputs[n] for n in order]), tuple(terms), self.outputs)


class LoopFusion(NamedTuple):
    """A computation at each position of a shape, to which its inputs broadcast."""

    computation: Computation
    shape: Shape
    axes: tuple[int, ...] = ()  # Those that it reduces, and leave at extent 1.


def as_fused(attributes: "A | Fused[A]") -> "Fused[A]":
    return attributes if isinstance(attributes, Fused) else Fused(attributes, None, None)


class Fused(NamedTuple, Generic[A]):
    """Pooling or a product, with a prologue that it applies as it loads, and an epilogue.

    The step's inputs are the operator's own, with those of `before` in the place of x (or of a
    gradient's dy), and then those of `after` but its first, which is the operator's result.
    """

    attributes: A
    before: Computation | None
    after: Computation | None

    @property
    def loaded_count(self) -> int:
        """How many inputs stand for the operand that `before` computes."""
        return len(self.before.inputs) if self.before else 1

    def loaded_dtype(self, stored: DType) -> DType:
        return self.before.dtype(self.before.outputs[0]) if self.before else stored
