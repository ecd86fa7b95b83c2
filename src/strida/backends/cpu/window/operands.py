"""Expressions that stand in for the input or the result of a window kernel."""

from collections.abc import Sequence

from strida.backends.cpu.window.row_layout import MOST_CHANNELS
from strida.backends.cpu.window.views import ArrayView, Spot
from strida.kernel.evaluation import Evaluation
from strida.kernel.types import Type
from strida.kernel.values import Value
from strida.kernel.window.nest import Nest, Six
from strida.ops.expression import Expression


class Computed:
    """An expression over arrays. An input without one is the kernel's own result."""

    def __init__(self, expression: Expression, views: Sequence[ArrayView | None]) -> None:
        self.expression, self.views = expression, views
        # Read once, before any loop.
        self.scalars = {
            n: view.origin.load() for n, view in enumerate(views) if view and view.form.is_scalar
        }

    def outputs(self, spot: Spot, result: Value | None = None) -> tuple[Value, ...]:
        def fetch(number: int) -> Value | None:
            if number >= len(self.views) or number in self.scalars:
                return self.scalars.get(number)
            if view := self.views[number]:
                return view.load(spot)
            assert result is not None
            return result.to(Type.of(self.expression.inputs[number]))

        values = Evaluation(self.expression, fetch)
        return tuple(values.stored(n).spread(spot.lanes.width) for n in self.expression.outputs)

    def load(self, spot: Spot) -> Value:
        return self.outputs(spot)[0]


class ComputingSink:
    """An expression of the kernel's result. The views are its further inputs, then its outputs."""

    def __init__(self, expression: Expression, views: Sequence[ArrayView]) -> None:
        count = len(expression.inputs) - 1
        self.computed, self.outputs = Computed(expression, [None, *views[:count]]), views[count:]

    def store(self, spot: Spot, value: Value) -> None:
        for view, output in zip(self.outputs, self.computed.outputs(spot, value), strict=True):
            view.store(spot, output)

    def close(self) -> None:
        for view in self.outputs:
            view.close()


def fits(nest: Nest, loaded: int) -> bool:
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
    """From one lane to the next, in an array that `fits` and is read along with x."""
    return x_step if strides == x else strides.c if channels > 1 else 0
