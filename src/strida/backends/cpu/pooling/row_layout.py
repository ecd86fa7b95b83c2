"""Vectors that run along a row, across pixels and the few channels that each one has."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.pooling.tiles import Box
from strida.backends.cpu.pooling.views import WindowSpot
from strida.core.rounding import ceil_div, power_of_two_from
from strida.kernel.lang.control import loop, otherwise, when
from strida.kernel.lang.values import Expr, constant, minimum
from strida.kernel.lib.window.nest import Six, WindowNest

Count = TypeVar("Count", int, Expr)

MOST_CHANNELS = 8
# Loading the gaps between pixels too beats picking the elements out one by one, up to this pitch.
LARGEST_PITCH = 4
MOST_VECTORS_FOR_WHOLE_PIXELS = 6
# In vectors. Each length up to this one is a kernel of its own.
LONGEST_WHOLE_ROW = 8


class RowLayout(NamedTuple):
    """Channel c of pixel p is in lane `p * pitch + offsets[c]`.

    Lanes follow memory as it is where they can, so that the RGB of an RGBA photo, or BGR seen as
    RGB, is loaded as quickly as a dense row. In a flipped row, they follow it backwards.
    """

    pitch: int
    offsets: tuple[int, ...]
    origin: int = 0  # Lane 0's distance from channel 0, in lanes.
    # From one lane to the next in memory: 1 or -1, or None if lanes do not follow memory.
    step: int | None = 1

    @classmethod
    def of(cls, nest: WindowNest, lanes: int, dense: bool = False) -> "RowLayout | None":
        """The layout of x's rows, or None if vectors should run across the channels instead."""
        channels, strides = nest.inputs.c, nest.strides[0]
        if channels > min(MOST_CHANNELS, lanes // 2) or nest.volume >= 2**31:
            return None
        widths = [nest.inputs.w, *[nest.outputs.w] * len(nest.strides)]
        is_even = [
            channels == 1 or width == 1 or s.w == channels * s.c
            for s, width in zip(nest.strides, widths, strict=False)
        ]
        if not all(is_even[1:]):
            return None
        step = -1 if strides.w < 0 else 1
        pitch, places = strides.w * step, [n * strides.c * step for n in range(channels)]
        offsets = tuple(place - min(places) for place in places)
        if not dense and max(offsets) < pitch <= min(max(LARGEST_PITCH, channels), lanes):
            return cls(pitch, offsets, min(places), step)
        return cls(channels, tuple(range(channels)), step=None) if is_even[0] else None

    @property
    def channels(self) -> int:
        return len(self.offsets)

    def steps(self, nest: WindowNest) -> list[int]:
        steps = [strides.c if self.channels > 1 else strides.w for strides in nest.strides]
        return [self.step, *steps[1:]] if self.step else steps

    def lanes_of(self, pixels: Count) -> Count:
        """The number of lanes from the first of a run of pixels to its last, both included."""
        return (pixels - 1) * self.pitch + max(self.offsets) + 1

    def source_lanes(self, spot: WindowSpot, stride: int) -> list[int]:
        """For each lane of a spot of results, the lane of its window's first tap."""
        assert isinstance(spot.skip, int)
        elements = (divmod(spot.skip + lane, self.channels) for lane in range(spot.lanes.width))
        return [pixel * stride * self.pitch + self.offsets[channel] for pixel, channel in elements]


class PixelBlock(NamedTuple):
    """The run of pixels along a dense row that one iteration of a kernel handles."""

    pixels: int
    channels: int
    lanes: int
    # A short row is one block, whose masks are worked out once and cover only its last vector.
    is_whole_row: bool = False

    @classmethod
    def of_row(cls, pixels: int, channels: int, lanes: int) -> "PixelBlock":
        """A block that is a whole row. Rows of equally many vectors share it, and so a kernel."""
        lanes = lanes_for_row(pixels * channels, lanes)
        vectors = int(ceil_div(pixels * channels, lanes))
        return cls(vectors * lanes // channels, channels, lanes, True)

    @classmethod
    def of_about(cls, vectors: int, channels: int, lanes: int, multiple: int = 1) -> "PixelBlock":
        """A block of about this many vectors, whose pixels are a multiple of `multiple`.

        It fills its vectors exactly, unless that would take too many.
        """
        elements = math.lcm(multiple * channels, lanes)
        if elements > MOST_VECTORS_FOR_WHOLE_PIXELS * lanes:
            elements = multiple * channels
        return cls(max(vectors * lanes // elements, 1) * elements // channels, channels, lanes)

    @property
    def vectors(self) -> int:
        return ceil_div(self.pixels * self.channels, self.lanes)

    def spots(self, position: Six[Expr], stop: Expr | None) -> list[WindowSpot]:
        """The block's vectors.

        It is cut short at `stop` along w, or with None lies inside its row.
        """
        pixels = self.pixels if stop is None else minimum(stop - position.w, self.pixels)
        spots = []
        for vector in range(self.vectors):
            skip = vector * self.lanes
            is_full = self.is_whole_row and vector < self.vectors - 1
            lanes = Lanes(self.lanes, 0, None if is_full else pixels * self.channels - skip)
            along = tuple((skip + lane) // self.channels for lane in range(self.lanes))
            spots.append(WindowSpot(position, lanes, skip, along, is_inside=stop is None))
        return spots

    def each(
        self,
        box: Box,
        is_inside: Callable[[Expr], Expr],
        emit: Callable[[Expr, Expr | None], None],
    ) -> None:
        """Loop along w. `emit` takes a block's first pixel and `stop`, as `spots` does."""
        if self.is_whole_row:
            emit(constant(0), box.stop.w)
            return
        with loop(box.start.w, box.stop.w, self.pixels) as first:
            with when(is_inside(first) & (first + self.pixels <= box.stop.w)):
                emit(first, None)
            with otherwise():
                emit(first, box.stop.w)


def lanes_for_row(elements: int, widest: int) -> int:
    return power_of_two_from(min(max(elements, widest // 4, 2), widest))
