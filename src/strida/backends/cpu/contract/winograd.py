"""3x3 convolution in up to a quarter of the products. `transforms.py` has the mathematics.

A chunk has some *squares* of results and some panels. It transforms the squares' cells once, and
for each panel takes one matrix product for each *point* of the transform.
"""

from typing import NamedTuple

from strida.backends.cpu import vectors
from strida.backends.cpu.contract import packing, tile, transforms
from strida.backends.cpu.contract.epilogue import Epilogue, EpilogueForm
from strida.backends.cpu.contract.layer import Layer
from strida.backends.cpu.contract.tile import Runs, TileForm
from strida.backends.cpu.target import Target, usable_cores
from strida.backends.cpu.vectors import Lanes
from strida.core.rounding import ceil_div
from strida.kernel.axes import Cut, Position, take_piece
from strida.kernel.calling import Arguments, Launch
from strida.kernel.control import loop
from strida.kernel.memory import Pointer, local_array, subnormals_as_zero
from strida.kernel.types import ADDRESS, FLOAT32, INT64, UINT64
from strida.kernel.values import Value, constant, minimum, where

SIDES = (2, 4)
FEWEST_CHANNELS = 8
# A chunk's transformed cells should stay in the second cache. But weights that do not fit there
# are read once for each chunk, so it takes at least a number of squares.
CACHED_CELL_BYTES = 256 * 2**10
CACHED_WEIGHT_BYTES, MOST_REREAD_BYTES = 640 * 2**10, 4 * 2**20
FEWEST_SQUARES, FEWEST_SQUARES_FOR_LARGE_WEIGHTS, MOST_SQUARES = 12, 54, 96
TABLE_LANES = 8


class Form(NamedTuple):
    tile: TileForm
    epilogue: EpilogueForm
    side: int
    has_partial_vector: bool  # At the end of the input channels.


def applies(layer: Layer) -> bool:
    d, *plane = layer.windows
    is_plain = all((each.window, each.stride, each.dilation) == (3, 1, 1) for each in plane)
    is_flat = (d.size, d.window, d.outputs) == (1, 1, 1) and not d.before
    is_wide = min(layer.inputs, layer.outputs) >= FEWEST_CHANNELS
    return is_plain and is_flat and is_wide and layer.groups == 1 and layer.element == FLOAT32


def squares_of(layer: Layer, side: int) -> tuple[int, int, int]:
    _, h, w = layer.windows
    return layer.batch, ceil_div(h.outputs, side), ceil_div(w.outputs, side)


