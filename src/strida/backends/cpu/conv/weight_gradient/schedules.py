"""Picks a schedule for the weights' gradient."""

import math
from collections.abc import Sequence

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.conv.depthwise import is_depthwise
from strida.backends.cpu.conv.layer import Layer
from strida.backends.cpu.conv.weight_gradient import depthwise, direct, winograd
from strida.backends.cpu.conv.weight_gradient.blocks import DW, DY, X
from strida.backends.cpu.conv.winograd.forward import SIDES, squares_of
from strida.backends.cpu.conv.winograd.forward import applies as suits_winograd
from strida.backends.cpu.conv.workspace import Workspace
from strida.core import settings
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.ops.convolution import WeightGradient

CHOICES = (None, 0, *SIDES)  # Winograd's side: 0 for none, and None to leave it to the cost model.
# In the time of one multiply-add: transforming a value, and turning a total back into taps.
TRANSFORM_COST, FINISH_COST = 12, 12


def plan(
    target: Target,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: WeightGradient,
    side: int | None = None,
) -> list[Launch]:
    """dw is dense, and in row-major order."""
    (x, dy), (dw,), convolution = inputs, outputs, attributes.convolution
    layer = Layer.of(target, [x, dw, dy], convolution, None)
    if convolution.is_direct or not (suits_winograd(layer) and settings.allows_winograd()):
        side = 0
    elif side is None:
        side = min((0, *SIDES), key=lambda side: _cost(layer, side))
    workspace = Workspace(layer, (0, 2, 1))
    workspace.put_channels_last(DY)
    if side or is_depthwise(layer):
        workspace.put_channels_last(X)
    elif direct.needs_padded_x(layer):
        workspace.pad_x()
    if is_depthwise(layer):
        main, parts = depthwise.plan(workspace.layer)
    else:
        main, parts = winograd.plan(workspace.layer, side) if side else direct.plan(workspace.layer)
    workspace.sum_parts(DW, parts)
    return workspace.launches(main)


def _cost(layer: Layer, side: int) -> float:
    """For each input and output channel."""
    if not side:
        return layer.pixels * layer.taps
    shares = sum(1 / min(n, winograd.MOST_INPUTS) for n in (layer.inputs, layer.outputs))
    squares = math.prod(squares_of(layer, side))
    points = (side + 2) ** 2 * layer.windows[0].window
    return points * (squares * (1 + TRANSFORM_COST * shares) + FINISH_COST)
