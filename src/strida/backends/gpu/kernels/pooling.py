"""The forward pooling kernel, which also writes the saved states that the backward kernel reads.

With channels innermost, a thread has a few channels of one window. Otherwise it has a few windows
of one row, whose elements it loads as one vector. A large window gets a whole team of threads.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from strida.backends.gpu.codegen.calling import GpuArguments, launch_of
from strida.backends.gpu.kernels.accessors import (
    Accessor,
    AccessorConfig,
    joined,
    lane_of,
    lanes_for,
    own_index,
)
from strida.backends.gpu.kernels.teams import WARP, Team, TeamConfig
from strida.backends.gpu.kernels.windows import POOLED, Grid, ThreadSpace, largest_index
from strida.backends.gpu.target import GpuTarget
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
from strida.kernel.lib.window.nest import Six, WindowNest
from strida.kernel.lib.window.parameters import parameter_sizes
from strida.kernel.lib.window.reducer import Reducer, State, StateVariable
from strida.ops.computation import Computation, Fused, as_fused
from strida.ops.pooling.attributes import Pooling

MOST_UNROLLED_TAPS = 27


class Ends(NamedTuple):
    """The kernel's prologue and epilogue: what happens after each load and before each store."""

    before: Computation | None = None
    after: Computation | None = None
    saving: Gradient | None = None  # The arrays are then x, dy and the saved states.
    skips_value: bool = False  # Only the indices are stored.


class Config(NamedTuple):
    reducer: Reducer
    ends: Ends
    grid: Grid
    accessors: tuple[AccessorConfig, ...]
    team: TeamConfig
    is_row_major: bool
    row_padding: int | None  # Before a row, where a thread has several windows of it.


def plan(
    target: GpuTarget,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: Pooling | Fused[Pooling],
) -> list[Launch]:
    pooling, before, after = fused = as_fused(attributes)
    x, dtype = inputs[0], fused.loaded_dtype(inputs[0].dtype)
    reducer = reducer_for(pooling, pooling.geometry(x.shape), dtype)
    return [forward_launch(target, [*inputs, *outputs], pooling, reducer, Ends(before, after))]


def forward_launch(
    target: GpuTarget, arrays: Sequence[Strided], pooling: Pooling, reducer: Reducer, ends: Ends
) -> Launch:
    x, loaded = arrays[0], len(ends.before.inputs) if ends.before else 1
    ranked = [array.with_rank(len(x.shape)) for array in arrays]
    nest = WindowNest.of(pooling.geometry(x.shape), ranked, pooling.local_argmax)
    team = _team(target, nest)
    elements, lanes = (1, 1) if team.size > 1 else _lanes(nest, x.dtype)
    grid = Grid(nest.configs, lanes)
    accessors = tuple(
        grid.accessor(Type.of(array.dtype), strides, elements if n < loaded else lanes)
        for n, (array, strides) in enumerate(zip(arrays, nest.strides, strict=True))
    )
    row_padding = nest.windows.w.before if elements > 1 and grid.lane_axis == "w" else None
    config = Config(reducer, ends, grid, accessors, team, nest.is_row_major, row_padding)
    sizes = grid.sizes(nest, nest.outputs)
    dtype = Fused(pooling, ends.before, ends.after).loaded_dtype(x.dtype)
    threads, parameters = sizes["threads"] * team.size, parameter_sizes(pooling, dtype)
    return launch_of(generate, config, sizes, threads, arrays, largest_index(nest), parameters)


def _team(target: GpuTarget, nest: WindowNest) -> TeamConfig:
    if nest.volume < WARP:
        return TeamConfig()
    # Neighbouring windows that lie close together are read well by a thread each.
    is_close = nest.inputs.c > 1 or (nest.outputs.w > 1 and nest.windows.w.stride <= 4)
    return TeamConfig.of(target, math.prod(nest.outputs), nest.volume, is_spread=is_close)


