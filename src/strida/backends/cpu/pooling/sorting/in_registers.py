"""The sorting schedule for small windows, which uses sorting networks in registers.

Vectors run along a row, or across the channels.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.pooling.channels import ChannelBlocks
from strida.backends.cpu.pooling.index_space import IndexSpace
from strida.backends.cpu.pooling.row_layout import PixelBlock, RowLayout
from strida.backends.cpu.pooling.sorting.task import Sorting
from strida.backends.cpu.pooling.tiles import Box
from strida.backends.cpu.pooling.views import WindowSpot
from strida.core.rounding import ceil_div
from strida.kernel.lang.control import loop, otherwise, when
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import (
    TRUE,
    Expr,
    any_lane,
    clamp,
    divide_up,
    is_nan,
    maximum,
    minimum,
    take,
    where,
)
from strida.kernel.lib.window import sorting
from strida.kernel.lib.window.axis import (
    LARGEST_FIXED_STRIDE,
    LONGEST_LISTED_WINDOW,
    Tap,
    WindowAxis,
)
from strida.kernel.lib.window.nest import Six, WindowNest
from strida.kernel.lib.window.single import takes_part
from strida.ops.pooling.attributes import Pooling

MOST_TAPS, MOST_TAPS_IN_TALL_GROUPS = 64, 9
# A taller group sorts fewer rows twice, but its rows evict each other from the first cache.
PAIR, TALL_GROUP = 2, 6
# One row of a window: for each tap, the elements and whether they are real.
Row = list[tuple[Expr, Expr]]


@dataclass(frozen=True)
class InRegisters:
    layout: RowLayout | None  # None for vectors across the channels.
    block: PixelBlock
    channels: ChannelBlocks | None
    group: int  # Output rows that are made together, and share their sorted input rows.

    @classmethod
    def choose(cls, nest: WindowNest, lanes: int, pooling: Pooling) -> "InRegisters | None":
        configs, layout = nest.configs, RowLayout.of(nest, lanes)
        are_listed = all(
            0 < (config.window or 0) <= LONGEST_LISTED_WINDOW for config in configs[2:5]
        )
        if (
            not are_listed
            or nest.volume > MOST_TAPS
            or nest.windows.w.stride > LARGEST_FIXED_STRIDE
        ):
            return None
        slides = (
            configs.h.stride == configs.h.dilation == configs.d.window == 1
            and configs.h.window != 1
        )
        group = 1
        if slides and pooling.reducer == "median" and pooling.nodata is None:
            group = TALL_GROUP if nest.volume <= MOST_TAPS_IN_TALL_GROUPS else PAIR
        if layout is None:
            return cls(None, PixelBlock(1, 1, 1), ChannelBlocks.of(nest.inputs.c, lanes, 1), group)
        return cls(layout, PixelBlock.of_about(1, layout.channels, lanes), None, group)

    def steps(self, nest: WindowNest) -> list[int]:
        return self.layout.steps(nest) if self.layout else [each.c for each in nest.strides]

    def grain(self, nest: WindowNest) -> Six[int]:
        channels = self.channels.width if self.channels else nest.inputs.c
        return Six(1, 1, 1, self.group, self.block.pixels, channels)

    def scratch_bytes(self, nest: WindowNest, element_type: Type) -> int:
        return 0

    def emit(self, task: Sorting, box: Box) -> None:
        if self.group == 1:
            self._row_by_row(task, box)
            return
        with box.each_slice() as position:
            first, stop = _rows_to_group(task.space, box, position.d)
            with loop(first, stop, self.group) as top:
                self._group(task, box, position._replace(h=top), stop)
            above, below = first - box.start.h, box.stop.h - stop
            with loop(0, above + below) as n, self._each_block(box) as w:
                h = where(n < above, box.start.h + n, stop + n - above)
                self._at_edge(task, box, position._replace(h=h, w=w))

    def _row_by_row(self, task: Sorting, box: Box) -> None:
        d, h = task.space.axes[2:4]
        with box.each_row() as row, self._each_block(box) as w:
            is_inside = _is_inside(d, row.d) & _is_inside(h, row.h)
            with when(is_inside & self._is_clear_of_sides(task, box, w), likely=True):
                self._rows(task, box, row._replace(w=w), 1, None)
            with otherwise():
                self._at_edge(task, box, row._replace(w=w))

    def _group(self, task: Sorting, box: Box, top: Six[Expr], stop: Expr) -> None:
        """One group of output rows.

        Blocks at the image's sides, and a short last group, are done in pairs of rows. The last
        pair may repeat a row.
        """
        with self._each_block(box) as w:
            is_whole = top.h + self.group <= stop
            with when(is_whole & self._is_clear_of_sides(task, box, w), likely=True):
                self._rows(task, box, top._replace(w=w), self.group, None)
            with otherwise(), loop(top.h, minimum(top.h + self.group, stop), PAIR) as h:
                corner = top._replace(h=minimum(h, stop - PAIR), w=w)
                self._rows(task, box, corner, PAIR, box.stop.w)

    def _each_block(self, box: Box) -> AbstractContextManager[Expr]:
        return loop(box.start.w, box.stop.w, self.block.pixels)

    @contextmanager
    def _spots(self, box: Box, corner: Six[Expr], stop: Expr | None) -> Iterator[list[WindowSpot]]:
        if self.channels:
            with self.channels.each(box, corner) as spots:
                yield [spots[0]._replace(is_inside=stop is None)]
        else:
            yield self.block.spots(corner, stop)

    def _rows(
        self, task: Sorting, box: Box, corner: Six[Expr], count: int, stop: Expr | None
    ) -> None:
        """One block of `count` rows, whose windows are clipped along w at most."""
        d, h = task.space.axes[2:4]
        layers = [d.start(corner.d) + n * d.config.dilation for n in range(d.window.known)]
        lines = [
            h.start(corner.h) + n * h.config.dilation for n in range(h.window.known + count - 1)
        ]
        taps = [(Tap(layer), Tap(line)) for line in lines for layer in layers]
        with self._spots(box, corner, stop) as spots:
            for spot in spots:
                rows = [self._row(task, spot, *pair) for pair in taps]
                for n in range(count):
                    own = rows[n : n + len(rows) - count + 1]
                    # Two neighbours share all but one row, which `median` wants last.
                    own = own if n % 2 else own[1:] + own[:1]
                    position = spot.position._replace(h=corner.h + n)
                    task.y.store(spot._replace(position=position), _result(task, own))

    def _at_edge(self, task: Sorting, box: Box, corner: Six[Expr]) -> None:
        """One block of one row, whose windows may be clipped along any axis."""
        d, h = task.space.axes[2:4]
        taps = list(itertools.product(d.taps(corner.d).listed, h.taps(corner.h).listed))
        with self._spots(box, corner, box.stop.w) as spots:
            for spot in spots:
                task.y.store(spot, _result(task, [self._row(task, spot, *pair) for pair in taps]))

    def _row(self, task: Sorting, spot: WindowSpot, d: Tap, h: Tap) -> Row:
        w, line = task.space.axes.w, spot.position._replace(d=d.element, h=h.element)
        if self.layout:
            taps = self._along_row(task, spot, line._replace(w=w.start(line.w)))
        else:
            elements = w.taps(line.w).listed
            if spot.is_inside:
                elements = [
                    Tap(w.start(line.w) + n * w.config.dilation) for n in range(len(elements))
                ]
            taps = [
                (task.x.load(spot._replace(position=line._replace(w=t.element))), t.is_real)
                for t in elements
            ]
        return [
            (elements.to(task.element_type), is_real & d.is_real & h.is_real)
            for elements, is_real in taps
        ]

    def _sources(self, w: WindowAxis, spot: WindowSpot, tap: int) -> tuple[range, list[int | None]]:
        """The first lanes of the vectors to load for a tap, and what to take of them."""
        assert self.layout and isinstance(spot.skip, int)
        stride, lanes, pitch = w.stride.known, self.block.lanes, self.layout.pitch
        starts = self.layout.source_lanes(spot, stride)
        starts = starts[: self.block.pixels * self.block.channels - spot.skip]
        # Taps within one stride share their loads. At stride 1, a load needs no shuffle.
        steps, rest = divmod(tap * w.config.dilation, stride)
        picks = [start - min(starts) + rest * pitch for start in starts]
        base, count = min(starts) + steps * stride * pitch, ceil_div(max(picks) + 1, lanes)
        return range(base, base + count * lanes, lanes), [*picks, *[None] * (lanes - len(picks))]

    def _is_clear_of_sides(self, task: Sorting, box: Box, first: Expr) -> Expr:
        """Whether a block is whole, and all of its loads lie inside the row."""
        w, is_whole = task.space.axes.w, first + self.block.pixels <= box.stop.w
        if self.layout is None:
            return is_whole & _is_inside(w, first)
        spots = self.block.spots(Six(*[first] * 6), None)
        reach = max(
            self._sources(w, s, tap)[0].stop for s in spots for tap in range(w.window.known)
        )
        start = w.start(first)
        return is_whole & (start >= 0) & (self.layout.lanes_of(w.size - start) >= reach)

    def _along_row(self, task: Sorting, spot: WindowSpot, start: Six[Expr]) -> Row:
        w, layout, width = task.space.axes.w, self.layout, self.block.lanes
        assert layout

        @functools.cache
        def load(skip: int) -> Expr:
            real = Lanes(
                width, -start.w * layout.pitch - skip, layout.lanes_of(w.size - start.w) - skip
            )
            return task.x.load(
                WindowSpot(start, Lanes(width) if spot.is_inside else real, skip + layout.origin)
            )

        def is_real(tap: int) -> Expr:
            if spot.is_inside or not w.config.clipped:
                return TRUE
            element = start.w + tap * w.config.dilation
            ends = (divide_up(maximum(end - element, 0), w.stride) for end in (0, w.size))
            return Lanes(width, *(n * layout.channels - spot.skip for n in ends)).mask(task.target)

        sources = (self._sources(w, spot, tap) for tap in range(w.window.known))
        return [
            (take(list(map(load, skips)), picks), is_real(tap))
            for tap, (skips, picks) in enumerate(sources)
        ]


def _is_inside(axis: WindowAxis, output: Expr) -> Expr:
    """Whether every tap of this window is real."""
    if not axis.config.clipped:
        return TRUE
    return (axis.start(output) >= 0) & (axis.start(output) + axis.extent <= axis.size)


def _rows_to_group(space: IndexSpace, box: Box, d: Expr) -> tuple[Expr, Expr]:
    """The range of a box's rows that have no tap above or below the image, if a pair fits in it."""
    h = space.axes.h
    first = clamp(h.before, box.start.h, box.stop.h)
    stop = minimum(h.size + h.before - h.extent + 1, box.stop.h)
    return first, where(_is_inside(space.axes.d, d) & (first + PAIR <= stop), stop, first)


