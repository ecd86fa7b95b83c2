import numpy as np
import pytest

import strida as sd


class Foreign:
    """Another library's array, which offers nothing but DLPack."""

    def __init__(self, source):
        self.source = source

    def __dlpack__(self, **options):
        return self.source.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.source.__dlpack_device__()


class Unversioned(Foreign):
    def __dlpack__(self, stream=None):
        return self.source.__dlpack__()


class Unreadable:
    def __init__(self, device_type):
        self.device_type = device_type

    def __dlpack__(self, **options):
        raise BufferError("not for export")

    def __dlpack_device__(self):
        return self.device_type, 0


@pytest.mark.parametrize("producer", [Foreign, Unversioned])
@pytest.mark.parametrize("name", ["bool", "uint16", "float32", "bfloat16"])
def test_a_round_trip_shares_memory_and_keeps_the_type(producer, name):
    source = np.arange(6).astype(getattr(sd, name)).reshape(2, 3).T
    x = sd.asarray(producer(sd.asarray(source)))
    assert (x.dtype, x.strides, x.tolist()) == (source.dtype, (1, 3), source.tolist())
    assert np.shares_memory(np.asarray(x), source)


def test_pooling_reads_and_writes_foreign_arrays():
    out = np.zeros(2, np.float32)
    y = sd.max_pool(Foreign(np.float32([1, 5, 3, 2])), 2, layout="L", out=Foreign(out))
    assert out.tolist() == [5, 3]
    assert np.shares_memory(np.from_dlpack(y), out)


def test_an_export_outlives_its_tensor():
    x = np.float32([1, 5, 3, 2])
    exported = np.from_dlpack(sd.max_pool(x, 2, layout="L"))
    sd.max_pool(-x, 2, layout="L")
    assert exported.tolist() == [5, 3]


@pytest.mark.parametrize(("device_type", "error"), [(1, sd.DTypeError), (2, sd.DeviceError)])
def test_a_refused_export_keeps_its_reason(device_type, error):
    with pytest.raises(error, match="max_pool: cannot read this Unreadable: not for export"):
        sd.max_pool(Unreadable(device_type), 2)


def test_a_pending_negation_is_applied():
    class Negated:
        """Exports its storage as PyTorch does, without the flag."""

        __dlpack__ = np.float32([2, 4]).__dlpack__

        def resolve_neg(self):
            return np.float32([-2, -4])

    assert sd.max_pool(Negated(), 2, layout="L").tolist() == [-2]
