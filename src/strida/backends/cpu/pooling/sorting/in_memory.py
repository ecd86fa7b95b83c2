"""The sorting schedule for windows of any size.

Each window is copied into one lane of scratch memory, and the lanes are sorted side by side.
"""

import math
from dataclasses import dataclass

from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.pooling.sorting.task import Sorting, loader
from strida.backends.cpu.pooling.tiles import Box
from strida.backends.cpu.pooling.views import WindowSpot
from strida.kernel.lang.control import forever, leave, loop, subroutine, when
from strida.kernel.lang.memory import Pointer, Variable, local_array
from strida.kernel.lang.types import ADDRESS, INT64, Type
from strida.kernel.lang.values import Expr, constant, is_nan, maximum, minimum, where
from strida.kernel.lib.window.nest import Six, WindowNest
from strida.kernel.lib.window.single import each_tap, takes_part
from strida.kernel.lib.window.sorting import in_order

LARGEST_WINDOW_WITH_LANES = 2**16


@dataclass(frozen=True)
class InMemory:
    lanes: int

    @classmethod
    def of(cls, nest: WindowNest, lanes: int) -> "InMemory":
        return cls(lanes if nest.volume <= LARGEST_WINDOW_WITH_LANES else 1)

    def steps(self, nest: WindowNest) -> list[int]:
        return [0, 0]

    def grain(self, nest: WindowNest) -> Six[int]:
        """Enough windows to fill the lanes."""
        grain, wanted = [], self.lanes
        for extent in reversed(nest.outputs):
            grain.append(min(extent, wanted))
            wanted = math.ceil(wanted / extent)
        return Six(*reversed(grain))

    def scratch_bytes(self, nest: WindowNest, element_type: Type) -> int:
        return nest.volume * self.lanes * element_type.bytes

    def emit(self, task: Sorting, box: Box) -> None:
        batch, used = _Batch(task, self.lanes), Variable(0)
        with box.each_element() as window:
            batch.take(window, used.get())
            used.set(used.get() + 1)
            with when(used.get() == self.lanes):
                batch.flush(used.get())
                used.set(0)
        batch.flush(used.get())


class _Batch:
    """The windows that wait in scratch memory to be sorted, one in each lane."""

    def __init__(self, task: Sorting, lanes: int) -> None:
        self.task, self.lanes, self.volume = task, lanes, task.space.size("volume")
        self.elements = task.space.arguments.scratch.to(task.element_type)
        # For each lane: its number of elements, or -1 for a NaN, and the address of its result.
        self.counts, self.places = (local_array(INT64.vector(lanes)) for _ in range(2))

    def take(self, window: Six[Expr], lane: Expr) -> None:
        task, count, has_nan = self.task, Variable(0), Variable(False)
        with each_tap(task.space.axes, window) as element:
            value = loader(task.x)(element)
            is_counted = takes_part(value, task.nodata)
            self.elements[count.get() * self.lanes + lane] = value
            count.set(count.get() + is_counted.to(INT64))
            has_nan.set(has_nan.get() | (is_nan(value) & is_counted))
        with loop(count.get(), self.volume) as place:
            self.elements[place * self.lanes + lane] = task.element_type.highest
        self.counts[lane] = where(has_nan.get(), -1, count.get())
        self.places[lane] = task.y.pointer(WindowSpot(window, Lanes(1))).address.to(INT64)

    def flush(self, used: Expr) -> None:
        task, stored = self.task, self.task.y.config.element_type
        with when(used > 0):
            _sort(self.elements.address, self.volume, type=task.element_type.vector(self.lanes))
        with loop(0, used) as lane:
            count, line = self.counts[lane], self.elements + lane
            middle = maximum(count - 1, 0) // 2
            result = (
                line[middle * self.lanes] if task.reducer == "median" else self._mode(line, count)
            )
            if task.nodata is not None:
                result = where(count == 0, task.nodata, result)
            if result.type.is_float:
                result = where(count < 0, math.nan, result)
            Pointer(self.places[lane].to(ADDRESS), stored).store(result.to(stored))

    def _mode(self, line: Pointer, count: Expr) -> Expr:
        """The mode of a sorted line.

        The current run beats the longest so far if the element `longest` places back is in it too.
        """
        best, longest = Variable(line.load()), Variable(1)
        with loop(1, count) as place:
            value = line[place * self.lanes]
            wins = value == line[(place - longest.get()) * self.lanes]
            best.set(where(wins, value, best.get()))
            longest.set(longest.get() + wins.to(INT64))
        return best.get()


@subroutine
def _sort(address: Expr, count: Expr, *, type: Type) -> None:
    """Sort `count` vectors lane by lane, with a bitonic network.

    Every step puts the lower value first, so `count` need not be padded to a power of two.
    """
    elements, lanes = Pointer(address, type.vector(1)), type.lanes

    def exchange(first: Expr, second: Expr) -> None:
        places = elements + first * lanes, elements + second * lanes
        for place, value in zip(places, in_order(*(p.load(lanes) for p in places)), strict=True):
            place.store(value)

    half = Variable(constant(1))
    with forever():
        with when(half.get() >= count):
            leave()
        gap = Variable(half.get())
        with loop(gap.get(), count, 2 * gap.get()) as middle:
            with loop(0, minimum(gap.get(), count - middle)) as n:
                exchange(middle - 1 - n, middle + n)
        with forever():
            gap.set(gap.get() // 2)
            with when(gap.get() == 0):
                leave()
            with loop(gap.get(), count, 2 * gap.get()) as middle:
                with loop(middle, minimum(middle + gap.get(), count)) as n:
                    exchange(n - gap.get(), n)
        half.set(half.get() * 2)
