"""What both schedules of a fused loop share: its form, its stages, and its arrays."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from strida.backends.cpu.loops.axes import Position
from strida.backends.cpu.loops.streams import SCALAR, Spot, Stream
from strida.backends.cpu.target import Target
from strida.kernel import scalar
from strida.kernel.calling import Arguments
from strida.kernel.evaluation import Evaluation
from strida.kernel.folds import Fold
from strida.kernel.types import Type
from strida.kernel.values import Value, where
from strida.ops.expression import FOLDS, Expression

# A value that takes more instructions than this is kept for a later stage, not worked out again.
CHEAP = 8


class Form(NamedTuple):
    expression: Expression
    walks: tuple[str, ...]  # For each input, then each output.
    kept_axes: int
    folded_axes: int
    lanes: int
    unroll: int
    bypasses_cache: bool


class Stage(NamedTuple):
    """One pass over the elements that a fold covers. A softmax has three: max, sum and divide."""

    folds: tuple[int, ...]
    outputs: tuple[int, ...]  # Positions among the expression's outputs.
    kept: tuple[int, ...]  # Terms that wait in scratch memory for a later stage.
    inputs: tuple[int, ...]
    then: tuple[int, ...]  # The folded terms that can be worked out after it.


@functools.lru_cache(4096)
def stages_of(expression: Expression) -> tuple[Stage, ...]:
    count = len(expression.inputs)
    terms = dict(enumerate(expression.terms, count))
    ready = [0] * count  # The first stage that can use each value.
    for term in expression.terms:
        ready.append(max(ready[n] for n in term.operands) + (term.op in FOLDS))
    folds = [n for n, term in terms.items() if term.op in FOLDS]
    unfolded = {place: n for place, n in enumerate(expression.outputs) if not terms[n].is_folded}
    total = max([ready[n] for n in folds] + [ready[n] + 1 for n in unfolded.values()], default=1)

    kept: set[int] = set()

    def inputs_of(wanted: Iterable[int], stage: int) -> tuple[int, ...]:
        seen, waiting = set(), list(wanted)
        while waiting:
            if (n := waiting.pop()) in seen:
                continue
            seen.add(n)
            if n >= count and not terms[n].is_folded:
                if ready[n] < stage and scalar.COSTS.get(terms[n].op, 1) > CHEAP:
                    kept.add(n)
                else:
                    waiting += terms[n].operands
        return tuple(sorted(n for n in seen if n < count))

    stages = []
    for stage in reversed(range(total)):
        ending = tuple(n for n in folds if ready[n] == stage + 1)
        places = tuple(place for place, n in unfolded.items() if ready[n] == stage)
        waits = tuple(sorted(n for n in kept if ready[n] == stage))
        wanted = [
            *(terms[n].operands[0] for n in ending),
            *map(unfolded.__getitem__, places),
            *waits,
        ]
        then = tuple(n for n, term in terms.items() if term.is_folded and ready[n] == stage + 1)
        stages.append(Stage(ending, places, waits, inputs_of(wanted, stage), then))
    return tuple(reversed(stages))


def fold_of(expression: Expression, number: int) -> Fold:
    term = expression.terms[number - len(expression.inputs)]
    return Fold(term.op, Type.of(term.dtype).computed)


class Body:
    def __init__(self, target: Target, form: Form, arguments: Arguments) -> None:
        self.target, self.form, self.arguments = target, form, arguments
        self.expression = expression = form.expression
        dtypes = [*expression.inputs, *map(expression.dtype, expression.outputs)]
        self.streams = [
            Stream(target, arguments, n, Type.of(dtype), walk, n in expression.counters)
            for n, (dtype, walk) in enumerate(zip(dtypes, form.walks, strict=True))
        ]
        self.inputs = self.streams[: len(expression.inputs)]
        self.outputs = self.streams[len(expression.inputs) :]

    def at(
        self,
        spot: Spot,
        known: dict[int, Value],
        fetch_term: Callable[[int], Value | None] = lambda number: None,
    ) -> Evaluation:
        def fetch(number: int) -> Value | None:
            is_input = number < len(self.inputs)
            return self.inputs[number].load(spot) if is_input else fetch_term(number)

        return Evaluation(self.expression, fetch, known)

    def loaded(
        self, position: Position, known: dict[int, Value], numbers: Iterable[int]
    ) -> dict[int, Value]:
        """`known`, and these values too: for what need not be worked out again inside a loop."""
        values = self.at(Spot(position), known)
        for number in numbers:
            values[number]
        return values.known

    def scalars(self) -> dict[int, Value]:
        numbers = [n for n, stream in enumerate(self.inputs) if stream.walk == SCALAR]
        return self.loaded(Position(self.arguments), {}, numbers)

    def visit(self, stage: Stage, spot: Spot, values: Evaluation) -> list[Value]:
        """Store a stage's outputs at a spot, and return what each of its folds takes in."""
        for place in stage.outputs:
            stored = values.stored(self.expression.outputs[place])
            self.outputs[place].store(spot, stored, self.form.bypasses_cache)
        taken = []
        for number in stage.folds:
            fold = fold_of(self.expression, number)
            (operand,) = self.expression.terms[number - len(self.inputs)].operands
            value = values[operand].to(fold.type).spread(spot.lanes.width)
            if not spot.lanes.is_full:
                value = where(spot.lanes.mask(self.target), value, fold.identity(1))
            taken.append(value)
        return taken

    def store_folded(self, spot: Spot, values: Evaluation) -> None:
        for stream, number in zip(self.outputs, self.expression.outputs, strict=True):
            if self.expression.terms[number - len(self.inputs)].is_folded:
                stream.store(spot, values.stored(number))
