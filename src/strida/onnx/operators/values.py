"""How operators get at values that they must know, and make small ones."""

import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from strida.compiler.recipes import note_read
from strida.core.dims import has_dims
from strida.core.dtypes import Array, DType
from strida.core.errors import TracingError
from strida.functions.views import broadcast_to
from strida.tensor.symbolic import Symbolic
from strida.tensor.tensor import ArrayLike, Tensor, wrap
from strida.transforms.extents import elements_array
from strida.transforms.recorder import TracedExtents, known_elements, tensor_of_elements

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


def is_known(x: Tensor) -> bool:
    """Whether its numbers can be read without a graph break."""
    return not isinstance(x, Symbolic) or known_elements(x) is not None


def _elements(x: ArrayLike) -> Array:
    if isinstance(x, tuple | list) and has_dims(x):
        return elements_array(x, (len(x),))
    data = known_elements(x) if isinstance(x, Tensor) else np.asarray(x)
    if data is None:
        assert isinstance(x, Tensor)
        raise NeedsSpecialisation(x)
    note_read(data)
    return data


def specialised(x: ArrayLike) -> Array:
    """An attribute, or an input that seldom changes: the model is traced for each of its values."""
    data = _elements(x)
    return data.astype(x.dtype) if type(x) is TracedExtents else data


def concrete_if_known(x: Tensor) -> Tensor:
    """Symbolic extents stay as they are."""
    return wrap(specialised(x)) if type(x) is not TracedExtents and is_known(x) else x


def numbers(x: ArrayLike) -> list[Any]:
    """They may be expressions over symbolic extents."""
    return list(_elements(x).reshape(-1).tolist())


def ints(x: ArrayLike) -> list[int]:
    return list(map(math.trunc, numbers(x)))


def number(x: ArrayLike) -> Any:
    """It may be an expression over symbolic extents."""
    return _elements(x).item()


def on_host(x: Tensor) -> Array:
    """The data, for an operator that runs as a host step."""
    if not is_known(x):
        raise GraphBreak(f"it needs the data of its input, {ADVICE}")
    return specialised(x)


def tensor(value: object, dtype: DType | type | str | None = None) -> Tensor:
    """Of a number or a tuple of numbers, which may be symbolic extents, or of an array."""
    if not has_dims(value):
        return wrap(np.asarray(value, dtype))
    items, shape = (value, (len(value),)) if isinstance(value, tuple | list) else ([value], ())
    return tensor_of_elements(elements_array(items, shape), np.dtype(dtype or np.int64))


def filled(value: object, shape: Iterable[int], dtype: DType) -> Tensor:
    return broadcast_to(tensor(value, dtype), tuple(shape))


def along(vector: Tensor, axis: int, ndim: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of an array of this rank."""
    return vector.reshape(vector.size, *[1] * (ndim - axis % ndim - 1))
