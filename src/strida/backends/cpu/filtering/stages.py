"""The schedule of extremes and linear filters: a few stages, each of which reduces a list of taps.

A stage reads boxes in scratch memory, called planes, and writes another, so the passes of a
separable filter stay in the cache. A run of taps is covered with partial results that earlier
stages have made, which costs the logarithm or the root of its length.

The stages are a table that the kernel reads, so one kernel serves all windows.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from strida.backends.cpu.filtering.grid import Grid
from strida.backends.cpu.filtering.tiles import Tile, each_place, offset_of, truncated
from strida.core.dtypes import Array
from strida.core.spec import Shape
from strida.kernel.lang.control import loop, otherwise, when
from strida.kernel.lang.memory import Pointer, Variable
from strida.kernel.lang.types import ADDRESS, INT64, Type
from strida.kernel.lang.values import Expr, maximum, minimum, multiply_add, where
from strida.ops.filtering import Filtering, Window

MOST_PLAIN_TAPS = 24  # A footprint with more is split into runs.
LONGEST_PLAIN_RUN, RADIX = 8, 4
# A stage that reads more rows goes down narrow strips of a copy, which stay in the first cache.
MOST_ROWS_AT_ONCE = 12
# A stage's record in the table. Its halo along each axis follows, and then its taps.
LENGTH, TAPS, PLANE, DIVISOR, STRIP, HALOS = range(6)
TAP_FIELDS = 3  # Its offset in scratch memory, its offset in the array, and its weight.


class Stage(NamedTuple):
    """Plane 0 is the tile, and stage n writes plane n + 1."""

    planes: Sequence[int]  # For each tap.
    places: Array  # For each tap, its offset along each axis.
    halo: Array  # By how much its box is larger than the tile's.
    weights: Sequence[float] | None = None
    divisor: int = 0  # It is not zero in the stage that ends a pass.

    @property
    def is_tall(self) -> bool:
        return len(np.unique(self.places[:, :-1], axis=0)) > MOST_ROWS_AT_ONCE


class _Planner:
    def __init__(self, grid: Grid, filtering: Filtering) -> None:
        self.grid, self.filtering, self.stages = grid, filtering, list[Stage]()
        self.halos = [np.array([axis.halo for axis in grid.axes])]
        for window in filtering.windows:
            self._add_pass(window, len(self.stages))

    def _add(self, taps: Sequence[tuple[int, Array]], reach: Array, source: int) -> int:
        """A stage whose results each reach so much further into the source. Gives its plane."""
        planes, places = zip(*taps, strict=True)
        self.halos.append(self.halos[source] - reach)
        self.stages.append(Stage(planes, np.array(places), self.halos[-1]))
        return len(self.stages)

    def _add_pass(self, window: Window, source: int) -> None:
        places = self.grid.places(window)
        units = np.diag([axis.channels for axis in self.grid.axes])
        reach = (np.array(self.grid.shape_of(window)) - 1) @ units
        taps = [(source, place) for place in places]
        is_line = window.footprint is None and np.count_nonzero(reach) == 1
        if window.weights is None and len(taps) > (
            LONGEST_PLAIN_RUN if is_line else MOST_PLAIN_TAPS
        ):
            unit = units[np.flatnonzero(reach)[-1]]
            if self.filtering.selects:
                taps = self._as_overlapping_runs(places, unit, source, RADIX if is_line else 2)
            elif is_line:
                taps = self._as_blocks(len(taps), unit, source)
        self._add(taps, reach, source)
        divisor = window.taps if self.filtering.reducer == "mean" else 1
        self.stages[-1] = self.stages[-1]._replace(weights=window.weights, divisor=divisor)

    def _as_overlapping_runs(
        self, places: Array, unit: Array, source: int, radix: int
    ) -> list[tuple[int, Array]]:
        """An extreme may see an element twice, so a few runs of a power of the radix cover any."""
        planes, taps, present = {1: source}, [], set(map(tuple, places.tolist()))
        for place in places:
            if tuple((place - unit).tolist()) in present:
                continue
            length = next(
                n
                for n in range(len(places) + 1)
                if tuple((place + n * unit).tolist()) not in present
            )
            while (longest := max(planes)) * radix < length:
                parts = [(planes[longest], n * longest * unit) for n in range(radix)]
                planes[longest * radix] = self._add(parts, (longest * radix - 1) * unit, source)
            part = max(n for n in planes if n <= length)
            starts = {min(start, length - part) for start in range(0, length, part)}
            taps += [(planes[part], place + start * unit) for start in sorted(starts)]
        return taps

    def _as_blocks(self, length: int, unit: Array, source: int) -> list[tuple[int, Array]]:
        """A sum of blocks. Unlike a running sum, it carries no NaN or rounding error along."""
        block = math.isqrt(length)
        plane = self._add([(source, n * unit) for n in range(block)], (block - 1) * unit, source)
        whole = length // block * block
        rest = [(source, n * unit) for n in range(whole, length)]
        return [(plane, n * unit) for n in range(0, whole, block)] + rest


def stages_of(grid: Grid, filtering: Filtering) -> list[Stage]:
    return _Planner(grid, filtering).stages


def can_read_in_place(stages: Sequence[Stage]) -> bool:
    first, *others = stages
    return not first.is_tall and all(0 not in x.planes for x in others)


def slots_of(stages: Sequence[Stage]) -> list[int]:
    """For each plane, where in scratch memory it lies. One that is read no more is written over."""
    slots = [0]
    for n in range(len(stages) - 1):
        needed = {slots[plane] for stage in stages[n:] for plane in stage.planes if plane <= n}
        slots.append(min(set(range(n + 2)) - needed))
    return slots


def table_of(
    stages: Sequence[Stage], grid: Grid, pitches: Shape, plane_size: int, block: int, computed: Type
) -> list[int]:
    table: list[int] = []
    slots, strides = [*slots_of(stages), 0], [axis.x_stride for axis in grid.axes]
    for number, stage in enumerate(stages, 1):
        taps = np.zeros((len(stage.planes), TAP_FIELDS), np.int64)
        taps[:, 0] = stage.places @ pitches + np.take(slots, stage.planes) * plane_size
        taps[:, 1] = stage.places @ strides
        if stage.weights is not None:
            taps[:, 2] = np.array(stage.weights, f"float{computed.bits}").view(
                f"int{computed.bits}"
            )
        record = [
            len(taps),
            slots[number] * plane_size,
            stage.divisor,
            block if stage.is_tall else plane_size,
        ]
        record += [*stage.halo.tolist(), *taps.ravel().tolist()]
        table += [len(record) + 1, *record]
    return table


@dataclass(frozen=True)
class Stages:
    reducer: str
    is_weighted: bool
    lanes: int
    vectors: int  # That are reduced side by side.
    capacity: int  # Of the table.

    @property
    def block(self) -> int:
        return self.lanes * self.vectors

    def grain(self, rank: int) -> Shape:
        return (*[1] * (rank - 1), self.block)

    def emit(self, tile: Tile) -> None:
        table, start = tile.arguments.table("stages", self.capacity), Variable(0)
        count = tile.arguments.size("stages")
        with loop(0, count) as number:
            record = table + start.get()
            self._stage(tile, record, number == 0, number == count - 1)
            start.set(start.get() + record[LENGTH])

    def _stage(self, tile: Tile, record: Pointer, is_first: Expr, is_last: Expr) -> None:
        scratch, rank = tile.arguments.room("staged", tile.config.computed), tile.config.rank
        address = where(is_first, tile.source.address.to(INT64), scratch.address.to(INT64))
        source = Pointer(address.to(ADDRESS), scratch.element_type)
        pitches = [
            where(is_first, *pair) for pair in zip(tile.source_pitches, tile.pitches, strict=True)
        ]
        taps, count, divisor = record + (HALOS + rank), record[TAPS], record[DIVISOR]
        offsets, plane = taps + (is_first & tile.is_in_place).to(INT64), scratch + record[PLANE]
        *outer, rows, width = (extent + record[HALOS + n] for n, extent in enumerate(tile.extents))
        strip = record[STRIP]
        with each_place(outer) as slab, loop(0, width, strip) as left, loop(0, rows) as row:
            with loop(left, minimum(left + strip, width), self.block) as column:
                # In place, the last block must not read past the halo.
                is_past = is_first & tile.is_in_place & (column + self.block > width)
                place = [*slab, row, where(is_past, width - self.block, column)]
                totals = self._reduced(source + offset_of(place, pitches), offsets, taps + 2, count)
                if self.reducer == "mean":
                    totals = _replaced_if(
                        divisor > 1, totals, lambda x: x / divisor.to(x.type.vector(1))
                    )
                with when(is_last):
                    tile.put(place, totals)
                with otherwise():
                    if scratch.element_type.is_float and not tile.config.y_type.is_float:
                        stored = tile.config.y_type
                        totals = _replaced_if(
                            divisor > 0, totals, lambda x: truncated(x, stored).to(x.type)
                        )
                    for n, total in enumerate(totals):
                        (plane + offset_of(place, tile.pitches) + n * self.lanes).store(total)

    def _reduced(
        self, corner: Pointer, offsets: Pointer, weights: Pointer, count: Expr
    ) -> list[Expr]:
        def tap(number: Expr | int, totals: Sequence[Expr | None]) -> list[Expr]:
            first, kind = corner + offsets[number * TAP_FIELDS], corner.element_type
            weight = None
            if self.is_weighted:  # Both processors are little-endian.
                weight = (weights + number * TAP_FIELDS).to(kind).load().spread(self.lanes)
            values = ((first + n * self.lanes).load(self.lanes) for n in range(self.vectors))
            return list(map(functools.partial(self._combined, weight), totals, values))

        totals = list(map(Variable, tap(0, [None] * self.vectors)))
        with loop(1, count) as number:
            for total, value in zip(totals, tap(number, [x.get() for x in totals]), strict=True):
                total.set(value)
        return [total.get() for total in totals]

    def _combined(self, weight: Expr | None, total: Expr | None, value: Expr) -> Expr:
        if self.reducer == "sum" and weight is not None:
            return value * weight if total is None else multiply_add(value, weight, total)
        value = value if weight is None else value + weight
        if total is None:
            return value
        return {"max": maximum, "min": minimum, "mean": Expr.__add__}[self.reducer](total, value)


def _replaced_if(
    condition: Expr, values: Sequence[Expr], change: Callable[[Expr], Expr]
) -> list[Expr]:
    """A branch, since the change is slow and most stages go without it."""
    variables = list(map(Variable, values))
    with when(condition):
        for variable, value in zip(variables, values, strict=True):
            variable.set(change(value))
    return [variable.get() for variable in variables]
