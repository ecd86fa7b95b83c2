"""The Winograd schedule, which needs as little as a quarter of the multiplications.

A chunk has some squares and some panels. It transforms the squares' patches once, and for each
panel runs one GEMM for each point of the transform. A square whose patch has an outlier, or whose
results overflow, is then summed directly. In a volume, the layers of a window count as further
input channels.
"""

from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.conv import packing
from strida.backends.cpu.conv.layer import Layer
from strida.backends.cpu.conv.winograd import transforms
from strida.backends.cpu.conv.winograd.outliers import SquarePeaks
from strida.backends.cpu.conv.winograd.squares import (
    TABLE_LANES,
    Squares,
    load_points,
    store_points,
)
from strida.backends.cpu.cores import planned_cores
from strida.backends.cpu.gemm import microkernel
from strida.backends.cpu.gemm.epilogue import Epilogue, EpilogueConfig
from strida.backends.cpu.gemm.microkernel import IndirectRows, MicroTile
from strida.core.dims import choose, larger, less, smaller
from strida.core.rounding import ceil_div, round_up
from strida.kernel.lang.calling import Arguments, Launch, lay_out_scratch
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Variable, subnormals_as_zero
from strida.kernel.lang.types import FLOAT32, INT64, UINT8
from strida.kernel.lang.values import Expr, any_lane, constant, is_nan, minimum
from strida.kernel.lib.axes import Cut, Position, take_piece

SIDES = (2, 4)
FEWEST_CHANNELS = 8
# A chunk's transformed patches should stay in the L2 cache. But weights that do not fit there
# are read once for each chunk, so it takes at least a number of squares.
CACHED_PATCH_BYTES = 256 * 2**10
CACHED_WEIGHT_BYTES, MOST_REREAD_BYTES = 640 * 2**10, 4 * 2**20
FEWEST_SQUARES, FEWEST_SQUARES_FOR_LARGE_WEIGHTS, MOST_SQUARES = 12, 54, 96


class Config(NamedTuple):
    tile: MicroTile
    epilogue: EpilogueConfig
    side: int
    has_partial_vector: bool  # At the end of the input channels.


def applies(layer: Layer) -> bool:
    _, *plane = layer.windows
    is_plain = all((each.window, each.stride, each.dilation) == (3, 1, 1) for each in plane)
    is_wide = min(layer.inputs, layer.outputs) >= FEWEST_CHANNELS
    return is_plain and is_wide and layer.groups == 1 and layer.element_type == FLOAT32


def squares_of(layer: Layer, side: int) -> tuple[int, int, int]:
    d, h, w = layer.windows
    return layer.batch * d.outputs, ceil_div(h.outputs, side), ceil_div(w.outputs, side)


