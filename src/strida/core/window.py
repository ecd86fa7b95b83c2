"""Window geometry along one axis, and for a whole array."""

import math
from typing import NamedTuple

from strida.core.dims import larger, less, smaller
from strida.core.errors import ShapeError
from strida.core.rounding import ceil_div
from strida.core.spec import Shape


class Windows(NamedTuple):
    """The windows along one axis of `size` elements.

    Tap t of window o is element `o * stride - before + t * dilation`; it is *real* if that lies
    in the array. Adaptive windows are uneven bins, and `window` is then the longest one's bound.
    """

    size: int
    outputs: int
    window: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    adaptive: bool = False

    @property
    def extent(self) -> int:
        """The distance from a window's first tap to its last, both included."""
        return (self.window - 1) * self.dilation + 1

    @property
    def clipped(self) -> bool:
        """Whether any tap is not real."""
        end = self.start(self.outputs - 1) + self.extent
        return not self.adaptive and (self.before > 0 or end > self.size)

    def start(self, output: int) -> int:
        """The element under a sliding window's first tap, which is negative in the padding."""
        return output * self.stride - self.before

    def taps(self, output: int) -> range:
        """The elements under one window, real or not."""
        if self.adaptive:
            stop = ceil_div((output + 1) * self.size, self.outputs)
            return range(output * self.size // self.outputs, stop)
        start = self.start(output)
        return range(start, start + self.extent, self.dilation)


def same_padding(size: int, extent: int, stride: int, odd_element_first: bool) -> tuple[int, int]:
    """The padding that gives ceil(size / stride) windows."""
    total = larger(extent - 1 - (size - 1) % stride, 0)
    half = total // 2
    return (total - half, half) if odd_element_first else (half, total - half)


def sliding(
    size: int, window: int, stride: int, dilation: int, padding: tuple[int, int], ceil_mode: bool
) -> Windows:
    """Evenly spaced windows, each with at least one real tap."""
    before, after = padding
    windows = Windows(size, 0, window, stride, dilation, before, after)
    room = size + before + after - windows.extent
    if size == 0 or (room < 0 and not ceil_mode):
        raise ShapeError(
            f"no window fits: a window spans {windows.extent} cells, "
            f"but the axis has {size}, with padding {padding}"
        )
    outputs = room // stride + 1
    if ceil_mode:  # A last window that would start past the elements is left out.
        outputs = larger(ceil_div(room, stride), 0) + 1
        outputs -= less(size + before - 1, (outputs - 1) * stride)
    windows = windows._replace(outputs=outputs)
    _require_real_taps(windows)
    return windows


def _require_real_taps(windows: Windows) -> None:
    suspects = [0, windows.outputs - 1]
    if windows.dilation > windows.size:
        # Taps can straddle the whole axis. Each start falls on one of `size` good residues,
        # so among size + 1 windows either one fails or the residues have begun to repeat.
        suspects += range(min(windows.outputs, windows.size + 1))
    for output in suspects:
        start = windows.start(output)
        first_real = larger(start, start % windows.dilation)
        if first_real >= windows.size or first_real >= start + windows.extent:
            raise ShapeError(
                f"window {output} touches no real cell: it spans cells {start} to "
                f"{start + windows.extent - 1} with dilation {windows.dilation}, and the axis has "
                f"cells 0 to {windows.size - 1}"
            )


def bins(size: int, outputs: int) -> Windows:
    """Adaptive windows. Where they come out even, they are ordinary sliding windows."""
    if size == 0:
        raise ShapeError("no window fits: the axis has no cells")
    if size * outputs >= 2**62:
        raise ShapeError(f"{outputs} bins times {size} cells is past the limit of 2**62")
    if size % outputs == 0:
        return Windows(size, outputs, size // outputs, size // outputs)
    longest = smaller(ceil_div(size, outputs) + 1, size)
    return Windows(size, outputs, longest, ceil_div(size, outputs), adaptive=True)


class Geometry(NamedTuple):
    """The windows of a whole array: `windows[i]` slides along axis `axes[i]`."""

    input_shape: Shape
    axes: tuple[int, ...]
    windows: tuple[Windows, ...]

    @property
    def output_shape(self) -> Shape:
        outputs = {axis: w.outputs for axis, w in zip(self.axes, self.windows, strict=True)}
        return tuple(outputs.get(axis, size) for axis, size in enumerate(self.input_shape))

    @property
    def volume(self) -> int:
        """The most taps that one window has."""
        return math.prod(w.window for w in self.windows)
