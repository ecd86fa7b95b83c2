"""The schedule that vectorises across the channels, for channels-last data.

With one lane it serves any geometry, so it is also the last resort.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.pooling.reduction import ForwardSchedule, WindowReduction, Workload
from strida.backends.cpu.pooling.tiles import Box
from strida.backends.cpu.pooling.views import WindowSpot
from strida.core.dims import larger
from strida.core.rounding import ceil_div, power_of_two_from, power_of_two_within, round_up
from strida.kernel.lang.control import loop
from strida.kernel.lang.values import Expr, constant, minimum
from strida.kernel.lib.window.nest import Six, WindowNest
from strida.kernel.lib.window.reducer import State

MOST_VECTORS = 4


class ChannelBlocks(NamedTuple):
    """The split of the channels into blocks of a few vectors.

    The last block is shifted back to end at the last channel, and so is a block's last vector, so
    that neither needs a mask. The channels that are recomputed get the same bits, whichever thread
    had them first.
    """

    lanes: int
    width: int
    is_whole: bool = False  # The block holds every channel, and need not be whole vectors.

    @classmethod
    def of(cls, channels: int, lanes: int, most_vectors: int = MOST_VECTORS) -> "ChannelBlocks":
        if channels < lanes:
            return cls(power_of_two_from(channels), int(channels), True)
        if channels < most_vectors * lanes:
            return cls(lanes, int(channels), True)
        vectors = ceil_div(channels, lanes)
        for count in range(most_vectors, 1, -1):
            if round_up(vectors, count) - vectors <= larger(vectors // 8, 1):
                return cls(lanes, count * lanes)
        return cls(lanes, lanes)

    @classmethod
    def unmasked(cls, workload: Workload, most_vectors: int = MOST_VECTORS) -> "ChannelBlocks":
        """Without mask registers, two narrow vectors that overlap beat one that is partly used."""
        channels, lanes = workload.nest.inputs.c, workload.lanes
        if channels < lanes and not workload.target.has_masks:
            lanes = power_of_two_within(channels)
        return cls.of(channels, lanes, most_vectors)

    @contextmanager
    def each(self, box: Box, position: Six[Expr]) -> Iterator[list[WindowSpot]]:
        """Loop over the blocks. Yields each one's vectors."""
        last = max(self.width - self.lanes, 0)
        skips = [*range(0, last, self.lanes), last]

        def spots(c: Expr) -> list[WindowSpot]:
            lanes = Lanes(self.lanes, 0, self.width)
            return [WindowSpot(position._replace(c=c), lanes, skip) for skip in skips]

        if self.is_whole:
            yield spots(constant(0))
            return
        with loop(box.start.c, box.stop.c, self.width) as c:
            yield spots(minimum(c, box.stop.c - self.width))


@dataclass(frozen=True)
class Channels(ForwardSchedule):
    blocks: ChannelBlocks

    @classmethod
    def choose(cls, workload: Workload) -> "Channels":
        # Large windows visit each pixel once for each block, so wider blocks read longer runs.
        accumulators = workload.target.registers // 2 // max(len(workload.reducer.fields), 1)
        vectors = MOST_VECTORS if workload.nest.configs.w.window else accumulators
        return cls(ChannelBlocks.unmasked(workload, vectors))

    def steps(self, nest: WindowNest) -> list[int]:
        return [strides.c for strides in nest.strides]

    def grain(self, nest: WindowNest) -> Six[int]:
        return Six(1, 1, 1, 1, 1, self.blocks.width)

    def emit(self, reduction: WindowReduction, box: Box) -> None:
        with box.each_pixel() as pixel, self.blocks.each(box, pixel) as spots:

            def read(d: Expr, h: Expr, w: Expr) -> list[State]:
                element = spots[0].position._replace(d=d, h=h, w=w)
                return [
                    reduction.read(s._replace(position=element), reduction.space.index(element))
                    for s in spots
                ]

            taps = [*reduction.row_taps(pixel), reduction.space.axes.w.taps(pixel.w)]
            states = reduction.over(
                taps, read, [self.blocks.lanes] * len(spots), reduction.is_row_major
            )
            for spot, state in zip(spots, states, strict=True):
                reduction.write_results(spot, state)
