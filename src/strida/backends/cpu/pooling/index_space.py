"""The coordinates of a window kernel's elements and windows."""

import copy
from collections.abc import Sequence

from strida.backends.cpu.pooling.tiles import Box
from strida.backends.cpu.pooling.views import WindowSpot
from strida.kernel.lang.calling import Arguments
from strida.kernel.lang.types import INT32, Type
from strida.kernel.lang.values import Expr, constant
from strida.kernel.lib.window.axis import AxisConfig, WindowAxis
from strida.kernel.lib.window.nest import Six
from strida.kernel.lib.window.reducer import Counts


class IndexSpace:
    """A `WindowNest`'s geometry, as expressions inside a kernel."""

    def __init__(self, arguments: Arguments, configs: Six[AxisConfig], prefix: str = "") -> None:
        def axis(name: str, config: AxisConfig) -> WindowAxis:
            return WindowAxis(config, lambda key: self.size(f"{name}.{key}"))

        self.arguments, self.prefix = arguments, prefix
        self.axes = Six(*map(axis, Six._fields, configs))
        self.weights = Six(*(self.size(f"{name}.weight") for name in Six._fields))

    def size(self, name: str) -> Expr:
        return self.arguments.size(self.prefix + name)

    def without_windows_along(self, name: str) -> "IndexSpace":
        """A copy in which each element along one axis is a window of its own."""
        space, size = copy.copy(self), getattr(self.axes, name).size
        axis = WindowAxis(AxisConfig("sliding", 1, 1), lambda _: size)
        space.axes = self.axes._replace(**{name: axis})
        return space

    def windows_over(self, elements: Box) -> Box:
        ranges = (
            axis.windows_over(*ends) for axis, *ends in zip(self.axes, *elements, strict=True)
        )
        return Box(*(Six(*ends) for ends in zip(*ranges, strict=True)))

    def index(self, position: Six[Expr]) -> Expr:
        """An element's row-major position in its plane."""
        weights = self.weights
        return position.d * weights.d + position.h * weights.h + position.w * weights.w

    def lane_indices(self, pixels: Sequence[int], type: Type) -> Expr:
        """For each lane, what lying `pixels[lane]` further along w adds to an index."""
        return constant(pixels, type) * self.weights.w.to(type)

    def counts(self, spot: WindowSpot) -> Counts:
        """The taps of the windows whose results are at this spot."""
        axes, position = self.axes, spot.position

        def count(padding_too: bool) -> Expr:
            rows = axes.d.count(position.d, padding_too) * axes.h.count(position.h, padding_too)
            if spot.is_inside:
                return rows * axes.w.window
            columns = axes.w.count(position.w, padding_too, spot.pixels)
            return columns * (rows.to(INT32) if columns.lanes > 1 else rows)

        return Counts(lambda: count(False), lambda: count(True))
