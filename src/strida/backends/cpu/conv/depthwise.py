"""Convolution in which each channel has a window of its own. Vectors lie across the channels.

A *strip* is a few neighbouring pixels of one row, which share the input vectors that they load.
"""

from typing import NamedTuple

from strida.backends.cpu.codegen import vectors
from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.conv import packing
from strida.backends.cpu.conv.layer import Layer
from strida.backends.cpu.gemm.epilogue import Epilogue, EpilogueConfig
from strida.backends.cpu.gemm.microkernel import multiply_accumulate
from strida.core.dims import larger
from strida.core.rounding import ceil_div
from strida.core.window import Windows
from strida.kernel.lang.calling import Arguments, Launch
from strida.kernel.lang.control import loop, otherwise, when
from strida.kernel.lang.memory import Pointer, Variable, subnormals_as_zero
from strida.kernel.lang.types import UINT64
from strida.kernel.lang.values import Expr, constant, divide_up, maximum, minimum, where
from strida.kernel.lib.axes import Cut, Position, take_piece

STRIP = 8
LONGEST_UNROLLED_WINDOW = 7
CHANNELS_AT_ONCE = 256
WANTED_CHUNKS = 32
SMALLEST_CHUNK = 2**16  # In multiply-adds.


class Config(NamedTuple):
    epilogue: EpilogueConfig
    taps: int  # Along a row, at a time.
    stride: int
    dilation: int
    has_partial_vector: bool


def applies(layer: Layer) -> bool:
    return layer.inputs == layer.outputs == 1 and layer.groups > 1


def unrolled_taps(w: Windows) -> int:
    return max(n for n in range(1, LONGEST_UNROLLED_WINDOW + 1) if w.window % n == 0)


def real_taps(arguments: Arguments, axis: str, output: Expr) -> tuple[Expr, Expr, Expr]:
    """The position of the first tap, and the range of the taps that are not in the padding."""
    size, step = arguments.size, arguments.size(f"{axis}.dilation")
    start = output * size(f"{axis}.stride") - size(f"{axis}.before")
    stop = divide_up(maximum(size(f"{axis}.size") - start, 0), step)
    return start, divide_up(maximum(-start, 0), step), minimum(stop, size(f"{axis}.window"))


