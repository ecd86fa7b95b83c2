"""The schedule for wide windows at small strides, whose cost hardly depends on their size.

Along h it uses the van Herk/Gil-Werman algorithm. Rows are cut into blocks one window high, so a
window is a suffix of one block combined with a prefix of the next, and both are running reductions.
Nothing is ever subtracted, so a NaN affects only the windows that contain it.

Along w, a running reduction would not vectorise. Instead, each pass over a line in scratch memory
reduces runs that are several times longer than in the pass before: 63 taps are 7 runs of 9, which
are each 3 runs of 3.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.pooling.reduction import (
    ForwardSchedule,
    WindowReduction,
    Workload,
    split_run,
)
from strida.backends.cpu.pooling.row_layout import PixelBlock, RowLayout
from strida.backends.cpu.pooling.scratch import StateBuffer
from strida.backends.cpu.pooling.tiles import Box
from strida.backends.cpu.pooling.views import WindowSpot
from strida.core.rounding import ceil_div, round_up
from strida.core.window import Windows
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, Index, constant, maximum, minimum
from strida.kernel.lib.window.axis import MUCH_OVERLAP
from strida.kernel.lib.window.nest import Six, WindowNest
from strida.kernel.lib.window.reducer import State, take_lanes

# Lanes along a line are counted in 32 bits.
WIDEST_EXTENT = 2**25
# Scratch memory grows with the window, so one that is mostly padding may be only this long.
LONGEST_PADDED_WINDOW = 2**10
MOST_PIECES = 8
# A pass also stores its result and runs a loop, which costs about as much as this many loads.
LOADS_PER_PASS = 2
# Long lines make long runs in memory, so they are as long as lets them all fit a core's own cache.
VECTORS_IN_ALL_LINES = 12 * 2**10
SHORTEST_LINE = 96  # In vectors.
WINDOWS_PER_TILE = 4

# Lines in scratch memory. The first holds the elements of one output row, reduced along d and h.
ELEMENTS, RUNS, OTHER_RUNS, PREFIX, SUFFIXES = range(5)


@dataclass(frozen=True)
class Running(ForwardSchedule):
    layout: RowLayout
    block: PixelBlock  # Of the last pass.
    runs_along_h: bool

    @classmethod
    def choose(cls, workload: Workload) -> "Running | None":
        nest, lanes = workload.nest, workload.lanes
        layout, h, w = RowLayout.of(nest, lanes), nest.windows.h, nest.windows.w
        if layout is None or not nest.configs.w.window or not _fits(w):
            return None
        overlaps = (nest.configs.h.window or 0) >= MUCH_OVERLAP * h.stride and h.dilation == 1
        block = PixelBlock.of_about(2 if w.stride == 1 else 1, layout.channels, lanes)
        return cls(layout, block, runs_along_h=overlaps and _fits(h))

    @property
    def lanes(self) -> int:
        return self.block.lanes

    def steps(self, nest: WindowNest) -> list[int]:
        return self.layout.steps(nest)

    def grain(self, nest: WindowNest) -> Six[int]:
        h, w = nest.windows.h, nest.windows.w
        vectors = max(VECTORS_IN_ALL_LINES // self._lines(nest), SHORTEST_LINE)
        elements = max(vectors * self.lanes // self.layout.pitch, WINDOWS_PER_TILE * w.extent)
        columns = ceil_div(w.outputs, ceil_div(w.outputs * w.stride, elements))
        rows = WINDOWS_PER_TILE * h.window if self.runs_along_h else 1
        return Six(1, 1, 1, rows, round_up(columns, self.block.pixels), nest.inputs.c)

    def _lines(self, nest: WindowNest) -> int:
        return SUFFIXES + nest.windows.h.window if self.runs_along_h else PREFIX

    def scratch(self, workload: Workload, tile: Six[int]) -> tuple[int, dict[str, int]]:
        w = workload.nest.windows.w
        elements = (tile.w + self.block.pixels) * w.stride + w.extent
        # Whole vectors overshoot the end of a line, and so does the padding that follows them.
        line = round_up(elements * self.layout.pitch, self.lanes) + 3 * self.lanes
        lines = self._lines(workload.nest)
        return StateBuffer.bytes(workload.reducer.fields, line * lines), {"line": line}

    def emit(self, reduction: WindowReduction, box: Box) -> None:
        lines = _Lines(self, reduction, box)
        with box.each_slice() as position:
            if self.runs_along_h:
                lines.run_along_h(position)
                return
            with loop(box.start.h, box.stop.h) as h:
                row = position._replace(h=h)
                lines.fill(lambda spot: reduction.columns(reduction.row_taps(row), [spot])[0], row)
                lines.reduce_along_w(row)


def _fits(windows: Windows) -> bool:
    return windows.extent <= min(max(2 * windows.size, LONGEST_PADDED_WINDOW), WIDEST_EXTENT)


class _Lines:
    """The scratch lines of one box. Lane 0 of a line lies under the box's first window."""

    def __init__(self, running: Running, reduction: WindowReduction, box: Box) -> None:
        self.running, self.reduction, self.box = running, reduction, box
        self.reducer, self.lanes = reduction.reducer, running.lanes
        w, layout = reduction.space.axes.w, running.layout
        self.line = reduction.space.size("line")
        count = SUFFIXES + reduction.space.axes.h.window if running.runs_along_h else PREFIX
        self.buffer = StateBuffer(reduction.scratch, reduction.reducer.fields, self.line * count)
        start, stop = w.start(box.start.w), w.start(box.stop.w - 1) + w.extent
        self.length = layout.lanes_of(stop - start)
        self.first_real = maximum(start, 0)
        self.padding = (self.first_real - start) * layout.pitch
        self.real_length = layout.lanes_of(minimum(stop, w.size) - self.first_real)

    def load(self, line: Index, lane: Index) -> State:
        return self.buffer.load(line * self.line, lane, self.lanes)

    def store(self, line: Index, lane: Index, state: State) -> None:
        self.buffer.store(line * self.line, lane, state)

    def clear(self, line: Index, start: Index, stop: Index) -> None:
        with loop(start, stop, self.lanes) as lane:
            self.store(line, lane, self.reducer.empty(self.lanes))

    def each_vector(self, row: Six[Expr], do: Callable[[WindowSpot, Expr], None]) -> None:
        """Go over the real elements of an input row. `do` also gets each spot's first lane."""
        position, origin = row._replace(w=self.first_real), self.running.layout.origin
        whole = self.real_length // self.lanes * self.lanes
        with loop(0, whole, self.lanes) as lane:
            do(WindowSpot(position, Lanes(self.lanes), lane + origin), lane)
        rest = Lanes(self.lanes, 0, self.real_length - whole)
        with when(whole < self.real_length):
            do(WindowSpot(position, rest, whole + origin), whole)

    def fill(self, column: Callable[[WindowSpot], State], row: Six[Expr]) -> None:
        """Write the line of elements, with the identity for padding."""

        def write(spot: WindowSpot, lane: Expr) -> None:
            def along_w(type: Type) -> Expr:
                lanes = constant(range(self.lanes), type) + lane.to(type)
                pixels = lanes // self.running.layout.pitch + self.first_real.to(type)
                return pixels * self.reduction.space.weights.w.to(type)

            self.store(ELEMENTS, self.padding + lane, self.reducer.moved(column(spot), along_w))

        self.clear(ELEMENTS, 0, self.padding)
        self.each_vector(row, write)
        self.clear(ELEMENTS, self.padding + self.real_length, self.length)

    def run_along_h(self, position: Six[Expr]) -> None:
        h, box = self.reduction.space.axes.h, self.box
        first, last = h.start(box.start.h), h.start(box.stop.h - 1)
        self.clear(SUFFIXES + h.window - 1, 0, self.real_length)
        with loop(first, last + 1, h.window) as top:
            # Suffix j reduces the rows from top + j to the last but one of the first window.
            with loop(1, h.window) as back:
                j = h.window - 1 - back

                def extend_suffix(spot: WindowSpot, lane: Expr) -> None:
                    elements = self._read(position, top + j, spot)
                    self.store(SUFFIXES + j, lane, self._with(elements, SUFFIXES + j + 1, lane))

                self.each_vector(position, extend_suffix)
            self.clear(PREFIX, 0, self.real_length)
            with loop(0, minimum(h.window, last + 1 - top)) as j:

                def extend_prefix(spot: WindowSpot) -> State:
                    lane = spot.skip - self.running.layout.origin
                    prefix = self._with(
                        self._read(position, top + j + h.window - 1, spot), PREFIX, lane
                    )
                    self.store(PREFIX, lane, prefix)
                    return self._with(prefix, SUFFIXES + j, lane)

                self.fill(extend_prefix, position)
                with when((top + j - first) % h.stride == 0):
                    self.reduce_along_w(
                        position._replace(h=box.start.h + (top + j - first) // h.stride)
                    )

    def _with(self, state: State, line: Index, lane: Index) -> State:
        return self.reducer.combine(self.load(line, lane), state)

    def _read(self, position: Six[Expr], row: Expr, spot: WindowSpot) -> State:
        """One input row, which may be padding, reduced along d."""
        return self.reduction.input_row(
            position, row, self.reduction.space.axes.h.size - 1, [spot]
        )[0]

    def reduce_along_w(self, row: Six[Expr]) -> None:
        w, box, running = self.reduction.space.axes.w, self.box, self.running
        windows = self._runs(w.window.known, RUNS)

        def write_results(first: Expr, stop: Expr | None) -> None:
            start = (first - box.start.w) * w.stride * running.layout.pitch
            for spot in running.block.spots(row._replace(w=first), stop):
                lanes = running.layout.source_lanes(spot, w.stride.known)
                lowest = min(lanes)
                vectors = [windows(start + n) for n in range(lowest, max(lanes) + 1, self.lanes)]
                self.reduction.write_results(
                    spot, take_lanes(vectors, [lane - lowest for lane in lanes])
                )

        def is_inside(first: Expr) -> Expr:
            end = w.start(first + running.block.pixels - 1) + w.extent
            return (w.start(first) >= 0) & (end <= w.size)

        running.block.each(box, is_inside, write_results)

    def _runs(self, taps: int, spare: int) -> Callable[[Expr], State]:
        """A function that reduces `taps` taps, starting at any lane of the line.

        The shorter runs that it reads are computed here, into the line `spare`.
        """
        gap = self.reduction.space.axes.w.config.dilation * self.running.layout.pitch
        pieces = _cheapest_split(taps, self.reducer.idempotent)[1]
        length = pieces[0][1]
        if length > 1:
            shorter = self._runs(length, RUNS + OTHER_RUNS - spare)
            with loop(0, self.length - (length - 1) * gap, self.lanes) as lane:
                self.store(spare, lane, shorter(lane))
        return lambda lane: self.reducer.reduce(
            self.load(ELEMENTS if size == 1 else spare, lane + first * gap)
            for first, size in pieces
        )


@functools.cache
def _cheapest_split(taps: int, idempotent: bool) -> tuple[int, list[tuple[int, int]]]:
    """The least cost, in loads, of reducing a run of taps, and the pieces that give it."""
    if taps == 1:
        return -LOADS_PER_PASS, [(0, 1)]
    splits = (split_run(taps, n, idempotent) for n in range(2, min(taps, MOST_PIECES) + 1))
    return min(
        (len(pieces) + LOADS_PER_PASS + _cheapest_split(pieces[0][1], idempotent)[0], pieces)
        for pieces in splits
    )
