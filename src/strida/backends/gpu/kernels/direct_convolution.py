"""Convolution of narrow groups, such as depthwise ones, with a thread for each result."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from strida.backends.gpu.codegen.calling import GpuArguments, launch_of
from strida.backends.gpu.kernels.accessors import REPEATED, Accessor, AccessorConfig, own_index
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.control import loop
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, constant, multiply_add
from strida.kernel.lib.axes import Position, stride_names
from strida.kernel.lib.evaluation import Evaluation
from strida.kernel.lib.window.axis import AxisConfig, WindowAxis
from strida.ops.computation import Computation, Fused, as_fused
from strida.ops.convolution import Convolution


class Config(NamedTuple):
    """The arrays are x, the weights, the further inputs of `after`, and its outputs."""

    after: Computation
    element_types: tuple[Type, ...]
    dilations: tuple[int, ...]
    order: tuple[int, ...]  # Of the result's axes in memory.


def plan(
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: Convolution | Fused[Convolution],
) -> list[Launch]:
    (x, w, *_), y, arrays = inputs, outputs[0], [*inputs, *outputs]
    convolution, _, after = as_fused(attributes)
    sizes = {
        "threads": y.spec.size,
        "inputs": w.shape[1],
        "outputs": w.shape[0] // convolution.groups,
    }
    columns = zip(*[array.strides_in(len(y.shape)) for array in arrays], strict=True)
    for axis, strides in enumerate(columns):
        sizes[f"axis {axis}"] = y.shape[axis]
        sizes.update(zip(stride_names(f"axis {axis}", len(arrays)), strides, strict=True))
    every = convolution.windows(x.shape, w.shape)
    for axis, windows in enumerate(every, 2):
        sizes |= {f"{axis}.{field}": value for field, value in windows._asdict().items()}
    element_types = tuple(Type.of(array.dtype) for array in arrays)
    config = Config(
        after or Computation((x.dtype,), (), (0,)),
        element_types,
        convolution.dilation,
        y.memory_order(),
    )
    largest = max(each.before + each.size + each.after for each in every)
    return [launch_of(generate, config, sizes, y.spec.size, arrays, largest)]


def generate(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    x, w, *others = (
        Accessor(arguments, n, AccessorConfig(element_type, 1, REPEATED))
        for n, element_type in enumerate(config.element_types)
    )
    index, at = own_index(arguments, block), {}
    for axis in reversed(config.order):
        index, at[axis] = arguments.divided(index, f"axis {axis}")
    total = _sum_of_products(config, arguments, x, w, at)
    position = Position(arguments, tuple((f"axis {axis}", value) for axis, value in at.items()))

    def fetch(number: int) -> Expr | None:
        if number == 0:
            return total
        return others[number - 1].load(position) if number < len(config.after.inputs) else None

    values = Evaluation(config.after, fetch)
    for accessor, number in zip(
        others[len(config.after.inputs) - 1 :], config.after.outputs, strict=True
    ):
        accessor.store(position, values.stored(number))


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
            total.set(multiply_add(a, b, total.get()) if a.type.is_float else a * b + total.get())
    return total.get()
