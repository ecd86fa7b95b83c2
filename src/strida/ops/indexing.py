"""Indexing with arrays of integers, and its gradient.

A key has one entry for each of the leading axes: True takes the next array of indices, and False
takes the whole axis. As in NumPy, the indices broadcast together, and their axes stand where the
indexed axes stood if those are neighbours, and first otherwise.
"""

from typing import Any

import numpy as np

from strida.core import dtypes, shapes
from strida.core.dtypes import Array
from strida.core.errors import BoundsError, ShapeError
from strida.core.spec import Spec
from strida.ops import traits
from strida.ops.attributes import GatherKey, IndexedAxes, ScatterKey
from strida.ops.definition import Operators, define, fitted
from strida.ops.registry import Emit
from strida.ops.views import infer_broadcast


def _numpy_key(key: IndexedAxes, indices: Any) -> tuple[Any, ...]:
    for index in indices:  # NumPy would count these from the end.
        if index.dtype == np.uint64 and index.max(initial=0) >= 2**63:
            raise IndexError(f"index {index.max()} is out of bounds")
    remaining = iter(indices)
    return tuple([next(remaining) if indexed else slice(None) for indexed in key])


def _gather(x: Array, *rest: Any) -> Any:
    *indices, key = rest
    if any(index.dtype.kind not in "iu" for index in indices):
        raise TypeError("indices must be integers")
    if len(indices) == 1 and x.ndim and x.flags.c_contiguous and indices[0].dtype != np.uint64:
        return x.take(indices[0], key.index(True))
    return x[_numpy_key(key, indices)]


def place_of_indices(key: IndexedAxes) -> int:
    """Where the axes of the indices start in the result."""
    indexed = [axis for axis, is_indexed in enumerate(key) if is_indexed]
    return indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0


def _infer_gather(x: Spec, *rest: Any) -> Spec:
    *indices, key = rest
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


def _scatter_add(values: Array, *rest: Any) -> Array:
    *indices, shape, key = rest
    result = np.zeros(shape, dtypes.accumulator(values.dtype))
    # Left to broadcast the values itself, NumPy may read past their end, or crash.
    places = _infer_gather(*[Spec(array.shape, array.dtype) for array in (result, *indices)], key)
    if values.shape != places.shape:
        values = np.broadcast_to(values, places.shape)
    np.add.at(result, _numpy_key(key, indices), values)
    return result.astype(values.dtype, copy=False)


def _infer_scatter_add(values: Spec, *rest: Any) -> Spec:
    *indices, shape, key = rest
    result = Spec(shapes.as_shape(shape), values.dtype)
    infer_broadcast(values, _infer_gather(result, *indices, key).shape)
    return result


def _saved_indices(saved: Any, count: int) -> list[Any]:
    return [saved[f"x{number}"] for number in range(2, count + 1)]


def _gather_gradient(emit: Emit, saved: Any, specs: Any, attributes: GatherKey) -> tuple[Any, ...]:
    if not dtypes.is_float(specs[0].dtype):
        return (None,) * len(specs)
    f, indices = Operators(emit), _saved_indices(saved, len(specs))
    dx = f.scatter_add(saved["dy"], *indices, to=specs[0].shape, key=attributes.key)
    return (fitted(f, dx, specs[0]), *[None] * len(indices))


def _scatter_gradient(
    emit: Emit, saved: Any, specs: Any, attributes: ScatterKey
) -> tuple[Any, ...]:
    if not dtypes.is_float(specs[0].dtype):
        return (None,) * len(specs)
    f, indices = Operators(emit), _saved_indices(saved, len(specs))
    gathered = f.gather(saved["dy"], *indices, key=attributes.key)
    return (fitted(f, gathered, specs[0]), *[None] * len(indices))


# fmt: off
GATHER = define("gather", "The elements at arrays of indices", _gather, _infer_gather,
                gradient=_gather_gradient, needs=("dy", "indices"), record=GatherKey,
                traits=[traits.INDEXING, traits.WRITES_ANY_STRIDES])
define("scatter_add", "Zeros, with values added at arrays of indices", _scatter_add,
       _infer_scatter_add, gradient=_scatter_gradient, needs=("dy", "indices"),
       record=ScatterKey, traits=[traits.INDEXING])
# fmt: on
