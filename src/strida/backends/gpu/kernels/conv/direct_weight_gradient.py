"""The gradient by the weights of narrow groups, with teams of threads for each weight."""

from typing import NamedTuple

from strida.backends.gpu.codegen.calling import GpuArguments, launch_of
from strida.backends.gpu.kernels.conv import parts
from strida.backends.gpu.kernels.conv.layer import Layer
from strida.backends.gpu.kernels.conv.parts import DW, DY, X
from strida.backends.gpu.kernels.teams import Team, TeamConfig
from strida.backends.gpu.target import GpuTarget
from strida.core.rounding import ceil_div
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import TRUE, Expr, minimum, where
from strida.kernel.lib.axes import Position
from strida.kernel.lib.reductions import Reduction


class Config(NamedTuple):
    element_type: Type
    rank: int
    team: TeamConfig


def plan(target: GpuTarget, layer: Layer) -> list[Launch]:
    x, dw, dy, _ = layer
    team = TeamConfig.of(target, dw.spec.size, layer.pixels, is_spread=dy.strides[1] == 1)
    wanted = ceil_div(target.wanted_threads, dw.spec.size * team.size)
    sizes = layer.sizes(arrays := [x, dy, dw]) | parts.part_sizes(layer, wanted)
    sizes |= {"weights": dw.spec.size, "channels": dw.shape[0]}
    sizes |= {"inputs": dw.shape[1], "outputs": layer.outputs}
    config, threads = Config(Type.of(x.dtype), layer.ndim, team), sizes["workspace"] * team.size
    first = launch_of(generate, config, sizes, threads, arrays, layer.largest_index)
    return parts.with_sum_of_parts(first, dw)


def generate(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    team, reduction, size = (
        Team(config.team, block),
        Reduction("sum", config.element_type),
        arguments.size,
    )
    is_wanted = team.number < size("workspace")  # The other teams still come to every barrier.
    # Neighbouring teams have neighbouring output channels, as they lie in dy.
    weight: dict[int, Expr] = {}
    part, rest = arguments.divided(minimum(team.number, size("workspace") - 1), "weights")
    rest, weight[0] = arguments.divided(rest, "channels")
    rest, weight[1] = arguments.divided(rest, "inputs")
    for axis in range(2, config.rank):
        rest, weight[axis] = arguments.divided(rest, f"{axis}.window")
    total = [Variable(reduction.identity(1)) for _ in range(reduction.parts)]
    first, stop = parts.pixels_of(arguments, part)
    with loop(first + team.member, where(is_wanted, stop, 0), team.size) as pixel:
        added = reduction.added(
            [each.get() for each in total], _product(config, arguments, weight, pixel)
        )
        for each, value in zip(total, added, strict=True):
            each.set(value)
    (result,) = team.combined(
        (reduction.result([each.get() for each in total]),), reduction.combine_states
    )
    with when(is_wanted & (team.member == 0)):
        offset = part * size("weights") + _offset(arguments, DW, weight)
        arguments.buffer(DW, config.element_type)[offset] = result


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
