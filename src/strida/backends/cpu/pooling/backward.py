"""The kernel of every pooling gradient.

A chunk owns one tile of dx. It first folds the windows over that tile into notes, which stay in
the cache, and then has each cell gather from them. Neighbouring tiles work out the windows that
they share twice, in return for needing no atomics and no memory that grows with the array.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.pooling import schedules
from strida.backends.cpu.pooling.channels import ChannelBlocks
from strida.backends.cpu.pooling.fold import Folding, Schedule, Space, Workload
from strida.backends.cpu.pooling.gather import Gather, Gathering
from strida.backends.cpu.pooling.gatherings import AcrossChannels, AlongRows, AlongSpans
from strida.backends.cpu.pooling.operands import Computed, ComputingSink
from strida.backends.cpu.pooling.overlaps import Mirrored, Scattered
from strida.backends.cpu.pooling.tiles import Box, Tiling
from strida.backends.cpu.pooling.views import (
    MARGIN,
    Access,
    ArrayView,
    ScratchView,
    Sink,
    Source,
    Spot,
    StateBuffer,
    ViewConfig,
    dense_strides,
)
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
from strida.kernel.lib.window.nest import Nest, Six
from strida.kernel.lib.window.parameters import parameter_sizes
from strida.kernel.lib.window.reducer import State
from strida.ops.computation import Computation, Fused, as_fused
from strida.ops.pooling.attributes import Pooling, position_of_dy

# x is read in both halves of the kernel, whose vectors may run in different ways.
VIEWS = ("folded x", "dy", "gathered x", "dx", "tags")
# Where windows overlap, tiles are at least this many windows long, so that little is done twice.
WINDOWS_PER_TILE = 6
# Small enough for the notes to stay in the nearest cache.
TILE_BYTES = 32 * 2**10
CHOICES = (TILE_BYTES, TILE_BYTES // 2, TILE_BYTES * 4)


class Config(NamedTuple):
    gradient: Gradient
    schedule: Schedule
    gathering: Gathering
    axes: Six[AxisConfig]
    views: tuple[ViewConfig, ...]
    buffers: tuple[int, ...]
    is_row_major: bool
    before: "Beside | None"
    after: "Beside | None"


class Beside(NamedTuple):
    """A fused expression. Each of its arrays is one number, or has the strides of dy or of dx."""

    computation: Computation
    buffers: tuple[int, ...]
    views: tuple[ViewConfig, ...]

    @classmethod
    def of(
        cls, computation: Computation, arrays: dict[int, Strided], main: Access, traffic: int
    ) -> "Beside":
        forms = [main._replace(array=array).config(traffic) for array in arrays.values()]
        return cls(computation, tuple(arrays), tuple(forms))

    def open(self, target: Target, arguments: Arguments, name: str) -> list[ArrayView]:
        pairs = zip(self.buffers, self.views, strict=True)
        return [ArrayView(target, arguments, buffer, name, view) for buffer, view in pairs]


def _simplest(x: Strided) -> Strided:
    """A number that is broadcast, as the number."""
    return Strided((), x.dtype, ()) if x.is_broadcast and not any(x.strides_in(0)) else x


def _go_with(main: Strided, arrays: Iterable[Strided]) -> bool:
    return all(
        not x.shape or (x.shape, x.strides_in(0)) == (main.shape, main.strides_in(0))
        for x in arrays
    )


class _Operands(NamedTuple):
    """Where a step's arrays lie among its inputs and outputs."""

    x: int  # Where x is not read, dx stands in for it, so that its strides do not matter.
    dy: int
    dx: int
    early: dict[int, Strided]  # Those that dy is computed from, or dy itself.
    late: dict[int, Strided]  # Those of the expression after dx, or dx itself.

    @classmethod
    def of(cls, arrays: Sequence[Strided], inputs: int, fused: Fused) -> "_Operands":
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
    attributes: Pooling | Fused,
    tile_bytes: int = TILE_BYTES,
) -> list[Launch] | None:
    pooling, before, after = fused = as_fused(attributes)
    every = [*inputs, *outputs]
    at = _Operands.of(every, len(inputs), fused)
    x, dy, dx = every[at.x], every[at.dy], every[at.dx]
    if not (_go_with(dy, at.early.values()) and _go_with(dx, at.late.values())):
        return None
    arrays = [x, dy, dx, inputs[0]] if pooling.tags else [x, dy, dx]
    geometry, dtype = pooling.geometry(x.shape), fused.loaded_dtype(dy.dtype)
    x_type = x.dtype if pooling.gradient_reads_x else dtype
    gradient = gradient_for(pooling, geometry, x_type, dtype)
    types = [Type.of(x_type), gradient.total, *gradient.fields]
    types += [type for each in (before, after) if each for type in computed_types(each)]
    nest = Nest.of(geometry, arrays, pooling.tags)
    workload = schedules.problem_of(target, nest, gradient.reducer, types)
    schedule, gathering = schedules.choose(workload), _choose_gathering(workload, gradient)

    nest, traffic = workload.nest, sum(array.spec.nbytes for array in arrays)
    grain = _grain(nest, schedule, gathering)
    tiling = Tiling.of(nest.inputs, grain, traffic, tile_bytes)
    scratch_bytes, sizes = _scratch(workload, gradient, schedule, gathering, tiling.tile)
    sizes = nest.sizes() | tiling.sizes() | {"c.grain": grain.c} | sizes
    sizes |= parameter_sizes(pooling, x_type)
    accesses = _accesses(nest, arrays, schedule, gathering)
    for access in accesses:
        sizes |= access.sizes()
    config = Config(
        gradient,
        schedule,
        gathering,
        nest.forms,
        tuple(access.config(traffic) for access in accesses),
        (at.x, at.dy, at.x, at.dx, 0),
        nest.is_row_major,
        Beside.of(before, at.early, accesses[VIEWS.index("dy")], traffic) if before else None,
        Beside.of(after, at.late, accesses[VIEWS.index("dx")], traffic) if after else None,
    )
    return [Launch(generate, config, sizes, tiling.chunks, scratch_bytes)]


