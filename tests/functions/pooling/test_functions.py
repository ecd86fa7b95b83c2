"""Types, layouts and options of the public functions."""

import numpy as np
import pytest
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal

import strida as sd
from strida.core.dtypes import FLOATS, NUMBERS

X = np.random.default_rng(0).integers(0, 6, (2, 3, 4, 6)).astype(np.float32)
BLOCKS = X.reshape(2, 3, 2, 2, 3, 2)
MAXIMA = BLOCKS.max(axis=(3, 5))


@pytest.mark.parametrize("name", ["bool", *NUMBERS])
def test_extremes_keep_every_type(name):
    x = np.array([[[0, 1, 1, 1, 0, 0]]]).astype(getattr(sd, name))
    largest, smallest = sd.max_pool(x, 2), sd.min_pool(x, 2)
    assert (largest.tolist(), smallest.tolist()) == ([[[1, 1, 0]]], [[[0, 1, 0]]])
    assert largest.dtype == smallest.dtype == x.dtype


@pytest.mark.parametrize("name", NUMBERS)
def test_means_keep_every_type(name):
    y = sd.avg_pool(np.array([[[1, 2, 126, 127]]]).astype(getattr(sd, name)), 2)
    assert (y.dtype.name, y.tolist()) == (name, [[[1.5, 126.5] if name in FLOATS else [2, 126]]])


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (sd.sum_pool, np.int8([-128, -128]), np.int64([-256])),
        (sd.sum_pool, np.uint8([255, 255]), np.uint64([510])),
        (sd.sum_pool, np.int64([2**63 - 1, 1]), np.int64([-(2**63)])),
        (sd.sum_pool, np.float16([1, 2]), np.float16([3])),
        (sd.lp_pool, np.int8([-128, 96]), np.float64([160])),
    ],
)
def test_sums_and_norms_of_integers_widen(function, x, expected):
    assert_array_equal(np.asarray(function(x, 2, layout="L")), expected, strict=True)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "CHWN", "HCWN"])
def test_a_layout_only_names_the_axes(layout):
    axes = ["NCHW".index(letter) for letter in layout]
    x = X.transpose(axes).copy()
    y, indices = sd.max_pool(x, 2, layout=layout, return_indices=True)
    assert_array_equal(y, MAXIMA.transpose(axes))
    assert_array_equal(indices, np.transpose(sd.max_pool(X, 2, return_indices=True)[1], axes))


def test_row_major_follows_the_written_order():
    x = np.float32([[0, 7], [7, 0], [0, 0]])
    for stored in (x, np.asfortranarray(x)):
        assert sd.max_pool(stored, (3, 2), layout="HW", return_indices=True)[1].tolist() == [[1]]
    dx = sd.max_pool_grad(x.T, np.float32([[1]]), (2, 3), layout="WH")
    assert np.transpose(dx).tolist() == [[0, 0], [1, 0], [0, 0]]


def test_a_volume():
    y = sd.sum_pool(X[0], (3, 2, 1), layout="DHW")
    assert_array_equal(y, X[0].reshape(1, 3, 2, 2, 6).sum(axis=(1, 3)))


@pytest.mark.parametrize("function", [sd.max_pool, sd.avg_pool, sd.lp_pool, sd.adaptive_avg_pool])
def test_an_empty_batch(function):
    assert function(np.zeros((0, 3, 4, 4), np.float32), 2).shape == (0, 3, 2, 2)


def test_the_gradient_of_an_empty_batch():
    assert sd.max_pool_grad(X[:0], MAXIMA[:0], 2).shape == (0, 3, 4, 6)


def test_ceil_mode_lets_the_first_window_overhang():
    assert sd.avg_pool(np.float32([3, 5]), 9, ceil_mode=True, layout="L").tolist() == [4]


def test_a_layout_may_stand_beside_a_config():
    assert_array_equal(sd.max_pool(X[0], sd.PoolConfig(2), layout="CHW"), MAXIMA[0])


def test_sizes_may_be_lists_or_numpy_values():
    for window in ([2, 2], np.array([2, 2]), np.int32(2)):
        assert_array_equal(sd.max_pool(X, window), MAXIMA)


@pytest.mark.parametrize("nodata", [-9, nan])
@pytest.mark.parametrize(
    ("function", "expected"),
    [(sd.max_pool, 4), (sd.min_pool, 3), (sd.avg_pool, 3.5), (sd.sum_pool, 7), (sd.lp_pool, 5)],
)
def test_nodata_is_left_out(function, expected, nodata):
    x = np.float32([3, nodata, 4, nodata, nodata, nodata])
    assert_allclose(function(x, 3, layout="L", nodata=nodata), [expected, nodata], rtol=1e-6)


@pytest.mark.parametrize("name", [name for name in NUMBERS if name not in FLOATS])
def test_an_integer_mean_moves_off_nodata_to_the_nearest_other_value(name, device):
    rows = [[4, 4, 6], [4, 6, 6], [3, 6, 6], [5, 5, 5], [4, 5, 6], [1, 2, 3]]
    x = sd.asarray(np.tile(np.array(rows, name), (1, 20)), device=device)
    y = sd.avg_pool(x, 3, layout="NL", nodata=5)
    assert y.tolist() == [[mean] * 20 for mean in (4, 6, 6, 5, 6, 2)]


