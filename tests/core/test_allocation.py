import numpy as np

from strida.core.allocation import LARGEST_SLAB, Slabs
from strida.core.rounding import CACHE_LINE


def test_blocks_of_slabs_are_aligned_and_apart():
    slabs, sizes = Slabs(), [1, 100, 65, 2**20 + 3, 7, LARGEST_SLAB + 1, 2**16, 0]
    blocks = [slabs.take(size) for size in sizes]
    for n, block in enumerate(blocks):
        block[:] = n
    assert [block.size for block in blocks] == sizes
    assert all((block == n).all() for n, block in enumerate(blocks))
    assert not any(block.ctypes.data % CACHE_LINE for block in blocks if block.size)
    assert not any(isinstance(block.base, np.ndarray) for block in blocks)
