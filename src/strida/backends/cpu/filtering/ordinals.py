"""The schedule of ranks in wide windows of any shape and type, whose cost follows their outline.

A tile's elements are sorted once, which gives each its *ordinal*. A window is then a set of
ordinals, with one byte for each. As it slides along a row, only the elements at its two ends
change, and its rank lies near the last one.
"""

from dataclasses import dataclass

import numpy as np

from strida.backends.cpu.filtering.tiles import Tile, each_place, offset_of
from strida.core.dtypes import Array
from strida.core.spec import Shape
from strida.kernel.lang.control import forever, leave, loop, when
from strida.kernel.lang.memory import Pointer, Variable, local_array
from strida.kernel.lang.types import INT8, INT32, INT64, UINT64, Type
from strida.kernel.lang.values import Expr, as_expr, constant, count_ones, is_nan, lane_bits, where

SPAN = 64  # Ordinals that are counted at once.
DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS


def table_of(offsets: Array) -> list[int]:
    """From the taps' offsets: the number of runs along the row, and where each starts and stops."""
    offsets = np.sort(offsets)
    starts, stops = np.setdiff1d(offsets, offsets + 1), np.setdiff1d(offsets + 1, offsets)
    return [len(starts), *np.column_stack([starts, stops]).ravel().tolist()]


def rooms_of(elements: int, computed: Type) -> dict[str, int]:
    """The bytes of scratch memory for a padded tile."""
    indices = dict.fromkeys(("order", "spare"), elements * INT32.bytes)
    return indices | {"keys": elements * computed.bytes, "present": elements + 2 * SPAN}


def _key_of(value: Expr) -> Expr:
    """An unsigned integer in the same order, with every NaN last."""
    unsigned, sign = Type("uint", value.type.bits), 1 << value.type.bits - 1
    if not value.type.is_float:
        return value.to(unsigned) ^ (sign if value.type.kind == "int" else 0)
    bits = value.bits_as(unsigned)
    return where(is_nan(value), -1, where(bits >= sign, ~bits, bits | sign))


@dataclass(frozen=True)
class Ordinals:
    capacity: int  # Of the table.

    def grain(self, rank: int) -> Shape:
        return (1,) * rank

    def emit(self, tile: Tile) -> None:
        order, ordinals = (tile.arguments.room(name, INT32) for name in ("order", "spare"))
        count, nans = _sort(tile, order, ordinals)
        if tile.config.is_pooling:  # What takes no part gets the ordinal after the last.
            with loop(0, (tile.extents[0] + tile.halos[0]) * tile.pitches[0]) as n:
                ordinals[n] = count.to(INT32)
        with loop(0, count) as n:
            ordinals[order[n].to(INT64)] = n.to(INT32)
        window = _Window(tile, self.capacity, count, (count - nans).to(INT32))
        with each_place(tile.extents[:-1]) as row:
            first = ordinals + offset_of(row, tile.pitches)
            window.change_all(first, 1)
            with loop(0, width := tile.extents[-1]) as column:
                with when(column > 0, likely=True):
                    window.slide(first + (column - 1))
                offset = Variable(0)
                with when(window.taps.get() > 0 if tile.config.is_pooling else True, likely=True):
                    offset.set(order[window.ranked()].to(INT64))
                value = tile.source[offset.get()]
                if value.type.is_float:
                    value = where(window.nans.get() > 0, float("nan"), value)
                tile.put([*row, column], [tile.unless_empty(window.taps.get(), value)])
            window.change_all(first + (width - 1), -1)


