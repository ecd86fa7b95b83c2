"""The backward pooling kernel. Each thread owns a few cells of dx, so no sum needs an atomic.

A thread collects its cells' shares from the *notes* of the windows over them. Where a note
depends on x, a forward launch writes it first: as a one-byte tag if that can be.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from strida.backends.gpu.codegen.calling import GpuArguments, launch_of
from strida.backends.gpu.kernels.pooling import Ends, folding
from strida.backends.gpu.kernels.streams import StreamConfig, lane_numbers, lanes_for, own_index
from strida.backends.gpu.kernels.windows import Grid, Space, largest_index
from strida.core.dtypes import DType
from strida.core.rounding import CACHE_LINE, round_up
from strida.core.spec import Spec, Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.control import loop
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import TRUE, Expr, constant, where
from strida.kernel.lib.window.choice import gradient_for, reducer_for
from strida.kernel.lib.window.gradients import Cells, Gradient
from strida.kernel.lib.window.nest import Nest, Six
from strida.kernel.lib.window.parameters import parameter_sizes
from strida.kernel.lib.window.reducer import State
from strida.ops.computation import Fused
from strida.ops.pooling.attributes import Pooling, position_of_dy
from strida.ops.pooling.operators import TAG, with_tags


class Config(NamedTuple):
    """The arrays are x, dx, and then either the notes, or else dy and any tags."""

    gradient: Gradient
    grid: Grid
    streams: tuple[StreamConfig, ...]


def plan(
    inputs: Sequence[Strided], outputs: Sequence[Strided], pooling: Pooling | Fused
) -> list[Launch] | None:
    if isinstance(pooling, Fused):
        return None
    arrays, at_dx = [*inputs, *outputs], len(inputs)
    at_dy = position_of_dy(len(inputs))
    at_x = 0 if pooling.gradient_reads_x else at_dx  # dx stands in where x is not read.
    x, dy, dx = (arrays[n] for n in (at_x, at_dy, at_dx))
    geometry, is_tagged = pooling.geometry(x.shape), pooling.tags
    pooling = pooling if is_tagged else with_tags([x.spec], pooling)
    gradient = gradient_for(pooling, geometry, x.dtype, dy.dtype)
    # With tags from the forward pass, or a rule that folds nothing, one launch collects.
    if is_tagged or not (pooling.tags or gradient.reducer.fields):
        order = [at_x, at_dx, at_dy, 0] if is_tagged else [at_x, at_dx, at_dy]
        launch = _collecting([arrays[n] for n in order], pooling, gradient)
        return [launch._replace(buffers=tuple((n, 0) for n in order))]

    # Otherwise a first launch leaves a tag or a note for each window in the workspace.
    types = [TAG] if pooling.tags else list(map(_dtype, gradient.fields))
    notes = [Strided.dense(Spec(dy.shape, dtype), dx.memory_order()) for dtype in types]
    room = round_up(max(note.spec.nbytes for note in notes), CACHE_LINE)
    workspace = [(len(arrays), n * room) for n in range(len(notes))]
    if pooling.tags:
        reducer = reducer_for(pooling, geometry, x.dtype)
        first = folding([x, *notes], pooling, reducer, Ends(skips_value=True))
        read_first, read_second = [at_x], [at_dx, at_dx, at_dy]
    else:
        first = folding([x, dy, *notes], pooling, gradient.reducer, Ends(noting=gradient))
        read_first, read_second = [at_x, at_dy], [at_x, at_dx]
    second = _collecting([*(arrays[n] for n in read_second), *notes], pooling, gradient)
    return [
        launch._replace(
            buffers=(*((n, 0) for n in read), *workspace), workspace_bytes=room * len(notes)
        )
        for launch, read in ((first, read_first), (second, read_second))
    ]


def _dtype(type: Type) -> DType:
    return np.dtype(f"{type.kind}{type.bits}")


def _collecting(arrays: Sequence[Strided], pooling: Pooling, gradient: Gradient) -> Launch:
    dx = arrays[1]
    nest = Nest.of(pooling.geometry(dx.shape), arrays, pooling.tags)
    has_channels = nest.inputs.c > 1
    grid = Grid(
        nest.forms, lanes_for(nest.inputs.c if has_channels else nest.inputs.w, dx.dtype.itemsize)
    )
    streams = tuple(
        grid.stream(Type.of(array.dtype), strides, grid.lanes if n < 2 or has_channels else 1)
        for n, (array, strides) in enumerate(zip(arrays, nest.strides, strict=True))
    )
    sizes = grid.sizes(nest, nest.inputs)
    config = Config(gradient, grid, streams)
    largest, parameters = largest_index(nest), parameter_sizes(pooling, arrays[0].dtype)
    return launch_of(generate, config, sizes, sizes["threads"], arrays, largest, parameters)


def generate(target: Any, config: Config, arguments: Any, block: Expr) -> None:
    _Kernel(config, arguments).emit(block)


class _Kernel:
    def __init__(self, config: Config, arguments: GpuArguments) -> None:
        self.gradient = config.gradient.bound(arguments)
        self.grid, self.arguments = config.grid, arguments
        self.space = Space(arguments, config.grid)
        self.x, self.dx, *self.notes = self.space.streams(config.streams)

    def emit(self, block: Expr) -> None:
        space, gradient, lanes = self.space, self.gradient, self.grid.lanes
        cell = space.first_cell(own_index(self.arguments, block))
        is_row = lanes > 1 and self.grid.lane_axis == "w"
        own = cell._replace(w=cell.w + lane_numbers(lanes)) if is_row else cell
        values = constant(0, gradient.total)
        if gradient.reads_values:
            values = self.x.load(space.position(cell))
        cells = Cells(values, space.index(own).to)
        total = Variable(constant(0, gradient.total.vector(lanes)))
        with ExitStack() as loops:
            d = loops.enter_context(space.axes.d.each_window_with(cell.d))
            h = loops.enter_context(space.axes.h.each_window_with(cell.h))
            if is_row:
                w = loops.enter_context(loop(*space.axes.w.windows_over(cell.w, cell.w + lanes)))
            else:
                w = loops.enter_context(space.axes.w.each_window_with(cell.w))
            amount, is_due = gradient.share(self._note(cell._replace(d=d, h=h, w=w)), cells)
            is_due &= self._covers(w, own.w) if is_row else TRUE
            total.set(where(is_due, total.get() + amount, total.get()))
        self.dx.store(space.position(cell), gradient.settle(total.get(), values))

    def _covers(self, window: Expr, cells: Expr) -> Expr:
        taps = self.space.axes.w.taps(window)
        offsets = cells - taps.first
        return (offsets >= 0) & (offsets < taps.length * taps.step) & (offsets % taps.step == 0)

    def _note(self, window: Six[Expr]) -> State:
        gradient = self.gradient
        loaded = tuple(stream.load(self.space.position(window)) for stream in self.notes)
        if gradient.reducer.fields:
            return loaded
        dy, *tags = loaded
        results = tuple(tags) or gradient.reducer.finish((), self.space.counts(window))
        return gradient.note(results, dy.to(gradient.total))
