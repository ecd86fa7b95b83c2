"""Cooperative reductions: a *team* is the threads of a block that compute one result together."""

from collections.abc import Callable
from typing import NamedTuple

from strida.backends.gpu.codegen.calling import barrier, shared_array, thread
from strida.backends.gpu.codegen.dialects import THREADS
from strida.backends.gpu.target import GpuTarget
from strida.core.dims import smaller
from strida.kernel.lang.control import when
from strida.kernel.lang.memory import Pointer
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr
from strida.kernel.lib.window.reducer import State

WARP = 32
# Each member reduces at least this many elements alone, before the team combines its states.
FEWEST_ITERATIONS = 4


class TeamConfig(NamedTuple):
    size: int = 1
    # Loads coalesce only if neighbouring threads read neighbouring memory. If that belongs to
    # different results, the members of a team are spread through the block.
    is_spread: bool = False

    @classmethod
    def of(cls, target: GpuTarget, results: int, length: int, is_spread: bool) -> "TeamConfig":
        """The team for this many results, each of which reduces `length` elements."""
        for size in (THREADS, WARP, 8):
            if size * FEWEST_ITERATIONS > length:
                continue
            if is_spread and size * smaller(results, WARP) > THREADS:
                continue  # A warp's loads would not be neighbours.
            if (size <= WARP and not is_spread) or size * results <= target.wanted_threads:
                return cls(size, is_spread)
        return cls()


class Team:
    def __init__(self, config: TeamConfig, block: Expr) -> None:
        self.size, teams = config.size, THREADS // config.size
        if config.is_spread:
            self.member, own, self._pitch = thread() // teams, thread() % teams, teams
        else:
            self.member, own, self._pitch = thread() % self.size, thread() // self.size, 1
        self.number = block * teams + own
        self._rooms: dict[tuple[int, Type], Pointer] = {}

    def combined(self, state: State, combine: Callable[[State, State], State]) -> State:
        """A tree reduction of the members' states in shared memory.

        Every member gets the result.
        """
        if self.size == 1:
            return state
        own = [self._room(n, value.type) + thread() for n, value in enumerate(state)]

        def read(distance: Expr | int) -> State:
            return tuple(place[distance * self._pitch] for place in own)

        def write(values: State) -> None:
            for place, value in zip(own, values, strict=True):
                place.store(value)

        write(state)
        barrier()
        for bit in reversed(range(self.size.bit_length() - 1)):
            with when(self.member < 1 << bit):
                write(combine(read(0), read(1 << bit)))
            barrier()
        result = read(-self.member)
        barrier()  # The next reduction may use the same room.
        return result

    def _room(self, number: int, type: Type) -> Pointer:
        if (number, type) not in self._rooms:
            self._rooms[number, type] = shared_array(type, THREADS)
        return self._rooms[number, type]