def plan(layer: Layer, side: int) -> list[Launch]:
    form, (sizes, epilogue) = TileForm.of(layer.target, FLOAT32, layer.outputs), layer.sizes()
    (batch, down, across), points = squares_of(layer, side), (side + 2) ** 2
    pitch = ceil_div(layer.inputs, layer.lanes) * layer.lanes
    weight_bytes = points * layer.inputs * layer.outputs * 4
    fewest = (
        FEWEST_SQUARES_FOR_LARGE_WEIGHTS if weight_bytes > CACHED_WEIGHT_BYTES else FEWEST_SQUARES
    )
    most = min(max(CACHED_CELL_BYTES // (points * pitch * 4), fewest), MOST_SQUARES)
    squares, panels = _chunks(
        batch * down * across, most, ceil_div(layer.outputs, form.width), weight_bytes
    )
    # With a spare vector, so that the points of one square fall into different sets of the cache.
    planes = [squares.piece * length + layer.lanes for length in (pitch, form.width)]
    sizes |= squares.sizes("squares") | panels.sizes("panels") | {"down": down, "across": across}
    sizes["slice"] = Cut.evenly(
        layer.inputs, tile.SLICE_BYTES // (form.width * 4), tile.UNROLL
    ).piece
    sizes |= {"pitch": pitch, "cell plane": planes[0], "product plane": planes[1]}
    launch = Launch(
        generate,
        Form(form, epilogue, side, pitch != layer.inputs),
        sizes,
        squares.pieces * panels.pieces,
        (points * sum(planes) + pitch + side * side * form.width) * 4 + (squares.piece + 1) * 8,
    )
    return [packing.plan(layer.arrays[1], 1, form.width, side), launch]


def _chunks(squares: int, most: int, panels: int, weight_bytes: int) -> tuple[Cut, Cut]:
    """Chunks are large, so their number should suit the cores. No result depends on it.

    Cores that share out the panels each transform all the cells, so that is the second choice.
    """
    cores, pieces = usable_cores(), ceil_div(squares, most)
    if pieces > 1 or weight_bytes <= MOST_REREAD_BYTES:
        pieces = max(min(ceil_div(pieces, cores) * cores, squares // FEWEST_SQUARES), pieces)
    parts = ceil_div(cores, pieces)
    return Cut.evenly(squares, ceil_div(squares, pieces)), Cut.evenly(
        panels, ceil_div(panels, parts)
    )


def generate(target: Target, form: Form, arguments: Arguments, chunk: Value) -> None:
    with subnormals_as_zero():
        _Chunk(target, form, arguments, chunk).emit()


class Squares:
    """Finds and loads the cells of a square. Those in the padding are read from `zeros`."""

    def __init__(self, target: Target, arguments: Arguments, side: int, zeros: Pointer) -> None:
        self.target, self.arguments, self.side, self.zeros = target, arguments, side, zeros
        self.lanes = target.vector_bits // FLOAT32.bits

    def clear_zeros(self, count: Value) -> None:
        with loop(0, count, self.lanes) as n:
            (self.zeros + n).store(constant(0, FLOAT32.vector(self.lanes)))

    def corner(self, square: Value) -> tuple[Value, Value, Value]:
        """The sample, row and column of a square's first result."""
        rest, across = self.arguments.divided(square, "across")
        sample, down = self.arguments.divided(rest, "down")
        return sample, down * self.side, across * self.side

    def addresses(self, square: Value, origin: Pointer, array: int) -> Pointer:
        """In rows of TABLE_LANES. Array 0 is x, and any other has the shape of the results."""
        size, (sample, top, left) = self.arguments.size, self.corner(square)
        height, width = size("h.outputs"), size("w.outputs")
        if array == 0:
            top, left = top - size("h.before"), left - size("w.before")
            height, width = size("h.size"), size("w.size")
        addresses = local_array(INT64.vector(TABLE_LANES * TABLE_LANES))
        columns = constant(range(TABLE_LANES)) + left
        are_real = columns.to(UINT64) < width.to(UINT64)
        with loop(0, self.side + 2) as n:
            row = (
                origin + sample * size(f"n stride {array}") + (top + n) * size(f"h stride {array}")
            )
            real = row.address.to(INT64) + columns * (size(f"w stride {array}") * FLOAT32.bytes)
            is_real = are_real & ((top + n).to(UINT64) < height.to(UINT64))
            (addresses + n * TABLE_LANES).store(where(is_real, real, self.zeros.address.to(INT64)))
        return addresses.to(ADDRESS)

    def load(
        self, addresses: Pointer, side: int, channel: Value, left: Value | None
    ) -> list[Value]:
        """One vector of each cell. `left` counts the channels from here on, if they may run out."""
        places = [row * TABLE_LANES + n for row in range(side) for n in range(side)]
        starts = (Pointer(addresses[n], FLOAT32) + channel for n in places)
        lanes = Lanes(self.lanes, 0, left)
        return [vectors.load_exactly(self.target, start, constant(1), lanes) for start in starts]

    def transform_cells(
        self, square: Value, x: Pointer, channels: Value, is_partial: bool, destination: Pointer
    ) -> None:
        addresses = self.addresses(square, x, 0)
        with loop(0, channels, self.lanes) as channel:
            left, place = channels - channel if is_partial else None, destination + channel
            cells = self.load(addresses, self.side + 2, channel, left)
            for value in transforms.transformed_cells(cells, self.side):
                place.store(value)
                place += self.arguments.size("cell plane")


class _Chunk:
    def __init__(self, target: Target, form: Form, arguments: Arguments, chunk: Value) -> None:
        self.target, self.form, self.arguments, self.size = target, form, arguments, arguments.size
        self.epilogue, self.points = (
            Epilogue(target, arguments, form.epilogue),
            (form.side + 2) ** 2,
        )
        self.first_panel, self.stop_panel, rest = take_piece(arguments, "panels", chunk)
        self.first, stop, _ = take_piece(arguments, "squares", rest)
        self.count = stop - self.first
        self.cells = arguments.scratch.to(FLOAT32)
        self.products = self.cells + self.points * self.size("cell plane")
        self.results = self.products + self.points * self.size("product plane")
        self.zeros = self.results + form.side**2 * form.tile.width
        self.table = (self.zeros + self.size("pitch")).to(INT64)
        self.squares = Squares(target, arguments, form.side, self.zeros)

    def emit(self) -> None:
        self.squares.clear_zeros(self.size("pitch"))
        with loop(0, self.count + 1) as square:  # A tile may take one row too many.
            row = self.cells + minimum(square, self.count - 1) * self.size("pitch")
            self.table[square] = row.address.to(INT64)
        with loop(0, self.count) as square:
            x, cells = self.arguments.buffer(0, FLOAT32), self.cells + square * self.size("pitch")
            self.squares.transform_cells(
                self.first + square, x, self.size("inputs"), self.form.has_partial_vector, cells
            )
        with loop(self.first_panel, self.stop_panel) as panel:
            self._multiply(panel)
            with loop(0, self.count) as square:
                self._transform_products(square)
                self._deliver(square, panel * self.form.tile.width)

    def _multiply(self, panel: Value) -> None:
        size, form = self.size, self.form.tile
        with loop(0, self.points) as point, loop(0, size("inputs"), size("slice")) as done:
            weights = self.arguments.buffer(packing.WEIGHTS, FLOAT32)
            weights += ((panel * self.points + point) * size("inputs") + done) * form.width
            skip, depth = (
                point * size("cell plane") + done,
                minimum(size("slice"), size("inputs") - done),
            )
            with loop(0, self.count, form.rows) as row:
                runs, turn = Runs(self.table + row, 0, 1, skip, depth), row // form.rows
                totals = self.products + point * size("product plane") + row * form.width
                tile.multiply(form, self.count - row, runs, weights, totals, done > 0, turn)

    def _transform_products(self, square: Value) -> None:
        _, lanes, *_ = form = self.form.tile
        with loop(0, form.width, lanes) as column:
            source, products = self.products + square * form.width + column, []
            for _ in range(self.points):
                products.append(source.load(lanes))
                source += self.size("product plane")
            for n, value in enumerate(transforms.results_of(products, self.form.side)):
                (self.results + column + n * form.width).store(value)

    def _deliver(self, square: Value, column: Value) -> None:
        size, side, width = self.size, self.form.side, self.form.tile.width
        sample, top, left = self.squares.corner(self.first + square)
        count = minimum(size("outputs") - column, width)
        with loop(0, minimum(size("h.outputs") - top, side)) as h:
            row = Position(self.arguments).moved("n", sample).moved("h", top + h)
            with loop(0, minimum(size("w.outputs") - left, side)) as w:
                line = self.results + (h * side + w) * width
                self.epilogue.store_line(line, row.moved("w", left + w), column, count, width)
