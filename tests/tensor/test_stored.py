"""Memory that is shared with another library on a GPU, with PoCL in the place of CUDA."""

import numpy as np
import pytest
import torch

import strida as sd
from strida.tensor import stored
from tests.support.pocl import ExchangingOpenCl, Foreign

pytestmark = pytest.mark.opencl


@pytest.fixture(scope="module")
def cuda():
    pocl = next(each for each in sd.devices() if "Portable Computing Language" in each.description)
    return ExchangingOpenCl("cuda:0", pocl.hardware)


@pytest.fixture(autouse=True)
def cuda_is_pocl(cuda, monkeypatch):
    monkeypatch.setattr(stored, "device", lambda name: cuda)


def borrowed(array):
    return sd.asarray(Foreign(array))


@pytest.mark.parametrize("start", range(5))
def test_a_borrowed_slice_may_start_anywhere(start):
    theirs = np.arange(40, dtype=np.float32)
    ours = borrowed(theirs[start : start + 32])
    assert (ours * 2).tolist() == list(range(2 * start, 2 * start + 64, 2))
    ours.on("cpu")[...] = -1
    assert theirs.tolist() == [*range(start), *[-1] * 32, *range(start + 32, 40)]


def test_two_borrowings_may_overlap():
    theirs = np.arange(4096, dtype=np.float32)
    borrowed(theirs)[...] = borrowed(theirs[::-1])
    assert theirs.tolist() == list(range(4095, -1, -1))
    with pytest.raises(sd.ArgumentError, match="overlap"):
        sd.swap(borrowed(theirs[:8]), borrowed(theirs[4:12]))
    sd.swap(borrowed(theirs[:4:2]), borrowed(theirs[1:4:2]))
    assert theirs[:4].tolist() == [4094, 4095, 4092, 4093]


def test_numpy_cannot_write_to_a_copy_that_would_be_lost(cuda):
    ours = sd.zeros(3, device=cuda)
    theirs = np.from_dlpack(ours)
    with pytest.raises(sd.StridaError, match="read-only"):
        np.add(ours, 1, out=ours)
    with pytest.raises(sd.ExchangeError, match="only by copy"):
        np.from_dlpack(ours, device="cpu", copy=False)
    theirs += 2
    assert ours.tolist() == [2, 2, 2]


def test_read_only_memory_stays_so():
    theirs = np.zeros(4)
    theirs.flags.writeable = False
    ours = borrowed(theirs)
    with pytest.raises(sd.ArgumentError, match="read-only"):
        ours += 1


def test_a_pending_negation_is_carried_out():
    theirs = torch.tensor([1 + 2j, 3 + 4j]).conj().imag
    producer = Foreign(theirs)
    producer.resolve_neg = lambda: Foreign(theirs.resolve_neg())
    assert sd.asarray(producer).tolist() == [-2, -4]


def test_to_device_ends_the_sharing(cuda):
    theirs = np.zeros(4)
    borrowed(theirs).to_device(cuda)[...] = 1
    assert not theirs.any()
    sd.asarray(Foreign(theirs), device=cuda, copy=False)[...] = 1
    assert theirs.all()


@pytest.mark.parametrize("device_type", [2, 13], ids=["plain", "managed"])
def test_a_gpus_memory_is_never_taken_for_the_hosts(cuda, device_type):
    foreign = Foreign(np.ones(4, np.float32), device_type)
    assert sd.asarray(foreign).device is cuda
    with pytest.raises(sd.DeviceError, match=r"sd\.asarray first"):
        sd.sum(foreign)
