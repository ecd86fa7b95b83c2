"""Convolution as a product of pixels and packed weights, with no copy of the windows.

A chunk has some pixels and some panels of one group. It first lists where each tap of each pixel
lies. With few channels a tap is too short a run, so x must have no padding, and one list of
offsets serves every pixel.
"""

import math
from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target, usable_cores
from strida.backends.cpu.conv import packing
from strida.backends.cpu.conv.corners import (
    LINES,
    TABLE_LANES,
    Corners,
    distance,
    each_pixel,
    pixel_sizes,
)
from strida.backends.cpu.conv.layer import SPATIAL, Layer
from strida.backends.cpu.gemm import microkernel
from strida.backends.cpu.gemm.epilogue import Epilogue, EpilogueConfig
from strida.backends.cpu.gemm.microkernel import Runs, TileConfig
from strida.core.rounding import ceil_div, round_up
from strida.kernel.lang.calling import Arguments, Launch
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Pointer, subnormals_as_zero
from strida.kernel.lang.types import INT64
from strida.kernel.lang.values import Expr, constant, minimum, where
from strida.kernel.lib.axes import Cut, Position, axes_of, describe, take_piece

FEWEST_CHANNELS_IN_A_RUN = 16
WANTED_CHUNKS, FEW_CHUNKS_PER_CORE, FEWEST_PIXELS = 32, 8, 24
SMALLEST_CHUNK = 2**19  # In products.
# A chunk with little work for each pixel takes more of them, up to these limits.
SMALLEST_PIXEL_RUN, MOST_PIXELS = 2**18, 384
MOST_TABLE_ENTRIES = 2**14


class Choice(NamedTuple):
    pixels: int = 84  # The most in a chunk.
    slice_bytes: int = microkernel.SLICE_BYTES


class Config(NamedTuple):
    tile: TileConfig
    epilogue: EpilogueConfig
    result_axes: int
    is_listed: bool
    is_clipped: bool


def is_listed(layer: Layer) -> bool:
    x = layer.arrays[0]
    return layer.inputs < FEWEST_CHANNELS_IN_A_RUN and (layer.taps > 1 or x.strides[1] != 1)


