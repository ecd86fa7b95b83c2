"""The schedule that vectorises across a reduction's results, whose axis is the innermost.

A few lines at a time are reduced in registers. The totals stay in scratch memory, so that the input
is read in memory order.
"""

from collections.abc import Callable

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.loops.body import Config, LoopBody
from strida.backends.cpu.loops.streams import DENSE, Spot
from strida.kernel.lang.calling import Arguments
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Pointer, Variable, fence
from strida.kernel.lang.values import Expr, Index, minimum, where
from strida.kernel.lib import scalar
from strida.kernel.lib.axes import Position, Run, each_position, each_run, take_piece
from strida.kernel.lib.stages import reduction_of, stages_of

LINES_AT_ONCE = 8
# Lines up to this long are prefetched. Longer ones are streams that the hardware follows.
LONGEST_PREFETCHED_LINE = 768
WIDEST_PIECE = 1024
TOTAL_BYTES = 2 * 8 * WIDEST_PIECE  # Two parts of the widest type.


def scratch_bytes(config: Config) -> int:
    return len(stages_of(config.computation)[0].reductions) * TOTAL_BYTES


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    _Across(LoopBody(target, config, arguments), chunk).emit()
    if config.bypasses_cache:
        fence()


class _Across:
    def __init__(self, body: LoopBody, chunk: Expr) -> None:
        self.body, self.config, self.size = body, body.config, body.arguments.size
        (self.stage,) = stages_of(body.computation)
        self.reductions = [
            reduction_of(body.computation, number) for number in self.stage.reductions
        ]
        self.first, self.stop, rest = take_piece(body.arguments, "inner", chunk)
        self.part = rest % self.size("reduced pieces")
        self.first_line, self.stop_line, rest = take_piece(body.arguments, "reduced", rest)
        self.first_row, self.stop_row, _ = take_piece(body.arguments, "kept", rest)
        is_short = self.size("inner") <= LONGEST_PREFETCHED_LINE
        self.lines_ahead = where(is_short, LINES_AT_ONCE, 0)
        self.known = body.scalars()

    def emit(self) -> None:
        start = Position(self.body.arguments)
        rows = each_position(start, "kept", self.config.kept_axes, self.first_row, self.stop_row)
        with rows as (row, _):
            with loop(self.first, self.stop, self.config.lanes) as column:
                for n, reduction in enumerate(self.reductions):
                    for part in self._total(n, column):
                        part.store(reduction.identity(self.config.lanes))
            axes = self.config.reduced_axes
            with each_run(row, "reduced", axes, self.first_line, self.stop_line) as lines:
                with loop(lines.first, lines.stop, LINES_AT_ONCE) as line:
                    self._sweep(lambda column, lanes: self._take_in(lines, line, column, lanes))
            self._sweep(lambda column, lanes: self._finish(Spot(row, column, lanes)))

    def _sweep(self, emit: Callable[[Expr, Lanes], None]) -> None:
        lanes = self.config.lanes
        whole = self.stop - (self.stop - self.first) % lanes
        with loop(self.first, whole, lanes) as column:
            emit(column, Lanes(lanes))
        with when(whole < self.stop):
            emit(whole, Lanes(lanes, 0, self.stop - whole))

    def _total(self, n: int, column: Index) -> list[Pointer]:
        reduction = self.reductions[n]
        start = (self.body.arguments.scratch + n * TOTAL_BYTES).to(reduction.type)
        here = start + (column - self.first) * reduction.parts
        return [here + part * self.config.lanes for part in range(reduction.parts)]

    def _take_in(self, lines: Run, first: Expr, column: Expr, lanes: Lanes) -> None:
        runs = [Variable(reduction.identity(lanes.width)) for reduction in self.reductions]
        with loop(first, minimum(first + LINES_AT_ONCE, lines.stop)) as line:
            spot = Spot(lines.at(line), column, lanes)
            self._prefetch(spot._replace(position=lines.at(line + self.lines_ahead)))
            taken = self.body.visit(self.stage, spot, self.body.at(spot, self.known))
            for reduction, run, value in zip(self.reductions, runs, taken, strict=True):
                run.set(reduction.combine(value, run.get()))
        for n, (reduction, run) in enumerate(zip(self.reductions, runs, strict=True)):
            parts = self._total(n, column)
            added = reduction.added([part.load(lanes.width) for part in parts], run.get())
            for part, value in zip(parts, added, strict=True):
                part.store(value)

    def _prefetch(self, ahead: Spot) -> None:
        """Short lines are read side by side, which the hardware does not take for a stream."""
        for stream in self.body.inputs:
            if stream.walk == DENSE and not stream.is_counter:
                stream.pointer(ahead).prefetch()

    def _finish(self, spot: Spot) -> None:
        known = dict(self.known)
        for n, (number, reduction) in enumerate(
            zip(self.stage.reductions, self.reductions, strict=True)
        ):
            total = [part.load(spot.lanes.width) for part in self._total(n, spot.column)]
            known[number] = scalar.converted(
                reduction.result(total), self.body.computation.dtype(number)
            )
        destination = spot._replace(position=spot.position.moved("part", self.part))
        self.body.store_reduced(destination, self.body.at(spot, known))
