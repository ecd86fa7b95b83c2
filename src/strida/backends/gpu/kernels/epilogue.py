"""The fused computation that a product's results pass through as they are stored."""

from collections.abc import Sequence

from strida.backends.gpu.kernels.accessors import Accessor
from strida.core.dtypes import DType
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, where
from strida.kernel.lib.axes import Position
from strida.kernel.lib.evaluation import Evaluation
from strida.ops.computation import Computation


def epilogue_or_copy(after: Computation | None, dtype: DType) -> Computation:
    return after or Computation((dtype,), (), (0,))


def arrays_in(after: Computation) -> int:
    """Its further inputs and its outputs, which are the last arrays of a kernel."""
    return len(after.inputs) - 1 + len(after.outputs)


def store_through(
    after: Computation, accessors: Sequence[Accessor], result: Expr, position: Position
) -> None:
    """`accessors` are all those of the kernel."""
    own = accessors[-arrays_in(after) :]

    def fetch(number: int) -> Expr | None:
        if number == 0:
            return result.to(Type.of(after.inputs[0]))
        return own[number - 1].load(position) if number < len(after.inputs) else None

    values = Evaluation(after, fetch)
    for accessor, number in zip(own[-len(after.outputs) :], after.outputs, strict=True):
        accessor.store(position, values.stored(number))


def picked(values: Sequence[Expr], number: Expr) -> Expr:
    """One of the values, so that an epilogue can be a loop whose code is printed once.

    It compares, since an array with a run-time index would lie in local memory.
    """
    chosen = values[0]
    for n, value in list(enumerate(values))[1:]:
        chosen = where(number == n, value, chosen)
    return chosen
