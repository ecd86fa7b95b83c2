"""Reads what an array of any library holds, to tell later whether it has changed."""

import math
import zlib
from array import ArrayType
from collections.abc import Hashable
from typing import Any

import numpy as np

from strida.core import dtypes
from strida.core.dtypes import Array
from strida.core.spec import stored_part
from strida.tensor.symbolic import Symbolic
from strida.tensor.tensor import Tensor, read

BLOCK = 2**16  # How many elements go into a checksum at a time.


def is_in_memory(x: Any) -> bool:
    """Lazy arrays and files that are mapped for reading are not."""
    if isinstance(x, np.ndarray):
        return dtypes.is_supported(x.dtype) and getattr(x, "mode", None) != "r"
    if hasattr(x, "is_cpu"):  # It is PyTorch's.
        return bool(x.is_cpu and str(x.layout) == "torch.strided" and not x.is_quantized)
    return isinstance(x, Tensor | ArrayType | bytearray) and not isinstance(x, Symbolic)


def bytes_to_load(x: Any) -> float:
    """Of a mapped file or a chunked array. It is infinite or NaN for what cannot be loaded."""
    if not (isinstance(x, np.memmap) or hasattr(type(x), "chunks")):
        return math.inf
    dtype = getattr(x, "dtype", None)
    is_numeric = isinstance(dtype, np.dtype) and dtypes.is_supported(dtype)
    return float(x.size * x.dtype.itemsize) if is_numeric else math.inf


def elements(x: object) -> Array:
    if isinstance(x, np.ndarray):
        return np.asarray(x)
    return read(x.detach() if hasattr(x, "detach") else x)


def checksum_of(array: Array) -> Hashable:
    checksum, part = 0, stored_part(array)
    for block in np.nditer(part, ["external_loop", "buffered", "zerosize_ok"], buffersize=BLOCK):
        checksum = zlib.crc32(np.asarray(block).tobytes(), checksum)
    return array.shape, array.strides, array.dtype, checksum
