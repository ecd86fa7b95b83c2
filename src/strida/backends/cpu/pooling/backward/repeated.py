"""The backward schedule for sums and means of tall windows, whose rows of dx are mostly alike."""

from dataclasses import dataclass

from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.pooling.backward.schedule import BackwardPass, BackwardSchedule
from strida.backends.cpu.pooling.backward.sparse import fill_row, has_dense_rows
from strida.backends.cpu.pooling.reduction import Workload
from strida.backends.cpu.pooling.tiles import Box
from strida.backends.cpu.pooling.views import ArrayView, WindowSpot
from strida.kernel.lang.control import otherwise, when
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.values import Expr, maximum, minimum, where
from strida.kernel.lib.window.axis import WindowAxis
from strida.kernel.lib.window.gradients import Gradient
from strida.kernel.lib.window.nest import Six, WindowNest

# With fewer equal rows, looking for them costs more than it saves.
SHORTEST_STRIDE = 5


@dataclass(frozen=True)
class RepeatedRows(BackwardSchedule):
    """A row that lies under the same windows as one above it or before it is a copy of that."""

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
        # The latest row that had other windows along h, and the next that will.
        model, change = Variable(box.start.h), Variable(box.start.h)

        def copy(row: Six[Expr], distance: Expr) -> None:
            first = dx.pointer(WindowSpot(row._replace(w=box.start.w), Lanes(1)))
            fill_row(backward, box, first, lambda at, lanes: (first + (at - distance)).load(lanes))

        with box.each_row() as row:
            with when((row.h > box.start.h) & (row.h < change.get())):
                copy(row, (row.h - model.get()) * dx.strides.h)
            with otherwise():
                model.set(row.h)
                change.set(_next_change(axes.h, row.h))
                before = maximum(row.d - 1, box.start.d)
                with when((before < row.d) & (row.d < _next_change(axes.d, before))):
                    copy(row, dx.strides.d)
                with otherwise():
                    stops = Six(*(place + 1 for place in row))._replace(w=box.stop.w, c=box.stop.c)
                    own = Box(row._replace(w=box.start.w, c=box.start.c), stops)
                    self.inner.emit(backward, own)


def _next_change(axis: WindowAxis, element: Expr) -> Expr:
    """The next element at which one of the windows over this one has ended, or another starts."""
    first, stop = axis.windows_over(element, element + 1)
    oldest, coming = (axis.taps(minimum(window, axis.outputs - 1)) for window in (first, stop))
    end = where(first < stop, oldest.first + oldest.length, axis.size)
    return minimum(end, where(stop < axis.outputs, coming.first, axis.size))
