"""Median and mode pooling, with a thread for each result, and the median's gradient.

A thread has no room to sort, so it counts for each element how many others are equal or lower.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.gpu.codegen.calling import GpuArguments, launch_of
from strida.backends.gpu.kernels.accessors import Accessor, AccessorConfig, own_index
from strida.backends.gpu.kernels.windows import Grid, ThreadSpace, largest_index
from strida.backends.gpu.target import GpuTarget
from strida.core.dtypes import Number
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.control import when
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, constant, is_nan, where
from strida.kernel.lib.window.choice import total_type
from strida.kernel.lib.window.nest import Six, WindowNest
from strida.kernel.lib.window.parameters import Parameter, nodata_of, parameter_sizes, read
from strida.kernel.lib.window.single import Load, each_tap, median_gradient, takes_part
from strida.ops.pooling.attributes import Pooling


class Config(NamedTuple):
    grid: Grid
    accessors: tuple[AccessorConfig, ...]
    reducer: str
    nodata: Number | Parameter | None
    total: Type | None  # Of a gradient.


def plan(
    target: GpuTarget, inputs: Sequence[Strided], outputs: Sequence[Strided], pooling: Pooling
) -> list[Launch]:
    x, arrays, is_gradient = inputs[0], [*inputs, *outputs], len(inputs) > 1
    nest = WindowNest.of(pooling.geometry(x.shape), arrays)
    grid, pairs = Grid(nest.configs, 1), zip(arrays, nest.strides, strict=True)
    accessors = tuple(grid.accessor(Type.of(array.dtype), strides, 1) for array, strides in pairs)
    total = total_type(Type.of(outputs[0].dtype), nest.overlap) if is_gradient else None
    config = Config(grid, accessors, pooling.reducer, nodata_of(pooling, x.dtype), total)
    sizes = grid.sizes(nest, nest.inputs if is_gradient else nest.outputs)
    largest, parameters = largest_index(nest), parameter_sizes(pooling, x.dtype)
    return [launch_of(generate, config, sizes, sizes["threads"], arrays, largest, parameters)]


def generate(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    space, nodata = ThreadSpace(arguments, config.grid), read(config.nodata, arguments)

    def loader(accessor: Accessor) -> Load:
        return lambda element: accessor.load(space.position(element)).to(
            accessor.config.element_type.computed
        )

    *inputs, output = space.accessors(config.accessors)
    own, (x, *others) = space.first_element(own_index(arguments, block)), map(loader, inputs)
    if config.total:
        dy, y = others
        result = median_gradient(space.axes, own, space.index, (x, dy, y), nodata, config.total)
    else:
        result = _selected(config, space, x, own, nodata)
    output.store(space.position(own), result)


def _selected(
    config: Config, space: ThreadSpace, x: Load, window: Six[Expr], nodata: Number | Expr | None
) -> Expr:
    """The median or the mode: the lowest value that has the best score.

    A mode's score is its count. A median scores 1 if at least half the values are at or below it.
    """
    element_type = config.accessors[0].element_type.computed
    best = Variable(nodata if isinstance(nodata, Expr) else constant(nodata or 0, element_type))
    best_score, has_nan = Variable(0), Variable(False)
    with each_tap(space.axes, window) as element, when(takes_part(value := x(element), nodata)):
        present, matching = Variable(0), Variable(0)
        with each_tap(space.axes, window) as tap, when(takes_part(other := x(tap), nodata)):
            matches = other <= value if config.reducer == "median" else other == value
            present.set(present.get() + 1)
            matching.set(matching.get() + where(matches, 1, 0))
        score = matching.get()
        if config.reducer == "median":
            score = where(2 * score >= present.get(), 1, 0)
        with when(
            (score > best_score.get()) | ((score == best_score.get()) & (value < best.get()))
        ):
            best.set(value)
            best_score.set(score)
        has_nan.set(has_nan.get() | is_nan(value))
    return where(has_nan.get(), math.nan, best.get()) if best.type.is_float else best.get()
