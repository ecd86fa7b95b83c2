"""Rearranges weights of O, I, taps into panels, in the order in which a tile reads them.

That order is: group, panel, tap, input channel, and then the panel's output channels. Those past
a group's last are zeros.
"""

import math
from typing import NamedTuple

from strida.backends.cpu import vectors
from strida.backends.cpu.contract.transforms import transformed_weights
from strida.backends.cpu.target import Target
from strida.backends.cpu.vectors import Lanes
from strida.core.spec import Strided
from strida.kernel.axes import Axis, Position, describe
from strida.kernel.calling import Arguments, Launch
from strida.kernel.control import loop
from strida.kernel.types import Type
from strida.kernel.values import Value, constant

WEIGHTS = 1  # The operand's number.


class Form(NamedTuple):
    element: Type
    width: int
    tap_axes: int
    is_dense: bool  # Along the output channels.
    winograd_side: int  # Of the squares of results, or 0 for the taps as they are.


def plan(w: Strided, groups: int, width: int, winograd_side: int = 0) -> Launch:
    outputs, inputs, *window = w.shape
    taps = (winograd_side + 2) ** 2 if winograd_side else math.prod(window)
    panels = -(-(outputs // groups) // width)
    sizes = {"outputs": outputs // groups, "inputs": inputs, "taps": taps, "panels": panels}
    sizes |= {"output stride": w.strides[0], "input stride": w.strides[1]}
    axes = [Axis(size, (stride,)) for size, stride in zip(window, w.strides[2:], strict=True)]
    form = Form(
        Type.of(w.dtype), width, describe(sizes, "tap", axes, 1), w.strides[0] == 1, winograd_side
    )
    nbytes = groups * panels * taps * inputs * width * w.dtype.itemsize
    return Launch(generate, form, sizes, groups * panels, packs=(WEIGHTS, nbytes))


def generate(target: Target, form: Form, arguments: Arguments, chunk: Value) -> None:
    size, lanes = arguments.size, target.vector_bits // form.element.bits
    group, panel = arguments.divided(chunk, "panels")
    step = constant(1) if form.is_dense else size("output stride")
    tap_pitch = size("inputs") * form.width
    packed = arguments.buffer(1, form.element) + chunk * size("taps") * tap_pitch
    source = arguments.buffer(0, form.element) + group * size("outputs") * step

    with loop(0, form.width, lanes) as lane:
        first = panel * form.width + lane

        def load(tap: Value, channel: Value) -> Value:
            start = source + first * step + channel * size("input stride")
            start += Position(arguments).unravelled("tap", form.tap_axes, tap).offset(0)
            return vectors.load_exactly(
                target, start, step, Lanes(lanes, 0, size("outputs") - first)
            )

        with loop(0, size("inputs")) as channel:
            destination = packed + lane + channel * form.width
            if form.winograd_side:
                taps = [load(constant(tap), channel) for tap in range(9)]
                for point, value in enumerate(transformed_weights(taps, form.winograd_side)):
                    (destination + point * tap_pitch).store(value)
            else:
                with loop(0, size("taps")) as tap:
                    (destination + tap * tap_pitch).store(load(tap, channel))
