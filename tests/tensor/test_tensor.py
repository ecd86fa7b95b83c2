import array

import numpy as np
import pytest

import strida as sd

GRID = np.arange(6, dtype=np.int16).reshape(2, 3)


@pytest.mark.parametrize(
    ("source", "strides", "order"),
    [(GRID, (3, 1), "C"), (GRID.T, (1, 3), "F"), (GRID[:, ::-2], (3, -2), None)],
)
def test_a_tensor_describes_the_memory_that_it_shares(source, strides, order):
    x = sd.asarray(source)
    assert (x.shape, x.ndim, x.size, x.dtype) == (source.shape, 2, source.size, sd.int16)
    assert (x.strides, x.order, x.device.name) == (strides, order, "cpu")
    assert x.tolist() == source.tolist()
    assert np.shares_memory(np.asarray(x), source)


def test_a_copy_is_made_when_asked_for():
    assert not np.shares_memory(np.array(sd.asarray(GRID)), GRID)


def test_the_flags_of_an_export_are_its_own():
    x = sd.asarray(GRID)
    np.asarray(x).flags.writeable = False
    assert np.asarray(x).flags.writeable


def test_a_tensor_is_converted_only_for_another_type():
    x = sd.asarray(GRID)
    assert sd.asarray(x) is x
    assert sd.asarray(x, dtype=sd.float32).dtype == sd.float32


def test_a_buffer_is_shared():
    buffer = array.array("f", [1, 2])
    x = sd.asarray(buffer)
    buffer[0] = 7
    assert (x.dtype, x.tolist()) == (sd.float32, [7, 2])


def test_repr():
    assert repr(sd.asarray(GRID)) == "Tensor([[0, 1, 2],\n        [3, 4, 5]], dtype=int16)"


@pytest.mark.parametrize(
    ("value", "error", "cause"),
    [
        ([[1, 2], [3]], sd.ShapeError, "cannot make an array of this list"),
        ("photo.png", sd.DTypeError, "has type <U9"),
        (None, sd.DTypeError, "has type object"),
    ],
)
def test_what_is_not_an_array_is_refused(value, error, cause):
    with pytest.raises(error, match=f"asarray: .*{cause}"):
        sd.asarray(value)
