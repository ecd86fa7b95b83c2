"""Where a tensor lies in a `Storage`, and how its elements are read, written and exported."""

from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from strida.core.device import Device, DeviceArray, Exchanging
from strida.core.dtypes import Array, DTypeLike
from strida.core.errors import ArgumentError, ExchangeError
from strida.core.spec import Strided
from strida.tensor import dlpack
from strida.tensor.devices import CPU
from strida.tensor.storage import Storage


class View(NamedTuple):
    storage: Storage
    device: Device  # Where its operators run.
    strided: Strided
    offset: int  # Of its first element, in bytes.
    is_writable: bool = True

    def on_host(self) -> Array:
        """The current elements, to read."""
        array: Array = self.storage.read(CPU, self.strided, self.offset)
        array.flags.writeable = False
        return array

    def require_writable(self) -> None:
        if not self.is_writable:
            raise ArgumentError("cannot write into a read-only array; copy it first")

    def writing(
        self, fills: bool, sync: bool = True
    ) -> AbstractContextManager[Array | DeviceArray]:
        """Its array on its device, to change. `fills` promises that all of it will be written."""
        self.require_writable()
        return self.storage.writing(self.device, self.strided, self.offset, fills, sync)

    def to_numpy(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        """As `__array__`. The storage is shared for as long as an alias lives."""
        storage, _, strided, offset, is_writable = self
        is_alias = not copy and dtype in (None, strided.dtype)
        if is_alias and (array := storage.export_to_numpy(strided, offset)) is not None:
            array.flags.writeable = is_writable
            return array
        if copy is False:
            raise ValueError("this tensor cannot be given to NumPy without a copy")
        array = np.array(self.on_host(), dtype)
        array.flags.writeable = not is_alias  # A write that is meant for the tensor would be lost.
        return array

    def to_dlpack(self, options: dict[str, object], consumer: str) -> object:
        """A capsule, for the options of `__dlpack__`. `consumer` is the module that asks."""
        storage, device, strided, offset, _ = self
        if device is CPU or options["dl_device"] == (dlpack.CPU_DEVICE, 0):
            if options["copy"] is False and storage.home() not in (None, CPU):
                raise ExchangeError("memory that is shared on a GPU reaches the host only by copy")
            return dlpack.export(self.to_numpy(), options | {"stream": None}, consumer)
        if not isinstance(device, Exchanging):
            raise ExchangeError(f"DLPack cannot share memory on {device.name}; export x.on('cpu')")
        dlpack.refuse_negative_strides(strided.strides, consumer)
        is_bfloat = strided.dtype.kind == "V"
        plain = strided._replace(dtype=np.dtype("uint16")) if is_bfloat else strided
        with device.current():
            exported = storage.export_on(device, plain, offset)
            return dlpack.capsule_of(exported, options | {"copy": None}, is_bfloat)
