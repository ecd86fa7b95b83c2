"""Small windows, sorted by networks in registers. Vectors run along a row, or across channels."""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass

from strida.backends.cpu.sorting.task import Sorting
from strida.backends.cpu.vectors import Lanes
from strida.backends.cpu.window.channels import ChannelBlocks
from strida.backends.cpu.window.row_layout import Block, RowLayout
from strida.backends.cpu.window.tiles import Box
from strida.backends.cpu.window.views import Spot
from strida.core.rounding import ceil_div
from strida.kernel.control import loop, otherwise, when
from strida.kernel.memory import Variable
from strida.kernel.types import Type
from strida.kernel.values import TRUE, Value, any_lane, divide_up, maximum, minimum, take, where
from strida.kernel.window import sorting
from strida.kernel.window.axis import LARGEST_FIXED_STRIDE, LONGEST_LISTED_WINDOW, Tap, WindowAxis
from strida.kernel.window.nest import Nest, Six
from strida.kernel.window.single import counts
from strida.ops.pooling_attributes import Pooling

MOST_TAPS, MOST_TAPS_IN_TALL_GROUPS = 64, 9
# One row of a window: for each tap, the cells and whether they are real.
Row = list[tuple[Value, Value]]


@dataclass(frozen=True)
class InRegisters:
    layout: RowLayout | None  # None for vectors across the channels.
    block: Block
    channels: ChannelBlocks | None
    group: int  # Output rows that are made together, and share their sorted input rows.

    @classmethod
    def choose(cls, nest: Nest, lanes: int, pooling: Pooling) -> "InRegisters | None":
        forms, layout = nest.forms, RowLayout.of(nest, lanes)
        are_listed = all(0 < (form.window or 0) <= LONGEST_LISTED_WINDOW for form in forms[2:5])
        if (
            not are_listed
            or nest.volume > MOST_TAPS
            or nest.windows.w.stride > LARGEST_FIXED_STRIDE
        ):
            return None
        slides = (forms.h.stride, forms.h.dilation, forms.d.window) == (
            1,
            1,
            1,
        ) and forms.h.window != 1
        shares = slides and pooling.reducer == "median" and pooling.nodata is None
        group = 1 if not shares else 4 if nest.volume <= MOST_TAPS_IN_TALL_GROUPS else 2
        if layout is None:
            return cls(None, Block(1, 1, 1), ChannelBlocks.of(nest.inputs.c, lanes, 1), group)
        return cls(layout, Block.of_about(1, layout.channels, lanes), None, group)

    def steps(self, nest: Nest) -> list[int]:
        return self.layout.steps(nest) if self.layout else [each.c for each in nest.strides]

    def grain(self, nest: Nest) -> Six[int]:
        channels = self.channels.width if self.channels else nest.inputs.c
        return Six(1, 1, 1, self.group, self.block.pixels, channels)

    def scratch_bytes(self, nest: Nest, element: Type) -> int:
        return 0

    def emit(self, task: Sorting, box: Box) -> None:
        d, h, w = task.space.axes[2:5]
        with (
            box.each_row(self.group) as row,
            loop(box.start.w, box.stop.w, self.block.pixels) as first,
        ):
            corner, last_row = row._replace(w=first), row.h + self.group - 1
            is_whole = (last_row < box.stop.h) & (first + self.block.pixels <= box.stop.w)
            is_inside = _is_inside(d, row.d, row.d) & _is_inside(h, row.h, last_row)
            with when(is_whole & is_inside & self._loads_are_inside(w, first), likely=True):
                self._each_spot(box, corner, None, lambda spot: self._inside(task, spot))
            with otherwise(), loop(row.h, minimum(last_row + 1, box.stop.h)) as each:
                corner = corner._replace(h=each)
                self._each_spot(box, corner, box.stop.w, lambda spot: self._at_edge(task, spot))

    def _each_spot(
        self, box: Box, corner: Six[Value], stop: Value | None, emit: Callable[[Spot], None]
    ) -> None:
        if self.channels:
            with self.channels.each(box, corner) as (_, spots):
                emit(spots[0]._replace(is_inside=stop is None))
        else:
            for spot in self.block.spots(corner, stop):
                emit(spot)

    def _inside(self, task: Sorting, spot: Spot) -> None:
        (d, h), at = task.space.axes[2:4], spot.position
        layers = [d.start(at.d) + n * d.form.dilation for n in range(d.window.known)]
        lines = [
            h.start(at.h) + n * h.form.dilation for n in range(h.window.known + self.group - 1)
        ]
        rows = [self._row(task, spot, Tap(layer), Tap(line)) for line in lines for layer in layers]
        for n in range(self.group):
            own = rows[n : n + len(rows) - self.group + 1]
            # Two neighbours share all but one row, which `median` wants last.
            own = own if n % 2 else own[1:] + own[:1]
            task.y.store(spot._replace(position=at._replace(h=at.h + n)), _result(task, own))

    def _at_edge(self, task: Sorting, spot: Spot) -> None:
        (d, h), at = task.space.axes[2:4], spot.position
        pairs = itertools.product(d.taps(at.d).listed, h.taps(at.h).listed)
        task.y.store(spot, _result(task, [self._row(task, spot, *pair) for pair in pairs]))

    def _row(self, task: Sorting, spot: Spot, d: Tap, h: Tap) -> Row:
        w, line = task.space.axes.w, spot.position._replace(d=d.cell, h=h.cell)
        if self.layout:
            taps = self._along_row(task, spot, line._replace(w=w.start(line.w)))
        else:
            cells = w.taps(line.w).listed
            if spot.is_inside:
                cells = [Tap(w.start(line.w) + n * w.form.dilation) for n in range(len(cells))]
            taps = [
                (task.x.load(spot._replace(position=line._replace(w=t.cell))), t.is_real)
                for t in cells
            ]
        return [
            (cells.to(task.element), is_real & d.is_real & h.is_real) for cells, is_real in taps
        ]

    def _sources(self, w: WindowAxis, spot: Spot, tap: int) -> tuple[range, list[int | None]]:
        """The first lanes of the vectors to load for a tap, and what to take of them."""
        assert self.layout and isinstance(spot.skip, int)
        stride, lanes, pitch = w.stride.known, self.block.lanes, self.layout.pitch
        starts = self.layout.source_lanes(spot, stride)
        starts = starts[: self.block.pixels * self.block.channels - spot.skip]
        # Taps within one stride share their loads. At stride 1, a load needs no shuffle.
        steps, rest = divmod(tap * w.form.dilation, stride)
        picks = [start - min(starts) + rest * pitch for start in starts]
        base, count = min(starts) + steps * stride * pitch, ceil_div(max(picks) + 1, lanes)
        return range(base, base + count * lanes, lanes), [*picks, *[None] * (lanes - len(picks))]

    def _loads_are_inside(self, w: WindowAxis, first: Value) -> Value:
        if self.layout is None:
            return _is_inside(w, first, first)
        spots = self.block.spots(Six(*[first] * 6), None)
        reach = max(
            self._sources(w, s, tap)[0].stop for s in spots for tap in range(w.window.known)
        )
        return (w.start(first) >= 0) & (self.layout.lanes_of(w.size - w.start(first)) >= reach)

    def _along_row(self, task: Sorting, spot: Spot, start: Six[Value]) -> Row:
        w, layout, width = task.space.axes.w, self.layout, self.block.lanes
        assert layout

        @functools.cache
        def load(skip: int) -> Value:
            real = Lanes(
                width, -start.w * layout.pitch - skip, layout.lanes_of(w.size - start.w) - skip
            )
            return task.x.load(
                Spot(start, Lanes(width) if spot.is_inside else real, skip + layout.origin)
            )

        def is_real(tap: int) -> Value:
            if spot.is_inside or not w.form.clipped:
                return TRUE
            cell = start.w + tap * w.form.dilation
            ends = (divide_up(maximum(end - cell, 0), w.stride) for end in (0, w.size))
            return Lanes(width, *(n * layout.channels - spot.skip for n in ends)).mask(task.target)

        sources = (self._sources(w, spot, tap) for tap in range(w.window.known))
        return [
            (take(list(map(load, skips)), picks), is_real(tap))
            for tap, (skips, picks) in enumerate(sources)
        ]


def _is_inside(axis: WindowAxis, first: Value, last: Value) -> Value:
    """Whether every tap of these windows is real."""
    if not axis.form.clipped:
        return TRUE
    return (axis.start(first) >= 0) & (axis.start(last) + axis.extent <= axis.size)


def _result(task: Sorting, rows: list[Row]) -> Value:
    cells = [cells for row in rows for cells, _ in row]
    are_present = [is_real & counts(each, task.nodata) for row in rows for each, is_real in row]
    if task.reducer == "median":
        filled = iter(sorting.balanced(cells, are_present))
        result = sorting.median([[next(filled) for _ in row] for row in rows])
    else:
        result = _mode(cells, are_present)
    if task.nodata is not None:
        result = where(functools.reduce(operator.or_, are_present), result, task.nodata)
    return sorting.with_any_nan(result, cells, are_present)


def _mode(cells: list[Value], are_present: list[Value]) -> Value:
    """Labels form regions, so a whole vector of windows often has nothing to sort.

    A tap that is not real may hold anything, but if all are equal that does no harm.
    """
    result = Variable(cells[0])
    with when(any_lane(functools.reduce(operator.or_, [each != cells[0] for each in cells]))):
        result.set(sorting.mode(cells, are_present))
    return result.get()
