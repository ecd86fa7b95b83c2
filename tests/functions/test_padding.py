import numpy as np
import pytest
from numpy.testing import assert_array_equal

import strida as sd

X = np.arange(6.0).reshape(2, 1, 3)
MODES = ["constant", "edge", "reflect", "symmetric", "wrap"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("widths", [0, 1, (2, 0), ((7, 1), (2, 3), (0, 9))])
def test_it_pads_as_numpy_does(mode, widths, device):
    y = sd.pad(sd.asarray(X.astype(np.float32), device=device), widths, mode)
    assert_array_equal(np.asarray(y), np.pad(X, widths, mode))


def test_widths_by_axis():
    expected = np.pad(X, ((1, 1), (0, 0), (2, 3)), "edge")
    assert_array_equal(sd.pad(X, {-1: (2, 3), 0: 1}, "edge"), expected)
    assert_array_equal(sd.jit(lambda x: sd.pad(x, {-1: (2, 3), 0: 1}, "edge"))(X), expected)
    assert_array_equal(sd.pad(X, {}), X)


@pytest.mark.parametrize("values", [5, (1, 2), ((1, 2), (3, 4), (5, 6))])
def test_constants_for_each_side(values):
    padded = sd.jit(lambda x: sd.pad(x, (1, 2), constant_values=values))(X)
    assert_array_equal(padded, np.pad(X, (1, 2), constant_values=values))


@pytest.mark.parametrize("mode", MODES[1:])
def test_the_gradient_counts_each_elements_copies(mode):
    dx = sd.grad(lambda x: sd.sum(sd.pad(x, (4, 2), mode)))(X)
    assert_array_equal(np.ravel(dx), np.bincount(np.pad(X, (4, 2), mode).astype(int).ravel()))


def test_the_result_is_never_the_input():
    assert not np.shares_memory(np.asarray(sd.pad(X, 0)), X)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((X, -1), "must not be negative"),
        ((X, (1, 2, 3)), "a pair for each of 3 axes"),
        ((X, {3: 1}), "axis"),
        ((X, {0: (1, 2, 3)}), "a pair"),
        ((X, 1, "mean"), "mode"),
        ((X[:0], 1, "wrap"), "no elements to repeat"),
    ],
)
def test_refusals(arguments, cause):
    with pytest.raises(sd.StridaError, match=f"^pad: .*{cause}"):
        sd.pad(*arguments)


@pytest.mark.parametrize("value", [None, "a"])
def test_a_constant_must_be_a_number(value):
    with pytest.raises(sd.StridaError, match=r"^pad: constant_values must hold numbers"):
        sd.pad(X, 1, constant_values=value)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "complex64"])
def test_the_type_is_kept(dtype):
    y = sd.pad(X.astype(dtype), 1, constant_values=1)
    assert_array_equal(np.asarray(y), np.pad(X.astype(dtype), 1, constant_values=1), strict=True)
