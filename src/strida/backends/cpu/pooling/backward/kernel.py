"""The kernel of the max, min, sum, average and Lp pooling gradients.

A chunk owns one tile of dx, and works in two passes. The first runs a forward schedule over the
windows that touch the tile, and saves a small state for each, such as its argmax and dy. The states
stay in the cache. In the second, a backward schedule has each input element sum its shares from the
windows over it.

Windows that two tiles share are computed twice. In return the kernel needs no atomics, and its
scratch memory does not grow with the array.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.pooling import schedules
from strida.backends.cpu.pooling.backward.direct import AcrossChannels, AlongRows, AlongSpans
from strida.backends.cpu.pooling.backward.overlapping import Mirrored, Scattered, Upsampled
from strida.backends.cpu.pooling.backward.repeated import RepeatedRows
from strida.backends.cpu.pooling.backward.schedule import BackwardPass, BackwardSchedule
from strida.backends.cpu.pooling.backward.sparse import Sparse
from strida.backends.cpu.pooling.channels import ChannelBlocks
from strida.backends.cpu.pooling.index_space import IndexSpace
from strida.backends.cpu.pooling.operands import Computed, ComputingSink
from strida.backends.cpu.pooling.reduction import ForwardSchedule, WindowReduction, Workload
from strida.backends.cpu.pooling.scratch import MARGIN, ScratchView, StateBuffer, dense_strides
from strida.backends.cpu.pooling.split import FEWEST_TAPS
from strida.backends.cpu.pooling.tiles import Box, Tiling
from strida.backends.cpu.pooling.views import (
    Access,
    ArrayView,
    Sink,
    Source,
    ViewConfig,
    WindowSpot,
)
from strida.core.dims import choose, larger, less, smaller
from strida.core.rounding import ceil_div, round_up
from strida.core.spec import Strided
from strida.core.window import Windows
from strida.kernel.lang.calling import Arguments, Launch
from strida.kernel.lang.control import when
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, minimum
from strida.kernel.lib.evaluation import computed_types
from strida.kernel.lib.window.axis import AxisConfig
from strida.kernel.lib.window.choice import gradient_for
from strida.kernel.lib.window.gradients import Gradient
from strida.kernel.lib.window.nest import Six, WindowNest
from strida.kernel.lib.window.parameters import parameter_sizes
from strida.kernel.lib.window.reducer import State
from strida.ops.computation import Computation, Fused, as_fused
from strida.ops.pooling.attributes import Pooling, position_of_dy

# x is read in both passes, which may vectorise along different axes.
VIEWS = ("forward x", "dy", "backward x", "dx", "argmax")
# Where windows overlap, tiles are at least this many windows long, so that little is done twice.
WINDOWS_PER_TILE = 6
# Small enough for the saved states to stay in the L1 cache.
TILE_BYTES = 32 * 2**10
CHOICES = (TILE_BYTES, TILE_BYTES // 2, TILE_BYTES * 4)


class Config(NamedTuple):
    gradient: Gradient
    schedule: ForwardSchedule
    backward_schedule: BackwardSchedule
    axes: Six[AxisConfig]
    views: tuple[ViewConfig, ...]
    buffers: tuple[int, ...]
    is_row_major: bool
    before: "FusedOperands | None"
    after: "FusedOperands | None"


class FusedOperands(NamedTuple):
    """A computation that is fused before dy or after dx, with its arrays.

    Each array is a scalar, or has the strides of dy or of dx.
    """

    computation: Computation
    buffers: tuple[int, ...]
    views: tuple[ViewConfig, ...]

    @classmethod
    def of(
        cls, computation: Computation, arrays: dict[int, Strided], main: Access, traffic: int
    ) -> "FusedOperands":
        configs = [main._replace(array=array).config(traffic) for array in arrays.values()]
        return cls(computation, tuple(arrays), tuple(configs))

    def open(self, target: Target, arguments: Arguments, name: str) -> list[ArrayView]:
        pairs = zip(self.buffers, self.views, strict=True)
        return [ArrayView(target, arguments, buffer, name, view) for buffer, view in pairs]


def _simplest(x: Strided) -> Strided:
    """A broadcast scalar as an array without axes. Anything else is unchanged."""
    return Strided((), x.dtype, ()) if x.is_broadcast and not any(x.strides_in(0)) else x


def _go_with(main: Strided, arrays: Iterable[Strided]) -> bool:
    """Whether each array is a scalar or has the layout of `main`."""
    return all(
        not x.shape or (x.shape, x.strides_in(0)) == (main.shape, main.strides_in(0))
        for x in arrays
    )


class _ArrayPositions(NamedTuple):
    """Where a step's arrays lie among its inputs and outputs."""

    x: int  # Where x is not read, dx stands in for it, so that its strides do not matter.
    dy: int
    dx: int
    early: dict[int, Strided]  # Those that dy is computed from, or dy itself.
    late: dict[int, Strided]  # The arrays of the computation after dx, or dx itself.

    @classmethod
    def of(cls, arrays: Sequence[Strided], inputs: int, fused: Fused[Pooling]) -> "_ArrayPositions":
        own = inputs - (len(fused.after.inputs) - 1 if fused.after else 0)
        first = position_of_dy(own - fused.loaded_count + 1)
        early = {n: _simplest(arrays[n]) for n in range(first, first + fused.loaded_count)}
        late = {n: _simplest(arrays[n]) for n in range(own, len(arrays))}
        dy = next((n for n, array in early.items() if array.shape == arrays[first].shape), first)
        return cls(0 if fused.attributes.gradient_reads_x else inputs, dy, inputs, early, late)


