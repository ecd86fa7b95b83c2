"""dw as a product whose rows are taps and inputs, and whose shared axis is the pixels.

A slice of dy is packed as the panel. x is read in place, through a list of offsets. With padding
each tap has a list of its own, in which a padded cell leads to zeros.
"""

from typing import NamedTuple

from strida.backends.cpu.codegen import vectors
from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.conv.corners import (
    LINES,
    TABLE_LANES,
    Corners,
    distance,
    each_pixel,
    pixel_sizes,
)
from strida.backends.cpu.conv.layer import SPATIAL, Layer
from strida.backends.cpu.conv.weight_gradient.blocks import DY, Block, Blocks, X
from strida.backends.cpu.gemm import microkernel
from strida.backends.cpu.gemm.microkernel import Runs, TileConfig
from strida.kernel.lang.calling import Arguments, Launch, lay_out_scratch
from strida.kernel.lang.control import loop
from strida.kernel.lang.memory import Pointer, subnormals_as_zero
from strida.kernel.lang.types import INT64
from strida.kernel.lang.values import Expr, constant, minimum
from strida.kernel.lib.axes import Cut

FEWEST_CHANNELS_FOR_A_TAP = 16
MOST_ROWS = 640  # Their totals stay in the second cache.
SLICE_BYTES = 24 * 2**10
SHORTEST_PART = 256


class Config(NamedTuple):
    tile: TileConfig
    is_clipped: bool


def needs_padded_x(layer: Layer) -> bool:
    is_wide = layer.inputs >= FEWEST_CHANNELS_FOR_A_TAP and layer.arrays[X].strides[1] == 1
    return layer.is_clipped and not is_wide


def plan(layer: Layer) -> tuple[Launch, int]:
    """Also gives the number of parts."""
    config, sizes = TileConfig.of(layer.target, layer.element, layer.outputs), layer.sizes()[0]
    blocks = Blocks.of(
        layer, config, max(MOST_ROWS // layer.taps, config.lanes), layer.pixels, SHORTEST_PART
    )
    length = Cut.evenly(
        blocks.depth.piece, SLICE_BYTES // (config.width * layer.element.bytes), microkernel.UNROLL
    ).piece
    rows = blocks.inputs.piece * layer.taps + config.lanes + 1
    sizes |= blocks.sizes() | pixel_sizes(layer) | {"taps": layer.taps, "slice": length}
    line, pitch = config.width * layer.element.bytes, length + TABLE_LANES
    scratch = lay_out_scratch(
        sizes,
        panel=length * line,
        totals=rows * line,
        zeros=blocks.inputs.piece * layer.element.bytes,
        table=rows * INT64.bytes,
        corners=LINES * pitch * INT64.bytes,
        offsets=pitch * INT64.bytes,
    )
    return Launch(
        generate, Config(config, layer.is_clipped), sizes, blocks.chunks, scratch
    ), blocks.depth.pieces


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    with subnormals_as_zero():
        _Chunk(target, config, arguments, chunk).emit()


class _Chunk:
    def __init__(self, target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
        self.target, self.config, self.arguments, self.size = (
            target,
            config,
            arguments,
            arguments.size,
        )
        self.block, room = Block(target, config.tile, arguments, chunk), arguments.room
        self.panel, self.totals, self.zeros = (
            room(name, config.tile.element) for name in ("panel", "totals", "zeros")
        )
        self.table, self.offsets = room("table", INT64), room("offsets", INT64)
        pitch = self.size("slice") + TABLE_LANES
        self.corners = Corners(arguments, room("corners", INT64), pitch, config.is_clipped)

    def emit(self) -> None:
        block, size = self.block, self.size
        self._list_rows()
        with loop(block.first, block.stop, size("slice")) as first:
            count, adds = minimum(block.stop - first, size("slice")), first > block.first
            self._take_pixels(first, count)
            if not self.config.is_clipped:
                rows = size("taps") * block.inputs
                self._multiply(constant(0), rows, self.corners.table, count, adds)
            else:
                with loop(0, size("taps")) as tap:
                    self._list_offsets(tap, count)
                    self._multiply(tap * block.inputs, block.inputs, self.offsets, count, adds)
        block.store(self.totals, self.table)

    def _steps(self, tap: Expr) -> tuple[list[Expr], Expr]:
        """From a window's corner to a tap: along each axis, and in memory."""
        rest, w = self.arguments.divided(tap, "w.window")
        taps = zip((*self.arguments.divided(rest, "h.window"), w), SPATIAL, strict=True)
        steps = [n * self.size(f"{axis}.dilation") for n, axis in taps]
        return steps, distance(self.arguments, X, steps)

    def _list_rows(self) -> None:
        block, size = self.block, self.size
        with loop(0, size("taps")) as tap:
            start = block.x if self.config.is_clipped else block.x + self._steps(tap)[1]
            with loop(0, block.inputs) as channel:
                row = start + channel * size(f"inner stride {X}")
                self.table[tap * block.inputs + channel] = row.address.to(INT64)
        with loop(0, block.inputs if self.config.is_clipped else 0) as channel:
            self.zeros[channel] = 0
        self.table[size("taps") * block.inputs] = self.table[0]  # A tile may take one row too many.

    def _take_pixels(self, first: Expr, count: Expr) -> None:
        size, config = self.size, self.config.tile
        with each_pixel(self.arguments, first, count) as (entry, image, cell):
            self.corners.table[entry] = self.corners.locate(entry, image, cell)
            dy = self.block.dy + image * size(f"n stride {DY}") + distance(self.arguments, DY, cell)
            for n in range(0, config.width, config.lanes):
                lanes = Lanes(config.lanes, 0, self.block.outputs - n)
                vector = vectors.load_exactly(self.target, dy + n, constant(1), lanes)
                (self.panel + entry * config.width + n).store(vector)

    def _list_offsets(self, tap: Expr, count: Expr) -> None:
        steps, offset = self._steps(tap)
        gap = self.zeros.address.to(INT64) - self.block.x.address.to(INT64)
        to_zeros = gap >> (self.config.tile.element.bytes.bit_length() - 1)
        with loop(0, count, TABLE_LANES) as entry:
            (self.offsets + entry).store(self.corners.of_tap(entry, steps, offset, to_zeros))

    def _multiply(self, first: Expr, rows: Expr, offsets: Pointer, count: Expr, adds: Expr) -> None:
        config = self.config.tile
        # An odd last row brings the next tap's first with it, whose total must be kept.
        beyond = self.totals + (first + rows) * config.width
        kept = beyond.load(config.width)
        with loop(first, first + rows, config.rows) as row:
            runs, totals = (
                Runs(self.table + row, 0, 1, 0, count, offsets),
                self.totals + row * config.width,
            )
            microkernel.multiply(
                config, first + rows - row, runs, self.panel, totals, adds, constant(0)
            )
        beyond.store(kept)
