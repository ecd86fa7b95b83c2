"""The kernel of every forward pooling operator."""

from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.cpu.target import Target
from strida.backends.cpu.window import schedules
from strida.backends.cpu.window.fold import Fold, Schedule, Space
from strida.backends.cpu.window.nest import Nest, Six
from strida.backends.cpu.window.tiles import Box, Tiling
from strida.backends.cpu.window.views import Access, ArrayView, Spot, ViewForm
from strida.core.spec import Strided
from strida.kernel.calling import Arguments, Launch
from strida.kernel.types import Type
from strida.kernel.values import Value
from strida.kernel.window.axis import AxisForm
from strida.kernel.window.choice import reducer_for
from strida.kernel.window.reducer import Reducer, State
from strida.ops.pooling_attributes import Pooling

ARRAYS = ("x", "y", "indices")


class Form(NamedTuple):
    reducer: Reducer
    schedule: Schedule
    axes: Six[AxisForm]
    views: tuple[ViewForm, ...]
    is_row_major: bool


def plan(
    target: Target, inputs: Sequence[Strided], outputs: Sequence[Strided], pooling: Pooling
) -> list[Launch]:
    arrays = x, *_ = [*inputs, *outputs]
    geometry = pooling.geometry(x.shape)
    reducer = reducer_for(pooling, geometry, x.dtype)
    problem = schedules.problem_of(target, Nest.of(geometry, arrays), reducer, [Type.of(x.dtype)])
    nest, schedule = problem.nest, schedules.choose(problem)
    traffic = sum(array.spec.nbytes for array in arrays)
    tiling = Tiling.of(nest.outputs, schedule.grain(nest), traffic)
    scratch_bytes, sizes = schedule.scratch(problem, tiling.tile)
    sizes |= nest.sizes() | tiling.sizes()
    accesses = list(map(Access, ARRAYS, arrays, nest.strides, schedule.steps(nest)))
    for access in accesses:
        sizes |= access.sizes()
    is_left_to_hardware = schedule.is_regular and target.prefetches_regular_walks
    views = tuple(access.form(traffic, is_left_to_hardware) for access in accesses)
    form = Form(reducer, schedule, nest.forms, views, nest.is_row_major)
    return [Launch(generate, form, sizes, tiling.chunks, scratch_bytes)]


def generate(target: Target, form: Form, arguments: Arguments, chunk: Value) -> None:
    x, *results = (
        ArrayView(target, arguments, buffer, ARRAYS[buffer], view)
        for buffer, view in enumerate(form.views)
    )

    def store(spot: Spot, values: State) -> None:
        for view, value in zip(results, values, strict=True):
            view.store(spot, value)

    space = Space(arguments, form.axes)
    box = Box.of_chunk(arguments, chunk, Six(*(axis.outputs for axis in space.axes)))
    fold = Fold(target, space, form.reducer, x, store, arguments.scratch, form.is_row_major)
    form.schedule.emit(fold, box)
    for view in results:
        view.close()
