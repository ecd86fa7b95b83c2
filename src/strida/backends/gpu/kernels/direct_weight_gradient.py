"""The gradient by the weights of narrow groups, with a team of threads for each weight."""

from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.gpu.codegen.calling import GpuArguments, launch_of
from strida.backends.gpu.kernels.teams import Team, TeamConfig
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import TRUE, Expr, minimum, where
from strida.kernel.lib.axes import Position, stride_names
from strida.kernel.lib.reductions import Reduction
from strida.ops.convolution import WeightGradient

X, DY, DW = range(3)


class Config(NamedTuple):
    element_type: Type
    rank: int
    team: TeamConfig


def plan(
    inputs: Sequence[Strided], outputs: Sequence[Strided], attributes: WeightGradient
) -> list[Launch]:
    x, dy, dw = arrays = [*inputs, *outputs]
    convolution, pixels = attributes.convolution, dy.spec.size // dy.shape[1]
    sizes = {"weights": dw.spec.size, "pixels": pixels, "channels": dw.shape[0]}
    sizes |= {"inputs": dw.shape[1], "outputs": dw.shape[0] // convolution.groups}
    for axis, strides in enumerate(zip(*[array.strides for array in arrays], strict=True)):
        sizes.update(zip(stride_names(f"axis {axis}", len(arrays)), strides, strict=True))
    every = convolution.windows(x.shape, dw.shape)
    for axis, windows in enumerate(every, 2):
        sizes |= {f"{axis}.{field}": value for field, value in windows._asdict().items()}
    team = TeamConfig.of(dw.spec.size, pixels, is_spread=dy.strides[1] == 1)
    config, largest = (
        Config(Type.of(x.dtype), len(x.shape), team),
        max(w.before + w.size + w.after for w in every),
    )
    return [launch_of(generate, config, sizes, dw.spec.size * team.size, arrays, largest)]


def generate(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    team, reduction, size = (
        Team(config.team, block),
        Reduction("sum", config.element_type),
        arguments.size,
    )
    is_wanted = team.number < size("weights")  # The other teams still come to every barrier.
    # Neighbouring teams have neighbouring output channels, as they lie in dy.
    weight: dict[int, Expr] = {}
    rest, weight[0] = arguments.divided(minimum(team.number, size("weights") - 1), "channels")
    rest, weight[1] = arguments.divided(rest, "inputs")
    for axis in range(2, config.rank):
        rest, weight[axis] = arguments.divided(rest, f"{axis}.window")
    total = [Variable(reduction.identity(1)) for _ in range(reduction.parts)]
    with loop(team.member, where(is_wanted, size("pixels"), 0), team.size) as pixel:
        added = reduction.added(
            [part.get() for part in total], _product(config, arguments, weight, pixel)
        )
        for part, value in zip(total, added, strict=True):
            part.set(value)
    (result,) = team.combined(
        (reduction.result([part.get() for part in total]),), reduction.combine_states
    )
    with when(is_wanted & (team.member == 0)):
        arguments.buffer(DW, config.element_type)[_offset(arguments, DW, weight)] = result


def _offset(arguments: GpuArguments, array: int, at: dict[int, Expr]) -> Expr:
    return Position(arguments, tuple((f"axis {n}", value) for n, value in at.items())).offset(array)


def _product(config: Config, arguments: GpuArguments, weight: dict[int, Expr], pixel: Expr) -> Expr:
    size, group = arguments.size, arguments.divided(weight[0], "outputs")[0]
    output, element, is_real = {1: weight[0]}, {1: group * size("inputs") + weight[1]}, TRUE
    for axis in reversed(range(2, config.rank)):
        pixel, output[axis] = arguments.divided(pixel, f"{axis}.outputs")
        start = output[axis] * size(f"{axis}.stride") - size(f"{axis}.before")
        element[axis] = start + weight[axis] * size(f"{axis}.dilation")
        is_real &= (element[axis] >= 0) & (element[axis] < size(f"{axis}.size"))
    output[0] = element[0] = pixel
    x = arguments.buffer(X, config.element_type)[where(is_real, _offset(arguments, X, element), 0)]
    product: Expr = (
        where(is_real, x, 0)
        * arguments.buffer(DY, config.element_type)[_offset(arguments, DY, output)]
    )
    return product