def plan(layer: Layer) -> list[Launch]:
    (sizes, epilogue), (d, h, w), channels = layer.sizes(), layer.windows, layer.groups
    work = larger(layer.pixels * channels * layer.taps // WANTED_CHUNKS, SMALLEST_CHUNK)
    wanted = ceil_div(work, channels * layer.taps)
    columns = Cut.evenly(w.outputs, wanted, STRIP)
    rows = Cut.evenly(layer.batch * d.outputs * h.outputs, wanted // columns.piece)
    sizes |= (
        columns.sizes("columns") | rows.sizes("rows") | {"channels": channels, "taps": layer.taps}
    )
    config = Config(epilogue, unrolled_taps(w), w.stride, w.dilation, channels % layer.lanes != 0)
    scratch = (STRIP + 1) * CHANNELS_AT_ONCE * layer.element_type.bytes
    launch = Launch(generate, config, sizes, columns.pieces * rows.pieces, scratch)
    return [packing.plan(layer.arrays[1], 1, layer.lanes), launch]


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    _DepthwiseConvolution(target, config, arguments).emit(chunk)


class _DepthwiseConvolution:
    def __init__(self, target: Target, config: Config, arguments: Arguments) -> None:
        self.target, self.config, self.arguments, self.size = (
            target,
            config,
            arguments,
            arguments.size,
        )
        self.epilogue, self.element_type = (
            Epilogue(target, arguments, config.epilogue),
            config.epilogue.element_type,
        )
        self.lanes, self.totals = self.epilogue.lanes, arguments.scratch.to(self.element_type)

    def emit(self, chunk: Expr) -> None:
        size, arguments = self.size, self.arguments
        first, stop, rest = take_piece(arguments, "columns", chunk)
        first_row, stop_row, _ = take_piece(arguments, "rows", rest)
        with loop(first_row, stop_row) as row:
            rest, h = arguments.divided(row, "h.outputs")
            sample, d = arguments.divided(rest, "d.outputs")
            position = Position(arguments).moved("n", sample).moved("d", d).moved("h", h)
            with (
                loop(first, stop, STRIP) as w,
                loop(0, size("channels"), CHANNELS_AT_ONCE) as start,
            ):
                count = minimum(size("channels") - start, CHANNELS_AT_ONCE)
                with subnormals_as_zero():
                    self._sum_strips(sample, d, h, w, start, count)
                with loop(0, minimum(stop - w, STRIP)) as n:
                    line = self.totals + n * CHANNELS_AT_ONCE
                    self.epilogue.store_row(line, position.moved("w", w + n), start, count, 0)

    def _sum_strips(
        self, sample: Expr, d: Expr, h: Expr, w: Expr, first: Expr, count: Expr
    ) -> None:
        size, config = self.size, self.config
        (front, *layers), (top, *rows) = (
            real_taps(self.arguments, *at) for at in (("d", d), ("h", h))
        )
        left = w * config.stride - size("w.before")
        reach = (STRIP - 1) * config.stride + (size("w.window") - 1) * config.dilation

        def sum_all(is_inside: bool) -> None:
            with loop(0, count, self.lanes) as offset:
                channel = first + offset
                x = (
                    self.arguments.buffer(0, self.element_type)
                    + sample * size("n stride 0")
                    + channel
                )
                weights = self.arguments.buffer(
                    packing.WEIGHTS, self.element_type
                ) + channel * size("taps")
                sums = [
                    Variable(constant(0, self.element_type.vector(self.lanes)))
                    for _ in range(STRIP)
                ]
                with (
                    loop(*layers) as i,
                    loop(*rows) as j,
                    loop(0, size("w.window"), config.taps) as k,
                ):
                    line = x + (front + i * size("d.dilation")) * size("d stride 0")
                    line += (top + j * size("h.dilation")) * size("h stride 0")
                    tap = (i * size("h.window") + j) * size("w.window") + k
                    lanes = Lanes(
                        self.lanes, 0, count - offset if config.has_partial_vector else None
                    )
                    self._add_taps(
                        sums,
                        line,
                        left + k * config.dilation,
                        weights + tap * self.lanes,
                        lanes,
                        is_inside,
                    )
                for n, total in enumerate(sums):
                    (self.totals + offset + n * CHANNELS_AT_ONCE).store(total.get())

        with when((left >= 0) & (left + reach < size("w.size"))):
            sum_all(is_inside=True)
        with otherwise():
            sum_all(is_inside=False)

    def _add_taps(
        self,
        sums: list[Variable],
        line: Pointer,
        left: Expr,
        weights: Pointer,
        lanes: Lanes,
        is_inside: bool,
    ) -> None:
        config, width, step = self.config, self.size("w.size"), self.size("w stride 0")
        factors = [(weights + tap * self.lanes).load(self.lanes) for tap in range(config.taps)]
        uses: dict[int, list[tuple[Variable, Expr]]] = {}
        for n, total in enumerate(sums):
            for tap, factor in enumerate(factors):
                uses.setdefault(n * config.stride + tap * config.dilation, []).append(
                    (total, factor)
                )
        for offset in sorted(uses):
            is_real = (left + offset).to(UINT64) < width.to(UINT64)
            start = (
                line + left * step + offset * step
                if is_inside
                else line + where(is_real, (left + offset) * step, 0)
            )
            values = vectors.load_exactly(self.target, start, constant(1), lanes)
            values = values if is_inside else where(is_real, values, 0)
            for total, factor in uses[offset]:
                total.set(multiply_accumulate(values, factor, total.get()))
