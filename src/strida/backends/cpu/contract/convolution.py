"""Picks a schedule for a convolution, and first copies x into the form that it needs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from strida.backends.cpu.contract import depthwise, direct, winograd
from strida.backends.cpu.contract.layer import Layer
from strida.backends.cpu.loops import fused
from strida.backends.cpu.target import Target
from strida.core import settings
from strida.core.spec import Spec, Strided
from strida.kernel.calling import Launch
from strida.kernel.window.nest import ABSENT
from strida.ops.convolution import Convolution
from strida.ops.expression import Expression, Loop, Term, unfused

CHANNELS_LAST = (0, 2, 3, 4, 1)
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
    attributes: Any,
    choice: Choice = CHOICES[0],
) -> list[Launch]:
    options, _, after = unfused(attributes)
    convolution, rank = Convolution(*options), len(inputs[0].shape)
    windows = convolution.windows(inputs[0].shape, inputs[1].shape)
    arrays = [_with_five_axes(x, rank) for x in (*inputs, *outputs)]
    layer = Layer(target, arrays, [ABSENT] * (5 - rank) + list(windows), convolution.groups, after)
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
    attributes: Any,
    choice: Choice = CHOICES[0],
) -> list[Launch]:
    """A product with one constant matrix is a convolution with one tap, and packs it only once."""
    (a, b, *others), rank = [*inputs, *outputs], len(inputs[0].shape)

    def channels_second(x: Strided) -> Strided:
        if not x.shape:
            return x
        shape, _, strides = x.with_rank(rank).with_rank(5)
        return Strided(
            (shape[1], shape[4], 1, *shape[2:4]),
            x.dtype,
            (strides[1], strides[4], 0, *strides[2:4]),
        )

    weights = Strided((*b.shape[::-1], 1, 1, 1), b.dtype, (*b.strides[::-1], 0, 0, 0))
    arrays = [channels_second(a), weights, *map(channels_second, others)]
    windows = [ABSENT._replace(size=size, outputs=size) for size in arrays[0].shape[2:]]
    return _launches(Layer(target, arrays, windows, 1, unfused(attributes).after), 0, choice)


def _with_five_axes(x: Strided, rank: int) -> Strided:
    if not x.shape:
        return x
    (shape, dtype, strides), more = x.with_rank(rank), 5 - rank
    return Strided(
        (*shape[:2], *[1] * more, *shape[2:]), dtype, (*strides[:2], *[0] * more, *strides[2:])
    )


def _cycles(layer: Layer, side: int) -> float:
    rows = math.prod(winograd.squares_of(layer, side)) if side else layer.pixels
    points = (side + 2) ** 2 if side else layer.taps
    weights = points * layer.inputs * layer.outputs
    vectors = rows * points * (layer.inputs + layer.outputs) / layer.lanes if side else 0
    return (
        rows * weights / layer.lanes / VECTOR_PRODUCTS_PER_CYCLE
        + weights * layer.element.bytes / WEIGHT_BYTES_PER_CYCLE
        + vectors * CYCLES_PER_TRANSFORMED_VECTOR
    )


def _launches(layer: Layer, side: int, choice: Choice) -> list[Launch]:
    x = layer.arrays[0]
    copying: list[Launch] = []
    if not side and not depthwise.applies(layer) and direct.is_listed(layer):
        if layer.is_clipped:
            layer, copying = _with_copy_of_x(layer, x.memory_order(), pads=True)
    elif x.strides[1] != 1 and x.shape[1] > 1:
        layer, copying = _with_copy_of_x(layer, CHANNELS_LAST, pads=False)
    if depthwise.applies(layer):
        packing, main = depthwise.plan(layer)
    else:
        packing, main = winograd.plan(layer, side) if side else direct.plan(layer, choice.blocks)
    if not copying:
        return [packing, main]
    workspace, nbytes = len(layer.arrays), layer.arrays[0].spec.nbytes
    main = main._replace(buffers=((workspace, 0), *((n, 0) for n in range(1, workspace))))
    return [packing, *(launch._replace(workspace_bytes=nbytes) for launch in (*copying, main))]


def _with_copy_of_x(layer: Layer, order: Sequence[int], pads: bool) -> tuple[Layer, list[Launch]]:
    """The layer over a copy in the workspace, and the launches that make it."""
    (x, *others), workspace, windows = layer.arrays, len(layer.arrays), layer.windows
    if pads:
        windows = [w._replace(size=w.before + w.size + w.after, before=0, after=0) for w in windows]
    copy = Strided.dense(Spec((*x.shape[:2], *(w.size for w in windows)), x.dtype), tuple(order))
    steps = zip(layer.windows, copy.byte_strides[2:], strict=True)
    start = sum(w.before * step for w, step in steps) if pads else 0

    def loop(term: str, source: Strided, destination: Strided, *buffers: tuple[int, int]) -> Launch:
        expression = Expression((x.dtype,), (Term(term, (0,), x.dtype),), (1,))
        (launch,) = fused.plan(
            layer.target, [source], [destination], Loop(expression, destination.shape)
        )
        return launch._replace(buffers=buffers)

    launches = [loop("copy", x, x._replace(strides=copy.strides), (0, 0), (workspace, start))]
    if pads:  # The imaginary part of a real number is zero.
        launches.insert(0, loop("imag", Strided((), x.dtype, ()), copy, (0, 0), (workspace, 0)))
    return layer._replace(arrays=[copy, *others], windows=windows), launches
