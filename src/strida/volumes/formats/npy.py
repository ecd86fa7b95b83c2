"""NumPy's .npy files, which hold an array and nothing about it."""

from pathlib import Path

import numpy as np

from strida.core.files import FileError, decoding
from strida.core.spec import Spec
from strida.volumes.raw import RawFile
from strida.volumes.stores import Order


def open_npy(path: Path) -> RawFile:
    with path.open("rb") as file, decoding("its header"):
        is_first = np.lib.format.read_magic(file) == (1, 0)
        read_header = (
            np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        )
        (shape, is_fortran, dtype), offset = read_header(file), file.tell()
    if dtype.hasobject:
        raise FileError("it holds pickled objects, which could run code; save a plain array")
    store = RawFile(path, offset, shape, dtype, "F" if is_fortran else "C")
    store.is_bare = True
    store.check_length()
    return store


def create_raw(path: Path, spec: Spec, order: Order) -> RawFile:
    header = {
        "descr": np.lib.format.dtype_to_descr(spec.dtype),
        "fortran_order": order == "F",
        "shape": spec.shape,
    }
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        offset = file.tell()
        file.truncate(offset + spec.nbytes)
    return RawFile(path, offset, spec.shape, spec.dtype, order)
