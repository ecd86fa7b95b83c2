"""Vectors along the innermost axis: for maps, and for folds that include that axis."""

import functools
from collections.abc import Callable

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.loops.body import Body, Config
from strida.backends.cpu.loops.streams import Spot
from strida.core.rounding import round_up
from strida.kernel.lang.calling import Arguments
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Pointer, Variable, fence
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, constant, minimum
from strida.kernel.lib import scalar
from strida.kernel.lib.axes import Position, each_position, take_piece
from strida.kernel.lib.stages import Stage, fold_of, stages_of

# How many values go into one lane of one accumulator, before that is added to the total.
RUN = 16
KEPT_BYTES = 8  # The room for each element of a kept value.


def scratch_bytes(config: Config, lines: int, length: int) -> tuple[int, dict[str, int]]:
    pitch = round_up(length, config.lanes)
    kept = sum(len(stage.kept) for stage in stages_of(config.computation))
    return kept * lines * pitch * KEPT_BYTES, {"kept pitch": pitch}


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    _Along(Body(target, config, arguments), chunk).emit()
    if config.bypasses_cache:
        fence()


class _Along:
    """A *row* is all that one result of a fold covers. It has one or more *lines* in memory."""

    def __init__(self, body: Body, chunk: Expr) -> None:
        self.body, self.config, self.size = body, body.config, body.arguments.size
        self.stages = stages_of(body.computation)
        self.first, self.stop, rest = take_piece(body.arguments, "inner", chunk)
        self.first_line, self.stop_line, rest = take_piece(body.arguments, "folded", rest)
        self.first_row, self.stop_row, _ = take_piece(body.arguments, "kept", rest)
        self.part = chunk % (self.size("inner pieces") * self.size("folded pieces"))
        self.kept = [number for stage in self.stages for number in stage.kept]

    def emit(self) -> None:
        body, start = self.body, Position(self.body.arguments)
        known = body.scalars()
        rows = each_position(start, "kept", self.config.kept_axes, self.first_row, self.stop_row)
        with rows as (row, _):
            for stage in self.stages:
                known = known | self._pass_over(row, stage, known)
                known = body.loaded(row, known, stage.then)
            spot = Spot(row.moved("part", self.part))
            body.store_folded(spot, body.at(Spot(row), known))

    def _pass_over(self, row: Position, stage: Stage, known: dict[int, Expr]) -> dict[int, Expr]:
        """Returns the results of the stage's folds."""
        computation, lanes = self.body.computation, self.config.lanes
        folds = [fold_of(computation, number) for number in stage.folds]
        totals = [[Variable(fold.identity(lanes)) for _ in range(fold.parts)] for fold in folds]
        if not self.config.folded_axes:
            self._line(stage, row, constant(0), known, totals)
        else:
            rank, first, stop = self.config.folded_axes, self.first_line, self.stop_line
            with each_position(row, "folded", rank, first, stop) as (position, line):
                self._line(stage, position, line, known, totals)
        return {
            number: scalar.converted(
                fold.across_lanes(fold.result([part.get() for part in total])),
                computation.dtype(number),
            )
            for number, fold, total in zip(stage.folds, folds, totals, strict=True)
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
        if not stage.folds:
            self._sweep(self.first, self.stop, 1, lambda _, column, mask: visit(column, mask))
            return
        folds = [fold_of(body.computation, number) for number in stage.folds]
        with loop(self.first, self.stop, RUN * unroll * lanes) as start:
            runs = [[Variable(fold.identity(lanes)) for _ in range(unroll)] for fold in folds]

            def take_in(turn: int, column: Expr, mask: Lanes) -> None:
                for fold, run, value in zip(folds, runs, visit(column, mask), strict=True):
                    run[turn].set(fold.combine(value, run[turn].get()))

            self._sweep(start, minimum(start + RUN * unroll * lanes, self.stop), unroll, take_in)
            for fold, run, total in zip(folds, runs, totals, strict=True):
                result = functools.reduce(fold.combine, [accumulator.get() for accumulator in run])
                added = fold.added([part.get() for part in total], result)
                for part, value in zip(total, added, strict=True):
                    part.set(value)

    def _sweep(
        self, start: Expr, stop: Expr, unroll: int, emit: Callable[[int, Expr, Lanes], object]
    ) -> None:
        lanes = self.config.lanes
        unrolled, whole = (stop - (stop - start) % step for step in (unroll * lanes, lanes))
        with loop(start, unrolled, unroll * lanes) as column:
            for turn in range(unroll):
                emit(turn, column + turn * lanes, Lanes(lanes))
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

        def fetch_kept(number: int) -> Expr | None:
            if not any(number in before.kept for before in earlier):
                return None
            return (self._kept_line(number, line) + column).load(lanes.width)

        spot = Spot(position, column, lanes)
        values = self.body.at(spot, known, fetch_kept)
        for number in stage.kept:
            (self._kept_line(number, line) + column).store(
                values.stored(number).spread(lanes.width)
            )
        return self.body.visit(stage, spot, values)

    def _kept_line(self, number: int, line: Expr) -> Pointer:
        lines = self.kept.index(number) * self.size("folded") + line
        start = self.body.arguments.scratch + lines * self.size("kept pitch") * KEPT_BYTES
        return start.to(Type.of(self.body.computation.dtype(number)))