@pytest.mark.parametrize("name", FLOATS)
@pytest.mark.parametrize("nodata", [0, -8])
def test_a_float_mean_moves_off_nodata_by_one_step(name, nodata):
    dtype = getattr(sd, name)
    y = sd.avg_pool((np.float32([-1, 1]) + nodata).astype(dtype), 2, layout="L", nodata=nodata)
    assert np.asarray(y) == np.nextafter(np.array(nodata, dtype), np.array(1, dtype))


def test_a_mean_that_only_rounds_to_nodata_moves_off_it_too():
    x = np.float16([[2047, 2047, 2050], [2047, 2047, 2047.0], [2046, 2047, 2050]])
    assert sd.avg_pool(x, 3, layout="NL", nodata=2048).tolist() == [[2050], [2047], [2047]]
    y = sd.avg_pool(np.uint8([1]), 3, padding=1, layout="L", nodata=0, count_include_pad=True)
    assert y.tolist() == [1]


def test_a_window_of_nodata_has_index_minus_one():
    y, indices = sd.max_pool(np.uint8([9, 0, 9, 9]), 2, layout="L", nodata=9, return_indices=True)
    assert (y.tolist(), indices.tolist()) == ([0, 9], [1, -1])


@pytest.mark.parametrize(
    ("gradient", "expected"),
    [
        (sd.max_pool_grad, [0, 0, 10]),
        (sd.min_pool_grad, [10, 0, 0]),
        (sd.avg_pool_grad, [5, 0, 5]),
        (sd.sum_pool_grad, [10, 0, 10]),
        (sd.lp_pool_grad, [6, 0, 8]),
    ],
)
def test_nodata_gets_no_gradient(gradient, expected):
    dx = gradient(np.float32([3, 9, 4, 9, 9, 9]), np.float32([10, 10]), 3, layout="L", nodata=9)
    assert_allclose(dx, [*expected, 0, 0, 0], rtol=1e-6)


def test_counted_padding_stays_in_the_divisor_beside_nodata():
    x = np.float32([6, -1, -1, -1])
    y = sd.avg_pool(x, 3, padding=1, layout="L", nodata=-1, count_include_pad=True)
    assert y.tolist() == [3, -1]


def test_a_norm_is_not_rescaled_at_the_border():
    assert_allclose(sd.lp_pool(np.float32([3, 4, 2]), 2, ceil_mode=True, layout="L"), [5, 2])


@pytest.mark.parametrize("p", [0.5, 1, 2, np.inf])
def test_the_gradient_of_a_norm_is_zero_at_zero(p):
    dx = sd.lp_pool_grad(np.float32([0, 0, 0, -2]), np.float32([1, 1]), 2, layout="L", p=p)
    assert_allclose(dx, [0, 0, 0, -1], rtol=1e-6)


def test_the_gradient_has_the_type_of_dy():
    dx = sd.max_pool_grad(np.uint8([1, 5]), np.float32([0.5]), 2, layout="L")
    assert_array_equal(np.asarray(dx), np.float32([0, 0.5]), strict=True)


@pytest.mark.parametrize(
    ("gradient", "size", "share"),
    [
        (sd.avg_pool_grad, 2, 0.25),
        (sd.sum_pool_grad, 2, 1),
        (sd.adaptive_avg_pool_grad, (2, 3), 0.25),
    ],
)
def test_a_shape_may_stand_for_x(gradient, size, share):
    expected = share * MAXIMA.repeat(2, axis=2).repeat(2, axis=3)
    assert_array_equal(gradient(X, MAXIMA, size), expected)
    assert_array_equal(gradient(X.shape, MAXIMA, size), expected)


def test_one_bin_is_global_pooling():
    assert_array_equal(sd.adaptive_max_pool(X, 1), X.max(axis=(2, 3), keepdims=True))
    assert_allclose(sd.adaptive_avg_pool(X, 1), X.mean(axis=(2, 3), keepdims=True), rtol=1e-6)


def test_none_keeps_an_adaptive_axis():
    assert_array_equal(sd.adaptive_max_pool(X, (None, 1)), X.max(axis=3, keepdims=True))


@pytest.mark.parametrize("size", [(4, 6), X.shape])
def test_unpooling_puts_each_maximum_back(size):
    y, indices = sd.max_pool(X, 2, return_indices=True)
    assert_array_equal(sd.max_unpool(y, indices, size), sd.max_pool_grad(X, y, 2))


def test_unpooling_keeps_the_last_repeat_and_skips_minus_one():
    y, indices = np.int16([[5, 6], [7, 8]]), np.int32([[0, 3], [3, -1]])
    result = sd.max_unpool(np.asfortranarray(y), indices, (2, 3), layout="HW")
    assert result.tolist() == [[5, 0, 0], [7, 0, 0]]


def test_the_gradient_of_an_adaptive_average_takes_x_on_any_device(device):
    x, dy = (sd.ones(shape, dtype=sd.float32, device=device) for shape in ((1, 1, 4), (1, 1, 2)))
    assert sd.adaptive_avg_pool_grad(x, dy, 2).tolist() == [[[0.5] * 4]]
