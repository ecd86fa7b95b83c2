"""Finds the taps of dw that Winograd's method has spoilt.

The method multiplies every pixel under a square by all of the square's dy, and the products that do
not belong to a tap cancel at the end. If one of them is huge, as a fill value beside a masked loss
makes it, then what is left is its rounding error. So each tap is compared with its *scale*, the
largest total that went into it. One tap may be small by chance, but two signs are reliable:

- A tap of one input channel is far below its scale for all the outputs.
- All the taps of one output are far below the largest of their scales, or are not finite.
"""

from strida.backends.cpu.conv.winograd.outliers import FRACTION_BITS, peak
from strida.backends.cpu.gemm.microkernel import MicroTile
from strida.kernel.lang.calling import Arguments
from strida.kernel.lang.control import loop
from strida.kernel.lang.memory import Pointer
from strida.kernel.lang.types import FLOAT32, INT32
from strida.kernel.lang.values import Expr, any_lane, constant, maximum, where

# Cancelling by 2^8 leaves an error of under 1e-4 of the tap. Ordinary data cancels by about 2^5.
MOST_CANCELLED = 8 << FRACTION_BITS
# Huge products may also cancel each other within a total, and take the small ones with them. So a
# scale is at least this share of the largest x times the largest dy.
SHARE_OF_PEAKS = 2**-8
INFINITY = 0xFF << FRACTION_BITS
ALL_TAPS, HAS_PRODUCTS = (1 << 9) - 1, 1 << 9


def scratch_bytes(pitch: int, width: int) -> int:
    return (2 * pitch + 3 * width) * INT32.bytes


class Cancellation:
    """Watches one block of dw. Magnitudes are kept as `peak` gives them."""

    def __init__(self, arguments: Arguments, tile: MicroTile, side: int) -> None:
        self.tile, self.row, pitch = tile, side + 2, arguments.size("pitch")
        # For each input: its peak, and a bit for each tap that some output has kept whole.
        self.x_peaks = arguments.room("cancellation", INT32)
        self.sound_taps = self.x_peaks + pitch
        # For each output.
        self.dy_peaks = self.sound_taps + pitch
        self.largest_scales = self.dy_peaks + tile.nr
        self.largest_taps = self.largest_scales + tile.nr
        with loop(0, 2 * pitch + 3 * tile.nr, tile.lanes) as n:
            (self.x_peaks + n).store(constant(0, INT32.vector(tile.lanes)))

    def observe_patch(self, channel: Expr, points: list[Expr]) -> None:
        """Each pixel goes into one of the four corners of the transform, so they stand for all."""
        corners = [points[n] for n in (0, self.row - 1, -self.row, -1)]
        _raise_to(self.x_peaks + channel, peak(corners))

    def observe_gradients(self, column: Expr, points: list[Expr]) -> None:
        """All of dy goes into each inner point. Two are taken, as it may cancel in one."""
        _raise_to(self.dy_peaks + column, peak([points[n * (self.row + 1)] for n in (1, 2)]))

    def observe_taps(
        self, channel: Expr, column: Expr, totals: list[Expr], taps: list[Expr]
    ) -> None:
        x = self.x_peaks.to(FLOAT32)[channel]
        dy = (self.dy_peaks + column).to(FLOAT32).load(self.tile.lanes)
        scale = peak([*totals, x * SHARE_OF_PEAKS * dy])
        least, bits = maximum(scale - MOST_CANCELLED, 0), self.sound_taps[channel]
        for n, tap in enumerate(taps):
            bits |= any_lane(peak([tap]) > least).to(INT32) << n
        self.sound_taps[channel] = bits | any_lane(least > 0).to(INT32) * HAS_PRODUCTS
        _raise_to(self.largest_scales + column, scale)
        _raise_to(self.largest_taps + column, peak(taps))

    def spoilt_taps(self, channel: Expr) -> Expr:
        """A bit for each tap of this input that is spoilt for all the outputs."""
        bits = self.sound_taps[channel]
        return where(bits >= HAS_PRODUCTS, ~bits & ALL_TAPS, 0)

    def has_spoilt_output(self) -> Expr:
        scales, taps = (
            each.load(self.tile.nr) for each in (self.largest_scales, self.largest_taps)
        )
        return any_lane((scales - MOST_CANCELLED > taps) | (maximum(scales, taps) >= INFINITY))


def _raise_to(place: Pointer, peaks: Expr) -> None:
    place.store(maximum(place.load(peaks.lanes), peaks))
