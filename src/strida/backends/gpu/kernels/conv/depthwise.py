"""Depthwise convolution with channels innermost.

A thread has a few channels of a few neighbouring pixels in a row. Their windows overlap, so it
loads each element under them once, and each weight once for them all.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from strida.backends.gpu.codegen.calling import GpuArguments, launch_of
from strida.backends.gpu.kernels.accessors import Accessor, AccessorConfig, lanes_for, own_index
from strida.backends.gpu.kernels.conv.layer import Layer, W, X, split_strides
from strida.backends.gpu.kernels.epilogue import picked, store_through
from strida.backends.gpu.kernels.gemm.product import accumulated
from strida.backends.gpu.target import GpuTarget
from strida.core.rounding import ceil_div
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import TRUE, Expr, constant
from strida.kernel.lib.axes import Position
from strida.ops.computation import Computation

PIXELS, MOST_CHANNELS = 4, 4  # Of a thread.
LONGEST_ROW = 11  # Of a window. Its taps are unrolled.


class Config(NamedTuple):
    """The arrays are x, the packed weights, and those of `after`."""

    after: Computation
    accessors: tuple[AccessorConfig, ...]
    row_axis: int
    window: int  # These three are along the row.
    stride: int
    dilation: int


def suits(layer: Layer) -> bool:
    is_depthwise = layer.outputs == 1 and layer.w.shape[1] == 1
    return is_depthwise and layer.has_channels_last and layer.w.shape[-1] <= LONGEST_ROW


def plan(
    target: GpuTarget, layer: Layer, others: Sequence[Strided], after: Computation
) -> list[Launch]:
    (x, w, y, convolution), arrays = layer, [layer.x, layer.packed_weights(), *others]
    lanes = min(lanes_for(y.shape[1], x.dtype.itemsize), MOST_CHANNELS)
    accessors = tuple(
        AccessorConfig.of(Type.of(each.dtype), lanes, *split_strides(each, layer.ndim, int(n != W)))
        for n, each in enumerate(arrays)
    )
    runs, vectors = ceil_div(y.shape[-1], PIXELS), y.shape[1] // lanes
    threads = layer.pixels // y.shape[-1] * runs * vectors
    sizes = layer.sizes(arrays) | {"threads": threads, "runs": runs, "vectors": vectors}
    along_row = w.shape[-1], convolution.stride[-1], convolution.dilation[-1]
    config = Config(after, accessors, layer.ndim - 1, *along_row)
    largest = layer.largest_index + PIXELS * convolution.stride[-1]
    return [layer.packing(target), launch_of(generate, config, sizes, threads, arrays, largest)]


def generate(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    accessors = [
        Accessor(arguments, n, each, "axis 0" if n == W else "axis 1")
        for n, each in enumerate(config.accessors)
    ]
    at = _first_result(config, arguments, own_index(arguments, block))
    totals = _sums_of_products(config, accessors, at)
    with loop(0, PIXELS) as n:
        along = at[config.row_axis] + n
        with when(along < arguments.size(f"{config.row_axis}.outputs")):
            named = ((f"axis {axis}", x) for axis, x in (at | {config.row_axis: along}).items())
            position = Position(arguments, tuple(named))
            store_through(config.after, accessors, picked(totals, n), position)


def _first_result(config: Config, arguments: GpuArguments, index: Expr) -> dict[int, Expr]:
    """A thread's coordinates, by axis."""
    index, vector = arguments.divided(index, "vectors")
    index, run = arguments.divided(index, "runs")
    at = {1: vector * config.accessors[X].lanes, config.row_axis: run * PIXELS}
    for axis in reversed(range(2, config.row_axis)):
        index, at[axis] = arguments.divided(index, f"{axis}.outputs")
    return at | {0: index}


def _sums_of_products(
    config: Config, accessors: Sequence[Accessor], at: dict[int, Expr]
) -> list[Expr]:
    x, w = accessors[X], accessors[W]
    arguments, size = x.arguments, x.arguments.size
    type, row = x.config.element_type.computed, f"axis {config.row_axis}"
    totals = [Variable(constant(0, type.vector(x.config.lanes))) for _ in range(PIXELS)]
    element = Position(arguments).moved("axis 0", at[0]).moved("axis 1", at[1])
    tap, is_real = Position(arguments).moved("axis 0", at[1]), TRUE
    with ExitStack() as loops:
        for axis in range(2, config.row_axis):
            outer = loops.enter_context(loop(0, size(f"{axis}.window")))
            start = at[axis] * size(f"{axis}.stride") - size(f"{axis}.before")
            place = start + outer * size(f"{axis}.dilation")
            is_real &= (place >= 0) & (place < size(f"{axis}.size"))
            element, tap = element.moved(f"axis {axis}", place), tap.moved(f"axis {axis}", outer)
        start = at[config.row_axis] * config.stride - size(f"{config.row_axis}.before")
        loaded: dict[int, Expr] = {}
        for number in range(config.window):
            weights = w.load(tap.moved(row, constant(number))).to(type)
            for pixel, total in enumerate(totals):
                if (offset := pixel * config.stride + number * config.dilation) not in loaded:
                    place = start + offset
                    is_inside = is_real & (place >= 0) & (place < size(f"{config.row_axis}.size"))
                    loaded[offset] = x.load_if(is_inside, element.moved(row, place)).to(type)
                total.set(accumulated(loaded[offset], weights, total.get()))
    return [total.get() for total in totals]
