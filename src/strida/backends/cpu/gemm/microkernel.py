"""The GEMM micro-kernel: one MR x NR tile of C = A @ B, accumulated in vector registers.

Every matmul, convolution and attention schedule is a set of loops around it.

- B is a *packed panel*: NR columns, stored one row after another. Each step along K loads one such
  row as a few vectors, and multiplies it by one broadcast element from each of MR rows of A.
- A is read in place, through an *indirection buffer* that holds the address of each row. So a row
  may be a pixel anywhere in an image, or zeros for padding, and no im2col copy is needed. This is
  the method of "The Indirect Convolution Algorithm" (arXiv 1907.02129).
- The tile of C goes to scratch memory, where the caller's *epilogue* reads it (`epilogue.py`).

MR and NR come from the target's registers, and the types from `MicroTile.element`. All arithmetic
is in `multiply_accumulate`, which is where a dot product of narrower operands belongs.
"""

from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.core.rounding import CACHE_LINE, ceil_div
from strida.kernel.lang.control import loop, otherwise, subroutine, when
from strida.kernel.lang.memory import Pointer, Variable
from strida.kernel.lang.types import ADDRESS, INT64, UINT8, Type
from strida.kernel.lang.values import Expr, Index, as_expr, constant, multiply_add

# For each number of registers: NR in vectors, MR, and that tile's share of the peak speed.
SHAPES = {
    32: ((4, 6, 1.0), (3, 8, 0.98), (2, 8, 0.9), (1, 8, 0.7)),
    16: ((2, 6, 1.0), (1, 8, 0.65)),
}
LARGEST_MR = 8
UNROLL = 4
# How much of a panel the tiles share at a time, so that it stays in the L1 cache.
SLICE_BYTES = 32 * 2**10


class MicroTile(NamedTuple):
    """The type and the shape of the micro-kernel's tile."""

    element: Type  # Of A, of the packed B and of the accumulators.
    lanes: int
    vectors: int  # In one row.
    mr: int

    @classmethod
    def of(cls, target: Target, element: Type, columns: int) -> "MicroTile":
        """The shape that wastes least on this many columns."""
        lanes = target.vector_bits // element.bits

        def cost(shape: tuple[int, int, float]) -> float:
            return ceil_div(columns, shape[0] * lanes) * shape[0] / shape[2]

        return cls(element, lanes, *min(SHAPES[target.registers], key=cost)[:2])

    @property
    def nr(self) -> int:
        return self.vectors * self.lanes


class IndirectRows(NamedTuple):
    """The rows of A. Along K, each consists of `runs` runs, such as one for each tap."""

    indirection: Pointer  # For each run, the address of each row.
    pitch: Index  # In the indirection buffer, from one run's addresses to the next one's.
    runs: Index
    skip: Index  # The elements between an address and the start of its run.
    length: Index  # Of each run.
    offsets: Pointer | None = None  # Where each element of a run lies, if they are not dense.


def multiply_accumulate(a: Expr, b: Expr, total: Expr) -> Expr:
    return multiply_add(a, b, total) if total.type.is_float else a * b + total


def call(
    tile: MicroTile,
    rows: Expr,
    a: IndirectRows,
    panel: Pointer,
    c: Pointer,
    accumulates: Expr | bool,
    tile_number: Expr,
) -> None:
    """Computes the first MR of `rows` rows, and stores them in `c` or adds them to it.

    There is a variant for each even height, so an odd last row is followed by one more.

    Weights come from far away, so the tiles that share a panel each prefetch a part of what
    follows it. `tile_number` is this tile's place among them.
    """
    depth = as_expr(a.runs) * a.length
    following = (panel + depth * tile.nr).to(UINT8)
    ahead = following + tile_number * depth * CACHE_LINE
    offsets = a.offsets or a.indirection
    addresses = [pointer.address for pointer in (a.indirection, offsets, panel, c, ahead)]
    numbers = a.pitch, a.runs, a.skip, a.length, as_expr(accumulates).to(INT64)
    for height in range(tile.mr, 0, -2):
        with when((rows > height - 2) & ((rows <= height) | (height == tile.mr))):
            own, unroll = tile._replace(mr=height), UNROLL if height == tile.mr else 1
            _microkernel(
                *addresses, *numbers, tile=own, uses_offsets=bool(a.offsets), unroll=unroll
            )


@subroutine
def _microkernel(
    indirection: Expr,
    offsets: Expr,
    panel: Expr,
    c: Expr,
    ahead: Expr,
    pitch: Expr,
    runs: Expr,
    skip: Expr,
    length: Expr,
    accumulates: Expr,
    *,
    tile: MicroTile,
    uses_offsets: bool,
    unroll: int,
) -> None:
    """Each call sums from zero, which keeps the rounding error small when K is long."""
    element, lanes, vectors, mr = tile
    zero = constant(0, element.vector(lanes))
    accumulators = [[Variable(zero) for _ in range(vectors)] for _ in range(mr)]
    with loop(0, runs) as run:
        starts = Pointer(indirection, ADDRESS) + run * pitch
        rows = [Pointer(starts[n], element) + skip for n in range(mr)]
        weights = Pointer(panel, element) + run * length * tile.nr

        def step(k: Expr) -> None:
            b = [(weights + k * tile.nr + n * lanes).load(lanes) for n in range(vectors)]
            if vectors > 1:  # A narrow tile has no load to spare.
                (Pointer(ahead, UINT8) + run * length * CACHE_LINE + k * CACHE_LINE).prefetch()
            offset = Pointer(offsets, INT64)[k] if uses_offsets else k
            for row, totals in zip(rows, accumulators, strict=True):
                a = row[offset]
                for vector, total in zip(b, totals, strict=True):
                    total.set(multiply_accumulate(a, vector, total.get()))

        whole = length - (length & (unroll - 1))
        with loop(0, whole, unroll) as k:
            for n in range(unroll):
                step(k + n)
        if unroll > 1:
            with loop(whole, length) as k:
                step(k)
    flat = [total for totals in accumulators for total in totals]
    places = [(Pointer(c, element) + n * lanes, total) for n, total in enumerate(flat)]
    with when(accumulates != 0):
        for place, total in places:
            place.store(place.load(lanes) + total.get())
    with otherwise():
        for place, total in places:
            place.store(total.get())
