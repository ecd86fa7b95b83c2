"""The GEMM tile that products and convolutions share. A block computes one tile of the result.

Slices of both operands pass through shared memory, of which there are two sets. While the threads
multiply from one, their loads for the other are under way, so each slice needs only one barrier.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from strida.backends.gpu.codegen.calling import GpuArguments, barrier, shared_array, thread
from strida.backends.gpu.codegen.dialects import THREADS
from strida.backends.gpu.kernels.accessors import Accessor, AccessorConfig, lanes_for
from strida.core.rounding import ceil_div
from strida.core.spec import Strided
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Pointer, Variable
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, constant, minimum, multiply_add, take, where
from strida.kernel.lib.axes import Position
from strida.kernel.lib.evaluation import Evaluation
from strida.ops.computation import Computation

PATCH = 4  # A thread makes squares of results with this side.
DEPTH = 8  # The length of a slice along K, the contracted axis.
A, B = range(2)  # The operands. A's lines are the result's rows, and B's are its columns.
# A larger tile loads less, but pays only if there are still enough tiles to occupy the GPU.
FEWEST_LARGE_TILES = 32


class TileShape(NamedTuple):
    """The block's threads form a rectangle, and each has several patches along both axes."""

    threads_across: int
    patches: int

    @classmethod
    def of(cls, batch: int, rows: int, columns: int, itemsize: int) -> "TileShape":
        large = TALL if columns <= TALL.sides[B] else LARGE
        is_full = rows >= large.sides[A] and columns >= large.sides[B]
        are_enough = batch * large.tiles(rows, columns) >= FEWEST_LARGE_TILES
        return large if itemsize <= 4 and is_full and are_enough else SMALL

    @property
    def spans(self) -> tuple[int, int]:
        """From one of a thread's patches to its next."""
        return THREADS // self.threads_across * PATCH, self.threads_across * PATCH

    @property
    def sides(self) -> tuple[int, int]:
        return self.spans[A] * self.patches, self.spans[B] * self.patches

    def tiles(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.sides[A]) * ceil_div(columns, self.sides[B])

    def sizes(self, rows: int, columns: int) -> dict[str, int]:
        down, across = map(ceil_div, (rows, columns), self.sides)
        return {"rows": rows, "columns": columns, "tiles down": down, "tiles across": across}


SMALL, LARGE, TALL = TileShape(16, 1), TileShape(16, 2), TileShape(8, 2)
CHOICES = (None, SMALL, LARGE, TALL)


class TileConfig(NamedTuple):
    """The arrays are the two operands, the further inputs of `after`, and its outputs."""

    shape: TileShape
    after: Computation
    accessors: tuple[AccessorConfig, ...]
    are_deep: tuple[bool, bool]  # For each operand, whether it is dense along K.

    @classmethod
    def of(
        cls,
        shape: TileShape,
        arrays: Sequence[Strided],
        after: Computation | None,
        are_deep: tuple[bool, bool],
        columns: int,
        strides: Sequence[Sequence[int]],
    ) -> "TileConfig":
        """`strides` has each array's stride along the columns, and then its other strides."""
        dtype = arrays[A].dtype
        lanes = min(lanes_for(columns, dtype.itemsize), PATCH)
        accessors = [
            AccessorConfig.of(Type.of(x.dtype), lanes if n > B else 1, step, others)
            for n, (x, (step, *others)) in enumerate(zip(arrays, strides, strict=True))
        ]
        return cls(shape, after or Computation((dtype,), (), (0,)), tuple(accessors), are_deep)


