"""Loads and stores of vectors that are partial or strided, in the best way that a target has."""

from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.kernel.lang.control import loop, otherwise, subroutine, when
from strida.kernel.lang.memory import Pointer, Variable, local_array
from strida.kernel.lang.types import UINT8, UINT64, Type
from strida.kernel.lang.values import TRUE, Expr, Index, as_expr, clamp, constant, take


class Lanes(NamedTuple):
    """The active lanes of a vector, from `first` up to `stop`. Both are clamped to its width."""

    width: int
    first: Index = 0
    stop: "Index | None" = None

    def bounds(self) -> tuple[Expr, Expr]:
        stop = self.width if self.stop is None else self.stop
        return clamp(self.first, 0, self.width), clamp(stop, 0, self.width)

    def mirrored(self) -> "Lanes":
        """The same lanes, counted from the other end."""
        first, stop = self.bounds()
        return Lanes(self.width, self.width - stop, self.width - first)

    def are_all(self) -> Expr:
        first, stop = self.bounds()
        return (first == 0) & (stop == self.width)

    @property
    def is_full(self) -> bool:
        """Whether every lane is known, while compiling, to be active."""
        return bool(self.are_all().known)

    def mask(self, target: Target) -> Expr:
        first, stop = self.bounds()
        # Compare lanes as wide as the data's, so that the mask needs no widening.
        type = Type("int", min(max(target.vector_bits // self.width, 8), 32))
        lane = constant(range(self.width), type)
        mask = TRUE
        if first.known != 0:
            mask &= lane >= first.to(type)
        if stop.known != self.width:
            mask &= lane < stop.to(type)
        return mask.spread(self.width)


class Extent(NamedTuple):
    """The memory of an array, from its lowest element to just past its highest."""

    low: Pointer
    high: Pointer

    def holds(self, pointer: Pointer, lanes: int) -> Expr:
        start, stop = pointer.address.to(UINT64), (pointer + lanes).address.to(UINT64)
        return (start >= self.low.address.to(UINT64)) & (stop <= self.high.address.to(UINT64))


def load(target: Target, pointer: Pointer, step: Expr, lanes: Lanes, extent: Extent) -> Expr:
    """Load a vector. Inactive lanes may hold anything, but nothing outside `extent` is read."""
    if (step.known == 1 or lanes.width == 1) and lanes.is_full:
        return pointer.load(lanes.width)
    if step.known == 0:
        return pointer.load().spread(lanes.width)
    if step.known == -1:
        backwards = load(target, pointer + (1 - lanes.width), constant(1), lanes.mirrored(), extent)
        return take([backwards], range(lanes.width)[::-1])
    if step.known != 1:
        return _load_one_by_one(pointer, step, lanes)
    if target.has_masks and lanes.width > 1:
        return pointer.load(lanes.width, lanes.mask(target))
    vector = Variable(pointer.element_type.vector(lanes.width))
    with when(extent.holds(pointer, lanes.width), likely=True):
        vector.set(pointer.load(lanes.width))
    with otherwise():
        vector.set(_load_one_by_one(pointer, step, lanes))
    return vector.get()


def load_exactly(target: Target, pointer: Pointer, step: Expr, lanes: Lanes) -> Expr:
    """Load a vector. Inactive lanes are not read, and hold zero."""
    if (step.known == 1 or lanes.width == 1) and lanes.is_full:
        return pointer.load(lanes.width)
    if lanes.width == 1 or not (target.masks_stores_of(pointer.element_type) or lanes.is_full):
        return _load_one_by_one(pointer, step, lanes)
    if step.known == 1:
        return pointer.load(lanes.width, lanes.mask(target))
    return pointer.gather(constant(range(lanes.width)) * step, lanes.mask(target))


def _load_one_by_one(pointer: Pointer, step: Expr, lanes: Lanes) -> Expr:
    type = pointer.element_type.vector(lanes.width)
    return _gather(pointer.address, step, *lanes.bounds(), type=type)


@subroutine
def _gather(address: Expr, step: Expr, first: Expr, stop: Expr, *, type: Type) -> Expr:
    source, spare = Pointer(address, type.vector(1)), local_array(type)
    spare.to(UINT8).store(constant(0, UINT8.vector(type.bytes)))
    with loop(first, stop) as lane:
        spare[lane] = source[lane * step]
    return spare.load(type.lanes)


def store(target: Target, pointer: Pointer, step: Expr, lanes: Lanes, vector: Expr) -> None:
    if (step.known == 1 or lanes.width == 1) and lanes.is_full:
        pointer.store(vector)
    elif step.known == 1 and lanes.width > 1 and target.masks_stores_of(pointer.element_type):
        pointer.store(vector, lanes.mask(target))
    elif step.known == 1 and as_expr(lanes.first).known == 0:
        _store_start(pointer.address, vector, lanes.bounds()[1])
    else:
        _scatter(pointer.address, vector, step, *lanes.bounds())


def store_row_end(target: Target, pointer: Pointer, step: Expr, lanes: Lanes, vector: Expr) -> None:
    """As `store`, for kernels whose rows are so short that many vectors are partial.

    AVX2's masked store takes about 20 cycles on AMD's processors. Two halves that overlap take 3.
    """
    half, count = lanes.width // 2, lanes.bounds()[1]
    is_plain = step.known == 1 and as_expr(lanes.first).known == 0 and not lanes.is_full
    if target.has_masks or not is_plain or not half:
        store(target, pointer, step, lanes, vector)
        return
    with when(count >= half):
        spare = local_array(vector.type)
        spare.store(vector)
        pointer.store(take([vector], range(half)))
        (pointer + (count - half)).store((spare + (count - half)).load(half))
    with otherwise():
        store(target, pointer, step, lanes, vector)


@subroutine
def _store_start(address: Expr, vector: Expr, count: Expr) -> None:
    """Store the first `count` lanes without a mask, in one piece for each set bit of the count."""
    destination, spare = Pointer(address, vector.type.vector(1)), local_array(vector.type)
    spare.store(vector)
    for bit in reversed(range(vector.lanes.bit_length())):
        with when(count & (1 << bit) != 0):
            done = count & -(2 << bit)
            (destination + done).store((spare + done).load(1 << bit))


@subroutine
def _scatter(address: Expr, vector: Expr, step: Expr, first: Expr, stop: Expr) -> None:
    destination, spare = Pointer(address, vector.type.vector(1)), local_array(vector.type)
    spare.store(vector)
    with loop(first, stop) as lane:
        destination[lane * step] = spare[lane]


def sum_of_lanes(vector: Expr) -> Expr:
    while half := vector.lanes // 2:
        vector = take([vector], range(half)) + take([vector], range(half, 2 * half))
    return vector


def transposed(rows: list[Expr]) -> list[Expr]:
    """Transpose a square of vectors, by interleaving its halves log2(side) times."""
    side, half = len(rows), len(rows) // 2
    for _ in range(side.bit_length() - 1):
        rows = [
            take([rows[n], rows[n + half]], [start + k // 2 + k % 2 * side for k in range(side)])
            for n in range(half)
            for start in (0, half)
        ]
    return rows
