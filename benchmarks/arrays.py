"""Input buffers that favour no library."""

import math

import numpy as np
from numpy.typing import DTypeLike

from strida.core.rounding import CACHE_LINE

# A prime, so that the repeats never line up with a row, a plane or a sample.
NOISE_PERIOD = 262_139


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
    """NumPy promises 16-byte alignment, which would split every 64-byte load in two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def noise(shape: tuple[int, ...]) -> np.ndarray:
    """Normal float32 noise. One block is repeated, as drawing gigabytes would take seconds."""
    array = aligned_empty(shape)
    flat = array.reshape(-1)
    block = np.random.default_rng(shape).standard_normal(min(flat.size, NOISE_PERIOD), np.float32)
    for start in range(0, flat.size, block.size):
        flat[start : start + block.size] = block[: flat.size - start]
    return array