def _result(task: Sorting, rows: list[Row]) -> Expr:
    rows = [
        [(each, is_real & takes_part(each, task.nodata)) for each, is_real in row] for row in rows
    ]
    elements = [elements for row in rows for elements, _ in row]
    are_present = [is_present for row in rows for _, is_present in row]
    if task.reducer == "median":
        filled = iter(sorting.balanced(elements, are_present))
        result = sorting.median([[next(filled) for _ in row] for row in rows])
    else:
        result = _mode(elements, are_present)
    if task.nodata is not None:
        result = where(_any(are_present), result, task.nodata)
    return where(_holds_nan(rows), float("nan"), result) if result.type.is_float else result


def _holds_nan(rows: list[Row]) -> Expr:
    """Whether a window has a NaN. Each row is searched alone, so that windows can share it."""
    return _any(_any(is_nan(elements) & is_present for elements, is_present in row) for row in rows)


def _any(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.or_, conditions)


def _mode(elements: list[Expr], are_present: list[Expr]) -> Expr:
    """The mode, which skips the sort if every window of the vector holds just one value.

    That is common in label images. A tap that is not real may hold anything, but if all are equal
    that does no harm.
    """
    result = Variable(elements[0])
    with when(any_lane(_any(each != elements[0] for each in elements))):
        result.set(sorting.mode(elements, are_present))
    return result.get()
