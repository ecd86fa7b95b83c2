"""The main loop of a tile, in which the threads of a block multiply slices of two operands.

Shared memory has two sets of slices. While the threads multiply from one, their loads for the other
are under way, so each slice needs only one barrier.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from strida.backends.gpu.codegen.calling import barrier, thread
from strida.backends.gpu.codegen.dialects import THREADS
from strida.backends.gpu.kernels.accessors import lane_of
from strida.backends.gpu.kernels.gemm.product import Line, Loading, accumulated
from strida.kernel.lang.control import loop
from strida.kernel.lang.memory import Pointer, Variable
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, constant, minimum, where

PATCH = 4  # A thread makes squares of results with this side.
DEPTH = 8  # The length of a slice along K.


class Side(NamedTuple):
    """One side of a tile."""

    threads: int
    patches: int  # Of each thread.

    @property
    def span(self) -> int:
        """From one of a thread's patches to its next."""
        return self.threads * PATCH

    @property
    def length(self) -> int:
        return self.span * self.patches

    @property
    def pitch(self) -> int:
        """It is longer than the side, so that a line's elements fall into different banks."""
        return self.length + PATCH

    @property
    def room(self) -> int:
        """The elements of both sets of slices."""
        return 2 * DEPTH * self.pitch

    @property
    def most_lanes(self) -> int:
        """With more in a load, some threads would have none to make."""
        return min(DEPTH * self.length // THREADS, PATCH)

    def line_of(self, own: Expr, number: Expr | int) -> Expr:
        """Where a thread's nth line lies, given its first."""
        return own + (number // PATCH * self.span + number % PATCH)


class Panel:
    """An operand's lines for one tile, which lie whole in shared memory, with K outermost."""

    def __init__(self, memory: Pointer, side: Side, own: Expr) -> None:
        """`own` is the first line of this thread's patches."""
        self.memory, self.side, self.own = memory, side, own
        self.shares: list[_Share] = []

    def slice_at(self, number: Expr) -> Pointer:
        return self.memory + number * (DEPTH * self.side.pitch)

    def patches(self, number: Expr, k: int) -> list[Expr]:
        start, side = self.slice_at(number) + self.own, self.side
        return [(start + (k * side.pitch + n * side.span)).load(PATCH) for n in range(side.patches)]


class StreamedPanel(Panel):
    """Only two of its slices are in shared memory at a time."""

    def streaming(
        self, loading: Loading, line: Callable[[Expr], Line], first: Expr, lines: Expr
    ) -> "StreamedPanel":
        """Share out the loads of the lines from `first` on. Neighbours read dense memory."""
        across, deep = self.side.length // loading.lines, DEPTH // loading.steps
        for done in range(0, across * deep, THREADS):
            if loading.is_deep:
                k, along = thread() % deep * loading.steps, thread() // deep + done // deep
            else:
                k, along = thread() // across + done // across, thread() % across * loading.lines
            # Past the last line it holds values whose results are never stored.
            load = line(minimum(first + along, lines - loading.lines))
            self.shares.append(_Share(self, loading, load, k, along))
        return self

    def slice_at(self, number: Expr) -> Pointer:
        return super().slice_at(number & 1)


class _Share(NamedTuple):
    """One load of every slice."""

    panel: Panel
    loading: Loading
    line: Line
    k: Expr  # Within a slice.
    along: Expr

    def load(self, start: Expr, stop: Expr) -> Expr:
        """Zero past the end of K."""
        value = self.line(minimum(start + self.k, stop - self.loading.steps))
        return where(start + self.k < stop, value.to(self.panel.memory.element_type), 0)

    def store(self, number: Expr, value: Expr) -> None:
        pitch = self.panel.side.pitch
        place = self.panel.slice_at(number) + (self.k * pitch + self.along)
        if not self.loading.is_deep:
            place.store(value.spread(self.loading.lanes))
            return
        for lane in range(self.loading.lanes):
            place[lane * pitch] = lane_of(value, lane)


def zero_totals(a: Side, b: Side, type: Type) -> list[Variable]:
    """A thread's results: for each of its lines of A, a vector for each of its patches of B."""
    return [Variable(constant(0, type.vector(PATCH))) for _ in range(a.patches * PATCH * b.patches)]


def multiply_slices(
    a: Panel, b: Panel, totals: Sequence[Variable], first: Expr, stop: Expr
) -> None:
    """Add the products over a range of K, which is not empty. The panels are then free again."""
    shares = [*a.shares, *b.shares]
    for share in shares:
        share.store(constant(0), share.load(first, stop))
    barrier()
    with loop(first, stop, DEPTH) as start:
        number = (start - first) // DEPTH
        coming = [share.load(start + DEPTH, stop) for share in shares]
        for k in range(DEPTH):
            left, right = a.patches(number, k), b.patches(number, k)
            pairs = [(lane_of(x, n), y) for x in left for n in range(PATCH) for y in right]
            for (x, y), total in zip(pairs, totals, strict=True):
                total.set(accumulated(x, y, total.get()))
        for share, value in zip(shares, coming, strict=True):
            share.store(number + 1, value)
        barrier()
