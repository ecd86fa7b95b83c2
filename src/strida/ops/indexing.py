"""Indexing with arrays of integers: reading, assigning, and their gradients.

A key has one entry for each of the leading axes: True takes the next array of indices, and False
takes the whole axis. As in NumPy, the indices broadcast together, and their axes stand where the
indexed axes stood if those are neighbours, and first otherwise.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from strida.core import dtypes, shapes
from strida.core.dtypes import Array
from strida.core.errors import BoundsError, ShapeError
from strida.core.spec import Shape, Spec
from strida.ops import traits
from strida.ops.attributes import GatherKey, IndexedAxes, ScatterKey
from strida.ops.definition import define
from strida.ops.derivatives import ALL_INPUTS, Derivative, Gradients
from strida.ops.emitting import Operators, TensorLike
from strida.ops.views import infer_broadcast


def _numpy_key(key: IndexedAxes, indices: Sequence[Array]) -> tuple[Any, ...]:
    for index in indices:  # NumPy would count these from the end.
        if index.dtype == np.uint64 and index.max(initial=0) >= 2**63:
            raise IndexError(f"index {index.max()} is out of bounds")
    remaining = iter(indices)
    return tuple([next(remaining) if indexed else slice(None) for indexed in key])


def _gather(arrays: Sequence[Array], key: IndexedAxes) -> Array:
    x, *indices = arrays
    if any(index.dtype.kind not in "iu" for index in indices):
        raise TypeError("indices must be integers")
    if len(indices) == 1 and x.ndim and x.flags.c_contiguous and indices[0].dtype != np.uint64:
        return x.take(indices[0], key.index(True))
    picked: Array = x[_numpy_key(key, indices)]
    return picked


def place_of_indices(key: IndexedAxes) -> int:
    """Where the axes of the indices start in the result."""
    indexed = [axis for axis, is_indexed in enumerate(key) if is_indexed]
    return indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0


def _infer_gather(specs: Sequence[Spec], key: IndexedAxes) -> Spec:
    x, *indices = specs
    if len(key) > x.ndim:
        raise BoundsError(f"there are {len(key)} indices for shape {x.shape}")
    if sum(map(bool, key)) != len(indices):
        raise ShapeError(f"there are {len(indices)} arrays of indices for the axes {key}")
    for index in indices:
        dtypes.require(index.dtype, dtypes.SIGNED + dtypes.UNSIGNED, "an array of indices")
    common = shapes.broadcast(*(index.shape for index in indices))
    whole = [size for axis, size in enumerate(x.shape) if axis >= len(key) or not key[axis]]
    place = place_of_indices(key)
    return Spec((*whole[:place], *common, *whole[place:]), x.dtype)


def _scatter_add(arrays: Sequence[Array], shape: Shape, key: IndexedAxes) -> Array:
    values, *indices = arrays
    result = np.zeros(shape, dtypes.accumulator(values.dtype))
    # Left to broadcast the values itself, NumPy may read past their end, or crash.
    places = _infer_gather([Spec(array.shape, array.dtype) for array in (result, *indices)], key)
    if values.shape != places.shape:
        values = np.broadcast_to(values, places.shape)
    np.add.at(result, _numpy_key(key, indices), values)
    return result.astype(values.dtype, copy=False)


def _infer_scatter_add(specs: Sequence[Spec], shape: Shape, key: IndexedAxes) -> Spec:
    values, *indices = specs
    result = Spec(shapes.as_shape(shape), values.dtype)
    infer_broadcast(values, _infer_gather([result, *indices], key).shape)
    return result


def _scatter(arrays: Sequence[Array], key: IndexedAxes) -> Array:
    x, values, *indices = arrays
    specs = [Spec(array.shape, array.dtype) for array in arrays]
    result = x.astype(_infer_scatter(specs, key).dtype)
    # NumPy assigns in its operands' memory order, which decides the winner of repeated indices.
    indices = [index.copy("C") for index in np.broadcast_arrays(*indices)]
    values = np.broadcast_to(values, _infer_gather([specs[0], *specs[2:]], key).shape).copy("C")
    result[_numpy_key(key, indices)] = values
    return result


def _infer_scatter(specs: Sequence[Spec], key: IndexedAxes) -> Spec:
    x, values, *indices = specs
    infer_broadcast(values, _infer_gather([x, *indices], key).shape)
    return Spec(x.shape, dtypes.promoted(x.dtype, values.dtype))


def _scatter_gradients(
    f: Operators,
    dy: TensorLike,
    indices: Sequence[TensorLike],
    wanted: Sequence[bool],
    key: IndexedAxes,
) -> Gradients:
    indices, zero = indices[1:], np.zeros((), dy.dtype)  # The tape counts the values among them.
    dx = f.scatter(dy, zero, *indices, key=key) if wanted[0] else None
    dvalues = _gradient_of_winners(f, dy, indices, key) if wanted[1] else None
    return [dx, dvalues, *[None] * len(indices)]


def _gradient_of_winners(
    f: Operators, dy: TensorLike, indices: Sequence[TensorLike], key: IndexedAxes
) -> TensorLike:
    """A value that a later one overwrote gets none. Scattering their positions finds those."""
    picked = f.gather(dy, *indices, key=key)
    positions = f.positions_like(picked, dtype=dtypes.INT64)
    winners = f.scatter(f.positions_like(dy, dtype=dtypes.INT64), positions, *indices, key=key)
    return f.where(f.gather(winners, *indices, key=key) == positions, picked, 0)


def _gather_derivative(
    f: Operators, dy: TensorLike, indices: Sequence[TensorLike], shape: Shape, key: IndexedAxes
) -> TensorLike:
    return f.scatter_add(dy, *indices, to=shape, key=key)


# fmt: off
GATHER = define("gather", "The elements at arrays of indices", _gather, _infer_gather,
                Derivative("indices shape key", _gather_derivative), is_variadic=True,
                record=GatherKey, traits=[traits.INDEXING, traits.WRITES_ANY_STRIDES])
define("scatter_add", "Zeros, with values added at arrays of indices", _scatter_add,
       _infer_scatter_add,
       Derivative("indices key", lambda f, dy, indices, key: f.gather(dy, *indices, key=key)),
       is_variadic=True, record=ScatterKey, traits=[traits.INDEXING])
define("scatter", "A copy, with values assigned at arrays of indices; the last index wins",
       _scatter, _infer_scatter,
       Derivative("indices wanted key", _scatter_gradients, of=ALL_INPUTS),
       is_variadic=True, record=GatherKey, traits=[traits.INDEXING])
# fmt: on
