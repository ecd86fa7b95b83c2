"""Bad input gets an error of the right class, naming the operator and the cause."""

import re
from contextlib import contextmanager

import numpy as np
import pytest

import strida as sd

X = np.zeros((1, 2, 4, 6), np.float32)
Y = np.zeros((1, 2, 2, 3), np.float32)
INDICES = np.zeros(Y.shape, np.int64)
FORWARD = [sd.max_pool, sd.min_pool, sd.avg_pool, sd.sum_pool, sd.lp_pool]
BACKWARD = [sd.max_pool_grad, sd.min_pool_grad, sd.avg_pool_grad, sd.sum_pool_grad, sd.lp_pool_grad]
ADAPTIVE = [sd.adaptive_max_pool, sd.adaptive_avg_pool]
ADAPTIVE_BACKWARD = [sd.adaptive_max_pool_grad, sd.adaptive_avg_pool_grad]


@contextmanager
def refused(function, error, cause):
    with pytest.raises(error, match=f"^{function.__name__}: .*{re.escape(cause)}") as caught:
        yield
    assert str(caught.value).count(f"{function.__name__}:") == 1


@pytest.mark.parametrize("function", FORWARD + BACKWARD)
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"window": 5}, "axis 2 of shape (1, 2, 4, 6): no window fits"),
        ({"window": 3, "dilation": 2}, "a window spans 5 cells, but the axis has 4"),
        ({"window": 2, "padding": 2}, "window 0 touches no real cell"),
        ({"window": 2, "padding": [0, (0, 2)]}, "window 3 touches no real cell"),
    ],
)
def test_windows_without_data(function, options, cause):
    with refused(function, sd.ShapeError, cause):
        function(*([X] if function in FORWARD else [X, Y]), **options)


@pytest.mark.parametrize("function", FORWARD + ADAPTIVE)
def test_an_empty_pooled_axis(function):
    with refused(function, sd.ShapeError, "no window fits"):
        function(X[..., :0], 2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"window": 0}, "window must be at least 1"),
        ({"window": 2.0}, "window must be made of integers, but got 2.0"),
        ({"window": True}, "window must be made of integers"),
        ({"window": None}, "window must be made of integers"),
        ({"window": (2, 2, 2)}, "one entry for each of the 2 pooled axes"),
        ({"stride": -1}, "stride must be at least 1"),
        ({"stride": 2**63}, "at most 2**40"),
        ({"dilation": 0}, "dilation must be at least 1"),
        ({"padding": -1}, "padding must be at least 0"),
        ({"padding": "SAME"}, "padding 'SAME' is not one of valid, same"),
        ({"padding": [1, 1, 1, 1]}, "one entry for each of the 2 pooled axes"),
        ({"padding": [(1, 1, 1), 0]}, "(before, after) pair"),
        ({"layout": "HWC"}, "names 3 axes, but shape (1, 2, 4, 6) has 4"),
        ({"layout": "nchw"}, "must be a string of the letters"),
        ({"layout": ["N", "C", "H", "W"]}, "must be a string"),
        ({"layout": "NCHH"}, "repeats a letter"),
        ({"layout": "DHWL"}, "one to three"),
    ],
)
def test_bad_geometry(options, cause):
    with refused(sd.max_pool, sd.ShapeError, cause):
        sd.max_pool(X, **{"window": 2, **options})


@pytest.mark.parametrize("shape", [(), (4,), (4, 4), (2,) * 6])
def test_a_rank_that_needs_a_layout(shape):
    with refused(sd.max_pool, sd.ShapeError, "name its axes with a layout"):
        sd.max_pool(np.zeros(shape), 2)


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (sd.max_pool, {"ties": "last"}, "ties must be one of first, all, split"),
        (sd.max_pool, {"ceil_mode": "no"}, "ceil_mode must be True or False"),
        (sd.max_pool, {"return_indices": 2}, "return_indices must be True or False"),
        (sd.avg_pool, {"count_include_pad": None}, "count_include_pad must be True or False"),
        (sd.lp_pool, {"p": 0}, "p must be a number above zero"),
        (sd.lp_pool, {"p": np.nan}, "p must be a number above zero"),
        (sd.lp_pool, {"p": "inf"}, "p must be a number above zero"),
    ],
)
def test_options_that_mean_nothing(function, options, cause):
    with refused(function, sd.ArgumentError, cause):
        function(X, 2, **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stride": 1}, "stride was given beside a PoolConfig"),
        ({"padding": [1, (0, 1)]}, "padding was given beside a PoolConfig"),
        ({"ceil_mode": True}, "ceil_mode was given beside a PoolConfig"),
        ({"layout": "NHWC"}, "the PoolConfig's is 'NCHW'"),
    ],
)
def test_geometry_given_twice(options, cause):
    with refused(sd.max_pool, sd.ArgumentError, cause):
        sd.max_pool(X, sd.PoolConfig(2, layout="NCHW"), **options)


@pytest.mark.parametrize(
    ("size", "cause"),
    [(0, "at least 1"), (1.5, "made of integers"), ((2, 2, 2), "each of the 2 pooled axes")],
)
def test_a_bad_number_of_bins(size, cause):
    with refused(sd.adaptive_avg_pool, sd.ShapeError, cause):
        sd.adaptive_avg_pool(X, size)


