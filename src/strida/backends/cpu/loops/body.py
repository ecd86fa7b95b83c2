"""What both schedules of a fused loop share: its form and its arrays."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from strida.backends.cpu.loops.streams import SCALAR, Spot, Stream
from strida.backends.cpu.target import Target
from strida.kernel.axes import Position
from strida.kernel.calling import Arguments
from strida.kernel.evaluation import Evaluation
from strida.kernel.stages import Stage, fold_of
from strida.kernel.types import Type
from strida.kernel.values import Value, where
from strida.ops.expression import Expression


class Form(NamedTuple):
    expression: Expression
    walks: tuple[str, ...]  # For each input, then each output.
    kept_axes: int
    folded_axes: int
    lanes: int
    unroll: int
    bypasses_cache: bool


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
