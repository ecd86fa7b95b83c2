"""Finds and loads the patch of x under a square of results."""

from collections.abc import Iterator
from contextlib import contextmanager

from strida.backends.cpu.codegen import vectors
from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.kernel.lang.calling import Arguments
from strida.kernel.lang.control import loop
from strida.kernel.lang.memory import Pointer, local_array
from strida.kernel.lang.types import ADDRESS, FLOAT32, INT64, UINT64
from strida.kernel.lang.values import Expr, Index, constant, where

TABLE_LANES = 8


class Squares:
    """Pixels in the padding are read from `zeros`.

    Squares lie in *planes*, of which a volume has several in each sample. There a window has
    several *layers* of 3x3 taps, and a square has a patch for each.
    """

    def __init__(self, target: Target, arguments: Arguments, side: int, zeros: Pointer) -> None:
        self.target, self.arguments, self.side, self.zeros = target, arguments, side, zeros
        self.lanes = target.vector_bits // FLOAT32.bits

    def clear_zeros(self, count: Expr) -> None:
        with loop(0, count, self.lanes) as n:
            (self.zeros + n).store(constant(0, FLOAT32.vector(self.lanes)))

    def corner(self, square: Expr) -> tuple[Expr, Expr, Expr]:
        """The plane, row and column of a square's first result."""
        rest, across = self.arguments.divided(square, "across")
        plane, down = self.arguments.divided(rest, "down")
        return plane, down * self.side, across * self.side

    def results_left(self, square: Expr) -> tuple[Expr, Expr]:
        """The rows and columns of results from a square's first on. It may overhang them."""
        size, (_, top, left) = self.arguments.size, self.corner(square)
        return size("h.outputs") - top, size("w.outputs") - left

    def sample_and_depth(self, plane: Expr) -> tuple[Expr, Expr]:
        return self.arguments.divided(plane, "d.outputs")

    def addresses(self, square: Expr, origin: Pointer, array: int, layer: Index = 0) -> Pointer:
        """In rows of TABLE_LANES. Array 0 is x, and any other has the shape of the results."""
        size, (plane, top, left) = self.arguments.size, self.corner(square)
        sample, depth = self.sample_and_depth(plane)
        height, width = size("h.outputs"), size("w.outputs")
        if array == 0:
            depth = depth * size("d.stride") + layer * size("d.dilation") - size("d.before")
            top, left = top - size("h.before"), left - size("w.before")
            height = where(depth.to(UINT64) < size("d.size").to(UINT64), size("h.size"), 0)
            width = size("w.size")
        origin += sample * size(f"n stride {array}") + depth * size(f"d stride {array}")
        addresses = local_array(INT64.vector(TABLE_LANES * TABLE_LANES))
        columns = constant(range(TABLE_LANES)) + left
        are_real = columns.to(UINT64) < width.to(UINT64)
        with loop(0, self.side + 2) as n:
            row = origin + (top + n) * size(f"h stride {array}")
            real = row.address.to(INT64) + columns * (size(f"w stride {array}") * FLOAT32.bytes)
            is_real = are_real & ((top + n).to(UINT64) < height.to(UINT64))
            (addresses + n * TABLE_LANES).store(where(is_real, real, self.zeros.address.to(INT64)))
        return addresses.to(ADDRESS)

    def load(self, addresses: Pointer, side: int, channel: Expr, left: Expr | None) -> list[Expr]:
        """One vector of each pixel. `left` counts the remaining channels, if they may run out."""
        places = [row * TABLE_LANES + n for row in range(side) for n in range(side)]
        starts = (Pointer(addresses[n], FLOAT32) + channel for n in places)
        lanes = Lanes(self.lanes, 0, left)
        return [vectors.load_exactly(self.target, start, constant(1), lanes) for start in starts]

    @contextmanager
    def each_vector_of_patch(
        self, square: Expr, layer: Expr, x: Pointer, channels: Expr, is_partial: bool
    ) -> Iterator[tuple[Expr, list[Expr]]]:
        """A loop over the channels. It gives the first channel, and a vector of each pixel."""
        addresses = self.addresses(square, x, 0, layer)
        with loop(0, channels, self.lanes) as channel:
            left = channels - channel if is_partial else None
            yield channel, self.load(addresses, self.side + 2, channel, left)


def store_points(points: list[Expr], place: Pointer, plane: Expr) -> None:
    """Each point of a transform has a plane of its own."""
    for value in points:
        place.store(value)
        place += plane


def load_points(count: int, place: Pointer, plane: Expr, lanes: int) -> list[Expr]:
    points = []
    for _ in range(count):
        points.append(place.load(lanes))
        place += plane
    return points
