"""An array as a sequence: of its elements, or of its sub-tensors."""

import math
from collections.abc import Iterator, Sequence
from typing import overload

import numpy as np

from strida.core import shapes
from strida.core.dtypes import Array, DTypeLike
from strida.core.errors import BoundsError, blame
from strida.core.spec import Shape
from strida.functions.indexing import parsed
from strida.functions.views import permute_dims, reshape
from strida.ops.views import INDEX
from strida.tensor.eager import composite, compute
from strida.tensor.tensor import ArrayLike, Ints, Tensor, as_array


def _position(index: int, shape: Shape) -> tuple[int, ...]:
    size = math.prod(shape)
    if not -size <= index < size:
        raise BoundsError(f"index {index} is out of range for a sequence of {size}")
    position = []
    for extent in reversed(shape):
        index, rest = divmod(index, extent)
        position.append(rest)
    return tuple(reversed(position))


class Flat:
    """The elements in row-major order, whatever their order in memory, to read and to write."""

    def __init__(self, x: Tensor) -> None:
        # Dense rows make one long row without a copy.
        self._x = reshape(x, -1) if x.order == "C" else x[...]

    def __len__(self) -> int:
        return self._x.size

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: object) -> Tensor:
        selected = self._x[self._unravelled(key)]
        return selected.copy() if selected.is_view else selected

    def __setitem__(self, key: object, value: ArrayLike) -> None:
        self._x[self._unravelled(key)] = value

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return self[:] == other

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return self[:] != other

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(as_array(self._x).ravel(), dtype)

    def _unravelled(self, key: object) -> object:
        shape, size = self._x.shape, self._x.size
        with blame("flat"):
            if isinstance(key, tuple) or key is None:
                raise BoundsError(f"it takes one integer, slice, array or mask, not {key!r}")
            entry = parsed(slice(None) if key is ... else key)
            if isinstance(entry, int):
                return _position(entry, shape)
        if len(shape) == 1:
            return entry
        if isinstance(entry, slice) and entry.step != 0:
            return np.unravel_index(np.arange(*entry.indices(size)), shape)
        return np.unravel_index(_flat_positions(entry, size), shape)


def _flat_positions(entry: object, size: int) -> Array:
    # Indexing a line that takes no memory checks the key against the size.
    Tensor(np.broadcast_to(False, size))[entry]
    array = as_array(entry)
    return (
        np.flatnonzero(array) if array.dtype.kind == "b" else array.astype(np.int64) % (size or 1)
    )


class Subtensors(Sequence[Tensor]):
    """Writable views that each span some axes, in row-major order of the other axes."""

    def __init__(self, x: Tensor, axes: tuple[int, ...]) -> None:
        others = shapes.other_axes(axes, x.ndim)
        self._x = permute_dims(x, others + tuple(sorted(axes)))
        self._grid = self._x.shape[: len(others)]

    def __len__(self) -> int:
        return math.prod(self._grid)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> list[Tensor]: ...
    def __getitem__(self, index: int | slice) -> Tensor | list[Tensor]:
        if isinstance(index, slice):
            return [self[n] for n in range(len(self))[index]]
        with blame("subtensors"):
            return compute(INDEX, self._x, _position(shapes.as_int(index, "index"), self._grid))

    def __setitem__(self, index: int, value: ArrayLike) -> None:
        self[shapes.as_int(index, "index")].assign(value)

    def __repr__(self) -> str:
        return f"<{len(self)} sub-tensors of shape {self._x.shape[len(self._grid) :]}>"


@composite
def subtensors(x: Tensor, axes: Ints) -> Subtensors:
    return Subtensors(x, shapes.as_axes(axes, x.ndim))
