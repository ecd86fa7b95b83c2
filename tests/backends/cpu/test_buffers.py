import numpy as np
import pytest

import strida as sd
from strida.backends.cpu import buffers
from strida.core.spec import Spec, Strided

MEBIBYTE = 2**20


def allocator(pool, nbytes):
    return pool.allocator(Strided.dense(Spec((nbytes,), np.dtype("uint8")), (0,)))


def test_a_block_is_aligned_and_used_again():
    allocate = allocator(buffers.BufferPool(), MEBIBYTE)
    first = allocate().ctypes.data
    assert first % 64 == 0
    assert allocate().ctypes.data == first


@pytest.mark.parametrize(
    "keep",
    [
        np.asarray,
        np.from_dlpack,
        lambda y: np.asarray(y)[0, 0][1:].T,
        lambda y: memoryview(np.asarray(y)),
    ],
)
def test_any_reference_to_a_result_protects_it(keep):
    kept = keep(sd.max_pool(np.ones((1, 1, 512, 512)), 2))
    for _ in range(3):
        sd.max_pool(np.zeros((1, 1, 512, 512)), 2)
    assert (np.asarray(kept) == 1).all()


def test_the_pool_is_bounded(monkeypatch):
    monkeypatch.setattr(buffers, "MOST_BYTES", 8 * MEBIBYTE)
    pool = buffers.BufferPool()
    kept = [allocator(pool, size * MEBIBYTE)() for size in (1, 2, 3, 4, 3, 3, 20, 1)]
    assert 0 < pool.held_bytes <= 8 * MEBIBYTE
    assert len({array.ctypes.data for array in kept}) == len(kept)


def test_a_result_that_cannot_fit_is_refused():
    with pytest.raises(sd.DeviceError, match=r"adaptive_avg_pool: out of memory.*GiB"):
        sd.adaptive_avg_pool(np.ones((1, 1, 2, 2)), 2**25)


def test_arenas_of_changing_sizes_leave_one_block():
    pool = buffers.BufferPool()
    first, second = pool.arena(10**5), pool.arena(10**5)
    assert not np.shares_memory(first, second)
    del first, second
    address = pool.arena(10**6).ctypes.data
    assert {pool.arena(size).ctypes.data for size in (1, 10**5, 10**6)} == {address}
