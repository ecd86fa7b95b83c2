"""Picks a schedule for a convolution, and first copies x into the layout that it needs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.conv import along_rows, depthwise, direct, packing
from strida.backends.cpu.conv.layer import Layer
from strida.backends.cpu.conv.winograd import forward as winograd
from strida.backends.cpu.conv.workspace import Workspace
from strida.backends.cpu.gemm import few_rows
from strida.backends.cpu.narrow.gemm import plan_widened
from strida.core import settings
from strida.core.dtypes import is_half
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lib.window.nest import ABSENT
from strida.ops.attributes import NoAttributes
from strida.ops.computation import Fused, as_fused
from strida.ops.convolution import Convolution

# The cost model, in cycles of one core. A network's weights seldom stay in a near cache.
VECTOR_PRODUCTS_PER_CYCLE = 2
WEIGHT_BYTES_PER_CYCLE = 5
CYCLES_PER_TRANSFORMED_VECTOR = 5


class Choice(NamedTuple):
    winograd_side: int | None = None  # 0 for none. None leaves it to the cost model.
    blocks: direct.Choice = direct.Choice()


CHOICES = (
    Choice(),
    *(Choice(side) for side in (0, *winograd.SIDES)),
    Choice(0, direct.Choice(pixels=48)),
    Choice(0, direct.Choice(pixels=288)),
    Choice(0, direct.Choice(slice_bytes=16 * 2**10)),
    Choice(0, direct.Choice(slice_bytes=128 * 2**10)),
)


def plan(
    target: Target,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: Convolution | Fused[Convolution],
    choice: Choice = CHOICES[0],
) -> list[Launch]:
    convolution, _, after = as_fused(attributes)
    layer = Layer.of(target, [*inputs, *outputs], convolution, after)
    if along_rows.applies(layer):
        return along_rows.plan(layer)
    side = choice.winograd_side
    if convolution.is_direct or not (winograd.applies(layer) and settings.allows_winograd()):
        side = 0
    elif side is None:
        side = min((0, *winograd.SIDES), key=lambda side: _cycles(layer, side))
    return _launches(layer, side, choice)


def plan_linear(
    target: Target,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: NoAttributes | Fused[NoAttributes],
    choice: Choice = CHOICES[0],
) -> list[Launch]:
    """A product with a constant matrix, packed once. With many rows it is a 1x1 convolution."""
    (a, b, *others), rank = [*inputs, *outputs], len(inputs[0].shape)
    weights = Strided((*b.shape[::-1], 1, 1, 1), b.dtype, (*b.strides[::-1], 0, 0, 0))
    if launch := few_rows.plan(target, [a, b, *others], as_fused(attributes).after):
        return [packing.plan(weights, 1, launch.config.tile.nr), launch]

    def channels_second(x: Strided) -> Strided:
        if not x.shape:
            return x
        shape, _, strides = x.with_rank(rank).with_rank(5)
        return Strided(
            (shape[1], shape[4], 1, *shape[2:4]),
            x.dtype,
            (strides[1], strides[4], 0, *strides[2:4]),
        )

    arrays = [channels_second(a), weights, *map(channels_second, others)]
    windows = [ABSENT._replace(size=size, outputs=size) for size in arrays[0].shape[2:]]
    return _launches(Layer(target, arrays, windows, 1, as_fused(attributes).after), 0, choice)


def plan_packed(
    target: Target,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: NoAttributes | Fused[NoAttributes],
    choice: Choice = CHOICES[0],
) -> list[Launch] | None:
    """As `plan_linear`, for a matrix that is in panels already. None if they do not fit."""
    a, panels, *others = inputs
    count, depth, nr = panels.shape
    matrix = Strided((depth, count * nr), panels.dtype, (count * nr, 1))
    operands = [a, matrix, *others]
    if is_half(panels.dtype):
        pack, *launches = plan_widened(target, operands, outputs, attributes)
    else:
        pack, *launches = plan_linear(target, operands, outputs, attributes, choice)
    is_dense = panels.strides[1:] == (nr, 1) and (count == 1 or panels.strides[0] == depth * nr)
    return launches if is_dense and pack.config.nr == nr else None


def _cycles(layer: Layer, side: int) -> float:
    rows = math.prod(winograd.squares_of(layer, side)) if side else layer.pixels
    layers = layer.windows[0].window
    points = (side + 2) ** 2 if side else layer.taps // layers
    weights = points * layers * layer.inputs * layer.outputs
    vectors = rows * points * (layers * layer.inputs + layer.outputs) / layer.lanes if side else 0
    return (
        rows * weights / layer.lanes / VECTOR_PRODUCTS_PER_CYCLE
        + weights * layer.element_type.bytes / WEIGHT_BYTES_PER_CYCLE
        + vectors * CYCLES_PER_TRANSFORMED_VECTOR
    )


def _launches(layer: Layer, side: int, choice: Choice) -> list[Launch]:
    workspace = Workspace(layer, range(len(layer.arrays)))
    if side or depthwise.applies(layer) or not direct.uses_offsets(layer):
        workspace.put_channels_last(0)
    elif layer.is_clipped:
        workspace.pad_x()
    layer = workspace.layer
    if depthwise.applies(layer):
        pack, main = depthwise.plan(layer)
    else:
        pack, main = winograd.plan(layer, side) if side else direct.plan(layer, choice.blocks)
    return [pack, *workspace.launches(main)]
