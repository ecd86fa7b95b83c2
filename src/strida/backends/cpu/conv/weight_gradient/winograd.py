"""dw of a 3x3 convolution by Winograd's method: one GEMM for each point, with the squares as K.

A chunk transforms its channels of x and dy, a slice of squares at a time, and transforms the
totals back to taps at its end. Taps that this has spoilt are then summed directly. In a volume,
each layer of the window has chunks of its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.conv.layer import Layer
from strida.backends.cpu.conv.weight_gradient import cancellation
from strida.backends.cpu.conv.weight_gradient.blocks import DY, Block, Blocks
from strida.backends.cpu.conv.weight_gradient.repair import Repair
from strida.backends.cpu.conv.winograd import transforms
from strida.backends.cpu.conv.winograd.forward import squares_of
from strida.backends.cpu.conv.winograd.squares import Squares, load_points, store_points
from strida.backends.cpu.gemm import microkernel
from strida.backends.cpu.gemm.microkernel import IndirectRows, MicroTile
from strida.core.rounding import round_up
from strida.kernel.lang.calling import Arguments, Launch, lay_out_scratch
from strida.kernel.lang.control import loop
from strida.kernel.lang.memory import subnormals_as_zero
from strida.kernel.lang.types import FLOAT32, INT64
from strida.kernel.lang.values import Expr, minimum
from strida.kernel.lib.axes import Cut

# The totals and a slice of both transforms should stay in the L2 cache.
MOST_INPUTS, MOST_SQUARES = 64, 32
# Each block transforms x anew, so it takes several panels where they are narrower than this.
WANTED_OUTPUTS = 64
SHORTEST_PART = 96


class Config(NamedTuple):
    tile: MicroTile
    block: MicroTile  # As wide as all the panels of a block.
    side: int
    has_partial_inputs: bool
    has_partial_panel: bool


def plan(layer: Layer, side: int) -> tuple[Launch, int]:
    """Also gives the number of parts."""
    narrow, sizes = MicroTile.of(layer.target, FLOAT32, layer.outputs), layer.sizes()[0]
    panels = max(min(WANTED_OUTPUTS, layer.outputs) // narrow.nr, 1)
    wide = narrow._replace(vectors=narrow.vectors * panels)
    (count, down, across), points = squares_of(layer, side), (side + 2) ** 2
    squares, layers = count * down * across, layer.windows[0].window
    blocks = Blocks.of(layer, wide, wide.nr, MOST_INPUTS, squares, SHORTEST_PART, layers)
    length = Cut.evenly(blocks.depth.piece, MOST_SQUARES, microkernel.UNROLL).piece
    pitch = round_up(blocks.inputs.piece, wide.lanes)
    # With a spare vector, so that the points fall into different sets of the cache.
    planes = {
        "patch plane": length * pitch + wide.lanes,
        "gradient plane": length * wide.nr + wide.lanes,
        "total plane": pitch * wide.nr + wide.lanes,
    }
    sizes |= blocks.sizes() | planes | {"down": down, "across": across, "taps": 9}
    sizes |= {"slice": length, "pitch": pitch}
    scratch = lay_out_scratch(
        sizes,
        patches=points * planes["patch plane"] * FLOAT32.bytes,
        gradients=points * planes["gradient plane"] * FLOAT32.bytes,
        totals=points * planes["total plane"] * FLOAT32.bytes,
        taps=9 * pitch * wide.nr * FLOAT32.bytes,
        zeros=(pitch + wide.nr) * FLOAT32.bytes,
        offsets=length * INT64.bytes,
        indirection=(9 * pitch + wide.lanes) * INT64.bytes,
        cancellation=cancellation.scratch_bytes(pitch, wide.nr),
    )
    partial = layer.inputs % narrow.lanes != 0, layer.outputs % narrow.nr != 0
    launch = Launch(generate, Config(narrow, wide, side, *partial), sizes, blocks.chunks, scratch)
    return launch, blocks.depth.pieces


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    with subnormals_as_zero():
        _WinogradWeightGradient(target, config, arguments, chunk).emit()


class _WinogradWeightGradient:
    """In a plane of the gradients or of the totals, one panel's rows follow another's."""

    def __init__(self, target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
        self.config, self.size, self.points = config, arguments.size, (config.side + 2) ** 2
        self.block = Block(target, config.block, arguments, chunk)
        self.patches, self.gradients, self.totals, self.taps, self.zeros = (
            arguments.room(name, FLOAT32)
            for name in ("patches", "gradients", "totals", "taps", "zeros")
        )
        self.offsets, self.indirection = (
            arguments.room(name, INT64) for name in ("offsets", "indirection")
        )
        self.squares = Squares(target, arguments, config.side, self.zeros)
        self.cancellation = cancellation.Cancellation(arguments, config.block, config.side)

    def emit(self) -> None:
        block, size = self.block, self.size
        self.squares.clear_zeros(size("pitch") + self.config.block.nr)
        with loop(0, size("slice")) as square:
            self.offsets[square] = square * size("pitch")
        with loop(0, size("pitch")) as channel:
            self.indirection[channel] = (self.patches + channel).address.to(INT64)
        with loop(block.first, block.stop, size("slice")) as first:
            count = minimum(block.stop - first, size("slice"))
            with loop(0, count) as row:
                self._transform_patch(first + row, row)
                self._transform_gradients(first + row, row)
            self._gemm(count, first > block.first)
        self._transform_totals()
        repair = Repair(
            block, self.squares, self.taps, self.indirection, self.config.has_partial_panel
        )
        repair.emit(self.cancellation)
        block.store(self.taps, self.indirection, 0, self.config.block.nr)

    @contextmanager
    def _each_vector_of_outputs(self, row: Expr, rows: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Gives its first output, and its place in a plane whose panels have this many rows."""
        tile, lanes = self.config.tile, self.config.tile.lanes
        with (
            loop(0, self.block.outputs, tile.nr) as panel,
            loop(0, tile.nr, lanes) as lane,
        ):
            yield panel + lane, panel * rows + row * tile.nr + lane

    def _transform_patch(self, square: Expr, row: Expr) -> None:
        place = self.patches + row * self.size("pitch")
        with self.squares.each_vector_of_patch(
            square,
            self.block.layer,
            self.block.x,
            self.block.inputs,
            self.config.has_partial_inputs,
        ) as (channel, patch):
            points = transforms.transformed_patch(patch, self.config.side)
            store_points(points, place + channel, self.size("patch plane"))
            self.cancellation.observe_patch(channel, points)
        self.cancellation.finish_square()

    def _transform_gradients(self, square: Expr, row: Expr) -> None:
        config, addresses = self.config, self.squares.addresses(square, self.block.dy, DY)
        with self._each_vector_of_outputs(row, self.size("slice")) as (column, offset):
            left = self.block.outputs - column if config.has_partial_panel else None
            dy = self.squares.load(addresses, config.side, column, left)
            points = transforms.transformed_gradients(dy, config.side)
            store_points(points, self.gradients + offset, self.size("gradient plane"))
            self.cancellation.observe_gradients(column, points)

    def _gemm(self, count: Expr, accumulates: Expr) -> None:
        size, tile, inputs = self.size, self.config.tile, self.block.inputs
        with loop(0, self.points) as point, loop(0, self.block.outputs, tile.nr) as column:
            panel = self.gradients + point * size("gradient plane") + column * size("slice")
            first = self.totals + point * size("total plane") + column * size("pitch")
            with loop(0, inputs, tile.mr) as row:
                rows_of_a = IndirectRows(
                    self.indirection + row, 0, 1, point * size("patch plane"), count, self.offsets
                )
                totals = first + row * tile.nr
                microkernel.call(
                    tile, inputs - row, rows_of_a, panel, totals, accumulates, row // tile.mr
                )

    def _transform_totals(self) -> None:
        size, inputs, lanes = self.size, self.block.inputs, self.config.tile.lanes
        with (
            loop(0, inputs) as channel,
            self._each_vector_of_outputs(channel, size("pitch")) as (column, offset),
        ):
            totals = load_points(self.points, self.totals + offset, size("total plane"), lanes)
            taps = transforms.taps_of(totals, self.config.side)
            self.cancellation.observe_taps(channel, column, totals, taps)
            for n, value in enumerate(taps):
                (self.taps + (n * inputs + channel) * self.config.block.nr + column).store(value)
