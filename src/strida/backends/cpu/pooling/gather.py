"""What every backward schedule is given. Each input cell gathers from the windows over it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.pooling.fold import Space, Workload
from strida.backends.cpu.pooling.tiles import Box
from strida.backends.cpu.pooling.views import ScratchView, Sink, Source, Spot
from strida.kernel.lang.memory import Pointer, Variable
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, constant, where
from strida.kernel.lib.window.gradients import Cells, Gradient
from strida.kernel.lib.window.nest import Nest, Six
from strida.kernel.lib.window.reducer import State


class Gathering(ABC):
    """An order in which cells gather. The methods mean what those of a `Schedule` do."""

    @abstractmethod
    def emit(self, gather: "Gather", box: Box) -> None: ...

    @abstractmethod
    def steps(self, nest: Nest) -> list[int]: ...

    @abstractmethod
    def grain(self, nest: Nest) -> Six[int]: ...

    def scratch(self, workload: Workload, tile: Six[int]) -> tuple[int, dict[str, int]]:
        return 0, {}


@dataclass
class Gather:
    target: Target
    space: Space
    gradient: Gradient
    notes: Sequence[ScratchView]
    x: Source
    dx: Sink
    scratch: Pointer

    def note(self, spot: Spot) -> State:
        return tuple(view.load(spot) for view in self.notes)

    def values(self, spot: Spot) -> Expr:
        return self.x.load(spot) if self.gradient.reads_values else constant(0, self.gradient.total)

    def store(self, spot: Spot, total: Expr, values: Expr) -> None:
        self.dx.store(spot, self.gradient.settle(total, values))

    @contextmanager
    def totals(self, spots: Sequence[Spot]) -> Iterator[list["Total"]]:
        """The gradients of these cells, which are stored at the end."""
        totals = [Total(self, spot) for spot in spots]
        yield totals
        for total in totals:
            self.store(total.spot, total.sum.get(), total.cells.values)

    @contextmanager
    def each_row_of_windows(self, cell: Six[Expr]) -> Iterator[Six[Expr]]:
        """Loop over the windows along d and h that have a tap on this cell's row."""
        axes = self.space.axes
        with axes.d.each_window_with(cell.d) as d, axes.h.each_window_with(cell.h) as h:
            yield cell._replace(d=d, h=h)


class Total:
    """The running gradient of one vector of cells."""

    def __init__(self, gather: Gather, spot: Spot) -> None:
        def index(type: Type) -> Expr:
            first = gather.space.index(spot.position).to(type)
            return first + gather.space.lane_indices(spot.pixels, type)

        self.gradient, self.spot = gather.gradient, spot
        self.cells = Cells(gather.values(spot), index)
        self.sum = Variable(constant(0, self.gradient.total.vector(spot.lanes.width)))

    def add(self, note: State, is_in_window: Expr | bool = True) -> None:
        amount, is_due = self.gradient.share(note, self.cells)
        so_far = self.sum.get()
        self.sum.set(where(is_due & is_in_window, so_far + amount, so_far))