def _lanes(nest: WindowNest, dtype: DType) -> tuple[int, int]:
    """How many elements a thread loads at once, and how many results it has."""
    if nest.inputs.c > 1:
        return (lanes := lanes_for(nest.inputs.c, dtype.itemsize)), lanes
    w, config = nest.windows.w, nest.configs.w
    is_listed = config.kind == "sliding" and 0 < (config.window or 0) <= LONGEST_LISTED_WINDOW
    if not is_listed or w.dilation > 1 or w.outputs * w.stride > w.size or nest.volume >= 2**31:
        return 1, 1
    elements = lanes_for(w.outputs * w.stride, dtype.itemsize)
    return (elements, elements // w.stride) if elements % w.stride == 0 else (1, 1)


def generate(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    _ForwardKernel(config, arguments).emit(block)


class _ForwardKernel:
    def __init__(self, config: Config, arguments: GpuArguments) -> None:
        self.config, self.reducer, self.arguments = (
            config,
            config.reducer.bound(arguments),
            arguments,
        )
        self.space, self.lanes = ThreadSpace(arguments, config.grid), config.grid.lanes
        accessors, before = self.space.accessors(config.accessors), config.ends.before
        loaded = len(before.inputs) if before else 1
        self.sources, self.others = accessors[:loaded], accessors[loaded:]

    def emit(self, block: Expr) -> None:
        if self.config.team.size == 1:
            output = self.space.first_element(own_index(self.arguments, block))
            self._store(output, self._reduce(POOLED, output))
            return
        team, count = Team(self.config.team, block), self.arguments.size("threads")
        output = self.space.first_element(minimum(team.number, count - 1))
        state = team.combined(self._reduce_share(team, output), self.reducer.combine)
        with when((team.number < count) & (team.member == 0)):
            self._store(output, state)

    def _load(self, element: Six[Expr], load: Callable[[Accessor, Position], Expr]) -> Expr:
        position, before = self.space.position(element), self.config.ends.before
        if before is None:
            return load(self.sources[0], position)

        def fetch(number: int) -> Expr | None:
            return load(self.sources[number], position) if number < len(self.sources) else None

        return Evaluation(before, fetch).stored(before.outputs[0])

    def _lifted(self, element: Six[Expr]) -> State:
        elements = self._load(element, Accessor.load).spread(self.lanes)
        return self.reducer.lift(elements, self.space.index(element))

    def _reduce(self, names: Sequence[str], element: Six[Expr]) -> State:
        """Reduce over the axes in `names`. Along those, `element` has the window's coordinates."""
        if not names:
            return self._lifted(element)
        name, *rest = names
        if name == "w" and self.config.row_padding is not None:
            return self._reduce_row(element, self.config.row_padding)
        taps: Taps = getattr(self.space.axes, name).taps(getattr(element, name))
        within = math.prod(getattr(self.config.grid.axes, axis).window or 1 for axis in names)
        if taps.listed and within <= MOST_UNROLLED_TAPS:
            states = [
                self._reduce(rest, element._replace(**{name: tap.element})) for tap in taps.listed
            ]
            return self._combined(states, [tap.is_real for tap in taps.listed])
        state = StateVariable(self.reducer.empty(self.lanes))
        with loop(0, taps.length) as tap:
            further = self._reduce(rest, element._replace(**{name: taps.first + tap * taps.step}))
            state.set(self.reducer.combine(state.get(), further))
        return state.get()

    def _combined(self, states: list[State], are_real: list[Expr]) -> State:
        """Combine the taps' states. A tap in the padding has loaded a real element again."""
        if self.reducer.idempotent:
            return self.reducer.reduce(states, in_order=self.config.is_row_major)
        return self.reducer.reduce(map(self.reducer.only, are_real, states))

    def _reduce_row(self, element: Six[Expr], padding: int) -> State:
        """Reduce several neighbouring windows along w, one in each lane.

        The elements that they stride over come in one load, and the halo one element at a time.
        """
        axis, (_, window, stride, *_) = self.space.axes.w, self.config.grid.axes.w
        assert window is not None and stride is not None
        start, count = element.w * stride, self.lanes * stride
        middle, taps = self._load(element._replace(w=start), Accessor.load), {}
        for offset in range(-padding, count - stride + window - padding):
            if 0 <= offset < count:
                taps[offset] = lane_of(middle, offset), start + offset, TRUE
            else:
                w, is_real = nearest(start + offset, 0, axis.size - 1)
                taps[offset] = self._load(element._replace(w=w), Accessor.load_one), w, is_real
        states, are_real = [], []
        for tap in range(window):
            lanes = [taps[lane * stride + tap - padding] for lane in range(self.lanes)]
            elements, w, is_real = map(joined, zip(*lanes, strict=True))
            states.append(self.reducer.lift(elements, self.space.index(element._replace(w=w))))
            are_real.append(is_real)
        return self._combined(states, are_real)

    def _reduce_share(self, team: Team, output: Six[Expr]) -> State:
        """One member's part of a window: every n-th tap, for a team of n."""
        d, h, w = (getattr(self.space.axes, name).taps(getattr(output, name)) for name in POOLED)
        state = StateVariable(self.reducer.empty(1))
        with loop(team.member, d.length * h.length * w.length, team.size) as tap:
            row = tap // w.length
            iterations = zip(
                POOLED, (d, h, w), (row // h.length, row % h.length, tap % w.length), strict=True
            )
            element = output._replace(**{name: t.first + n * t.step for name, t, n in iterations})
            state.set(self.reducer.combine(state.get(), self._lifted(element)))
        return state.get()

    def _store(self, output: Six[Expr], state: State) -> None:
        further = (0,) if self.config.row_padding is None else range(self.lanes)
        results = self.reducer.finish(state, self.space.counts(output, further))
        position, (_, after, saving, skips_value) = self.space.position(output), self.config.ends
        if saving:
            dy = self.others[0].load(position).to(saving.total)
            results = saving.bound(self.arguments).saved_state(results, dy)
        elif after:
            results = self._after(after, position, results[0])
        results = results[skips_value:]
        for accessor, value in zip(self.others[-len(results) :], results, strict=True):
            accessor.store(position, value)

    def _after(self, after: Computation, position: Position, result: Expr) -> State:
        def fetch(number: int) -> Expr | None:
            if number == 0:
                return result.to(Type.of(after.inputs[0]))
            return self.others[number - 1].load(position) if number < len(after.inputs) else None

        return tuple(map(Evaluation(after, fetch).stored, after.outputs))
