"""Morphology of grey values."""

from typing import Any, NamedTuple

import numpy as np

from strida.core import dtypes
from strida.core.errors import ArgumentError
from strida.core.spec import Shape
from strida.ndimage.arguments import (
    Axes,
    FilterError,
    Ints,
    Modes,
    array_for,
    chosen_axes,
    reversed_origins,
)
from strida.ndimage.order import extreme, flat_window, sizes_of, with_heights
from strida.ndimage.running import converted, own_type, public

__all__ = [
    "black_tophat", "grey_closing", "grey_dilation", "grey_erosion", "grey_opening", "white_tophat",
]  # fmt: skip


class _Element(NamedTuple):
    """A structuring element, and how the array is continued under it."""

    sizes: list[int]
    footprint: Any
    heights: Any  # None for a flat one.
    mode: Modes
    cval: float
    origin: Ints
    axes: Shape

    @classmethod
    def of(
        cls, x: Any, size: Ints | None, footprint: Any, structure: Any, mode: Modes, cval: float,
        origin: Ints, axes: Axes,
    ) -> "_Element":  # fmt: skip
        axes = chosen_axes(axes, x.ndim)
        if size is None and footprint is None and structure is None:
            raise ArgumentError("size, footprint or structure must be given")
        heights = None if structure is None else array_for(structure, float, axes, "structure")
        if heights is not None and footprint is None:
            return cls(list(heights.shape), None, heights, mode, cval, origin, axes)
        sizes, footprint = sizes_of(size, footprint, axes)
        if heights is not None and heights.shape != footprint.shape:
            raise FilterError(
                f"structure has the shape {heights.shape}, and footprint {footprint.shape}"
            )
        return cls(sizes, footprint, heights, mode, cval, origin, axes)

    def erode(self, x: Any, output: Any = None) -> Any:
        heights = None if self.heights is None else -self.heights
        return self._replace(heights=heights)._apply("min", x, output)

    def dilate(self, x: Any, output: Any = None) -> Any:
        footprint, heights = (
            None if a is None else np.flip(a) for a in (self.footprint, self.heights)
        )
        origin = reversed_origins(self.origin, self.sizes, self.axes)
        return self._replace(footprint=footprint, heights=heights, origin=origin)._apply(
            "max", x, output
        )

    def open(self, x: Any, output: Any) -> Any:
        return self.dilate(self.erode(x, self._between(x)), output or own_type(x))

    def close(self, x: Any, output: Any) -> Any:
        return self.erode(self.dilate(x, self._between(x)), output or own_type(x))

    def _between(self, x: Any) -> Any:
        """The type of a first step's result. With heights, it may lie outside a narrow one."""
        return dtypes.INT64 if self.heights is not None and x.dtype.kind in "biu" else None

    def _apply(self, reducer: str, x: Any, output: Any) -> Any:
        if self.heights is None:
            window = flat_window(self.sizes, self.footprint, self.origin, self.axes, x.ndim)
            return extreme(reducer, x, window, output, self.mode, self.cval, self.axes)
        others = self.footprint, output, self.mode, self.cval, self.origin, self.axes
        return with_heights(reducer, x, self.heights, *others)


def _difference(a: Any, b: Any, dtype: Any) -> Any:
    return converted(a ^ b if a.dtype == b.dtype == dtypes.BOOL else a - b, dtype)


# fmt: off
@public
def grey_erosion(input: Any, size: Ints | None = None, footprint: Any = None, structure: Any = None,
                 output: Any = None, mode: Modes = "reflect", cval: float = 0.0, origin: Ints = 0,
                 *, axes: Axes = None) -> Any:
    """The smallest of each window's elements, less the heights in `structure`."""
    element = _Element.of(input, size, footprint, structure, mode, cval, origin, axes)
    return element.erode(input, output)


@public
def grey_dilation(input: Any, size: Ints | None = None, footprint: Any = None,
                  structure: Any = None, output: Any = None, mode: Modes = "reflect",
                  cval: float = 0.0, origin: Ints = 0, *, axes: Axes = None) -> Any:
    """The largest of each mirrored window's elements, plus the heights in `structure`."""
    element = _Element.of(input, size, footprint, structure, mode, cval, origin, axes)
    return element.dilate(input, output)


@public
def grey_opening(input: Any, size: Ints | None = None, footprint: Any = None, structure: Any = None,
                 output: Any = None, mode: Modes = "reflect", cval: float = 0.0, origin: Ints = 0,
                 *, axes: Axes = None) -> Any:
    """An erosion and then a dilation, which removes small bright spots."""
    element = _Element.of(input, size, footprint, structure, mode, cval, origin, axes)
    return element.open(input, output)


@public
def grey_closing(input: Any, size: Ints | None = None, footprint: Any = None, structure: Any = None,
                 output: Any = None, mode: Modes = "reflect", cval: float = 0.0, origin: Ints = 0,
                 *, axes: Axes = None) -> Any:
    """A dilation and then an erosion, which removes small dark spots."""
    element = _Element.of(input, size, footprint, structure, mode, cval, origin, axes)
    return element.close(input, output)


@public
def white_tophat(input: Any, size: Ints | None = None, footprint: Any = None, structure: Any = None,
                 output: Any = None, mode: Modes = "reflect", cval: float = 0.0, origin: Ints = 0,
                 *, axes: Axes = None) -> Any:
    """What an opening removes."""
    element = _Element.of(input, size, footprint, structure, mode, cval, origin, axes)
    opened = element.open(input, output)
    return _difference(input, opened, opened.dtype)


@public
def black_tophat(input: Any, size: Ints | None = None, footprint: Any = None, structure: Any = None,
                 output: Any = None, mode: Modes = "reflect", cval: float = 0.0, origin: Ints = 0,
                 *, axes: Axes = None) -> Any:
    """What a closing adds."""
    element = _Element.of(input, size, footprint, structure, mode, cval, origin, axes)
    closed = element.close(input, output)
    return _difference(closed, input, closed.dtype)
# fmt: on
