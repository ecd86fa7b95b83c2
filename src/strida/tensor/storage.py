"""Memory with a copy on each of several devices, and the record of which copies are current.

Another library may write to memory that it can reach, unseen. While that lasts, the storage is
*shared*, and the device of that memory is its *home*: the only one whose copy counts.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np

from strida.core.device import Accelerator, AnyArray, Device, DeviceArray, Exchanging
from strida.core.dtypes import Array
from strida.core.errors import DeviceError, ExchangeError
from strida.core.spec import Strided
from strida.tensor.devices import CPU
from strida.tensor.dlpack import Producer

# Up to this size, comparing with a spare copy costs less than an upload that may be needless.
MOST_COMPARED_BYTES = 4 * 2**20


class Storage:
    """On the host its memory is a dense NumPy array, which is the base of every export."""

    def __init__(
        self, device: Device, memory: object, nbytes: int, is_borrowed: bool = False
    ) -> None:
        self.nbytes = nbytes
        self._memories: dict[Device, Any] = {device: memory}
        self._own_bytes: Array | None = None
        self._current = {device}
        self._lender = device if is_borrowed else None
        # Whether NumPy may have been given the host's memory to write to, and what it held then.
        self._was_exported = False
        self._before_export: Array | None = None
        self._exports: WeakValueDictionary[tuple[Device, int], object] | None = None
        self._lock = threading.RLock()

    def host_references(self) -> int:
        with self._lock:
            return sys.getrefcount(self._memories[CPU]) - (self._own_bytes is not None)

    def home(self) -> Device | None:
        if self._lender is not None:
            return self._lender
        for device, _ in list(self._exports or ()):
            return device
        return CPU if CPU in self._memories and self.host_references() > UNSHARED else None

    @property
    def resident(self) -> frozenset[Device]:
        with self._lock:
            home = self._settle()
            return frozenset(self._current if home is None else [home])

    def _settle(self) -> Device | None:
        """Take account of what other libraries may have written. Returns the home."""
        home = self.home()
        if home is not None and home is not CPU:
            self._current = {home}
        elif home is None and self._was_exported:
            if self._before_export is None or (self._before_export != self._bytes()).any():
                self._current = {CPU}
            self._was_exported, self._before_export = False, None
        return home

    def _bytes(self) -> Array:
        """For strida's own use. Views of it have it as their base, so they count as no export."""
        if self._own_bytes is None:
            whole = self._exported_bytes()
            keeper = SimpleNamespace(__array_interface__=whole.__array_interface__, whole=whole)
            self._own_bytes = np.asarray(keeper)
        return self._own_bytes

    def _exported_bytes(self) -> Array:
        memory: Array = cast(Array, self._memory(CPU)).ravel("K").view(np.uint8)
        return memory

    def _memory(self, device: Device) -> object:
        if device not in self._memories:
            is_host, gpu = device is CPU, cast(Accelerator, device)
            self._memories[device] = (
                np.empty(self.nbytes, np.uint8) if is_host else gpu.allocate(self.nbytes)
            )
        return self._memories[device]

    def _refresh(self, device: Device) -> None:
        """Between two GPUs, data goes by way of the host."""
        if device in self._current:
            return
        if device is CPU:
            source = next(iter(self._current))
            cast(Accelerator, source).download(self._memories[source], 0, self._bytes())
        else:
            memory = self._memory(device)
            self._refresh(CPU)
            cast(Accelerator, device).upload(memory, 0, self._bytes())
        self._current.add(device)

    def _array(self, device: Device, strided: Strided, offset: int) -> Array | DeviceArray:
        if device is CPU:
            return strided.over(self._bytes(), offset)
        return DeviceArray.of(self._memory(device), offset, strided)

    def may_alias(self, other: "Storage") -> bool:
        """Each borrowing makes a storage, so two that are shared may be the same memory."""
        return self is other or (self.home() is not None and self.home() is other.home())

    def address(self) -> int:
        """Where its memory starts: on the GPU if it is shared there, or else on the host."""
        with self._lock:
            if isinstance(home := self.home(), Exchanging):
                return home.address_of(self._memories[home])
            return self._bytes().ctypes.data

    def _require_current(self, device: Device, home: Device | None) -> None:
        if home not in (None, device):
            raise DeviceError(
                f"sync=False, but this memory is shared with another library on {home.name}, so "
                f"{device.name} would need a transfer; get a private copy with to_device"
            )
        if device not in self._current and self.nbytes:
            raise DeviceError(
                f"sync=False, but the copy on {device.name} is stale; call x.sync({device.name!r})"
            )

    def sync(self, device: Device) -> None:
        with self._lock:
            if self._settle() is None:
                self._refresh(device)

    def read(self, device: Device, strided: Strided, offset: int, sync: bool = True) -> AnyArray:
        """An array of the device's own kind, with current data."""
        with self._lock:
            home = self._settle()
            if not sync:
                self._require_current(device, home)
            if home in (None, device):
                self._refresh(device)
                return self._array(device, strided, offset)
            assert home is not None
            self._refresh(CPU)
            if home is not CPU:
                self._current = {home}  # It may be changed, and let go of, before the next look.
            if device is CPU:
                return self._array(CPU, strided, offset)
            # Only the part that is needed, and for this call alone. It gets an axis, because a
            # device shares the memory of single numbers.
            with_axis = strided.with_rank(len(strided.shape) + 1)
            part = device.from_host(with_axis.over(self._bytes(), offset))
            return DeviceArray.of(part.memory, part.offset, strided)

    @contextmanager
    def writing(
        self, device: Device, strided: Strided, offset: int, fills: bool, sync: bool = True
    ) -> Iterator[Array | DeviceArray]:
        """An array to change. `fills` promises that every one of its elements will be written."""
        with self._lock:
            home = self._settle()
            if fills and strided.spec.nbytes == self.nbytes and home in (None, device):
                array = self._array(device, strided, offset)
            else:
                array = self.read(device, strided, offset, sync)
            yield array
            if home in (None, device):
                self._current, self._before_export = {device}, None
                self._was_exported &= device is CPU
            else:
                self._write_back(array, device, home, offset)

    def _write_back(
        self, array: Array | DeviceArray, device: Device, home: Device, offset: int
    ) -> None:
        low, high = (array.strided if isinstance(array, DeviceArray) else Strided.of(array)).span()
        changed = self._bytes()[offset + low : offset + high]
        if isinstance(array, DeviceArray):
            cast(Accelerator, device).download(array.memory, array.offset + low, changed)
        if home is not CPU:
            cast(Accelerator, home).upload(self._memories[home], offset + low, changed)
        self._current = {home}

    def export_to_numpy(self, strided: Strided, offset: int) -> Array | None:
        """A writable view, or None if the memory is shared on a GPU."""
        with self._lock:
            if self._settle() not in (None, CPU):
                return None
            self._refresh(CPU)
            if not self._was_exported and len(self._current) > 1:
                is_small = self.nbytes <= MOST_COMPARED_BYTES
                self._was_exported = True
                self._before_export = self._bytes().copy() if is_small else None
            return strided.over(self._exported_bytes(), offset)

    def export_on(self, device: Exchanging, strided: Strided, offset: int) -> Producer:
        """An object with `__dlpack__`. The storage is shared for as long as that lives."""
        with self._lock:
            if (home := self._settle()) not in (None, device):
                raise ExchangeError(
                    f"this memory is already shared with another library on {home.name}; "
                    "export x.copy()"
                )
            exported: Producer = device.lend(self.read(device, strided, offset))
            self._exports = WeakValueDictionary() if self._exports is None else self._exports
            self._exports[device, id(exported)], self._current = exported, {device}
            return exported


UNSHARED = Storage(CPU, np.empty(0), 0).host_references()
