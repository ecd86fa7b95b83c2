"""dw of a 3x3 convolution by Winograd's method: a product over the squares for each point.

A chunk transforms its channels of x and dy, a slice of squares at a time, and transforms the
totals back to taps at its end.
"""

from typing import NamedTuple

from strida.backends.cpu.contract import tile, transforms
from strida.backends.cpu.contract.layer import Layer
from strida.backends.cpu.contract.tile import Runs, TileForm
from strida.backends.cpu.contract.weight_gradient.blocks import DY, Block, Blocks
from strida.backends.cpu.contract.winograd import Squares, squares_of
from strida.backends.cpu.target import Target
from strida.core.rounding import round_up
from strida.kernel.axes import Cut
from strida.kernel.calling import Arguments, Launch, lay_out_scratch
from strida.kernel.control import loop
from strida.kernel.memory import Pointer, subnormals_as_zero
from strida.kernel.types import FLOAT32, INT64
from strida.kernel.values import Value, minimum

# The totals and a slice of both transforms should stay in the second cache.
MOST_INPUTS, MOST_SQUARES = 64, 32
SHORTEST_PART = 96


class Form(NamedTuple):
    tile: TileForm
    side: int
    has_partial_inputs: bool
    has_partial_panel: bool


def plan(layer: Layer, side: int) -> tuple[Launch, int]:
    """Also gives the number of parts."""
    form, sizes = TileForm.of(layer.target, FLOAT32, layer.outputs), layer.sizes()[0]
    (batch, down, across), points = squares_of(layer, side), (side + 2) ** 2
    blocks = Blocks.of(layer, form, MOST_INPUTS, batch * down * across, SHORTEST_PART)
    length = Cut.evenly(blocks.depth.piece, MOST_SQUARES, tile.UNROLL).piece
    pitch = round_up(blocks.inputs.piece, form.lanes)
    # With a spare vector, so that the points fall into different sets of the cache.
    planes = {
        "cell plane": length * pitch + form.lanes,
        "gradient plane": length * form.width + form.lanes,
        "total plane": pitch * form.width + form.lanes,
    }
    sizes |= blocks.sizes() | planes | {"down": down, "across": across, "taps": 9}
    sizes |= {"slice": length, "pitch": pitch}
    scratch = lay_out_scratch(
        sizes,
        cells=points * planes["cell plane"] * FLOAT32.bytes,
        gradients=points * planes["gradient plane"] * FLOAT32.bytes,
        totals=points * planes["total plane"] * FLOAT32.bytes,
        taps=9 * pitch * form.width * FLOAT32.bytes,
        zeros=(pitch + form.width) * FLOAT32.bytes,
        offsets=length * INT64.bytes,
        table=(9 * pitch + form.lanes) * INT64.bytes,
    )
    partial = layer.inputs % form.lanes != 0, layer.outputs % form.width != 0
    launch = Launch(generate, Form(form, side, *partial), sizes, blocks.chunks, scratch)
    return launch, blocks.depth.pieces


def generate(target: Target, form: Form, arguments: Arguments, chunk: Value) -> None:
    with subnormals_as_zero():
        _Chunk(target, form, arguments, chunk).emit()


class _Chunk:
    def __init__(self, target: Target, form: Form, arguments: Arguments, chunk: Value) -> None:
        self.form, self.size, self.points = form, arguments.size, (form.side + 2) ** 2
        self.block = Block(target, form.tile, arguments, chunk)
        self.cells, self.gradients, self.totals, self.taps, self.zeros = (
            arguments.room(name, FLOAT32)
            for name in ("cells", "gradients", "totals", "taps", "zeros")
        )
        self.offsets, self.table = (arguments.room(name, INT64) for name in ("offsets", "table"))
        self.squares = Squares(target, arguments, form.side, self.zeros)

    def emit(self) -> None:
        block, size = self.block, self.size
        self.squares.clear_zeros(size("pitch") + self.form.tile.width)
        with loop(0, size("slice")) as square:
            self.offsets[square] = square * size("pitch")
        with loop(0, size("pitch")) as channel:
            self.table[channel] = (self.cells + channel).address.to(INT64)
        with loop(block.first, block.stop, size("slice")) as first:
            count = minimum(block.stop - first, size("slice"))
            with loop(0, count) as square:
                cells = self.cells + square * size("pitch")
                self.squares.transform_cells(
                    first + square, block.x, block.inputs, self.form.has_partial_inputs, cells
                )
                self._transform_gradients(
                    first + square, self.gradients + square * self.form.tile.width
                )
            self._multiply(count, first > block.first)
        self._transform_totals()
        block.store(self.taps, self.table)

    def _transform_gradients(self, square: Value, destination: Pointer) -> None:
        form = self.form
        addresses = self.squares.addresses(square, self.block.dy, DY)
        with loop(0, form.tile.width, form.tile.lanes) as column:
            left = self.block.outputs - column if form.has_partial_panel else None
            dy, place = self.squares.load(addresses, form.side, column, left), destination + column
            for value in transforms.transformed_gradients(dy, form.side):
                place.store(value)
                place += self.size("gradient plane")

    def _multiply(self, count: Value, adds: Value) -> None:
        size, form, inputs = self.size, self.form.tile, self.block.inputs
        with loop(0, self.points) as point, loop(0, inputs, form.rows) as row:
            runs = Runs(self.table + row, 0, 1, point * size("cell plane"), count, self.offsets)
            panel = self.gradients + point * size("gradient plane")
            totals = self.totals + point * size("total plane") + row * form.width
            tile.multiply(form, inputs - row, runs, panel, totals, adds, row // form.rows)

    def _transform_totals(self) -> None:
        lanes, count = self.form.tile.lanes, self.block.inputs * self.form.tile.width
        with loop(0, count, lanes) as start:
            source, products = self.totals + start, []
            for _ in range(self.points):
                products.append(source.load(lanes))
                source += self.size("total plane")
            for tap, value in enumerate(transforms.taps_of(products, self.form.side)):
                (self.taps + tap * count + start).store(value)
