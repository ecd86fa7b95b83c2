"""Divides dw into one *block* for each chunk, and stores a finished block.

A block has some input channels and some panels of outputs. Where that gives few chunks, the pixels
are cut into *parts* too (split-K), and each part fills a whole dw of its own.
"""

from typing import NamedTuple

from strida.backends.cpu.codegen import vectors
from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.conv.layer import Layer
from strida.backends.cpu.gemm.microkernel import MicroTile
from strida.core.dims import choose, less, smaller
from strida.core.rounding import ceil_div
from strida.kernel.lang.calling import Arguments
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Pointer
from strida.kernel.lang.values import Expr, Index, constant, minimum, where
from strida.kernel.lib.axes import Cut, take_piece

X, DW, DY = range(3)
# It must not depend on the cores, since the parts decide the order of each sum.
WANTED_CHUNKS = 16


class Blocks(NamedTuple):
    inputs: Cut
    width: int  # The outputs of one block.
    panels: int  # Of that width.
    depth: Cut  # The pixels or squares, and those of one part.
    groups: int
    layers: int  # The taps are cut into this many, along the window's first axis.

    @classmethod
    def of(
        cls,
        layer: Layer,
        tile: MicroTile,
        width: int,
        widest: int,
        depth: int,
        shortest: int,
        layers: int = 1,
    ) -> "Blocks":
        """With up to `widest` inputs in a block, and parts of `shortest` or more."""
        inputs = Cut.evenly(layer.inputs, widest, tile.lanes if widest < layer.inputs else 1)
        panels = ceil_div(layer.outputs, width)
        wanted = ceil_div(WANTED_CHUNKS, inputs.pieces * panels * layer.groups * layers)
        parts = smaller(wanted, _power_of_two_within(depth // shortest))
        return cls(
            inputs, width, panels, Cut.evenly(depth, ceil_div(depth, parts)), layer.groups, layers
        )

    @property
    def chunks(self) -> int:
        return self.inputs.pieces * self.panels * self.depth.pieces * self.groups * self.layers

    def sizes(self) -> dict[str, int]:
        counts = {"panels": self.panels, "groups": self.groups, "layers": self.layers}
        return (
            self.inputs.sizes("inputs") | self.depth.sizes("depth") | counts | {"width": self.width}
        )


def _power_of_two_within(number: int) -> int:
    """From 1 to `WANTED_CHUNKS`, with no guard."""
    power = 1
    for exponent in range(1, WANTED_CHUNKS.bit_length()):
        power = choose(less(number, 2**exponent), power, 2**exponent)
    return power


class Block:
    def __init__(self, target: Target, tile: MicroTile, arguments: Arguments, chunk: Expr) -> None:
        self.target, self.tile, self.arguments, size = target, tile, arguments, arguments.size
        rest, self.layer = arguments.divided(chunk, "layers")
        rest, panel = arguments.divided(rest, "panels")
        self._first_input, stop, rest = take_piece(arguments, "inputs", rest)
        self._part, group = arguments.divided(rest, "groups")
        self.first, self.stop, _ = take_piece(arguments, "depth", self._part)
        self.inputs = stop - self._first_input
        self.outputs = minimum(size("outputs") - panel * size("width"), size("width"))
        self._first_output = group * size("outputs") + panel * size("width")
        channel = group * size("inputs") + self._first_input
        self.x = arguments.buffer(X, tile.element_type) + channel * size(f"inner stride {X}")
        self.dy = arguments.buffer(DY, tile.element_type) + self._first_output

    def store(self, totals: Pointer, places: Pointer, column: Index, width: int) -> None:
        """Store `width` outputs from `column` on.

        `totals` has a row of them for each tap and input, which dw has the other way round.
        `places` is room for a number for each row, and for one vector of them more.
        """
        size, lanes = self.arguments.size, self.tile.lanes
        window = size("layers") * size("taps")
        count, pitch = self.inputs * size("taps"), size("inputs") * window
        with loop(0, self.inputs) as channel, loop(0, size("taps")) as tap:
            places[channel * size("taps") + tap] = (tap * self.inputs + channel) * width
        (places + count).store(constant([0] * lanes))
        row = self._part * size("groups") * size("outputs") + self._first_output + column
        corner = self.arguments.buffer(DW, self.tile.element_type) + row * pitch
        corner += self._first_input * window + self.layer * size("taps")
        # The other layers' taps lie between those of one input and the next.
        run = where(size("layers") > 1, size("taps"), count)
        outputs = minimum(self.outputs - column, width)
        with loop(0, count, run) as first, loop(0, outputs, lanes) as output:
            start = corner + first * size("layers") + output * pitch
            with loop(0, run, lanes) as done:
                rows = (totals + output + places[first + done + n] for n in range(lanes))
                square = vectors.transposed([each.load(lanes) for each in rows])
                for n, vector in enumerate(square):
                    with when(output + n < outputs):
                        place, used = start + n * pitch + done, Lanes(lanes, 0, run - done)
                        vectors.store(self.target, place, constant(1), used, vector)
