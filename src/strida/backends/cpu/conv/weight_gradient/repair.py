"""Sums the taps of dw that Winograd's method has spoilt again, directly."""

import functools
import operator

from strida.backends.cpu.codegen import vectors
from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.conv.weight_gradient.blocks import DY, Block, X
from strida.backends.cpu.conv.weight_gradient.cancellation import ALL_TAPS, Cancellation
from strida.backends.cpu.conv.winograd.squares import TABLE_LANES, Squares
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Pointer, Variable
from strida.kernel.lang.types import FLOAT32, INT32, INT64
from strida.kernel.lang.values import Expr, constant, minimum, multiply_add, where


class Repair:
    """`taps` is the block as `Block.store` takes it. `room` holds two numbers for each input."""

    def __init__(
        self, block: Block, squares: Squares, taps: Pointer, room: Pointer, is_partial: bool
    ) -> None:
        self.block, self.squares, self.taps, self.is_partial = block, squares, taps, is_partial
        self.width, self.lanes = block.tile.nr, block.tile.lanes
        # The channels to repair, and for each a bit for each spoilt tap.
        self.channels, self.spoilt = room, room + block.inputs

    def emit(self, cancellation: Cancellation) -> None:
        block, is_all_spoilt = self.block, cancellation.has_spoilt_output()
        count = self._list_and_clear(cancellation, is_all_spoilt)
        with when(count > 0, likely=False), loop(block.first, block.stop) as square:
            patch = self.squares.addresses(square, block.x, X, block.layer)
            with loop(0, count) as n:
                channel, spoilt = self.channels[n], self.spoilt[n]
                # After a relu, many channels are zero but for one edge, which some taps never meet.
                with when(is_all_spoilt | self._meets_nonzero(patch, channel, spoilt)):
                    self._add_square(square, patch, channel, spoilt)

    def _list_and_clear(self, cancellation: Cancellation, is_all_spoilt: Expr) -> Expr:
        count = Variable(0)
        with loop(0, self.block.inputs) as channel:
            spoilt = where(is_all_spoilt, ALL_TAPS, cancellation.spoilt_taps(channel)).to(INT64)
            with when(spoilt != 0, likely=False):
                self.channels[count.get()], self.spoilt[count.get()] = channel, spoilt
                count.set(count.get() + 1)
                with loop(0, 9) as tap, when(_has_bit(spoilt, tap)):
                    self._row(tap, channel).store(constant(0, FLOAT32.vector(self.width)))
        return count.get()

    def _row(self, tap: Expr | int, channel: Expr) -> Pointer:
        return self.taps + (tap * self.block.inputs + channel) * self.width

    def _meets_nonzero(self, patch: Pointer, channel: Expr, spoilt: Expr) -> Expr:
        side, bits = self.squares.side, Variable(constant(0, INT32))
        offsets = [h * TABLE_LANES + w for h in range(side) for w in range(side)]
        with loop(0, 3) as h, loop(0, 3) as w, when(_has_bit(spoilt, h * 3 + w)):
            first = patch + (h * TABLE_LANES + w)
            met = [Pointer(first[offset], INT32)[channel] for offset in offsets]
            bits.set(functools.reduce(operator.or_, met, bits.get()))
        return bits.get() << 1 != 0  # Without the sign.

    def _add_square(self, square: Expr, patch: Pointer, channel: Expr, spoilt: Expr) -> None:
        with loop(0, self.block.outputs, self.lanes) as column:
            for tap, total in enumerate(self._sums(square, patch, channel, column)):
                place = self._row(tap, channel) + column
                added = where(_has_bit(spoilt, tap), total.get(), 0)
                place.store(place.load(self.lanes) + added)

    def _sums(self, square: Expr, patch: Pointer, channel: Expr, column: Expr) -> list[Variable]:
        """For each tap. Results past the edge are left out, since zero times a NaN is a NaN."""
        block, side, size = self.block, self.squares.side, self.block.arguments.size
        sums = [Variable(constant(0, FLOAT32.vector(self.lanes))) for _ in range(9)]
        lanes = Lanes(self.lanes, 0, block.outputs - column if self.is_partial else None)
        plane, top, left = self.squares.corner(square)
        sample, depth = self.squares.sample_and_depth(plane)
        rows, columns = self.squares.results_left(square)
        with loop(0, minimum(rows, side)) as h, loop(0, minimum(columns, side)) as w:
            place = (
                block.dy + column + sample * size(f"n stride {DY}") + depth * size(f"d stride {DY}")
            )
            place += (top + h) * size(f"h stride {DY}") + (left + w) * size(f"w stride {DY}")
            dy = vectors.load_exactly(block.target, place, constant(1), lanes)
            window = patch + (h * TABLE_LANES + w)
            for tap, total in enumerate(sums):
                x = Pointer(window[tap // 3 * TABLE_LANES + tap % 3], FLOAT32)[channel]
                total.set(multiply_add(x, dy, total.get()))
        return sums


def _has_bit(bits: Expr, position: Expr | int) -> Expr:
    return (bits >> position) & 1 != 0
