"""Vectors across the results of a fold, for when the innermost axis is not folded.

A few lines at a time are folded in registers. The totals wait in scratch memory, so that the input
is read in the order in which it lies.
"""

from collections.abc import Callable

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.loops.body import Body, Config
from strida.backends.cpu.loops.streams import Spot
from strida.kernel.lang.calling import Arguments
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Pointer, Variable, fence
from strida.kernel.lang.values import Expr, Index, minimum
from strida.kernel.lib import scalar
from strida.kernel.lib.axes import Position, each_position, take_piece
from strida.kernel.lib.stages import fold_of, stages_of

LINES_AT_ONCE = 8
WIDEST_PIECE = 1024
TOTAL_BYTES = 2 * 8 * WIDEST_PIECE  # Two parts of the widest type.


def scratch_bytes(config: Config) -> int:
    return len(stages_of(config.computation)[0].folds) * TOTAL_BYTES


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    _Across(Body(target, config, arguments), chunk).emit()
    if config.bypasses_cache:
        fence()


class _Across:
    def __init__(self, body: Body, chunk: Expr) -> None:
        self.body, self.config, self.size = body, body.config, body.arguments.size
        (self.stage,) = stages_of(body.computation)
        self.folds = [fold_of(body.computation, number) for number in self.stage.folds]
        self.first, self.stop, rest = take_piece(body.arguments, "inner", chunk)
        self.part = rest % self.size("folded pieces")
        self.first_line, self.stop_line, rest = take_piece(body.arguments, "folded", rest)
        self.first_row, self.stop_row, _ = take_piece(body.arguments, "kept", rest)
        self.known = body.scalars()

    def emit(self) -> None:
        start = Position(self.body.arguments)
        rows = each_position(start, "kept", self.config.kept_axes, self.first_row, self.stop_row)
        with rows as (row, _):
            with loop(self.first, self.stop, self.config.lanes) as column:
                for n, fold in enumerate(self.folds):
                    for part in self._total(n, column):
                        part.store(fold.identity(self.config.lanes))
            with loop(self.first_line, self.stop_line, LINES_AT_ONCE) as line:
                self._sweep(lambda column, lanes: self._take_in(row, line, column, lanes))
            self._sweep(lambda column, lanes: self._finish(Spot(row, column, lanes)))

    def _sweep(self, emit: Callable[[Expr, Lanes], None]) -> None:
        lanes = self.config.lanes
        whole = self.stop - (self.stop - self.first) % lanes
        with loop(self.first, whole, lanes) as column:
            emit(column, Lanes(lanes))
        with when(whole < self.stop):
            emit(whole, Lanes(lanes, 0, self.stop - whole))

    def _total(self, n: int, column: Index) -> list[Pointer]:
        fold = self.folds[n]
        start = (self.body.arguments.scratch + n * TOTAL_BYTES).to(fold.type)
        here = start + (column - self.first) * fold.parts
        return [here + part * self.config.lanes for part in range(fold.parts)]

    def _take_in(self, row: Position, first: Expr, column: Expr, lanes: Lanes) -> None:
        runs = [Variable(fold.identity(lanes.width)) for fold in self.folds]
        stop = minimum(first + LINES_AT_ONCE, self.stop_line)
        with each_position(row, "folded", self.config.folded_axes, first, stop) as (position, _):
            spot = Spot(position, column, lanes)
            taken = self.body.visit(self.stage, spot, self.body.at(spot, self.known))
            for fold, run, value in zip(self.folds, runs, taken, strict=True):
                run.set(fold.combine(value, run.get()))
        for n, (fold, run) in enumerate(zip(self.folds, runs, strict=True)):
            parts = self._total(n, column)
            added = fold.added([part.load(lanes.width) for part in parts], run.get())
            for part, value in zip(parts, added, strict=True):
                part.store(value)

    def _finish(self, spot: Spot) -> None:
        known = dict(self.known)
        for n, (number, fold) in enumerate(zip(self.stage.folds, self.folds, strict=True)):
            total = [part.load(spot.lanes.width) for part in self._total(n, spot.column)]
            known[number] = scalar.converted(
                fold.result(total), self.body.computation.dtype(number)
            )
        destination = spot._replace(position=spot.position.moved("part", self.part))
        self.body.store_folded(destination, self.body.at(spot, known))
