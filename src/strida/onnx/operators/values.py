"""How operators get at values that they must know, and make small ones."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from strida.core.dtypes import Array, DType
from strida.core.errors import TracingError
from strida.functions.views import broadcast_to
from strida.tensor.symbolic import Symbolic
from strida.tensor.tensor import ArrayLike, Tensor, wrap
from strida.transforms.recorder import Traced

# A list is a sequence, and None is an empty optional or an input that is left out.
OnnxValue: TypeAlias = Tensor | list[Tensor] | None

ADVICE = "so it has no gradient and cannot be traced; run this model outside jit and grad"


class GraphBreak(TracingError):
    """The node cannot be part of a trace."""


class NeedsSpecialisation(GraphBreak):
    """The node could be traced if this value were a constant."""

    def __init__(self, value: Tensor) -> None:
        super().__init__(f"it needs the numbers in one of its inputs, {ADVICE}")
        self.value = value


def _data_of(x: ArrayLike) -> Array | None:
    if isinstance(x, Symbolic):
        return x._value.data if isinstance(x, Traced) else None
    return x._array if isinstance(x, Tensor) else np.asarray(x)


def is_known(x: Tensor) -> bool:
    """Whether its numbers can be read without a graph break."""
    return not isinstance(x, Symbolic) or _data_of(x) is not None


def specialised(x: ArrayLike) -> Array:
    """An attribute, or an input that seldom changes: the model is traced for each of its values."""
    if (data := _data_of(x)) is None:
        assert isinstance(x, Tensor)
        raise NeedsSpecialisation(x)
    return data


def concrete_if_known(x: Tensor) -> Tensor:
    return x if (data := _data_of(x)) is None else wrap(data)


def ints(x: ArrayLike) -> list[int]:
    return [int(n) for n in specialised(x).reshape(-1).tolist()]


def number(x: ArrayLike) -> Any:
    return specialised(x).item()


def on_host(x: Tensor) -> Array:
    """The data, for an operator that runs as a host step."""
    if (data := _data_of(x)) is None:
        raise GraphBreak(f"it needs the data of its input, {ADVICE}")
    return data


def tensor(value: object, dtype: DType | type | str | None = None) -> Tensor:
    return wrap(np.asarray(value, dtype))


def filled(value: object, shape: Iterable[int], dtype: DType) -> Tensor:
    return broadcast_to(tensor(value, dtype), tuple(shape))


def along(vector: Tensor, axis: int, ndim: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of an array of this rank."""
    return vector.reshape(vector.size, *[1] * (ndim - axis % ndim - 1))
