"""Backward schedules in which each element visits every window that lies over it."""

from abc import abstractmethod
from dataclasses import dataclass

from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.pooling.backward.schedule import BackwardPass, BackwardSchedule, Total
from strida.backends.cpu.pooling.channels import ChannelBlocks
from strida.backends.cpu.pooling.reduction import Workload
from strida.backends.cpu.pooling.row_layout import LONGEST_WHOLE_ROW, PixelBlock, RowLayout
from strida.backends.cpu.pooling.tiles import Box
from strida.backends.cpu.pooling.views import WindowSpot
from strida.core.rounding import ceil_div, power_of_two_from, power_of_two_within
from strida.kernel.lang.control import loop
from strida.kernel.lang.types import BOOL, INT32
from strida.kernel.lang.values import TRUE, Expr, clamp, constant
from strida.kernel.lib.window.axis import FAR, LARGEST_FIXED_STRIDE
from strida.kernel.lib.window.nest import Six, WindowNest
from strida.kernel.lib.window.reducer import State, take_lanes

MOST_WINDOWS_OVER_A_ELEMENT = 16
VECTORS_PER_BLOCK = 4


@dataclass(frozen=True)
class AcrossChannels(BackwardSchedule):
    """Vectors run across the channels. With one lane, it serves any geometry."""

    blocks: ChannelBlocks

    def steps(self, nest: WindowNest) -> list[int]:
        return [strides.c for strides in nest.strides]

    def grain(self, nest: WindowNest) -> Six[int]:
        return Six(1, 1, 1, 1, 1, self.blocks.width)

    def emit(self, backward: BackwardPass, box: Box) -> None:
        with box.each_row() as row, loop(box.start.w, box.stop.w) as w:
            with (
                self.blocks.each(box, row._replace(w=w)) as spots,
                backward.totals(spots) as totals,
            ):
                with backward.each_row_of_windows(spots[0].position) as windows:
                    with backward.space.axes.w.each_window_with(w) as window:
                        position = windows._replace(w=window)
                        for total in totals:
                            total.add(backward.saved_state(total.spot._replace(position=position)))


@dataclass(frozen=True)
class _InBlocks(BackwardSchedule):
    """Vectors run along rows, a block of pixels at a time."""

    layout: RowLayout
    block: PixelBlock

    def steps(self, nest: WindowNest) -> list[int]:
        return self.layout.steps(nest)

    def grain(self, nest: WindowNest) -> Six[int]:
        return Six(1, 1, 1, 1, self.block.pixels, nest.inputs.c)

    def emit(self, backward: BackwardPass, box: Box) -> None:
        with box.each_row() as row:

            def emit_block(first: Expr, stop: Expr | None) -> None:
                position = row._replace(w=first)
                with backward.totals(self.block.spots(position, stop)) as totals:
                    with backward.each_row_of_windows(position) as windows:
                        self._add_row(backward, totals, windows)

            self.block.each(box, lambda first: self._is_inside(backward, first), emit_block)

    def _is_inside(self, backward: BackwardPass, first: Expr) -> Expr:
        """Whether every window that the block's pattern calls for exists."""
        return TRUE

    @abstractmethod
    def _add_row(self, backward: BackwardPass, totals: list[Total], windows: Six[Expr]) -> None:
        """Add the shares from one row of windows. `windows.w` is the block's first element."""

    def _saved_states(
        self, backward: BackwardPass, window: Six[Expr], spot: WindowSpot, further: list[int]
    ) -> State:
        """For each lane, the saved state of its channel in the window `further[lane]` along w."""
        assert isinstance(spot.skip, int)
        channels = self.layout.channels
        places = [n * channels + (spot.skip + lane) % channels for lane, n in enumerate(further)]
        first = min(places)
        count = min(power_of_two_from(max(places) - first + 1), spot.lanes.width)
        skips = range(first, max(places) + 1, count)
        saved_states = [
            backward.saved_state(WindowSpot(window, Lanes(count), skip)) for skip in skips
        ]
        return take_lanes(saved_states, [place - first for place in places])


