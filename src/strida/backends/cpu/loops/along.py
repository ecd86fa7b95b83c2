"""The schedule that vectorises along the innermost axis, for maps and reductions over it."""

import functools
from collections.abc import Callable

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.loops.body import Config, LoopBody
from strida.backends.cpu.loops.streams import Spot
from strida.core.rounding import round_up
from strida.kernel.lang.calling import Arguments
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Pointer, Variable, fence
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, constant, minimum
from strida.kernel.lib import scalar
from strida.kernel.lib.axes import Position, each_position, take_piece
from strida.kernel.lib.evaluation import ELEMENTARY_COSTS
from strida.kernel.lib.stages import Stage, reduction_of, stages_of
from strida.ops.computation import Computation

# How many values go into one lane of one accumulator, before that is added to the total.
RUN = 16
CACHED_BYTES = 8  # The room for each element of a cached value.
# Several elementary functions are more instructions than the processor can look past, so it would
# wait on one vector's chain of results. Such a map takes this many vectors at a time.
INTERLEAVED_VECTORS = 4


def scratch_bytes(config: Config, lines: int, length: int) -> tuple[int, dict[str, int]]:
    pitch = round_up(length, config.lanes)
    cached = sum(len(stage.cached) for stage in stages_of(config.computation))
    return cached * lines * pitch * CACHED_BYTES, {"cached pitch": pitch}


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    _Along(LoopBody(target, config, arguments), chunk).emit()
    if config.bypasses_cache:
        fence()


def _has_long_chains(computation: Computation) -> bool:
    costs = [scalar.COSTS.get(term.op, 1) for term in computation.terms]
    return sum(cost in ELEMENTARY_COSTS for cost in costs) > 1 and max(costs) in ELEMENTARY_COSTS


class _Along:
    """Generates one chunk of the loop.

    A *row* is all the elements that are reduced into one result. It consists of one or more
    *lines*, each of which runs along the innermost axis.
    """

    def __init__(self, body: LoopBody, chunk: Expr) -> None:
        self.body, self.config, self.size = body, body.config, body.arguments.size
        self.stages = stages_of(body.computation)
        self.first, self.stop, rest = take_piece(body.arguments, "inner", chunk)
        self.first_line, self.stop_line, rest = take_piece(body.arguments, "reduced", rest)
        self.first_row, self.stop_row, _ = take_piece(body.arguments, "kept", rest)
        self.part = chunk % (self.size("inner pieces") * self.size("reduced pieces"))
        self.cached = [number for stage in self.stages for number in stage.cached]

    def emit(self) -> None:
        body, start = self.body, Position(self.body.arguments)
        known = body.scalars()
        rows = each_position(start, "kept", self.config.kept_axes, self.first_row, self.stop_row)
        with rows as (row, _):
            for stage in self.stages:
                known = known | self._pass_over(row, stage, known)
                known = body.loaded(row, known, stage.then)
            spot = Spot(row.moved("part", self.part))
            body.store_reduced(spot, body.at(Spot(row), known))

    def _pass_over(self, row: Position, stage: Stage, known: dict[int, Expr]) -> dict[int, Expr]:
        """Run one stage over a row, and return the results of its reductions."""
        computation, lanes = self.body.computation, self.config.lanes
        reductions = [reduction_of(computation, number) for number in stage.reductions]
        totals = [
            [Variable(reduction.identity(lanes)) for _ in range(reduction.parts)]
            for reduction in reductions
        ]
        if not self.config.reduced_axes:
            self._line(stage, row, constant(0), known, totals)
        else:
            rank, first, stop = self.config.reduced_axes, self.first_line, self.stop_line
            with each_position(row, "reduced", rank, first, stop) as (position, line):
                self._line(stage, position, line, known, totals)
        return {
            number: scalar.converted(
                reduction.across_lanes(reduction.result([part.get() for part in total])),
                computation.dtype(number),
            )
            for number, reduction, total in zip(stage.reductions, reductions, totals, strict=True)
        }

    def _line(
        self,
        stage: Stage,
        position: Position,
        line: Expr,
        known: dict[int, Expr],
        totals: list[list[Variable]],
    ) -> None:
        body, lanes, unroll = self.body, self.config.lanes, self.config.unroll
        known = body.loaded(position, known, (n for n in stage.inputs if body.inputs[n].is_fixed))
        visit = functools.partial(self._visit, stage, position, line, known)
        if not stage.reductions:
            first = self.first
            if _has_long_chains(body.computation) and not self.config.bypasses_cache:
                wide = INTERLEAVED_VECTORS * lanes
                first = self.stop - (self.stop - self.first) % wide
                with loop(self.first, first, wide) as column:
                    visit(column, Lanes(wide))
            self._sweep(first, self.stop, 1, lambda _, column, mask: visit(column, mask))
            return
        reductions = [reduction_of(body.computation, number) for number in stage.reductions]
        with loop(self.first, self.stop, RUN * unroll * lanes) as start:
            runs = [
                [Variable(reduction.identity(lanes)) for _ in range(unroll)]
                for reduction in reductions
            ]

            def take_in(iteration: int, column: Expr, mask: Lanes) -> None:
                for reduction, run, value in zip(
                    reductions, runs, visit(column, mask), strict=True
                ):
                    run[iteration].set(reduction.combine(value, run[iteration].get()))

            self._sweep(start, minimum(start + RUN * unroll * lanes, self.stop), unroll, take_in)
            for reduction, run, total in zip(reductions, runs, totals, strict=True):
                result = functools.reduce(
                    reduction.combine, [accumulator.get() for accumulator in run]
                )
                added = reduction.added([part.get() for part in total], result)
                for part, value in zip(total, added, strict=True):
                    part.set(value)

    def _sweep(
        self, start: Expr, stop: Expr, unroll: int, emit: Callable[[int, Expr, Lanes], object]
    ) -> None:
        """Loop along a line: an unrolled loop, then single vectors, then a masked tail."""
        lanes = self.config.lanes
        unrolled, whole = (stop - (stop - start) % step for step in (unroll * lanes, lanes))
        with loop(start, unrolled, unroll * lanes) as column:
            for iteration in range(unroll):
                emit(iteration, column + iteration * lanes, Lanes(lanes))
        if unroll > 1:
            with loop(unrolled, whole, lanes) as column:
                emit(0, column, Lanes(lanes))
        with when(whole < stop):
            emit(unroll - 1, whole, Lanes(lanes, 0, stop - whole))

    def _visit(
        self,
        stage: Stage,
        position: Position,
        line: Expr,
        known: dict[int, Expr],
        column: Expr,
        lanes: Lanes,
    ) -> list[Expr]:
        earlier = self.stages[: self.stages.index(stage)]

        def fetch_cached(number: int) -> Expr | None:
            if not any(number in before.cached for before in earlier):
                return None
            return (self._cached_line(number, line) + column).load(lanes.width)

        spot = Spot(position, column, lanes)
        values = self.body.at(spot, known, fetch_cached)
        for number in stage.cached:
            (self._cached_line(number, line) + column).store(
                values.stored(number).spread(lanes.width)
            )
        return self.body.visit(stage, spot, values)

    def _cached_line(self, number: int, line: Expr) -> Pointer:
        lines = self.cached.index(number) * self.size("reduced") + line
        start = self.body.arguments.scratch + lines * self.size("cached pitch") * CACHED_BYTES
        return start.to(Type.of(self.body.computation.dtype(number)))
