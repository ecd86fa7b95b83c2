"""Orders the axes of a filter for its kernel, and cuts them into tiles."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from strida.core.dtypes import Array
from strida.core.rounding import ceil_div, round_up
from strida.core.spec import Shape, Strided
from strida.ops.filtering import MODES, Filtering, Window

SHORTEST_ROW = 24  # A shorter one would leave most lanes idle.
MOST_CHANNELS = 64


class GridAxis(NamedTuple):
    """Sizes and margins count elements. Along a row, `channels` of them make a pixel."""

    own: int | None  # The array's axis that the windows run along, if any.
    size: int  # Of the result.
    x_size: int
    x_stride: int
    y_stride: int
    before: int = 0
    after: int = 0
    mode: int = 0
    channels: int = 1

    @property
    def halo(self) -> int:
        return self.before + self.after


class Grid(NamedTuple):
    """At least two axes. Vectors run along the last, which is called a row."""

    axes: tuple[GridAxis, ...]

    @classmethod
    def of(cls, x: Strided, y: Strided, filtering: Filtering, has_vectors: bool) -> "Grid":
        axes: list[GridAxis] = []
        margins = filtering.margins
        for n in sorted(range(len(x.shape)), key=lambda n: -abs(int(x.strides[n]))):
            sizes = int(y.shape[n]), int(x.shape[n]), int(x.strides[n]), int(y.strides[n])
            axis = GridAxis(
                n if any(margins[n]) else None, *sizes, *margins[n], MODES.index(filtering.modes[n])
            )
            if axes and axis.own is None and axes[-1].own is None and _follows(axes[-1], axis):
                size = axes.pop().size * axis.size
                axis = axis._replace(size=size, x_size=size)
            if axis.size > 1 or axis.own is not None:
                axes.append(axis)
        axes = _for_vectors(axes) if has_vectors else sorted(axes, key=lambda a: a.own is not None)
        return cls((*[GridAxis(None, 1, 1, 1, 1)] * (2 - len(axes)), *axes))

    @property
    def row(self) -> GridAxis:
        return self.axes[-1]

    def shape_of(self, window: Window) -> Shape:
        """In pixels, along the grid's axes."""
        return tuple(1 if axis.own is None else window.shape[axis.own] for axis in self.axes)

    def places(self, window: Window) -> Array:
        """For each tap, in the window's own order, its offset in elements along each axis."""
        corners = np.argwhere(window.mask)
        zeros = np.zeros(len(corners), int)
        columns = [zeros if x.own is None else corners[:, x.own] * x.channels for x in self.axes]
        return np.stack(columns, axis=1)

    def tile_within(self, elements: int, grain: Shape, widest: int) -> Shape:
        """A tile that has about so many elements with its halo, and is not mostly halo."""
        tile = [
            min(round_up(x.halo + 1, g), round_up(x.size, g))
            for x, g in zip(self.axes, grain, strict=True)
        ]
        most = [
            *(x.size for x in self.axes[:-1]),
            min(self.row.size, max(widest, 4 * self.row.halo)),
        ]
        if math.prod(most[:-1]) * most[-1] < elements:
            most[-1] = self.row.size

        def gain(n: int) -> float:
            """A long row also saves loops and lets the hardware prefetch."""
            return (self.axes[n].halo + (widest if n == len(tile) - 1 else n / len(tile))) / tile[n]

        while growing := [n for n in range(len(tile)) if tile[n] < most[n]]:
            n = max(growing, key=gain)
            larger = [
                *tile[:n],
                round_up(min(ceil_div(tile[n] * 3, 2), most[n]), grain[n]),
                *tile[n + 1 :],
            ]
            if math.prod(self.padded(larger)) > elements:
                break
            tile = larger
        # Of equal sizes, so that the last is not a sliver.
        counts = [ceil_div(axis.size, size) for axis, size in zip(self.axes, tile, strict=True)]
        return tuple(
            round_up(ceil_div(x.size, n), g)
            for x, n, g in zip(self.axes, counts, grain, strict=True)
        )

    def padded(self, tile: Sequence[int]) -> Shape:
        return tuple(size + axis.halo for size, axis in zip(tile, self.axes, strict=True))


def _follows(outer: GridAxis, inner: GridAxis) -> bool:
    """Whether the two are one run of memory, in the input and in the result."""
    return (outer.x_stride, outer.y_stride) == (
        inner.size * inner.x_stride,
        inner.size * inner.y_stride,
    )


def _for_vectors(axes: list[GridAxis]) -> list[GridAxis]:
    """A few channels join the axis before them. Another short row gives way to the longest axis."""
    if len(axes) < 2:
        return axes
    *others, pixels, last = axes
    if last.own is None and last.size <= MOST_CHANNELS and _follows(pixels, last):
        names = ("size", "x_size", "before", "after")
        row = pixels._replace(**{name: getattr(pixels, name) * last.size for name in names})
        axes = [
            *others,
            row._replace(x_stride=last.x_stride, y_stride=last.y_stride, channels=last.size),
        ]
    if axes[-1].size < SHORTEST_ROW and (long := [x for x in axes if x.size >= 2 * SHORTEST_ROW]):
        if axes[-1].channels > 1:
            axes = [*others, pixels, last]
        axes.append(axes.pop(max(n for n, axis in enumerate(axes) if axis is long[-1])))
    return axes


def pitches_of(padded: Shape) -> Shape:
    return tuple(math.prod(padded[n + 1 :]) for n in range(len(padded)))
