"""Lays out the buffers of intermediate values in one block, reusing what is no longer needed."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from strida.compiler.lowering.layout import Buffer
from strida.core.dims import has_dims, larger, value_of
from strida.core.dims.expressions import apply
from strida.core.rounding import CACHE_LINE, round_up

# A buffer does not occupy a slot that is more than this many times its size.
MOST_SLOT_SLACK = 8


def lay_out(buffers: Sequence[Buffer]) -> int:
    """Set each buffer's start, and return the size of the arena."""
    if has_dims([buffer.nbytes for buffer in buffers]):
        return _lay_out_in_slots(buffers)
    arena = _Arena()
    for buffer, is_born in _events(buffers):
        if is_born:
            buffer.start = arena.take(_room(buffer))
        else:
            arena.give_back(buffer.start, buffer.start + _room(buffer))
    return arena.size


def _events(buffers: Iterable[Buffer]) -> Iterator[tuple[Buffer, bool]]:
    """Each buffer when it is born and when it dies, in order."""
    born, dying = defaultdict(list), defaultdict(list)
    for buffer in buffers:
        born[buffer.first_step].append(buffer)
        dying[buffer.last_step].append(buffer)
    for step in sorted(born.keys() | dying.keys()):
        yield from ((buffer, True) for buffer in born[step])
        yield from ((buffer, False) for buffer in dying[step])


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


class _Slot:
    def __init__(self) -> None:
        self.size = 0
        self.buffers: list[Buffer] = []


def _lay_out_in_slots(buffers: Sequence[Buffer]) -> int:
    """For symbolic sizes. A slot holds one buffer at a time, and is as large as the largest.

    That is right for any extents with no guard. Their present values only choose the slots.
    """
    slots: dict[Buffer, _Slot] = {}
    free: list[_Slot] = []
    for buffer, is_born in _events(buffers):
        if not is_born:
            free.append(slots[buffer])
            continue
        slot = slots[buffer] = _take_slot(free, buffer.nbytes)
        slot.size = larger(slot.size, buffer.nbytes)
        slot.buffers.append(buffer)
    end = 0
    for slot in dict.fromkeys(slots.values()):
        for buffer in slot.buffers:
            buffer.start = end
        # Opaque, or each address would be a sum over all the slots before it.
        end = apply("opaque", end + round_up(slot.size, CACHE_LINE))
    return larger(end, CACHE_LINE)


def _take_slot(free: list[_Slot], nbytes: int) -> _Slot:
    """The smallest that is large enough, or else the largest. Of equals, the one freed last."""
    wanted = value_of(nbytes)
    sizes = {slot: value_of(slot.size) for slot in reversed(free)}
    candidates = [slot for slot, size in sizes.items() if size <= MOST_SLOT_SLACK * wanted]
    if not candidates:
        return _Slot()
    best = min(candidates, key=lambda slot: (sizes[slot] < wanted, abs(sizes[slot] - wanted)))
    free.remove(best)
    return best
