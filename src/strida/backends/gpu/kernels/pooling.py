"""The forward pooling kernel, which also writes the notes that the backward kernel reads.

With channels innermost, a thread has a few channels of one window. Otherwise it has a few windows
of one row, whose cells it loads as one vector. A large window gets a whole team of threads.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from strida.backends.gpu.codegen.calling import GpuArguments, launch_of
from strida.backends.gpu.kernels.streams import (
    Stream,
    StreamConfig,
    joined,
    lane_of,
    lanes_for,
    own_index,
)
from strida.backends.gpu.kernels.teams import WARP, Team, TeamConfig
from strida.backends.gpu.kernels.windows import POOLED, Grid, Space, largest_index
from strida.core.dtypes import DType
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import TRUE, Expr, minimum
from strida.kernel.lib.axes import Position
from strida.kernel.lib.evaluation import Evaluation
from strida.kernel.lib.window.axis import LONGEST_LISTED_WINDOW, Taps, nearest
from strida.kernel.lib.window.choice import reducer_for
from strida.kernel.lib.window.gradients import Gradient
from strida.kernel.lib.window.nest import Nest, Six
from strida.kernel.lib.window.parameters import parameter_sizes
from strida.kernel.lib.window.reducer import Reducer, State, StateVariable
from strida.ops.computation import Computation, Fused, as_fused
from strida.ops.pooling.attributes import Pooling

MOST_UNROLLED_TAPS = 27


class Ends(NamedTuple):
    """What happens to cells as they are loaded, and to results before they are stored."""

    before: Computation | None = None
    after: Computation | None = None
    noting: Gradient | None = None  # The arrays are then x, dy and the notes.
    skips_value: bool = False  # Only the indices are stored.


class Config(NamedTuple):
    reducer: Reducer
    ends: Ends
    grid: Grid
    streams: tuple[StreamConfig, ...]
    team: TeamConfig
    is_row_major: bool
    row_padding: int | None  # Before a row, where a thread has several windows of it.


def plan(
    inputs: Sequence[Strided], outputs: Sequence[Strided], attributes: Pooling | Fused
) -> list[Launch]:
    pooling, before, after = fused = as_fused(attributes)
    x, dtype = inputs[0], fused.loaded_dtype(inputs[0].dtype)
    reducer = reducer_for(pooling, pooling.geometry(x.shape), dtype)
    return [folding([*inputs, *outputs], pooling, reducer, Ends(before, after))]


def folding(arrays: Sequence[Strided], pooling: Pooling, reducer: Reducer, ends: Ends) -> Launch:
    x, loaded = arrays[0], len(ends.before.inputs) if ends.before else 1
    ranked = [array.with_rank(len(x.shape)) for array in arrays]
    nest = Nest.of(pooling.geometry(x.shape), ranked, pooling.tags)
    team = _team(nest)
    cells, lanes = (1, 1) if team.size > 1 else _lanes(nest, x.dtype)
    grid = Grid(nest.forms, lanes)
    streams = tuple(
        grid.stream(Type.of(array.dtype), strides, cells if n < loaded else lanes)
        for n, (array, strides) in enumerate(zip(arrays, nest.strides, strict=True))
    )
    row_padding = nest.windows.w.before if cells > 1 and grid.lane_axis == "w" else None
    config = Config(reducer, ends, grid, streams, team, nest.is_row_major, row_padding)
    sizes = grid.sizes(nest, nest.outputs)
    dtype = Fused(pooling, ends.before, ends.after).loaded_dtype(x.dtype)
    threads, parameters = sizes["threads"] * team.size, parameter_sizes(pooling, dtype)
    return launch_of(generate, config, sizes, threads, arrays, largest_index(nest), parameters)


def _team(nest: Nest) -> TeamConfig:
    if nest.volume < WARP:
        return TeamConfig()
    # Neighbouring windows that lie close together are read well by a thread each.
    is_close = nest.inputs.c > 1 or (nest.outputs.w > 1 and nest.windows.w.stride <= 4)
    return TeamConfig.of(math.prod(nest.outputs), nest.volume, is_spread=is_close)


def _lanes(nest: Nest, dtype: DType) -> tuple[int, int]:
    """How many cells a thread loads at once, and how many results it has."""
    if nest.inputs.c > 1:
        return (lanes := lanes_for(nest.inputs.c, dtype.itemsize)), lanes
    w, config = nest.windows.w, nest.forms.w
    is_listed = config.kind == "sliding" and 0 < (config.window or 0) <= LONGEST_LISTED_WINDOW
    if not is_listed or w.dilation > 1 or w.outputs * w.stride > w.size or nest.volume >= 2**31:
        return 1, 1
    cells = lanes_for(w.outputs * w.stride, dtype.itemsize)
    return (cells, cells // w.stride) if cells % w.stride == 0 else (1, 1)


def generate(target: Any, config: Config, arguments: Any, block: Expr) -> None:
    _Kernel(config, arguments).emit(block)


class _Kernel:
    def __init__(self, config: Config, arguments: GpuArguments) -> None:
        self.config, self.reducer, self.arguments = (
            config,
            config.reducer.bound(arguments),
            arguments,
        )
        self.space, self.lanes = Space(arguments, config.grid), config.grid.lanes
        streams, before = self.space.streams(config.streams), config.ends.before
        loaded = len(before.inputs) if before else 1
        self.sources, self.others = streams[:loaded], streams[loaded:]

    def emit(self, block: Expr) -> None:
        if self.config.team.size == 1:
            output = self.space.first_cell(own_index(self.arguments, block))
            self._store(output, self._fold(POOLED, output))
            return
        team, count = Team(self.config.team, block), self.arguments.size("threads")
        output = self.space.first_cell(minimum(team.number, count - 1))
        state = team.combined(self._fold_share(team, output), self.reducer.combine)
        with when((team.number < count) & (team.member == 0)):
            self._store(output, state)

    def _load(self, cell: Six[Expr], load: Callable[[Stream, Position], Expr]) -> Expr:
        position, before = self.space.position(cell), self.config.ends.before
        if before is None:
            return load(self.sources[0], position)

        def fetch(number: int) -> Expr | None:
            return load(self.sources[number], position) if number < len(self.sources) else None

        return Evaluation(before, fetch).stored(before.outputs[0])

    def _lifted(self, cell: Six[Expr]) -> State:
        cells = self._load(cell, Stream.load).spread(self.lanes)
        return self.reducer.lift(cells, self.space.index(cell))

    def _fold(self, names: Sequence[str], cell: Six[Expr]) -> State:
        """Along these axes, `cell` still has the window's coordinates."""
        if not names:
            return self._lifted(cell)
        name, *rest = names
        if name == "w" and self.config.row_padding is not None:
            return self._fold_row(cell, self.config.row_padding)
        taps: Taps = getattr(self.space.axes, name).taps(getattr(cell, name))
        within = math.prod(getattr(self.config.grid.axes, axis).window or 1 for axis in names)
        if taps.listed and within <= MOST_UNROLLED_TAPS:
            states = [self._fold(rest, cell._replace(**{name: tap.cell})) for tap in taps.listed]
            return self._combined(states, [tap.is_real for tap in taps.listed])
        state = StateVariable(self.reducer.empty(self.lanes))
        with loop(0, taps.length) as tap:
            further = self._fold(rest, cell._replace(**{name: taps.first + tap * taps.step}))
            state.set(self.reducer.combine(state.get(), further))
        return state.get()

    def _combined(self, states: list[State], are_real: list[Expr]) -> State:
        """A tap in the padding has repeated a real one."""
        if self.reducer.idempotent:
            return self.reducer.fold(states, in_order=self.config.is_row_major)
        return self.reducer.fold(map(self.reducer.only, are_real, states))

    def _fold_row(self, cell: Six[Expr], padding: int) -> State:
        """The cells that these windows stride over come in one load, and their margins singly."""
        axis, (_, window, stride, *_) = self.space.axes.w, self.config.grid.axes.w
        assert window is not None and stride is not None
        start, count = cell.w * stride, self.lanes * stride
        middle, taps = self._load(cell._replace(w=start), Stream.load), {}
        for offset in range(-padding, count - stride + window - padding):
            if 0 <= offset < count:
                taps[offset] = lane_of(middle, offset), start + offset, TRUE
            else:
                w, is_real = nearest(start + offset, 0, axis.size - 1)
                taps[offset] = self._load(cell._replace(w=w), Stream.load_one), w, is_real
        states, are_real = [], []
        for tap in range(window):
            lanes = [taps[lane * stride + tap - padding] for lane in range(self.lanes)]
            cells, w, is_real = map(joined, zip(*lanes, strict=True))
            states.append(self.reducer.lift(cells, self.space.index(cell._replace(w=w))))
            are_real.append(is_real)
        return self._combined(states, are_real)

    def _fold_share(self, team: Team, output: Six[Expr]) -> State:
        """Every n-th tap of the window, for a team of n."""
        d, h, w = (getattr(self.space.axes, name).taps(getattr(output, name)) for name in POOLED)
        state = StateVariable(self.reducer.empty(1))
        with loop(team.member, d.length * h.length * w.length, team.size) as tap:
            row = tap // w.length
            turns = zip(
                POOLED, (d, h, w), (row // h.length, row % h.length, tap % w.length), strict=True
            )
            cell = output._replace(**{name: t.first + n * t.step for name, t, n in turns})
            state.set(self.reducer.combine(state.get(), self._lifted(cell)))
        return state.get()

    def _store(self, output: Six[Expr], state: State) -> None:
        further = (0,) if self.config.row_padding is None else range(self.lanes)
        results = self.reducer.finish(state, self.space.counts(output, further))
        position, (_, after, noting, skips_value) = self.space.position(output), self.config.ends
        if noting:
            results = noting.note(results, self.others[0].load(position).to(noting.total))
        elif after:
            results = self._after(after, position, results[0])
        results = results[skips_value:]
        for stream, value in zip(self.others[-len(results) :], results, strict=True):
            stream.store(position, value)

    def _after(self, after: Computation, position: Position, result: Expr) -> State:
        def fetch(number: int) -> Expr | None:
            if number == 0:
                return result.to(Type.of(after.inputs[0]))
            return self.others[number - 1].load(position) if number < len(after.inputs) else None

        return tuple(map(Evaluation(after, fetch).stored, after.outputs))
