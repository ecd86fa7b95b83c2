"""The backward schedule for maxima of large windows, whose gradient is nearly all zeros."""

from collections.abc import Callable
from dataclasses import dataclass

from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.pooling.backward.schedule import BackwardPass, BackwardSchedule
from strida.backends.cpu.pooling.reduction import Workload
from strida.backends.cpu.pooling.tiles import Box
from strida.backends.cpu.pooling.views import ArrayView, WindowSpot
from strida.core.dims import larger
from strida.core.spec import Strided
from strida.kernel.lang.control import loop, otherwise, when
from strida.kernel.lang.memory import Pointer
from strida.kernel.lang.types import INT32, INT64, UINT32, Type
from strida.kernel.lang.values import TRUE, Expr, constant, minimum, where
from strida.kernel.lib.window.gradients import Gradient, ToFirst
from strida.kernel.lib.window.nest import Six, WindowNest

# One scalar update for a window beats this many elements' looking at it.
FEWEST_LOOKS = 10
POOLED = slice(2, 5)  # Of the six axes.
DX = 2  # Its place among the nest's arrays.


@dataclass(frozen=True)
class Sparse(BackwardSchedule):
    """It fills its tile of dx with zeros, and then adds each window's dy at its argmax."""

    @classmethod
    def choose(cls, workload: Workload, gradient: Gradient, dx: Strided) -> "Sparse | None":
        nest = workload.nest
        if not isinstance(gradient, ToFirst) or gradient.total != Type.of(dx.dtype):
            return None
        elements, windows = (size.d * size.h * size.w for size in (nest.inputs, nest.outputs))
        looks, fewest = elements, FEWEST_LOOKS
        if nest.inputs.c > 1:  # A vector of channels looks at each window over it.
            looks = larger(elements, 2 * elements * nest.overlap // workload.lanes)
        elif not nest.configs.w.window:  # `AlongSpans` takes one window at a time too.
            fewest = 1
        is_sparse = fewest * windows <= looks and elements < INT32.highest // 2
        return cls() if is_sparse and _has_dense_planes(nest) and nest.is_row_major else None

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
        windows, whole = backward.space.windows_over(box), _windows_within(backward, box)
        low, high = (backward.space.index(n) for n in (box.start, Six(*(n - 1 for n in box.stop))))
        extents = [stop - start for start, stop in zip(*box, strict=True)][POOLED]
        # Where a tile is one run of indices, telling its elements takes no division.
        is_run = high - low + 1 == extents[0] * extents[1] * extents[2]
        with windows.each_pixel() as window:
            is_whole = _holds(whole, window)
            with when(is_whole, likely=True):
                _add(backward, window, _has_argmax)
            with when(~is_whole & is_run):
                _add(backward, window, lambda n: (n >= low.to(n.type)) & (n <= high.to(n.type)))
            with when(~is_whole & ~is_run):
                _add(
                    backward,
                    window,
                    lambda n: _has_argmax(n) & _holds(box, _element_at(backward, window, n)),
                )


def _has_argmax(index: Expr) -> Expr:
    """A window of missing values has none."""
    return index < INT32.highest // 2


def _add(backward: BackwardPass, window: Six[Expr], is_own: Callable[[Expr], Expr]) -> None:
    """Add a window's dy in each channel where `is_own` says that its argmax lies in the tile."""
    dx, zero = backward.dx, constant(0)
    assert isinstance(dx, ArrayView)
    plane = dx.pointer(WindowSpot(window._replace(d=zero, h=zero, w=zero, c=zero), Lanes(1)))
    channels = backward.space.axes.c.size
    with loop(0, channels) as c:
        index, dy = backward.saved_state(WindowSpot(window._replace(c=c), Lanes(1)))
        with when(is_own(index), likely=True):
            winner = plane + index.to(INT64) * channels + c
            winner.store(winner.load() + dy)


def _holds(box: Box, position: Six[Expr]) -> Expr:
    """Whether a position lies in a box along the pooled axes."""
    inside = TRUE
    for place, start, stop in list(zip(position, *box, strict=True))[POOLED]:
        inside &= (place >= start) & (place < stop)
    return inside


def _windows_within(backward: BackwardPass, tile: Box) -> Box:
    """The windows that touch no other tile."""
    starts, stops = [], []
    for axis, start, stop in zip(backward.space.axes, *tile, strict=True):
        starts.append(where(start > 0, axis.windows_over(constant(0), start)[1], 0))
        stops.append(where(stop < axis.size, axis.windows_over(stop, axis.size)[0], axis.outputs))
    return Box(Six(*starts), Six(*stops))


def _has_dense_planes(nest: WindowNest) -> bool:
    """Whether an element's index in its plane, times the channels, is its offset in dx."""
    axes = list(zip(nest.inputs, nest.weights, nest.strides[DX], strict=True))[POOLED]
    return has_dense_rows(nest) and all(
        size == 1 or stride == weight * nest.inputs.c for size, weight, stride in axes
    )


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
    with otherwise():
        # Two shorter vectors cover it, from its two ends.
        while lanes := lanes // 2:
            with when((count >= lanes) & (count < 2 * lanes)):
                for start in (constant(0), count - lanes):
                    (first + start).store(values(start, lanes))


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
