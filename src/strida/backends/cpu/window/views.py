"""How window kernels reach memory: arrays by their coordinates, and rows of states in scratch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from strida.backends.cpu import vectors
from strida.backends.cpu.runtime import CACHE_LINE
from strida.backends.cpu.target import Target
from strida.backends.cpu.vectors import Extent, Lanes
from strida.backends.cpu.window.nest import Six
from strida.backends.cpu.window.tiles import round_up
from strida.core.spec import Strided
from strida.kernel.calling import Arguments
from strida.kernel.memory import Pointer
from strida.kernel.types import Type
from strida.kernel.values import Index, Value, constant
from strida.kernel.window.reducer import State


class Spot(NamedTuple):
    """Where a vector lies: it starts `skip` lanes on from `position`."""

    position: Six[Value]
    lanes: Lanes
    skip: Index = 0
    # How far along w each lane's cell is from the position, where lanes differ in that.
    pixels: tuple[int, ...] = (0,)
    # True if no lane's window is clipped along w.
    is_inside: bool = False


class Source(Protocol):
    """Schedules load only through this, so something other than an array can stand behind it."""

    def load(self, spot: Spot) -> Value: ...


class ViewForm(NamedTuple):
    element: Type
    step: int | None  # From one lane to the next, if that is known while compiling.

    @classmethod
    def of(cls, array: Strided, step: int) -> "ViewForm":
        return cls(Type.of(array.dtype), step if step in (0, 1) else None)


def view_sizes(name: str, array: Strided, strides: Six[int], step: int) -> dict[str, int]:
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    sizes = strides._asdict() | {
        "step": step,
        "low": sum(reach for reach in reaches if reach < 0),
        "high": sum(reach for reach in reaches if reach > 0) + 1,
    }
    return {f"{name}.{key}": value for key, value in sizes.items()}


def _pointer_at(origin: Pointer, position: Six[Value], strides: Six[Value]) -> Pointer:
    """Outer axes first, so that each loop adds only its own term."""
    for coordinate, stride in zip(position, strides, strict=True):
        origin += coordinate * stride
    return origin


class ArrayView:
    def __init__(
        self, target: Target, arguments: Arguments, buffer: int, name: str, form: ViewForm
    ) -> None:
        def size(key: str) -> Value:
            return arguments.size(f"{name}.{key}")

        self.target = target
        self.origin = arguments.buffer(buffer, form.element)
        self.strides = Six(*map(size, Six._fields))
        self.step = size("step") if form.step is None else constant(form.step)
        self.extent = Extent(self.origin + size("low"), self.origin + size("high"))

    def pointer(self, spot: Spot) -> Pointer:
        return _pointer_at(self.origin, spot.position, self.strides) + spot.skip * self.step

    def load(self, spot: Spot) -> Value:
        return vectors.load(self.target, self.pointer(spot), self.step, spot.lanes, self.extent)

    def store(self, spot: Spot, value: Value) -> None:
        stored = value.to(self.origin.element).spread(spot.lanes.count)
        vectors.store(self.target, self.pointer(spot), self.step, spot.lanes, stored)


@dataclass
class ScratchView:
    """A dense box with a margin at each end, so that whole vectors can always be moved.

    It must be written from low addresses to high: the lanes of a store that do not matter land on
    cells that are still to come.
    """

    origin: Pointer
    strides: Six[Value]

    def load(self, spot: Spot) -> Value:
        return self._pointer(spot).load(spot.lanes.count)

    def store(self, spot: Spot, value: Value) -> None:
        self._pointer(spot).store(value.spread(spot.lanes.count))

    def _pointer(self, spot: Spot) -> Pointer:
        return _pointer_at(self.origin, spot.position, self.strides) + spot.skip


class StateBuffer:
    """Room in scratch memory for `length` lanes of each field of a state."""

    def __init__(self, scratch: Pointer, fields: Sequence[Type], length: Value) -> None:
        self.fields = []
        for field in fields:
            self.fields.append(scratch.to(field))
            scratch += (length * field.bytes + CACHE_LINE - 1) & -CACHE_LINE
        self.end = scratch

    @staticmethod
    def bytes(fields: Sequence[Type], length: int) -> int:
        return sum(round_up(length * field.bytes, CACHE_LINE) for field in fields)

    def load(self, start: Index, offset: Index, lanes: int) -> State:
        return tuple((field + start + offset).load(lanes) for field in self.fields)

    def store(self, start: Index, offset: Index, state: State) -> None:
        for field, value in zip(self.fields, state, strict=True):
            (field + start + offset).store(value)
