"""How loop kernels read and write their arrays."""

from typing import NamedTuple

from strida.backends.cpu.codegen import vectors
from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.core.rounding import CACHE_LINE
from strida.kernel.lang.calling import Arguments
from strida.kernel.lang.control import otherwise, when
from strida.kernel.lang.memory import Pointer
from strida.kernel.lang.types import INT64, Type
from strida.kernel.lang.values import Expr, Index, constant
from strida.kernel.lib.axes import Position

# An array's *walk*: its stride from one lane to the next is 0, 1 or anything else. A SCALAR has no
# axes at all.
SCALAR, REPEATED, DENSE, STRIDED = "scalar", "repeated", "dense", "strided"


def walk_of(ndim: int, step: int) -> str:
    return SCALAR if not ndim else REPEATED if step == 0 else DENSE if step == 1 else STRIDED


class Spot(NamedTuple):
    """Where a vector lies: at a position of the outer loops, and this far along the inner one."""

    position: Position
    column: Index = 0
    lanes: Lanes = Lanes(1)


class Stream:
    """A loop kernel's access to one array. A *counter* has no memory, and reads as its offset."""

    def __init__(
        self,
        target: Target,
        arguments: Arguments,
        number: int,
        element_type: Type,
        walk: str,
        is_counter: bool = False,
    ) -> None:
        self.target, self.number, self.element_type, self.walk = target, number, element_type, walk
        self.is_counter = is_counter
        self.origin = arguments.buffer(number, element_type)
        self.step = constant(int(walk == DENSE))
        if walk == STRIDED:
            self.step = arguments.size(f"inner stride {number}")

    @property
    def is_fixed(self) -> bool:
        """Whether it has one value along the inner loop."""
        return self.walk in (SCALAR, REPEATED)

    def pointer(self, spot: Spot) -> Pointer:
        if self.walk == SCALAR:
            return self.origin
        return self.origin + spot.position.offset(self.number) + spot.column * self.step

    def load(self, spot: Spot) -> Expr:
        """The vector at a spot, or a scalar if all its lanes would be equal."""
        if self.is_counter:
            first = (spot.position.offset(self.number) + spot.column * self.step).to(
                self.element_type
            )
            if self.is_fixed:
                return first
            return first + constant(range(spot.lanes.width), self.element_type) * self.step.to(
                self.element_type
            )
        if self.is_fixed:
            return self.pointer(spot).load()
        return vectors.load_exactly(self.target, self.pointer(spot), self.step, spot.lanes)

    def store(self, spot: Spot, value: Expr, past_cache: bool = False) -> None:
        pointer, stored = self.pointer(spot), value.spread(spot.lanes.width)
        is_line = self.walk == DENSE and spot.lanes.is_full and stored.type.bytes == CACHE_LINE
        if not (past_cache and is_line):
            vectors.store(self.target, pointer, self.step, spot.lanes, stored)
            return
        # A line that is written whole need not be read first.
        with when(pointer.address.to(INT64) % CACHE_LINE == 0):
            pointer.store_past_cache(stored)
        with otherwise():
            pointer.store(stored)
