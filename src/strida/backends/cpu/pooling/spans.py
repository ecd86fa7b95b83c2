"""The schedule for large strides, adaptive bins and global pooling.

It takes one window at a time, with vectors along the window's rows, and then reduces across lanes.
"""

from collections.abc import Callable
from dataclasses import dataclass

from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.pooling.reduction import ForwardSchedule, WindowReduction, Workload
from strida.backends.cpu.pooling.row_layout import RowLayout
from strida.backends.cpu.pooling.tiles import Box
from strida.backends.cpu.pooling.views import WindowSpot
from strida.core.rounding import power_of_two_from, power_of_two_within
from strida.kernel.lang.control import loop
from strida.kernel.lang.values import Expr, minimum
from strida.kernel.lib.window.axis import Taps
from strida.kernel.lib.window.nest import Six, WindowNest
from strida.kernel.lib.window.reducer import State, StateVariable, take_lanes

FEWEST_PIXELS = 4


@dataclass(frozen=True)
class Spans(ForwardSchedule):
    layout: RowLayout
    pixels: int  # In one vector; a power of two.
    is_one_vector: bool  # No row of a window has more pixels.

    @classmethod
    def choose(cls, workload: Workload) -> "Spans | None":
        layout, w = RowLayout.of(workload.nest, workload.lanes), workload.nest.windows.w
        if layout is None or w.dilation > 1:
            return None
        most = power_of_two_within(workload.lanes // layout.pitch)
        pixels = power_of_two_from(min(max(w.window, FEWEST_PIXELS), most))
        return cls(layout, pixels, w.window <= pixels)

    @property
    def lanes(self) -> int:
        return power_of_two_from(self.pixels * self.layout.pitch)

    def steps(self, nest: WindowNest) -> list[int]:
        return self.layout.steps(nest)

    def grain(self, nest: WindowNest) -> Six[int]:
        return Six(1, 1, 1, 1, 1, nest.inputs.c)

    def emit(self, reduction: WindowReduction, box: Box) -> None:
        with box.each_row() as row, loop(box.start.w, box.stop.w) as w:
            taps = reduction.space.axes.w.taps(w)

            def read(d: Expr, h: Expr) -> list[State]:
                return [self._span(reduction, row._replace(d=d, h=h), taps)]

            (state,) = reduction.over(reduction.row_taps(row), read, [self.lanes], in_order=False)
            self.write(reduction, row._replace(w=w), state)

    def write(self, reduction: WindowReduction, window: Six[Expr], state: State) -> None:
        """Reduce the pixels of a vector, and write that as a window's results."""
        channels = self.layout.channels
        lanes = Lanes(power_of_two_from(channels), 0, channels)
        picks = [*self.layout.offsets, *[None] * (lanes.width - channels)]
        reduction.write_results(
            WindowSpot(window, lanes), take_lanes([self._halved(reduction, state)], picks)
        )

    def reduce_span(
        self, reduction: WindowReduction, taps: Taps, read: Callable[[Expr, Lanes], State]
    ) -> State:
        """Reduce a window's taps along w into one vector. `read` takes a vector's first pixel."""
        whole = 0 if self.is_one_vector else (taps.length - 1) // self.pixels * self.pixels
        rest = Lanes(self.lanes, 0, self.layout.lanes_of(taps.length - whole))
        last = read(taps.first + whole, rest)
        total = StateVariable(reduction.reducer.only(rest.mask(reduction.target), last))
        with loop(0, whole, self.pixels) as offset:
            state = read(
                taps.first + offset, Lanes(self.lanes, 0, self.layout.lanes_of(self.pixels))
            )
            total.set(reduction.reducer.combine(total.get(), state))
        return total.get()

    def _span(self, reduction: WindowReduction, row: Six[Expr], taps: Taps) -> State:
        """Reduce one row of a window into one vector."""
        if reduction.reducer.idempotent and reduction.is_row_major and not self.is_one_vector:
            return self._span_in_order(reduction, row, taps)
        return self.reduce_span(
            reduction, taps, lambda w, lanes: self._read(reduction, row._replace(w=w), lanes)
        )

    def _span_in_order(self, reduction: WindowReduction, row: Six[Expr], taps: Taps) -> State:
        """From left to right, which makes an argmax cheap. The last vector overlaps another."""
        lanes = Lanes(self.lanes, 0, self.layout.lanes_of(minimum(taps.length, self.pixels)))
        first = self._read(reduction, row._replace(w=taps.first), lanes)
        total = StateVariable(reduction.reducer.only(lanes.mask(reduction.target), first))
        with loop(self.pixels, taps.length, self.pixels) as offset:
            start = taps.first + minimum(offset, taps.length - self.pixels)
            lanes = Lanes(self.lanes, 0, self.layout.lanes_of(self.pixels))
            state = self._read(reduction, row._replace(w=start), lanes)
            total.set(reduction.reducer.combine(total.get(), state, in_order=True))
        return total.get()

    def _read(self, reduction: WindowReduction, position: Six[Expr], lanes: Lanes) -> State:
        state = reduction.read(
            WindowSpot(position, lanes, self.layout.origin), reduction.space.index(position)
        )
        pixels = [lane // self.layout.pitch for lane in range(self.lanes)]
        return reduction.reducer.moved(
            state, lambda type: reduction.space.lane_indices(pixels, type)
        )

    def _halved(self, reduction: WindowReduction, state: State) -> State:
        """Reduce the pixels of a vector into its first pixel, by repeated halving."""
        pixels = self.pixels
        while pixels > 1:
            pixels //= 2
            elements = pixels * self.layout.pitch
            unused = [None] * (power_of_two_from(elements) - elements)
            low, high = ([*range(first, first + elements), *unused] for first in (0, elements))
            state = reduction.reducer.combine(take_lanes([state], low), take_lanes([state], high))
        return state
