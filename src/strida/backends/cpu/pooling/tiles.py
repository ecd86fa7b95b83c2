"""Cuts a nest into tiles, each of which is one chunk for the thread pool.

Tiles do not depend on the number of threads, so neither do results.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from strida.core.dims import choose, is_surely_same, larger, less, smaller
from strida.core.rounding import ceil_div, round_up
from strida.kernel.lang.calling import Arguments
from strida.kernel.lang.control import loop
from strida.kernel.lang.values import Expr, constant, minimum
from strida.kernel.lib.window.nest import Six
from strida.runtime.thread_pool import MOST_CHUNKS

# A smaller launch is finished before another thread could be woken to help.
SMALLEST_SHARED_BYTES = 96 * 2**10
SMALLEST_TILE_BYTES = 16 * 2**10
LARGEST_TILE_BYTES = 128 * 2**10
WANTED_TILES = 32
# Cutting a row gives short runs in memory, so it is done only if there would be fewer tiles than
# this, or a longer row.
FEWEST_TILES = 4
LONGEST_ROW_BYTES = 512 * 2**10


class Tiling(NamedTuple):
    """The extents of a nest, and those of one tile."""

    extents: Six[int]
    tile: Six[int]

    @classmethod
    def of(
        cls, extents: Six[int], grain: Six[int], total_bytes: int, largest: int = LARGEST_TILE_BYTES
    ) -> "Tiling":
        """Cuts the outer axes first, at multiples of `grain`."""
        target = smaller(larger(total_bytes // WANTED_TILES, SMALLEST_TILE_BYTES), largest)
        target = larger(target, total_bytes * 2**6 // MOST_CHUNKS)
        longest_row = smaller(total_bytes // FEWEST_TILES, LONGEST_ROW_BYTES)
        tile, goes_on = list(extents), less(SMALLEST_SHARED_BYTES - 1, total_bytes)
        for axis, (extent, multiple) in enumerate(zip(extents, grain, strict=True)):
            if is_surely_same(goes_on, 0):
                break
            is_in_row = Six._fields[axis] in ("w", "c")
            pieces = ceil_div(total_bytes, larger(target, longest_row) if is_in_row else target)
            cut = smaller(round_up(ceil_div(extent, pieces), multiple), extent)
            tile[axis] = choose(goes_on, cut, extent)
            # Once an axis has enough pieces, a cut further in would only break up runs of memory,
            # and halve their speed.
            goes_on = choose(goes_on, less(extent, pieces * multiple), 0)
            total_bytes = larger(total_bytes * cut // extent, 1)
        return cls(extents, Six(*tile))

    @property
    def counts(self) -> Six[int]:
        return Six(*map(ceil_div, self.extents, self.tile))

    @property
    def chunks(self) -> int:
        return math.prod(self.counts)

    def sizes(self) -> dict[str, int]:
        named = zip(Six._fields, self.tile, self.counts, strict=True)
        return {
            f"{axis}.{name}": value
            for axis, tile, count in named
            for name, value in (("tile", tile), ("tiles", count))
        }


class Box(NamedTuple):
    """A range along each axis."""

    start: Six[Expr]
    stop: Six[Expr]

    @classmethod
    def of_chunk(cls, arguments: Arguments, chunk: Expr, extents: Six[Expr]) -> "Box":
        start, stop = {}, {}
        for axis, extent in reversed(extents._asdict().items()):
            if extent.known is not None:
                start[axis], stop[axis] = constant(0), extent
                continue
            tile, tiles = arguments.size(f"{axis}.tile"), arguments.size(f"{axis}.tiles")
            start[axis] = chunk % tiles * tile
            stop[axis] = minimum(start[axis] + tile, extent)
            chunk //= tiles
        return cls(Six(**start), Six(**stop))

    def along(self, axis: str, start: Expr, stop: Expr) -> "Box":
        """This box with another range along one axis."""
        return Box(self.start._replace(**{axis: start}), self.stop._replace(**{axis: stop}))

    @contextmanager
    def each_slice(self) -> Iterator[Six[Expr]]:
        """Loop over the axes outside h. The other coordinates are zero."""
        start, stop, zero = self.start, self.stop, constant(0)
        with _over(start.outer, stop.outer) as outer, _over(start.plane, stop.plane) as plane:
            with _over(start.d, stop.d) as d:
                yield Six(outer, plane, d, zero, zero, zero)

    @contextmanager
    def each_row(self, step: int = 1) -> Iterator[Six[Expr]]:
        """Loop over the axes outside w, taking `step` along h."""
        with self.each_slice() as position, _over(self.start.h, self.stop.h, step) as h:
            yield position._replace(h=h)

    @contextmanager
    def each_pixel(self) -> Iterator[Six[Expr]]:
        with self.each_row() as row, _over(self.start.w, self.stop.w) as w:
            yield row._replace(w=w)

    @contextmanager
    def each_element(self) -> Iterator[Six[Expr]]:
        with self.each_pixel() as pixel, loop(self.start.c, self.stop.c) as c:
            yield pixel._replace(c=c)


def _over(start: Expr, stop: Expr, step: int = 1) -> AbstractContextManager[Expr]:
    """A loop, or none up to `start + 1`. LLVM would keep that one, and hoist nothing out of it."""
    is_further = stop.op == "add" and stop.operands[0] is start
    is_single = is_further and stop.operands[1].op == "constant" and stop.operands[1].detail == 1
    return nullcontext(start) if is_single else loop(start, stop, step)
