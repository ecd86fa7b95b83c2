"""Convolution of narrow groups, with a thread for each result."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from strida.backends.gpu.codegen.calling import GpuArguments, launch_of
from strida.backends.gpu.kernels.accessors import REPEATED, Accessor, AccessorConfig, own_index
from strida.backends.gpu.kernels.conv.layer import Layer
from strida.backends.gpu.kernels.epilogue import store_through
from strida.backends.gpu.kernels.gemm.product import accumulated
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.control import loop
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, constant
from strida.kernel.lib.axes import Position
from strida.kernel.lib.window.axis import AxisConfig, WindowAxis
from strida.ops.computation import Computation


class Config(NamedTuple):
    """The arrays are x, the weights, the further inputs of `after`, and its outputs."""

    after: Computation
    element_types: tuple[Type, ...]
    dilations: tuple[int, ...]
    order: tuple[int, ...]  # Of the result's axes in memory.


def plan(layer: Layer, others: Sequence[Strided], after: Computation) -> list[Launch]:
    (_, w, y, convolution), arrays = layer, [layer.x, layer.w, *others]
    sizes = layer.sizes(arrays) | {f"axis {n}": extent for n, extent in enumerate(y.shape)}
    sizes |= {"threads": y.spec.size, "inputs": w.shape[1], "outputs": layer.outputs}
    element_types = tuple(Type.of(array.dtype) for array in arrays)
    config = Config(after, element_types, convolution.dilation, y.memory_order())
    return [launch_of(generate, config, sizes, y.spec.size, arrays, layer.largest_index)]


def generate(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    x, w, *_ = accessors = [
        Accessor(arguments, n, AccessorConfig(element_type, 1, REPEATED))
        for n, element_type in enumerate(config.element_types)
    ]
    index, at = own_index(arguments, block), {}
    for axis in reversed(config.order):
        index, at[axis] = arguments.divided(index, f"axis {axis}")
    total = _sum_of_products(config, arguments, x, w, at)
    position = Position(arguments, tuple((f"axis {axis}", value) for axis, value in at.items()))
    store_through(config.after, accessors, total, position)


def _sum_of_products(
    config: Config, arguments: GpuArguments, x: Accessor, w: Accessor, at: dict[int, Expr]
) -> Expr:
    total = Variable(constant(0, config.element_types[0]))
    element, tap = (Position(arguments).moved("axis 0", at[axis]) for axis in (0, 1))
    first_channel = arguments.divided(at[1], "outputs")[0] * arguments.size("inputs")
    with ExitStack() as loops:
        for number, dilation in enumerate(config.dilations, 2):
            sliding = AxisConfig("sliding", None, None, dilation, clipped=True)
            axis = WindowAxis(sliding, lambda field, n=number: arguments.size(f"{n}.{field}"))  # type: ignore[misc]
            taps = axis.taps(at[number])
            place = taps.first + loops.enter_context(loop(0, taps.length)) * dilation
            element = element.moved(f"axis {number}", place)
            tap = tap.moved(f"axis {number}", (place - axis.start(at[number])) // dilation)
        with loop(0, arguments.size("inputs")) as channel:
            a, b = (
                x.load(element.moved("axis 1", first_channel + channel)),
                w.load(tap.moved("axis 1", channel)),
            )
            total.set(accumulated(a, b, total.get()))
    return total.get()