@pytest.mark.parametrize("function", FORWARD + ADAPTIVE)
@pytest.mark.parametrize("dtype", ["complex64", "object", "<U3", "datetime64[s]"])
def test_types_that_cannot_be_pooled(function, dtype):
    with refused(function, sd.DTypeError, f"x has type {dtype}"):
        function(np.zeros(X.shape, dtype), 2)


@pytest.mark.parametrize("function", [sd.avg_pool, sd.sum_pool, sd.lp_pool, sd.adaptive_avg_pool])
def test_arithmetic_on_bool(function):
    with refused(function, sd.DTypeError, "x has type bool"):
        function(X > 0, 2)


def test_a_masked_array():
    with refused(sd.max_pool, sd.DTypeError, "would lose its mask"):
        sd.max_pool(np.ma.masked_equal(X, 0), 2)


@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [
        ("uint8", -1),
        ("uint8", 256),
        ("int16", 0.5),
        ("int32", np.nan),
        ("int64", 2**63),
        ("bool", 2),
        ("float16", -9999),
        ("float32", 1e60),
    ],
)
def test_nodata_that_the_type_cannot_hold(dtype, nodata):
    with refused(sd.max_pool, sd.DTypeError, f"nodata={nodata} does not fit {dtype}"):
        sd.max_pool(X.astype(dtype), 2, nodata=nodata)


def test_nodata_that_is_not_a_number():
    with refused(sd.avg_pool, sd.DTypeError, "nodata must be a number, not '0'"):
        sd.avg_pool(X, 2, nodata="0")


def test_a_window_too_large_for_an_exact_mean():
    with refused(sd.avg_pool, sd.ShapeError, "the limit for int32 is 2147483647"):
        sd.avg_pool(X.astype(np.int32), 2**16, ceil_mode=True)


@pytest.mark.parametrize("function", BACKWARD + ADAPTIVE_BACKWARD)
def test_dy_of_the_wrong_shape(function):
    with refused(function, sd.ShapeError, "dy has shape (1, 2, 4, 6), but pooling"):
        function(X, X, 2)


@pytest.mark.parametrize("function", BACKWARD)
def test_dy_of_integers(function):
    with refused(function, sd.DTypeError, "dy has type int64"):
        function(X, INDICES, 2)


def test_a_shape_in_place_of_x_cannot_show_nodata():
    with refused(sd.avg_pool_grad, sd.ArgumentError, "its shape is not enough"):
        sd.avg_pool_grad(X.shape, Y, 2, nodata=0)


@pytest.mark.parametrize(
    ("out", "error", "cause"),
    [
        (Y[0], sd.ShapeError, "out has shape (2, 2, 3), but the result has (1, 2, 2, 3)"),
        (INDICES, sd.DTypeError, "out has type int64, but the result has float32"),
        (Y.astype(">f4"), sd.DTypeError, "out has type >f4"),
        (Y.tolist(), sd.DTypeError, "not a list"),
        (np.broadcast_to(Y, Y.shape), sd.ArgumentError, "read-only"),
        (np.ndarray(Y.shape, Y.dtype, Y.copy(), 0, (0, 4, 4, 4)), sd.ArgumentError, "itself"),
        (X[:, :, :2, :3], sd.ArgumentError, "out overlaps an input"),
        (sd.asarray(X[:, :, ::-2, ::2]), sd.ArgumentError, "out overlaps an input"),
        ((Y, Y), sd.ArgumentError, "out has 2 arrays for 1 results"),
    ],
)
def test_a_bad_out(out, error, cause):
    with refused(sd.max_pool, error, cause):
        sd.max_pool(X, 2, out=out)


def test_a_gradient_written_over_x():
    with refused(sd.max_pool_grad, sd.ArgumentError, "out overlaps an input"):
        sd.max_pool_grad(X, Y, 2, out=X)


def test_values_and_indices_in_the_same_memory():
    with refused(sd.max_pool, sd.ArgumentError, "overlaps an input or another result"):
        sd.max_pool(X.astype(np.int64), 2, return_indices=True, out=(INDICES, INDICES))


@pytest.mark.parametrize("index", [24, -2, 2**40])
def test_an_unpool_index_out_of_range(index):
    indices = INDICES.copy()
    indices[0, 1, 0, 2] = index
    with pytest.raises(sd.BoundsError, match=rf"index {index} at \(0, 1, 0, 2\).*0 to 23"):
        sd.max_unpool(Y, indices, (4, 6))


@pytest.mark.parametrize(
    ("indices", "size", "error", "cause"),
    [
        (INDICES[0], (4, 6), sd.ShapeError, "indices have shape (2, 2, 3)"),
        (Y, (4, 6), sd.DTypeError, "indices has type float32"),
        (INDICES, (1, 3, 4, 6), sd.ShapeError, "changes the N or C"),
        (INDICES, (2, 4, 6), sd.ShapeError, "each of the 2 pooled axes"),
    ],
)
def test_bad_unpooling(indices, size, error, cause):
    with refused(sd.max_unpool, error, cause):
        sd.max_unpool(Y, indices, size)
