"""dw where each channel has a window of its own. Vectors lie across the channels.

A chunk has some rows of dy and some channels. Along a row, a few neighbouring taps share each
load of dy.
"""

from typing import NamedTuple

from strida.backends.cpu.codegen import vectors
from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.conv.depthwise import real_taps, unrolled_taps
from strida.backends.cpu.conv.layer import Layer
from strida.backends.cpu.conv.weight_gradient.blocks import DW, DY, WANTED_CHUNKS, X
from strida.core.dims import larger, smaller
from strida.core.rounding import ceil_div
from strida.kernel.lang.calling import Arguments, Launch
from strida.kernel.lang.control import loop
from strida.kernel.lang.memory import Pointer, Variable, subnormals_as_zero
from strida.kernel.lang.types import UINT64, Type
from strida.kernel.lang.values import Expr, clamp, constant, divide_up, maximum, multiply_add, where
from strida.kernel.lib.axes import Cut, take_piece

MOST_CHANNELS = 256
SHORTEST_PART = 512  # In pixels.


class Config(NamedTuple):
    element_type: Type
    taps: int  # Along a row, at a time.
    has_partial_vector: bool


def plan(layer: Layer) -> tuple[Launch, int]:
    """Also gives the number of parts."""
    (d, h, w), channels = layer.windows, Cut.evenly(layer.groups, MOST_CHANNELS, layer.lanes)
    wanted = ceil_div(WANTED_CHUNKS, channels.pieces)
    parts = larger(smaller(wanted, layer.pixels // SHORTEST_PART), 1)
    count = layer.batch * d.outputs * h.outputs
    rows = Cut.evenly(count, ceil_div(count, parts))
    sizes = (
        layer.sizes()[0] | channels.sizes("channels") | rows.sizes("rows") | {"taps": layer.taps}
    )
    config = Config(layer.element_type, unrolled_taps(w), layer.groups % layer.lanes != 0)
    scratch = layer.taps * channels.piece * layer.element_type.bytes
    return Launch(generate, config, sizes, channels.pieces * rows.pieces, scratch), rows.pieces


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    with subnormals_as_zero():
        _DepthwiseWeightGradient(target, config, arguments, chunk).emit()


class _DepthwiseWeightGradient:
    def __init__(self, target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
        self.target, self.config, self.arguments, self.size = (
            target,
            config,
            arguments,
            arguments.size,
        )
        self.first, stop, self.part = take_piece(arguments, "channels", chunk)
        self.count, self.pitch = stop - self.first, self.size("channels piece")
        self.zero = constant(
            0, config.element_type.vector(target.vector_bits // config.element_type.bits)
        )
        self.totals = arguments.scratch.to(config.element_type)

    def emit(self) -> None:
        arguments, size = self.arguments, self.size
        with loop(0, size("taps") * self.pitch, self.zero.lanes) as n:
            (self.totals + n).store(self.zero)
        with loop(*take_piece(arguments, "rows", self.part)[:2]) as row:
            rest, h = arguments.divided(row, "h.outputs")
            self._add_row(*arguments.divided(rest, "d.outputs"), h)
        dw = arguments.buffer(DW, self.config.element_type)
        dw += (self.part * size("channels") + self.first) * size("taps")
        with loop(0, self.count) as channel, loop(0, size("taps")) as tap:
            dw[channel * size("taps") + tap] = self.totals[tap * self.pitch + channel]

    def _line(self, array: int, *place: Expr) -> Pointer:
        line = self.arguments.buffer(array, self.config.element_type) + self.first
        for axis, coordinate in zip("ndh", place, strict=True):
            line += coordinate * self.size(f"{axis} stride {array}")
        return line

    def _add_row(self, sample: Expr, d: Expr, h: Expr) -> None:
        size, dy = self.size, self._line(DY, sample, d, h)
        (front, *layers), (top, *rows) = (
            real_taps(self.arguments, *at) for at in (("d", d), ("h", h))
        )
        with loop(0, self.count, self.zero.lanes) as channel:
            lanes = Lanes(
                self.zero.lanes, 0, self.count - channel if self.config.has_partial_vector else None
            )
            with (
                loop(*layers) as i,
                loop(*rows) as j,
                loop(0, size("w.window"), self.config.taps) as k,
            ):
                x = self._line(
                    X, sample, front + i * size("d.dilation"), top + j * size("h.dilation")
                )
                tap = (i * size("h.window") + j) * size("w.window") + k
                for n, total in enumerate(self._sums(x + channel, dy + channel, k, lanes)):
                    place = self.totals + (tap + n) * self.pitch + channel
                    place.store(place.load(lanes.width) + total.get())

    def _sums(self, x: Pointer, dy: Pointer, first_tap: Expr, lanes: Lanes) -> list[Variable]:
        """Over one row. Between `low` and `high`, none of these taps is in the padding."""
        size, sums = self.size, [Variable(self.zero) for _ in range(self.config.taps)]
        stride, gap, outputs = size("w.stride"), size("w.dilation"), size("w.outputs")
        left = first_tap * gap - size("w.before")
        room = size("w.size") - left - (self.config.taps - 1) * gap
        low = clamp(divide_up(maximum(-left, 0), stride), 0, outputs)
        high = clamp(divide_up(maximum(room, 0), stride), low, outputs)

        def load(start: Pointer) -> Expr:
            return vectors.load_exactly(self.target, start, constant(1), lanes)

        def add(start: Expr, stop: Expr, is_inside: bool) -> None:
            with loop(start, stop) as w:
                factor = load(dy + w * size(f"w stride {DY}"))
                for n, total in enumerate(sums):
                    column = w * stride + (left + n * gap)
                    is_real = is_inside or column.to(UINT64) < size("w.size").to(UINT64)
                    values = load(x + where(is_real, column, 0) * size(f"w stride {X}"))
                    total.set(multiply_add(where(is_real, values, 0), factor, total.get()))

        add(constant(0), low, is_inside=False)
        add(low, high, is_inside=True)
        add(high, outputs, is_inside=False)
        return sums
