"""Finds the taps of dw that Winograd's method has spoilt.

The method multiplies every pixel under a square by all of the square's dy, and the products that do
not belong to a tap cancel at the end. If one of them is huge, as a fill value beside a masked loss
makes it, then what is left is its rounding error. So each tap is compared with its *scale*, the
largest total that went into it. One tap may be small by chance, but three signs are reliable:

- A tap of one input channel is far below its scale for all the outputs.
- All the taps of one output are far below the largest of their scales, or are not finite.
- An input channel has a value far above the peak of a typical square. Wherever dy is zero beside
  it, as it mostly is under max pooling, single taps are spoilt among sound ones.
"""

from strida.backends.cpu.conv.winograd.outliers import FRACTION_BITS, peak
from strida.backends.cpu.gemm.microkernel import MicroTile
from strida.kernel.lang.calling import Arguments
from strida.kernel.lang.control import loop
from strida.kernel.lang.memory import Pointer, Variable
from strida.kernel.lang.types import FLOAT32, INT32, INT64
from strida.kernel.lang.values import Expr, any_lane, constant, maximum, where
from strida.kernel.lib.reductions import Reduction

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
        # Over all the inputs: the present square's peak, and the sum and count of those before.
        self.square_peak = Variable(constant(0, INT32.vector(tile.lanes)))
        self.sum_of_peaks, self.squares = Variable(0), Variable(0)

    def observe_patch(self, channel: Expr, points: list[Expr]) -> None:
        """Each pixel goes into one of the four corners of the transform, so they stand for all."""
        corners = [points[n] for n in (0, self.row - 1, -self.row, -1)]
        _raise_to(self.x_peaks + channel, peak(corners))
        self.square_peak.set(maximum(self.square_peak.get(), peak(corners)))

    def finish_square(self) -> None:
        """The bits of a float are nearly its logarithm, so their mean is the geometric mean."""
        own = Reduction("max", INT32).across_lanes(self.square_peak.get()).to(INT64)
        self.sum_of_peaks.set(self.sum_of_peaks.get() + own)
        self.squares.set(self.squares.get() + (own > 0).to(INT64))
        self.square_peak.set(0)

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
        """A bit for each tap of this input that must be summed again."""
        bits = self.sound_taps[channel]
        typical = (self.sum_of_peaks.get() // maximum(self.squares.get(), 1)).to(INT32)
        has_outlier = self.x_peaks[channel] - MOST_CANCELLED > typical
        return where(has_outlier, ALL_TAPS, where(bits >= HAS_PRODUCTS, ~bits & ALL_TAPS, 0))

    def has_spoilt_output(self) -> Expr:
        scales, taps = (
            each.load(self.tile.nr) for each in (self.largest_scales, self.largest_taps)
        )
        return any_lane((scales - MOST_CANCELLED > taps) | (maximum(scales, taps) >= INFINITY))


def _raise_to(place: Pointer, peaks: Expr) -> None:
    place.store(maximum(place.load(peaks.lanes), peaks))
