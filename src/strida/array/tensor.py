"""The strided array that users hold."""

from typing import Any

import numpy as np

from strida.array import dlpack
from strida.array.devices import CPU
from strida.core import dtypes
from strida.core.device import Device
from strida.core.dtypes import Array, DType
from strida.core.errors import DTypeError, ShapeError, StridaError, blame
from strida.core.spec import Shape, Spec, Strided
from strida.core.storage import Storage


class Tensor:
    """A strided N-d array. Make one with `asarray`; `np.asarray` and DLPack share its memory."""

    __slots__ = ("__weakref__", "_storage")

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    @property
    def shape(self) -> Shape:
        shape: Shape = self._storage.read().shape
        return shape

    @property
    def dtype(self) -> DType:
        return self._storage.read().dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._storage.read().size

    @property
    def strides(self) -> tuple[int, ...]:
        """The step along each axis, in elements."""
        return Strided.of(self._storage.read()).strides

    @property
    def order(self) -> str | None:
        """Whether the elements are dense in "C" or "F" order; None for any other arrangement."""
        flags = self._storage.read().flags
        return "C" if flags.c_contiguous else "F" if flags.f_contiguous else None

    @property
    def device(self) -> Device:
        return CPU

    def tolist(self) -> Any:
        return self._storage.read().tolist()

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ShapeError(f"a tensor of shape {self.shape} is neither true nor false")
        return bool(self._storage.read())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        # A view, so that setting the shape or flags of the result leaves this tensor alone.
        return np.asarray(self._storage.read().view(), dtype=dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> object:
        return dlpack.export(self._storage.read(), options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._storage.read().__dlpack_device__()

    def __repr__(self) -> str:
        body = np.array2string(self._storage.read(), separator=", ", prefix="Tensor(")
        return f"Tensor({body}, dtype={self.dtype})"


def asarray(obj: object, /, *, dtype: Any = None) -> Tensor:
    """A tensor over an array, DLPack object, buffer or nested list, sharing memory if it can."""
    with blame("asarray"):
        array = read(obj) if dtype is None else _converted(obj, dtype)
        dtypes.require(array.dtype, dtypes.ORDERED, "the array")
    if isinstance(obj, Tensor) and array.dtype == obj.dtype:
        return obj
    return Tensor(Storage(addressable(array).view()))


def _converted(obj: object, dtype: Any) -> Array:
    """Arrays are cast as NumPy casts them, but a Python integer that does not fit is an error."""
    try:
        return np.asarray(obj if isinstance(obj, list | tuple | int) else read(obj), dtype)
    except StridaError:
        raise
    except (OverflowError, TypeError, ValueError) as error:
        raise DTypeError(f"cannot convert this {type(obj).__name__} to {dtype}: {error}") from None


def read(value: Any) -> Array:
    """The elements of anything that strida takes as an array."""
    if isinstance(value, Tensor):
        return value._storage.read()
    if isinstance(value, np.ndarray):
        if hasattr(value, "mask"):
            raise DTypeError(
                "a masked array would lose its mask; pass x.filled(value) with nodata=value"
            )
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        return dlpack.borrow(value)
    try:
        return np.asarray(memoryview(value) if isinstance(value, bytes) else value)
    except ValueError as error:
        raise ShapeError(f"cannot make an array of this {type(value).__name__}: {error}") from None


def is_addressable(dtype: DType, byte_strides: tuple[int, ...]) -> bool:
    """Kernels need native byte order, and strides that are whole elements."""
    return dtype.isnative and not any(stride % (dtype.itemsize or 1) for stride in byte_strides)


def addressable_form(shape: Shape, dtype: DType, byte_strides: tuple[int, ...]) -> Strided:
    """The form of what `addressable` gives for such an array."""
    if is_addressable(dtype, byte_strides):
        return Strided(shape, dtype, tuple(s // (dtype.itemsize or 1) for s in byte_strides))
    order = Strided(shape, dtype, byte_strides).memory_order()
    return Strided.dense(Spec(shape, dtype.newbyteorder("=")), order)


def addressable(array: Array) -> Array:
    """The array itself if kernels can read it, or else a copy that they can."""
    if is_addressable(array.dtype, array.strides):
        return array
    shape, dtype, strides = addressable_form(array.shape, array.dtype, array.strides)
    copy = np.ndarray(shape, dtype, strides=[stride * dtype.itemsize for stride in strides])
    copy[...] = array
    return copy
