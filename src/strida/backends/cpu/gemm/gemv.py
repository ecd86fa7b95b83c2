"""GEMV: one or two rows of A times a constant B that is already packed.

Each weight is used only once or twice, so the limit is the cache or the memory that holds B. A
chunk streams through some neighbouring panels, which the hardware prefetches best by itself. K is
never divided among threads, so no sum depends on their number.
"""

from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.gemm import microkernel
from strida.backends.cpu.gemm.epilogue import Epilogue, EpilogueConfig
from strida.backends.cpu.gemm.microkernel import IndirectRows, MicroTile
from strida.core.rounding import ceil_div
from strida.core.spec import Strided
from strida.kernel.lang.calling import Arguments, Launch
from strida.kernel.lang.control import loop
from strida.kernel.lang.memory import Pointer, local_array, subnormals_as_zero
from strida.kernel.lang.types import INT64, Type
from strida.kernel.lang.values import Expr, constant, minimum
from strida.kernel.lib.axes import Cut, Position, matmul_axes, stride_names, take_piece
from strida.ops.computation import Computation

MOST_ROWS = 2  # From here on, a tile has enough accumulators as it is.
WANTED_CHUNKS = 16
SMALLEST_CHUNK_BYTES = 64 * 2**10  # Of weights.
SLICE = 1024  # Along K. Each slice is summed from zero.
# Switching the mode for subnormal numbers takes a while, so this many columns share one switch.
COLUMNS_AT_ONCE = 256


class Config(NamedTuple):
    tile: MicroTile
    epilogue: EpilogueConfig


def plan(target: Target, arrays: Sequence[Strided], after: Computation | None) -> Launch | None:
    """None unless A is one or two dense rows. The arrays are A, B, and then the epilogue's."""
    a = arrays[0]
    if a.spec.size > MOST_ROWS * a.shape[-1] or a.strides[-1] != 1:
        return None
    _, down, across = matmul_axes(arrays[-1].shape, list(arrays))
    tile = MicroTile.of(target, Type.of(a.dtype), across.size).with_rows(down.size)
    depth, count = a.shape[-1], ceil_div(across.size, tile.nr)
    fewest = ceil_div(SMALLEST_CHUNK_BYTES, depth * tile.nr * tile.element_type.bytes)
    panels = Cut.evenly(count, max(ceil_div(count, WANTED_CHUNKS), fewest))
    sizes = panels.sizes("panels") | {"depth": depth, "columns": across.size}
    sizes.update(zip(stride_names("down", len(arrays)), down.strides, strict=True))
    config = Config(tile, EpilogueConfig.of(arrays, after, across.strides, sizes))
    return Launch(generate, config, sizes, panels.pieces)


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    size, tile = arguments.size, config.tile
    epilogue = Epilogue(target, arguments, config.epilogue)
    indirection = local_array(INT64.vector(tile.mr))
    for row in range(tile.mr):
        start = arguments.buffer(0, tile.element_type) + row * size("down stride 0")
        indirection[row] = start.address.to(INT64)
    tiles = local_array(tile.element_type.vector(tile.mr * COLUMNS_AT_ONCE))
    first, stop, _ = take_piece(arguments, "panels", chunk)
    with loop(first, stop, COLUMNS_AT_ONCE // tile.nr) as group:
        end = minimum(group + COLUMNS_AT_ONCE // tile.nr, stop)

        def c(panel: Expr) -> Pointer:
            return tiles + (panel - group) * (tile.mr * tile.nr)

        with subnormals_as_zero(), loop(group, end) as panel, loop(0, size("depth"), SLICE) as k:
            a = IndirectRows(indirection, 0, 1, k, minimum(size("depth") - k, SLICE))
            b = arguments.buffer(1, tile.element_type) + (panel * size("depth") + k) * tile.nr
            microkernel.inline(tile, constant(tile.mr), a, b, c(panel), k > 0)
        with loop(0, tile.mr) as m, loop(group, end) as panel:
            position, column = Position(arguments).moved("down", m), panel * tile.nr
            count = minimum(size("columns") - column, tile.nr)
            epilogue.store_row(c(panel) + m * tile.nr, position, column, count, tile.nr)
