"""The schedule in which a block computes one tile of a product's result."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.gpu.codegen.calling import GpuArguments, shared_array, thread
from strida.backends.gpu.codegen.dialects import THREADS
from strida.backends.gpu.kernels.epilogue import picked
from strida.backends.gpu.kernels.gemm.product import LINES, A, B, Product, ProductConfig, ProductOf
from strida.backends.gpu.kernels.gemm.slices import (
    PATCH,
    Side,
    StreamedPanel,
    multiply_slices,
    zero_totals,
)
from strida.backends.gpu.target import GpuTarget
from strida.core.rounding import ceil_div
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.values import Expr, take

# A large tile loads half as much from shared memory, which is worth some idle multiprocessors.
MOST_MULTIPROCESSORS_PER_LARGE_TILE = 3


class Tile(NamedTuple):
    """The block's threads form a rectangle, and each has several patches along both sides."""

    down: Side
    across: Side

    @property
    def result_lanes(self) -> int:
        return PATCH

    @classmethod
    def of(
        cls,
        target: GpuTarget,
        batch: int,
        rows: int,
        columns: int,
        itemsize: int,
        tuned: "Tile | None",
    ) -> "Tile":
        if itemsize > 4:  # A larger tile would take more shared memory than some GPUs have.
            return SMALL
        if tuned:
            return tuned
        large = TALL if columns <= TALL.across.length else LARGE
        if rows < large.down.length or columns < large.across.length:
            return SMALL
        tiles = batch * large.tiles(rows, columns)
        are_enough = tiles * MOST_MULTIPROCESSORS_PER_LARGE_TILE >= target.multiprocessors
        return large if are_enough else SMALL

    def most_lanes(self, operand: int, is_deep: bool) -> int:
        return self[operand].most_lanes

    def tiles(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.down.length) * ceil_div(columns, self.across.length)

    def sizes(self, config: ProductConfig, batch: int, rows: int, columns: int) -> dict[str, int]:
        return {
            "rows": rows,
            "columns": columns,
            "tiles down": ceil_div(rows, self.down.length),
            "tiles across": ceil_div(columns, self.across.length),
            "threads": batch * self.tiles(rows, columns) * THREADS,
        }

    def emit(
        self, config: ProductConfig, product_of: ProductOf, arguments: GpuArguments, block: Expr
    ) -> None:
        rest, across = arguments.divided(block, "tiles across")
        batch, down = arguments.divided(rest, "tiles down")
        product, corner = product_of(batch), (down * self.down.length, across * self.across.length)
        own = thread() // self.across.threads * PATCH, thread() % self.across.threads * PATCH
        type = config.total_type
        a, b = (
            StreamedPanel(shared_array(type, self[n].room), self[n], own[n]).streaming(
                config.loading(n),
                functools.partial(product.line, n),
                corner[n],
                arguments.size(LINES[n]),
            )
            for n in (A, B)
        )
        totals = zero_totals(self.down, self.across, type)
        multiply_slices(a, b, totals, *product.depth_range())
        self._store(product, totals, corner[A] + own[A], corner[B] + own[B])

    def _store(self, product: Product, totals: Sequence[Variable], top: Expr, left: Expr) -> None:
        lanes, patches = product.config.accessors[-1].lanes, self.across.patches
        with loop(0, len(totals)) as number:
            patch = picked([total.get() for total in totals], number)
            parts = [take([patch], range(n, n + lanes)) for n in range(0, PATCH, lanes)]
            with loop(0, len(parts)) as part:
                row = self.down.line_of(top, number // patches)
                column = self.across.line_of(left, number % patches * PATCH) + part * lanes
                with when((row < product.size("rows")) & (column < product.size("columns"))):
                    product.store(picked(parts, part), row, column)


SMALL = Tile(Side(16, 1), Side(16, 1))
LARGE = Tile(Side(16, 2), Side(16, 2))
TALL = Tile(Side(32, 2), Side(8, 2))
CHOICES = (None, SMALL, LARGE, TALL)