def plan(
    target: Target,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: Pooling | Fused[Pooling],
    tile_bytes: int = TILE_BYTES,
) -> list[Launch] | None:
    pooling, before, after = fused = as_fused(attributes)
    every = [*inputs, *outputs]
    at = _ArrayPositions.of(every, len(inputs), fused)
    x, dy, dx = every[at.x], every[at.dy], every[at.dx]
    if not (_go_with(dy, at.early.values()) and _go_with(dx, at.late.values())):
        return None
    arrays = [x, dy, dx, inputs[0]] if pooling.local_argmax else [x, dy, dx]
    geometry, dtype = pooling.geometry(x.shape), fused.loaded_dtype(dy.dtype)
    x_type = x.dtype if pooling.gradient_reads_x else dtype
    gradient = gradient_for(pooling, geometry, x_type, dtype)
    types = [Type.of(x_type), gradient.total, *gradient.fields]
    types += [type for each in (before, after) if each for type in computed_types(each)]
    nest = WindowNest.of(geometry, arrays, pooling.local_argmax)
    workload = schedules.workload_of(target, nest, gradient.reducer, types)
    schedule = schedules.choose(workload)
    backward_schedule = _choose_backward(workload, gradient, None if after else dx)

    nest, traffic = workload.nest, sum(array.spec.nbytes for array in arrays)
    grain = _grain(workload, schedule, backward_schedule)
    tiling = Tiling.of(nest.inputs, grain, traffic, tile_bytes)
    scratch_bytes, sizes = _scratch(workload, gradient, schedule, backward_schedule, tiling.tile)
    sizes = nest.sizes() | tiling.sizes() | {"c.grain": grain.c} | sizes
    sizes |= parameter_sizes(pooling, x_type)
    accesses = _accesses(nest, arrays, schedule, backward_schedule)
    for access in accesses:
        sizes |= access.sizes()
    config = Config(
        gradient,
        schedule,
        backward_schedule,
        nest.configs,
        tuple(access.config(traffic) for access in accesses),
        (at.x, at.dy, at.x, at.dx, 0),
        nest.is_row_major,
        FusedOperands.of(before, at.early, accesses[VIEWS.index("dy")], traffic)
        if before
        else None,
        FusedOperands.of(after, at.late, accesses[VIEWS.index("dx")], traffic) if after else None,
    )
    return [Launch(generate, config, sizes, tiling.chunks, scratch_bytes)]


def _accesses(
    nest: WindowNest,
    arrays: Sequence[Strided],
    schedule: ForwardSchedule,
    backward_schedule: BackwardSchedule,
) -> list[Access]:
    """One for each of VIEWS. The arrays are x, dy, dx and any local argmax."""
    forward, backward = schedule.steps(nest), backward_schedule.steps(nest)
    uses = ((0, forward), (1, forward), (0, backward), (2, backward), (3, forward))
    return [
        Access(name, arrays[n], nest.strides[n], steps[n])
        for name, (n, steps) in zip(VIEWS, uses, strict=True)
        if n < len(arrays)
    ]


def _choose_backward(
    workload: Workload, gradient: Gradient, dx: Strided | None
) -> BackwardSchedule:
    """`dx` is None if a computation follows it. Two schedules read it back, and need it stored."""
    if not gradient.reads_values:  # Then the layout of x need not suit the vectors.
        _, dy, own, *others = workload.nest.strides
        workload = workload._replace(nest=workload.nest._replace(strides=(own, dy, own, *others)))
    by_rows = (
        AlongRows.choose(workload)
        or AlongSpans.choose(workload)
        or AcrossChannels(ChannelBlocks.unmasked(workload))
    )
    repeated = RepeatedRows.choose(workload, gradient, by_rows) if dx else None
    return (
        (dx and Sparse.choose(workload, gradient, dx))
        or Mirrored.choose(workload, gradient)
        or Upsampled.choose(workload, gradient, repeats_rows=repeated is not None)
        or Scattered.choose(workload, gradient)
        or repeated
        or by_rows
    )


