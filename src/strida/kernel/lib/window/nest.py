"""The loop nest of a window kernel. Any rank, layout and strides become the same six axes."""

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from strida.core.rounding import ceil_div
from strida.core.spec import Strided
from strida.core.window import Geometry, Windows
from strida.kernel.lib.window.axis import AxisConfig

T = TypeVar("T")

ABSENT = Windows(size=1, outputs=1, window=1)


class Six(NamedTuple, Generic[T]):
    """One item for each axis of a nest. The names give the order in memory, not the meaning.

    d, h and w are pooled. An axis that is not pooled is c if it is innermost, as the colours of a
    photo are, and otherwise plane or outer.
    """

    outer: T
    plane: T
    d: T
    h: T
    w: T
    c: T


class _NestAxis(NamedTuple):
    windows: Windows
    weight: int  # What one step along it adds to an element's row-major index in its plane.
    strides: tuple[int, ...]  # For each array.


class WindowNest(NamedTuple):
    """The windows along each of the six axes, and each array's strides along them.

    `weights` says how much one step along an axis adds to an element's index in its plane.
    """

    windows: Six[Windows]  # An axis that is not pooled has windows of one element.
    weights: Six[int]
    strides: tuple[Six[int], ...]

    @classmethod
    def of(
        cls, geometry: Geometry, arrays: Sequence[Strided], is_local: bool = False
    ) -> "WindowNest":
        """The nest for these arrays. The first has the input's shape, and sets the axes' order.

        With `is_local`, indices are a local argmax, which only tells apart the elements of one
        window.
        """
        shape = geometry.input_shape
        order = sorted(arrays[0].memory_order(), key=lambda axis: shape[axis] > 1)
        axes = {axis: _axis(geometry, arrays, axis, is_local) for axis in order}
        absent = _NestAxis(ABSENT, 0, (0,) * len(arrays))
        pooled = [axes[axis] for axis in order if axis in geometry.axes]
        others = [axes[axis] for axis in order if axis not in geometry.axes and shape[axis] > 1]
        if len(others) == 2 and _are_contiguous(others[0], others[1], range(len(arrays))):
            others = [_merged(*others)]
        has_channels = order[-1] not in geometry.axes and others
        channels = others.pop() if has_channels else absent
        input_shaped = [n for n, array in enumerate(arrays) if _has_windows(array, geometry)]
        while len(pooled) > 1 and _make_one_window(pooled[-2], pooled[-1], input_shaped):
            pooled[-2:] = [_merged(*pooled[-2:])]
        six = [*[absent, absent, *others][-2:], *[absent, absent, *pooled][-3:], channels]
        windows, weights, strides = zip(*six, strict=True)
        return cls(Six(*windows), Six(*weights), tuple(Six(*s) for s in zip(*strides, strict=True)))

    @property
    def inputs(self) -> Six[int]:
        return Six(*(windows.size for windows in self.windows))

    @property
    def outputs(self) -> Six[int]:
        return Six(*(windows.outputs for windows in self.windows))

    @property
    def volume(self) -> int:
        return math.prod(windows.window for windows in self.windows)

    @property
    def overlap(self) -> int:
        """The most windows that lie over one element."""
        return math.prod(ceil_div(windows.window, windows.stride) for windows in self.windows)

    def with_channels_as_planes(self) -> "WindowNest":
        def moved(six: Six[T]) -> Six[T]:
            # With channels inside, at most one other axis is not pooled, so `outer` is absent.
            return six._replace(outer=six.plane, plane=six.c, c=six.outer)

        return WindowNest(moved(self.windows), moved(self.weights), tuple(map(moved, self.strides)))

    @property
    def configs(self) -> Six[AxisConfig]:
        configs = Six(*map(AxisConfig.of, self.windows))
        # The batch is taken at run time even when it is 1, so one kernel serves every batch.
        return configs._replace(plane=AxisConfig("sliding", 1, 1))

    @property
    def is_row_major(self) -> bool:
        """Whether going through a window in memory order meets its elements in index order."""
        weights = [n for n, size in zip(self.weights, self.inputs, strict=True) if n and size > 1]
        return weights == sorted(weights, reverse=True)

    def sizes(self) -> dict[str, int]:
        """The run-time values of the geometry, by name."""
        sizes: dict[str, int] = {}
        for axis, windows, weight in zip(Six._fields, self.windows, self.weights, strict=True):
            sizes |= {f"{axis}.{name}": value for name, value in windows._asdict().items()}
            sizes[f"{axis}.weight"] = weight
        return sizes


def _axis(geometry: Geometry, arrays: Sequence[Strided], axis: int, is_local: bool) -> _NestAxis:
    size = geometry.input_shape[axis]
    strides = tuple(array.strides[axis] if array.shape[axis] > 1 else 0 for array in arrays)
    if axis not in geometry.axes:
        return _NestAxis(Windows(size, size, 1), 0, strides)
    position = geometry.axes.index(axis)
    later = geometry.windows[position + 1 :]
    weight = math.prod(windows.extent if is_local else windows.size for windows in later)
    return _NestAxis(geometry.windows[position], weight, strides)


def _has_windows(array: Strided, geometry: Geometry) -> bool:
    return all(array.shape[axis] == geometry.input_shape[axis] for axis in geometry.axes)


def _are_contiguous(outer: _NestAxis, inner: _NestAxis, arrays: Sequence[int]) -> bool:
    return all(outer.strides[n] == inner.strides[n] * inner.windows.size for n in arrays)


def _make_one_window(outer: _NestAxis, inner: _NestAxis, input_shaped: Sequence[int]) -> bool:
    """Whether two globally pooled axes can merge. A 7x7 plane is better reduced as a row of 49."""
    return (
        AxisConfig.of(outer.windows).kind == AxisConfig.of(inner.windows).kind == "whole"
        and outer.weight == inner.weight * inner.windows.size
        and _are_contiguous(outer, inner, input_shaped)
    )


def _merged(outer: _NestAxis, inner: _NestAxis) -> _NestAxis:
    a, b = outer.windows, inner.windows
    window = a.window * b.window
    return inner._replace(windows=Windows(a.size * b.size, a.outputs * b.outputs, window, window))
