"""Makes the tensors whose memory is a `Storage`: those on a GPU, and their aliases on the CPU."""

import sys
import threading
from typing import cast

import numpy as np

from strida.core.device import Accelerator, Device, DeviceArray, Exchanging
from strida.core.dtypes import Array
from strida.core.spec import Strided, spanned_bytes
from strida.tensor import dlpack
from strida.tensor.devices import CPU, device
from strida.tensor.storage import Storage
from strida.tensor.tensor import Tensor, wrap
from strida.tensor.view import View

# Two threads that adopt one tensor at once would give it two storages.
_adoption = threading.Lock()


def stored(view: View, is_view: bool = False) -> Tensor:
    tensor = object.__new__(Tensor)
    tensor._host = tensor._aliases = None
    tensor._view, tensor._is_view = view, is_view
    return tensor


def from_device(device: Device, array: Array | DeviceArray) -> Tensor:
    """A tensor over a new, dense array of the device's own kind."""
    if not isinstance(array, DeviceArray):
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


def borrowed_from_gpu(producer: dlpack.Producer) -> Tensor:
    gpu = cast(Exchanging, device(f"cuda:{producer.__dlpack_device__()[1]}"))
    source = dlpack.Relabelled(producer)
    array, nbytes = dlpack.imported(gpu.borrow, source)
    strided = array.strided._replace(dtype=source.real_type(array.dtype))
    gpu.require(strided.dtype)
    storage = Storage(gpu, array.memory, nbytes, is_borrowed=True)
    return stored(View(storage, gpu, strided, array.offset, not source.was_read_only))


def view_of(x: Tensor) -> View:
    """Where a tensor lies in its storage, which it is given if it has none yet."""
    if x._view is None:
        with _adoption:
            if x._view is None:
                _adopt(_tensors_to_adopt(x))
    if x._view is not None:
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
    """x and its aliases, or none if their memory is another library's."""
    is_pooled = CPU.disown(_root(x))
    is_unpickled = isinstance(cast(object, _root(x).base), bytes) and _root(x).flags.forc
    if not (is_pooled or _root(x).flags.owndata or is_unpickled):
        return []
    tensors = _with_aliases(x)
    has_other_holders = _holders(x) >= _ALONE + len(tensors)
    is_borrowed = has_other_holders and not (is_pooled or x.is_view or x._array.base is None)
    return tensors if not is_borrowed and all(map(_suits_a_gpu, tensors)) else []


def _suits_a_gpu(x: Tensor) -> bool:
    """A GPU faults on an element that is not aligned, so such a view is copied from its start."""
    offset = x._array.ctypes.data - _root(x).ctypes.data
    return x.dtype.kind != "c" and offset % x.dtype.itemsize == 0


def _with_aliases(x: Tensor) -> list[Tensor]:
    """Some that are listed may have moved to other memory since, as after `tile_`."""
    listed = [x, *(reference() for reference in x._aliases or ())]
    plain = {id(each): each for each in listed if each is not None and each._host is not None}
    return [each for each in plain.values() if _root(each) is _root(x)]


def _adopt(tensors: list[Tensor]) -> None:
    if not tensors:
        return
    root = _root(tensors[0])
    storage = Storage(CPU, root, root.nbytes)
    for x in tensors:
        array = x._array
        offset = array.ctypes.data - root.ctypes.data
        x._view = View(storage, CPU, Strided.of(array), offset, array.flags.writeable)
        x._host = x._aliases = None
