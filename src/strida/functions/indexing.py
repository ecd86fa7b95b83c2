"""Reading parts of an array, by NumPy's rules."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np

from strida.core import shapes
from strida.core.dims import Dim
from strida.core.errors import ArgumentError, BoundsError, ShapeError
from strida.core.masks import refuse_masked
from strida.core.spec import Shape
from strida.functions.creation import arange
from strida.functions.views import moveaxis
from strida.ops.arranging import COPY
from strida.ops.indexing import GATHER, place_of_indices
from strida.ops.searching import NONZERO
from strida.ops.views import INDEX
from strida.tensor.eager import composite, compute, compute_all
from strida.tensor.symbolic import Symbolic
from strida.tensor.tensor import ArrayLike, Tensor, as_tensor, read

__all__ = ["take", "take_along_axis"]

WHOLE = slice(None)
PLAIN_ENTRIES = frozenset({slice, type(None), type(...), np.ndarray, *np.ScalarType})


def numpy_key(key: object) -> Any:
    if type(key) in PLAIN_ENTRIES:
        return key
    if type(key) is tuple:
        for entry in key:
            if type(entry) not in PLAIN_ENTRIES:
                return tuple(map(numpy_key, key))
        return key
    if type(key) is not Tensor or (host := key._host) is None:
        refuse_masked(key)
        # An array that has yet to be computed or read may turn out to be masked.
        is_lazy = hasattr(key, "__array__") and not hasattr(key, "__array_interface__")
        return read(key) if is_lazy and not hasattr(key, "__dlpack__") else key
    # A single integer, as argmax gives, selects a view.
    return host if host.ndim else host[()]


@composite
def index(x: Tensor, key: object) -> Tensor:
    """The same as a view followed by a gather, for all that NumPy cannot index or refuses to."""
    given = [parsed(entry) for entry in (key if isinstance(key, tuple) else (key,))]
    entries = _spelled_out(given, x.shape)
    if not any(isinstance(entry, Tensor) for entry in entries):
        view = compute(INDEX, x, tuple(entries))
        return (
            view if view.ndim or any(entry is ... for entry in given) else compute(COPY, view, "C")
        )

    # Beside an array, an integer counts as one too.
    is_indexed = [isinstance(entry, Tensor | int | Dim) for entry in entries]
    slices = [WHOLE if indexed else e for e, indexed in zip(entries, is_indexed, strict=True)]
    new_axes = [n for n, entry in enumerate(entries) if isinstance(entry, _NewAxisMask)]
    view = compute(INDEX, x, tuple(None if n in new_axes else e for n, e in enumerate(slices)))
    indices = [entry for entry, indexed in zip(entries, is_indexed, strict=True) if indexed]
    result: Tensor = compute_all(GATHER, (view, *indices), tuple(is_indexed))

    # An ellipsis parts the indices even where it stands for no axis, which puts their axes first.
    place = place_of_indices(tuple(is_indexed))
    if (
        place
        and place_of_indices(tuple(isinstance(entry, Tensor | int | Dim) for entry in given)) == 0
    ):
        count = result.ndim - is_indexed.count(False)
        return moveaxis(result, tuple(range(place, place + count)), tuple(range(count)))
    return result


class _NewAxisMask(Tensor):
    """The positions that a lone True or False selects along an axis that it adds."""

    __slots__ = ()


def parsed(entry: object) -> Any:
    """One entry of a key, as an int, a slice of ints, None, the ellipsis, or a tensor."""
    if entry is None or entry is ... or type(entry) in (int, Dim):
        return entry
    if isinstance(entry, slice):
        parts = (entry.start, entry.stop, entry.step)
        return slice(*(p if p is None else shapes.as_int(p, "each part of a slice") for p in parts))
    if isinstance(entry, list | tuple) and not entry:
        return as_tensor(np.empty(0, np.int64))
    tensor = None if isinstance(entry, str | float) else as_tensor(entry)
    if tensor is None or tensor.dtype.kind not in "biu":
        kind = repr(entry) if tensor is None else f"an array of {tensor.dtype}"
        raise BoundsError(f"an index is an integer, slice, None, ... or mask, not {kind}")
    is_integer = (
        not isinstance(tensor, Symbolic)
        and tensor.device.is_host
        and not tensor.ndim
        and tensor.dtype.kind != "b"
    )
    return int(tensor) if is_integer else tensor


def _is_mask(entry: object) -> TypeGuard[Tensor]:
    return isinstance(entry, Tensor) and entry.dtype.kind == "b"


def _axes_used(entry: object) -> int:
    return entry.ndim if _is_mask(entry) else int(entry is not None and entry is not ...)


def _spelled_out(given: Sequence[Any], shape: Shape) -> list[Any]:
    """An entry for each axis, new ones included: no ellipsis, and positions in place of masks."""
    ellipses, used = sum(entry is ... for entry in given), sum(map(_axes_used, given))
    if ellipses > 1:
        raise BoundsError("an index may have only one ellipsis")
    if used > len(shape):
        raise BoundsError(f"there are {used} indices for shape {shape}")
    entries: list[Any] = []
    axis = 0
    for entry in given if ellipses else [*given, ...]:
        count = len(shape) - used if entry is ... else _axes_used(entry)
        if entry is ...:
            entries += [WHOLE] * count
        elif _is_mask(entry):
            entries += _positions(entry, shape[axis : axis + count])
        elif type(entry) in (int, Dim) and not -shape[axis] <= entry < shape[axis]:
            raise BoundsError(f"index {entry} is out of range for axis {axis} of shape {shape}")
        else:
            entries.append(entry)
        axis += count
    return entries


def _positions(mask: Tensor, shape: Shape) -> list[Tensor]:
    if mask.shape != shape:
        raise BoundsError(f"a mask of shape {mask.shape} does not fit axes of shape {shape}")
    if not shape:
        return [_NewAxisMask(np.zeros(int(bool(mask)), np.int64))]
    return list(compute_all(NONZERO, (mask,)))


@composite
def take(x: ArrayLike, indices: ArrayLike, /, *, axis: int | None = None) -> Tensor:
    """The elements at these positions along an axis, which only a vector may leave out."""
    x = as_tensor(x)
    if axis is None and x.ndim != 1:
        raise ArgumentError(f"shape {x.shape} is not a vector, so it needs `axis`")
    axis = 0 if axis is None else shapes.as_axis(axis, x.ndim)
    indices = indices if type(indices) is Tensor and indices._host is not None else parsed(indices)
    result: Tensor = compute_all(GATHER, (x, indices), (False,) * axis + (True,))
    return result


@composite
def take_along_axis(x: ArrayLike, indices: ArrayLike, /, *, axis: int = -1) -> Tensor:
    """For each line along an axis, the elements at that line's own positions."""
    x, indices = as_tensor(x), as_tensor(indices)
    axis = shapes.as_axis(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise ShapeError(f"indices of shape {indices.shape} need as many axes as shape {x.shape}")
    grid = [
        indices if n == axis else arange(size).reshape(size, *(1,) * (x.ndim - n - 1))
        for n, size in enumerate(x.shape)
    ]
    result: Tensor = compute_all(GATHER, (x, *grid), (True,) * x.ndim)
    return result
