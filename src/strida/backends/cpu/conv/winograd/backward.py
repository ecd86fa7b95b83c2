"""dw of a 3x3 convolution by Winograd's method: a product over the squares for each point.

A chunk transforms its channels of x and dy, a slice of squares at a time, and transforms the
totals back to taps at its end. Taps that this has spoilt are then summed directly.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.conv.layer import Layer
from strida.backends.cpu.conv.weight_gradient.blocks import DY, Block, Blocks
from strida.backends.cpu.conv.winograd import cancellation, transforms
from strida.backends.cpu.conv.winograd.forward import squares_of
from strida.backends.cpu.conv.winograd.repair import Repair
from strida.backends.cpu.conv.winograd.squares import Squares, load_points, store_points
from strida.backends.cpu.gemm import microkernel
from strida.backends.cpu.gemm.microkernel import Runs, TileConfig
from strida.core.rounding import round_up
from strida.kernel.lang.calling import Arguments, Launch, lay_out_scratch
from strida.kernel.lang.control import loop
from strida.kernel.lang.memory import subnormals_as_zero
from strida.kernel.lang.types import FLOAT32, INT64
from strida.kernel.lang.values import Expr, minimum
from strida.kernel.lib.axes import Cut

# The totals and a slice of both transforms should stay in the second cache.
MOST_INPUTS, MOST_SQUARES = 64, 32
# Each block transforms x anew, so it takes several panels where they are narrower than this.
WANTED_OUTPUTS = 64
SHORTEST_PART = 96


class Config(NamedTuple):
    tile: TileConfig
    block: TileConfig  # As wide as all the panels of a block.
    side: int
    has_partial_inputs: bool
    has_partial_panel: bool


def plan(layer: Layer, side: int) -> tuple[Launch, int]:
    """Also gives the number of parts."""
    narrow, sizes = TileConfig.of(layer.target, FLOAT32, layer.outputs), layer.sizes()[0]
    panels = max(min(WANTED_OUTPUTS, layer.outputs) // narrow.width, 1)
    wide = narrow._replace(vectors=narrow.vectors * panels)
    (batch, down, across), points = squares_of(layer, side), (side + 2) ** 2
    blocks = Blocks.of(layer, wide, MOST_INPUTS, batch * down * across, SHORTEST_PART)
    length = Cut.evenly(blocks.depth.piece, MOST_SQUARES, microkernel.UNROLL).piece
    pitch = round_up(blocks.inputs.piece, wide.lanes)
    # With a spare vector, so that the points fall into different sets of the cache.
    planes = {
        "cell plane": length * pitch + wide.lanes,
        "gradient plane": length * wide.width + wide.lanes,
        "total plane": pitch * wide.width + wide.lanes,
    }
    sizes |= blocks.sizes() | planes | {"down": down, "across": across, "taps": 9}
    sizes |= {"slice": length, "pitch": pitch}
    scratch = lay_out_scratch(
        sizes,
        cells=points * planes["cell plane"] * FLOAT32.bytes,
        gradients=points * planes["gradient plane"] * FLOAT32.bytes,
        totals=points * planes["total plane"] * FLOAT32.bytes,
        taps=9 * pitch * wide.width * FLOAT32.bytes,
        zeros=(pitch + wide.width) * FLOAT32.bytes,
        offsets=length * INT64.bytes,
        table=(9 * pitch + wide.lanes) * INT64.bytes,
        cancellation=cancellation.scratch_bytes(pitch, wide.width),
    )
    partial = layer.inputs % narrow.lanes != 0, layer.outputs % narrow.width != 0
    launch = Launch(generate, Config(narrow, wide, side, *partial), sizes, blocks.chunks, scratch)
    return launch, blocks.depth.pieces


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    with subnormals_as_zero():
        _Chunk(target, config, arguments, chunk).emit()


class _Chunk:
    """In a plane of the gradients or of the totals, one panel's rows follow another's."""

    def __init__(self, target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
        self.config, self.size, self.points = config, arguments.size, (config.side + 2) ** 2
        self.block = Block(target, config.block, arguments, chunk)
        self.cells, self.gradients, self.totals, self.taps, self.zeros = (
            arguments.room(name, FLOAT32)
            for name in ("cells", "gradients", "totals", "taps", "zeros")
        )
        self.offsets, self.table = (arguments.room(name, INT64) for name in ("offsets", "table"))
        self.squares = Squares(target, arguments, config.side, self.zeros)
        self.cancellation = cancellation.Cancellation(arguments, config.block, config.side)

    def emit(self) -> None:
        block, size = self.block, self.size
        self.squares.clear_zeros(size("pitch") + self.config.block.width)
        with loop(0, size("slice")) as square:
            self.offsets[square] = square * size("pitch")
        with loop(0, size("pitch")) as channel:
            self.table[channel] = (self.cells + channel).address.to(INT64)
        with loop(block.first, block.stop, size("slice")) as first:
            count = minimum(block.stop - first, size("slice"))
            with loop(0, count) as row:
                self._transform_cells(first + row, row)
                self._transform_gradients(first + row, row)
            self._multiply(count, first > block.first)
        self._transform_totals()
        repair = Repair(block, self.squares, self.taps, self.table, self.config.has_partial_panel)
        repair.emit(self.cancellation)
        block.store(self.taps, self.table)

    @contextmanager
    def _each_vector_of_outputs(self, row: Expr, rows: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Gives its first output, and its place in a plane whose panels have this many rows."""
        _, lanes, *_ = config = self.config.tile
        with (
            loop(0, self.block.outputs, config.width) as panel,
            loop(0, config.width, lanes) as lane,
        ):
            yield panel + lane, panel * rows + row * config.width + lane

    def _transform_cells(self, square: Expr, row: Expr) -> None:
        place = self.cells + row * self.size("pitch")
        with self.squares.each_vector_of_cells(
            square, self.block.x, self.block.inputs, self.config.has_partial_inputs
        ) as (channel, cells):
            points = transforms.transformed_cells(cells, self.config.side)
            store_points(points, place + channel, self.size("cell plane"))
            self.cancellation.observe_cells(channel, points)

    def _transform_gradients(self, square: Expr, row: Expr) -> None:
        config, addresses = self.config, self.squares.addresses(square, self.block.dy, DY)
        with self._each_vector_of_outputs(row, self.size("slice")) as (column, offset):
            left = self.block.outputs - column if config.has_partial_panel else None
            dy = self.squares.load(addresses, config.side, column, left)
            points = transforms.transformed_gradients(dy, config.side)
            store_points(points, self.gradients + offset, self.size("gradient plane"))
            self.cancellation.observe_gradients(column, points)

    def _multiply(self, count: Expr, adds: Expr) -> None:
        size, config, inputs = self.size, self.config.tile, self.block.inputs
        with loop(0, self.points) as point, loop(0, self.block.outputs, config.width) as column:
            panel = self.gradients + point * size("gradient plane") + column * size("slice")
            first = self.totals + point * size("total plane") + column * size("pitch")
            with loop(0, inputs, config.rows) as row:
                runs = Runs(self.table + row, 0, 1, point * size("cell plane"), count, self.offsets)
                totals = first + row * config.width
                microkernel.multiply(
                    config, inputs - row, runs, panel, totals, adds, row // config.rows
                )

    def _transform_totals(self) -> None:
        size, inputs, (_, lanes, *_) = self.size, self.block.inputs, self.config.tile
        with (
            loop(0, inputs) as channel,
            self._each_vector_of_outputs(channel, size("pitch")) as (column, offset),
        ):
            totals = load_points(self.points, self.totals + offset, size("total plane"), lanes)
            taps = transforms.taps_of(totals, self.config.side)
            self.cancellation.observe_taps(channel, column, totals, taps)
            for n, value in enumerate(taps):
                (self.taps + (n * inputs + channel) * self.config.block.width + column).store(value)
