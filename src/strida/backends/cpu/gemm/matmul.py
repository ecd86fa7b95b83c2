"""The schedule of `matmul` for two operands that are known only at run time.

A chunk computes one block of C. For each slice of K it packs B into panels, and runs the
micro-kernel over them. A is read in place, unless its rows are not dense or it must be widened.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.gemm import microkernel
from strida.backends.cpu.gemm.epilogue import Epilogue, EpilogueConfig
from strida.backends.cpu.gemm.microkernel import IndirectRows, MicroTile
from strida.backends.cpu.gemm.packing import ALONG, Submatrix, dense_axis, pack_panel, pack_vectors
from strida.core.dims import is_surely_same, larger, less, smaller
from strida.core.rounding import ceil_div
from strida.core.spec import Strided
from strida.kernel.lang.calling import Arguments, Launch, lay_out_scratch
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Pointer
from strida.kernel.lang.types import INT64, Type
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
from strida.ops.attributes import NoAttributes
from strida.ops.computation import Fused, as_fused

WANTED_CHUNKS = 8
SMALLEST_CHUNK = 2**18  # In multiply-adds.
FEWEST_ROWS = 48  # A block is not halved below this.
MOST_HALVINGS = 5
STEPS_IN_A_BAND = 8


class Choice(NamedTuple):
    """The largest block of C, and the length of a slice of K: MC, NC and KC."""

    rows: int = 288
    columns: int = 256
    depth: int = 256


CHOICES = (Choice(), Choice(144, 128, 256), Choice(576, 128, 128), Choice(144, 512, 128),
           Choice(288, 128, 512), Choice(576, 256, 256))  # fmt: skip


class Config(NamedTuple):
    tile: MicroTile
    epilogue: EpilogueConfig
    dense_axis_of_a: str | None  # None if A is read in place.
    dense_axis_of_b: str
    batch_axes: int


def plan(
    target: Target,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: NoAttributes | Fused[NoAttributes],
    choice: Choice = CHOICES[0],
) -> list[Launch]:
    """Both operands have at least two axes, and one type."""
    a, b, *_ = arrays = [*inputs, *outputs]
    batch, down, across = matmul_axes(outputs[0].shape, arrays)
    element_type = Type.of(a.dtype).computed
    tile, depth = MicroTile.of(target, element_type, across.size), a.shape[-1]
    rows, columns = _blocks(choice, tile, volume(batch), down.size, across.size, depth)
    slices = Cut.evenly(depth, choice.depth, tile.lanes)
    packs_a = (a.strides[-1] != 1 and depth > 1) or element_type != Type.of(a.dtype)

    sizes = rows.sizes("rows") | columns.sizes("columns") | slices.sizes("depth")
    sizes |= {"a depth stride": a.strides[-1], "b depth stride": b.strides[-2]}
    sizes.update(zip(stride_names("down", len(arrays)), down.strides, strict=True))
    # An odd number of vectors, so that the rows of the packed A spread over the cache's sets.
    sizes["a pitch"] = (ceil_div(slices.piece, tile.lanes) // 2 * 2 + 1) * tile.lanes
    scratch = lay_out_scratch(
        sizes,
        panels=slices.piece * columns.piece * element_type.bytes,
        c=rows.piece * columns.piece * element_type.bytes,
        a=packs_a * rows.piece * sizes["a pitch"] * element_type.bytes,
        indirection=(rows.piece + 1) * INT64.bytes,
    )
    config = Config(
        tile,
        EpilogueConfig.of(arrays, as_fused(attributes).after, across.strides, sizes),
        dense_axis(a.strides[-1], down.strides[0]) if packs_a else None,
        dense_axis(across.strides[1], b.strides[-2]),
        describe(sizes, "batch", batch, len(arrays)),
    )
    return [Launch(generate, config, sizes, volume(batch) * rows.pieces * columns.pieces, scratch)]


def _blocks(choice: Choice, tile: MicroTile, batch: int, m: int, n: int, k: int) -> tuple[Cut, Cut]:
    """Narrower blocks cost less than shorter ones, which pack the same panels again."""
    rows, columns = Cut.evenly(m, choice.rows, tile.mr), Cut.evenly(n, choice.columns, tile.nr)
    wanted = smaller(WANTED_CHUNKS, batch * m * n * k // SMALLEST_CHUNK)
    columns = _halved(columns, batch * rows.pieces, wanted, tile.nr, tile.nr)
    return _halved(rows, batch * columns.pieces, wanted, FEWEST_ROWS, tile.mr), columns


def _halved(cut: Cut, others: int, wanted: int, shortest: int, multiple: int) -> Cut:
    """Until there are enough chunks, with `others` for each piece, or its pieces are short."""
    for _ in range(MOST_HALVINGS):
        goes_on = less(others * cut.pieces, wanted) * less(shortest, cut.piece)
        if is_surely_same(goes_on, 0):
            break
        cut = cut.or_if(goes_on, Cut.evenly(cut.extent, larger(cut.piece // 2, multiple), multiple))
    return cut


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    _MatmulBlock(target, config, arguments, chunk).emit()


@contextmanager
def _each_band(dense_axis: str, depth: Expr) -> Iterator[tuple[Expr, Expr]]:
    """The order in which a slice of K is packed. Gives each band's first step, and its length.

    Where the steps lie far apart, a few are read side by side, so that each is read in order.
    """
    if dense_axis != ALONG:
        yield constant(0), depth
        return
    with loop(0, depth, STEPS_IN_A_BAND) as done:
        yield done, minimum(depth - done, STEPS_IN_A_BAND)


class _MatmulBlock:
    """Rows and columns count from the block's corner."""

    def __init__(self, target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
        self.target, self.config, self.size = target, config, arguments.size
        self.first_column, stop_column, rest = take_piece(arguments, "columns", chunk)
        self.first_row, stop_row, rest = take_piece(arguments, "rows", rest)
        self.rows, self.columns = stop_row - self.first_row, stop_column - self.first_column
        self.matrix = Position(arguments).unravelled("batch", config.batch_axes, rest)
        self.epilogue = Epilogue(target, arguments, config.epilogue)
        a, b = (arguments.buffer(n, Type.of(config.epilogue.dtype)) for n in range(2))
        self.a = a + self.matrix.offset(0) + self.first_row * self.size("down stride 0")
        self.b = b + self.matrix.offset(1) + self.first_column * self.size("inner stride 1")
        self.panels, self.c, self.packed_a = (
            arguments.room(name, config.tile.element_type) for name in ("panels", "c", "a")
        )
        self.indirection = arguments.room("indirection", INT64)

    def emit(self) -> None:
        size, tile, packed_axis = self.size, self.config.tile, self.config.dense_axis_of_a
        first, down = self.a, size("down stride 0")
        if packed_axis:
            first, down = self.packed_a, size("a pitch")
        microkernel.fill_indirection(self.indirection, first, down, self.rows)
        with loop(0, size("depth"), size("depth piece")) as k:
            depth = minimum(size("depth piece"), size("depth") - k)
            if packed_axis:
                self._pack_a(packed_axis, k, depth)
            self._pack_b(k, depth)
            with loop(0, self.rows, tile.mr) as row, loop(0, self.columns, tile.nr) as column:
                a = IndirectRows(self.indirection + row, 0, 1, 0 if packed_axis else k, depth)
                c = self._tile_of_c(row, column)
                microkernel.inline(tile, self.rows - row, a, self._panel(column), c, k > 0)
                with when(k + depth == size("depth")):
                    self._run_epilogue(c, row, column)

    def _panel(self, column: Expr) -> Pointer:
        return self.panels + column * self.size("depth piece")

    def _tile_of_c(self, row: Expr, column: Expr) -> Pointer:
        """If K has one slice, all tiles use the same room."""
        place = row * self.size("columns piece") + column * self.config.tile.mr
        return self.c + place * minimum(self.size("depth pieces") - 1, 1)

    def _pack_a(self, axis: str, k: Expr, depth: Expr) -> None:
        """Into dense rows, which is to pack its transpose as B is packed."""
        down, deep = self.size("down stride 0"), self.size("a depth stride")
        with loop(0, depth, self.config.tile.lanes) as done:
            source = Submatrix(
                self.a + (k + done) * deep, axis, deep, down, depth - done, self.rows
            )
            pack_vectors(self.target, source, self.packed_a + done, self.size("a pitch"))

    def _pack_b(self, k: Expr, depth: Expr) -> None:
        along, deep = self.size("inner stride 1"), self.size("b depth stride")
        axis, nr = self.config.dense_axis_of_b, self.config.tile.nr
        with _each_band(axis, depth) as (done, count), loop(0, self.columns, nr) as column:
            corner = self.b + (k + done) * deep + column * along
            source = Submatrix(corner, axis, along, deep, self.columns - column, count)
            pack_panel(self.target, source, self._panel(column) + done * nr, nr)

    def _run_epilogue(self, c: Pointer, first_row: Expr, column: Expr) -> None:
        mr, nr = self.config.tile.mr, self.config.tile.nr
        rows, count = minimum(self.rows - first_row, mr), minimum(self.columns - column, nr)

        def position_of(row: Expr) -> Position:
            return self.matrix.moved("down", self.first_row + first_row + row)

        self.epilogue.store_tile(c, position_of, rows, self.first_column + column, count, nr, ())
