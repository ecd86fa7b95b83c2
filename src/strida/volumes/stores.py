"""Arrays in files, which are read and written a box at a time. Workers open them by their paths."""

import importlib
import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Literal

import numpy as np

from strida.chunked.jobs import Box, key_of, shape_of
from strida.core import limits
from strida.core.dtypes import Array, DType
from strida.core.files import FileError, file_errors
from strida.core.spec import Shape, Spec

UNKNOWN_AXIS = "?"
Order = Literal["C", "F"]


def from_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise FileError(f"this needs {error.name}: pip install 'strida[dask]'") from None


class Store(ABC):
    chunks: Shape  # The boxes that are best read whole.
    shards: Shape  # The boxes that two threads must not write into at once.
    order: Order = "C"
    axes: str | None = None  # As in a layout, with UNKNOWN_AXIS, if the file names them.

    def __init__(self, path: Path, shape: Shape, dtype: DType) -> None:
        self.path, self.shape, self.dtype = path.resolve(), tuple(map(int, shape)), dtype
        self.name = path  # For messages.
        self.chunks = self.shards = (1,) * len(shape)
        limits.check_array(self.spec)

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype.newbyteorder("="))

    @property
    def whole(self) -> Box:
        return tuple((0, size) for size in self.shape)

    def read(self, box: Box) -> Array:
        with file_errors("read", self.name):
            try:
                return self._read(box)
            except RuntimeError as error:  # As codecs raise.
                raise FileError(f"it is damaged ({error})") from error

    def write(self, box: Box, block: Array) -> None:
        with file_errors("write", self.name):
            self._write(box, block)

    @abstractmethod
    def _read(self, box: Box) -> Array: ...

    def _write(self, box: Box, block: Array) -> None:
        raise FileError("it is only for reading")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "opened"}


class RawFile(Store):
    """Dense elements from some offset on, as in a .npy file or a plain TIFF stack."""

    def __init__(
        self, path: Path, offset: int, shape: Shape, dtype: DType, order: Order = "C"
    ) -> None:
        super().__init__(path, shape, dtype)
        self.offset, self.order = offset, order

    def _read(self, box: Box) -> Array:
        """Each read maps the file anew, so its pages leave this process with the block."""
        if 0 in self.shape:
            return np.empty(shape_of(box), self.dtype)
        return np.asarray(
            np.memmap(self.path, self.dtype, "r", self.offset, self.shape, self.order)[key_of(box)]
        )

    def _write(self, box: Box, block: Array) -> None:
        """In runs of bytes. Through a map, a full disk would crash, and hosts would share pages."""
        shape = self.shape
        if self.order == "F":
            shape, box, block = shape[::-1], box[::-1], block.T
        block = np.ascontiguousarray(block, self.dtype)
        outer = max((n for n, size in enumerate(shape) if block.shape[n] != size), default=0)
        steps = [math.prod(shape[n + 1 :]) * block.itemsize for n in range(len(shape))]
        corner = self.offset + sum(
            start * step for (start, _), step in zip(box, steps, strict=True)
        )
        with self.path.open("r+b") as file:
            for place in np.ndindex(block.shape[:outer]):
                file.seek(corner + sum(n * step for n, step in zip(place, steps, strict=False)))
                file.write(block[place].reshape(-1).view(np.uint8).data)


def open_npy(path: Path) -> RawFile:
    with path.open("rb") as file:
        is_first = np.lib.format.read_magic(file) == (1, 0)
        read_header = (
            np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        )
        (shape, is_fortran, dtype), offset = read_header(file), file.tell()
    if dtype.hasobject:
        raise FileError("it holds pickled objects, which could run code; save a plain array")
    store = RawFile(path, offset, shape, dtype, "F" if is_fortran else "C")
    if (size := path.stat().st_size - offset) < store.spec.nbytes:
        raise FileError(
            f"it is cut short: {store.spec} needs {store.spec.nbytes} bytes, and it has {size}"
        )
    return store


def create_npy(path: Path, spec: Spec, order: Order) -> RawFile:
    header = {
        "descr": np.lib.format.dtype_to_descr(spec.dtype),
        "fortran_order": order == "F",
        "shape": spec.shape,
    }
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        return RawFile(path, file.tell(), spec.shape, spec.dtype, order)
