"""Picks the schedule of median or mode pooling, and has the median's gradient."""

from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.pooling.reduction import IndexSpace
from strida.backends.cpu.pooling.sorting.in_memory import InMemory
from strida.backends.cpu.pooling.sorting.in_registers import InRegisters
from strida.backends.cpu.pooling.sorting.task import Sorting, loader
from strida.backends.cpu.pooling.tiles import Box, Tiling
from strida.backends.cpu.pooling.views import Access, ArrayView, ViewConfig, WindowSpot
from strida.core.dtypes import Number
from strida.core.spec import Strided
from strida.kernel.lang.calling import Arguments, Launch
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr
from strida.kernel.lib.window.axis import AxisConfig
from strida.kernel.lib.window.choice import total_type
from strida.kernel.lib.window.nest import Six, WindowNest
from strida.kernel.lib.window.parameters import Parameter, nodata_of, parameter_sizes, read
from strida.kernel.lib.window.single import median_gradient
from strida.ops.pooling.attributes import Pooling


class Config(NamedTuple):
    axes: Six[AxisConfig]
    views: tuple[ViewConfig, ...]
    nodata: Number | Parameter | None
    reducer: str = ""
    schedule: InRegisters | InMemory | None = None
    total: Type | None = None  # Of a gradient.


def _views(
    nest: WindowNest, arrays: Sequence[Strided], steps: Sequence[int], slides: bool = False
) -> tuple[tuple[ViewConfig, ...], dict[str, int]]:
    accesses = list(map(Access, map(str, range(len(arrays))), arrays, nest.strides, steps))
    sizes, traffic = nest.sizes(), sum(array.spec.nbytes for array in arrays)
    for access in accesses:
        sizes |= access.sizes()
    return tuple(access.config(traffic, is_left_to_hardware=slides) for access in accesses), sizes


def plan(
    target: Target, inputs: Sequence[Strided], outputs: Sequence[Strided], pooling: Pooling
) -> list[Launch]:
    x, y = arrays = [*inputs, *outputs]
    nest, element_type = WindowNest.of(pooling.geometry(x.shape), arrays), Type.of(x.dtype).computed
    lanes = target.vector_bits // element_type.bits
    schedule = InRegisters.choose(nest, lanes, pooling) or InMemory.of(nest, lanes)
    views, sizes = _views(nest, arrays, schedule.steps(nest), nest.overlap > 1)
    work = x.spec.nbytes + y.spec.nbytes * (nest.volume if isinstance(schedule, InMemory) else 1)
    tiling = Tiling.of(nest.outputs, schedule.grain(nest), work)
    config = Config(nest.configs, views, nodata_of(pooling, x.dtype), pooling.reducer, schedule)
    sizes |= tiling.sizes() | {"volume": nest.volume} | parameter_sizes(pooling, x.dtype)
    return [
        Launch(generate, config, sizes, tiling.chunks, schedule.scratch_bytes(nest, element_type))
    ]


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    assert config.schedule is not None
    x, y = (ArrayView(target, arguments, n, str(n), view) for n, view in enumerate(config.views))
    space = IndexSpace(arguments, config.axes)
    box = Box.of_chunk(arguments, chunk, Six(*(axis.outputs for axis in space.axes)))
    config.schedule.emit(
        Sorting(target, space, x, y, config.reducer, read(config.nodata, arguments)), box
    )
    y.close()


def plan_gradient(
    target: Target, inputs: Sequence[Strided], outputs: Sequence[Strided], pooling: Pooling
) -> list[Launch]:
    x, dy, *_ = arrays = [*inputs, *outputs]
    nest = WindowNest.of(pooling.geometry(x.shape), arrays)
    views, sizes = _views(nest, arrays, [0] * len(arrays))
    tiling = Tiling.of(nest.inputs, Six(*[1] * 6), x.spec.nbytes * nest.overlap)
    total = total_type(Type.of(dy.dtype), nest.overlap)
    config = Config(nest.configs, views, nodata_of(pooling, x.dtype), total=total)
    sizes |= tiling.sizes() | parameter_sizes(pooling, x.dtype)
    return [Launch(generate_gradient, config, sizes, tiling.chunks)]


def generate_gradient(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    assert config.total is not None
    x, dy, y, dx = (
        ArrayView(target, arguments, n, str(n), view) for n, view in enumerate(config.views)
    )
    space = IndexSpace(arguments, config.axes)
    box = Box.of_chunk(arguments, chunk, Six(*(axis.size for axis in space.axes)))
    nodata = read(config.nodata, arguments)
    with box.each_element() as element:
        loads = loader(x), loader(dy), loader(y)
        total = median_gradient(space.axes, element, space.index, loads, nodata, config.total)
        dx.store(WindowSpot(element, Lanes(1)), total)
