"""Tensors whose memory is a `Storage`: those on a GPU, and their kin on the CPU.

A plain `Tensor` is only a NumPy array, so that CPU calls pay nothing for devices. When its memory
is first used elsewhere, it and all the other tensors over that memory become `Stored`.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import numpy as np

from strida.core.device import Accelerator, Device, DeviceArray, Exchanging
from strida.core.dtypes import Array, DType
from strida.core.errors import ArgumentError, ExchangeError
from strida.core.spec import Shape, Strided, spanned_bytes
from strida.tensor import dlpack
from strida.tensor.devices import CPU, device
from strida.tensor.storage import Storage
from strida.tensor.tensor import Tensor, wrap


class View(NamedTuple):
    storage: Storage
    device: Device  # Where its operators run.
    strided: Strided
    offset: int  # Of its first element, in bytes.
    is_writable: bool = True


class Stored(Tensor):
    # It has the very slots of a Tensor, so that one can change its class.
    __slots__ = ()
    _view: View = Tensor.__dict__["_array"]

    @staticmethod
    def become(x: Tensor, view: View) -> None:
        x.__class__ = Stored
        x._view = view  # type: ignore[attr-defined]

    @property
    def shape(self) -> Shape:
        return self._view.strided.shape

    @property
    def dtype(self) -> DType:
        return self._view.strided.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._view.strided.spec.size

    @property
    def device(self) -> Device:
        return self._view.device

    @property
    def resident(self) -> frozenset[Device]:
        return self._view.storage.resident

    @property
    def _strided(self) -> Strided:
        return self._view.strided

    @property
    def _array(self) -> Array:  # type: ignore[override]
        """To read on the host."""
        storage, _, strided, offset, _ = self._view
        array: Array = storage.read(CPU, strided, offset)
        array.flags.writeable = False
        return array

    def _on_device(self, sync: bool = True) -> Any:
        storage, device, strided, offset, _ = self._view
        return storage.read(device, strided, offset, sync)

    @contextmanager
    def _writing(self, fills: bool, sync: bool = True) -> Iterator[Any]:
        storage, device, strided, offset, is_writable = self._view
        if not is_writable:
            raise ArgumentError("cannot write into a read-only array; copy it first")
        with storage.writing(device, strided, offset, fills, sync) as array:
            yield array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        storage, _, strided, offset, is_writable = self._view
        is_alias = not copy and dtype in (None, strided.dtype)
        if is_alias and (array := storage.export_to_numpy(strided, offset)) is not None:
            array.flags.writeable = is_writable
            return array
        if copy is False:
            raise ValueError("this tensor cannot be given to NumPy without a copy")
        array = np.array(self._array, dtype)
        array.flags.writeable = not is_alias  # A write that is meant for the tensor would be lost.
        return array

    def __dlpack__(self, /, **options: Any) -> object:
        storage, device, strided, offset, _ = self._view
        consumer = sys._getframe(1).f_globals.get("__name__", "")
        if device is CPU or options.get("dl_device") == (dlpack.CPU_DEVICE, 0):
            if options.get("copy") is False and storage.home() not in (None, CPU):
                raise ExchangeError("memory that is shared on a GPU reaches the host only by copy")
            return dlpack.export(self.__array__(), options | {"stream": None}, consumer)
        if not isinstance(device, Exchanging):
            raise ExchangeError(f"DLPack cannot share memory on {device.name}; export x.on('cpu')")
        if options.pop("copy", None):
            storage, _, strided, offset, _ = cast(Stored, self.copy())._view
        dlpack.refuse_negative_strides(strided.strides, consumer)
        is_bfloat = strided.dtype.kind == "V"
        plain = strided._replace(dtype=np.dtype("uint16")) if is_bfloat else strided
        with device.current():
            return dlpack.capsule_of(storage.export_on(device, plain, offset), options, is_bfloat)

    def __dlpack_device__(self) -> tuple[int, int]:
        backend, _, number = self.device.name.partition(":")
        return dlpack.DEVICE_TYPES[backend], int(number or 0)

    def __repr__(self) -> str:
        text = super().__repr__()
        return text if self.device is CPU else f"{text[:-1]}, device={self.device.name!r})"


def stored(view: View, is_view: bool = False) -> Stored:
    tensor = object.__new__(Stored)
    Stored.become(tensor, view)
    tensor._is_view = is_view
    return tensor


def from_device(device: Device, array: Any) -> Tensor:
    """A tensor over a new, dense array of the device's own kind."""
    if device is CPU:
        return wrap(array)
    strided = array.strided
    return stored(View(Storage(device, array.memory, strided.spec.nbytes), device, strided, 0))


def uploaded(x: Tensor, device: Device) -> Tensor:
    """A private copy on a GPU, in the same memory order."""
    gpu, array = cast(Accelerator, device), x._array
    strided = Strided.dense(x._strided.spec, x._strided.memory_order())
    result: DeviceArray = gpu.allocator(strided)()
    dense = np.ascontiguousarray(array.transpose(x._strided.memory_order()))
    gpu.upload(result.memory, 0, spanned_bytes(dense))
    return from_device(device, result)


def borrowed_from_gpu(producer: Any) -> Tensor:
    gpu = cast(Exchanging, device(f"cuda:{producer.__dlpack_device__()[1]}"))
    source = dlpack.Relabelled(producer)
    array, nbytes = dlpack.imported(gpu.borrow, source)
    strided = array.strided._replace(dtype=source.real_type(array.dtype))
    gpu.require(strided.dtype)
    storage = Storage(gpu, array.memory, nbytes, is_borrowed=True)
    return stored(View(storage, gpu, strided, array.offset, not source.was_read_only))


def view_of(x: Tensor) -> View:
    """Where a tensor lies in its storage, which it is given if it has none yet."""
    if not isinstance(x, Stored):
        _adopt(_tensors_to_adopt(x))
    if isinstance(x, Stored):
        return x._view
    array = x._array
    memory, strided = spanned_bytes(array), Strided.of(array)
    storage = Storage(CPU, memory, memory.size, is_borrowed=True)
    return View(storage, CPU, strided, -strided.span()[0], array.flags.writeable)


def _root(x: Tensor) -> Array:
    array = x._array
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _holders(x: Tensor) -> int:
    return sys.getrefcount(_root(x))


_ALONE = _holders(wrap(np.empty(1)))


def _tensors_to_adopt(x: Tensor) -> list[Tensor]:
    """All that lie in x's memory, or none if that is another library's."""
    is_pooled = CPU.disown(_root(x))
    is_unpickled = isinstance(cast(Any, _root(x).base), bytes) and _root(x).flags.forc
    if not (is_pooled or _root(x).flags.owndata or is_unpickled):
        return []
    if _holders(x) == _ALONE:
        return [x]
    if not (is_pooled or x.is_view or x._array.base is None):
        return []
    # Searching is slow, but it happens once, whereas keeping a list would slow down every view.
    root = _root(x)
    kin = [each for each in gc.get_objects() if type(each) is Tensor and _root(each) is root]
    return kin if all(each.dtype.kind != "c" for each in kin) else []


def _adopt(tensors: list[Tensor]) -> None:
    if not tensors:
        return
    root = _root(tensors[0])
    storage = Storage(CPU, root, root.nbytes)
    for x in tensors:
        array = x._array
        offset = array.ctypes.data - root.ctypes.data
        Stored.become(x, View(storage, CPU, Strided.of(array), offset, array.flags.writeable))
