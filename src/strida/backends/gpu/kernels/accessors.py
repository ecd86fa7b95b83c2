"""How a thread reads and writes its few neighbouring elements of an array."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from strida.backends.gpu.codegen.calling import WIDEST_ACCESS, GpuArguments, thread
from strida.backends.gpu.codegen.dialects import THREADS
from strida.core.dims import is_surely_same
from strida.kernel.lang.control import finish, when
from strida.kernel.lang.memory import Pointer
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, constant, take, where
from strida.kernel.lib.axes import Position

MOST_LANES = 8
# How an array moves from one lane to the next. WIDE lanes are dense, and move in one access.
REPEATED, WIDE, APART = "repeated", "wide", "apart"


def lanes_for(extent: int, itemsize: int) -> int:
    """A thread's number of elements: as many as one access holds, if they divide the extent."""
    return _common_lanes(min(WIDEST_ACCESS // itemsize, MOST_LANES), [extent])


def _common_lanes(most: int, numbers: Sequence[int]) -> int:
    """The largest power of two up to `most` that divides them all.

    A symbolic number counts only if all its values are multiples, so one kernel serves them all.
    """
    while not all(is_surely_same(number % most, 0) for number in numbers):
        most //= 2
    return most


class AccessorConfig(NamedTuple):
    element_type: Type
    lanes: int
    walk: str
    is_counter: bool = False

    @classmethod
    def of(
        cls, element_type: Type, lanes: int, step: int, strides: Iterable[int]
    ) -> "AccessorConfig":
        """`step` is from one lane to the next, and `strides` are those of the other axes."""
        if lanes == 1 or step == 0:
            return cls(element_type, lanes, REPEATED)
        is_wide = step == 1 and _common_lanes(lanes, list(strides)) == lanes
        return cls(element_type, lanes, WIDE if is_wide else APART)

    @classmethod
    def widest(
        cls, element_type: Type, most: int, extent: int, step: int, strides: Iterable[int]
    ) -> "AccessorConfig":
        """With as many lanes, up to `most`, as move in one access."""
        most = min(most, lanes_for(extent, element_type.bytes)) if step == 1 else 1
        lanes = _common_lanes(most, list(strides))
        return cls(element_type, lanes, WIDE if lanes > 1 else REPEATED)


class Accessor:
    """A thread's access to one array. Its lanes lie along the axis named `lane_axis`."""

    def __init__(
        self, arguments: GpuArguments, number: int, config: AccessorConfig, lane_axis: str = "lane"
    ) -> None:
        self.arguments, self.number, self.config, self.lane_axis = (
            arguments,
            number,
            config,
            lane_axis,
        )

    def _offsets(self, position: Position, further: Expr | int) -> list[Expr]:
        first = position.offset(self.number) + further
        if self.config.walk == REPEATED:
            return [first]
        is_wide = self.config.walk == WIDE
        step = 1 if is_wide else self.arguments.size(f"{self.lane_axis} stride {self.number}")
        return [first + lane * step for lane in range(self.config.lanes)]

    def _pointer(self, offset: Expr) -> Pointer:
        element_type, lanes, walk, _ = self.config
        if walk == WIDE:
            self.arguments.alignments[self.number] = min(element_type.bytes * lanes, WIDEST_ACCESS)
        return self.arguments.buffer(self.number, element_type) + offset

    def load_one(self, position: Position) -> Expr:
        offset = position.offset(self.number)
        return (
            offset.to(self.config.element_type)
            if self.config.is_counter
            else self._pointer(offset).load()
        )

    def load(self, position: Position, further: Expr | int = 0) -> Expr:
        """The thread's vector, or a scalar if all its lanes would be equal."""
        offsets = self._offsets(position, further)
        if self.config.is_counter:
            return joined([offset.to(self.config.element_type) for offset in offsets])
        if self.config.walk == WIDE:
            return self._pointer(offsets[0]).load(self.config.lanes)
        return joined([self._pointer(offset).load() for offset in offsets])

    def load_if(self, is_real: Expr, position: Position) -> Expr:
        """Zeros for a position that lies outside the array. It then reads the first element."""
        offset = where(is_real, position.offset(self.number), 0)
        return where(is_real, self.load(Position(self.arguments), offset), 0)

    def store(self, position: Position, value: Expr, further: Expr | int = 0) -> None:
        offsets, stored = self._offsets(position, further), value.to(self.config.element_type)
        if self.config.walk == WIDE:
            self._pointer(offsets[0]).store(stored.spread(self.config.lanes))
            return
        for lane, offset in enumerate(offsets):
            self._pointer(offset).store(lane_of(stored, lane))


def joined(scalars: Sequence[Expr]) -> Expr:
    return take(scalars, range(len(scalars)))


def lane_of(value: Expr, lane: int) -> Expr:
    return value if value.lanes == 1 else take([value], [lane])


def lane_numbers(lanes: int) -> Expr:
    return constant(range(lanes))


def own_index(arguments: GpuArguments, block: Expr) -> Expr:
    """The thread's global index. Threads past the launch's `threads` return here."""
    index = block * THREADS + thread()
    with when(index >= arguments.size("threads")):
        finish()
    return index
