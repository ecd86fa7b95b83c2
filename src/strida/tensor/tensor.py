"""The strided array that users hold: what it knows of itself, and how its data gets in and out.

Its operators and most of its methods are functions of other modules, which `methods.py` attaches.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeAlias

import numpy as np

from strida.core import dtypes
from strida.core.device import Device
from strida.core.dtypes import Array, DType
from strida.core.errors import ArgumentError, DTypeError, ShapeError
from strida.core.spec import Shape, Strided
from strida.tensor import dlpack, memory
from strida.tensor.devices import CPU


class HasArray(Protocol):
    """A tensor, or the array of NumPy or of another library."""

    def __array__(self) -> Array: ...


# What a public function takes for an array.
ArrayLike: TypeAlias = HasArray | complex | Sequence["ArrayLike"]


class Tensor:
    """A strided N-d array. Make one with `asarray`; `np.asarray` and DLPack share its memory."""

    __slots__ = ("__weakref__", "_array", "_is_view")
    _array: Array
    _is_view: bool

    def __init__(self, data: Any) -> None:
        self._array = data.__array__() if isinstance(data, Tensor) else as_array(data).view()
        self._is_view = isinstance(data, Tensor)

    @property
    def shape(self) -> Shape:
        shape: Shape = self._array.shape
        return shape

    @property
    def dtype(self) -> DType:
        return self._array.dtype

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def size(self) -> int:
        return self._array.size

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def device(self) -> Device:
        return CPU

    @property
    def _peer_device(self) -> Device:
        """Where to make an array that is to be used beside it."""
        return self.device

    @property
    def resident(self) -> frozenset[Device]:
        """The devices that hold its current data."""
        return frozenset([self.device])

    @property
    def _strided(self) -> Strided:
        return Strided.of(self._array)

    @property
    def strides(self) -> tuple[int, ...]:
        """The step along each axis, in elements."""
        return self._strided.strides

    @property
    def order(self) -> str | None:
        """Whether the elements are dense in "C" or "F" order; None for any other arrangement."""
        strided, axes = self._strided, tuple(range(self.ndim))
        c, f = (Strided.dense(strided.spec, order) for order in (axes, axes[::-1]))
        if self.size <= 1 or strided == c:
            return "C"
        # A single row or column is dense both ways, but its strides still say how it was made.
        if strided == f:
            return "F"
        strides = strided.strides_in(0)
        return "C" if strides == c.strides_in(0) else "F" if strides == f.strides_in(0) else None

    @property
    def is_view(self) -> bool:
        """Whether it was made from another array by indexing or rearranging, without a copy."""
        return self._is_view

    @property
    def is_scalar(self) -> bool:
        """One element, whatever the number of axes."""
        return self.size == 1

    @property
    def is_row_vector(self) -> bool:
        return not self.is_scalar and (self.ndim == 1 or self.shape[:-1] == (1,))

    @property
    def is_column_vector(self) -> bool:
        return not self.is_scalar and self.shape[1:] == (1,)

    @property
    def is_vector(self) -> bool:
        return self.is_row_vector or self.is_column_vector

    @property
    def is_matrix(self) -> bool:
        """Two axes, and neither of extent 1."""
        return self.ndim == 2 and 1 not in self.shape

    def tolist(self) -> Any:
        return self._array.tolist()

    def item(self) -> Any:
        """The only element, as a Python number."""
        array = self._array
        if array.size != 1:
            raise ShapeError(f"a tensor of shape {array.shape} is not a single number")
        return array.item()

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ShapeError(
                f"a tensor of shape {self.shape} is neither true nor false; use any, all or where"
            )
        return bool(self._array)

    def __int__(self) -> int:
        return int(self._real_item())

    def __float__(self) -> float:
        return float(self._real_item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def _real_item(self) -> Any:
        if isinstance(value := self.item(), complex):
            raise DTypeError(f"{value} is not a real number; use real or abs")
        return value

    def __index__(self) -> int:
        array = self._array
        if array.ndim or array.dtype.kind not in "iu":
            raise DTypeError(f"a {array.dtype} tensor of shape {array.shape} is not an integer")
        return int(array)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._real_item(), digits)

    def __len__(self) -> int:
        if not (shape := self.shape):
            raise DTypeError("a tensor without axes has no length, and cannot be iterated")
        return shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        # A view, so that setting the shape or flags of the result leaves this tensor alone.
        return np.asarray(self._array.view(), dtype=dtype, copy=copy)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        consumer = sys._getframe(1).f_globals.get("__name__", "")
        options = {"stream": stream, "max_version": max_version, "dl_device": dl_device}
        return dlpack.export(self._array, options | {"copy": copy}, consumer)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __repr__(self) -> str:
        array = self._array
        body = np.array2string(array, separator=", ", prefix="Tensor(")
        hides_shape = array.size == 0 or array.size > np.get_printoptions()["threshold"]
        shape = f", shape={array.shape}" if hides_shape else ""
        return f"Tensor({body}{shape}, dtype={array.dtype})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    __hash__: ClassVar[None] = None  # type: ignore[assignment]

    if TYPE_CHECKING:

        def _unary(self) -> "Tensor": ...
        def _binary(self, other: Any, /) -> "Tensor": ...
        def _method(self, *arguments: Any, **options: Any) -> "Tensor": ...
        def subtensors(self, axes: Any) -> Sequence["Tensor"]: ...
        def __setitem__(self, key: Any, value: Any) -> None: ...
        def __eq__(self, other: object) -> "Tensor": ...  # type: ignore[override]
        def __ne__(self, other: object) -> "Tensor": ...  # type: ignore[override]

        T: "Tensor"
        mT: "Tensor"
        real: "Tensor"
        imag: "Tensor"
        flat: Any
        __abs__ = __invert__ = __neg__ = __pos__ = _unary
        __getitem__ = __lt__ = __le__ = __gt__ = __ge__ = _binary
        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _binary
        __matmul__ = __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = _binary
        __rpow__ = __rmatmul__ = __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = _binary
        all = any = argmax = argmin = max = mean = min = prod = std = sum = var = _method
        astype = copy = reshape = squeeze = _method
        on = sync = to_device = _method
        assign = permute_ = reshape_ = tile_ = transpose_ = _method


def wrap(array: Array, is_view: bool = False) -> Tensor:
    """A tensor over an array that is addressable, of a supported type, and no one else's object."""
    tensor = _new(Tensor)
    tensor._array = array
    tensor._is_view = is_view
    return tensor


_new = object.__new__


def read(value: Any) -> Array:
    """The elements of anything that strida takes as an array, unchecked."""
    return value._array if isinstance(value, Tensor) else memory.borrow(value)


def as_array(value: Any) -> Array:
    """The same, of a supported type and addressable by kernels."""
    if isinstance(value, Tensor):
        return value._array
    array = value if type(value) is np.ndarray else memory.borrow(value)
    if not dtypes.is_supported(array.dtype):
        dtypes.require(array.dtype, dtypes.ALL, f"this {type(value).__name__}")
    return memory.addressable(array)


def as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else wrap(as_array(value).view())


def writable(value: Any, role: str = "the target") -> Array:
    """The memory of an array that is about to be changed."""
    if type(value) is Tensor:
        array = value._array
    elif isinstance(value, Tensor):
        array = value.__array__()
    elif isinstance(value, memoryview | bytearray) or hasattr(value, "__dlpack__"):
        array = read(value)
    else:
        raise DTypeError(f"{role} must be an array to write into, not a {type(value).__name__}")
    if not array.flags.writeable or (type(value) is not Tensor and dlpack.has_pending_flag(value)):
        raise ArgumentError("cannot write into a read-only array; copy it first")
    return array
