import operator

import numpy as np
import pytest
import torch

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


@pytest.mark.parametrize(("device_type", "error"), [(1, sd.DTypeError), (10, sd.DeviceError)])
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


STRIDED = [np.s_[...], np.s_[1:, ::2], np.s_[:, 1], np.s_[None, 2, 3:]]


@pytest.mark.parametrize("key", STRIDED)
@pytest.mark.parametrize("name", ["int16", "bfloat16", "float32", "complex64"])
def test_pytorch_shares_strided_memory_in_both_directions(key, name):
    ours = sd.zeros((5, 4), dtype=name).T
    torch.from_dlpack(ours[key])[...] = 1
    theirs = torch.zeros((5, 4), dtype=getattr(torch, name)).T
    sd.asarray(theirs[key])[...] = 1
    expected = np.zeros((4, 5))
    expected[key] = 1
    assert ours.tolist() == theirs.tolist() == expected.tolist()


@pytest.mark.parametrize("key", [*STRIDED, np.s_[::-1, ::-2]])
@pytest.mark.parametrize("to_numpy", [np.asarray, np.from_dlpack])
def test_numpy_shares_strided_memory_in_both_directions(key, to_numpy):
    source = np.zeros((5, 4)).T
    for x in (sd.asarray(source[key]), sd.from_dlpack(source[key])):
        assert to_numpy(x).__array_interface__["data"][0] == source[key].ctypes.data
        x += 1
    assert (source[key] == 2).all() and source.sum() == 2 * source[key].size


def test_a_pending_conjugation_is_applied():
    assert sd.asarray(torch.tensor([1j]).conj()).tolist() == [-1j]


def test_a_reversed_view_is_kept_from_pytorch():
    with pytest.raises(sd.ExchangeError, match="negative strides"):
        torch.from_dlpack(sd.arange(4)[::-1])


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
    ],
)
def test_an_augmented_assignment_writes_into_pytorchs_tensor(name):
    assign, dtype = getattr(operator, f"i{name}"), "f8" if name == "truediv" else "i8"
    memory, operand = np.array([12, 7], dtype), np.array([2, 3], dtype)[::-1]
    expected, t = assign(memory.copy(), operand), torch.from_numpy(memory)
    assert assign(t, sd.asarray(operand)) is t
    assert memory.tolist() == expected.tolist()


def test_pytorch_leaves_other_operators_to_strida():
    t = torch.ones(2)
    assert isinstance(t + sd.ones(2), sd.Tensor)
    assert torch.zeros(sd.asarray(3)).shape == (3,)
    with pytest.raises(sd.ArgumentError, match="traced value into a PyTorch tensor"):
        sd.jit(lambda x: operator.iadd(t, x))(np.ones(2))
