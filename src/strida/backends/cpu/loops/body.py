"""What both schedules of a fused loop share: its configuration and its arrays."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.loops.streams import SCALAR, Spot, Stream
from strida.kernel.lang.calling import Arguments
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, where
from strida.kernel.lib.axes import Position
from strida.kernel.lib.evaluation import Evaluation
from strida.kernel.lib.stages import Stage, reduction_of
from strida.ops.computation import Computation


class Config(NamedTuple):
    computation: Computation
    walks: tuple[str, ...]  # For each input, then each output.
    kept_axes: int
    reduced_axes: int
    lanes: int
    unroll: int
    bypasses_cache: bool


class LoopBody:
    """The computation of a fused loop, bound to its arrays."""

    def __init__(self, target: Target, config: Config, arguments: Arguments) -> None:
        self.target, self.config, self.arguments = target, config, arguments
        self.computation = computation = config.computation
        dtypes = [*computation.inputs, *map(computation.dtype, computation.outputs)]
        self.streams = [
            Stream(target, arguments, n, Type.of(dtype), walk, n in computation.counters)
            for n, (dtype, walk) in enumerate(zip(dtypes, config.walks, strict=True))
        ]
        self.inputs = self.streams[: len(computation.inputs)]
        self.outputs = self.streams[len(computation.inputs) :]

    def at(
        self,
        spot: Spot,
        known: dict[int, Expr],
        fetch_term: Callable[[int], Expr | None] = lambda number: None,
    ) -> Evaluation:
        def fetch(number: int) -> Expr | None:
            is_input = number < len(self.inputs)
            return self.inputs[number].load(spot) if is_input else fetch_term(number)

        return Evaluation(self.computation, fetch, known)

    def loaded(
        self, position: Position, known: dict[int, Expr], numbers: Iterable[int]
    ) -> dict[int, Expr]:
        """`known` with these values added, so that an inner loop need not compute them again."""
        values = self.at(Spot(position), known)
        for number in numbers:
            values[number]
        return values.known

    def scalars(self) -> dict[int, Expr]:
        numbers = [n for n, stream in enumerate(self.inputs) if stream.walk == SCALAR]
        return self.loaded(Position(self.arguments), {}, numbers)

    def visit(self, stage: Stage, spot: Spot, values: Evaluation) -> list[Expr]:
        """Store a stage's outputs at a spot, and return the operand of each of its reductions."""
        for place in stage.outputs:
            stored = values.stored(self.computation.outputs[place])
            self.outputs[place].store(spot, stored, self.config.bypasses_cache)
        taken = []
        for number in stage.reductions:
            reduction = reduction_of(self.computation, number)
            (operand,) = self.computation.terms[number - len(self.inputs)].operands
            value = values[operand].to(reduction.type).spread(spot.lanes.width)
            if not spot.lanes.is_full:
                value = where(spot.lanes.mask(self.target), value, reduction.identity(1))
            taken.append(value)
        return taken

    def store_reduced(self, spot: Spot, values: Evaluation) -> None:
        for stream, number in zip(self.outputs, self.computation.outputs, strict=True):
            if self.computation.terms[number - len(self.inputs)].is_reduced:
                stream.store(spot, values.stored(number))
