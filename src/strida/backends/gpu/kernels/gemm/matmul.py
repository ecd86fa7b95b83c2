"""The kernels of `matmul`, of `matmul_widened`, and of `matmul_integer`."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.gpu.codegen.calling import GpuArguments, launch_of
from strida.backends.gpu.kernels.accessors import AccessorConfig, lanes_for
from strida.backends.gpu.kernels.epilogue import arrays_in, epilogue_or_copy
from strida.backends.gpu.kernels.gemm.few_rows import FewRows
from strida.backends.gpu.kernels.gemm.product import LINES, A, B, Line, Product, ProductConfig
from strida.backends.gpu.kernels.gemm.tile import Tile
from strida.backends.gpu.target import GpuTarget
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.types import INT32, Type
from strida.kernel.lang.values import Expr
from strida.kernel.lib.axes import Axis, Position, describe, matmul_axes, stride_names, volume
from strida.ops.attributes import NoAttributes
from strida.ops.computation import Computation, Fused, as_fused

ZERO_POINTS = 2  # Those of A and then of B follow the operands.


class Config(NamedTuple):
    schedule: Tile | FewRows
    product: ProductConfig
    batch_axes: int


class Matrices:
    """What a planner knows of a batch of products. Further operands broadcast to the result."""

    def __init__(self, arrays: Sequence[Strided], after: Computation | None) -> None:
        (a, b, *_), y = arrays, arrays[-1]
        self._types = [Type.of(x.dtype) for x in arrays]
        self._after = epilogue_or_copy(after, y.dtype)
        self._batch, *self._lines = matmul_axes(y.shape, arrays)
        self._depth = Axis(a.shape[-1], (a.strides[-1], b.strides[-2]))
        self._itemsize = Type.of(self._after.inputs[0]).computed.bytes

    def planned(self, target: GpuTarget, tile: Tile | None) -> tuple[Config, dict[str, int]]:
        """The configuration and the sizes."""
        (down, across), depth, count = self._lines, self._depth, len(self._types)
        extents = volume(self._batch), down.size, across.size
        few_rows = None if tile else FewRows.of(down.size, depth.size)
        schedule = few_rows or Tile.of(target, *extents, self._itemsize, tile)
        product = self._product(schedule)
        sizes = schedule.sizes(product, *extents) | {"depth": depth.size}
        for name, axis in (("rows", down), ("columns", across), ("depth", depth)):
            sizes.update(zip(stride_names(name, len(axis.strides)), axis.strides, strict=True))
        return Config(schedule, product, describe(sizes, "batch", self._batch, count)), sizes

    def _product(self, schedule: Tile | FewRows) -> ProductConfig:
        are_deep = self._depth.strides[A] == 1, self._depth.strides[B] == 1
        a, b = (self._operand(n, are_deep[n], schedule.most_lanes(n, are_deep[n])) for n in (A, B))
        stored = min(lanes_for(self._lines[B].size, self._itemsize), schedule.result_lanes)
        loaded, operands = 1 if are_deep[B] else b.lanes, len(self._types) - arrays_in(self._after)
        others = [
            self._along_columns(n, loaded if n < operands else stored)
            for n in range(B + 1, len(self._types))
        ]
        return ProductConfig(self._after, (a, b, *others), are_deep)

    def _operand(self, n: int, is_deep: bool, most_lanes: int) -> AccessorConfig:
        along, other = (self._depth, self._lines[n]) if is_deep else (self._lines[n], self._depth)
        strides = [axis.strides[n] for axis in (other, *self._batch)]
        return AccessorConfig.widest(
            self._types[n], most_lanes, along.size, along.strides[n], strides
        )

    def _along_columns(self, n: int, lanes: int) -> AccessorConfig:
        step, *strides = (axis.strides[n] for axis in (*self._lines[::-1], *self._batch))
        return AccessorConfig.of(self._types[n], lanes, step, strides)


def plan(
    target: GpuTarget,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: NoAttributes | Fused[NoAttributes],
    tile: Tile | None = None,
) -> list[Launch]:
    """Halves are widened as they are loaded, so B may be narrower than A."""
    arrays = [*inputs, *outputs]
    config, sizes = Matrices(arrays, as_fused(attributes).after).planned(target, tile)
    return [launch_of(generate, config, sizes, sizes["threads"], arrays)]


def plan_integer(
    target: GpuTarget,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: NoAttributes | Fused[NoAttributes],
    tile: Tile | None = None,
) -> list[Launch]:
    arrays = [*inputs, *outputs]
    config, sizes = Matrices(arrays, as_fused(attributes).after).planned(target, tile)
    return [launch_of(generate_integer, config, sizes, sizes["threads"], arrays)]


def generate(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    product_of = functools.partial(Matmul, config, arguments)
    config.schedule.emit(config.product, product_of, arguments, block)


def generate_integer(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    product_of = functools.partial(_IntegerMatmul, config, arguments)
    config.schedule.emit(config.product, product_of, arguments, block)


class Matmul(Product):
    def __init__(self, config: Config, arguments: GpuArguments, batch: Expr) -> None:
        super().__init__(config.product, arguments)
        self.matrix = Position(arguments).unravelled("batch", config.batch_axes, batch)

    def line(self, operand: int, index: Expr) -> Line:
        start = self.matrix.moved(LINES[operand], index)
        return lambda k: self.accessors[operand].load(start.moved("depth", k))

    def position(self, row: Expr, column: Expr) -> Position:
        return self.matrix.moved("rows", row).moved("columns", column)


class _IntegerMatmul(Matmul):
    def line(self, operand: int, index: Expr) -> Line:
        levels, number = super().line(operand, index), ZERO_POINTS + operand
        if number >= len(self.accessors) - arrays_in(self.config.after):
            return levels
        zero = self.accessors[number].load(self.matrix.moved(LINES[operand], index)).to(INT32)
        return lambda k: levels(k).to(INT32) - zero
