"""The backward pooling kernel. Each thread owns a few elements of dx, so it needs no atomics.

A thread sums its elements' shares from the saved states of the windows over them. Where a state
depends on x, a forward launch writes it first, as a one-byte local argmax if possible.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from strida.backends.gpu.codegen.calling import GpuArguments, launch_of
from strida.backends.gpu.kernels.accessors import AccessorConfig, lane_numbers, lanes_for, own_index
from strida.backends.gpu.kernels.pooling import Ends, forward_launch
from strida.backends.gpu.kernels.windows import Grid, ThreadSpace, largest_index
from strida.backends.gpu.target import GpuTarget
from strida.core.dims import larger
from strida.core.dtypes import DType
from strida.core.rounding import CACHE_LINE, round_up
from strida.core.spec import Spec, Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.control import loop
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import TRUE, Expr, constant, where
from strida.kernel.lib.window.choice import gradient_for, reducer_for
from strida.kernel.lib.window.gradients import Gradient, InputElements
from strida.kernel.lib.window.nest import Six, WindowNest
from strida.kernel.lib.window.parameters import parameter_sizes
from strida.kernel.lib.window.reducer import State
from strida.ops.computation import Fused
from strida.ops.pooling.attributes import Pooling, position_of_dy
from strida.ops.pooling.operators import LOCAL_ARGMAX, with_local_argmax


class Config(NamedTuple):
    """The arrays are x, dx, and then either the saved states, or dy and any local argmax."""

    gradient: Gradient
    grid: Grid
    accessors: tuple[AccessorConfig, ...]


def plan(
    target: GpuTarget,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    pooling: Pooling | Fused[Pooling],
) -> list[Launch] | None:
    if isinstance(pooling, Fused):
        return None
    arrays, at_dx = [*inputs, *outputs], len(inputs)
    at_dy = position_of_dy(len(inputs))
    at_x = 0 if pooling.gradient_reads_x else at_dx  # dx stands in where x is not read.
    x, dy, dx = (arrays[n] for n in (at_x, at_dy, at_dx))
    geometry, has_argmax = pooling.geometry(x.shape), pooling.local_argmax
    pooling = pooling if has_argmax else with_local_argmax([x.spec], pooling)
    gradient = gradient_for(pooling, geometry, x.dtype, dy.dtype)
    # With an argmax from the forward pass, or a rule that reduces nothing, one launch is enough.
    if has_argmax or not (pooling.local_argmax or gradient.reducer.fields):
        order = [at_x, at_dx, at_dy, 0] if has_argmax else [at_x, at_dx, at_dy]
        launch = _backward_launch([arrays[n] for n in order], pooling, gradient)
        return [launch._replace(buffers=tuple((n, 0) for n in order))]

    # Otherwise a first launch saves each window's argmax or state in the workspace.
    types = [LOCAL_ARGMAX] if pooling.local_argmax else list(map(_dtype, gradient.fields))
    saved_states = [Strided.dense(Spec(dy.shape, dtype), dx.memory_order()) for dtype in types]
    room = round_up(larger(*(saved.spec.nbytes for saved in saved_states)), CACHE_LINE)
    workspace = [(len(arrays), n * room) for n in range(len(saved_states))]
    if pooling.local_argmax:
        reducer = reducer_for(pooling, geometry, x.dtype)
        first = forward_launch(target, [x, *saved_states], pooling, reducer, Ends(skips_value=True))
        read_first, read_second = [at_x], [at_dx, at_dx, at_dy]
    else:
        first = forward_launch(
            target, [x, dy, *saved_states], pooling, gradient.reducer, Ends(saving=gradient)
        )
        read_first, read_second = [at_x, at_dy], [at_x, at_dx]
    second = _backward_launch([*(arrays[n] for n in read_second), *saved_states], pooling, gradient)
    return [
        launch._replace(
            buffers=(*((n, 0) for n in read), *workspace), workspace_bytes=room * len(saved_states)
        )
        for launch, read in ((first, read_first), (second, read_second))
    ]


def _dtype(type: Type) -> DType:
    return np.dtype(f"{type.kind}{type.bits}")


def _backward_launch(arrays: Sequence[Strided], pooling: Pooling, gradient: Gradient) -> Launch:
    dx = arrays[1]
    nest = WindowNest.of(pooling.geometry(dx.shape), arrays, pooling.local_argmax)
    has_channels = nest.inputs.c > 1
    grid = Grid(
        nest.configs, lanes_for(nest.inputs.c if has_channels else nest.inputs.w, dx.dtype.itemsize)
    )
    accessors = tuple(
        grid.accessor(Type.of(array.dtype), strides, grid.lanes if n < 2 or has_channels else 1)
        for n, (array, strides) in enumerate(zip(arrays, nest.strides, strict=True))
    )
    sizes = grid.sizes(nest, nest.inputs)
    config = Config(gradient, grid, accessors)
    largest, parameters = largest_index(nest), parameter_sizes(pooling, arrays[0].dtype)
    return launch_of(generate, config, sizes, sizes["threads"], arrays, largest, parameters)


def generate(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    _BackwardKernel(config, arguments).emit(block)


class _BackwardKernel:
    def __init__(self, config: Config, arguments: GpuArguments) -> None:
        self.gradient = config.gradient.bound(arguments)
        self.grid, self.arguments = config.grid, arguments
        self.space = ThreadSpace(arguments, config.grid)
        self.x, self.dx, *self.saved_states = self.space.accessors(config.accessors)

    def emit(self, block: Expr) -> None:
        space, gradient, lanes = self.space, self.gradient, self.grid.lanes
        element = space.first_element(own_index(self.arguments, block))
        is_row = lanes > 1 and self.grid.lane_axis == "w"
        own = element._replace(w=element.w + lane_numbers(lanes)) if is_row else element
        values = constant(0, gradient.total)
        if gradient.reads_values:
            values = self.x.load(space.position(element))
        elements = InputElements(values, space.index(own).to)
        total = Variable(constant(0, gradient.total.vector(lanes)))
        with ExitStack() as loops:
            d = loops.enter_context(space.axes.d.each_window_with(element.d))
            h = loops.enter_context(space.axes.h.each_window_with(element.h))
            if is_row:
                w = loops.enter_context(
                    loop(*space.axes.w.windows_over(element.w, element.w + lanes))
                )
            else:
                w = loops.enter_context(space.axes.w.each_window_with(element.w))
            amount, is_due = gradient.share(
                self._saved_state(element._replace(d=d, h=h, w=w)), elements
            )
            is_due &= self._covers(w, own.w) if is_row else TRUE
            total.set(where(is_due, total.get() + amount, total.get()))
        self.dx.store(space.position(element), gradient.settle(total.get(), values))

    def _covers(self, window: Expr, elements: Expr) -> Expr:
        taps = self.space.axes.w.taps(window)
        offsets = elements - taps.first
        return (offsets >= 0) & (offsets < taps.length * taps.step) & (offsets % taps.step == 0)

    def _saved_state(self, window: Six[Expr]) -> State:
        gradient = self.gradient
        loaded = tuple(accessor.load(self.space.position(window)) for accessor in self.saved_states)
        if gradient.reducer.fields:
            return loaded
        dy, *argmax = loaded
        results = tuple(argmax) or gradient.reducer.finish((), self.space.counts(window))
        return gradient.saved_state(results, dy.to(gradient.total))
