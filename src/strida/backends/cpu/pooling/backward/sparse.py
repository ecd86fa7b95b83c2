"""The backward schedule for maxima of large windows, whose gradient is nearly all zeros."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.pooling.backward.schedule import BackwardPass, BackwardSchedule
from strida.backends.cpu.pooling.reduction import Workload
from strida.backends.cpu.pooling.tiles import Box
from strida.backends.cpu.pooling.views import ArrayView, WindowSpot
from strida.core.spec import Strided
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Pointer
from strida.kernel.lang.types import INT32, INT64, UINT32, Type
from strida.kernel.lang.values import Expr, constant, minimum, where
from strida.kernel.lib.window.gradients import Gradient, ToFirst
from strida.kernel.lib.window.nest import Six, WindowNest

# From this many elements for each window, one scalar update beats a look at every element.
FEWEST_ELEMENTS = 10
DX = 2  # Its place among the nest's arrays.


@dataclass(frozen=True)
class Sparse(BackwardSchedule):
    """It fills its tile of dx with zeros, and then adds each window's dy at its argmax."""

    @classmethod
    def choose(cls, workload: Workload, gradient: Gradient, dx: Strided) -> "Sparse | None":
        nest = workload.nest
        if not isinstance(gradient, ToFirst) or gradient.total != Type.of(dx.dtype):
            return None
        elements, windows = math.prod(nest.inputs[2:5]), math.prod(nest.outputs[2:5])
        is_sparse = FEWEST_ELEMENTS * windows <= elements < INT32.highest // 2
        return cls() if is_sparse and has_dense_rows(nest) and nest.is_row_major else None

    def steps(self, nest: WindowNest) -> list[int]:
        return [1] * len(nest.strides)

    def grain(self, nest: WindowNest) -> Six[int]:
        """Blocks of channels may overlap, and two threads must not add to one element."""
        return Six(1, 1, 1, 1, 1, nest.inputs.c)

    def emit(self, backward: BackwardPass, box: Box) -> None:
        dx, total = backward.dx, backward.gradient.total
        assert isinstance(dx, ArrayView)
        with box.each_row() as row:
            first = dx.pointer(WindowSpot(row._replace(w=box.start.w), Lanes(1)))
            fill_row(backward, box, first, lambda _, lanes: constant(0, total.vector(lanes)))
        with backward.space.windows_over(box).each_element() as window:
            index, dy = backward.saved_state(WindowSpot(window, Lanes(1)))
            element = _element_at(backward, window, index)
            is_own = index < INT32.highest // 2  # A window of missing values has no argmax.
            for place, start, stop in list(zip(element, *box, strict=True))[2:5]:
                is_own &= (place >= start) & (place < stop)
            with when(is_own, likely=True):
                winner = dx.pointer(WindowSpot(element, Lanes(1)))
                winner.store(winner.load() + dy)


def has_dense_rows(nest: WindowNest) -> bool:
    """Whether a row of dx, with all its channels, is one run of memory."""
    strides, channels = nest.strides[DX], nest.inputs.c
    return strides.w == channels and (channels == 1 or strides.c == 1)


def fill_row(
    backward: BackwardPass, box: Box, first: Pointer, values: Callable[[Expr, int], Expr]
) -> None:
    """Fill a tile's dense row. `values` takes an offset in it, and a number of lanes."""
    count = (box.stop.w - box.start.w) * backward.space.axes.c.size
    lanes = backward.target.vector_bits // first.element_type.bits
    with when(count >= lanes), loop(0, count, lanes) as offset:
        start = minimum(offset, count - lanes)
        (first + start).store(values(start, lanes))
    with when(count < lanes), loop(0, count) as offset:
        first[offset] = values(offset, 1)


def _element_at(backward: BackwardPass, window: Six[Expr], index: Expr) -> Six[Expr]:
    """From its row-major index in the window's plane."""
    rest, places = index.to(UINT32), {}
    for name in ("d", "h"):
        places[name] = constant(0)
        if (axis := getattr(backward.space.axes, name)).config.kind != "absent":
            # An axis of one element may lie anywhere in the order, whatever its weight is.
            weight = where(axis.size > 1, getattr(backward.space.weights, name), INT32.highest).to(
                UINT32
            )
            places[name], rest = (rest // weight).to(INT64), rest % weight
    return window._replace(w=rest.to(INT64), **places)
