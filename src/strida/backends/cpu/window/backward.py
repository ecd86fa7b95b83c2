"""The kernel of every pooling gradient.

A chunk owns one tile of dx. It first folds the windows over that tile into notes, which stay in
the cache, and then has each cell gather from them. Neighbouring tiles work out the windows that
they share twice, in return for needing no atomics and no memory that grows with the array.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from strida.backends.cpu.target import Target
from strida.backends.cpu.window import schedules
from strida.backends.cpu.window.channels import ChannelBlocks
from strida.backends.cpu.window.fold import Fold, Problem, Schedule, Space
from strida.backends.cpu.window.gather import Gather, Gathering
from strida.backends.cpu.window.gatherings import AcrossChannels, AlongRows, AlongSpans
from strida.backends.cpu.window.operands import Computed, Stored
from strida.backends.cpu.window.overlaps import Mirrored, Scattered
from strida.backends.cpu.window.tiles import Box, Tiling, round_up
from strida.backends.cpu.window.views import (
    MARGIN,
    Access,
    ArrayView,
    ScratchView,
    Sink,
    Source,
    Spot,
    StateBuffer,
    ViewForm,
    dense_strides,
)
from strida.core.spec import Strided
from strida.core.window import Windows, ceil_div
from strida.kernel.calling import Arguments, Launch
from strida.kernel.control import when
from strida.kernel.evaluation import computed_types
from strida.kernel.types import Type
from strida.kernel.values import Value, minimum
from strida.kernel.window.axis import AxisForm
from strida.kernel.window.choice import gradient_for
from strida.kernel.window.gradients import Gradient
from strida.kernel.window.nest import Nest, Six
from strida.kernel.window.reducer import State
from strida.ops.expression import Expression, Fused, unfused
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
    before: "Beside | None"
    after: "Beside | None"


class Beside(NamedTuple):
    """A fused expression. Each of its arrays is one number, or has the strides of dy or of dx."""

    expression: Expression
    buffers: tuple[int, ...]
    views: tuple[ViewForm, ...]

    @classmethod
    def of(
        cls, expression: Expression, arrays: dict[int, Strided], main: Access, traffic: int
    ) -> "Beside":
        forms = [main._replace(array=array).form(traffic) for array in arrays.values()]
        return cls(expression, tuple(arrays), tuple(forms))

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


def plan(
    target: Target,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: Pooling | Fused,
    tile_bytes: int = TILE_BYTES,
) -> list[Launch] | None:
    """The operator's own inputs are x or the tags, dy and y, or dy alone."""
    (pooling, before, after), operands = unfused(attributes), [*inputs, *outputs]
    loaded, own = (
        len(before.inputs) if before else 1,
        len(inputs) - (len(after.inputs) - 1 if after else 0),
    )
    at_dy, at_dx = int(own > loaded), len(inputs)
    early = {n: _simplest(operands[n]) for n in range(at_dy, at_dy + loaded)}
    late = {n: _simplest(operands[n]) for n in range(own, len(operands))}
    at_dy = next((n for n, array in early.items() if array.shape == operands[at_dy].shape), at_dy)
    if not (_go_with(operands[at_dy], early.values()) and _go_with(operands[at_dx], late.values())):
        return None
    # Where x is not read, dx stands in for it, so that its strides do not matter.
    at_x = 0 if pooling.gradient_reads_x else at_dx
    x, dy, _ = arrays = [operands[at_x], operands[at_dy], operands[at_dx]]
    arrays += inputs[: pooling.tags]
    geometry, dtype = (
        pooling.geometry(x.shape),
        before.dtype(before.outputs[0]) if before else dy.dtype,
    )
    x_type = x.dtype if pooling.gradient_reads_x else dtype
    gradient = gradient_for(pooling, geometry, x_type, dtype)
    types = [Type.of(x_type), gradient.total, *gradient.fields]
    types += [type for each in (before, after) if each for type in computed_types(each)]
    nest = Nest.of(geometry, arrays, pooling.tags)
    problem = schedules.problem_of(target, nest, gradient.reducer, types)
    schedule, gathering = schedules.choose(problem), _choose_gathering(problem, gradient)

    nest, traffic = problem.nest, sum(array.spec.nbytes for array in arrays)
    grain = _grain(nest, schedule, gathering)
    tiling = Tiling.of(nest.inputs, grain, traffic, tile_bytes)
    scratch_bytes, sizes = _scratch(problem, gradient, schedule, gathering, tiling.tile)
    sizes = nest.sizes() | tiling.sizes() | {"c.grain": grain.c} | sizes
    accesses = _accesses(nest, arrays, schedule, gathering)
    for access in accesses:
        sizes |= access.sizes()
    form = Form(
        gradient,
        schedule,
        gathering,
        nest.forms,
        tuple(access.form(traffic) for access in accesses),
        (at_x, at_dy, at_x, at_dx, 0),
        nest.is_row_major,
        Beside.of(before, early, accesses[1], traffic) if before else None,
        Beside.of(after, late, accesses[3], traffic) if after else None,
    )
    return [Launch(generate, form, sizes, tiling.chunks, scratch_bytes)]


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
    source: Source = dy
    if form.before:
        source = Computed(form.before.expression, form.before.open(target, arguments, "dy"))
    sink: Sink = dx
    if form.after:
        sink = Stored(form.after.expression, form.after.open(target, arguments, "dx"))
    gradient, space = form.gradient, Space(arguments, form.axes)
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

    fold = Fold(
        target, space, gradient.reducer, folded_x, write_note, buffer.end, form.is_row_major
    )
    # A tile may lie wholly between windows, or after the last.
    with when((windows.start.h < windows.stop.h) & (windows.start.w < windows.stop.w)):
        form.schedule.emit(fold, windows)
    form.gathering.emit(Gather(target, space, gradient, notes, gathered_x, sink, buffer.end), cells)
    sink.close()


def _cells_of(space: Space, chunk: Value) -> Box:
    """The last tile along c may be narrower than a block of channels, and then starts earlier."""
    box = Box.of_chunk(space.arguments, chunk, Six(*(axis.size for axis in space.axes)))
    if box.stop.c.known is not None:
        return box
    c = minimum(box.start.c, box.stop.c - space.size("c.grain"))
    return Box(box.start._replace(c=c), box.stop)
