"""Vectors along the innermost axis: for maps, and for folds that include that axis."""

import functools
from collections.abc import Callable

from strida.backends.cpu.loops.body import Body, Form
from strida.backends.cpu.loops.streams import Spot
from strida.backends.cpu.target import Target
from strida.backends.cpu.vectors import Lanes
from strida.core.rounding import round_up
from strida.kernel import scalar
from strida.kernel.axes import Position, each_position, take_piece
from strida.kernel.calling import Arguments
from strida.kernel.control import loop, when
from strida.kernel.memory import Pointer, Variable, fence
from strida.kernel.stages import Stage, fold_of, stages_of
from strida.kernel.types import Type
from strida.kernel.values import Value, constant, minimum

# How many values go into one lane of one accumulator, before that is added to the total.
RUN = 16
KEPT_BYTES = 8  # The room for each element of a kept value.


def scratch_bytes(form: Form, lines: int, length: int) -> tuple[int, dict[str, int]]:
    pitch = round_up(length, form.lanes)
    kept = sum(len(stage.kept) for stage in stages_of(form.expression))
    return kept * lines * pitch * KEPT_BYTES, {"kept pitch": pitch}


def generate(target: Target, form: Form, arguments: Arguments, chunk: Value) -> None:
    _Along(Body(target, form, arguments), chunk).emit()
    if form.bypasses_cache:
        fence()


class _Along:
    """A *row* is all that one result of a fold covers. It has one or more *lines* in memory."""

    def __init__(self, body: Body, chunk: Value) -> None:
        self.body, self.form, self.size = body, body.form, body.arguments.size
        self.stages = stages_of(body.expression)
        self.first, self.stop, rest = take_piece(body.arguments, "inner", chunk)
        self.first_line, self.stop_line, rest = take_piece(body.arguments, "folded", rest)
        self.first_row, self.stop_row, _ = take_piece(body.arguments, "kept", rest)
        self.part = chunk % (self.size("inner pieces") * self.size("folded pieces"))
        self.kept = [number for stage in self.stages for number in stage.kept]

    def emit(self) -> None:
        body, start = self.body, Position(self.body.arguments)
        known = body.scalars()
        rows = each_position(start, "kept", self.form.kept_axes, self.first_row, self.stop_row)
        with rows as (row, _):
            for stage in self.stages:
                known = known | self._pass_over(row, stage, known)
                known = body.loaded(row, known, stage.then)
            spot = Spot(row.moved("part", self.part))
            body.store_folded(spot, body.at(Spot(row), known))

    def _pass_over(self, row: Position, stage: Stage, known: dict[int, Value]) -> dict[int, Value]:
        """Returns the results of the stage's folds."""
        expression, lanes = self.body.expression, self.form.lanes
        folds = [fold_of(expression, number) for number in stage.folds]
        totals = [[Variable(fold.identity(lanes)) for _ in range(fold.parts)] for fold in folds]
        if not self.form.folded_axes:
            self._line(stage, row, constant(0), known, totals)
        else:
            rank, first, stop = self.form.folded_axes, self.first_line, self.stop_line
            with each_position(row, "folded", rank, first, stop) as (position, line):
                self._line(stage, position, line, known, totals)
        return {
            number: scalar.converted(
                fold.across_lanes(fold.result([part.get() for part in total])),
                expression.dtype(number),
            )
            for number, fold, total in zip(stage.folds, folds, totals, strict=True)
        }

    def _line(
        self,
        stage: Stage,
        position: Position,
        line: Value,
        known: dict[int, Value],
        totals: list[list[Variable]],
    ) -> None:
        body, lanes, unroll = self.body, self.form.lanes, self.form.unroll
        known = body.loaded(position, known, (n for n in stage.inputs if body.inputs[n].is_fixed))
        visit = functools.partial(self._visit, stage, position, line, known)
        if not stage.folds:
            self._sweep(self.first, self.stop, 1, lambda _, column, mask: visit(column, mask))
            return
        folds = [fold_of(body.expression, number) for number in stage.folds]
        with loop(self.first, self.stop, RUN * unroll * lanes) as start:
            runs = [[Variable(fold.identity(lanes)) for _ in range(unroll)] for fold in folds]

            def take_in(turn: int, column: Value, mask: Lanes) -> None:
                for fold, run, value in zip(folds, runs, visit(column, mask), strict=True):
                    run[turn].set(fold.combine(value, run[turn].get()))

            self._sweep(start, minimum(start + RUN * unroll * lanes, self.stop), unroll, take_in)
            for fold, run, total in zip(folds, runs, totals, strict=True):
                result = functools.reduce(fold.combine, [accumulator.get() for accumulator in run])
                added = fold.added([part.get() for part in total], result)
                for part, value in zip(total, added, strict=True):
                    part.set(value)

    def _sweep(
        self, start: Value, stop: Value, unroll: int, emit: Callable[[int, Value, Lanes], object]
    ) -> None:
        lanes = self.form.lanes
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
        line: Value,
        known: dict[int, Value],
        column: Value,
        lanes: Lanes,
    ) -> list[Value]:
        earlier = self.stages[: self.stages.index(stage)]

        def fetch_kept(number: int) -> Value | None:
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

    def _kept_line(self, number: int, line: Value) -> Pointer:
        lines = self.kept.index(number) * self.size("folded") + line
        start = self.body.arguments.scratch + lines * self.size("kept pitch") * KEPT_BYTES
        return start.to(Type.of(self.body.expression.dtype(number)))
