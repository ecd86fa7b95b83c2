"""Transposing, permuting, reshaping, repeating and tiling."""

import numpy as np
import pytest

import strida as sd
from tests.functions.worked_examples.helpers import assert_holds, counting

transposes = pytest.mark.parametrize(
    ("shape", "dtype", "new_shape", "new_strides"),
    [
        pytest.param((2, 5, 10), sd.float64, (10, 5, 2), (1, 10, 50), id="2x5x10"),
        pytest.param((2, 3, 4), sd.float32, (4, 3, 2), (1, 4, 12), id="2x3x4"),
    ],
)


@transposes
def test_a_transpose_is_a_view_with_reversed_axes(shape, dtype, new_shape, new_strides):
    x = sd.zeros(shape, dtype=dtype)
    y = x.T
    assert (y.shape, y.strides, y.order, y.is_view) == (new_shape, new_strides, "F", True)
    assert (x.shape, x.order) == (shape, "C")


@transposes
def test_an_array_reverses_its_own_axes(shape, dtype, new_shape, new_strides):
    x = sd.zeros(shape, dtype=dtype)
    x.transpose_()
    assert (x.shape, x.strides, x.order) == (new_shape, new_strides, "F")


def test_a_permuted_view_takes_the_strides_along():
    x = sd.zeros((5, 10, 15), dtype=sd.float32)
    y = sd.permute_dims(x, (2, 0, 1))
    assert (y.shape, y.strides, y.dtype) == ((15, 5, 10), (1, 150, 15), sd.float32)
    assert (x.shape, x.strides) == ((5, 10, 15), (150, 15, 1))


def test_an_array_permutes_its_own_axes():
    x = sd.zeros((5, 10, 15), dtype=sd.float32)
    assert x.permute_((2, 0, 1)) is x
    assert (x.shape, x.strides, x.dtype) == ((15, 5, 10), (1, 150, 15), sd.float32)


def test_merging_axes_that_are_neighbours_in_memory_moves_nothing():
    x = counting((2, 2, 5, 5))
    before = np.asarray(x)
    x.permute_((1, 2, 3, 0))
    assert (x.shape, x.strides, x.order) == ((2, 5, 5, 2), (25, 5, 1, 50), None)
    x.reshape_((2, 25, 2))
    assert (x.shape, x.strides, x.order) == ((2, 25, 2), (25, 1, 50), None)
    assert np.shares_memory(np.asarray(x), before)


def test_merging_axes_that_are_apart_in_memory_makes_a_dense_copy():
    x = counting((2, 2, 5, 5, 6, 6))
    before = np.asarray(x)
    x.permute_((1, 0, 4, 5, 2, 3))
    assert (x.shape, x.strides, x.order) == ((2, 2, 6, 6, 5, 5), (900, 1800, 6, 1, 180, 36), None)
    x.reshape_((2, 72, 25))
    assert (x.shape, x.strides, x.order) == ((2, 72, 25), (1800, 25, 1), "C")
    assert not np.shares_memory(np.asarray(x), before)
    assert_holds(x, before.transpose(1, 0, 4, 5, 2, 3).reshape(2, 72, 25))


def test_a_reshaped_view_infers_one_extent():
    x = sd.zeros((2, 3, 4, 64), dtype=sd.float32)
    assert sd.reshape(x, (-1, 64)).shape == (24, 64)
    assert x.shape == (2, 3, 4, 64)


def test_reshaping_in_place_infers_one_extent():
    x = sd.zeros((2, 3, 4, 64), dtype=sd.float32)
    x.reshape_((-1, 64))
    assert x.shape == (24, 64)


DOUBLED_ROWS = [[1, 2], [1, 2], [3, 4], [3, 4]]


def test_a_repeated_row_follows_its_original():
    assert_holds(sd.repeat(counting((2, 2)), 2, axis=0), DOUBLED_ROWS)


def test_repeated_rows_fill_an_existing_array():
    target = sd.zeros((4, 2), dtype=sd.float32)
    target.assign(sd.repeat(counting((2, 2)), [2], axis=0))
    assert_holds(target, DOUBLED_ROWS)


DOUBLED_THREE_WAYS = [[[1, 2, 3, 1, 2, 3], [4, 5, 6, 4, 5, 6]] * 2] * 2


def test_more_counts_than_axes_tile_along_a_new_axis():
    x = counting((2, 3))
    assert_holds(sd.tile(x, (2, 2, 2)), DOUBLED_THREE_WAYS)
    assert_holds(x, [[1, 2, 3], [4, 5, 6]])


def test_an_array_becomes_its_own_tiling():
    x = counting((2, 3))
    x.tile_((2, 2, 2))
    assert_holds(x, DOUBLED_THREE_WAYS)
    assert x.strides == (24, 6, 1)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        pytest.param((3, 1, 2), [[[1, 2]] * 2, [[3, 4]] * 2, [[5, 6]] * 2], id="one-row"),
        pytest.param(
            (3, 2, 2),
            [[[1, 2], [3, 4]] * 2, [[5, 6], [7, 8]] * 2, [[9, 10], [11, 12]] * 2],
            id="two-rows",
        ),
    ],
)
def test_fewer_counts_than_axes_tile_the_last_ones(shape, expected):
    assert_holds(sd.tile(counting(shape), (2, 1)), expected)


def test_only_the_middle_axis_is_tiled():
    x = counting((3, 1, 2), start=10, dtype=sd.float64)
    expected = [[[10, 11]] * 4, [[12, 13]] * 4, [[14, 15]] * 4]
    assert_holds(sd.tile(x, (1, 4, 1)), expected, sd.float64)