def plan(layer: Layer, side: int) -> list[Launch]:
    tile, (sizes, epilogue) = MicroTile.of(layer.target, FLOAT32, layer.outputs), layer.sizes()
    (count, down, across), points = squares_of(layer, side), (side + 2) ** 2
    depth, padded = layer.inputs * layer.windows[0].window, round_up(layer.inputs, layer.lanes)
    # A layer's last vector is stored whole, and the next layer overwrites its spare lanes.
    pitch = round_up(depth - layer.inputs + padded, layer.lanes)
    weight_bytes = points * depth * layer.outputs * 4
    fewest = (
        FEWEST_SQUARES_FOR_LARGE_WEIGHTS if weight_bytes > CACHED_WEIGHT_BYTES else FEWEST_SQUARES
    )
    most = smaller(larger(CACHED_PATCH_BYTES // (points * pitch * 4), fewest), MOST_SQUARES)
    squares, panels = _chunks(
        count * down * across, most, ceil_div(layer.outputs, tile.nr), weight_bytes
    )
    # With a spare vector, so that the points of one square fall into different sets of the cache.
    planes = [squares.piece * length + layer.lanes for length in (pitch, tile.nr)]
    sizes |= squares.sizes("squares") | panels.sizes("panels") | {"down": down, "across": across}
    sizes["slice"] = Cut.evenly(
        depth, microkernel.SLICE_BYTES // (tile.nr * 4), microkernel.UNROLL
    ).piece
    sizes |= {"depth": depth, "pitch": pitch, "patch plane": planes[0], "product plane": planes[1]}
    scratch = lay_out_scratch(
        sizes,
        patches=points * planes[0] * FLOAT32.bytes,
        products=points * planes[1] * FLOAT32.bytes,
        results=side * side * tile.nr * FLOAT32.bytes,
        zeros=pitch * FLOAT32.bytes,
        indirection=(squares.piece + 1) * INT64.bytes,
        outliers=squares.piece,
    )
    own = Config(tile, epilogue, side, padded != layer.inputs)
    launch = Launch(generate, own, sizes, squares.pieces * panels.pieces, scratch)
    return [packing.plan(layer.arrays[1], 1, tile.nr, side), launch]


def _chunks(squares: int, most: int, panels: int, weight_bytes: int) -> tuple[Cut, Cut]:
    """Chunks are large, so their number should suit the cores. No result depends on it.

    Cores that share out the panels each transform all the patches, so that is the second choice.
    """
    cores, pieces = planned_cores(), ceil_div(squares, most)
    even = larger(smaller(round_up(pieces, cores), squares // FEWEST_SQUARES), pieces)
    pieces = even if weight_bytes <= MOST_REREAD_BYTES else choose(less(1, pieces), even, pieces)
    parts = ceil_div(cores, pieces)
    return Cut.evenly(squares, ceil_div(squares, pieces)), Cut.evenly(
        panels, ceil_div(panels, parts)
    )


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    _WinogradConvolution(target, config, arguments, chunk).emit()


class _WinogradConvolution:
    def __init__(self, target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
        self.config, self.arguments, self.size = config, arguments, arguments.size
        self.epilogue = Epilogue(target, arguments, config.epilogue)
        self.points = (config.side + 2) ** 2
        self.x = arguments.buffer(0, FLOAT32)
        self.weights = arguments.buffer(packing.WEIGHTS, FLOAT32)
        self.first_panel, self.stop_panel, rest = take_piece(arguments, "panels", chunk)
        self.first, stop, _ = take_piece(arguments, "squares", rest)
        self.count = stop - self.first
        self.patches, self.products, self.results, zeros = (
            arguments.room(name, FLOAT32) for name in ("patches", "products", "results", "zeros")
        )
        self.indirection = arguments.room("indirection", INT64)
        self.has_outlier = arguments.room("outliers", UINT8)
        self.squares = Squares(target, arguments, config.side, zeros)

    def emit(self) -> None:
        self.squares.clear_zeros(self.size("pitch"))
        microkernel.fill_indirection(self.indirection, self.patches, self.size("pitch"), self.count)
        with subnormals_as_zero(), loop(0, self.count) as square:
            self._transform_patch(square)
        with loop(self.first_panel, self.stop_panel) as panel:
            with subnormals_as_zero():
                self._gemm(panel)
            with loop(0, self.count) as square:
                has_overflowed = self._transform_products(square)
                with when(has_overflowed | (self.has_outlier[square] != 0), likely=False):
                    self._sum_directly(square, panel)
                self._run_epilogue(square, panel * self.config.tile.nr)

    def _transform_patch(self, square: Expr) -> None:
        config, number = self.config, self.first + square
        peaks = SquarePeaks(config.side, config.tile.lanes)
        with loop(0, self.size("d.window")) as layer:
            place = self.patches + square * self.size("pitch") + layer * self.size("inputs")
            with self.squares.each_vector_of_patch(
                number, layer, self.x, self.size("inputs"), config.has_partial_vector
            ) as (channel, patch):
                peaks.observe(patch)
                points = transforms.transformed_patch(patch, config.side)
                store_points(points, place + channel, self.size("patch plane"))
        self.has_outlier[square] = peaks.have_outlier(*self.squares.results_left(number)).to(UINT8)

    def _gemm(self, panel: Expr) -> None:
        size, tile = self.size, self.config.tile
        with loop(0, self.points) as point, loop(0, size("depth"), size("slice")) as done:
            weights = self.weights
            weights += ((panel * self.points + point) * size("depth") + done) * tile.nr
            skip, depth = (
                point * size("patch plane") + done,
                minimum(size("slice"), size("depth") - done),
            )
            with loop(0, self.count, tile.mr) as row:
                rows_of_a, tile_number = (
                    IndirectRows(self.indirection + row, 0, 1, skip, depth),
                    row // tile.mr,
                )
                totals = self.products + point * size("product plane") + row * tile.nr
                microkernel.call(
                    tile, self.count - row, rows_of_a, weights, totals, done > 0, tile_number
                )

    def _transform_products(self, square: Expr) -> Expr:
        """Tells whether a result is not finite, which the direct sum may well be."""
        tile, lanes = self.config.tile, self.config.tile.lanes
        total = Variable(constant(0, FLOAT32.vector(lanes)))
        with loop(0, tile.nr, lanes) as column:
            source = self.products + square * tile.nr + column
            products = load_points(self.points, source, self.size("product plane"), lanes)
            results = transforms.results_of(products, self.config.side)
            for n, value in enumerate(results):
                (self.results + column + n * tile.nr).store(value)
            total.set(total.get() + microkernel.sum_in_pairs(results))
        return any_lane(is_nan(total.get() * 0))

    def _sum_directly(self, square: Expr, panel: Expr) -> None:
        """Replaces the square's results, a row of them for a row of taps at a time."""
        size, side, tile = self.size, self.config.side, self.config.tile
        taps = self.weights + (size("panels") * self.points + panel * 9) * size("depth") * tile.nr
        with subnormals_as_zero(), loop(0, size("d.window")) as layer:
            addresses = self.squares.addresses(self.first + square, self.x, 0, layer)
            with loop(0, 3) as tap_row, loop(0, side) as h:
                first = addresses + (h + tap_row) * TABLE_LANES
                rows_of_a = IndirectRows(first, 1, 3, 0, size("inputs"))
                done, totals = (layer * 3 + tap_row) * 3, self.results + h * side * tile.nr
                weights = taps + done * size("inputs") * tile.nr
                microkernel.call(
                    tile, constant(side), rows_of_a, weights, totals, done > 0, constant(0)
                )

    def _run_epilogue(self, square: Expr, column: Expr) -> None:
        size, side, width = self.size, self.config.side, self.config.tile.nr
        plane, top, left = self.squares.corner(self.first + square)
        sample, depth = self.squares.sample_and_depth(plane)
        rows, columns = self.squares.results_left(self.first + square)
        count = minimum(size("outputs") - column, width)
        with loop(0, minimum(rows, side)) as h:
            row = Position(self.arguments).moved("n", sample).moved("d", depth).moved("h", top + h)
            with loop(0, minimum(columns, side)) as w:
                line = self.results + (h * side + w) * width
                self.epilogue.store_row(line, row.moved("w", left + w), column, count, width)