def _sort(tile: Tile, order: Pointer, spare: Pointer) -> tuple[Expr, Expr]:
    """A radix sort of the elements' offsets into `order`. Gives their number, and the NaNs'."""
    bits = tile.config.computed.bits
    keys, count, nans = tile.arguments.room("keys", Type("uint", bits)), Variable(0), Variable(0)
    passes = bits // DIGIT_BITS
    starts = local_array(INT32.vector(passes * DIGITS))
    with loop(0, passes * DIGITS, 8) as n:
        (starts + n).store(constant(0, INT32.vector(8)))

    def start_of(key: Expr, digit: int) -> Pointer:
        return starts + digit * DIGITS + (key >> digit * DIGIT_BITS & DIGITS - 1).to(INT64)

    # The last pass must write `order`.
    source, destination = (spare, order) if passes % 2 else (order, spare)
    with each_place([n + halo for n, halo in zip(tile.extents, tile.halos, strict=True)]) as place:
        offset = offset_of(place, tile.pitches)
        with when(tile.takes_part(place, value := tile.source[offset]), likely=True):
            keys[offset] = key = _key_of(value)
            source[count.get()] = offset.to(INT32)
            count.set(count.get() + 1)
            nans.set(nans.get() + is_nan(value).to(INT64))
            for digit in range(passes):
                start_of(key, digit).store(start_of(key, digit).load() + 1)
    for digit in range(passes):
        total = Variable(constant(0, INT32))
        with loop(digit * DIGITS, (digit + 1) * DIGITS) as n:
            starts[n], later = total.get(), total.get() + starts[n]
            total.set(later)
        with loop(0, count.get()) as n:
            start = start_of(keys[(offset := source[n]).to(INT64)], digit)
            destination[(place_in_order := start.load()).to(INT64)] = offset
            start.store(place_in_order + 1)
        source, destination = destination, source
    return count.get(), nans.get()


class _Window:
    """The set of ordinals, and how many of them lie below a pivot that follows the rank."""

    def __init__(self, tile: Tile, capacity: int, count: Expr, first_nan: Expr) -> None:
        self.tile, self.table, self.count = (
            tile,
            tile.arguments.table("runs", capacity),
            count.to(INT32),
        )
        self.present, self.first_nan = tile.arguments.room("present", INT8), first_nan
        with loop(0, count, SPAN) as n:
            (self.present + n).store(constant(0, INT8.vector(SPAN)))
        self.pivot, self.below, self.nans, self.taps = (
            Variable(constant(0, INT32)) for _ in range(4)
        )

    def _change(self, ordinal: Expr, sign: int) -> None:
        self.present[ordinal.to(INT64)] = -1 if sign > 0 else 0
        self.below.set(self.below.get() + (ordinal < self.pivot.get()).to(INT32) * sign)
        takes_part = ordinal < self.count if self.tile.config.is_pooling else as_expr(True)
        if self.tile.config.is_pooling:
            self.taps.set(self.taps.get() + takes_part.to(INT32) * sign)
        if self.tile.config.computed.is_float:
            is_nan = (ordinal >= self.first_nan) & takes_part
            self.nans.set(self.nans.get() + is_nan.to(INT32) * sign)

    def change_all(self, corner: Pointer, sign: int) -> None:
        with loop(0, self.table[0]) as run:
            with loop(self.table[2 * run + 1], self.table[2 * run + 2]) as offset:
                self._change(corner[offset], sign)

    def slide(self, corner: Pointer) -> None:
        """From the window at this corner to the next."""
        with loop(0, self.table[0]) as run:
            self._change(corner[self.table[2 * run + 1]], -1)
            self._change(corner[self.table[2 * run + 2]], 1)

    def _bits(self) -> Expr:
        return lane_bits((self.present + self.pivot.get().to(INT64)).load(SPAN) < 0)

    def ranked(self) -> Expr:
        """The ordinal that has the rank."""
        rank, bits = self.tile.rank_among(self.taps.get()), Variable(UINT64)
        with forever():
            with when(self.below.get() <= rank):
                leave()
            self.pivot.set(self.pivot.get() - SPAN)
            self.below.set(self.below.get() - count_ones(self._bits()).to(INT32))
        with forever():
            bits.set(self._bits())
            further = self.below.get() + count_ones(bits.get()).to(INT32)
            with when(further > rank):
                leave()
            self.pivot.set(self.pivot.get() + SPAN)
            self.below.set(further)
        # A binary search for the set bit, with no branch to mispredict.
        skipped, place = (rank - self.below.get()).to(UINT64), constant(0, UINT64)
        for half in (SPAN >> n for n in range(1, SPAN.bit_length())):
            is_further = count_ones(bits.get() << (SPAN - half - place)) <= skipped
            place += is_further.to(UINT64) * half
        return self.pivot.get().to(INT64) + place.to(INT64)
