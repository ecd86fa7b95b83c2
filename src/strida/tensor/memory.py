"""Other libraries' memory as NumPy arrays that kernels can address."""

from typing import Any

import numpy as np

from strida.core.dtypes import Array, DType
from strida.core.errors import ShapeError, StridaError
from strida.core.masks import refuse_masked
from strida.core.spec import Shape, Spec, Strided
from strida.tensor import dlpack

# Deciding whether two strided arrays share a byte is NP-hard; past this effort, assume they do.
OVERLAP_EFFORT = 100_000


def borrow(value: Any) -> Array:
    """An array, DLPack object or buffer without a copy, or a new array of numbers or lists."""
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        return dlpack.borrow(value)
    refuse_masked(value)
    if hasattr(type(value), "numblocks"):  # Dask's own conversion drops its chunks' masks.
        value = value.compute()
    try:
        array = np.asanyarray(memoryview(value) if isinstance(value, bytes) else value)
    except StridaError:
        raise
    except ValueError as error:
        raise ShapeError(f"cannot make an array of this {type(value).__name__}: {error}") from None
    if type(array) is not np.ndarray:
        refuse_masked(array)
    return np.asarray(array)


def overlap(a: Array, b: Array) -> bool:
    return bool(np.may_share_memory(a, b, max_work=OVERLAP_EFFORT))  # type: ignore[arg-type]


def is_view_of(result: Array, source: Array) -> bool:
    """For a result of indexing or reshaping, which NumPy gives the base of its source."""
    base = result.base
    return base is not None and (base is source or base is source.base)


def is_addressable(dtype: DType, byte_strides: tuple[int, ...]) -> bool:
    """Kernels need native byte order, and strides that are whole elements."""
    size = dtype.itemsize or 1
    for stride in byte_strides:
        if stride % size:
            return False
    return dtype.isnative


def addressable_strided(shape: Shape, dtype: DType, byte_strides: tuple[int, ...]) -> Strided:
    """The shape, type and strides of what `addressable` gives for such an array."""
    if is_addressable(dtype, byte_strides):
        return Strided(shape, dtype, tuple(s // (dtype.itemsize or 1) for s in byte_strides))
    order = Strided(shape, dtype, byte_strides).memory_order()
    return Strided.dense(Spec(shape, dtype.newbyteorder("=")), order)


def addressable(array: Array) -> Array:
    """The array itself if kernels can read it, or else a copy that they can."""
    if is_addressable(array.dtype, array.strides):
        return array
    shape, dtype, strides = addressable_strided(array.shape, array.dtype, array.strides)
    copy = np.ndarray(shape, dtype, strides=[stride * dtype.itemsize for stride in strides])
    copy[...] = array
    return copy
