"""The register tile: a few rows times a *panel* of packed weights that is a few vectors wide.

Rows are found through a table of addresses, so that one may be a pixel at any place, or zeros.
"""

from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.core.rounding import CACHE_LINE, ceil_div
from strida.kernel.lang.control import loop, otherwise, subroutine, when
from strida.kernel.lang.memory import Pointer, Variable
from strida.kernel.lang.types import ADDRESS, INT64, UINT8, Type
from strida.kernel.lang.values import Expr, Index, as_value, constant, multiply_add

# For each number of registers, a tile's vectors, its rows, and its share of the peak speed.
SHAPES = {
    32: ((4, 6, 1.0), (3, 8, 0.98), (2, 8, 0.9), (1, 8, 0.7)),
    16: ((2, 6, 1.0), (1, 8, 0.65)),
}
MOST_ROWS = 8
UNROLL = 4
# How much of a panel the tiles share at a time, so that it stays in the first cache.
SLICE_BYTES = 32 * 2**10


class TileConfig(NamedTuple):
    element: Type
    lanes: int
    vectors: int
    rows: int

    @classmethod
    def of(cls, target: Target, element: Type, columns: int) -> "TileConfig":
        """The shape that wastes least on this many columns."""
        lanes = target.vector_bits // element.bits

        def cost(shape: tuple[int, int, float]) -> float:
            return ceil_div(columns, shape[0] * lanes) * shape[0] / shape[2]

        return cls(element, lanes, *min(SHAPES[target.registers], key=cost)[:2])

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


class Runs(NamedTuple):
    """A row's elements come in `number` runs of `length`, which start `skip` after an address."""

    table: Pointer
    pitch: Index  # In the table, from one run's addresses to the next one's.
    number: Index
    skip: Index
    length: Index
    offsets: Pointer | None = None  # Where each element of a run lies, if they are not dense.


def add_product(a: Expr, b: Expr, total: Expr) -> Expr:
    return multiply_add(a, b, total) if total.type.is_float else a * b + total


def multiply(
    config: TileConfig,
    rows: Expr,
    runs: Runs,
    panel: Pointer,
    totals: Pointer,
    adds: Expr | bool,
    turn: Expr,
) -> None:
    """Sum up to `config.rows` rows, and at most one more than `rows`, into `totals`.

    Weights come from far away, so the tiles that share a panel each fetch a part of what follows
    it. `turn` is this tile's number among them.
    """
    depth = as_value(runs.number) * runs.length
    following = (panel + depth * config.width).to(UINT8)
    ahead = following + turn * depth * CACHE_LINE
    offsets = runs.offsets or runs.table
    addresses = [pointer.address for pointer in (runs.table, offsets, panel, totals, ahead)]
    numbers = runs.pitch, runs.number, runs.skip, runs.length, as_value(adds).to(INT64)
    for height in range(config.rows, 0, -2):
        with when((rows > height - 2) & ((rows <= height) | (height == config.rows))):
            own, unroll = config._replace(rows=height), UNROLL if height == config.rows else 1
            _tile(*addresses, *numbers, config=own, is_listed=bool(runs.offsets), unroll=unroll)


@subroutine
def _tile(
    table: Expr,
    offsets: Expr,
    panel: Expr,
    totals: Expr,
    ahead: Expr,
    pitch: Expr,
    runs: Expr,
    skip: Expr,
    length: Expr,
    adds: Expr,
    *,
    config: TileConfig,
    is_listed: bool,
    unroll: int,
) -> None:
    """Each call sums from zero, which keeps the rounding of a long product small."""
    element, lanes, vectors, height = config
    zero = constant(0, element.vector(lanes))
    sums = [[Variable(zero) for _ in range(vectors)] for _ in range(height)]
    with loop(0, runs) as run:
        starts = Pointer(table, ADDRESS) + run * pitch
        rows = [Pointer(starts[n], element) + skip for n in range(height)]
        weights = Pointer(panel, element) + run * length * config.width

        def step(k: Expr) -> None:
            right = [(weights + k * config.width + n * lanes).load(lanes) for n in range(vectors)]
            if vectors > 1:  # A narrow tile has no load to spare.
                (Pointer(ahead, UINT8) + run * length * CACHE_LINE + k * CACHE_LINE).prefetch()
            offset = Pointer(offsets, INT64)[k] if is_listed else k
            for row, line in zip(rows, sums, strict=True):
                left = row[offset]
                for vector, total in zip(right, line, strict=True):
                    total.set(add_product(left, vector, total.get()))

        whole = length - (length & (unroll - 1))
        with loop(0, whole, unroll) as k:
            for n in range(unroll):
                step(k + n)
        if unroll > 1:
            with loop(whole, length) as k:
                step(k)
    flat = [total for line in sums for total in line]
    places = [(Pointer(totals, element) + n * lanes, total) for n, total in enumerate(flat)]
    with when(adds != 0):
        for place, total in places:
            place.store(place.load(lanes) + total.get())
    with otherwise():
        for place, total in places:
            place.store(total.get())
