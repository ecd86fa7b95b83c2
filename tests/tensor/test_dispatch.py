"""The forms that inputs and `out` may take."""

import array

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import strida as sd

X = np.random.default_rng(0).normal(size=(2, 3, 4, 6)).astype(np.float32)


def maxima(x):
    return x.reshape(2, 3, 2, 2, 3, 2).max(axis=(3, 5))


def field_of_a_record(x):
    records = np.zeros(x.shape, [("tag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


FORMS = {
    "reversed": X[::-1, :, ::-1, ::-1],
    "sliced": X.repeat(2, axis=3)[..., ::2],
    "broadcast": np.broadcast_to(X[:1, :, :1], X.shape),
    "Fortran": np.asfortranarray(X),
    "big-endian": X.astype(">f4"),
    "unaligned": np.frombuffer(b"\0" + X.tobytes(), X.dtype, offset=1).reshape(X.shape),
    "record field": field_of_a_record(X),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_memory_form_gives_the_same_values(form):
    assert_array_equal(sd.max_pool(FORMS[form], 2), maxima(FORMS[form]))


@pytest.mark.parametrize(
    "convert", [sd.asarray, list, bytes, bytearray, memoryview, lambda x: array.array("B", x)]
)
def test_tensors_lists_and_buffers_are_pooled(convert):
    y = sd.max_pool(convert(np.uint8([1, 5, 3, 2])), 2, layout="L")
    assert isinstance(y, sd.Tensor)
    assert y.tolist() == [5, 3]


def test_a_memory_mapped_file(tmp_path):
    np.save(tmp_path / "x.npy", X)
    assert_array_equal(sd.max_pool(np.load(tmp_path / "x.npy", mmap_mode="r"), 2), maxima(X))


def test_results_follow_the_memory_order_of_the_input():
    assert sd.max_pool(X, 2).order == "C"
    assert sd.max_pool(np.asfortranarray(X), 2).order == "F"
    channels_last = X.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    assert sd.max_pool(channels_last, 2).strides == (18, 1, 9, 3)


def test_a_later_call_leaves_an_earlier_result_alone():
    first = np.asarray(sd.max_pool(X, 2))
    sd.max_pool(-X, 2)
    assert_array_equal(first, maxima(X))


def test_a_strided_out_keeps_its_gaps():
    memory = np.full((2, 3, 2, 6), 7, np.float32)
    sd.max_pool(X, 2, out=memory[..., ::2])
    assert_array_equal(memory[..., ::2], maxima(X))
    assert_array_equal(memory[..., 1::2], 7)


def test_out_may_lie_between_the_elements_of_the_input():
    memory = np.float32([1, 0, 5, 0, 3, 0, 2, 0])
    sd.max_pool(memory[::2], 2, layout="L", out=memory[1::4])
    assert memory.tolist() == [1, 5, 5, 0, 3, 3, 2, 0]


def test_a_tensor_given_as_out_is_returned():
    out = sd.asarray(np.zeros((2, 3, 2, 3), np.float32))
    assert sd.max_pool(X, 2, out=out) is out
    assert_array_equal(out, maxima(X))


def test_out_may_take_the_indices_too():
    y, indices = np.zeros(2, np.float32), np.zeros(2, np.int64)
    sd.max_pool(np.float32([1, 5, 3, 2]), 2, layout="L", return_indices=True, out=(y, indices))
    assert (y.tolist(), indices.tolist()) == ([5, 3], [1, 2])


def test_a_gradient_overwrites_out_rather_than_adding_to_it():
    dx = np.full(5, np.nan, np.float32)
    sd.max_pool_grad(np.float32([1, 5, 3, 2, 9]), np.float32([6, 7]), 2, layout="L", out=dx)
    assert dx.tolist() == [0, 6, 7, 0, 0]


def test_a_remembered_call_does_not_excuse_an_equal_but_bad_option():
    sd.max_pool(X, 2)
    with pytest.raises(sd.ShapeError, match="made of integers"):
        sd.max_pool(X, 2.0)
