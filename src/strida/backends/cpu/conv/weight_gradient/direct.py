"""dw as an indirect GEMM: M is taps x inputs, N the outputs, and K the pixels.

A slice of dy is packed as panels. x is read in place, through a list of offsets. With padding
each tap has a list of its own, in which a pixel of the padding leads to zeros.
"""

from typing import NamedTuple

from strida.backends.cpu.codegen import vectors
from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.conv.layer import SPATIAL, Layer
from strida.backends.cpu.conv.origins import (
    LINES,
    TABLE_LANES,
    WindowOrigins,
    distance,
    each_pixel,
    pixel_sizes,
)
from strida.backends.cpu.conv.weight_gradient.blocks import DY, Block, Blocks, X
from strida.backends.cpu.gemm import microkernel
from strida.backends.cpu.gemm.microkernel import IndirectRows, MicroTile
from strida.core.rounding import ceil_div
from strida.kernel.lang.calling import Arguments, Launch, lay_out_scratch
from strida.kernel.lang.control import loop
from strida.kernel.lang.memory import Pointer, subnormals_as_zero
from strida.kernel.lang.types import INT64
from strida.kernel.lang.values import Expr, constant, minimum
from strida.kernel.lib.axes import Cut

FEWEST_CHANNELS_FOR_A_TAP = 16
MOST_ROWS = 640  # Their totals stay in the L2 cache.
# In pixels. Those of x may share a few sets of the L1 cache, and longer slices were slower.
LONGEST_SLICE = 64
SHORTEST_PART = 256
# A block takes several panels, so that it reads long runs of dy, and x is read less often.
MOST_OUTPUTS = 128


class Config(NamedTuple):
    tile: MicroTile
    is_clipped: bool


def needs_padded_x(layer: Layer) -> bool:
    is_wide = layer.inputs >= FEWEST_CHANNELS_FOR_A_TAP and layer.arrays[X].strides[1] == 1
    return layer.is_clipped and not is_wide


