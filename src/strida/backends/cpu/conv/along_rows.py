"""Convolution with too few results for the lanes, such as a filter on a grey picture.

Vectors lie along a row of x, which must be dense, at stride 1. Each tap is one unaligned load and
one multiply-add. A *strip* is a few neighbouring vectors, which share the weights that they load.
"""

from typing import NamedTuple

from strida.backends.cpu.codegen import vectors
from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.conv import packing
from strida.backends.cpu.conv.depthwise import real_taps
from strida.backends.cpu.conv.layer import Layer
from strida.backends.cpu.gemm.epilogue import Epilogue, EpilogueConfig
from strida.backends.cpu.gemm.microkernel import FEWEST_ACCUMULATORS, multiply_accumulate
from strida.core.dims import larger
from strida.core.rounding import ceil_div
from strida.kernel.lang.calling import Arguments, Launch
from strida.kernel.lang.control import loop, otherwise, when
from strida.kernel.lang.memory import Pointer, Variable, local_array, subnormals_as_zero
from strida.kernel.lang.values import Expr, constant, minimum
from strida.kernel.lib.axes import Cut, Position, stride_names, take_piece

MOST_RESULTS = 3  # In all groups. They are stored with the channels last, one lane at a time.
STRIP = FEWEST_ACCUMULATORS
WANTED_CHUNKS = 32
SMALLEST_CHUNK = 2**17  # In multiply-adds.


def applies(layer: Layer) -> bool:
    x, w = layer.arrays[0], layer.windows[-1]
    if layer.groups * layer.outputs > MOST_RESULTS or w.stride != 1 or x.strides[-1] != 1:
        return False
    return w.outputs >= 2 * layer.lanes


def plan(layer: Layer) -> list[Launch]:
    (sizes, _), (d, h, w), results = layer.sizes(), layer.windows, layer.groups * layer.outputs
    channel_strides, *_, steps = [*zip(*[x.strides_in(5) for x in layer.arrays], strict=True)][1:]
    sizes.update(zip(stride_names("channel", len(layer.arrays)), channel_strides, strict=True))
    epilogue = EpilogueConfig.of(layer.arrays, layer.after, steps, sizes)
    per_pixel = results * layer.inputs * layer.taps
    work = larger(layer.pixels * per_pixel // WANTED_CHUNKS, SMALLEST_CHUNK)
    wanted = ceil_div(work, per_pixel)
    columns = Cut.evenly(w.outputs, wanted, STRIP * layer.lanes)
    rows = Cut.evenly(layer.batch * d.outputs * h.outputs, wanted // columns.piece)
    sizes |= columns.sizes("columns") | rows.sizes("rows") | {"results": results}
    sizes["depth"] = layer.inputs * layer.taps
    launch = Launch(generate, epilogue, sizes, columns.pieces * rows.pieces)
    return [packing.plan(layer.arrays[1], 1, layer.lanes), launch]


def generate(target: Target, config: EpilogueConfig, arguments: Arguments, chunk: Expr) -> None:
    _AlongRows(target, config, arguments).emit(chunk)


class _Row(NamedTuple):
    """One row of one channel of the result."""

    sample: Expr
    channel: Expr
    d: Expr
    h: Expr


class _AlongRows:
    def __init__(self, target: Target, config: EpilogueConfig, arguments: Arguments) -> None:
        self.target, self.arguments, self.size = target, arguments, arguments.size
        self.epilogue, self.element_type = Epilogue(target, arguments, config), config.element_type
        self.lanes = self.epilogue.lanes
        self.totals = local_array(self.element_type.vector(STRIP * self.lanes))

    def emit(self, chunk: Expr) -> None:
        arguments, length = self.arguments, STRIP * self.lanes
        first, stop, rest = take_piece(arguments, "columns", chunk)
        first_row, stop_row, _ = take_piece(arguments, "rows", rest)
        with loop(first_row, stop_row) as number, loop(0, self.size("results")) as channel:
            rest, h = arguments.divided(number, "h.outputs")
            sample, d = arguments.divided(rest, "d.outputs")
            position = Position(arguments).moved("n", sample).moved("channel", channel)
            position = position.moved("d", d).moved("h", h)
            with loop(first, stop, length) as w:
                count = minimum(stop - w, length)
                with subnormals_as_zero():
                    self._sum_strip(_Row(sample, channel, d, h), w, count)
                self.epilogue.store_row(self.totals, position, w, count, length)

    def _sum_strip(self, row: _Row, w: Expr, count: Expr) -> None:
        size, lanes = self.size, self.lanes
        left, reach = w - size("w.before"), (size("w.window") - 1) * size("w.dilation")
        with when((left >= 0) & (left + STRIP * lanes + reach <= size("w.size"))):
            self._sum(row, left, self.totals, STRIP * lanes, is_inside=True)
        with otherwise(), loop(0, count, lanes) as n:
            self._sum(row, left + n, self.totals + n, lanes, is_inside=False)

    def _sum(self, row: _Row, left: Expr, totals: Pointer, width: int, is_inside: bool) -> None:
        size, inputs = self.size, self.size("inputs")
        (front, *layers), (top, *lines) = (
            real_taps(self.arguments, *at) for at in (("d", row.d), ("h", row.h))
        )
        x = self.arguments.buffer(0, self.element_type) + row.sample * size("n stride 0")
        x += row.channel // size("outputs") * inputs * size("channel stride 0")
        weights = self.arguments.buffer(packing.WEIGHTS, self.element_type)
        lane = row.channel % self.lanes
        weights += (row.channel - lane) * size("depth") + lane
        total = Variable(constant(0, self.element_type.vector(width)))
        with loop(0, inputs) as channel, loop(*layers) as i, loop(*lines) as j:
            line = x + channel * size("channel stride 0")
            line += (front + i * size("d.dilation")) * size("d stride 0")
            line += (top + j * size("h.dilation")) * size("h stride 0")
            with loop(0, size("w.window")) as k:
                tap = (i * size("h.window") + j) * size("w.window") + k
                column = left + k * size("w.dilation")
                real = Lanes(width) if is_inside else Lanes(width, -column, size("w.size") - column)
                values = vectors.load_exactly(self.target, line + column, constant(1), real)
                factor = weights[(tap * inputs + channel) * self.lanes]
                total.set(multiply_accumulate(factor, values, total.get()))
        totals.store(total.get())
