"""The backward schedule for sums and means of tall windows, whose rows of dx are mostly alike."""

from dataclasses import dataclass

from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.pooling.backward.schedule import BackwardPass, BackwardSchedule
from strida.backends.cpu.pooling.backward.sparse import fill_row, has_dense_rows
from strida.backends.cpu.pooling.reduction import Workload
from strida.backends.cpu.pooling.tiles import Box
from strida.backends.cpu.pooling.views import ArrayView, WindowSpot
from strida.kernel.lang.control import otherwise, when
from strida.kernel.lang.values import Expr, where
from strida.kernel.lib.window.axis import WindowAxis
from strida.kernel.lib.window.gradients import Gradient
from strida.kernel.lib.window.nest import Six, WindowNest

# With fewer equal rows, looking for them costs more than it saves.
SHORTEST_STRIDE = 5


@dataclass(frozen=True)
class RepeatedRows(BackwardSchedule):
    """A row that lies under the same windows as the one above it or before it is a copy of that."""

    inner: BackwardSchedule  # For the other rows.

    @classmethod
    def choose(
        cls, workload: Workload, gradient: Gradient, inner: BackwardSchedule
    ) -> "RepeatedRows | None":
        nest = workload.nest
        outer = nest.windows.d, nest.windows.h
        is_tall = any(w.stride >= SHORTEST_STRIDE and w.size > 1 for w in outer)
        is_plain = gradient.is_linear and not gradient.reads_values and has_dense_rows(nest)
        return cls(inner) if is_tall and is_plain and all(w.dilation == 1 for w in outer) else None

    def steps(self, nest: WindowNest) -> list[int]:
        return self.inner.steps(nest)

    def grain(self, nest: WindowNest) -> Six[int]:
        return self.inner.grain(nest)._replace(c=nest.inputs.c)

    def emit(self, backward: BackwardPass, box: Box) -> None:
        dx, axes = backward.dx, backward.space.axes
        assert isinstance(dx, ArrayView)
        with box.each_row() as row:
            is_as_above = _is_as_last(axes.h, row.h, box.start.h)
            with when(is_as_above | _is_as_last(axes.d, row.d, box.start.d)):
                first = dx.pointer(WindowSpot(row._replace(w=box.start.w), Lanes(1)))
                source = first + -where(is_as_above, dx.strides.h, dx.strides.d)
                fill_row(backward, box, first, lambda start, lanes: (source + start).load(lanes))
            with otherwise():
                stops = Six(*(place + 1 for place in row))._replace(w=box.stop.w, c=box.stop.c)
                self.inner.emit(backward, Box(row._replace(w=box.start.w, c=box.start.c), stops))


def _is_as_last(axis: WindowAxis, element: Expr, first: Expr) -> Expr:
    """Whether an element and the one before it, within a tile, lie under the same windows."""
    before = where(element > first, element - 1, element)
    own, last = axis.windows_over(element, element + 1), axis.windows_over(before, before + 1)
    return (element > first) & (own[0] == last[0]) & (own[1] == last[1])
