"""The interface of forward schedules, and the steps of reducing windows that they share."""

import functools
import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.pooling.index_space import IndexSpace
from strida.backends.cpu.pooling.tiles import Box
from strida.backends.cpu.pooling.views import Source, WindowSpot
from strida.core.rounding import ceil_div
from strida.kernel.lang.control import loop
from strida.kernel.lang.memory import Pointer
from strida.kernel.lang.values import TRUE, Expr
from strida.kernel.lib.window.axis import Taps, nearest
from strida.kernel.lib.window.nest import Six, WindowNest
from strida.kernel.lib.window.reducer import Reducer, State, StateVariable

# Loops over taps are unrolled up to this many loads. More would only slow the compiler down.
MOST_UNROLLED_LOADS = 40


class Workload(NamedTuple):
    """What a schedule is chosen for."""

    target: Target
    nest: WindowNest  # Its first array is the one that is reduced.
    reducer: Reducer
    lanes: int  # How many of the widest type in use fill a register.


class ForwardSchedule(ABC):
    """A loop order for reducing the windows, which works with any reducer.

    Schedules are frozen dataclasses, because they are part of a kernel's configuration.
    """

    @abstractmethod
    def emit(self, reduction: "WindowReduction", box: Box) -> None:
        """Generate code that reduces the windows in `box`, and calls `reduction.write_results`."""

    @abstractmethod
    def steps(self, nest: WindowNest) -> list[int]:
        """The distance in memory from one lane to the next, for each array."""

    @abstractmethod
    def grain(self, nest: WindowNest) -> Six[int]:
        """Boxes are best cut at multiples of this."""

    @property
    def is_regular(self) -> bool:
        """Whether each load moves on by one short stride, which the hardware prefetches best."""
        return False

    def scratch(self, workload: Workload, tile: Six[int]) -> tuple[int, dict[str, int]]:
        """The bytes of scratch memory for a box of this size, and sizes that describe them."""
        return 0, {}


@dataclass
class WindowReduction:
    """What a forward schedule is given: a reducer, its input, and a sink for its results."""

    target: Target
    space: IndexSpace
    reducer: Reducer
    source: Source
    # Takes the results of the windows at a spot.
    sink: Callable[[WindowSpot, State], None]
    scratch: Pointer
    is_row_major: bool
    is_partial: bool = False  # The sink takes states, which a later step combines and finishes.

    def partial(
        self, space: IndexSpace, sink: Callable[[WindowSpot, State], None], scratch: Pointer
    ) -> "WindowReduction":
        """The reduction of the parts of these windows that `space` describes."""
        return replace(self, space=space, sink=sink, scratch=scratch, is_partial=True)

    def read(self, spot: WindowSpot, index: Expr) -> State:
        if not self.reducer.fields:
            return ()
        return self.reducer.lift(self.source.load(spot), index)

    def write_results(self, spot: WindowSpot, state: State) -> None:
        """Finish the windows at a spot, and hand their results to the sink."""
        counts = self.space.counts(spot)
        self.sink(spot, state if self.is_partial else self.reducer.finish(state, counts))

    def row_taps(self, row: Six[Expr]) -> list[Taps]:
        """The taps along d and h that the windows of one output row share."""
        return [self.space.axes.d.taps(row.d), self.space.axes.h.taps(row.h)]

    def columns(self, taps: Sequence[Taps], spots: Sequence[WindowSpot]) -> list[State]:
        """Reduce along d and h. The spots give the other coordinates, and indices leave w out."""

        def read(d: Expr, h: Expr) -> list[State]:
            index = d * self.space.weights.d + h * self.space.weights.h
            moved = (spot._replace(position=spot.position._replace(d=d, h=h)) for spot in spots)
            return [self.read(spot, index) for spot in moved]

        return self.over(taps, read, [spot.lanes.width for spot in spots], self.is_row_major)

    def input_row(
        self, position: Six[Expr], row: Expr, last: Expr, spots: Sequence[WindowSpot]
    ) -> list[State]:
        """One row along h, reduced along d. Rows before 0 or after `last` add nothing new."""
        tap = nearest(row, 0, last)
        states = self.columns([self.space.axes.d.taps(position.d), Taps.single(tap.element)], spots)
        if self.reducer.idempotent or not self.space.axes.h.config.clipped:
            return states
        return [self.reducer.only(tap.is_real, state) for state in states]

    def over(
        self,
        taps: Sequence[Taps],
        read: Callable[..., list[State]],
        lanes: Sequence[int],
        in_order: bool,
    ) -> list[State]:
        """Reduce several vectors side by side over the product of `taps`.

        `read` takes a coordinate for each axis in `taps`, and returns a state for each vector.
        """
        if not self.reducer.fields:
            return [() for _ in lanes]
        looped = _axes_to_loop(taps, len(lanes))
        if not looped:
            return self._unrolled((), taps, read, in_order)
        if self.reducer.idempotent and in_order:
            initial = read(*(axis.first for axis in taps))
        else:
            initial = [self.reducer.empty(count) for count in lanes]
        totals = [StateVariable(state) for state in initial]
        with ExitStack() as loops:
            elements = tuple(
                axis.first + loops.enter_context(loop(0, axis.length)) * axis.step
                for axis in taps[:looped]
            )
            states = self._unrolled(elements, taps[looped:], read, in_order)
            for total, state in zip(totals, states, strict=True):
                total.set(self.reducer.combine(total.get(), state, in_order))
        return [total.get() for total in totals]

    def _unrolled(
        self,
        outer_elements: tuple[Expr, ...],
        taps: Sequence[Taps],
        read: Callable[..., list[State]],
        in_order: bool,
    ) -> list[State]:
        totals: list[State] = []
        for combination in itertools.product(*(axis.listed for axis in taps)):
            elements = (tap.element for tap in combination)
            is_real = functools.reduce(operator.and_, (tap.is_real for tap in combination), TRUE)
            states = read(*outer_elements, *elements)
            if not self.reducer.idempotent:
                states = [self.reducer.only(is_real, state) for state in states]
            if totals:
                pairs = zip(totals, states, strict=True)
                states = [self.reducer.combine(a, b, in_order) for a, b in pairs]
            totals = states
        return totals


def _axes_to_loop(taps: Sequence[Taps], vectors: int) -> int:
    """How many of the outer axes get a loop. The rest are unrolled."""
    loads = vectors
    for position in reversed(range(len(taps))):
        most = len(taps[position].listed)
        if not most or (most > 1 and loads * most > MOST_UNROLLED_LOADS):
            return position + 1
        loads *= most
    return 0


def split_run(taps: int, pieces: int, idempotent: bool) -> list[tuple[int, int]]:
    """Cover a run of taps with equal shorter runs, as (first tap, length) pairs.

    Where runs must not overlap, single taps make up the remainder.
    """
    if idempotent:
        length = ceil_div(taps, pieces)
        return [(min(first, taps - length), length) for first in range(0, taps, length)]
    length = taps // pieces
    whole = [(piece * length, length) for piece in range(pieces)]
    return whole + [(first, 1) for first in range(pieces * length, taps)]
