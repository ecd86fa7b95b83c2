"""The kernel of the median's gradient, which computes one element of dx at a time."""

from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.pooling.index_space import IndexSpace
from strida.backends.cpu.pooling.sorting.task import loader, view_configs
from strida.backends.cpu.pooling.tiles import Box, Tiling
from strida.backends.cpu.pooling.views import ArrayView, ViewConfig, WindowSpot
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
    total: Type


def plan(
    target: Target, inputs: Sequence[Strided], outputs: Sequence[Strided], pooling: Pooling
) -> list[Launch]:
    x, dy, *_ = arrays = [*inputs, *outputs]
    nest = WindowNest.of(pooling.geometry(x.shape), arrays)
    views, sizes = view_configs(nest, arrays, [0] * len(arrays))
    tiling = Tiling.of(nest.inputs, Six(*[1] * 6), x.spec.nbytes * nest.overlap)
    total = total_type(Type.of(dy.dtype), nest.overlap)
    config = Config(nest.configs, views, nodata_of(pooling, x.dtype), total)
    sizes |= tiling.sizes() | parameter_sizes(pooling, x.dtype)
    return [Launch(generate, config, sizes, tiling.chunks)]


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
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
