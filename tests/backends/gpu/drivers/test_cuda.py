"""DLPack exchange on CUDA. These need a GPU."""

import pytest

import strida as sd
from tests.support.skips import NEEDS_CUDA

if not any(device.name == "cuda:0" for device in sd.devices()):
    pytest.skip(NEEDS_CUDA, allow_module_level=True)

import cupy

pytestmark = pytest.mark.cuda


def test_borrowed_memory_is_shared_both_ways():
    theirs = cupy.arange(6.0).reshape(2, 3)
    ours = sd.asarray(theirs[:, ::2])
    theirs[0, 0] = 7
    assert (ours.device.name, ours.tolist()) == ("cuda:0", [[7, 2], [3, 5]])
    ours.on("cpu")[1] = 0
    ours += 1
    assert theirs.tolist() == [[8, 1, 3], [1, 4, 1]]


def test_an_export_is_shared_while_it_lives():
    ours = sd.zeros(3, device="cuda:0")
    theirs = cupy.from_dlpack(ours)
    assert ours.tolist() == [0, 0, 0]
    theirs += 1
    del theirs
    assert ours.tolist() == [1, 1, 1]


def test_a_consumer_on_another_stream_waits():
    ones = sd.ones((4096, 4096), dtype=sd.float32, device="cuda:0")
    product = ones @ ones
    with cupy.cuda.Stream(non_blocking=True):
        assert float(cupy.from_dlpack(product)[-1, -1]) == 4096
