"""Lays out the buffers of intermediate values in one block, reusing what is no longer needed."""

import bisect
from collections import defaultdict
from collections.abc import Iterable

from strida.compiler.lowering.layout import Buffer
from strida.core.rounding import CACHE_LINE, round_up


def lay_out(buffers: Iterable[Buffer]) -> int:
    """Set each buffer's start, and return the size of the arena."""
    born, dying = defaultdict(list), defaultdict(list)
    for buffer in buffers:
        born[buffer.first_step].append(buffer)
        dying[buffer.last_step].append(buffer)
    arena = _Arena()
    for step in sorted(born.keys() | dying.keys()):
        for buffer in born[step]:
            buffer.start = arena.take(_room(buffer))
        for buffer in dying[step]:
            arena.give_back(buffer.start, buffer.start + _room(buffer))
    return arena.size


def _room(buffer: Buffer) -> int:
    return round_up(buffer.nbytes, CACHE_LINE)


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self.gaps: list[tuple[int, int]] = []  # Starts and stops, in order, and never adjacent.

    def take(self, room: int) -> int:
        """From the smallest gap that fits, or else from the end."""
        fitting = [
            (stop - start, n) for n, (start, stop) in enumerate(self.gaps) if stop - start >= room
        ]
        if fitting:
            _, n = min(fitting)
            start, stop = self.gaps[n]
            self.gaps[n : n + 1] = [(start + room, stop)] if start + room < stop else []
            return start
        start = self.gaps.pop()[0] if self.gaps and self.gaps[-1][1] == self.size else self.size
        self.size = start + room
        return start

    def give_back(self, start: int, stop: int) -> None:
        n = bisect.bisect(self.gaps, (start, stop))
        if n < len(self.gaps) and self.gaps[n][0] == stop:
            stop = self.gaps.pop(n)[1]
        if n and self.gaps[n - 1][1] == start:
            n -= 1
            start = self.gaps.pop(n)[0]
        self.gaps.insert(n, (start, stop))
