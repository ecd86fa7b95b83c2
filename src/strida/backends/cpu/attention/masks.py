"""Finds the keys that a mask closes, so that attention need not compute their scores."""

import math

from strida.backends.cpu.attention.head import Head
from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.loops.streams import Spot
from strida.kernel.lang.control import forever, leave, loop, when
from strida.kernel.lang.memory import Pointer, Variable
from strida.kernel.lang.types import INT32
from strida.kernel.lang.values import TRUE, Expr, any_lane, constant, maximum, where
from strida.kernel.lib.evaluation import Evaluation
from strida.ops.computation import Computation

EXPONENT_BITS = 0x7F800000


def _reads_product(scoring: Computation, number: int) -> bool:
    reading = {0}
    for n, term in enumerate(scoring.terms, len(scoring.inputs)):
        if reading.intersection(term.operands):
            reading.add(n)
    return number in reading


def _masked_operands(scoring: Computation, number: int) -> tuple[int, ...]:
    """Those of a step that pass minus infinity on: a sum's, and a `where`'s two choices."""
    term = scoring.term(number)
    if term and term.op == "where" and not _reads_product(scoring, term.operands[0]):
        return term.operands[1:]
    return term.operands if term and term.op == "add" else ()


def can_mask(scoring: Computation) -> bool:
    return bool(_masked_operands(scoring, scoring.outputs[0]))


def _is_masked(values: Evaluation, number: int) -> Expr:
    """Whether a value is minus infinity for any finite product."""
    scoring = values.computation
    if not _reads_product(scoring, number):
        return values[number] == -math.inf
    term, operands = scoring.term(number), _masked_operands(scoring, number)
    if term is None or not operands:
        return ~TRUE
    a, b = (_is_masked(values, operand) for operand in operands)
    return where(values[term.operands[0]], a, b) if term.op == "where" else a | b


def unmasked_keys(head: Head, first_row: Expr, rows: Expr, first: Expr, count: Expr) -> Expr:
    """How many keys from `first` on hold all that these rows attend to. It may be too many."""
    needed, end = Variable(constant(0)), Variable(count)
    with loop(0, rows) as n, when(needed.get() < count):
        position = head.position(first_row + rows - 1 - n)  # A causal mask's last row sees most.
        end.set(count)
        with forever():
            start = end.get() - head.lanes
            with when((start < 0) | (end.get() <= needed.get())):
                leave()
            values = head.evaluation(Spot(position, first + start, Lanes(head.lanes)))
            with when(any_lane(~_is_masked(values, head.scoring.outputs[0]))):
                leave()
            end.set(start)
        needed.set(maximum(needed.get(), end.get()))
    return needed.get()


def is_finite(numbers: Pointer, count: Expr, lanes: int) -> Expr:
    """`count` is a multiple of the lanes."""
    exponents = Variable(constant(0, INT32.vector(lanes)))
    with loop(0, count, lanes) as n:
        exponents.set(maximum(exponents.get(), (numbers.to(INT32) + n).load(lanes) & EXPONENT_BITS))
    return ~any_lane(exponents.get() == EXPONENT_BITS)