def _grain(
    workload: Workload, schedule: ForwardSchedule, backward_schedule: BackwardSchedule
) -> Six[int]:
    nest = workload.nest

    def along(windows: Windows, config: AxisConfig, multiple: int) -> int:
        if config.kind == "whole" and not workload.reducer.fields and nest.volume >= FEWEST_TAPS:
            # The one window's state is made without reading x, so every tile may make it again.
            return smaller(multiple, windows.size)
        is_shared = (
            windows.adaptive or windows.extent + windows.before % windows.stride > windows.stride
        )
        elements = WINDOWS_PER_TILE * windows.extent if is_shared else windows.stride
        return smaller(round_up(elements, multiple), windows.size)

    forward = schedule.grain(nest)
    grain = Six(*map(along, nest.windows, nest.configs, backward_schedule.grain(nest)))
    # A schedule that takes a whole row at once needs the saved states of a whole row.
    may_cut = nest.configs.w.kind == "whole" or less(forward.w, nest.outputs.w)
    w = choose(may_cut, grain.w, nest.inputs.w)
    return grain._replace(w=w, c=larger(grain.c, forward.c))


def _scratch(
    workload: Workload,
    gradient: Gradient,
    schedule: ForwardSchedule,
    backward_schedule: BackwardSchedule,
    tile: Six[int],
) -> tuple[int, dict[str, int]]:
    """The bytes of scratch memory, and the sizes that describe it.

    The saved states come first. The two passes run one after the other, so they share the rest.
    """
    saved_states = Six(*map(_most_windows_over, workload.nest.windows, tile))
    length = math.prod(saved_states) + 2 * MARGIN
    forward_bytes, forward_sizes = schedule.scratch(workload, saved_states)
    backward_bytes, backward_sizes = backward_schedule.scratch(workload, tile)
    sizes = {
        f"saved.{axis}": stride for axis, stride in dense_strides(saved_states)._asdict().items()
    }
    sizes |= forward_sizes | backward_sizes | {"saved.length": length}
    return StateBuffer.bytes(gradient.fields, length) + larger(forward_bytes, backward_bytes), sizes


def _most_windows_over(windows: Windows, elements: int) -> int:
    if windows.adaptive:
        return smaller(ceil_div(elements * windows.outputs, windows.size) + 1, windows.outputs)
    return smaller((elements + windows.extent - 2) // windows.stride + 1, windows.outputs)


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    forward_x, dy, backward_x, dx, *argmax = (
        ArrayView(target, arguments, *view)
        for view in zip(config.buffers, VIEWS, config.views, strict=False)
    )
    source: Source = dy
    if config.before:
        source = Computed(config.before.computation, config.before.open(target, arguments, "dy"))
    sink: Sink = dx
    if config.after:
        sink = ComputingSink(config.after.computation, config.after.open(target, arguments, "dx"))
    gradient, space = config.gradient.bound(arguments), IndexSpace(arguments, config.axes)
    elements = _elements_of(space, chunk)
    windows = space.windows_over(elements)
    buffer = StateBuffer(arguments.scratch, gradient.fields, space.size("saved.length"))
    strides = Six(*(space.size(f"saved.{axis}") for axis in Six._fields))
    saved_states = [
        ScratchView.of(target, field, strides, windows.start) for field in buffer.fields
    ]

    def save_state(spot: WindowSpot, results: State) -> None:
        results = (argmax[0].load(spot),) if argmax else results
        saved = gradient.saved_state(results, source.load(spot).to(gradient.total))
        for view, value in zip(saved_states, saved, strict=True):
            view.store(spot, value)

    reduction = WindowReduction(
        target, space, gradient.reducer, forward_x, save_state, buffer.end, config.is_row_major
    )
    # A tile may lie wholly between windows, or after the last.
    with when((windows.start.h < windows.stop.h) & (windows.start.w < windows.stop.w)):
        config.schedule.emit(reduction, windows)
    config.backward_schedule.emit(
        BackwardPass(target, space, gradient, saved_states, backward_x, sink, buffer.end), elements
    )
    sink.close()


def _elements_of(space: IndexSpace, chunk: Expr) -> Box:
    """The chunk's tile of dx.

    The last tile along c starts earlier if it would be narrower than a block of channels.
    """
    box = Box.of_chunk(space.arguments, chunk, Six(*(axis.size for axis in space.axes)))
    if box.stop.c.known is not None:
        return box
    c = minimum(box.start.c, box.stop.c - space.size("c.grain"))
    return Box(box.start._replace(c=c), box.stop)
