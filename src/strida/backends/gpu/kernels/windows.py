"""What the forward and backward pooling kernels share: a thread's place among the six axes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.gpu.codegen.calling import GpuArguments
from strida.backends.gpu.kernels.accessors import Accessor, AccessorConfig
from strida.core.dims import larger
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, constant
from strida.kernel.lib.axes import Position
from strida.kernel.lib.window.axis import AxisConfig, WindowAxis
from strida.kernel.lib.window.nest import Six, WindowNest
from strida.kernel.lib.window.reducer import Counts

POOLED = ("d", "h", "w")


class Grid(NamedTuple):
    """Threads cover a box in memory order. Each has `lanes` elements along the innermost axis."""

    axes: Six[AxisConfig]
    lanes: int

    @property
    def lane_axis(self) -> str:
        return "w" if self.axes.c.kind == "absent" else "c"

    def sizes(self, nest: WindowNest, box: Six[int]) -> dict[str, int]:
        groups = box._replace(**{self.lane_axis: getattr(box, self.lane_axis) // self.lanes})
        sizes = nest.sizes() | {"threads": math.prod(groups)}
        sizes |= {f"{axis} groups": count for axis, count in groups._asdict().items()}
        for number, strides in enumerate(nest.strides):
            sizes |= {f"{axis} stride {number}": step for axis, step in strides._asdict().items()}
        return sizes

    def accessor(self, element_type: Type, strides: Six[int], lanes: int) -> AccessorConfig:
        others = strides._asdict()
        return AccessorConfig.of(element_type, lanes, others.pop(self.lane_axis), others.values())


def largest_index(nest: WindowNest) -> int:
    """A bound on the indices of a window kernel, apart from array offsets and sizes."""
    products = [w.size * (w.outputs + 1) for w in nest.windows if w.adaptive]
    reaches = [w.before + w.size + w.extent + w.stride for w in nest.windows]
    return larger(*products, *reaches, nest.volume, math.prod(nest.inputs))


class ThreadSpace:
    """A grid's geometry, as expressions inside a kernel."""

    def __init__(self, arguments: GpuArguments, grid: Grid) -> None:
        def axis(name: str, config: AxisConfig) -> WindowAxis:
            return WindowAxis(config, lambda field: arguments.size(f"{name}.{field}"))

        self.arguments, self.grid = arguments, grid
        self.axes = Six(*map(axis, Six._fields, grid.axes))
        self.present = [n for n, config in grid.axes._asdict().items() if config.kind != "absent"]

    def accessors(self, configs: Sequence[AccessorConfig]) -> list[Accessor]:
        return [
            Accessor(self.arguments, n, config, self.grid.lane_axis)
            for n, config in enumerate(configs)
        ]

    def first_element(self, index: Expr) -> Six[Expr]:
        """Where the thread with this number starts."""
        found = dict.fromkeys(Six._fields, constant(0))
        for axis in reversed(self.present[1:]):
            index, found[axis] = self.arguments.divided(index, f"{axis} groups")
        found[self.present[0]] = index
        found[self.grid.lane_axis] *= self.grid.lanes
        return Six(**found)

    def position(self, element: Six[Expr]) -> Position:
        return Position(
            self.arguments, tuple((axis, getattr(element, axis)) for axis in self.present)
        )

    def index(self, element: Six[Expr]) -> Expr:
        """The element's row-major position in its plane."""
        terms = [
            getattr(element, axis) * self.arguments.size(f"{axis}.weight")
            for axis in POOLED
            if axis in self.present
        ]
        return sum(terms, constant(0))

    def counts(self, output: Six[Expr], further: Sequence[int] = (0,)) -> Counts:
        def count(padding_too: bool) -> Expr:
            rows = self.axes.d.count(output.d, padding_too) * self.axes.h.count(
                output.h, padding_too
            )
            columns = self.axes.w.count(output.w, padding_too, further)
            return columns * rows.to(columns.type)

        return Counts(lambda: count(False), lambda: count(True))
