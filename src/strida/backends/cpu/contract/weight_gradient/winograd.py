"""dw of a 3x3 convolution by Winograd's method: a product over the squares for each point.

A chunk transforms its channels of x and dy, a slice of squares at a time, and transforms the
totals back to taps at its end. Taps that this has spoilt are then summed directly.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from strida.backends.cpu.contract import tile, transforms
from strida.backends.cpu.contract.layer import Layer
from strida.backends.cpu.contract.squares import Squares, load_points, store_points
from strida.backends.cpu.contract.tile import Runs, TileForm
from strida.backends.cpu.contract.weight_gradient import cancellation
from strida.backends.cpu.contract.weight_gradient.blocks import DY, Block, Blocks
from strida.backends.cpu.contract.weight_gradient.repair import Repair
from strida.backends.cpu.contract.winograd import squares_of
from strida.backends.cpu.target import Target
from strida.core.rounding import round_up
from strida.kernel.axes import Cut
from strida.kernel.calling import Arguments, Launch, lay_out_scratch
from strida.kernel.control import loop
from strida.kernel.memory import subnormals_as_zero
from strida.kernel.types import FLOAT32, INT64
from strida.kernel.values import Value, minimum

# The totals and a slice of both transforms should stay in the second cache.
MOST_INPUTS, MOST_SQUARES = 64, 32
# Each block transforms x anew, so it takes several panels where they are narrower than this.
WANTED_OUTPUTS = 64
SHORTEST_PART = 96


class Form(NamedTuple):
    tile: TileForm
    block: TileForm  # As wide as all the panels of a block.
    side: int
    has_partial_inputs: bool
    has_partial_panel: bool


def plan(layer: Layer, side: int) -> tuple[Launch, int]:
    """Also gives the number of parts."""
    narrow, sizes = TileForm.of(layer.target, FLOAT32, layer.outputs), layer.sizes()[0]
    panels = max(min(WANTED_OUTPUTS, layer.outputs) // narrow.width, 1)
    wide = narrow._replace(vectors=narrow.vectors * panels)
    (batch, down, across), points = squares_of(layer, side), (side + 2) ** 2
    blocks = Blocks.of(layer, wide, MOST_INPUTS, batch * down * across, SHORTEST_PART)
    length = Cut.evenly(blocks.depth.piece, MOST_SQUARES, tile.UNROLL).piece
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
    launch = Launch(generate, Form(narrow, wide, side, *partial), sizes, blocks.chunks, scratch)
    return launch, blocks.depth.pieces


def generate(target: Target, form: Form, arguments: Arguments, chunk: Value) -> None:
    with subnormals_as_zero():
        _Chunk(target, form, arguments, chunk).emit()


class _Chunk:
    """In a plane of the gradients or of the totals, one panel's rows follow another's."""

    def __init__(self, target: Target, form: Form, arguments: Arguments, chunk: Value) -> None:
        self.form, self.size, self.points = form, arguments.size, (form.side + 2) ** 2
        self.block = Block(target, form.block, arguments, chunk)
        self.cells, self.gradients, self.totals, self.taps, self.zeros = (
            arguments.room(name, FLOAT32)
            for name in ("cells", "gradients", "totals", "taps", "zeros")
        )
        self.offsets, self.table = (arguments.room(name, INT64) for name in ("offsets", "table"))
        self.squares = Squares(target, arguments, form.side, self.zeros)
        self.cancellation = cancellation.Cancellation(arguments, form.block, form.side)

    def emit(self) -> None:
        block, size = self.block, self.size
        self.squares.clear_zeros(size("pitch") + self.form.block.width)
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
        repair = Repair(block, self.squares, self.taps, self.table, self.form.has_partial_panel)
        repair.emit(self.cancellation)
        block.store(self.taps, self.table)

    @contextmanager
    def _each_vector_of_outputs(self, row: Value, rows: Value) -> Iterator[tuple[Value, Value]]:
        """Gives its first output, and its place in a plane whose panels have this many rows."""
        _, lanes, *_ = form = self.form.tile
        with loop(0, self.block.outputs, form.width) as panel, loop(0, form.width, lanes) as lane:
            yield panel + lane, panel * rows + row * form.width + lane

    def _transform_cells(self, square: Value, row: Value) -> None:
        place = self.cells + row * self.size("pitch")
        with self.squares.each_vector_of_cells(
            square, self.block.x, self.block.inputs, self.form.has_partial_inputs
        ) as (channel, cells):
            points = transforms.transformed_cells(cells, self.form.side)
            store_points(points, place + channel, self.size("cell plane"))
            self.cancellation.observe_cells(channel, points)

    def _transform_gradients(self, square: Value, row: Value) -> None:
        form, addresses = self.form, self.squares.addresses(square, self.block.dy, DY)
        with self._each_vector_of_outputs(row, self.size("slice")) as (column, offset):
            left = self.block.outputs - column if form.has_partial_panel else None
            dy = self.squares.load(addresses, form.side, column, left)
            points = transforms.transformed_gradients(dy, form.side)
            store_points(points, self.gradients + offset, self.size("gradient plane"))
            self.cancellation.observe_gradients(column, points)

    def _multiply(self, count: Value, adds: Value) -> None:
        size, form, inputs = self.size, self.form.tile, self.block.inputs
        with loop(0, self.points) as point, loop(0, self.block.outputs, form.width) as column:
            panel = self.gradients + point * size("gradient plane") + column * size("slice")
            first = self.totals + point * size("total plane") + column * size("pitch")
            with loop(0, inputs, form.rows) as row:
                runs = Runs(self.table + row, 0, 1, point * size("cell plane"), count, self.offsets)
                totals = first + row * form.width
                tile.multiply(form, inputs - row, runs, panel, totals, adds, row // form.rows)

    def _transform_totals(self) -> None:
        size, inputs, (_, lanes, *_) = self.size, self.block.inputs, self.form.tile
        with (
            loop(0, inputs) as channel,
            self._each_vector_of_outputs(channel, size("pitch")) as (column, offset),
        ):
            totals = load_points(self.points, self.totals + offset, size("total plane"), lanes)
            taps = transforms.taps_of(totals, self.form.side)
            self.cancellation.observe_taps(channel, column, totals, taps)
            for n, value in enumerate(taps):
                (self.taps + (n * inputs + channel) * self.form.block.width + column).store(value)
