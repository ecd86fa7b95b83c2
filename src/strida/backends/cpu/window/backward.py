"""The kernel of every pooling gradient.

A chunk owns one tile of dx. It first folds the windows over that tile into notes, which stay in
the cache, and then has each cell gather from them. Neighbouring tiles work out the windows that
they share twice, in return for needing no atomics and no memory that grows with the array.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.cpu.target import Target
from strida.backends.cpu.window import schedules
from strida.backends.cpu.window.channels import ChannelBlocks
from strida.backends.cpu.window.fold import Fold, Problem, Schedule, Space
from strida.backends.cpu.window.gather import Gather, Gathering
from strida.backends.cpu.window.gatherings import AcrossChannels, AlongRows, AlongSpans
from strida.backends.cpu.window.overlaps import Mirrored, Scattered
from strida.backends.cpu.window.tiles import Box, Tiling, round_up
from strida.backends.cpu.window.views import (
    MARGIN,
    Access,
    ArrayView,
    ScratchView,
    Spot,
    StateBuffer,
    ViewForm,
    dense_strides,
)
from strida.core.spec import Strided
from strida.core.window import Windows, ceil_div
from strida.kernel.calling import Arguments, Launch
from strida.kernel.control import when
from strida.kernel.types import Type
from strida.kernel.values import Value, minimum
from strida.kernel.window.axis import AxisForm
from strida.kernel.window.choice import gradient_for
from strida.kernel.window.gradients import Gradient
from strida.kernel.window.nest import Nest, Six
from strida.kernel.window.reducer import State
from strida.ops.pooling_attributes import Pooling

# x is read in both halves of the kernel, whose vectors may run in different ways.
VIEWS = ("folded x", "dy", "gathered x", "dx", "tags")
# Where windows overlap, tiles are at least this many windows long, so that little is done twice.
WINDOWS_PER_TILE = 6
# Small enough for the notes to stay in the nearest cache.
TILE_BYTES = 32 * 2**10
CHOICES = (TILE_BYTES, TILE_BYTES // 2, TILE_BYTES * 4)


class Form(NamedTuple):
    gradient: Gradient
    schedule: Schedule
    gathering: Gathering
    axes: Six[AxisForm]
    views: tuple[ViewForm, ...]
    buffers: tuple[int, ...]
    is_row_major: bool


def plan(
    target: Target,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    pooling: Pooling,
    tile_bytes: int = TILE_BYTES,
) -> list[Launch]:
    operands = [*inputs, *outputs]
    at_dy = 1 if len(inputs) > 1 else 0  # The inputs are x or the tags, dy and y, or dy alone.
    at_dx = len(inputs)
    # Where x is not read, dx stands in for it, so that its strides do not matter.
    at_x = 0 if pooling.gradient_reads_x else at_dx
    x, dy, dx = arrays = [operands[at_x], operands[at_dy], operands[at_dx]]
    arrays += inputs[: pooling.tags]
    geometry = pooling.geometry(x.shape)
    gradient = gradient_for(pooling, geometry, x.dtype, dy.dtype)
    types = [Type.of(x.dtype), gradient.total, *gradient.fields]
    problem = schedules.problem_of(
        target, Nest.of(geometry, arrays, pooling.tags), gradient.reducer, types
    )
    nest = problem.nest
    schedule, gathering = schedules.choose(problem), _choose_gathering(problem, gradient)

    grain, traffic = _grain(nest, schedule, gathering), sum(a.spec.nbytes for a in arrays)
    tiling = Tiling.of(nest.inputs, grain, traffic, tile_bytes)
    scratch_bytes, sizes = _scratch(problem, gradient, schedule, gathering, tiling.tile)
    sizes = nest.sizes() | tiling.sizes() | {"c.grain": grain.c} | sizes
    folding_steps, gathering_steps = schedule.steps(nest), gathering.steps(nest)
    x_strides, dy_strides, dx_strides = nest.strides[:3]
    accesses = [
        Access(VIEWS[0], x, x_strides, folding_steps[0]),
        Access(VIEWS[1], dy, dy_strides, folding_steps[1]),
        Access(VIEWS[2], x, x_strides, gathering_steps[0]),
        Access(VIEWS[3], dx, dx_strides, gathering_steps[2]),
    ]
    if pooling.tags:
        accesses.append(Access(VIEWS[4], inputs[0], nest.strides[3], folding_steps[3]))
    for access in accesses:
        sizes |= access.sizes()
    views, buffers = (
        tuple(access.form(traffic) for access in accesses),
        (at_x, at_dy, at_x, at_dx, 0),
    )
    form = Form(gradient, schedule, gathering, nest.forms, views, buffers, nest.is_row_major)
    return [Launch(generate, form, sizes, tiling.chunks, scratch_bytes)]


def _choose_gathering(problem: Problem, gradient: Gradient) -> Gathering:
    return (
        Mirrored.choose(problem, gradient)
        or Scattered.choose(problem, gradient)
        or AlongRows.choose(problem)
        or AlongSpans.choose(problem)
        or AcrossChannels(ChannelBlocks.of(problem.nest.inputs.c, problem.lanes))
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
    problem: Problem, gradient: Gradient, schedule: Schedule, gathering: Gathering, tile: Six[int]
) -> tuple[int, dict[str, int]]:
    """The notes come first. The two halves take turns with what follows."""
    notes = Six(*map(_most_windows_over, problem.nest.windows, tile))
    length = math.prod(notes) + 2 * MARGIN
    folding_bytes, folding_sizes = schedule.scratch(problem, notes)
    gathering_bytes, gathering_sizes = gathering.scratch(problem, tile)
    sizes = {f"notes.{axis}": stride for axis, stride in dense_strides(notes)._asdict().items()}
    sizes |= folding_sizes | gathering_sizes | {"notes.length": length}
    return StateBuffer.bytes(gradient.fields, length) + max(folding_bytes, gathering_bytes), sizes


def _most_windows_over(windows: Windows, cells: int) -> int:
    if windows.adaptive:
        return min(ceil_div(cells * windows.outputs, windows.size) + 1, windows.outputs)
    return min((cells + windows.extent - 2) // windows.stride + 1, windows.outputs)


def generate(target: Target, form: Form, arguments: Arguments, chunk: Value) -> None:
    folded_x, dy, gathered_x, dx, *tags = (
        ArrayView(target, arguments, *view)
        for view in zip(form.buffers, VIEWS, form.views, strict=False)
    )
    gradient, space = form.gradient, Space(arguments, form.axes)
    cells = _cells_of(space, chunk)
    windows = space.windows_over(cells)
    buffer = StateBuffer(arguments.scratch, gradient.fields, space.size("notes.length"))
    strides = Six(*(space.size(f"notes.{axis}") for axis in Six._fields))
    notes = [ScratchView.of(target, field, strides, windows.start) for field in buffer.fields]

    def write_note(spot: Spot, results: State) -> None:
        results = (tags[0].load(spot),) if tags else results
        note = gradient.note(results, dy.load(spot).to(gradient.total))
        for view, value in zip(notes, note, strict=True):
            view.store(spot, value)

    fold = Fold(
        target, space, gradient.reducer, folded_x, write_note, buffer.end, form.is_row_major
    )
    # A tile may lie wholly between windows, or after the last.
    with when((windows.start.h < windows.stop.h) & (windows.start.w < windows.stop.w)):
        form.schedule.emit(fold, windows)
    form.gathering.emit(Gather(target, space, gradient, notes, gathered_x, dx, buffer.end), cells)
    dx.close()


def _cells_of(space: Space, chunk: Value) -> Box:
    """The last tile along c may be narrower than a block of channels, and then starts earlier."""
    box = Box.of_chunk(space.arguments, chunk, Six(*(axis.size for axis in space.axes)))
    if box.stop.c.known is not None:
        return box
    c = minimum(box.start.c, box.stop.c - space.size("c.grain"))
    return Box(box.start._replace(c=c), box.stop)