def plan(layer: Layer) -> tuple[Launch, int]:
    """Also gives the number of parts."""
    tile, sizes = MicroTile.of(layer.target, layer.element_type, layer.outputs), layer.sizes()[0]
    panels = Cut.evenly(ceil_div(layer.outputs, tile.nr), max(MOST_OUTPUTS // tile.nr, 1)).piece
    widest = max(MOST_ROWS // layer.taps, tile.lanes)
    blocks = Blocks.of(layer, tile, panels * tile.nr, widest, layer.pixels, SHORTEST_PART)
    length = Cut.evenly(blocks.depth.piece, LONGEST_SLICE, microkernel.UNROLL).piece
    rows = blocks.inputs.piece * layer.taps + tile.lanes + 1
    sizes |= (
        blocks.sizes() | pixel_sizes(layer) | {"taps": layer.taps, "slice": length, "rows": rows}
    )
    line, pitch = tile.nr * layer.element_type.bytes, length + TABLE_LANES
    scratch = lay_out_scratch(
        sizes,
        panels=panels * length * line,
        totals=panels * rows * line,
        zeros=blocks.inputs.piece * layer.element_type.bytes,
        indirection=rows * INT64.bytes,
        origins=LINES * pitch * INT64.bytes,
        offsets=pitch * INT64.bytes,
    )
    return Launch(
        generate, Config(tile, layer.is_clipped), sizes, blocks.chunks, scratch
    ), blocks.depth.pieces


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    with subnormals_as_zero():
        _DirectWeightGradient(target, config, arguments, chunk).emit()


class _DirectWeightGradient:
    def __init__(self, target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
        self.target, self.config, self.arguments, self.size = (
            target,
            config,
            arguments,
            arguments.size,
        )
        self.block, room = Block(target, config.tile, arguments, chunk), arguments.room
        self.panels, self.totals, self.zeros = (
            room(name, config.tile.element_type) for name in ("panels", "totals", "zeros")
        )
        self.indirection, self.offsets = room("indirection", INT64), room("offsets", INT64)
        pitch = self.size("slice") + TABLE_LANES
        self.origins = WindowOrigins(arguments, room("origins", INT64), pitch, config.is_clipped)

    def emit(self) -> None:
        block, size = self.block, self.size
        self._fill_indirection()
        with loop(block.first, block.stop, size("slice")) as first:
            count, accumulates = minimum(block.stop - first, size("slice")), first > block.first
            self._take_pixels(first, count)
            if not self.config.is_clipped:
                rows = size("taps") * block.inputs
                self._gemm(constant(0), rows, self.origins.table, count, accumulates)
            else:
                with loop(0, size("taps")) as tap:
                    self._list_offsets(tap, count)
                    self._gemm(tap * block.inputs, block.inputs, self.offsets, count, accumulates)
        with loop(0, block.outputs, self.config.tile.nr) as column:
            totals = self.totals + column * size("rows")
            block.store(totals, self.indirection, column, self.config.tile.nr)

    def _steps(self, tap: Expr) -> tuple[list[Expr], Expr]:
        """From a window's origin to a tap: along each axis, and in memory."""
        rest, w = self.arguments.divided(tap, "w.window")
        taps = zip((*self.arguments.divided(rest, "h.window"), w), SPATIAL, strict=True)
        steps = [n * self.size(f"{axis}.dilation") for n, axis in taps]
        return steps, distance(self.arguments, X, steps)

    def _fill_indirection(self) -> None:
        block, size = self.block, self.size
        with loop(0, size("taps")) as tap:
            start = block.x if self.config.is_clipped else block.x + self._steps(tap)[1]
            with loop(0, block.inputs) as channel:
                row = start + channel * size(f"inner stride {X}")
                self.indirection[tap * block.inputs + channel] = row.address.to(INT64)
        with loop(0, block.inputs if self.config.is_clipped else 0) as channel:
            self.zeros[channel] = 0
        # The micro-kernel may read one row more.
        self.indirection[size("taps") * block.inputs] = self.indirection[0]

    def _take_pixels(self, first: Expr, count: Expr) -> None:
        size, tile = self.size, self.config.tile
        with each_pixel(self.arguments, first, count) as (entry, image, pixel):
            self.origins.table[entry] = self.origins.locate(entry, image, pixel)
            dy = (
                self.block.dy + image * size(f"n stride {DY}") + distance(self.arguments, DY, pixel)
            )
            with loop(0, self.block.outputs, tile.nr) as column:
                row = self.panels + column * size("slice") + entry * tile.nr
                for n in range(0, tile.nr, tile.lanes):
                    lanes = Lanes(tile.lanes, 0, self.block.outputs - column - n)
                    vector = vectors.load_exactly(self.target, dy + column + n, constant(1), lanes)
                    (row + n).store(vector)

    def _list_offsets(self, tap: Expr, count: Expr) -> None:
        steps, offset = self._steps(tap)
        gap = self.zeros.address.to(INT64) - self.block.x.address.to(INT64)
        to_zeros = gap >> (self.config.tile.element_type.bytes.bit_length() - 1)
        with loop(0, count, TABLE_LANES) as entry:
            (self.offsets + entry).store(self.origins.of_tap(entry, steps, offset, to_zeros))

    def _gemm(
        self, first: Expr, rows: Expr, offsets: Pointer, count: Expr, accumulates: Expr
    ) -> None:
        tile = self.config.tile
        with loop(0, self.block.outputs, tile.nr) as column:
            panel = self.panels + column * self.size("slice")
            totals = self.totals + column * self.size("rows")
            # An odd last row brings the next tap's first with it, whose total must be kept.
            beyond = totals + (first + rows) * tile.nr
            kept = beyond.load(tile.nr)
            with loop(first, first + rows, tile.mr) as row:
                rows_of_a = IndirectRows(self.indirection + row, 0, 1, 0, count, offsets)
                left, place = first + rows - row, totals + row * tile.nr
                microkernel.call(tile, left, rows_of_a, panel, place, accumulates, constant(0))
            beyond.store(kept)