class GemmTile(ABC):
    """A subclass says where the elements of the operands and of the result lie."""

    def __init__(self, config: TileConfig, arguments: GpuArguments, block: Expr) -> None:
        self.tile, self.arguments, self.size = config, arguments, arguments.size
        self.accessors = [
            Accessor(arguments, n, each, "columns") for n, each in enumerate(config.accessors)
        ]
        self._element_type = config.accessors[A].element_type.computed
        rest, across = arguments.divided(block, "tiles across")
        self.batch, down = arguments.divided(rest, "tiles down")
        shape = config.shape
        self._corner = down * shape.sides[A], across * shape.sides[B]
        # The thread's first patch.
        self._own = (
            thread() // shape.threads_across * PATCH,
            thread() % shape.threads_across * PATCH,
        )
        # Longer than a side, so that a line's elements fall into different banks.
        self._pitches = [side + PATCH for side in shape.sides]

    @abstractmethod
    def line(self, operand: int, index: Expr) -> Callable[[Expr], Expr]:
        """A function that loads a line's element at a place along K. Both places are in range."""

    @abstractmethod
    def position(self, row: Expr, column: Expr) -> Position:
        """Of a result."""

    def emit(self, first: Expr, stop: Expr) -> None:
        """Sum over this range of K, which is not empty."""
        panels = [shared_array(self._element_type, 2 * DEPTH * pitch) for pitch in self._pitches]
        zero = constant(0, self._element_type.vector(PATCH))
        totals = [Variable(zero) for _ in range(self.tile.shape.patches**2 * PATCH)]
        shares = [*self._shares(A, panels[A]), *self._shares(B, panels[B])]
        for share in shares:
            share.store(constant(0), share.load(first, stop))
        barrier()
        with loop(first, stop, DEPTH) as start:
            current = (start - first) // DEPTH & 1
            coming = [Variable(share.load(start + DEPTH, stop)) for share in shares]
            pairs = zip(panels, self._pitches, strict=True)
            self._multiply([panel + current * (DEPTH * pitch) for panel, pitch in pairs], totals)
            for share, value in zip(shares, coming, strict=True):
                share.store(1 - current, value.get())
            barrier()
        self._epilogue(totals)

    def _shares(self, operand: int, panel: Pointer) -> list["_Share"]:
        """The elements of each slice that this thread copies. Neighbours read dense memory."""
        side, pitch, shares = self.tile.shape.sides[operand], self._pitches[operand], []
        last = self.size(("rows", "columns")[operand]) - 1
        for done in range(0, DEPTH * side, THREADS):
            if self.tile.are_deep[operand]:
                k, along = thread() % DEPTH, thread() // DEPTH + done // DEPTH
            else:
                k, along = thread() // side + done // side, thread() % side
            # Past the last line it holds values whose results are never stored.
            line = self.line(operand, minimum(self._corner[operand] + along, last))
            shares.append(_Share(line, k, panel + (k * pitch + along), DEPTH * pitch))
        return shares

    def _multiply(self, panels: Sequence[Pointer], totals: Sequence[Variable]) -> None:
        shape = self.tile.shape
        for k in range(DEPTH):
            left, right = (
                [(panel + own + (k * pitch + n * span)).load(PATCH) for n in range(shape.patches)]
                for panel, own, pitch, span in zip(
                    panels, self._own, self._pitches, shape.spans, strict=True
                )
            )
            pairs = [(take([a], [n]), b) for a in left for n in range(PATCH) for b in right]
            for (a, b), total in zip(pairs, totals, strict=True):
                is_float = self._element_type.is_float
                total.set(multiply_add(a, b, total.get()) if is_float else a * b + total.get())

    def _epilogue(self, totals: Sequence[Variable]) -> None:
        """Apply the fused computation and store.

        It is a loop, so that the code is printed once. Each turn picks its results by comparing,
        since an array with a run-time index would lie in local memory.
        """
        shape, lanes = self.tile.shape, self.tile.accessors[-1].lanes
        width = shape.patches * PATCH
        with loop(0, len(totals)) as number:
            four = Variable(totals[0].get())
            for n, total in list(enumerate(totals))[1:]:
                four.set(where(number == n, total.get(), four.get()))
            with loop(0, PATCH, lanes) as lane:
                places = (number * PATCH + lane) // width, (number * PATCH + lane) % width
                row, column = (
                    corner + own + along // PATCH * span + along % PATCH
                    for corner, own, along, span in zip(
                        self._corner, self._own, places, shape.spans, strict=True
                    )
                )
                product = take([four.get()], range(lanes))
                for first in range(lanes, PATCH, lanes):
                    later = take([four.get()], range(first, first + lanes))
                    product = where(lane == first, later, product)
                with when((row < self.size("rows")) & (column < self.size("columns"))):
                    self._store(product, self.position(row, column))

    def _store(self, product: Expr, position: Position) -> None:
        after = self.tile.after

        def fetch(number: int) -> Expr | None:
            if number == 0:
                return product.to(self.tile.accessors[A].element_type)
            return self.accessors[number + 1].load(position) if number < len(after.inputs) else None

        values = Evaluation(after, fetch)
        outputs = self.accessors[len(after.inputs) + 1 :]
        for accessor, number in zip(outputs, after.outputs, strict=True):
            accessor.store(position, values.stored(number))


class _Share(NamedTuple):
    """One element of every slice."""

    line: Callable[[Expr], Expr]
    k: Expr  # Within a slice.
    place: Pointer  # In the first set of shared memory.
    set_length: int

    def load(self, start: Expr, stop: Expr) -> Expr:
        """Zero past the end of K."""
        value = self.line(minimum(start + self.k, stop - 1)).to(self.place.element_type)
        return where(start + self.k < stop, value, 0)

    def store(self, which_set: Expr, value: Expr) -> None:
        self.place[which_set * self.set_length] = value