def plan(layer: Layer, choice: Choice) -> list[Launch]:
    config = TileConfig.of(layer.target, layer.element, layer.outputs)
    listed, (sizes, epilogue) = is_listed(layer), layer.sizes()
    runs, length = (1, layer.taps * layer.inputs) if listed else (layer.taps, layer.inputs)
    pixels, panels = _chunks(layer, config, runs, choice)
    deepest = choice.slice_bytes // (config.width * layer.element.bytes)
    depth = Cut.evenly(length, deepest, microkernel.UNROLL)
    sizes |= pixels.sizes("pixels") | panels.sizes("panels") | depth.sizes("length")
    sizes |= Cut.evenly(runs, deepest // length).sizes("runs")
    sizes |= {"table pitch": pixels.piece + 2 * TABLE_LANES} | pixel_sizes(layer)
    shape = (layer.batch, 1, *(windows.outputs for windows in layer.windows))
    results = [x._replace(strides=(0,) * 5) for x in layer.arrays[:2]] + list(layer.arrays[2:])
    axes = axes_of(shape, results, range(5))
    rank = describe(sizes, "result", axes, len(results), fewest=1)
    words = (runs + LINES) * sizes["table pitch"] + length
    cells = (pixels.piece + microkernel.MOST_ROWS) * config.width + length + layer.lanes
    launch = Launch(
        generate,
        Config(config, epilogue, rank, listed, layer.is_clipped),
        sizes,
        layer.groups * pixels.pieces * panels.pieces,
        words * 8 + cells * layer.element.bytes,
    )
    return [packing.plan(layer.arrays[1], layer.groups, config.width), launch]


def _chunks(layer: Layer, config: TileConfig, runs: int, choice: Choice) -> tuple[Cut, Cut]:
    """A chunk's pixels and panels."""
    panels, per_panel = (
        ceil_div(layer.outputs, config.width),
        layer.taps * layer.inputs * config.width,
    )
    wanted = max(choice.pixels, min(SMALLEST_PIXEL_RUN // (per_panel * panels), MOST_PIXELS))
    most = max(min(wanted, MOST_TABLE_ENTRIES // runs), config.rows)
    pixels = Cut.evenly(layer.pixels, most, config.rows)
    work = max(layer.pixels * per_panel * panels * layer.groups // WANTED_CHUNKS, SMALLEST_CHUNK)
    across = Cut.evenly(panels, ceil_div(work, pixels.piece * per_panel))
    # A few chunks should come out even among the cores. No result depends on their number.
    cores, others = usable_cores(), across.pieces * layer.groups
    if 1 < pixels.pieces * others < FEW_CHUNKS_PER_CORE * cores:
        step = cores // math.gcd(cores, others)
        pieces = round_up(pixels.pieces, step)
        pixels = Cut.evenly(layer.pixels, max(ceil_div(layer.pixels, pieces), FEWEST_PIXELS), 2)
    return pixels, across


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    _Chunk(target, config, arguments, chunk).emit()


class _Chunk:
    def __init__(self, target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
        self.config, self.arguments, self.size = config, arguments, arguments.size
        self.epilogue, element = Epilogue(target, arguments, config.epilogue), config.tile.element
        self.first_panel, self.stop_panel, rest = take_piece(arguments, "panels", chunk)
        self.first, stop, self.group = take_piece(arguments, "pixels", rest)
        self.count, self.pitch = stop - self.first, self.size("table pitch")
        self.totals = arguments.scratch.to(element)
        self.zeros = (
            self.totals + (self.size("pixels piece") + microkernel.MOST_ROWS) * config.tile.width
        )
        addresses = (self.zeros + (self.size("length") + config.tile.lanes)).to(INT64)
        self.corners = Corners(arguments, addresses, self.pitch, config.is_clipped)
        self.table = addresses + LINES * self.pitch
        self.offsets = self.table + self.size("runs") * self.pitch

    def emit(self) -> None:
        self._find_corners()
        self._list_taps()
        with loop(self.first_panel, self.stop_panel) as panel:
            self._multiply(panel)

    def _find_corners(self) -> None:
        x = self.arguments.buffer(0, self.config.tile.element)
        x += self.group * self.size("inputs") * self.size("inner stride 0")
        with each_pixel(self.arguments, self.first, self.count) as (entry, image, cell):
            corner = x + self.corners.locate(entry, image, cell)
            self.corners.table[entry] = corner.address.to(INT64)
        self.corners.repeat_last(self.count)  # A tile may take one pixel too many.

    def _list_taps(self) -> None:
        size, config = self.size, self.config
        if config.is_clipped:
            with loop(0, size("length"), config.tile.lanes) as n:
                (self.zeros + n).store(constant(0, config.tile.element.vector(config.tile.lanes)))
        with loop(0, size("d.window")) as d, loop(0, size("h.window")) as h:
            with loop(0, size("w.window")) as w:
                tap = (d * size("h.window") + h) * size("w.window") + w
                steps = [
                    n * size(f"{axis}.dilation") for n, axis in zip((d, h, w), SPATIAL, strict=True)
                ]
                offset = distance(self.arguments, 0, steps)
                if config.is_listed:
                    with loop(0, size("inputs")) as channel:
                        place = self.offsets + (tap * size("inputs") + channel)
                        place.store(offset + channel * size("inner stride 0"))
                else:
                    self._list_addresses(tap, offset, steps)

    def _list_addresses(self, tap: Expr, offset: Expr, steps: list[Expr]) -> None:
        moved, zeros = offset * self.config.tile.element.bytes, self.zeros.address.to(INT64)
        with loop(0, self.count + 1, TABLE_LANES) as entry:
            addresses = self.corners.of_tap(entry, steps, moved, zeros)
            (self.table + tap * self.pitch + entry).store(addresses)

    def _multiply(self, panel: Expr) -> None:
        size, config = self.size, self.config.tile
        runs, length = size("runs"), size("length")
        weights = self.arguments.buffer(packing.WEIGHTS, config.element)
        weights += (self.group * size("panels") + panel) * runs * length * config.width
        table = self.corners.table if self.config.is_listed else self.table
        with (
            loop(0, runs, size("runs piece")) as run,
            loop(0, length, size("length piece")) as skip,
        ):
            count, depth = (
                minimum(size("runs piece"), runs - run),
                minimum(size("length piece"), length - skip),
            )
            part = Runs(table + run * self.pitch, self.pitch, count, skip, depth)
            if self.config.is_listed:
                part = part._replace(skip=0, offsets=self.offsets + skip)
            done = run * length + skip
            sliced = weights + done * config.width
            is_whole = (size("runs pieces") == 1) & (size("length pieces") == 1)
            with loop(0, self.count, config.rows) as row:
                totals, left = (
                    self.totals + where(is_whole, 0, row * config.width),
                    self.count - row,
                )
                own, turn = part._replace(table=part.table + row), row // config.rows
                with subnormals_as_zero():
                    microkernel.multiply(config, left, own, sliced, totals, done > 0, turn)
                with when(done + count * depth == runs * length):
                    self._deliver(totals, row, minimum(left, config.rows), panel * config.width)

    def _deliver(self, totals: Pointer, first: Expr, rows: Expr, column: Expr) -> None:
        width, outputs = self.config.tile.width, self.size("outputs")
        with loop(0, rows) as row:
            pixel = self.first + first + row
            position = Position(self.arguments).unravelled("result", self.config.result_axes, pixel)
            count, line = minimum(outputs - column, width), totals + row * width
            self.epilogue.store_line(line, position, self.group * outputs + column, count, width)
