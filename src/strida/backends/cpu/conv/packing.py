"""Packs weights of shape (outputs, inputs, *window) into the micro-kernel's panels.

The packed order is: group, panel, tap, input channel, and then the panel's NR output channels.
Those past a group's last are zeros. For Winograd's method the points of the transform, and within
each the layers of a volume's window, take the place of the taps. Plain panels follow the
transformed ones, for squares summed directly.
"""

import math
from typing import NamedTuple

from strida.backends.cpu.codegen import vectors
from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.conv.winograd.transforms import transformed_weights
from strida.core.rounding import CACHE_LINE, ceil_div
from strida.core.spec import Strided
from strida.kernel.lang.calling import Arguments, Launch
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Pointer, fence
from strida.kernel.lang.types import INT64, Type
from strida.kernel.lang.values import Expr, clamp, constant, minimum
from strida.kernel.lib.axes import Axis, Position, describe

WEIGHTS = 1  # The operand's number.
# In training, weights are packed at every step. From this size, that waits for memory.
SMALLEST_UNCACHED_BYTES = 8 * 2**20
STAGED_VECTORS, ROWS_AT_ONCE = 144, 4


class Config(NamedTuple):
    source_type: Type
    element_type: Type
    nr: int
    tap_axes: int
    is_dense: bool  # Along the output channels.
    winograd_side: int  # Of the squares of results, or 0 for the taps as they are.
    bypasses_cache: bool


def plan(
    w: Strided, groups: int, nr: int, winograd_side: int = 0, packed_type: Type | None = None
) -> Launch:
    packed_type = packed_type or Type.of(w.dtype)
    outputs, inputs, *window = w.shape
    taps, panels = math.prod(window), ceil_div(outputs // groups, nr)
    points = (winograd_side + 2) ** 2 * (taps // 9) if winograd_side else 0
    block = min(max(STAGED_VECTORS // taps, 1), inputs)
    sizes = {"outputs": outputs // groups, "inputs": inputs, "taps": taps, "panels": panels}
    sizes |= {"output stride": w.strides[0], "input stride": w.strides[1]}
    sizes |= {"block": block, "points": points}
    axes = [Axis(size, (stride,)) for size, stride in zip(window, w.strides[2:], strict=True)]
    nbytes = groups * panels * (points + taps) * inputs * nr * packed_type.bytes
    config = Config(
        Type.of(w.dtype),
        packed_type,
        nr,
        describe(sizes, "tap", axes, 1),
        w.strides[0] == 1,
        winograd_side,
        nbytes >= SMALLEST_UNCACHED_BYTES,
    )
    scratch = block * taps * (CACHE_LINE + INT64.bytes)
    return Launch(generate, config, sizes, groups * panels, scratch, packs=(WEIGHTS, nbytes))


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    _WeightPanel(target, config, arguments, chunk).emit()
    if config.bypasses_cache:
        fence()


class _WeightPanel:
    """One vector of outputs for a *block* of inputs is first staged in scratch memory."""

    def __init__(self, target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
        self.target, self.config, self.arguments, self.size = (
            target,
            config,
            arguments,
            arguments.size,
        )
        # Stores past the cache are several times slower if they leave a line half written.
        line, register = (
            n // config.element_type.bytes for n in (CACHE_LINE, target.vector_bits // 8)
        )
        self.lanes = line if config.bypasses_cache and config.nr % line == 0 else register
        self.pitch = self.size("inputs") * config.nr
        self.group, self.panel = arguments.divided(chunk, "panels")
        points = self.size("points") if config.winograd_side else 0
        packed = arguments.buffer(1, config.element_type)
        self.transformed = packed + chunk * points * self.pitch
        self.plain = (
            packed + (self.size("panels") * points + chunk * self.size("taps")) * self.pitch
        )
        self.staged = arguments.scratch.to(config.element_type)
        self.offsets = (self.staged + self.size("block") * self.size("taps") * self.lanes).to(INT64)

    def emit(self) -> None:
        size, nr = self.size, self.config.nr
        with loop(0, size("taps")) as tap:
            offset = Position(self.arguments).unravelled("tap", self.config.tap_axes, tap).offset(0)
            with loop(0, size("block")) as channel:
                self.offsets[channel * size("taps") + tap] = offset + channel * size("input stride")
        with loop(0, size("inputs"), size("block")) as first, loop(0, nr, self.lanes) as lane:
            count, output = (
                minimum(size("inputs") - first, size("block")),
                self.panel * nr + lane,
            )
            source = self.arguments.buffer(0, self.config.source_type) + first * size(
                "input stride"
            )
            source += (self.group * size("outputs") + output) * size("output stride")
            self._stage(
                source, count * size("taps"), clamp(size("outputs") - output, 0, self.lanes)
            )
            with loop(0, count) as channel:
                taps = self.staged + channel * size("taps") * self.lanes
                self._store(taps, (first + channel) * nr + lane)

    def _stage(self, source: Pointer, count: Expr, outputs: Expr) -> None:
        lanes = self.lanes
        if self.config.is_dense:
            with loop(0, count) as n:
                start, used = source + self.offsets[n], Lanes(lanes, 0, outputs)
                vector = vectors.load_exactly(self.target, start, constant(1), used)
                (self.staged + n * lanes).store(vector.to(self.staged.element_type))
            return
        with when(outputs < lanes), loop(0, count) as n:
            (self.staged + n * lanes).store(constant(0, self.config.element_type.vector(lanes)))
        # Plain loads are several times quicker than gathers on many of Intel's processors.
        step, whole = self.size("output stride"), outputs - outputs % ROWS_AT_ONCE
        for low, high, rows in ((0, whole, ROWS_AT_ONCE), (whole, outputs, 1)):
            with loop(low, high, rows) as lane, loop(0, count) as n:
                offset = self.offsets[n]
                for row in range(rows):
                    weight = (source + (lane + row) * step)[offset]
                    (self.staged + lane + n * lanes)[row] = weight.to(self.staged.element_type)

    def _store(self, taps: Pointer, offset: Expr) -> None:
        store = Pointer.store_past_cache if self.config.bypasses_cache else Pointer.store
        with loop(0, self.size("taps")) as tap:
            store(
                self.plain + offset + tap * self.pitch, (taps + tap * self.lanes).load(self.lanes)
            )
        if not self.config.winograd_side:
            return
        with loop(0, layers := self.size("taps") // 9) as layer:
            window = [(taps + (layer * 9 + n) * self.lanes).load(self.lanes) for n in range(9)]
            destination = self.transformed + layer * self.pitch + offset
            for value in transformed_weights(window, self.config.winograd_side):
                store(destination, value)
                destination += layers * self.pitch
