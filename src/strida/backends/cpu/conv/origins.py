"""The origin in x of each output pixel's window, for the schedules that read x in place."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from strida.backends.cpu.conv.layer import SPATIAL, Layer
from strida.kernel.lang.calling import Arguments
from strida.kernel.lang.memory import Pointer
from strida.kernel.lang.types import UINT64
from strida.kernel.lang.values import Expr, constant, where
from strida.kernel.lib.axes import Position, each_position

TABLE_LANES = 8
LINES = 1 + len(SPATIAL)


def pixel_sizes(layer: Layer) -> dict[str, int]:
    """What `each_pixel` reads."""
    extents = (layer.batch, *(windows.outputs for windows in layer.windows))
    return {f"pixel {number}": size for number, size in enumerate(extents)}


@contextmanager
def each_pixel(
    arguments: Arguments, first: Expr, count: Expr
) -> Iterator[tuple[Expr, Expr, list[Expr]]]:
    """Gives a pixel's number in the run, its place in the batch, and its d, h and w."""
    with each_position(Position(arguments), "pixel", LINES, first, first + count) as (at, pixel):
        named = dict(at.coordinates)
        image, *coordinates = (named[f"pixel {number}"] for number in range(LINES))
        yield pixel - first, image, coordinates


def distance(arguments: Arguments, array: int, steps: Sequence[Expr]) -> Expr:
    """How many elements these steps along d, h and w move in an array."""
    pairs = zip(steps, SPATIAL, strict=True)
    moves = (step * arguments.size(f"{axis} stride {array}") for step, axis in pairs)
    return sum(moves, constant(0))


class WindowOrigins(NamedTuple):
    """A table with an entry for each pixel.

    The first line says where its window lies in memory. If windows are clipped, three more lines
    say where it starts along d, h and w.
    """

    arguments: Arguments
    table: Pointer
    pitch: Expr
    is_clipped: bool

    def locate(self, entry: Expr, image: Expr, coordinates: Sequence[Expr]) -> Expr:
        """Record where the window starts, and give its offset in x, for the first line."""
        size = self.arguments.size
        starts = [
            n * size(f"{axis}.stride") - size(f"{axis}.before")
            for n, axis in zip(coordinates, SPATIAL, strict=True)
        ]
        if self.is_clipped:
            for line, start in enumerate(starts, 1):
                self.table[line * self.pitch + entry] = start
        return image * size("n stride 0") + distance(self.arguments, 0, starts)

    def repeat_last(self, count: Expr) -> None:
        for line in range(LINES if self.is_clipped else 1):
            end = self.table + (line * self.pitch + count)
            end.store(end[-1])

    def of_tap(self, entry: Expr, steps: Sequence[Expr], offset: Expr, padding: Expr) -> Expr:
        """A vector of the first line, moved by `offset`. Taps outside x get `padding`."""
        places = (self.table + entry).load(TABLE_LANES) + offset
        if not self.is_clipped:
            return places
        for line, (axis, step) in enumerate(zip(SPATIAL, steps, strict=True), 1):
            positions = (self.table + line * self.pitch + entry).load(TABLE_LANES) + step
            is_real = positions.to(UINT64) < self.arguments.size(f"{axis}.size").to(UINT64)
            places = where(is_real, places, padding)
        return places
