"""The schedule for small windows over contiguous rows, which works in registers.

A block of results first reduces its windows' rows with whole-vector loads. Shuffles of those few
registers then supply the taps along w.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.pooling.reduction import (
    ForwardSchedule,
    WindowReduction,
    Workload,
    split_run,
)
from strida.backends.cpu.pooling.row_layout import (
    LONGEST_WHOLE_ROW,
    PixelBlock,
    RowLayout,
    lanes_for_row,
)
from strida.backends.cpu.pooling.tiles import Box
from strida.backends.cpu.pooling.views import WindowSpot
from strida.core.rounding import ceil_div
from strida.kernel.lang.control import when
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, minimum
from strida.kernel.lib.window.nest import Six, WindowNest
from strida.kernel.lib.window.reducer import Reducer, State, take_lanes

WIDEST_WINDOW = 16
VECTORS_PER_BLOCK = 4
MOST_VECTORS_UNDER_A_WINDOW = 8
TALLEST_GROUP = 4


@dataclass(frozen=True)
class Rows(ForwardSchedule):
    layout: RowLayout
    block: PixelBlock  # Of results.
    lanes: int
    vectors: int  # Of input, for one block.
    # The lanes of padding before the first of them. Only a whole row leaves its padding unloaded.
    padding: int
    group: int  # Output rows that are made together, and share the input rows common to them.

    @classmethod
    def choose(cls, workload: Workload) -> "Rows | None":
        nest, lanes = workload.nest, workload.lanes
        layout, w = RowLayout.of(nest, lanes), nest.windows.w
        if layout is None or not 0 < (nest.configs.w.window or 0) <= WIDEST_WINDOW:
            return None
        if layout.lanes_of(w.extent) > MOST_VECTORS_UNDER_A_WINDOW * lanes:
            return None
        elements, padding = layout.lanes_of(w.size), w.before * layout.pitch
        # At stride 1, the registers are better spent on a group of rows.
        longest = workload.target.registers // 2 if w.stride > 1 else LONGEST_WHOLE_ROW
        if elements * max(len(workload.reducer.fields), 1) <= longest * lanes:
            block = PixelBlock.of_row(w.outputs, layout.channels, lanes)
            lanes = lanes_for_row(elements, lanes)
        else:
            block = PixelBlock.of_about(
                max(VECTORS_PER_BLOCK // w.stride, 1), layout.channels, lanes
            )
            elements, padding = layout.lanes_of((block.pixels - 1) * w.stride + w.extent), 0
        vectors = int(ceil_div(elements, lanes))
        return cls(layout, block, lanes, vectors, int(padding), _group(workload, vectors))

    @property
    def is_regular(self) -> bool:
        return self.block.is_whole_row and self.vectors <= LONGEST_WHOLE_ROW

    def steps(self, nest: WindowNest) -> list[int]:
        return self.layout.steps(nest)

    def grain(self, nest: WindowNest) -> Six[int]:
        return Six(1, 1, 1, self.group, self.block.pixels, nest.inputs.c)

    def emit(self, reduction: WindowReduction, box: Box) -> None:
        w = reduction.space.axes.w

        def is_inside(first: Expr) -> Expr:
            room = self.layout.lanes_of(w.size - w.start(first))
            return (w.start(first) >= 0) & (room >= self.vectors * self.lanes)

        with box.each_row(self.group) as position:
            h = position.h

            def emit_block(first: Expr, stop: Expr | None) -> None:
                block = position._replace(w=first)
                spots = self._input_spots(reduction, block, at_edge=stop is not None)
                for row, columns in enumerate(self._columns(reduction, box, block, spots)):
                    with when(row == 0 or h + row < box.stop.h):
                        placed = [
                            _placed(reduction, *pair) for pair in zip(spots, columns, strict=True)
                        ]
                        self._reduce_along_w(reduction, block._replace(h=h + row), stop, placed)

            self.block.each(box, is_inside, emit_block)

    def _input_spots(
        self, reduction: WindowReduction, block: Six[Expr], at_edge: bool
    ) -> list[WindowSpot]:
        w, layout = reduction.space.axes.w, self.layout
        start = block.w if self.block.is_whole_row else w.start(block.w)
        spots = []
        for vector in range(self.vectors):
            skip, lanes = vector * self.lanes, Lanes(self.lanes)
            if at_edge and (vector == self.vectors - 1 or not self.block.is_whole_row):
                first = -start * layout.pitch - skip if w.config.clipped else 0
                lanes = Lanes(self.lanes, first, layout.lanes_of(w.size - start) - skip)
            pixels = tuple((skip + lane) // layout.pitch for lane in range(self.lanes))
            spots.append(WindowSpot(block._replace(w=start), lanes, skip + layout.origin, pixels))
        return spots

    def _columns(
        self, reduction: WindowReduction, box: Box, block: Six[Expr], spots: list[WindowSpot]
    ) -> Sequence[Sequence[State]]:
        """For each output row of the group, the spots reduced along d and h."""
        if self.group == 1:
            return [reduction.columns(reduction.row_taps(block), spots)]
        h = reduction.space.axes.h
        last = minimum(h.start(box.stop.h - 1) + h.window, h.size) - 1
        rows = [h.start(block.h) + row for row in range(h.window.known + self.group - 1)]
        by_spot = (
            _overlapping_reductions(
                reduction,
                [reduction.input_row(block, r, last, [spot])[0] for r in rows],
                self.group,
            )
            for spot in spots
        )
        return list(zip(*by_spot, strict=True))

    def _reduce_along_w(
        self, reduction: WindowReduction, block: Six[Expr], stop: Expr | None, columns: list[State]
    ) -> None:
        w = reduction.space.axes.w
        gap = w.config.dilation * self.layout.pitch
        taps = _Taps(
            reduction.reducer,
            columns,
            self.lanes,
            gap,
            w.config.clipped and self.block.is_whole_row,
        )
        elements = self.block.pixels * self.block.channels
        for vector, spot in enumerate(self.block.spots(block, stop)):
            starts = self.layout.source_lanes(spot, w.stride.known)
            used = [start - self.padding for start in starts[: elements - vector * len(starts)]]
            unused = [None] * (len(starts) - len(used))
            reduction.write_results(
                spot, taps.reduce([*used, *unused], w.window.known, w.stride.known)
            )


def _group(workload: Workload, vectors: int) -> int:
    h, fields = workload.nest.configs.h, len(workload.reducer.fields)
    if not fields or h.stride != 1 or h.dilation > 1 or not 3 <= (h.window or 0) <= WIDEST_WINDOW:
        return 1
    # A third of the registers are left for constants and work in progress.
    fitting = workload.target.registers * 2 // 3 // (vectors * fields)
    return max(min(fitting, h.window or 1, TALLEST_GROUP), 1)


def _overlapping_reductions(
    reduction: WindowReduction, rows: list[State], count: int
) -> list[State]:
    """Reduce `count` windows of rows that start one row apart. Shared rows are reduced once."""

    def combine(a: State, b: State) -> State:
        return reduction.reducer.combine(a, b, in_order)

    # Rows that are each reduced along d first do not come in the order of their indices.
    in_order = reduction.is_row_major and reduction.space.axes.d.config.window == 1

    above, shared, below = rows[: count - 1], rows[count - 1 : 1 - count], rows[1 - count :]
    upwards = itertools.accumulate(
        reversed(above),
        lambda run, row: combine(row, run),
        initial=functools.reduce(combine, shared),
    )
    tops = list(upwards)[::-1]
    return [tops[0], *map(combine, tops[1:], itertools.accumulate(below, combine))]


def _placed(reduction: WindowReduction, spot: WindowSpot, state: State) -> State:
    """Complete the indices of reduced columns, and put the identity where they are padding."""

    def along_w(type: Type) -> Expr:
        start = (spot.position.w * reduction.space.weights.w).to(type)
        return reduction.space.lane_indices(spot.pixels, type) + start

    state = reduction.reducer.moved(state, along_w)
    if not reduction.space.axes.w.config.clipped:
        return state  # Lanes past the row's end feed only results that are not stored.
    return reduction.reducer.only(spot.lanes.mask(reduction.target), state)


class _Taps:
    """Reduces runs of taps that lie `gap` lanes apart in some registers.

    Where windows overlap much, a run is made of two shorter ones that its neighbours share, so
    13 taps take four steps and not twelve.
    """

    def __init__(
        self, reducer: Reducer, columns: list[State], lanes: int, gap: int, is_padded: bool
    ) -> None:
        self.reducer, self.columns, self.lanes, self.gap = reducer, columns, lanes, gap
        self.is_padded = is_padded  # Otherwise, no lane outside the registers matters.
        self._runs = functools.cache(self._runs_in_vector)

    def reduce(self, starts: Sequence[int | None], taps: int, stride: int = 1) -> State:
        pieces = 2 if taps >= 4 * stride else taps
        return self.reducer.reduce(
            self._pick([n if n is None else n + first * self.gap for n in starts], length)
            for first, length in split_run(taps, pieces, self.reducer.idempotent)
        )

    def _pick(self, starts: Sequence[int | None], length: int) -> State:
        """The runs of this length that begin at these lanes."""
        reach, end = (length - 1) * self.gap, len(self.columns) * self.lanes
        # Runs of a level are laid out from the first one that touches a register.
        lead = reach if self.is_padded else 0
        places = {n: n + lead for n in starts if n is not None and -lead <= n < end}
        wanted = sorted({place // self.lanes for place in places.values()})
        vectors = [self._runs(vector * self.lanes - lead, length) for vector in wanted]
        outside = len(vectors) * self.lanes if self.is_padded else None
        lanes = {
            start: wanted.index(place // self.lanes) * self.lanes + place % self.lanes
            for start, place in places.items()
        }
        picks = [start if start is None else lanes.get(start, outside) for start in starts]
        return take_lanes([*vectors, self.reducer.empty(self.lanes)], picks)

    def _runs_in_vector(self, first: int, length: int) -> State:
        if length == 1:
            return self.columns[first // self.lanes]
        return self.reduce(range(first, first + self.lanes), length)
