"""Loop nests over arrays of any rank and strides: their axes, positions and cuts into chunks."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from strida.core.dims import choose, larger
from strida.core.rounding import ceil_div
from strida.core.spec import Shape, Strided
from strida.kernel.lang.calling import Arguments
from strida.kernel.lang.control import loop
from strida.kernel.lang.values import Expr, Index, as_expr, divide_up, maximum, minimum

# Loop nests are padded to this many axes, with extents of 1 at run time, so that another batch size
# or rank seldom needs a new kernel.
USUAL_AXES = 2


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # For each array.
    is_reduced: bool = False


def axes_of(
    shape: Shape, arrays: Sequence[Strided], order: Sequence[int], reduced: Sequence[int] = ()
) -> list[Axis]:
    """The loops over `shape`, outermost first.

    Axes of extent 1 are left out, and neighbours are coalesced where all the arrays' strides allow.
    """
    columns = list(zip(*[array.strides_in(len(shape)) for array in arrays], strict=True))
    axes: list[Axis] = []
    for number in order:
        size = shape[number]
        if size == 1:
            continue
        strides, is_reduced = columns[number], number in reduced
        spans = tuple([stride * size for stride in strides])
        if axes and axes[-1].is_reduced == is_reduced and axes[-1].strides == spans:
            size *= axes.pop().size
        axes.append(Axis(size, strides, is_reduced))
    return axes


def loop_order(shape: Shape, arrays: Sequence[Strided]) -> Sequence[int]:
    """The memory order of the last array that fills the shape: an output, if any does."""
    for array in (each.with_rank(len(shape)) for each in reversed(arrays)):
        if array.shape == shape and not array.is_broadcast:
            return array.memory_order()
    return range(len(shape))


def leading_axes(shape: Shape, arrays: Sequence[Strided]) -> tuple[list[Axis], Axis]:
    """The loops over a matmul's result: the batch and row axes, and then the column axis."""
    a, b, *others = arrays
    a = Strided((*a.shape[:-1], 1), a.dtype, a.strides)
    b = Strided((*b.shape[:-2], 1, b.shape[-1]), b.dtype, b.strides)
    columns = Axis(shape[-1], tuple(x.strides_in(len(shape))[-1] for x in [a, b, *others]))
    return axes_of(shape, [a, b, *others], range(len(shape) - 1)), columns


def matmul_axes(shape: Shape, arrays: Sequence[Strided]) -> tuple[list[Axis], Axis, Axis]:
    """The batch, row and column axes of a matmul.

    Batch axes over which the right operand is broadcast merge into the rows.
    """
    batch, columns = leading_axes(shape, arrays)
    down = batch.pop() if batch and not batch[-1].strides[1] else Axis(1, (0,) * len(arrays))
    return batch, down, columns


def volume(axes: Sequence[Axis]) -> int:
    return math.prod([axis.size for axis in axes])


def describe(
    sizes: dict[str, int], name: str, axes: Sequence[Axis], arrays: int, fewest: int = USUAL_AXES
) -> int:
    """Add the axes' extents and strides to `sizes` under `name`, for `each_position` to read.

    Returns the number of axes, after padding to `fewest`.
    """
    padded = [Axis(1, (0,) * arrays)] * (fewest - len(axes)) + list(axes)
    for number, axis in enumerate(padded):
        sizes[f"{name} {number}"] = axis.size
        sizes.update(zip(stride_names(f"{name} {number}", arrays), axis.strides, strict=True))
    return len(padded)


_STRIDE_NAMES: dict[tuple[str, int], list[str]] = {}


def stride_names(axis: str, arrays: int) -> list[str]:
    if (axis, arrays) not in _STRIDE_NAMES:
        _STRIDE_NAMES[axis, arrays] = [f"{axis} stride {array}" for array in range(arrays)]
    return _STRIDE_NAMES[axis, arrays]


class Position(NamedTuple):
    """A point in a loop nest: a coordinate for each named axis."""

    arguments: Arguments
    coordinates: tuple[tuple[str, Expr], ...] = ()

    def offset(self, array: int) -> Expr:
        """An array's offset here. Outer axes come first, so that their terms are hoisted."""
        total = as_expr(0)
        for axis, coordinate in self.coordinates:
            total += coordinate * self.arguments.size(f"{axis} stride {array}")
        return total

    def moved(self, axis: str, coordinate: Expr) -> "Position":
        return Position(self.arguments, (*self.coordinates, (axis, coordinate)))

    def unravelled(self, name: str, rank: int, index: Expr) -> "Position":
        """This position, moved to a flat row-major index into the axes called `name`."""
        position = self
        for number in reversed(range(1, rank)):
            index, coordinate = self.arguments.divided(index, f"{name} {number}")
            position = position.moved(f"{name} {number}", coordinate)
        return position.moved(f"{name} 0", index)


@contextmanager
def each_position(
    start: Position, name: str, rank: int, first: Index, stop: Index
) -> Iterator[tuple[Position, Expr]]:
    """Loop over a range of row-major indices into some axes, dividing only once for each run."""
    with each_run(start, name, rank, first, stop) as run, loop(run.first, run.stop) as along:
        yield run.at(along), run.before + along


class Run(NamedTuple):
    """A range along the last of some axes, from `first` to `stop`."""

    start: Position
    axis: str
    first: Expr
    stop: Expr
    before: Expr  # The row-major index at which the axis starts.

    def at(self, along: Expr) -> Position:
        return self.start.moved(self.axis, along)


@contextmanager
def each_run(start: Position, name: str, rank: int, first: Index, stop: Index) -> Iterator[Run]:
    """Loop over the runs that make up a range of row-major indices into some axes."""
    last = f"{name} {rank - 1}"
    length = start.arguments.size(last)
    with loop(first // length, divide_up(stop, length)) as number:
        position, before = start.unravelled(name, rank - 1, number), number * length
        yield Run(
            position, last, maximum(first - before, 0), minimum(stop - before, length), before
        )


class Cut(NamedTuple):
    """The split of an axis among chunks: its extent, and the length of each piece."""

    extent: int
    piece: int

    @classmethod
    def evenly(cls, extent: int, longest: int, multiple: int = 1) -> "Cut":
        pieces = ceil_div(extent, larger(longest, 1))
        return cls(extent, ceil_div(extent, pieces * multiple) * multiple)

    def or_if(self, condition: int, other: "Cut") -> "Cut":
        """The other cut of the same axis if a condition is 1, with no guard on that."""
        return Cut(self.extent, choose(condition, other.piece, self.piece))

    @property
    def pieces(self) -> int:
        return ceil_div(self.extent, self.piece)

    def sizes(self, name: str) -> dict[str, int]:
        return {name: self.extent, f"{name} piece": self.piece, f"{name} pieces": self.pieces}


def take_piece(arguments: Arguments, name: str, chunk: Expr) -> tuple[Expr, Expr, Expr]:
    """The start and stop of a chunk's piece of a `Cut`, and the chunk's number along other cuts."""
    piece, pieces = arguments.size(f"{name} piece"), arguments.size(f"{name} pieces")
    start = chunk % pieces * piece
    return start, minimum(start + piece, arguments.size(name)), chunk // pieces
