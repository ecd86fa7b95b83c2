"""The strided array that users hold.

Most of its methods call the function of the same meaning in `strida.functions`. That package
imports this module, so its modules are looked up in `fn` at each call, when all of them are loaded.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeAlias, TypeGuard

import numpy as np

from strida import functions as fn
from strida.core import dtypes
from strida.core.device import Device
from strida.core.dims import Expression, has_dims
from strida.core.dims.scope import OPEN_TRACES
from strida.core.dtypes import Array, DType, DTypeLike
from strida.core.errors import NUMPY_ERRORS, ArgumentError, DTypeError, ShapeError
from strida.core.spec import Shape, Strided
from strida.tensor import dlpack, memory
from strida.tensor.devices import CPU
from strida.tensor.view import View

if TYPE_CHECKING:
    import strida.functions.arithmetic
    import strida.functions.arranging
    import strida.functions.indexing
    import strida.functions.placing
    import strida.functions.products
    import strida.functions.protocols
    import strida.functions.reductions
    import strida.functions.sequences
    import strida.functions.types
    import strida.functions.views
    import strida.functions.writing  # noqa: F401


class HasArray(Protocol):
    """A tensor, or the array of NumPy or of another library."""

    def __array__(self) -> Array: ...


# What a public function takes for an array.
ArrayLike: TypeAlias = HasArray | complex | Sequence["ArrayLike"]
# One axis or extent, or several.
Ints: TypeAlias = int | Sequence[int]
# What an operator gives: a tensor, or a tuple if it has several results.
Results: TypeAlias = "Tensor | tuple[Tensor, ...]"


class Tensor:
    """A strided N-d array. Make one with `asarray`; `np.asarray` and DLPack share its memory."""

    # A tensor has either `_host` or `_view`. It starts as a plain NumPy array, so that CPU calls
    # pay nothing for devices. When its memory is first used on another device, it and its
    # `_aliases` exchange their arrays for views of one `Storage`: see `stored.view_of`.
    __slots__ = ("__weakref__", "_aliases", "_host", "_is_view", "_view")
    _host: Array | None
    _view: View | None
    # One list for a tensor and all the views that descend from it. None until there is a view.
    _aliases: list[weakref.ref[Tensor]] | None
    _is_view: bool

    def __init__(self, data: ArrayLike) -> None:
        self._view = self._aliases = None
        self._is_view = isinstance(data, Tensor)
        if isinstance(data, Tensor):
            self._host = data.__array__()
            _join_aliases(self, data)
        else:
            self._host = as_array(data).view()

    # What it knows of itself.

    @property
    def shape(self) -> Shape:
        host = self._host
        return self._strided.shape if host is None else host.shape

    @property
    def dtype(self) -> DType:
        host = self._host
        return self._strided.dtype if host is None else host.dtype

    @property
    def ndim(self) -> int:
        host = self._host
        return len(self._strided.shape) if host is None else host.ndim

    @property
    def size(self) -> int:
        host = self._host
        return self._strided.spec.size if host is None else host.size

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def device(self) -> Device:
        return CPU if self._view is None else self._view.device

    @property
    def _peer_device(self) -> Device:
        """Where to make an array that is to be used beside it."""
        return self.device

    @property
    def resident(self) -> frozenset[Device]:
        """The devices that hold its current data."""
        return frozenset([self.device]) if self._view is None else self._view.storage.resident

    @property
    def _strided(self) -> Strided:
        return Strided.of(self._array) if self._view is None else self._view.strided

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

    # Reading its elements.

    @property
    def _array(self) -> Array:
        """Its elements on the host, to read. A stale copy there is refreshed first."""
        if (host := self._host) is not None:
            return host
        assert self._view is not None
        return self._view.on_host()

    def tolist(self) -> Any:
        return self._array.tolist()

    def item(self) -> Any:
        """The only element, as a Python number."""
        array = self._array if self._host is None else self._host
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

    def _real_item(self) -> float:
        value: float | complex = self.item()
        if isinstance(value, complex):
            raise DTypeError(f"{value} is not a real number; use real or abs")
        return value

    def __index__(self) -> int:
        array = self._array
        if array.ndim or array.dtype.kind not in "iu":
            raise DTypeError(f"a {array.dtype} tensor of shape {array.shape} is not an integer")
        return int(array)

    def __round__(self, digits: int | None = None) -> float:
        return round(self._real_item(), digits)

    def __len__(self) -> int:
        if not (shape := self.shape):
            raise DTypeError("a tensor without axes has no length, and cannot be iterated")
        return shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: ArrayLike) -> bool:
        return bool(fn.arithmetic.equal(self, value).any())

    def __repr__(self) -> str:
        array = self._array
        body = np.array2string(array, separator=", ", prefix="Tensor(")
        hides_shape = array.size == 0 or array.size > np.get_printoptions()["threshold"]
        shape = f", shape={array.shape}" if hides_shape else ""
        device = "" if self.device is CPU else f", device={self.device.name!r}"
        return f"Tensor({body}{shape}, dtype={array.dtype}{device})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    # Views. The properties have setters, since `x.T += 1` ends by assigning to `x.T`.

    @property
    def T(self) -> Tensor:
        """All the axes in reverse order."""
        return fn.views.transpose(self)

    @T.setter
    def T(self, value: ArrayLike) -> None:
        self.T[...] = value

    @property
    def mT(self) -> Tensor:
        """The last two axes swapped."""
        return fn.views.matrix_transpose(self)

    @mT.setter
    def mT(self, value: ArrayLike) -> None:
        self.mT[...] = value

    @property
    def real(self) -> Tensor:
        return fn.arithmetic.real(self)

    @real.setter
    def real(self, value: ArrayLike) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Tensor:
        return fn.arithmetic.imag(self)

    @imag.setter
    def imag(self, value: ArrayLike) -> None:
        self.imag[...] = value

    @property
    def flat(self) -> fn.sequences.Flat:
        """The elements in row-major order, to read and to write."""
        return fn.sequences.Flat(self)

    @flat.setter
    def flat(self, value: ArrayLike) -> None:
        self.flat[...] = value

    def __getitem__(self, key: Any) -> Tensor:
        """Slices, None and `...` give a view. Arrays, masks and single elements give a copy."""
        if (host := self._host) is not None and not (OPEN_TRACES and has_dims(key)):
            try:
                result = host[key if type(key) in _PLAIN_KEYS else fn.indexing.numpy_key(key)]
            except NUMPY_ERRORS:
                pass
            else:
                if (base := result.base) is not None and (base is host or base is host.base):
                    return wrap_view(result, self)
                return wrap(np.asarray(result))
        return fn.indexing.index(self, key)

    def reshape(self, *shape: Any) -> Tensor:
        """As `strida.reshape`. The shape may also be given as separate extents."""
        return fn.views.reshape(self, shape[0] if len(shape) == 1 else shape)

    def squeeze(self, axis: Ints | None = None) -> Tensor:
        return fn.views.squeeze(self, axis)

    def subtensors(self, axes: Ints) -> fn.sequences.Subtensors:
        """The views that span `axes`: with (1,), the rows of a matrix."""
        return fn.sequences.subtensors(self, axes)

    # Copies and devices.

    def astype(
        self, dtype: DTypeLike, /, *, copy: bool = True, device: Device | str | None = None
    ) -> Tensor:
        if copy and device is None:  # Keywords would slow down a tiny call.
            return fn.types.astype(self, dtype)
        return fn.types.astype(self, dtype, copy=copy, device=device)

    def copy(self, order: str = "C") -> Tensor:
        """The same elements in new memory, dense in "C" or "F" order."""
        return fn.arranging.copy(self, order)

    def on(self, device: Device | str, /) -> Tensor:
        """A view of the same storage, whose operators run on that device. Nothing is copied yet."""
        return fn.placing.on(self, device)

    def sync(self, device: Device | str, /) -> Tensor:
        """Copy its storage to a device now, if it is stale there, and return it."""
        return fn.placing.sync(self, device)

    def to_device(self, device: Device | str, /, *, stream: None = None) -> Tensor:
        """An independent copy on a device, or itself if it has private memory there already."""
        return fn.placing.to_device(self, device, stream=stream)

    # Writing. Each of these changes the tensor itself, and a refusal leaves it as it was.

    def __setitem__(self, key: object, value: ArrayLike) -> None:
        fn.writing.setitem(self, key, value)

    def assign(self, value: ArrayLike, reshape: bool = False) -> Tensor:
        """Overwrite every element with a value that broadcasts, and return the tensor.

        With `reshape`, any array of equal size will do; its elements are taken in row-major order.
        """
        return fn.writing.assign(self, value, reshape)

    def permute_(self, axes: Ints, *more: int) -> Tensor:
        """Put its own axes in another order. No element moves."""
        return fn.writing.permute_(self, (axes, *more) if more else axes)

    def transpose_(self) -> Tensor:
        """Reverse its own axes. No element moves."""
        return self._become(self.T)

    def reshape_(self, shape: Ints, *more: int) -> Tensor:
        """Take another shape. It moves to new memory only if its strides demand that."""
        return fn.writing.reshape_(self, (shape, *more) if more else shape)

    def tile_(self, reps: Ints) -> Tensor:
        """Become its own tiling, in new memory."""
        return fn.writing.tile_(self, reps)

    def _become(self, result: Tensor) -> Self:
        """Take over another tensor's memory. Earlier views keep the memory that they had."""
        self._is_view = self._is_view and result._is_view
        self._host, self._view = result._host, result._view
        if self._aliases is None or self._aliases is not result._aliases:
            _join_aliases(self, result)
        return self

    # Reductions.

    def all(self, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
        return fn.reductions.all(self, axis, keepdims=keepdims)

    def any(self, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
        return fn.reductions.any(self, axis, keepdims=keepdims)

    def argmax(self, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
        return fn.reductions.argmax(self, axis, keepdims=keepdims)

    def argmin(self, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
        return fn.reductions.argmin(self, axis, keepdims=keepdims)

    def max(self, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
        return fn.reductions.max(self, axis, keepdims=keepdims)

    def mean(self, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
        return fn.reductions.mean(self, axis, keepdims=keepdims)

    def min(self, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
        return fn.reductions.min(self, axis, keepdims=keepdims)

    def prod(
        self, axis: Ints | None = None, *, dtype: DTypeLike | None = None, keepdims: bool = False
    ) -> Tensor:
        return fn.reductions.prod(self, axis, dtype=dtype, keepdims=keepdims)

    def std(
        self, axis: Ints | None = None, *, correction: float = 0.0, keepdims: bool = False
    ) -> Tensor:
        return fn.reductions.std(self, axis, correction=correction, keepdims=keepdims)

    def sum(
        self, axis: Ints | None = None, *, dtype: DTypeLike | None = None, keepdims: bool = False
    ) -> Tensor:
        return fn.reductions.sum(self, axis, dtype=dtype, keepdims=keepdims)

    def var(
        self, axis: Ints | None = None, *, correction: float = 0.0, keepdims: bool = False
    ) -> Tensor:
        return fn.reductions.var(self, axis, correction=correction, keepdims=keepdims)

    # Operators.

    def __abs__(self) -> Tensor:
        return fn.arithmetic.abs(self)

    def __invert__(self) -> Tensor:
        return fn.arithmetic.bitwise_invert(self)

    def __neg__(self) -> Tensor:
        return fn.arithmetic.negative(self)

    def __pos__(self) -> Tensor:
        return fn.arithmetic.positive(self)

    def __eq__(self, other: object, /) -> Tensor:  # type: ignore[override]
        return fn.arithmetic.equal(self, other) if _takes(other) else NotImplemented

    def __ne__(self, other: object, /) -> Tensor:  # type: ignore[override]
        return fn.arithmetic.not_equal(self, other) if _takes(other) else NotImplemented

    def __lt__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.less(self, other) if _takes(other) else NotImplemented

    def __le__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.less_equal(self, other) if _takes(other) else NotImplemented

    def __gt__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.greater(self, other) if _takes(other) else NotImplemented

    def __ge__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.greater_equal(self, other) if _takes(other) else NotImplemented

    __hash__: ClassVar[None] = None  # type: ignore[assignment]

    def __add__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.add(self, other) if _takes(other) else NotImplemented

    def __radd__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.add(other, self) if _takes(other) else NotImplemented

    def __iadd__(self, other: ArrayLike, /) -> Tensor:
        return fn.writing.update(self, "+=", other)

    def __sub__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.subtract(self, other) if _takes(other) else NotImplemented

    def __rsub__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.subtract(other, self) if _takes(other) else NotImplemented

    def __isub__(self, other: ArrayLike, /) -> Tensor:
        return fn.writing.update(self, "-=", other)

    def __mul__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.multiply(self, other) if _takes(other) else NotImplemented

    def __rmul__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.multiply(other, self) if _takes(other) else NotImplemented

    def __imul__(self, other: ArrayLike, /) -> Tensor:
        return fn.writing.update(self, "*=", other)

    def __truediv__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.divide(self, other) if _takes(other) else NotImplemented

    def __rtruediv__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.divide(other, self) if _takes(other) else NotImplemented

    def __itruediv__(self, other: ArrayLike, /) -> Tensor:
        return fn.writing.update(self, "/=", other)

    def __floordiv__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.floor_divide(self, other) if _takes(other) else NotImplemented

    def __rfloordiv__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.floor_divide(other, self) if _takes(other) else NotImplemented

    def __ifloordiv__(self, other: ArrayLike, /) -> Tensor:
        return fn.writing.update(self, "//=", other)

    def __mod__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.remainder(self, other) if _takes(other) else NotImplemented

    def __rmod__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.remainder(other, self) if _takes(other) else NotImplemented

    def __imod__(self, other: ArrayLike, /) -> Tensor:
        return fn.writing.update(self, "%=", other)

    def __pow__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.pow(self, other) if _takes(other) else NotImplemented

    def __rpow__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.pow(other, self) if _takes(other) else NotImplemented

    def __ipow__(self, other: ArrayLike, /) -> Tensor:
        return fn.writing.update(self, "**=", other)

    def __matmul__(self, other: ArrayLike, /) -> Tensor:
        return fn.products.matmul(self, other) if _takes(other) else NotImplemented

    def __rmatmul__(self, other: ArrayLike, /) -> Tensor:
        return fn.products.matmul(other, self) if _takes(other) else NotImplemented

    def __imatmul__(self, other: ArrayLike, /) -> Tensor:
        return fn.writing.update(self, "@=", other)

    def __and__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.bitwise_and(self, other) if _takes(other) else NotImplemented

    def __rand__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.bitwise_and(other, self) if _takes(other) else NotImplemented

    def __iand__(self, other: ArrayLike, /) -> Tensor:
        return fn.writing.update(self, "&=", other)

    def __or__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.bitwise_or(self, other) if _takes(other) else NotImplemented

    def __ror__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.bitwise_or(other, self) if _takes(other) else NotImplemented

    def __ior__(self, other: ArrayLike, /) -> Tensor:
        return fn.writing.update(self, "|=", other)

    def __xor__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.bitwise_xor(self, other) if _takes(other) else NotImplemented

    def __rxor__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.bitwise_xor(other, self) if _takes(other) else NotImplemented

    def __ixor__(self, other: ArrayLike, /) -> Tensor:
        return fn.writing.update(self, "^=", other)

    def __lshift__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.bitwise_left_shift(self, other) if _takes(other) else NotImplemented

    def __rlshift__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.bitwise_left_shift(other, self) if _takes(other) else NotImplemented

    def __ilshift__(self, other: ArrayLike, /) -> Tensor:
        return fn.writing.update(self, "<<=", other)

    def __rshift__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.bitwise_right_shift(self, other) if _takes(other) else NotImplemented

    def __rrshift__(self, other: ArrayLike, /) -> Tensor:
        return fn.arithmetic.bitwise_right_shift(other, self) if _takes(other) else NotImplemented

    def __irshift__(self, other: ArrayLike, /) -> Tensor:
        return fn.writing.update(self, ">>=", other)

    # How other libraries see it.

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if self._view is not None:
            return self._view.to_numpy(dtype, copy)
        # A view, so that setting the shape or flags of the result leaves this tensor alone.
        array = self._array if self._host is None else self._host
        return np.asarray(array.view(), dtype=dtype, copy=copy)

    def __dlpack__(
        self,
        /,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        consumer = sys._getframe(1).f_globals.get("__name__", "")
        options = {
            "stream": stream,
            "max_version": max_version,
            "dl_device": dl_device,
            "copy": copy,
        }
        # The host's memory is copied by NumPy, which marks the capsule as a copy.
        is_copied = copy and self.device is not CPU and dl_device != (dlpack.CPU_DEVICE, 0)
        if (view := (self.copy() if is_copied else self)._view) is not None:
            return view.to_dlpack(options, consumer)
        return dlpack.export(self._array, options, consumer)

    def __dlpack_device__(self) -> tuple[int, int]:
        if self._view is None:
            return self._array.__dlpack_device__()
        backend, _, number = self.device.name.partition(":")
        return dlpack.DEVICE_TYPES[backend], int(number or 0)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        return fn.protocols.array_namespace(api_version)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **options: object
    ) -> object:
        return fn.protocols.array_ufunc(ufunc, method, inputs, options)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        arguments: Sequence[object],
        options: Mapping[str, object],
    ) -> object:
        return fn.protocols.array_function(function, arguments, options)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        arguments: Sequence[object] = (),
        options: Mapping[str, object] | None = None,
    ) -> object:
        return fn.protocols.torch_function(function, arguments, options or {})

    def __copy__(self) -> Tensor:
        return self.astype(self.dtype)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.astype(self.dtype)

    def __reduce__(self) -> tuple[Callable[..., Tensor], tuple[Array]]:
        return fn.protocols.reduce_for_pickle(self)


_USUAL_OPERANDS = dtypes.PYTHON_NUMBERS | {Tensor, np.ndarray}
_PLAIN_KEYS = frozenset({int, slice})
_PRUNED_LENGTHS = frozenset(2**n for n in range(6, 64))
_new, _ref = object.__new__, weakref.ref


def _takes(other: object) -> TypeGuard[ArrayLike]:
    """Whether it is an operand. Other types get their own chance, and `x == None` is False."""
    if type(other) in _USUAL_OPERANDS:
        return True
    is_data = isinstance(other, (list, tuple, int, float, np.generic, memoryview, Expression))
    return is_data or hasattr(other, "__dlpack__")


def wrap(array: Array, is_view: bool = False) -> Tensor:
    """A tensor over an array that is addressable, of a supported type, and no one else's object."""
    tensor = _new(Tensor)
    tensor._host = array
    tensor._view = tensor._aliases = None
    tensor._is_view = is_view
    return tensor


def wrap_view(array: Array, source: Tensor) -> Tensor:
    """The same for a view of the source's array."""
    tensor = _new(Tensor)
    tensor._host = array
    tensor._view = None
    tensor._is_view = True
    aliases = source._aliases
    if aliases is not None and aliases[-1]() is None:  # Most views are gone before the next.
        aliases[-1], tensor._aliases = _ref(tensor), aliases
    else:
        _join_aliases(tensor, source)
    return tensor


def _join_aliases(tensor: Tensor, source: Tensor) -> None:
    """It takes no lock, since an alias that is missing from the list only costs transfers.

    The storage takes the array of such a tensor for an export to NumPy.
    """
    aliases = source._aliases
    if aliases is None:
        tensor._aliases = source._aliases = [_ref(source), _ref(tensor)]
        return
    aliases.append(_ref(tensor))
    tensor._aliases = aliases
    if len(aliases) in _PRUNED_LENGTHS:
        _prune(aliases)


def _prune(aliases: list[weakref.ref[Tensor]]) -> None:
    """Drop the dead references if they are the most, so that a view takes constant time."""
    alive = [each for each in aliases if each() is not None]
    if 2 * len(alive) <= len(aliases):
        aliases[:] = alive


def is_plain(value: object) -> bool:
    """Whether it is a tensor that is only a NumPy array: neither stored nor symbolic."""
    return isinstance(value, Tensor) and value._host is not None


def is_stored(value: object) -> bool:
    """Whether it is a tensor whose memory is a `Storage`."""
    return isinstance(value, Tensor) and value._view is not None


def read(value: object) -> Array:
    """The elements of anything that strida takes as an array, unchecked."""
    return value._array if isinstance(value, Tensor) else memory.borrow(value)


def as_array(value: object) -> Array:
    """The same, of a supported type and addressable by kernels."""
    if isinstance(value, Tensor):
        return value._array if value._host is None else value._host
    array = value if type(value) is np.ndarray else memory.borrow(value)
    if not dtypes.is_supported(array.dtype):
        dtypes.require(array.dtype, dtypes.ALL, f"this {type(value).__name__}")
    return memory.addressable(array)


def as_tensor(value: object) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if OPEN_TRACES and isinstance(value, Expression) and value.scope in OPEN_TRACES:
        return OPEN_TRACES[value.scope]().lift(value)  # type: ignore[no-any-return, union-attr]
    return wrap(as_array(value).view())


def as_results(tensors: Sequence[Tensor]) -> Results:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def writable(value: object, role: str = "the target") -> Array:
    """The memory of an array that is about to be changed."""
    if isinstance(value, Tensor):
        array = value.__array__() if value._host is None else value._host
    elif isinstance(value, memoryview | bytearray) or hasattr(value, "__dlpack__"):
        array = read(value)
    else:
        raise DTypeError(f"{role} must be an array to write into, not a {type(value).__name__}")
    if not array.flags.writeable or (type(value) is not Tensor and dlpack.has_pending_flag(value)):
        raise ArgumentError("cannot write into a read-only array; copy it first")
    return array
