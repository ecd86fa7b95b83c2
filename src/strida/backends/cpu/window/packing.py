"""Vectors that run along a row, across pixels and the few channels that each one has."""

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from strida.backends.cpu.vectors import Lanes
from strida.backends.cpu.window.nest import Nest, Six
from strida.backends.cpu.window.tiles import power_of_two_from
from strida.backends.cpu.window.views import Spot
from strida.core.window import ceil_div
from strida.kernel.values import Value, minimum

Count = TypeVar("Count", int, Value)

MOST_CHANNELS = 8
# Loading the gaps between pixels too beats picking the cells out one by one, up to this pitch.
LARGEST_PITCH = 4
MOST_VECTORS_FOR_WHOLE_PIXELS = 6


class Packing(NamedTuple):
    """Channel c of pixel p is in lane `p * pitch + offsets[c]`.

    Lanes follow memory as it is where they can, so that the RGB of an RGBA photo, or BGR seen as
    RGB, is loaded as quickly as a dense row.
    """

    pitch: int
    offsets: tuple[int, ...]
    origin: int = 0  # Lane 0's distance in memory from channel 0.
    is_raw: bool = True

    @classmethod
    def of(cls, nest: Nest, lanes: int, dense: bool = False) -> "Packing | None":
        """None if the channels are better served by vectors of their own."""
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
        places = [channel * strides.c for channel in range(channels)]
        offsets = tuple(place - min(places) for place in places)
        if not dense and max(offsets) < strides.w <= min(max(LARGEST_PITCH, channels), lanes):
            return cls(strides.w, offsets, min(places))
        return cls(channels, tuple(range(channels)), is_raw=False) if is_even[0] else None

    @property
    def channels(self) -> int:
        return len(self.offsets)

    def steps(self, nest: Nest) -> list[int]:
        steps = [strides.c if self.channels > 1 else strides.w for strides in nest.strides]
        return [1, *steps[1:]] if self.is_raw else steps

    def lanes_of(self, pixels: Count) -> Count:
        """From the first lane of a run of pixels to just past its last."""
        return (pixels - 1) * self.pitch + max(self.offsets) + 1

    def source_lanes(self, spot: Spot, stride: int) -> list[int | None]:
        """For each lane of a spot of results, the lane of its window's first tap."""
        assert isinstance(spot.skip, int)
        cells = (divmod(spot.skip + lane, self.channels) for lane in range(spot.lanes.count))
        return [pixel * stride * self.pitch + self.offsets[channel] for pixel, channel in cells]


def pixels_for_whole_vectors(unit: int, channels: int, lanes: int, vectors: int) -> int:
    """A multiple of `unit` pixels that takes about this many vectors, if it can with no lane idle."""
    cells = math.lcm(unit * channels, lanes)
    if cells > MOST_VECTORS_FOR_WHOLE_PIXELS * lanes:
        cells = unit * channels
    return max(vectors * lanes // cells, 1) * cells // channels


def dense_spots(
    position: Six[Value], pixels: int, channels: int, lanes: int, stop: Value | None
) -> Iterator[Spot]:
    """The vectors of a run of pixels. `stop` is where along w it is cut short, if it may be."""
    cells = pixels * channels
    count = min(lanes, power_of_two_from(cells))
    for skip in range(0, ceil_div(cells, count) * count, count):
        left = cells if stop is None else minimum(stop - position.w, pixels) * channels
        along = tuple((skip + lane) // channels for lane in range(count))
        yield Spot(position, Lanes(count, 0, left - skip), skip, along, is_inside=stop is None)
