"""The schedule for tall windows at large strides, such as narrow adaptive bins.

`Spans` would go down each window with one vector that is partly used, and each step would wait for
the one before. This schedule first reduces whole rows along d and h, several vectors side by side,
into a line in scratch memory. Each window then reduces its span of that line.
"""

from dataclasses import dataclass

from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.pooling.reduction import ForwardSchedule, WindowReduction, Workload
from strida.backends.cpu.pooling.row_layout import PixelBlock
from strida.backends.cpu.pooling.scratch import StateBuffer
from strida.backends.cpu.pooling.spans import Spans
from strida.backends.cpu.pooling.tiles import Box
from strida.backends.cpu.pooling.views import WindowSpot
from strida.core.dims import smaller
from strida.core.rounding import ceil_div
from strida.kernel.lang.control import loop, otherwise, when
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr
from strida.kernel.lib.window.nest import Six, WindowNest
from strida.kernel.lib.window.reducer import State

FEWEST_ROWS = 3
VECTORS_PER_BLOCK = 4
# In vectors. A wider window keeps `Spans` busy, unless its state has several fields.
WIDEST_WINDOW = 2
WIDEST_WINDOW_OF_SEVERAL_FIELDS = 64


@dataclass(frozen=True)
class Columns(ForwardSchedule):
    spans: Spans
    block: PixelBlock  # Of the input.

    @classmethod
    def choose(cls, workload: Workload) -> "Columns | None":
        spans, fields = Spans.choose(workload), len(workload.reducer.fields)
        _, _, d, h, w, _ = workload.nest.windows
        if spans is None or not fields or d.window * h.window < FEWEST_ROWS:
            return None
        pitch, lanes = spans.layout.pitch, workload.lanes
        widest = WIDEST_WINDOW if fields == 1 else WIDEST_WINDOW_OF_SEVERAL_FIELDS
        # Where windows overlap along w, `Spans` would go down each column once for each of them.
        is_wide = w.window * pitch > widest * lanes and w.window < 2 * w.stride
        if is_wide or w.stride > 2 * w.window:
            return None
        vectors = int(smaller(ceil_div(w.size * pitch, lanes), VECTORS_PER_BLOCK))
        return cls(spans, PixelBlock.of_about(vectors, pitch, lanes))

    def steps(self, nest: WindowNest) -> list[int]:
        return self.spans.steps(nest)

    def grain(self, nest: WindowNest) -> Six[int]:
        return self.spans.grain(nest)

    def scratch(self, workload: Workload, tile: Six[int]) -> tuple[int, dict[str, int]]:
        w = workload.nest.windows.w
        pixels = smaller(tile.w * (w.stride + 1) + w.window, w.size)
        # The last block and the last span each reach past the last pixel.
        length = (pixels + self.block.pixels) * self.block.channels + 2 * self.block.lanes
        return StateBuffer.bytes(workload.reducer.fields, length), {"line": length}

    def emit(self, reduction: WindowReduction, box: Box) -> None:
        axis, pitch = reduction.space.axes.w, self.spans.layout.pitch
        line = StateBuffer(
            reduction.scratch, reduction.reducer.fields, reduction.space.size("line")
        )
        first, last = axis.taps(box.start.w).first, axis.taps(box.stop.w - 1)
        stop = last.first + last.length

        def read(pixel: Expr, lanes: Lanes) -> State:
            return line.load(0, (pixel - first) * pitch, lanes.width)

        with box.each_row() as row:
            with loop(first, stop, self.block.pixels) as pixel:
                position, place = row._replace(w=pixel), (pixel - first) * pitch
                with when(self._lanes_left(reduction, pixel) >= self._block_lanes):
                    self._reduce_block(reduction, position, None, line, place)
                with otherwise():
                    left = self._lanes_left(reduction, pixel)
                    self._reduce_block(reduction, position, left, line, place)
            with loop(box.start.w, box.stop.w) as w:
                state = self.spans.reduce_span(reduction, axis.taps(w), read)
                self.spans.write(reduction, row._replace(w=w), state)

    @property
    def _block_lanes(self) -> int:
        return self.block.vectors * self.block.lanes

    def _lanes_left(self, reduction: WindowReduction, pixel: Expr) -> Expr:
        return self.spans.layout.lanes_of(reduction.space.axes.w.size - pixel)

    def _reduce_block(
        self,
        reduction: WindowReduction,
        position: Six[Expr],
        left: Expr | None,
        line: StateBuffer,
        place: Expr,
    ) -> None:
        """Reduce along d and h into the line. `left` counts the row's lanes if it ends early."""
        layout, width, space = self.spans.layout, self.block.lanes, reduction.space
        skips = range(0, self._block_lanes, width)
        spots = [
            WindowSpot(
                position,
                Lanes(width, 0, None if left is None else left - skip),
                skip + layout.origin,
            )
            for skip in skips
        ]
        states = reduction.columns(reduction.row_taps(position), spots)
        for skip, state in zip(skips, states, strict=True):
            pixels = [(skip + lane) // layout.pitch for lane in range(width)]

            def along_w(type: Type, pixels: list[int] = pixels) -> Expr:
                return space.lane_indices(pixels, type) + (position.w * space.weights.w).to(type)

            line.store(place, skip, reduction.reducer.moved(state, along_w))
