"""Gives a schedule each tile of a filter, with its halo, and stores the schedule's results.

Where a schedule can, it reads the inside of the array in place. Only the parts of a tile that lie
at the array's edges are then copied to scratch memory, where their borders are filled in.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from strida.backends.cpu.codegen import vectors
from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.filtering.grid import Grid
from strida.core.dtypes import Number
from strida.core.rounding import ceil_div
from strida.core.spec import Shape
from strida.kernel.lang.calling import Arguments
from strida.kernel.lang.control import loop, otherwise, subroutine, when
from strida.kernel.lang.memory import Pointer, Variable
from strida.kernel.lang.types import ADDRESS, INT32, INT64, UINT64, Type
from strida.kernel.lang.values import Expr, Index, as_expr, clamp, constant, maximum, minimum, where
from strida.kernel.lib.window.parameters import Parameter, read
from strida.kernel.lib.window.single import takes_part
from strida.ops.filtering import MODES

REFLECT, NEAREST, MIRROR, WRAP, CONSTANT = map(
    MODES.index, ("reflect", "nearest", "mirror", "wrap", "constant")
)
FIELDS = ("size", "x_size", "x_stride", "y_stride", "before", "after", "mode", "channels")


class Schedule(Protocol):
    """It is part of the kernel's configuration."""

    def grain(self, rank: int) -> Shape:
        """It computes whole multiples of this, so it reads that far past the end of a tile."""
        ...

    def emit(self, tile: "Tile") -> None: ...


class Config(NamedTuple):
    schedule: Schedule
    rank: int
    x_type: Type
    computed: Type
    y_type: Type
    has_dense_rows: tuple[bool, bool]  # In the input and in the result.
    reads_in_place: bool
    # Median pooling leaves out the border and `nodata`, and takes the middle of the rest.
    is_pooling: bool = False
    nodata: Number | Parameter | None = None


def sizes_of(grid: Grid, tile: Shape, pitches: Shape) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for n, (axis, size, pitch) in enumerate(zip(grid.axes, tile, pitches, strict=True)):
        own = {name: getattr(axis, name) for name in FIELDS}
        own |= {"tile": size, "tiles": ceil_div(axis.size, size), "pitch": pitch}
        sizes |= {f"{n}.{name}": value for name, value in own.items()}
    return sizes


@contextmanager
def each_place(extents: Sequence[Index]) -> Iterator[list[Expr]]:
    with ExitStack() as loops:
        yield [loops.enter_context(loop(0, extent)) for extent in extents]


def offset_of(place: Sequence[Index], pitches: Sequence[Index]) -> Expr:
    """The place may leave out the last axes."""
    return sum((as_expr(n) * pitch for n, pitch in zip(place, pitches, strict=False)), constant(0))


def truncated(value: Expr, stored: Type) -> Expr:
    """A float as an integer, toward zero. One that is out of range wraps."""
    if stored.is_float or not value.type.is_float:
        return value.to(stored)
    if stored == UINT64:
        value = where(value >= 2.0**63, value - 2.0**64, value)
    return value.to(INT32 if stored.bits < 32 or stored == INT32 else INT64).to(stored)


