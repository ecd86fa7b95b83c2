"""The schedule of ranks of bytes in wide rectangles, whose cost does not depend on their size.

Each column keeps a histogram of its part of the window, and the window's own is the sum of those
(Perreault and Hébert, "Median Filtering in Constant Time", 2007). A histogram has a coarse vector
for a byte's high four bits, and a fine vector for each value of those. All are cumulative, so a
comparison finds a rank.
"""

from dataclasses import dataclass

from strida.backends.cpu.filtering.tiles import Tile, each_place, offset_of
from strida.core.spec import Shape
from strida.kernel.lang.control import loop, otherwise, when
from strida.kernel.lang.memory import Pointer, Variable, local_array
from strida.kernel.lang.types import INT16, INT64, UINT8
from strida.kernel.lang.values import Expr, constant, count_lanes

BINS = 16
COUNTS = (BINS + 1) * BINS  # Of one histogram. The coarse vector comes last.
COARSE = BINS * BINS
MOST_TAPS = 2**15 - 1
VECTOR = INT16.vector(BINS)


@dataclass(frozen=True)
class Histograms:
    def grain(self, rank: int) -> Shape:
        return (1,) * rank

    def emit(self, tile: Tile) -> None:
        *outer, rows, width = tile.extents
        *_, above, beside = tile.halos
        columns, steps = (
            tile.arguments.room("columns", INT16),
            local_array(INT16.vector(BINS * BINS)),
        )
        for n in range(BINS):
            (steps + n * BINS).store(constant([int(n <= bin) for bin in range(BINS)], INT16))
        bias = 128 if tile.config.computed.kind == "int" else 0

        def count(slab: list[Expr], row: Expr, sign: int) -> None:
            with loop(0, width + beside) as column:
                element = tile.source[offset_of(place := [*slab, row, column], tile.pitches)]
                value, own = (element.to(UINT8) ^ bias).to(INT64), columns + column * COUNTS
                with when(tile.takes_part(place, element), likely=True):
                    for counts, step in (
                        (own + COARSE, value >> 4),
                        (own + (value & 0xF0), value & 15),
                    ):
                        old, change = counts.load(BINS), (steps + step * BINS).load(BINS)
                        counts.store(old + change if sign > 0 else old - change)

        with each_place(outer) as slab:
            with loop(0, (width + beside) * COUNTS, BINS) as start:
                (columns + start).store(constant(0, VECTOR))
            with loop(0, above) as row:
                count(slab, row, 1)
            with loop(0, rows) as row:
                count(slab, row + above, 1)
                _sweep(tile, [*slab, row], columns, bias)
                count(slab, row, -1)


def _sweep(tile: Tile, row: list[Expr], columns: Pointer, bias: int) -> None:
    """One row of results.

    A fine vector is brought up to date only when the rank falls in it, which it mostly does again.
    """
    beside = tile.halos[-1]
    fine, reached = local_array(INT16.vector(BINS * BINS)), local_array(INT64.vector(BINS))
    reached.store((-2 - beside).spread(BINS))  # For each fine vector, the column that it is for.
    coarse, below = Variable(constant(0, VECTOR)), local_array(INT16.vector(2 * BINS))
    below[BINS - 1] = 0

    def part(column: Expr, offset: Expr | int) -> Expr:
        return (columns + column * COUNTS + offset).load(BINS)

    with loop(0, beside) as column:
        coarse.set(coarse.get() + part(column, COARSE))
    with loop(0, tile.extents[-1]) as column:
        whole = coarse.get() + part(column + beside, COARSE)
        coarse.set(whole - part(column, COARSE))
        (below + BINS).store(whole)
        rank = tile.rank_among(taps := below[2 * BINS - 1])
        high = count_lanes(whole <= rank)
        counts, last = Variable((fine + high * BINS).load(BINS)), reached[high]
        with when(2 * (column - last) > beside + 2, likely=False):
            counts.set(0)
            with loop(column, column + beside + 1) as n:
                counts.set(counts.get() + part(n, high * BINS))
        with otherwise(), loop(last, column) as n:
            counts.set(counts.get() + (part(n + beside + 1, high * BINS) - part(n, high * BINS)))
        (fine + high * BINS).store(counts.get())
        reached[high] = column
        low = count_lanes(counts.get() <= rank - below[high + (BINS - 1)])
        value = ((high * BINS + low) ^ bias).to(tile.config.computed)
        tile.put([*row, column], [tile.unless_empty(taps, value)])
