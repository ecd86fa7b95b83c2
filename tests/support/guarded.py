"""Arrays that lie against pages which may not be touched, so that a stray access is a crash."""

import ctypes
import mmap

import numpy as np

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
PAGE = mmap.PAGESIZE
FILLER = 0xA5


def guarded_bytes(count, at_end):
    room = -(-count // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE), np.uint8)
    memory.fill(FILLER)
    for page in (0, PAGE + room):
        assert _mprotect(memory.ctypes.data + page, PAGE, 0) == 0
    start = PAGE + (room - count if at_end else 0)
    return memory[start : start + count]


def guarded(shape, dtype, strides, at_end):
    """An array with these element strides, whose lowest or highest byte borders on a guard."""
    dtype = np.dtype(dtype)
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    below = -sum(reach for reach in reaches if reach < 0)
    memory = guarded_bytes((sum(map(abs, reaches)) + 1) * dtype.itemsize, at_end)
    byte_strides = [stride * dtype.itemsize for stride in strides]
    return np.ndarray(shape, dtype, memory, below * dtype.itemsize, byte_strides), memory
