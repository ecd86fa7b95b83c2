"""Small problems whose answers can be checked on paper."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import strida as sd

BOTH_FLOATS = pytest.mark.parametrize("dtype", [sd.float32, sd.float64], ids=str)
TALL_STEPS = sd.PoolConfig((2, 2), padding=(0, 0), stride=(2, 1))
RAMP = np.arange(50).reshape(1, 2, 5, 5)

APART = [[7, 2, 5, 3, 10, 2], [3, 8, 9, 3, 4, 2], [1, 5, 7, 5, 6, 1], [0, 6, 2, 7, 2, 8]]
APART_DX = [[0, 0, 0, 0, 6, 0], [0, 0, 2, 0, 0, 0], [0, 0, 3, 0, 0, 0], [0, 0, 0, 0, 0, 1]]
OVERLAPPING = [[7, 2, 5, 3, 8], [3, 8, 9, 3, 4], [1, 5, 7, 5, 6], [0, 6, 2, 10, 2]]
OVERLAPPING_DX = [[0, 0, 0, 0, 0], [0, 0, 8, 0, 0], [0, 0, 3, 0, 0], [0, 0, 0, 1, 0]]


def ones_led_by_two(shape, dtype):
    array = np.ones(shape, dtype)
    array.flat[0] = 2
    return array


@BOTH_FLOATS
@pytest.mark.parametrize("sync", [True, False])
def test_one_config_serves_forward_and_backward(dtype, sync, device):
    shapes = (4, 4, 4, 4), (4, 4, 2, 3)
    x, dy = (sd.asarray(ones_led_by_two(shape, dtype), copy=True).on(device) for shape in shapes)
    if not sync:
        x.sync(device), dy.sync(device)
    y = sd.max_pool(x, TALL_STEPS, sync=sync)
    assert_array_equal(np.asarray(y), ones_led_by_two(dy.shape, dtype), strict=True)

    expected = np.tile(np.array([[1, 1, 1, 0], [0, 0, 0, 0]], dtype), (4, 4, 2, 1))
    expected[0, 0, 0, 0] = 2
    dx = sd.max_pool_grad(x, dy, TALL_STEPS, sync=sync)
    assert_array_equal(np.asarray(dx), expected, strict=True)


@BOTH_FLOATS
def test_out_must_have_the_shape_that_the_strides_give(dtype, device):
    x = sd.asarray(ones_led_by_two((4, 4, 4, 4), dtype), device=device)
    out = sd.zeros((4, 4, 2, 3), dtype=dtype, device=device)
    sd.max_pool(x, TALL_STEPS, out=out)
    assert_array_equal(out, ones_led_by_two(out.shape, dtype))
    with pytest.raises(sd.ShapeError, match=r"\(4, 4, 2, 2\).*\(4, 4, 2, 3\)"):
        sd.max_pool(x, TALL_STEPS, out=out[..., :2])


@pytest.mark.parametrize(
    ("plane", "stride", "plane_dx", "copies"),
    [
        pytest.param(APART, (2, 3), APART_DX, 1, id="windows apart"),
        pytest.param(OVERLAPPING, (2, 2), OVERLAPPING_DX, 1, id="overlaps add"),
        pytest.param(OVERLAPPING, (2, 2), OVERLAPPING_DX, 2, id="samples and channels"),
    ],
)
def test_the_gradient_goes_to_each_maximum(plane, stride, plane_dx, copies):
    x, dy, expected = (
        np.tile(np.float32(rows), (copies, copies, 1, 1))
        for rows in (plane, [[2, 6], [3, 1]], plane_dx)
    )
    assert_array_equal(sd.max_pool_grad(x, dy, (2, 3), stride=stride, padding="valid"), expected)
    # The same bytes, with the axes written from the innermost out.
    dx = sd.max_pool_grad(x.T, dy.T, (3, 2), stride=stride[::-1], layout="WHCN")
    assert_array_equal(dx, expected.T)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (sd.PoolConfig(3, stride=2), (1, 64, 80, 80)),
        (sd.PoolConfig((4, 3), dilation=(1, 1), padding=(2, 1), stride=(1, 2)), (1, 64, 163, 81)),
    ],
)
def test_the_shape_is_known_before_pooling(config, expected):
    x = np.zeros((1, 64, 162, 162), np.uint32)
    y = sd.max_pool(x, config)
    assert config.output_shape(x.shape) == y.shape == expected
    assert y.dtype == sd.uint32


def test_padded_maxima_of_a_ramp():
    y = sd.max_pool(RAMP.astype(np.uint32), 3, stride=2, padding=1)
    first = [[6, 8, 9], [16, 18, 19], [21, 23, 24]]
    second = [[31, 33, 34], [41, 43, 44], [46, 48, 49]]
    assert_array_equal(np.asarray(y), np.uint32([[first, second]]), strict=True)


def test_padded_means_of_a_ramp():
    x = RAMP.astype(np.float32)
    first = [[12, 27, 24], [63, 108, 81], [72, 117, 84]]
    second = [[112, 177, 124], [213, 333, 231], [172, 267, 184]]
    sums = np.array([[first, second]])
    counted = sd.avg_pool(x, 3, stride=2, padding=1, count_include_pad=True)
    assert_allclose(counted, sums / 9, rtol=1e-6)
    real_cells = np.outer([2, 3, 2], [2, 3, 2])
    assert_allclose(sd.avg_pool(x, 3, stride=2, padding=1), sums / real_cells, rtol=1e-6)


@pytest.mark.parametrize("size", [161, 162])
def test_the_gradient_keeps_elements_that_no_window_reaches(size):
    dx = np.asarray(sd.avg_pool_grad((1, 1, size), np.full((1, 1, 80), 3.0), 3, stride=2))
    assert dx.shape == (1, 1, size)
    assert_allclose(dx[0, 0, 158:], [2, 1, 1, 0][: size - 158])


@pytest.mark.parametrize(
    ("ties", "expected"),
    [("first", [[0, 6], [0, 0]]), ("all", [[0, 6], [6, 6]]), ("split", [[0, 2], [2, 2]])],
)
@pytest.mark.parametrize(("gradient", "sign"), [(sd.max_pool_grad, 1), (sd.min_pool_grad, -1)])
def test_the_tie_rules(gradient, sign, ties, expected):
    x = sign * np.float32([[0, 7], [7, 7]])
    assert_allclose(gradient(x, np.float32([[6]]), 2, layout="HW", ties=ties), expected, rtol=1e-6)
