"""How a thread reads and writes its few neighbouring elements of an array."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from strida.backends.gpu.calling import WIDEST_ACCESS, GpuArguments, thread
from strida.backends.gpu.dialects import THREADS
from strida.kernel.axes import Position
from strida.kernel.control import finish, when
from strida.kernel.memory import Pointer
from strida.kernel.types import Type
from strida.kernel.values import Value, constant, take

MOST_LANES = 8
# How an array moves from one lane to the next. WIDE lanes are dense, and move in one access.
REPEATED, WIDE, APART = "repeated", "wide", "apart"


def lanes_for(extent: int, itemsize: int) -> int:
    """As many as one access holds, if they divide the extent."""
    return min(WIDEST_ACCESS // itemsize, MOST_LANES, extent & -extent)


class StreamForm(NamedTuple):
    element: Type
    lanes: int
    walk: str
    is_counter: bool = False

    @classmethod
    def of(cls, element: Type, lanes: int, step: int, strides: Iterable[int]) -> "StreamForm":
        """`step` is from one lane to the next, and `strides` are those of the other axes."""
        if lanes == 1 or step == 0:
            return cls(element, lanes, REPEATED)
        is_wide = step == 1 and not any(stride % lanes for stride in strides)
        return cls(element, lanes, WIDE if is_wide else APART)


class Stream:
    """`lane_axis` is the name of the axis that the lanes lie along."""

    def __init__(
        self, arguments: GpuArguments, number: int, form: StreamForm, lane_axis: str = "lane"
    ) -> None:
        self.arguments, self.number, self.form, self.lane_axis = arguments, number, form, lane_axis

    def _offsets(self, position: Position, further: Value | int) -> list[Value]:
        first = position.offset(self.number) + further
        if self.form.walk == REPEATED:
            return [first]
        is_wide = self.form.walk == WIDE
        step = 1 if is_wide else self.arguments.size(f"{self.lane_axis} stride {self.number}")
        return [first + lane * step for lane in range(self.form.lanes)]

    def _pointer(self, offset: Value) -> Pointer:
        element, lanes, walk, _ = self.form
        if walk == WIDE:
            self.arguments.alignments[self.number] = min(element.bytes * lanes, WIDEST_ACCESS)
        return self.arguments.buffer(self.number, element) + offset

    def load_one(self, position: Position) -> Value:
        offset = position.offset(self.number)
        return (
            offset.to(self.form.element) if self.form.is_counter else self._pointer(offset).load()
        )

    def load(self, position: Position, further: Value | int = 0) -> Value:
        """A single lane, if all would be equal."""
        offsets = self._offsets(position, further)
        if self.form.is_counter:
            return joined([offset.to(self.form.element) for offset in offsets])
        if self.form.walk == WIDE:
            return self._pointer(offsets[0]).load(self.form.lanes)
        return joined([self._pointer(offset).load() for offset in offsets])

    def store(self, position: Position, value: Value, further: Value | int = 0) -> None:
        offsets, stored = self._offsets(position, further), value.to(self.form.element)
        if self.form.walk == WIDE:
            self._pointer(offsets[0]).store(stored.spread(self.form.lanes))
            return
        for lane, offset in enumerate(offsets):
            self._pointer(offset).store(lane_of(stored, lane))


def joined(scalars: Sequence[Value]) -> Value:
    return take(scalars, range(len(scalars)))


def lane_of(value: Value, lane: int) -> Value:
    return value if value.lanes == 1 else take([value], [lane])


def lane_numbers(lanes: int) -> Value:
    return constant(range(lanes))


def own_index(arguments: GpuArguments, block: Value) -> Value:
    """The thread's number among all of the launch's `threads`. Those past the last end here."""
    index = block * THREADS + thread()
    with when(index >= arguments.size("threads")):
        finish()
    return index
