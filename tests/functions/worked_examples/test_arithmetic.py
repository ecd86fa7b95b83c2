"""Element-wise arithmetic with numbers, rows, columns and a user's own functions."""

import operator

import pytest

import strida as sd
from tests.functions.worked_examples.helpers import assert_holds, counting, floats


def test_magnitudes_overwrite_negative_elements():
    x = floats([[-1, -2], [-3, -4]])
    x.assign(sd.abs(x))
    assert_holds(x, [[1, 2], [3, 4]])


def test_an_array_is_subtracted_from_a_number():
    difference = 1.0 - sd.full((1, 4), 2.0)
    assert_holds(difference, [[-1, -1, -1, -1]], sd.float64)
    assert sd.mean(difference).item() == -1


def test_a_sum_leaves_its_operands_alone():
    x, y = sd.full((2, 2), 1.5, dtype=sd.float32), sd.full((2, 2), 2.0, dtype=sd.float32)
    assert_holds(x + y, [[3.5, 3.5], [3.5, 3.5]])
    assert (x.tolist(), y.tolist()) == ([[1.5, 1.5]] * 2, [[2, 2]] * 2)


@pytest.mark.parametrize(
    ("update", "vector", "expected"),
    [
        pytest.param(operator.iadd, [[1, 1]], [[2, 3], [4, 5]], id="plus-row"),
        pytest.param(operator.iadd, [[5], [6]], [[6, 7], [9, 10]], id="plus-column"),
        pytest.param(operator.imul, [[5], [6]], [[5, 10], [18, 24]], id="times-column"),
    ],
)
def test_a_vector_updates_a_matrix_in_place(update, vector, expected):
    x = counting((2, 2))
    assert update(x, floats(vector)) is x
    assert_holds(x, expected)


@pytest.mark.parametrize(
    ("function", "matrix", "row", "expected"),
    [
        pytest.param(sd.subtract, [[6, 7], [8, 9]], [[1, 2]], [[5, 5], [7, 7]], id="minus"),
        pytest.param(sd.multiply, [[6, 8], [10, 12]], [[2, 4]], [[12, 32], [20, 48]], id="times"),
        pytest.param(sd.divide, [[6, 8], [10, 12]], [[2, 4]], [[3, 2], [5, 3]], id="over"),
    ],
)
def test_a_row_acts_on_every_row_of_a_matrix(function, matrix, row, expected):
    x = floats(matrix)
    assert_holds(function(x, floats(row)), expected)
    assert_holds(x, matrix)


def test_a_function_of_one_number_maps_over_an_array():
    x = counting((1, 5))
    x.assign(sd.elementwise(lambda a: a + 3.0)(x))
    assert_holds(x, [[4, 5, 6, 7, 8]])


@pytest.mark.parametrize(
    ("function", "dtype", "expected"),
    [
        pytest.param(lambda a, b: a + b + 1.0, sd.float32, [[3, 5, 3, 5, 3]], id="float32"),
        pytest.param(lambda a, b: (a + b) * 2, sd.float64, [[4, 8, 4, 8, 4]], id="float64"),
    ],
)
def test_a_function_of_two_numbers_maps_over_two_arrays(function, dtype, expected):
    x = sd.asarray([[1, 2, 1, 2, 1]], dtype=dtype)
    result = sd.elementwise(function)(x, x.copy())
    assert_holds(result, expected, dtype)
