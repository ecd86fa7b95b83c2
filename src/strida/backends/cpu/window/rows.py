"""Small windows along contiguous rows, folded in registers.

A block of results first folds its windows' rows with whole-vector loads. Shuffles of those few
registers then supply the taps along w.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from strida.backends.cpu.vectors import Lanes
from strida.backends.cpu.window.fold import Fold, Problem, Schedule, split_run
from strida.backends.cpu.window.nest import Nest, Six
from strida.backends.cpu.window.packing import Packing, dense_spots, pixels_for_whole_vectors
from strida.backends.cpu.window.tiles import Box, power_of_two_from
from strida.backends.cpu.window.views import Spot
from strida.core.window import Windows, ceil_div
from strida.kernel.control import loop, otherwise, when
from strida.kernel.types import Type
from strida.kernel.values import Value
from strida.kernel.window.reducer import Reducer, State, take_lanes

WIDEST_WINDOW = 16
VECTORS_PER_BLOCK = 4
MOST_VECTORS_UNDER_A_WINDOW = 8
# A row that fits in one of these numbers of vectors is a single block, whose masks are worked
# out once. Each is a kernel of its own, so there are few.
SHORT_ROWS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Rows(Schedule):
    packing: Packing
    lanes: int
    pixels: int  # The results in one block.
    is_one_block: bool

    @classmethod
    def choose(cls, problem: Problem) -> "Rows | None":
        nest, lanes = problem.nest, problem.lanes
        packing, w = Packing.of(nest, lanes), nest.windows.w
        if packing is None or not 0 < (nest.forms.w.window or 0) <= WIDEST_WINDOW:
            return None
        if packing.lanes_of(w.extent) > MOST_VECTORS_UNDER_A_WINDOW * lanes:
            return None
        needed = _lanes_under(packing, w, w.outputs)
        if needed <= SHORT_ROWS[-1] * lanes // max(len(problem.reducer.fields), 1):
            room = max(power_of_two_from(needed), lanes // 2)
            pixels = (room - packing.lanes_of(w.extent)) // (w.stride * packing.pitch) + 1
            return cls(packing, min(lanes, room), pixels, is_one_block=True)
        vectors = max(VECTORS_PER_BLOCK // w.stride, 1)
        pixels = pixels_for_whole_vectors(1, packing.channels, lanes, vectors)
        return cls(packing, lanes, pixels, is_one_block=False)

    def steps(self, nest: Nest) -> list[int]:
        return self.packing.steps(nest)

    def grain(self, nest: Nest) -> Six[int]:
        return Six(1, 1, 1, 1, self.pixels, nest.inputs.c)

    def emit(self, fold: Fold, box: Box) -> None:
        w = fold.space.axes.w
        with box.each_row() as row:
            if self.is_one_block:
                self._block(fold, row, w.outputs)
                return
            with loop(box.start.w, box.stop.w, self.pixels) as first:
                start, block = w.start(first), row._replace(w=first)
                room = self.packing.lanes_of(w.size - start)
                fits = (start >= 0) & (room >= self._vectors(fold) * self.lanes)
                with when(fits & (first + self.pixels <= box.stop.w)):
                    self._block(fold, block, None)
                with otherwise():
                    self._block(fold, block, box.stop.w)

    def _vectors(self, fold: Fold) -> int:
        w = fold.space.axes.w
        cells = (self.pixels - 1) * w.stride.known + w.extent.known
        return ceil_div(self.packing.lanes_of(cells), self.lanes)

    def _block(self, fold: Fold, block: Six[Value], stop: Value | None) -> None:
        """`stop` is None for a block that is complete, and whose loads all lie in the row."""
        w = fold.space.axes.w
        columns = self._columns(fold, block, at_edge=stop is not None)
        taps = _Taps(fold.reducer, columns, self.lanes, w.form.dilation * self.packing.pitch)
        for spot in dense_spots(block, self.pixels, self.packing.channels, self.lanes, stop):
            starts = self.packing.source_lanes(spot, w.stride.known)
            used = self.pixels * self.packing.channels - spot.skip
            starts[used:] = [None] * len(starts[used:])
            fold.deliver(spot, taps.fold(starts, w.window.known, w.stride.known))

    def _columns(self, fold: Fold, block: Six[Value], at_edge: bool) -> list[State]:
        """The block's input cells, folded along d and h. Padding is the reducer's identity."""
        w, packing = fold.space.axes.w, self.packing
        start = w.start(block.w)
        spots = []
        for skip in range(0, self._vectors(fold) * self.lanes, self.lanes):
            first, stop = -start * packing.pitch - skip, packing.lanes_of(w.size - start) - skip
            lanes = Lanes(self.lanes, first if w.form.clipped else 0, stop)
            pixels = tuple((skip + lane) // packing.pitch for lane in range(self.lanes))
            spot = Spot(block._replace(w=start), Lanes(self.lanes), skip + packing.origin, pixels)
            spots.append(spot._replace(lanes=lanes) if at_edge else spot)
        states = fold.columns(fold.row_taps(block), spots)
        return [self._placed(fold, *pair) for pair in zip(spots, states, strict=True)]

    def _placed(self, fold: Fold, spot: Spot, state: State) -> State:
        def along_w(type: Type) -> Value:
            start = (spot.position.w * fold.space.weights.w).to(type)
            return fold.space.lane_indices(spot.pixels, type) + start

        state = fold.reducer.moved(state, along_w)
        if not fold.space.axes.w.form.clipped:
            return state  # Lanes past the row's end feed only results that are not stored.
        return fold.reducer.only(spot.lanes.mask(fold.target), state)


def _lanes_under(packing: Packing, w: Windows, results: int) -> int:
    return packing.lanes_of((results - 1) * w.stride + w.extent)


class _Taps:
    """Folds runs of taps that lie `gap` lanes apart in some registers.

    Where windows overlap much, a run is made of two shorter ones that its neighbours share, so
    13 taps take four steps and not twelve.
    """

    def __init__(self, reducer: Reducer, columns: list[State], lanes: int, gap: int) -> None:
        self.reducer, self.columns, self.lanes, self.gap = reducer, columns, lanes, gap
        self._runs = functools.cache(self._runs_in_vector)

    def fold(self, starts: Sequence[int | None], taps: int, stride: int = 1) -> State:
        pieces = 2 if taps >= 4 * stride else taps
        return self.reducer.fold(
            self._pick([n if n is None else n + first * self.gap for n in starts], length)
            for first, length in split_run(taps, pieces, self.reducer.idempotent)
        )

    def _pick(self, starts: Sequence[int | None], length: int) -> State:
        wanted = sorted({start // self.lanes for start in starts if start is not None})
        vectors = [self._runs(vector, length) for vector in wanted]
        lanes = [
            n if n is None else wanted.index(n // self.lanes) * self.lanes + n % self.lanes
            for n in starts
        ]
        return take_lanes(vectors, lanes)

    def _runs_in_vector(self, vector: int, length: int) -> State:
        """The run of this length that starts in each lane."""
        if length == 1:
            return self.columns[vector]
        limit = len(self.columns) * self.lanes - (length - 1) * self.gap
        starts = range(vector * self.lanes, (vector + 1) * self.lanes)
        return self.fold([start if start < limit else None for start in starts], length)