@dataclass(frozen=True)
class AlongRows(_InBlocks):
    """For small windows. Blocks start at multiples of the stride, so all have one pattern."""

    phase: int  # The padding before a row, modulo the stride.

    @classmethod
    def choose(cls, workload: Workload) -> "AlongRows | None":
        nest, w, lanes = workload.nest, workload.nest.windows.w, workload.lanes
        layout = RowLayout.of(nest, lanes, dense=True)
        overlap = ceil_div(w.extent, w.stride)
        is_small = w.stride <= LARGEST_FIXED_STRIDE and overlap <= MOST_WINDOWS_OVER_A_ELEMENT
        if layout is None or not nest.configs.w.window or not is_small:
            return None
        if _is_short(w.size, layout, lanes):
            block = PixelBlock.of_row(w.size, layout.channels, lanes)
        else:
            vectors = VECTORS_PER_BLOCK if overlap <= 4 else 1
            block = PixelBlock.of_about(vectors, layout.channels, lanes, multiple=w.stride)
        return cls(layout, block, int(w.before % w.stride))

    def _is_inside(self, backward: BackwardPass, first: Expr) -> Expr:
        w = backward.space.axes.w
        overlap = ceil_div(w.extent.known, w.stride.known)
        last_window = (first + self.block.pixels - 1 + w.before) // w.stride
        return ((first + w.before) // w.stride >= overlap - 1) & (last_window < w.outputs)

    def _add_row(self, backward: BackwardPass, totals: list[Total], windows: Six[Expr]) -> None:
        w = backward.space.axes.w
        stride, extent = w.stride.known, w.extent.known
        # The last window that starts at or before the block's first element.
        nearest = windows._replace(w=(windows.w + w.before) // stride)
        for back in reversed(range(ceil_div(extent, stride))):
            for total in totals:
                elements = [divmod(pixel + self.phase, stride) for pixel in total.spot.pixels]
                further = [window - back for window, _ in elements]
                offsets = (offset + back * stride for _, offset in elements)
                is_tap = [offset < extent and offset % w.config.dilation == 0 for offset in offsets]
                if not any(is_tap):
                    continue
                is_in_window = constant(is_tap, BOOL)
                if not total.spot.is_inside:
                    is_in_window &= _within(further, -nearest.w, w.outputs - nearest.w)
                total.add(self._saved_states(backward, nearest, total.spot, further), is_in_window)


@dataclass(frozen=True)
class AlongSpans(_InBlocks):
    """For any undilated window: each window's share is broadcast over the elements it spans."""

    @classmethod
    def choose(cls, workload: Workload) -> "AlongSpans | None":
        layout = RowLayout.of(workload.nest, workload.lanes, dense=True)
        if layout is None or workload.nest.windows.w.dilation > 1:
            return None
        w, lanes = workload.nest.windows.w, workload.lanes
        if workload.nest.configs.w.kind != "whole":
            # Finding a block's windows takes divisions, so it is about as long as a stride.
            span = min(int(w.stride) * layout.channels // lanes, LONGEST_WHOLE_ROW)
            vectors = power_of_two_within(max(span, 1))
            return cls(layout, PixelBlock.of_about(vectors, layout.channels, lanes))
        if _is_short(w.size, layout, lanes):
            return cls(layout, PixelBlock.of_row(w.size, layout.channels, lanes))
        return cls(layout, PixelBlock.of_about(VECTORS_PER_BLOCK, layout.channels, lanes))

    def _add_row(self, backward: BackwardPass, totals: list[Total], windows: Six[Expr]) -> None:
        w, first = backward.space.axes.w, windows.w
        stop = clamp(first + self.block.pixels, 0, w.size)
        with loop(*w.windows_over(first, stop)) as window:
            taps = w.taps(window)
            for total in totals:
                spot = total.spot
                saved = self._saved_states(
                    backward, windows._replace(w=window), spot, [0] * spot.lanes.width
                )
                start = taps.first - first
                total.add(
                    saved,
                    w.config.kind == "whole" or _within(spot.pixels, start, start + taps.length),
                )


def _is_short(pixels: int, layout: RowLayout, lanes: int) -> bool:
    """Whether a row is one block."""
    return pixels * layout.channels <= LONGEST_WHOLE_ROW * lanes


def _within(numbers: "list[int] | tuple[int, ...]", start: Expr, stop: Expr) -> Expr:
    lanes = constant(numbers, INT32)
    return (lanes >= clamp(start, -FAR, FAR).to(INT32)) & (lanes < clamp(stop, -FAR, FAR).to(INT32))
