"""Chooses the kernels of a convolution and of its weights' gradient."""

from collections.abc import Sequence

from strida.backends.gpu.kernels.conv import (
    depthwise,
    direct,
    direct_weight_gradient,
    implicit_gemm,
)
from strida.backends.gpu.kernels.conv.layer import Layer
from strida.backends.gpu.kernels.epilogue import epilogue_or_copy
from strida.backends.gpu.kernels.gemm.tile import Tile
from strida.backends.gpu.target import GpuTarget
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.ops.computation import Fused, as_fused
from strida.ops.convolution import Convolution, WeightGradient

# With fewer outputs in a group, most of a tile would be idle.
FEWEST_OUTPUTS = 8


def plan(
    target: GpuTarget,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: Convolution | Fused[Convolution],
    tile: Tile | None = None,
) -> list[Launch]:
    (x, w, *further), (convolution, _, after) = inputs, as_fused(attributes)
    layer, others = Layer(x, w, outputs[0], convolution), [*further, *outputs]
    after = epilogue_or_copy(after, x.dtype)
    if layer.outputs >= FEWEST_OUTPUTS:
        return implicit_gemm.plan(target, layer, others, after, tile)
    if depthwise.suits(layer):
        return depthwise.plan(target, layer, others, after)
    return direct.plan(layer, others, after)


def plan_weight_gradient(
    target: GpuTarget,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: WeightGradient,
    tile: Tile | None = None,
) -> list[Launch]:
    (x, dy), (dw,) = inputs, outputs
    layer = Layer(x, dw, dy, attributes.convolution)
    if layer.outputs >= FEWEST_OUTPUTS:
        return implicit_gemm.plan_weight_gradient(target, layer, tile)
    return direct_weight_gradient.plan(target, layer)
