"""The kernel of `matmul`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from strida.backends.gpu.codegen.calling import GpuArguments, launch_of
from strida.backends.gpu.codegen.dialects import THREADS
from strida.backends.gpu.kernels.gemm import GemmTile, TileConfig, TileShape
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.values import Expr, constant
from strida.kernel.lib.axes import Position, describe, matmul_axes, stride_names, volume
from strida.ops.attributes import NoAttributes
from strida.ops.computation import Fused, as_fused


class Config(NamedTuple):
    tile: TileConfig
    batch_axes: int


def plan(
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: NoAttributes | Fused[NoAttributes],
    shape: TileShape | None = None,
) -> list[Launch]:
    a, b, *_ = arrays = [*inputs, *outputs]
    batch, down, across = matmul_axes(outputs[0].shape, arrays)
    shape = shape or TileShape.of(volume(batch), down.size, across.size, a.dtype.itemsize)
    sizes = shape.sizes(down.size, across.size) | {"depth": a.shape[-1]}
    sizes |= {"depth stride 0": a.strides[-1], "depth stride 1": b.strides[-2]}
    for name, axis in (("rows", down), ("columns", across)):
        sizes.update(zip(stride_names(name, len(arrays)), axis.strides, strict=True))
    strides = list(zip(*(axis.strides for axis in (across, down, *batch)), strict=True))
    are_deep, after = (a.strides[-1] == 1, b.strides[-2] == 1), as_fused(attributes).after
    tile = TileConfig.of(shape, arrays, after, are_deep, across.size, strides)
    config = Config(tile, describe(sizes, "batch", batch, len(arrays)))
    blocks = volume(batch) * shape.tiles(down.size, across.size)
    return [launch_of(generate, config, sizes, blocks * THREADS, arrays)]


def generate(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    _MatmulTile(config, arguments, block).emit(constant(0), arguments.size("depth"))


class _MatmulTile(GemmTile):
    def __init__(self, config: Config, arguments: GpuArguments, block: Expr) -> None:
        super().__init__(config.tile, arguments, block)
        self._matrix = Position(arguments).unravelled("batch", config.batch_axes, self.batch)

    def line(self, operand: int, index: Expr) -> Callable[[Expr], Expr]:
        start = self._matrix.moved(("rows", "columns")[operand], index)
        return lambda k: self.accessors[operand].load(start.moved("depth", k))

    def position(self, row: Expr, column: Expr) -> Position:
        return self._matrix.moved("rows", row).moved("columns", column)
