"""The schedule of ranks in small windows, which uses sorting networks in registers."""

import functools
import operator
from dataclasses import dataclass

from strida.backends.cpu.filtering.tiles import Tile, each_place, offset_of
from strida.core.spec import Shape
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.values import Expr, is_nan, where
from strida.kernel.lib.window import sorting


@dataclass(frozen=True)
class Network:
    lines: tuple[
        tuple[Shape, ...], ...
    ]  # The taps' places, for each place along the second last axis.
    rank: int
    lanes: int
    group: int  # Rows of results that are made together, and share their sorted lines.

    def grain(self, rank: int) -> Shape:
        return (*[1] * (rank - 2), self.group, self.lanes)

    def emit(self, tile: Tile) -> None:
        *outer, rows, width = tile.extents
        with each_place(outer) as slab, loop(0, rows, self.group) as top:
            with loop(0, width, self.lanes) as column:
                corner = tile.source + offset_of([*slab, top, column], tile.source_pitches)

                @functools.cache
                def load(*place: int) -> Expr:
                    line = corner + offset_of(place[:-1], tile.source_pitches)
                    return (line + place[-1]).load(self.lanes)

                for n in range(self.group):
                    lines = [[load(*p[:-2], p[-2] + n, p[-1]) for p in line] for line in self.lines]
                    # Two neighbours share all but one line, which `ranked` wants last.
                    result = self._ranked(lines if n % 2 else lines[1:] + lines[:1])
                    with when(top + n < rows, likely=True):
                        tile.put([*slab, top + n, column], [result])

    def _ranked(self, lines: list[list[Expr]]) -> Expr:
        result = sorting.ranked(lines, self.rank)
        if not result.type.is_float:
            return result
        by_line = (functools.reduce(operator.or_, map(is_nan, line)) for line in lines)
        return where(functools.reduce(operator.or_, by_line), float("nan"), result)
