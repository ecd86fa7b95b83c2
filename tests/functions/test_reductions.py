import numpy as np
import pytest
from numpy.testing import assert_allclose

import strida as sd

X = np.random.default_rng(0).normal(size=(3, 4, 5))


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "mean", "var", "std", "all", "any"])
@pytest.mark.parametrize("axis", [None, 1, (0, -1), ()])
@pytest.mark.parametrize("keepdims", [False, True])
def test_functions_and_methods_agree_with_numpy(name, axis, keepdims):
    expected = getattr(np, name)(X, axis=axis, keepdims=keepdims)
    assert_allclose(getattr(sd, name)(X, axis=axis, keepdims=keepdims), expected, strict=True)
    assert_allclose(getattr(sd.asarray(X), name)(axis, keepdims=keepdims), expected, strict=True)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_half_types_accumulate_in_float32(name):
    x = sd.full((4096, 2), 32, dtype=name)
    x[::2] = 0
    assert sd.sum(x / 32, axis=0).tolist() == [2048, 2048]
    for result, expected in [(sd.mean(x, 0), 16), (sd.var(x, 0), 256), (sd.std(x, 0), 16)]:
        assert (result.dtype.name, result.tolist()) == (name, [expected, expected])


def test_integer_statistics_do_not_wrap():
    x = sd.asarray([0, 250], dtype=sd.uint8)
    assert (sd.mean(x).item(), sd.var(x, correction=1).item()) == (125, 31250)


def test_statistics_of_too_few_elements_are_nan():
    assert sd.isnan(sd.mean(sd.ones(0))) and sd.isnan(sd.var(sd.ones(1), correction=1))


def test_a_position_over_several_axes_is_row_major_in_any_memory_order():
    expected = X.transpose(1, 0, 2).reshape(4, -1).argmax(1).tolist()
    assert sd.argmax(np.asfortranarray(X), axis=(2, 0)).tolist() == expected
