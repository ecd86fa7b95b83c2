"""Fused computations in place of a window kernel's input (prologue) or result (epilogue)."""

from collections.abc import Sequence

from strida.backends.cpu.pooling.row_layout import MOST_CHANNELS
from strida.backends.cpu.pooling.views import ArrayView, WindowSpot
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr
from strida.kernel.lib.evaluation import Evaluation
from strida.kernel.lib.window.nest import Six, WindowNest
from strida.ops.computation import Computation


class Computed:
    """A computation over arrays. An input whose view is None is the kernel's own result."""

    def __init__(self, computation: Computation, views: Sequence[ArrayView | None]) -> None:
        self.computation, self.views = computation, views
        # Read once, before any loop.
        self.scalars = {
            n: view.origin.load() for n, view in enumerate(views) if view and view.config.is_scalar
        }

    def outputs(self, spot: WindowSpot, result: Expr | None = None) -> tuple[Expr, ...]:
        def fetch(number: int) -> Expr | None:
            if number >= len(self.views) or number in self.scalars:
                return self.scalars.get(number)
            if view := self.views[number]:
                return view.load(spot)
            assert result is not None
            return result.to(Type.of(self.computation.inputs[number]))

        values = Evaluation(self.computation, fetch)
        return tuple(values.stored(n).spread(spot.lanes.width) for n in self.computation.outputs)

    def load(self, spot: WindowSpot) -> Expr:
        return self.outputs(spot)[0]


class ComputingSink:
    """The epilogue: a computation of the kernel's result.

    The views are its further inputs, and then its outputs.
    """

    def __init__(self, computation: Computation, views: Sequence[ArrayView]) -> None:
        count = len(computation.inputs) - 1
        self.computed, self.outputs = Computed(computation, [None, *views[:count]]), views[count:]

    def store(self, spot: WindowSpot, value: Expr) -> None:
        for view, output in zip(self.outputs, self.computed.outputs(spot, value), strict=True):
            view.store(spot, output)

    def close(self) -> None:
        for view in self.outputs:
            view.close()


def fits(nest: WindowNest, loaded: int) -> bool:
    """Whether every array can be read by the vectors that suit x and the result."""
    x, result = nest.strides[0], nest.strides[-1]
    has_few_channels = 1 < nest.inputs.c <= MOST_CHANNELS
    for number, strides in enumerate(nest.strides):
        if strides == (x if number < loaded else result) or not any(strides):
            continue
        # Vectors that hold several pixels of a few channels would need a shuffle for each array.
        if has_few_channels or (number < loaded and (strides.d or strides.h or strides.w)):
            return False
    return True


def input_step(strides: Six[int], x: Six[int], x_step: int, channels: int) -> int:
    """The stride between lanes, in an array that `fits` and is read along with x."""
    return x_step if strides == x else strides.c if channels > 1 else 0
