"""The kernel of `matmul`, with an expression applied to each result while it is in the cache.

A chunk makes one block of the result. For each slice of the shared axis it packs the right operand
into panels one tile wide, and runs a register tile over them. The left operand is read in place
unless its rows are not dense.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.gemm.epilogue import Epilogue, EpilogueConfig
from strida.backends.cpu.gemm.microkernel import multiply_accumulate
from strida.backends.cpu.gemm.packing import Submatrix, dense_axis, pack_panel, pack_vectors
from strida.core.rounding import ceil_div
from strida.core.spec import Strided
from strida.kernel.lang.calling import Arguments, Launch
from strida.kernel.lang.control import loop, otherwise, when
from strida.kernel.lang.memory import Pointer, Variable
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, constant, minimum
from strida.kernel.lib.axes import (
    Cut,
    Position,
    describe,
    matmul_axes,
    stride_names,
    take_piece,
    volume,
)
from strida.ops.computation import as_fused

TILE_ROWS = 6
WANTED_CHUNKS = 8
SMALLEST_SHARED_PRODUCTS = 2**18


class Choice(NamedTuple):
    """The largest block, and how deep a slice of the shared axis is."""

    rows: int = 288
    columns: int = 256
    depth: int = 256


CHOICES = (Choice(), Choice(144, 128, 256), Choice(576, 128, 128), Choice(144, 512, 128),
           Choice(288, 128, 512), Choice(576, 256, 256))  # fmt: skip


class Config(NamedTuple):
    epilogue: EpilogueConfig
    left: str | None  # None if it is read in place.
    right: str
    batch_axes: int
    vectors: int  # Across a tile.


def plan(
    target: Target,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: Any,
    choice: Choice = CHOICES[0],
) -> list[Launch]:
    """Both operands have at least two axes, and one type."""
    a, b, *_ = arrays = [*inputs, *outputs]
    shape, shared = outputs[0].shape, a.shape[-1]
    batch, down, across = matmul_axes(shape, arrays)
    element = Type.of(a.dtype).computed
    lanes = target.vector_bits // element.bits
    most = 4 if target.registers == 32 else 2
    tile_vectors = next(n for n in (1, 2, most) if n * lanes >= across.size or n == most)
    rows, columns = _blocks(
        choice, volume(batch), down.size, across.size, shared, tile_vectors * lanes
    )
    depth = Cut.evenly(shared, choice.depth, lanes)

    sizes = rows.sizes("rows") | columns.sizes("columns") | depth.sizes("depth")
    sizes |= {"left depth stride": a.strides[-1], "right depth stride": b.strides[-2]}
    sizes.update(zip(stride_names("down", len(arrays)), down.strides, strict=True))
    is_in_place = (a.strides[-1] == 1 or shared == 1) and element == Type.of(a.dtype)
    left = None if is_in_place else dense_axis(down.strides[0], a.strides[-1])
    # An odd number of vectors, so that a column of the packed rows spreads over the cache's sets.
    sizes["left pitch"] = (ceil_div(rows.piece, lanes) | 1) * lanes
    elements = (rows.piece + depth.piece) * columns.piece + bool(left) * depth.piece * sizes[
        "left pitch"
    ]
    config = Config(
        EpilogueConfig.of(arrays, as_fused(attributes).after, across.strides, sizes),
        left,
        dense_axis(across.strides[1], b.strides[-2]),
        describe(sizes, "batch", batch, len(arrays)),
        tile_vectors,
    )
    chunks = volume(batch) * rows.pieces * columns.pieces
    return [Launch(generate, config, sizes, chunks, elements * element.bytes)]


def _blocks(
    choice: Choice, batch: int, height: int, width: int, shared: int, tile_width: int
) -> tuple[Cut, Cut]:
    """Narrower blocks cost less than shorter ones, which pack the same panels again."""
    rows = Cut.evenly(height, choice.rows, TILE_ROWS)
    columns = Cut.evenly(width, choice.columns, tile_width)
    wanted = min(WANTED_CHUNKS, batch * height * width * shared // SMALLEST_SHARED_PRODUCTS)
    while batch * rows.pieces * columns.pieces < wanted and columns.piece > tile_width:
        columns = Cut.evenly(width, max(columns.piece // 2, tile_width), tile_width)
    while batch * rows.pieces * columns.pieces < wanted and rows.piece > 8 * TILE_ROWS:
        rows = Cut.evenly(height, rows.piece // 2, TILE_ROWS)
    return rows, columns


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    _Block(target, config, arguments, chunk).emit()


class _Block:
    def __init__(self, target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
        self.target, self.config, self.size = target, config, arguments.size
        self.element = config.epilogue.element
        self.lanes = target.vector_bits // self.element.bits
        self.tile_width = config.vectors * self.lanes
        self.first_column, self.stop_column, rest = take_piece(arguments, "columns", chunk)
        self.first_row, self.stop_row, rest = take_piece(arguments, "rows", rest)
        self.matrix = Position(arguments).unravelled("batch", config.batch_axes, rest)
        self.epilogue = Epilogue(target, arguments, config.epilogue)
        self.operands = [arguments.buffer(n, Type.of(config.epilogue.dtype)) for n in range(2)]
        self.panels = arguments.scratch.to(self.element)
        self.totals = self.panels + self.size("depth piece") * self.size("columns piece")
        self.packed_left = self.totals + self.size("rows piece") * self.size("columns piece")

    def emit(self) -> None:
        size, width = self.size, self.tile_width
        with loop(0, size("depth"), size("depth piece")) as start:
            depth = minimum(size("depth piece"), size("depth") - start)
            left, row_stride, depth_stride = self._left(start, depth)
            with loop(self.first_column, self.stop_column, width) as column:
                self._pack_panel(start, depth, column)
            with loop(self.first_row, self.stop_row, TILE_ROWS) as row:
                # Past the last row, a tile takes that row again.
                wanted = [minimum(row + n, self.stop_row - 1) for n in range(TILE_ROWS)]
                rows = [left + (each - self.first_row) * row_stride for each in wanted]
                with loop(self.first_column, self.stop_column, width) as column:
                    tile = self._tile(row, column)
                    self._gemm(rows, depth_stride, self._panel(column), depth, tile, start > 0)
                    with when(start + depth == size("depth")):
                        self._run_epilogue(tile, row, column)

    def _panel(self, column: Expr) -> Pointer:
        return self.panels + (column - self.first_column) * self.size("depth piece")

    def _tile(self, row: Expr, column: Expr) -> Pointer:
        """If the shared axis has one slice, all tiles use the same room."""
        place = (row - self.first_row) * self.size("columns piece")
        place += (column - self.first_column) * TILE_ROWS
        return self.totals + place * minimum(self.size("depth pieces") - 1, 1)

    def _left(self, start: Expr, depth: Expr) -> tuple[Pointer, Expr, Expr]:
        """The block's first element, and its steps along the rows and the shared axis."""
        down, deep = self.size("down stride 0"), self.size("left depth stride")
        corner = self.operands[0] + self.matrix.offset(0) + self.first_row * down + start * deep
        if self.config.left is None:
            return corner, down, constant(1)
        height, pitch = self.stop_row - self.first_row, self.size("left pitch")
        with loop(0, height, self.lanes) as row:
            source = Submatrix(
                corner + row * down, self.config.left, down, deep, height - row, depth
            )
            pack_vectors(self.target, source, self.packed_left + row, pitch)
        return self.packed_left, constant(1), pitch

    def _pack_panel(self, start: Expr, depth: Expr, column: Expr) -> None:
        along, deep = self.size("inner stride 1"), self.size("right depth stride")
        corner = self.operands[1] + self.matrix.offset(1) + start * deep + column * along
        source = Submatrix(corner, self.config.right, along, deep, self.stop_column - column, depth)
        pack_panel(self.target, source, self._panel(column), self.tile_width)

    def _gemm(
        self,
        rows: list[Pointer],
        depth_stride: Expr,
        panel: Pointer,
        depth: Expr,
        tile: Pointer,
        accumulates: Expr,
    ) -> None:
        """Each slice is summed from zero, which keeps the rounding of a long product small."""
        zero = constant(0, self.element.vector(self.lanes))
        sums = [[Variable(zero) for _ in range(self.config.vectors)] for _ in rows]
        with loop(0, depth) as k:
            line = panel + k * self.tile_width
            right = [(line + n * self.lanes).load(self.lanes) for n in range(self.config.vectors)]
            for row, totals in zip(rows, sums, strict=True):
                left = row[k * depth_stride]
                for vector, total in zip(right, totals, strict=True):
                    total.set(multiply_accumulate(left, vector, total.get()))
        flat = [total for totals in sums for total in totals]
        places = [(tile + n * self.lanes, total) for n, total in enumerate(flat)]
        with when(accumulates):
            for place, total in places:
                place.store(place.load(self.lanes) + total.get())
        with otherwise():
            for place, total in places:
                place.store(total.get())

    def _run_epilogue(self, tile: Pointer, first_row: Expr, first_column: Expr) -> None:
        width = minimum(self.stop_column - first_column, self.tile_width)
        with loop(0, minimum(self.stop_row - first_row, TILE_ROWS)) as row:
            position, line = (
                self.matrix.moved("down", first_row + row),
                tile + row * self.tile_width,
            )
            self.epilogue.store_row(line, position, first_column, width, self.tile_width)
