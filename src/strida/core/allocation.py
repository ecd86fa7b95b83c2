"""Blocks of host memory for kernels, whose pages go back to the system when they are dropped."""

import mmap
from contextlib import suppress

import numpy as np

from strida.core.dtypes import Array
from strida.core.rounding import CACHE_LINE

# From here on a block is a mapping of its own, since malloc may keep what is freed.
SMALLEST_MAPPED = 2**20
SMALLEST_ON_HUGE_PAGES = 4 * 2**20


def aligned_bytes(size: int) -> Array:
    """Uninitialised, and starting on a cache line."""
    return _mapped(size) if size >= SMALLEST_MAPPED else _from_heap(size)


def _from_heap(size: int) -> Array:
    whole = np.empty(size + CACHE_LINE, np.uint8)
    start = -whole.ctypes.data % CACHE_LINE
    return np.frombuffer(whole.data, np.uint8, size, start)


def _mapped(size: int) -> Array:
    try:
        mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # Private, as a fork needs.
    except (OSError, OverflowError):
        raise MemoryError from None
    if size >= SMALLEST_ON_HUGE_PAGES and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # A kernel may be built without them.
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)
