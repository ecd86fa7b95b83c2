"""Window geometry along one axis, as arithmetic in a kernel."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from strida.core.window import Windows
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.types import INT32
from strida.kernel.lang.values import (
    TRUE,
    Expr,
    Index,
    as_expr,
    clamp,
    constant,
    divide_up,
    maximum,
    minimum,
)

# Larger strides tend to come from the image's size, as in pooling to 7x7, so they are passed at
# run time and do not each get a kernel.
LARGEST_FIXED_STRIDE = 8
# But windows that overlap much must share their work, which takes a stride known while compiling.
MUCH_OVERLAP = 4
LARGEST_FIXED_STRIDE_WITH_OVERLAP = 16
# Further than any lane's window lies from its block's first, and small enough for 32-bit lanes.
FAR = 2**30
LONGEST_LISTED_WINDOW = 16


class AxisConfig(NamedTuple):
    """What a kernel knows of an axis while it is compiled. None stands for a run-time value."""

    kind: str  # absent, sliding, adaptive, or whole: one window over every element.
    window: int | None = None
    stride: int | None = None
    dilation: int = 1
    clipped: bool = False  # Some taps are not real.
    overhangs: bool = False  # Some lie beyond the padding too.

    @classmethod
    def of(cls, windows: Windows) -> "AxisConfig":
        if windows.adaptive:
            return cls("adaptive")
        if windows.window == windows.size and windows.outputs == 1 and not windows.clipped:
            return cls("absent", 1, 1) if windows.size == 1 else cls("whole")
        overhangs = (
            windows.start(windows.outputs - 1) + windows.extent > windows.size + windows.after
        )
        config = cls("sliding", None, None, windows.dilation, windows.clipped, overhangs)
        overlaps = windows.window >= MUCH_OVERLAP * windows.stride
        if windows.stride > (
            LARGEST_FIXED_STRIDE_WITH_OVERLAP if overlaps else LARGEST_FIXED_STRIDE
        ):
            return config
        return config._replace(window=windows.window, stride=windows.stride)


class Tap(NamedTuple):
    """One position of a window along an axis.

    A tap is *real* if it lies in the array. One in the padding is clamped to a real element of the
    same window, so that it can be loaded without a branch.
    """

    element: Expr
    is_real: Expr = TRUE


class Taps(NamedTuple):
    """The real taps of one window: `length` elements, `step` apart, from element `first`."""

    first: Expr
    length: Expr
    step: int = 1
    # Every tap, real or not, for a window that is short enough to unroll.
    listed: Sequence[Tap] = ()

    @classmethod
    def single(cls, element: Expr) -> "Taps":
        return cls(element, constant(1), 1, [Tap(element)])


def nearest(element: Expr, low: Index, high: Index) -> Tap:
    """The tap at this coordinate, clamped to the real elements from `low` to `high`."""
    real = clamp(element, low, high)
    return Tap(real, real == element)


class WindowAxis:
    """The windows along one axis. Each of its sizes is a constant or a run-time argument."""

    def __init__(self, config: AxisConfig, size_of: Callable[[str], Expr]) -> None:
        def field(name: str, fixed: int | None) -> Expr:
            return size_of(name) if fixed is None else constant(fixed)

        self.config = config
        self.size = field("size", 1 if config.kind == "absent" else None)
        self.outputs = field("outputs", 1 if config.kind in ("absent", "whole") else None)
        self.window = self.size if config.kind == "whole" else field("window", config.window)
        self.stride = self.size if config.kind == "whole" else field("stride", config.stride)
        self.before = field("before", None if config.clipped else 0)
        self.after = field("after", None if config.overhangs else 0)
        self.extent = (self.window - 1) * config.dilation + 1

    def start(self, output: Index) -> Expr:
        """The element under a sliding window's first tap, which is negative in the padding."""
        return output * self.stride - self.before

    def taps(self, output: Index) -> Taps:
        config = self.config
        if config.kind == "adaptive":
            first = output * self.size // self.outputs
            return Taps(first, divide_up((output + 1) * self.size, self.outputs) - first)
        start = self.start(output)
        window = config.window if config.window and config.window <= LONGEST_LISTED_WINDOW else 0
        elements = [start + tap * config.dilation for tap in range(window)]
        if not config.clipped:
            return Taps(start, self.window, config.dilation, [Tap(element) for element in elements])
        skipped = self._taps_within(-start)
        count = minimum(self._taps_within(self.size - start), self.window) - skipped
        first = start + skipped * config.dilation
        last = first + (count - 1) * config.dilation
        # Without dilation, the real element nearest to a tap is at the axis's own end.
        low, high = (0, self.size - 1) if config.dilation == 1 else (first, last)
        return Taps(
            first, count, config.dilation, [nearest(element, low, high) for element in elements]
        )

    def count(self, output: Index, padding_too: bool, further: Sequence[int] = (0,)) -> Expr:
        """The number of taps in each of the windows that lie `further` on from `output`."""
        if self.config.kind == "adaptive":
            return self.taps(output).length
        if not (self.config.overhangs if padding_too else self.config.clipped):
            return self.window

        def taps_before(element: Index) -> Expr:
            distance = element - self.start(output)
            if any(further):
                lane_starts = constant(further, INT32) * self.stride.to(INT32)
                distance = clamp(distance, 0, FAR).to(INT32) - lane_starts
            return minimum(self._taps_within(distance), self.window.to(distance.type))

        if padding_too:
            return maximum(taps_before(self.size + self.after), 1)
        return maximum(taps_before(self.size) - taps_before(0), 1)

    def _taps_within(self, distance: Expr) -> Expr:
        return divide_up(maximum(distance, 0), self.config.dilation)

    def windows_over(self, first_element: Index, stop_element: Index) -> tuple[Expr, Expr]:
        """The range of the windows whose extent includes any of these elements."""
        if self.config.kind in ("absent", "whole"):
            return constant(0), constant(1)
        if self.config.kind == "adaptive":
            stop = divide_up(stop_element * self.outputs, self.size)
            return first_element * self.outputs // self.size, stop
        first = divide_up(maximum(first_element + self.before - self.extent + 1, 0), self.stride)
        return first, minimum(divide_up(stop_element + self.before, self.stride), self.outputs)

    @contextmanager
    def each_window_with(self, element: Index) -> Iterator[Expr]:
        """Loop over the windows that have a tap on this element."""
        config = self.config
        if config.window and config.stride and self.extent.known <= config.stride:
            # Windows do not overlap, so there is one at most.
            shifted = as_expr(element) + self.before
            output, offset = shifted // self.stride, shifted % self.stride
            is_tap = (offset < self.extent) & (offset % config.dilation == 0)
            with when(is_tap & (output < self.outputs), likely=True):
                yield output
            return
        with loop(*self.windows_over(element, element + 1)) as output:
            with when((as_expr(element) - self.start(output)) % config.dilation == 0):
                yield output