def _accesses(
    nest: Nest, arrays: Sequence[Strided], schedule: Schedule, gathering: Gathering
) -> list[Access]:
    """One for each of VIEWS. The arrays are x, dy, dx and any tags."""
    folding, gathered = schedule.steps(nest), gathering.steps(nest)
    uses = ((0, folding), (1, folding), (0, gathered), (2, gathered), (3, folding))
    return [
        Access(name, arrays[n], nest.strides[n], steps[n])
        for name, (n, steps) in zip(VIEWS, uses, strict=True)
        if n < len(arrays)
    ]


def _choose_gathering(workload: Workload, gradient: Gradient) -> Gathering:
    return (
        Mirrored.choose(workload, gradient)
        or Scattered.choose(workload, gradient)
        or AlongRows.choose(workload)
        or AlongSpans.choose(workload)
        or AcrossChannels(ChannelBlocks.of(workload.nest.inputs.c, workload.lanes))
    )


def _grain(nest: Nest, schedule: Schedule, gathering: Gathering) -> Six[int]:
    def along(windows: Windows, multiple: int) -> int:
        is_shared = (
            windows.adaptive or windows.extent + windows.before % windows.stride > windows.stride
        )
        cells = WINDOWS_PER_TILE * windows.extent if is_shared else windows.stride
        return min(round_up(cells, multiple), windows.size)

    folding = schedule.grain(nest)
    grain = Six(*map(along, nest.windows, gathering.grain(nest)))
    # A schedule that takes a whole row at once needs the notes of a whole row.
    w = nest.inputs.w if folding.w >= nest.outputs.w else grain.w
    return grain._replace(w=w, c=max(grain.c, folding.c))


def _scratch(
    workload: Workload, gradient: Gradient, schedule: Schedule, gathering: Gathering, tile: Six[int]
) -> tuple[int, dict[str, int]]:
    """The notes come first. The two halves take turns with what follows."""
    notes = Six(*map(_most_windows_over, workload.nest.windows, tile))
    length = math.prod(notes) + 2 * MARGIN
    folding_bytes, folding_sizes = schedule.scratch(workload, notes)
    gathering_bytes, gathering_sizes = gathering.scratch(workload, tile)
    sizes = {f"notes.{axis}": stride for axis, stride in dense_strides(notes)._asdict().items()}
    sizes |= folding_sizes | gathering_sizes | {"notes.length": length}
    return StateBuffer.bytes(gradient.fields, length) + max(folding_bytes, gathering_bytes), sizes


def _most_windows_over(windows: Windows, cells: int) -> int:
    if windows.adaptive:
        return min(ceil_div(cells * windows.outputs, windows.size) + 1, windows.outputs)
    return min((cells + windows.extent - 2) // windows.stride + 1, windows.outputs)


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    folded_x, dy, gathered_x, dx, *tags = (
        ArrayView(target, arguments, *view)
        for view in zip(config.buffers, VIEWS, config.views, strict=False)
    )
    source: Source = dy
    if config.before:
        source = Computed(config.before.computation, config.before.open(target, arguments, "dy"))
    sink: Sink = dx
    if config.after:
        sink = ComputingSink(config.after.computation, config.after.open(target, arguments, "dx"))
    gradient, space = config.gradient.bound(arguments), Space(arguments, config.axes)
    cells = _cells_of(space, chunk)
    windows = space.windows_over(cells)
    buffer = StateBuffer(arguments.scratch, gradient.fields, space.size("notes.length"))
    strides = Six(*(space.size(f"notes.{axis}") for axis in Six._fields))
    notes = [ScratchView.of(target, field, strides, windows.start) for field in buffer.fields]

    def write_note(spot: Spot, results: State) -> None:
        results = (tags[0].load(spot),) if tags else results
        note = gradient.note(results, source.load(spot).to(gradient.total))
        for view, value in zip(notes, note, strict=True):
            view.store(spot, value)

    fold = Folding(
        target, space, gradient.reducer, folded_x, write_note, buffer.end, config.is_row_major
    )
    # A tile may lie wholly between windows, or after the last.
    with when((windows.start.h < windows.stop.h) & (windows.start.w < windows.stop.w)):
        config.schedule.emit(fold, windows)
    config.gathering.emit(
        Gather(target, space, gradient, notes, gathered_x, sink, buffer.end), cells
    )
    sink.close()


def _cells_of(space: Space, chunk: Expr) -> Box:
    """The last tile along c may be narrower than a block of channels, and then starts earlier."""
    box = Box.of_chunk(space.arguments, chunk, Six(*(axis.size for axis in space.axes)))
    if box.stop.c.known is not None:
        return box
    c = minimum(box.start.c, box.stop.c - space.size("c.grain"))
    return Box(box.start._replace(c=c), box.stop)
