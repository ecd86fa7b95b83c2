"""Memory for results.

Fresh memory from the system costs a page fault for every page, which takes longer than pooling
into it. So large blocks are kept, and handed out again once no array refers to them.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable

import numpy as np

from strida.core.dtypes import Array
from strida.core.errors import DeviceError
from strida.core.rounding import CACHE_LINE, round_up
from strida.core.spec import Strided

# Below this, NumPy's own allocation is quicker and does not go to the system.
SMALLEST_POOLED = 32 * 2**10
MOST_BYTES = 2**30
# Bounds the search for a free block, when a program keeps thousands of results. A training step
# has several for each weight, and many weights have one size.
MOST_BLOCKS_OF_ONE_SIZE = 256


class _Block:
    __slots__ = ("memory", "size", "start")

    def __init__(self, size: int) -> None:
        self.memory, self.size = np.empty(size + CACHE_LINE, np.uint8), size
        self.start = -self.memory.ctypes.data % CACHE_LINE

    def references(self) -> int:
        """Every view of a result, however it was made, refers to the memory as its base."""
        return sys.getrefcount(self.memory)


_UNUSED = _Block(0).references()


class BufferPool:
    def __init__(self) -> None:
        self._start_afresh()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._blocks: dict[int, list[_Block]] = {}  # By size; the size used last comes last.
        self._arenas: list[_Block] = []

    @property
    def held_bytes(self) -> int:
        return sum(size * len(blocks) for size, blocks in self._blocks.items())

    def allocator(self, tensor: Strided) -> Callable[[], Array]:
        shape, dtype, nbytes = tensor.shape, tensor.dtype, tensor.spec.nbytes
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides)
        if nbytes < SMALLEST_POOLED:
            construct: Callable[..., Array] = np.ndarray
            return functools.partial(construct, shape, dtype, None, 0, strides)
        size = _rounded(nbytes)

        def allocate() -> Array:
            with self._lock:
                block = self._free_block(size) or self._new_block(size, tensor)
                return np.ndarray(shape, dtype, block.memory, block.start, strides)

        return allocate

    def arena(self, nbytes: int) -> Array:
        """Any free block that is large enough will do, so changing shapes leave only one behind."""
        with self._lock:
            free = [block for block in self._arenas if block.references() == _UNUSED]
            block = next((block for block in free if block.size >= nbytes), None)
            if block is None:
                self._arenas = [each for each in self._arenas if each not in free]
                free.clear()
                block = _allocated(_rounded(max(nbytes, SMALLEST_POOLED)), "a program's arena")
                self._arenas += [block] if nbytes <= MOST_BYTES else []
            return block.memory[block.start :]

    def disown(self, memory: Array) -> bool:
        """Never hand this memory out again. Returns whether it was the pool's."""
        with self._lock:
            blocks = self._blocks.get(memory.nbytes - CACHE_LINE, [])
            others = [block for block in blocks if block.memory is not memory]
            was_held, blocks[:] = len(others) < len(blocks), others
        return was_held

    def _free_block(self, size: int) -> _Block | None:
        blocks = self._blocks[size] = self._blocks.pop(size, [])
        for block in blocks:
            if block.references() == _UNUSED:
                return block
        return None

    def _new_block(self, size: int, tensor: Strided) -> _Block:
        if size <= MOST_BYTES:
            self._make_room(size)
        block = _allocated(size, f"a {tensor.dtype} result of shape {tensor.shape}")
        if size <= MOST_BYTES:
            self._blocks.setdefault(size, []).append(block)
        return block

    def _make_room(self, size: int) -> None:
        """A block that is dropped while in use is freed with its last array."""
        del self._blocks[size][: -MOST_BLOCKS_OF_ONE_SIZE + 1]
        excess = self.held_bytes + size - MOST_BYTES
        for old_size, blocks in self._blocks.items():
            while blocks and excess > 0:
                del blocks[0]
                excess -= old_size


def _allocated(size: int, purpose: str) -> _Block:
    try:
        return _Block(size)
    except (MemoryError, ValueError):
        raise DeviceError(f"out of memory: {purpose} needs {size / 2**30:,.1f} GiB") from None


def _rounded(size: int) -> int:
    """Up by at most an eighth, so that results of similar sizes share blocks."""
    step = 1 << size.bit_length() - 4
    return round_up(size, step)
