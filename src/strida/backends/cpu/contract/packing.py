"""Rearranges weights of O, I, taps into panels, in the order in which a tile reads them.

That order is: group, panel, tap, input channel, and then the panel's output channels. Those past
a group's last are zeros. For Winograd's method the points of the transform stand for the taps, and
the plain panels follow the transformed ones, for the squares that are summed directly.
"""

import math
from typing import NamedTuple

from strida.backends.cpu import vectors
from strida.backends.cpu.contract.transforms import transformed_weights
from strida.backends.cpu.target import Target
from strida.backends.cpu.vectors import Lanes
from strida.core.rounding import CACHE_LINE, ceil_div
from strida.core.spec import Strided
from strida.kernel.axes import Axis, Position, describe
from strida.kernel.calling import Arguments, Launch
from strida.kernel.control import loop, when
from strida.kernel.memory import Pointer, fence
from strida.kernel.types import INT64, Type
from strida.kernel.values import Value, clamp, constant, minimum

WEIGHTS = 1  # The operand's number.
# In training, weights are packed at every step. From this size, that waits for memory.
SMALLEST_UNCACHED_BYTES = 8 * 2**20
STAGED_VECTORS, ROWS_AT_ONCE = 144, 4


class Form(NamedTuple):
    element: Type
    width: int
    tap_axes: int
    is_dense: bool  # Along the output channels.
    winograd_side: int  # Of the squares of results, or 0 for the taps as they are.
    bypasses_cache: bool


def plan(w: Strided, groups: int, width: int, winograd_side: int = 0) -> Launch:
    outputs, inputs, *window = w.shape
    taps, panels = math.prod(window), ceil_div(outputs // groups, width)
    points = (winograd_side + 2) ** 2 if winograd_side else 0
    block = min(max(STAGED_VECTORS // taps, 1), inputs)
    sizes = {"outputs": outputs // groups, "inputs": inputs, "taps": taps, "panels": panels}
    sizes |= {"output stride": w.strides[0], "input stride": w.strides[1]}
    sizes["block"] = block
    axes = [Axis(size, (stride,)) for size, stride in zip(window, w.strides[2:], strict=True)]
    nbytes = groups * panels * (points + taps) * inputs * width * w.dtype.itemsize
    form = Form(
        Type.of(w.dtype),
        width,
        describe(sizes, "tap", axes, 1),
        w.strides[0] == 1,
        winograd_side,
        nbytes >= SMALLEST_UNCACHED_BYTES,
    )
    scratch = block * taps * (CACHE_LINE + INT64.bytes)
    return Launch(generate, form, sizes, groups * panels, scratch, packs=(WEIGHTS, nbytes))


def generate(target: Target, form: Form, arguments: Arguments, chunk: Value) -> None:
    _Panel(target, form, arguments, chunk).emit()
    if form.bypasses_cache:
        fence()


class _Panel:
    """One vector of outputs for a *block* of inputs is first staged in scratch memory."""

    def __init__(self, target: Target, form: Form, arguments: Arguments, chunk: Value) -> None:
        self.target, self.form, self.arguments, self.size = target, form, arguments, arguments.size
        self.lanes, self.pitch = (
            target.vector_bits // form.element.bits,
            self.size("inputs") * form.width,
        )
        self.group, self.panel = arguments.divided(chunk, "panels")
        points = (form.winograd_side + 2) ** 2 if form.winograd_side else 0
        packed = arguments.buffer(1, form.element)
        self.transformed = packed + chunk * points * self.pitch
        self.plain = (
            packed + (self.size("panels") * points + chunk * self.size("taps")) * self.pitch
        )
        self.staged = arguments.scratch.to(form.element)
        self.offsets = (self.staged + self.size("block") * self.size("taps") * self.lanes).to(INT64)

    def emit(self) -> None:
        size, width = self.size, self.form.width
        with loop(0, size("taps")) as tap:
            offset = Position(self.arguments).unravelled("tap", self.form.tap_axes, tap).offset(0)
            with loop(0, size("block")) as channel:
                self.offsets[channel * size("taps") + tap] = offset + channel * size("input stride")
        with loop(0, size("inputs"), size("block")) as first, loop(0, width, self.lanes) as lane:
            count, output = (
                minimum(size("inputs") - first, size("block")),
                self.panel * width + lane,
            )
            source = self.arguments.buffer(0, self.form.element) + first * size("input stride")
            source += (self.group * size("outputs") + output) * size("output stride")
            self._stage(
                source, count * size("taps"), clamp(size("outputs") - output, 0, self.lanes)
            )
            with loop(0, count) as channel:
                taps = self.staged + channel * size("taps") * self.lanes
                self._store(taps, (first + channel) * width + lane)

    def _stage(self, source: Pointer, count: Value, outputs: Value) -> None:
        lanes = self.lanes
        if self.form.is_dense:
            with loop(0, count) as n:
                start, used = source + self.offsets[n], Lanes(lanes, 0, outputs)
                (self.staged + n * lanes).store(
                    vectors.load_exactly(self.target, start, constant(1), used)
                )
            return
        with when(outputs < lanes), loop(0, count) as n:
            (self.staged + n * lanes).store(constant(0, self.form.element.vector(lanes)))
        # Plain loads are several times quicker than gathers on many of Intel's processors.
        step, whole = self.size("output stride"), outputs - outputs % ROWS_AT_ONCE
        for low, high, rows in ((0, whole, ROWS_AT_ONCE), (whole, outputs, 1)):
            with loop(low, high, rows) as lane, loop(0, count) as n:
                offset = self.offsets[n]
                for row in range(rows):
                    (self.staged + lane + n * lanes)[row] = (source + (lane + row) * step)[offset]

    def _store(self, taps: Pointer, offset: Value) -> None:
        store = Pointer.store_past_cache if self.form.bypasses_cache else Pointer.store
        with loop(0, self.size("taps")) as tap:
            store(
                self.plain + offset + tap * self.pitch, (taps + tap * self.lanes).load(self.lanes)
            )
        if self.form.winograd_side:
            window = [(taps + tap * self.lanes).load(self.lanes) for tap in range(9)]
            destination = self.transformed + offset
            for value in transformed_weights(window, self.form.winograd_side):
                store(destination, value)
                destination += self.pitch