@dataclass
class Tile:
    """A box of results. `source` is the first element of the first result's window."""

    target: Target
    config: Config
    arguments: Arguments
    starts: list[Expr]
    extents: list[Expr]
    source: Pointer
    source_pitches: list[Expr]
    is_in_place: Expr
    result: Pointer

    def along(self, name: str) -> list[Expr]:
        """One of the sizes that every axis has."""
        return [self.arguments.size(f"{n}.{name}") for n in range(self.config.rank)]

    @property
    def halos(self) -> list[Expr]:
        return [a + b for a, b in zip(self.along("before"), self.along("after"), strict=True)]

    @property
    def pitches(self) -> list[Expr]:
        """Those of every box in scratch memory."""
        return [*self.along("pitch")[:-1], constant(1)]

    def takes_part(self, place: Sequence[Index], value: Expr) -> Expr:
        """Whether the element at a place of the padded tile belongs to its windows."""
        if not self.config.is_pooling:
            return as_expr(True)
        result = takes_part(value, read(self.config.nodata, self.arguments))
        for n, start, before, size in zip(
            place, self.starts, *map(self.along, ("before", "x_size")), strict=True
        ):
            result &= (start + n >= before) & (start + n < before + size)
        return result

    def rank_among(self, taps: Expr) -> Expr:
        if self.config.is_pooling:
            return (taps - 1) >> 1
        return self.arguments.size("rank").to(taps.type)

    def unless_empty(self, taps: Expr, value: Expr) -> Expr:
        nodata = read(self.config.nodata, self.arguments)
        return value if nodata is None else where(taps > 0, value, nodata)

    def put(self, place: Sequence[Index], values: Sequence[Expr]) -> None:
        """Store vectors that follow each other along a row, as far as the row goes."""
        strides, lanes = self.along("y_stride"), values[0].lanes
        step = constant(1) if self.config.has_dense_rows[1] else strides[-1]
        first = self.result + offset_of(place, [*strides[:-1], step])
        stored, room = (
            [truncated(x, self.config.y_type) for x in values],
            self.extents[-1] - place[-1],
        )

        def store(stop: Callable[[int], Expr | None]) -> None:
            for n, value in enumerate(stored):
                vectors.store(
                    self.target, first + step * (n * lanes), step, Lanes(lanes, 0, stop(n)), value
                )

        if lanes * len(values) == 1:
            return store(lambda _: None)
        with when(room >= lanes * len(values), likely=True):
            store(lambda _: None)
        with otherwise():
            store(lambda n: room - n * lanes)


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    def along(name: str) -> list[Expr]:
        return [arguments.size(f"{n}.{name}") for n in range(config.rank)]

    tiles, chunks = arguments.size("tiles"), arguments.size("chunks")
    with loop(tiles * chunk // chunks, tiles * (chunk + 1) // chunks) as number:
        starts, stops = list[Expr](), list[Expr]()
        for size, tile, count in reversed(
            list(zip(*map(along, ("size", "tile", "tiles")), strict=True))
        ):
            starts.insert(0, number % count * tile)
            stops.insert(0, minimum(starts[0] + tile, size))
            number //= count
        with _each_part(config, along, starts, stops) as (starts, extents, is_in_place):
            staged = arguments.room("staged", config.computed)
            pitches = [*along("pitch")[:-1], constant(1)]
            with when(~is_in_place):
                _stage(target, config, arguments, along, starts, extents)
            if config.reads_in_place:
                corner = [
                    start - before for start, before in zip(starts, along("before"), strict=True)
                ]
                inside = arguments.buffer(0, config.x_type) + offset_of(corner, along("x_stride"))
                address = where(is_in_place, inside.address.to(INT64), staged.address.to(INT64))
                staged = Pointer(address.to(ADDRESS), config.computed)
                pairs = zip(along("x_stride")[:-1], pitches, strict=False)
                pitches[:-1] = [where(is_in_place, *pair) for pair in pairs]
            result = arguments.buffer(1, config.y_type) + offset_of(starts, along("y_stride"))
            tile = Tile(
                target, config, arguments, starts, extents, staged, pitches, is_in_place, result
            )
            config.schedule.emit(tile)


Along = Callable[[str], list[Expr]]


@contextmanager
def _each_part(
    config: Config, along: Along, starts: list[Expr], stops: list[Expr]
) -> Iterator[tuple[list[Expr], list[Expr], Expr]]:
    """The slabs before and after a tile's inside along each axis, and then that inside."""
    if not config.reads_in_place:
        yield starts, [b - a for a, b in zip(starts, stops, strict=True)], as_expr(False)
        return
    inside = []
    grain = config.schedule.grain(config.rank)
    for n, (size, before, after) in enumerate(
        zip(*map(along, ("size", "before", "after")), strict=True)
    ):
        # A tile starts at a multiple of the grain, and so does its inside.
        low = clamp((before + grain[n] - 1) // grain[n] * grain[n], starts[n], stops[n])
        inside.append(
            (low, low + (clamp(size - after, low, stops[n]) - low) // grain[n] * grain[n])
        )
    with loop(0, 2 * config.rank + 1) as part:
        firsts, extents, is_empty = [], [], as_expr(False)
        for n, (low, high) in enumerate(inside):
            first = where(part <= 2 * n, starts[n], where(part == 2 * n + 1, high, low))
            stop = where(part == 2 * n, low, where(part <= 2 * n + 1, stops[n], high))
            firsts.append(first)
            extents.append(stop - first)
            is_empty |= stop == first
        with when(~is_empty):
            yield firsts, extents, part == 2 * config.rank


@subroutine
def _beyond(place: Expr, size: Expr, mode: Expr) -> Expr:
    """The element that stands at a place outside an axis, or -1 for the constant."""
    period = where(mode == WRAP, size, maximum(2 * size - 2 * (mode == MIRROR).to(INT64), 1))
    phase = where(
        place < 0, period - 1 - (-1 - minimum(place, -1)) % period, maximum(place, 0) % period
    )
    element = where(phase < size, phase, period - phase - (mode == REFLECT).to(INT64))
    return where(mode == CONSTANT, -1, where(mode == NEAREST, clamp(place, 0, size - 1), element))


def _stage(
    target: Target,
    config: Config,
    arguments: Arguments,
    along: Along,
    starts: list[Expr],
    extents: list[Expr],
) -> None:
    """Copy a box and its halo to scratch memory, in the type that is computed in."""
    corner = [start - before for start, before in zip(starts, along("before"), strict=True)]
    padded = [n + b + a for n, b, a in zip(extents, along("before"), along("after"), strict=True)]
    sizes, modes, strides = map(along, ("x_size", "mode", "x_stride"))
    step = constant(1) if config.has_dense_rows[0] else strides[-1]
    first, stop = (clamp(n - corner[-1], 0, padded[-1]) for n in (0, sizes[-1]))
    borders = _border_offsets(arguments, along, corner[-1], first, stop, padded[-1])
    cval = Parameter("cval", config.computed).read(arguments)
    with each_place(padded[:-1]) as place:
        row, elements = (
            arguments.room("staged", config.computed) + offset_of(place, along("pitch")),
            [],
        )
        for start, offset, size, mode in zip(corner, place, sizes, modes, strict=False):
            element = Variable(start + offset)
            with when((element.get() < 0) | (element.get() >= size), likely=False):
                element.set(_beyond(element.get(), size, mode))
            elements.append(element.get())
        source = arguments.buffer(0, config.x_type) + offset_of(elements, strides)
        is_constant = as_expr(False)
        for each in elements:
            is_constant |= each < 0
        with (
            when(is_constant, likely=False),
            loop(0, padded[-1], lanes := _lanes(target, config)) as n,
        ):
            (row + n).store(cval.spread(lanes))
        with when(~is_constant):
            _copy(row + first, source + (corner[-1] + first) * step, step, stop - first, lanes)
            with loop(0, padded[-1] - (stop - first)) as n:
                index = borders[n]
                value = source[maximum(index, 0) * step].to(config.computed)
                row[where(n < first, n, n + stop - first)] = where(index < 0, cval, value)


def _lanes(target: Target, config: Config) -> int:
    return target.vector_bits // config.computed.bits


def _border_offsets(
    arguments: Arguments, along: Along, corner: Expr, first: Expr, stop: Expr, width: Expr
) -> Pointer:
    """For each place of a row that lies outside the array, its element. All rows share them."""
    table, channels = arguments.room("borders", INT64), along("channels")[-1]
    before, pixels = along("before")[-1], along("x_size")[-1] // channels
    with loop(0, width - (stop - first)) as n:
        place = corner + where(n < first, n, n + stop - first) + before  # It is not negative.
        pixel = _beyond(place // channels - before // channels, pixels, along("mode")[-1])
        table[n] = where(pixel < 0, -1, pixel * channels + place % channels)
    return table


def _copy(destination: Pointer, source: Pointer, step: Expr, count: Expr, lanes: int) -> None:
    """The last vector overlaps the one before it, so nothing past the row is read."""
    is_long = count >= lanes if step.known == 1 else as_expr(False)
    with when(is_long), loop(0, count, lanes) as start:
        n = minimum(start, count - lanes)
        (destination + n).store((source + n).load(lanes).to(destination.element_type))
    with when(~is_long), loop(0, count) as n:
        destination[n] = source[n * step].to(destination.element_type)
