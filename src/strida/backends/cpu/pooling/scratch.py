"""How window kernels lay out states in their scratch memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from strida.backends.cpu.codegen import vectors
from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.pooling.views import WindowSpot, pointer_at
from strida.core.rounding import CACHE_LINE, round_up
from strida.kernel.lang.memory import Pointer
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, Index, constant
from strida.kernel.lib.window.nest import Six
from strida.kernel.lib.window.reducer import State

# Lanes before and after a box in scratch memory: more than any block of vectors reaches past it.
MARGIN = 2048


@dataclass
class ScratchView:
    """A dense box with a margin at each end, so that whole vectors can always be loaded."""

    target: Target
    origin: Pointer
    strides: Six[Expr]

    @classmethod
    def of(
        cls, target: Target, memory: Pointer, strides: Six[Expr], corner: Six[Expr]
    ) -> "ScratchView":
        """The box that starts at the coordinates `corner`."""
        strides = strides._replace(c=constant(1))
        offset = sum(start * stride for start, stride in zip(corner, strides, strict=True))
        return cls(target, memory + (MARGIN - offset), strides)

    def load(self, spot: WindowSpot) -> Expr:
        return self.pointer(spot).load(spot.lanes.width)

    def store(self, spot: WindowSpot, value: Expr) -> None:
        stored = value.spread(spot.lanes.width)
        vectors.store_row_end(self.target, self.pointer(spot), constant(1), spot.lanes, stored)

    def pointer(self, spot: WindowSpot) -> Pointer:
        return pointer_at(self.origin, spot.position, self.strides) + spot.skip


def dense_strides(extents: Six[int]) -> Six[int]:
    return Six(*(math.prod(extents[axis + 1 :]) for axis in range(len(extents))))


class StateBuffer:
    """Room in scratch memory for `length` lanes of each field of a state."""

    def __init__(self, scratch: Pointer, fields: Sequence[Type], length: Expr) -> None:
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
