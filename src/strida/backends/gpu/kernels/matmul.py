"""The GEMM kernel. A block computes one square tile of the result, through shared memory."""

from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.gpu.codegen.calling import (
    GpuArguments,
    barrier,
    launch_of,
    shared_array,
    thread,
)
from strida.backends.gpu.codegen.dialects import THREADS
from strida.backends.gpu.kernels.accessors import Accessor, AccessorConfig, lanes_for
from strida.core.rounding import ceil_div
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Pointer, Variable, local_array
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, constant, minimum, multiply_add, take, where
from strida.kernel.lib.axes import Position, describe, matmul_axes, stride_names, volume
from strida.kernel.lib.evaluation import Evaluation
from strida.ops.attributes import NoAttributes
from strida.ops.computation import Computation, Fused

# The threads form a square with this side, and each makes squares of PATCH x PATCH results.
SIDE, PATCH = 16, 4
SPAN = SIDE * PATCH
DEPTH = 8  # The length along K, the contracted axis, of the panels in shared memory.
# A larger tile loads less, but pays only if there are still enough tiles to fill the GPU.
FEWEST_LARGE_TILES = 128
CHOICES = (None, 1, 2)  # A thread's patches along each axis.


class Config(NamedTuple):
    """The arrays are the two operands, the further inputs of `after`, and its outputs."""

    after: Computation
    accessors: tuple[AccessorConfig, ...]
    are_deep: tuple[bool, bool]  # For each operand, whether it is dense along K.
    batch_axes: int
    patches: int


def plan(
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: NoAttributes | Fused[NoAttributes],
    patches: int | None = None,
) -> list[Launch]:
    a, b, *_ = arrays = [*inputs, *outputs]
    after = attributes.after if isinstance(attributes, Fused) else None
    batch, down, across = matmul_axes(outputs[0].shape, arrays)
    large_tiles = volume(batch) * (down.size // (2 * SPAN)) * (across.size // (2 * SPAN))
    patches = patches or 1 + (large_tiles >= FEWEST_LARGE_TILES and a.dtype.itemsize <= 4)
    tiles = [ceil_div(axis.size, SPAN * patches) for axis in (down, across)]
    sizes = {"rows": down.size, "columns": across.size, "depth": a.shape[-1]}
    sizes |= {"tiles down": tiles[0], "tiles across": tiles[1]}
    sizes |= {"depth stride 0": a.strides[-1], "depth stride 1": b.strides[-2]}
    for name, axis in (("rows", down), ("columns", across)):
        sizes.update(zip(stride_names(name, len(arrays)), axis.strides, strict=True))
    lanes = min(lanes_for(across.size, a.dtype.itemsize), PATCH)
    accessors = [
        AccessorConfig.of(
            Type.of(x.dtype),
            lanes if n > 1 else 1,
            across.strides[n],
            [axis.strides[n] for axis in (*batch, down)],
        )
        for n, x in enumerate(arrays)
    ]
    config = Config(
        after or Computation((a.dtype,), (), (0,)),
        tuple(accessors),
        (a.strides[-1] == 1, b.strides[-2] == 1),
        describe(sizes, "batch", batch, len(arrays)),
        patches,
    )
    return [
        launch_of(generate, config, sizes, volume(batch) * tiles[0] * tiles[1] * THREADS, arrays)
    ]


def generate(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    _GemmTile(config, arguments, block).emit()


class _GemmTile:
    def __init__(self, config: Config, arguments: GpuArguments, block: Expr) -> None:
        self.config, self.size, self.side = config, arguments.size, SPAN * config.patches
        self.accessors = [
            Accessor(arguments, n, each, "columns") for n, each in enumerate(config.accessors)
        ]
        self.element_type = config.accessors[0].element_type.computed
        rest, across = arguments.divided(block, "tiles across")
        rest, down = arguments.divided(rest, "tiles down")
        self.corner = down * self.side, across * self.side
        self.own = thread() // SIDE * PATCH, thread() % SIDE * PATCH  # The thread's first patch.
        self.matrix = Position(arguments).unravelled("batch", config.batch_axes, rest)
        self.pitch = self.side + PATCH  # So that a column falls into different banks.

    def emit(self) -> None:
        panels = [shared_array(self.element_type, DEPTH * self.pitch) for _ in range(2)]
        zero, patches = constant(0, self.element_type.vector(PATCH)), range(self.config.patches)
        totals = [Variable(zero) for _ in range(len(patches) ** 2 * PATCH)]
        with loop(0, self.size("depth"), DEPTH) as start:
            for operand, panel in enumerate(panels):
                self._fill(operand, panel, start)
            barrier()
            for k in range(DEPTH):
                left, right = (
                    [(panel + own + (k * self.pitch + n * SPAN)).load(PATCH) for n in patches]
                    for panel, own in zip(panels, self.own, strict=True)
                )
                pairs = [(take([a], [n]), b) for a in left for n in range(PATCH) for b in right]
                for (a, b), total in zip(pairs, totals, strict=True):
                    is_float = self.element_type.is_float
                    total.set(multiply_add(a, b, total.get()) if is_float else a * b + total.get())
            barrier()
        self._epilogue(totals)

    def _fill(self, operand: int, panel: Pointer, start: Expr) -> None:
        """Copy one operand's panel into shared memory.

        Past the end of K it holds zeros. Past the last row or column it holds values whose results
        are never stored.
        """
        name, depth = ("rows", "columns")[operand], self.size("depth")
        for first in range(0, DEPTH * self.side, THREADS):
            n = thread() + first
            k, along = (
                (n % DEPTH, n // DEPTH)
                if self.config.are_deep[operand]
                else (n // self.side, n % self.side)
            )
            position = self.matrix.moved(
                name, minimum(self.corner[operand] + along, self.size(name) - 1)
            )
            value = self.accessors[operand].load(
                position.moved("depth", minimum(start + k, depth - 1))
            )
            panel[k * self.pitch + along] = where(start + k < depth, value.to(self.element_type), 0)

    def _epilogue(self, totals: list[Variable]) -> None:
        """Apply the fused computation and store. It is a loop, so that the code is printed once."""
        results = local_array(self.element_type.vector(len(totals) * PATCH))
        for n, total in enumerate(totals):
            (results + n * PATCH).store(total.get())
        lanes, width = self.config.accessors[-1].lanes, self.config.patches * PATCH
        with loop(0, width * width, lanes) as iteration:
            row, column = (
                corner + own + along // PATCH * SPAN + along % PATCH
                for corner, own, along in zip(
                    self.corner, self.own, (iteration // width, iteration % width), strict=True
                )
            )
            with when((row < self.size("rows")) & (column < self.size("columns"))):
                position = self.matrix.moved("rows", row).moved("columns", column)
                self._store((results + iteration).load(lanes), position)

    def _store(self, product: Expr, position: Position) -> None:
        after = self.config.after

        def fetch(number: int) -> Expr | None:
            if number == 0:
                return product.to(self.config.accessors[0].element_type)
            return self.accessors[number + 1].load(position) if number < len(after.inputs) else None

        values = Evaluation(after, fetch)
        for accessor, number in zip(
            self.accessors[len(after.inputs) + 1 :], after.outputs, strict=True
        ):
            accessor.store(position, values.stored(number))
