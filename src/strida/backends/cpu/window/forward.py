"""The kernel of every forward pooling operator, with expressions in its loads and stores."""

from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.cpu.target import Target
from strida.backends.cpu.window import schedules
from strida.backends.cpu.window.fold import Folding, Schedule, Space
from strida.backends.cpu.window.operands import Computed, ComputingSink, fits, input_step
from strida.backends.cpu.window.tiles import LARGEST_TILE_BYTES, Box, Tiling
from strida.backends.cpu.window.views import Access, ArrayView, Sink, Source, Spot, ViewForm
from strida.core.spec import Strided
from strida.kernel.calling import Arguments, Launch
from strida.kernel.evaluation import computed_types
from strida.kernel.types import Type
from strida.kernel.values import Value
from strida.kernel.window.axis import AxisForm
from strida.kernel.window.choice import reducer_for
from strida.kernel.window.nest import Nest, Six
from strida.kernel.window.parameters import parameter_sizes
from strida.kernel.window.reducer import Reducer, State
from strida.ops.expression import Expression, Fused, as_fused
from strida.ops.pooling_attributes import Pooling


class Choice(NamedTuple):
    tile_bytes: int = LARGEST_TILE_BYTES
    prefetches: bool | None = None  # None leaves it to the size of the arrays.


CHOICES = (Choice(), Choice(prefetches=True), Choice(prefetches=False), Choice(2**15))


class Form(NamedTuple):
    reducer: Reducer
    schedule: Schedule
    axes: Six[AxisForm]
    views: tuple[ViewForm, ...]
    is_row_major: bool
    before: Expression | None
    after: Expression | None


def plan(
    target: Target,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: Pooling | Fused,
    choice: Choice = CHOICES[0],
) -> list[Launch] | None:
    """None if the arrays of a fused expression do not suit the schedule that pooling alone has."""
    pooling, before, after = fused = as_fused(attributes)
    arrays, loaded = [*inputs, *outputs], fused.loaded_count
    x = arrays[0]
    dtype, geometry = fused.loaded_dtype(x.dtype), pooling.geometry(x.shape)
    ranked = [array.with_rank(len(x.shape)) for array in arrays]
    whole = Nest.of(geometry, ranked, pooling.tags)
    types = [Type.of(dtype), *(t for e in (before, after) if e for t in computed_types(e))]
    reducer = reducer_for(pooling, geometry, dtype)
    if (before or after) and not fits(whole, loaded):
        return None
    # The schedule is chosen for x and the arrays that have the result's shape.
    chosen = whole._replace(strides=(whole.strides[0], *whole.strides[loaded:]))
    workload = schedules.problem_of(target, chosen, reducer, types)
    nest, schedule = workload.nest, schedules.choose(workload)
    step, *later = schedule.steps(nest)
    beside = whole.strides[1:loaded]
    steps = [step, *(input_step(s, whole.strides[0], step, nest.inputs.c) for s in beside), *later]
    beside = tuple(nest.strides[0] if s == whole.strides[0] else s for s in beside)
    strides = [nest.strides[0], *beside, *nest.strides[1:]]

    traffic = sum(array.spec.nbytes for array in arrays)
    tiling = Tiling.of(nest.outputs, schedule.grain(nest), traffic, choice.tile_bytes)
    scratch_bytes, sizes = schedule.scratch(workload, tiling.tile)
    sizes |= nest.sizes() | tiling.sizes() | parameter_sizes(pooling, dtype)
    accesses = list(map(Access, map(str, range(len(arrays))), arrays, strides, steps))
    for access in accesses:
        sizes |= access.sizes()
    is_left_to_hardware = schedule.is_regular and target.prefetches_regular_walks
    views = tuple(access.form(traffic, is_left_to_hardware) for access in accesses)
    if choice.prefetches is not None:
        views = tuple(
            view._replace(prefetches=choice.prefetches and view.step == 1) for view in views
        )
    form = Form(reducer, schedule, nest.forms, views, nest.is_row_major, before, after)
    return [Launch(generate, form, sizes, tiling.chunks, scratch_bytes)]


def generate(target: Target, form: Form, arguments: Arguments, chunk: Value) -> None:
    views = [ArrayView(target, arguments, n, str(n), view) for n, view in enumerate(form.views)]
    loaded = len(form.before.inputs) if form.before else 1
    source: Source = Computed(form.before, views[:loaded]) if form.before else views[0]
    sinks: Sequence[Sink] = (
        [ComputingSink(form.after, views[loaded:])] if form.after else views[loaded:]
    )

    def store(spot: Spot, values: State) -> None:
        for sink, value in zip(sinks, values, strict=True):
            sink.store(spot, value)

    space = Space(arguments, form.axes)
    box = Box.of_chunk(arguments, chunk, Six(*(axis.outputs for axis in space.axes)))
    reducer = form.reducer.bound(arguments)
    fold = Folding(target, space, reducer, source, store, arguments.scratch, form.is_row_major)
    form.schedule.emit(fold, box)
    for sink in sinks:
        sink.close()
