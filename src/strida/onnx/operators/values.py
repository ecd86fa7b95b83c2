"""How operators get at values that they must know, and make small ones."""

from contextvars import ContextVar
from typing import Any

import numpy as np

from strida.core.dtypes import Array, DType
from strida.core.errors import TracingError
from strida.functions.views import broadcast_to
from strida.tensor.symbolic import Symbolic
from strida.tensor.tensor import Tensor, wrap
from strida.transforms.recorder import Traced

# Whether the trace is a runner's, which can end at any node. A user's `jit` or `grad` cannot.
IN_SEGMENT = ContextVar("in_segment", default=False)
# A longer loop is cheaper to run turn by turn than to plan for each length.
MOST_UNROLLED_TURNS = 8
ADVICE = "so it has no gradient and cannot be traced; run this model outside jit and grad"


class GraphBreak(TracingError):
    """The node cannot be part of a trace."""


class NeedsSpecialisation(GraphBreak):
    def __init__(self, value: Tensor) -> None:
        super().__init__(f"it needs the numbers in one of its inputs, {ADVICE}")
        self.value = value


def _data_of(x: Any) -> Array | None:
    if isinstance(x, Symbolic):
        return x._value.data if isinstance(x, Traced) else None
    return x._array if isinstance(x, Tensor) else np.asarray(x)


def known(x: Any) -> Array:
    """An attribute, or an input that seldom changes: code is planned for each of its values."""
    if (data := _data_of(x)) is None:
        raise NeedsSpecialisation(x)
    return data


def concrete_if_known(x: Tensor) -> Tensor:
    return x if (data := _data_of(x)) is None else wrap(data)


def ints(x: Any) -> list[int]:
    return [int(n) for n in known(x).reshape(-1).tolist()]


def number(x: Any) -> Any:
    return known(x).item()


def on_host(x: Tensor) -> Array:
    """The data, for an operator that runs alone."""
    if (data := _data_of(x)) is None:
        raise GraphBreak(f"it needs the data of its input, {ADVICE}")
    return data


def unroll(turns: int) -> None:
    """Lets a loop of this many turns go on, or has it run alone."""
    if turns > MOST_UNROLLED_TURNS and IN_SEGMENT.get():
        raise GraphBreak("the loop is too long to unroll")


def tensor(value: Any, dtype: Any = None) -> Tensor:
    return wrap(np.asarray(value, dtype))


def filled(value: Any, shape: Any, dtype: DType) -> Tensor:
    return broadcast_to(tensor(value, dtype), tuple(shape))


def along(vector: Tensor, axis: int, ndim: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of an array of this rank."""
    return vector.reshape(vector.size, *[1] * (ndim - axis % ndim - 1))
