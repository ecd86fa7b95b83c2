"""Sums, extremes, spreads and distances."""

import math

import pytest

import strida as sd
from tests.functions.worked_examples.helpers import assert_holds, counting, floats


@pytest.mark.parametrize(
    ("reduce", "values", "expected"),
    [
        pytest.param(sd.sum, [[1, 2], [3, 4]], 10, id="sum"),
        pytest.param(sd.sum, [[-1, -2], [-3, -4]], -10, id="negative-sum"),
        pytest.param(sd.sum, [[1, 2, 3], [4, 5, 6]], 21, id="wide-sum"),
        pytest.param(sd.mean, [[1, 2], [3, 4]], 2.5, id="mean"),
        pytest.param(sd.min, [[-1, -2], [-3, -4]], -4, id="min"),
    ],
)
def test_a_whole_matrix_reduces_to_one_number(reduce, values, expected):
    assert_holds(reduce(floats(values)), expected)


@pytest.mark.parametrize(("axis", "expected"), [(0, [4, 6]), (1, [3, 7])], ids=["down", "across"])
def test_a_sum_reduces_one_axis(axis, expected):
    x = counting((2, 2))
    assert_holds(sd.sum(x, axis=axis), expected)
    assert_holds(x.sum(axis=(axis,)), expected)


@pytest.mark.parametrize(
    ("reduce", "down", "across"),
    [
        pytest.param(sd.any, [True, True], [True, False], id="any"),
        pytest.param(sd.all, [False, False], [True, False], id="all"),
    ],
)
def test_floats_count_as_true_unless_zero(reduce, down, across):
    x = floats([[1, 1], [0, 0]])
    assert_holds(reduce(x, axis=0), down, sd.bool)
    assert_holds(reduce(x, axis=1), across, sd.bool)


def test_the_place_of_a_maximum_is_counted_across_two_axes():
    x = floats([[[1, 5], [2, 12], [9, 3]], [[10, 7], [4, 11], [6, 8]]])
    assert_holds(sd.argmax(x, axis=(0, 1)), [3, 1], sd.int64)


def test_the_sample_deviation_divides_by_one_less():
    x = counting((1, 5), dtype=sd.float64)
    assert_holds(sd.std(x, correction=1), math.sqrt(2.5), sd.float64, atol=1e-12)


def test_a_strided_column_has_its_own_sum_and_deviation():
    column = sd.zeros((5, 6), dtype=sd.float64).subtensors((0,))[0]
    assert column.shape == (5,)
    for n in range(5):
        column.flat[n] = n + 1
    assert sd.sum(column).item() == 15
    assert_holds(sd.std(column, correction=1), math.sqrt(2.5), sd.float64, atol=1e-12)


@pytest.mark.parametrize(
    ("size", "swing", "correction", "dtype", "atol"),
    [
        pytest.param(50_000, 1 / 2, 1, sd.float32, 1e-5, id="half"),
        pytest.param(20_000, 1 / 3, 0, sd.float32, 1e-5, id="third"),
        pytest.param(10_000, 1 / 5, 0, sd.float32, 1e-5, id="fifth-float32"),
        pytest.param(10_000, 1 / 5, 0, sd.float64, 1e-8, id="fifth-float64"),
    ],
)
def test_the_deviation_of_a_long_zigzag_does_not_drift(size, swing, correction, dtype, atol):
    x = sd.ones((1, size), dtype=dtype)
    x[:, 0::2] -= swing
    x[:, 1::2] += swing
    assert_holds(sd.std(x, correction=correction), swing, dtype, atol=atol)


@pytest.mark.parametrize(
    ("spread", "expected"), [(sd.std, 0.816497), (sd.var, 0.666667)], ids=["std", "var"]
)
def test_each_row_has_its_own_spread(spread, expected):
    assert_holds(spread(counting((2, 3)), axis=1), [expected, expected], atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        pytest.param((10, 10), [825] * 10, id="matrix"),
        pytest.param((12, 1, 12), [[1716] * 12], id="unit-axis"),
    ],
)
def test_the_variance_down_the_first_axis_keeps_the_others(shape, expected):
    x = counting(shape, dtype=sd.float64)
    assert_holds(sd.var(x, axis=0), expected, sd.float64, atol=1e-9)


def test_the_dot_metric_sums_over_whole_matrices():
    twos = sd.full((2, 3), 2, dtype=sd.float32)
    assert_holds(sd.distance(counting((2, 3)), twos, metric="dot"), 42)


def test_every_pair_of_rows_has_a_euclidean_distance():
    twos = sd.full((2, 3), 2, dtype=sd.float32)
    distances = sd.pairwise_distance(counting((2, 3)), twos, metric="euclidean", axes=(1,))
    assert_holds(distances, [[1.414214, 1.414214], [5.385165, 5.385165]], atol=1e-6)
