"""The kernel of max, min, sum, average and Lp pooling, with any fused prologue and epilogue."""

from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.pooling import schedules
from strida.backends.cpu.pooling.index_space import IndexSpace
from strida.backends.cpu.pooling.operands import Computed, ComputingSink, fits, input_step
from strida.backends.cpu.pooling.reduction import ForwardSchedule, WindowReduction, Workload
from strida.backends.cpu.pooling.split import Merged, Parts, Split
from strida.backends.cpu.pooling.tiles import LARGEST_TILE_BYTES, Box, Tiling
from strida.backends.cpu.pooling.views import (
    Access,
    ArrayView,
    Sink,
    Source,
    ViewConfig,
    WindowSpot,
)
from strida.core.spec import Strided
from strida.kernel.lang.calling import Arguments, Launch
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr
from strida.kernel.lib.evaluation import computed_types
from strida.kernel.lib.window.axis import AxisConfig
from strida.kernel.lib.window.choice import reducer_for
from strida.kernel.lib.window.nest import Six, WindowNest
from strida.kernel.lib.window.parameters import parameter_sizes
from strida.kernel.lib.window.reducer import Reducer, State
from strida.ops.computation import Computation, Fused, as_fused
from strida.ops.pooling.attributes import Pooling


class Choice(NamedTuple):
    tile_bytes: int = LARGEST_TILE_BYTES
    prefetches: bool | None = None  # None leaves it to the size of the arrays.


CHOICES = (Choice(), Choice(prefetches=True), Choice(prefetches=False), Choice(2**15))


class Config(NamedTuple):
    reducer: Reducer
    schedule: ForwardSchedule
    axes: Six[AxisConfig]
    views: tuple[ViewConfig, ...]
    is_row_major: bool
    before: Computation | None
    after: Computation | None


def plan(
    target: Target,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: Pooling | Fused[Pooling],
    choice: Choice = CHOICES[0],
) -> list[Launch] | None:
    """The launches, or None if the fused arrays do not suit the schedule of the pooling alone."""
    pooling, before, after = fused = as_fused(attributes)
    arrays, loaded = [*inputs, *outputs], fused.loaded_count
    x = arrays[0]
    dtype, geometry = fused.loaded_dtype(x.dtype), pooling.geometry(x.shape)
    ranked = [array.with_rank(len(x.shape)) for array in arrays]
    whole = WindowNest.of(geometry, ranked, pooling.local_argmax)
    types = [Type.of(dtype), *(t for e in (before, after) if e for t in computed_types(e))]
    reducer = reducer_for(pooling, geometry, dtype)
    if (before or after) and not fits(whole, loaded):
        return None
    # The schedule is chosen for x and the arrays that have the result's shape.
    chosen = whole._replace(strides=(whole.strides[0], *whole.strides[loaded:]))
    workload = schedules.workload_of(target, chosen, reducer, types)
    planner = _Planner(fused, arrays, whole, parameter_sizes(pooling, dtype), choice)
    launch = planner.launch(workload, schedules.choose(workload))
    split = Split.choose(workload.nest, launch.chunks)
    return planner.split_launches(workload, split) if split else [launch]


class _Planner(NamedTuple):
    """What all the launches of one step have in common."""

    fused: Fused[Pooling]
    arrays: Sequence[Strided]
    whole: WindowNest  # With the strides of every array, where a workload has only some.
    sizes: dict[str, int]
    choice: Choice

    def launch(self, workload: Workload, schedule: ForwardSchedule) -> Launch:
        nest, accesses = workload.nest, self._accesses(workload.nest, schedule)
        traffic = sum(array.spec.nbytes for array in self.arrays)
        tiling = Tiling.of(nest.outputs, schedule.grain(nest), traffic, self.choice.tile_bytes)
        scratch_bytes, sizes = schedule.scratch(workload, tiling.tile)
        sizes |= nest.sizes() | tiling.sizes() | self.sizes
        for access in accesses:
            sizes |= access.sizes()
        is_left_to_hardware = schedule.is_regular and workload.target.prefetches_regular_walks
        views = tuple(access.config(traffic, is_left_to_hardware) for access in accesses)
        if (prefetches := self.choice.prefetches) is not None:
            views = tuple(view._replace(prefetches=prefetches and view.step == 1) for view in views)
        _, before, after = self.fused
        config = Config(
            workload.reducer, schedule, nest.configs, views, nest.is_row_major, before, after
        )
        return Launch(generate, config, sizes, tiling.chunks, scratch_bytes)

    def split_launches(self, workload: Workload, split: Split) -> list[Launch]:
        planner, workspace = self._replace(sizes=self.sizes | split.sizes()), len(self.arrays)
        of_parts = workload._replace(nest=split.nest)
        launches = [
            planner.launch(of_parts, Parts(schedules.choose(of_parts), workspace)),
            planner.launch(workload, Merged(split.axis, workspace)),
        ]
        return [each._replace(workspace_bytes=split.workspace_bytes(workload)) for each in launches]

    def _accesses(self, nest: WindowNest, schedule: ForwardSchedule) -> list[Access]:
        step, *later = schedule.steps(nest)
        x, *beside = self.whole.strides[: self.fused.loaded_count]
        steps = [step, *(input_step(s, x, step, nest.inputs.c) for s in beside), *later]
        beside = [nest.strides[0] if s == x else s for s in beside]
        strides = [nest.strides[0], *beside, *nest.strides[1:]]
        return list(map(Access, map(str, range(len(self.arrays))), self.arrays, strides, steps))


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    views = [ArrayView(target, arguments, n, str(n), view) for n, view in enumerate(config.views)]
    loaded = len(config.before.inputs) if config.before else 1
    source: Source = Computed(config.before, views[:loaded]) if config.before else views[0]
    sinks: Sequence[Sink] = (
        [ComputingSink(config.after, views[loaded:])] if config.after else views[loaded:]
    )

    def store(spot: WindowSpot, values: State) -> None:
        for sink, value in zip(sinks, values, strict=True):
            sink.store(spot, value)

    space = IndexSpace(arguments, config.axes)
    box = Box.of_chunk(arguments, chunk, Six(*(axis.outputs for axis in space.axes)))
    reducer = config.reducer.bound(arguments)
    reduction = WindowReduction(
        target, space, reducer, source, store, arguments.scratch, config.is_row_major
    )
    config.schedule.emit(reduction, box)
    for sink in sinks:
        sink.close()
