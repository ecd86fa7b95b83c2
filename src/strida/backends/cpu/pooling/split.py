"""The schedules for global pooling that has too few results to share among threads.

A first launch cuts the windows into parts along one axis, and writes each part's state to the
workspace. A second combines them. The parts depend on the sizes alone, and so do the results.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.pooling.reduction import ForwardSchedule, WindowReduction, Workload
from strida.backends.cpu.pooling.scratch import ScratchView, StateBuffer, dense_strides
from strida.backends.cpu.pooling.tiles import FEWEST_TILES, Box
from strida.backends.cpu.pooling.views import WindowSpot
from strida.core.dims import smaller
from strida.core.rounding import ceil_div
from strida.core.window import Windows
from strida.kernel.lang.control import loop
from strida.kernel.lang.types import UINT8
from strida.kernel.lib.window.nest import Six, WindowNest
from strida.kernel.lib.window.reducer import State, StateVariable

# Smaller windows are finished before a second launch would pay.
FEWEST_TAPS = 2**16
MOST_PARTS = 32
SHORTEST_AXIS = 2 * FEWEST_TILES


class Split(NamedTuple):
    """The cut of each window into parts, along an axis that it spans."""

    axis: str
    nest: WindowNest  # Its windows are the parts, and its results lie in the workspace.

    @classmethod
    def choose(cls, nest: WindowNest, chunks: int) -> "Split | None":
        """`chunks` are those of the launch that is not split."""
        whole = [axis for axis, config in nest.configs._asdict().items() if config.kind == "whole"]
        if not whole or nest.volume < FEWEST_TAPS or chunks >= FEWEST_TILES:
            return None
        axis = next((axis for axis in whole if getattr(nest.inputs, axis) >= SHORTEST_AXIS), None)
        if axis is None:
            return None
        size = getattr(nest.inputs, axis)
        length = ceil_div(size, smaller(MOST_PARTS, size // 2))
        parts = Windows(size, ceil_div(size, length), length, length)
        nest = nest._replace(windows=nest.windows._replace(**{axis: parts}))
        x, *results = nest.strides
        return cls(axis, nest._replace(strides=(x, *[dense_strides(nest.outputs)] * len(results))))

    def sizes(self) -> dict[str, int]:
        """What both launches must know of the workspace."""
        outputs = self.nest.outputs
        sizes = dense_strides(outputs)._asdict()
        sizes |= {"count": getattr(outputs, self.axis), "states": math.prod(outputs)}
        return {f"parts.{name}": size for name, size in sizes.items()}

    def workspace_bytes(self, workload: Workload) -> int:
        return StateBuffer.bytes(workload.reducer.fields, math.prod(self.nest.outputs))


@dataclass(frozen=True)
class Parts(ForwardSchedule):
    """The first launch, in which another schedule reduces the parts."""

    inner: ForwardSchedule
    workspace: int  # Its position among the buffers.

    def steps(self, nest: WindowNest) -> list[int]:
        return self.inner.steps(nest)

    def grain(self, nest: WindowNest) -> Six[int]:
        return self.inner.grain(nest)

    def scratch(self, workload: Workload, tile: Six[int]) -> tuple[int, dict[str, int]]:
        return self.inner.scratch(workload, tile)

    def emit(self, reduction: WindowReduction, box: Box) -> None:
        views = _states_of_parts(reduction, self.workspace)

        def store(spot: WindowSpot, state: State) -> None:
            for view, value in zip(views, state, strict=True):
                view.store(spot, value)

        self.inner.emit(reduction.partial(reduction.space, store, reduction.scratch), box)


@dataclass(frozen=True)
class Merged(ForwardSchedule):
    """The second launch. It has so few states to combine that it takes one at a time."""

    axis: str
    workspace: int

    def steps(self, nest: WindowNest) -> list[int]:
        return [0] * len(nest.strides)

    def grain(self, nest: WindowNest) -> Six[int]:
        return nest.outputs

    def emit(self, reduction: WindowReduction, box: Box) -> None:
        views, reducer = _states_of_parts(reduction, self.workspace), reduction.reducer
        with box.each_element() as window:
            total = StateVariable(reducer.empty(1))
            with loop(0, reduction.space.size("parts.count")) as part:
                spot = WindowSpot(window._replace(**{self.axis: part}), Lanes(1))
                total.set(reducer.combine(total.get(), tuple(view.load(spot) for view in views)))
            reduction.write_results(WindowSpot(window, Lanes(1)), total.get())


def _states_of_parts(reduction: WindowReduction, workspace: int) -> list[ScratchView]:
    space = reduction.space
    memory = space.arguments.buffer(workspace, UINT8)
    buffer = StateBuffer(memory, reduction.reducer.fields, space.size("parts.states"))
    strides = Six(*(space.size(f"parts.{axis}") for axis in Six._fields))
    return [ScratchView(reduction.target, field, strides) for field in buffer.fields]
