"""The interface of backward schedules, in which each element of dx sums its windows' shares."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.pooling.index_space import IndexSpace
from strida.backends.cpu.pooling.reduction import Workload
from strida.backends.cpu.pooling.scratch import ScratchView
from strida.backends.cpu.pooling.tiles import Box
from strida.backends.cpu.pooling.views import Sink, Source, WindowSpot
from strida.kernel.lang.memory import Pointer, Variable
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, constant, where
from strida.kernel.lib.window.gradients import Gradient, InputElements
from strida.kernel.lib.window.nest import Six, WindowNest
from strida.kernel.lib.window.reducer import State


class BackwardSchedule(ABC):
    """A loop order for the second pass. The methods mean what a `ForwardSchedule`'s do."""

    @abstractmethod
    def emit(self, backward: "BackwardPass", box: Box) -> None: ...

    @abstractmethod
    def steps(self, nest: WindowNest) -> list[int]: ...

    @abstractmethod
    def grain(self, nest: WindowNest) -> Six[int]: ...

    def scratch(self, workload: Workload, tile: Six[int]) -> tuple[int, dict[str, int]]:
        return 0, {}


@dataclass
class BackwardPass:
    """What a backward schedule is given: the gradient's rule, the saved states, x and dx."""

    target: Target
    space: IndexSpace
    gradient: Gradient
    saved_states: Sequence[ScratchView]
    x: Source
    dx: Sink
    scratch: Pointer

    def saved_state(self, spot: WindowSpot) -> State:
        return tuple(view.load(spot) for view in self.saved_states)

    def values(self, spot: WindowSpot) -> Expr:
        return self.x.load(spot) if self.gradient.reads_values else constant(0, self.gradient.total)

    def store(self, spot: WindowSpot, total: Expr, values: Expr) -> None:
        self.dx.store(spot, self.gradient.settle(total, values))

    @contextmanager
    def totals(self, spots: Sequence[WindowSpot]) -> Iterator[list["Total"]]:
        """Accumulators for the gradients of these vectors, which are stored into dx on exit."""
        totals = [Total(self, spot) for spot in spots]
        yield totals
        for total in totals:
            self.store(total.spot, total.sum.get(), total.elements.values)

    @contextmanager
    def each_row_of_windows(self, element: Six[Expr]) -> Iterator[Six[Expr]]:
        """Loop over the windows along d and h that have a tap on this element's row."""
        axes = self.space.axes
        with axes.d.each_window_with(element.d) as d, axes.h.each_window_with(element.h) as h:
            yield element._replace(d=d, h=h)


class Total:
    """The running gradient of one vector of elements."""

    def __init__(self, backward: BackwardPass, spot: WindowSpot) -> None:
        def index(type: Type) -> Expr:
            first = backward.space.index(spot.position).to(type)
            return first + backward.space.lane_indices(spot.pixels, type)

        self.gradient, self.spot = backward.gradient, spot
        self.elements = InputElements(backward.values(spot), index)
        self.sum = Variable(constant(0, self.gradient.total.vector(spot.lanes.width)))

    def add(self, saved: State, is_in_window: Expr | bool = True) -> None:
        amount, is_due = self.gradient.share(saved, self.elements)
        so_far = self.sum.get()
        self.sum.set(where(is_due & is_in_window, so_far + amount, so_far))
