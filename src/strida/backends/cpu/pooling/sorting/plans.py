"""Picks the schedule of median or mode pooling."""

from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.pooling.index_space import IndexSpace
from strida.backends.cpu.pooling.sorting.in_memory import InMemory
from strida.backends.cpu.pooling.sorting.in_registers import InRegisters
from strida.backends.cpu.pooling.sorting.task import Sorting, view_configs
from strida.backends.cpu.pooling.tiles import Box, Tiling
from strida.backends.cpu.pooling.views import ArrayView, ViewConfig
from strida.core.dtypes import Number
from strida.core.spec import Strided
from strida.kernel.lang.calling import Arguments, Launch
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr
from strida.kernel.lib.window.axis import AxisConfig
from strida.kernel.lib.window.nest import Six, WindowNest
from strida.kernel.lib.window.parameters import Parameter, nodata_of, parameter_sizes, read
from strida.ops.pooling.attributes import Pooling


class Config(NamedTuple):
    axes: Six[AxisConfig]
    views: tuple[ViewConfig, ...]
    nodata: Number | Parameter | None
    reducer: str
    schedule: InRegisters | InMemory


def plan(
    target: Target, inputs: Sequence[Strided], outputs: Sequence[Strided], pooling: Pooling
) -> list[Launch]:
    x, y = arrays = [*inputs, *outputs]
    nest, element_type = WindowNest.of(pooling.geometry(x.shape), arrays), Type.of(x.dtype).computed
    lanes = target.vector_bits // element_type.bits
    schedule = InRegisters.choose(nest, lanes, pooling) or InMemory.of(nest, lanes)
    if isinstance(schedule, InMemory) and _slides(pooling, x):
        from strida.backends.cpu.filtering.plans import plan_median_pooling  # Slow to import.

        return plan_median_pooling(x, y, pooling)
    views, sizes = view_configs(nest, arrays, schedule.steps(nest), nest.overlap > 1)
    work = x.spec.nbytes + y.spec.nbytes * (nest.volume if isinstance(schedule, InMemory) else 1)
    tiling = Tiling.of(nest.outputs, schedule.grain(nest), work)
    config = Config(nest.configs, views, nodata_of(pooling, x.dtype), pooling.reducer, schedule)
    sizes |= tiling.sizes() | {"volume": nest.volume} | parameter_sizes(pooling, x.dtype)
    return [
        Launch(generate, config, sizes, tiling.chunks, schedule.scratch_bytes(nest, element_type))
    ]


def _slides(pooling: Pooling, x: Strided) -> bool:
    """Whether it is a median at every element, with so many results that sharing taps pays."""
    windows = pooling.geometry(x.shape).windows
    is_dense = all(w.stride == w.dilation == 1 for w in windows)
    return (
        pooling.reducer == "median"
        and is_dense
        and all(w.outputs >= w.window // 2 for w in windows)
    )


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    x, y = (ArrayView(target, arguments, n, str(n), view) for n, view in enumerate(config.views))
    space = IndexSpace(arguments, config.axes)
    box = Box.of_chunk(arguments, chunk, Six(*(axis.outputs for axis in space.axes)))
    config.schedule.emit(
        Sorting(target, space, x, y, config.reducer, read(config.nodata, arguments)), box
    )
    y.close()
