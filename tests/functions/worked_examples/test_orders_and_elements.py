"""What an array says of itself, and where its elements lie in C and F order."""

import numpy as np
import pytest

import strida as sd
from tests.functions.worked_examples.helpers import assert_holds, counting, floats, in_memory


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_copy_has_the_same_elements_in_either_order(order):
    x = counting((2, 3))
    copy = x.copy(order=order)
    assert_holds(copy, [[1, 2, 3], [4, 5, 6]])
    assert sd.all(copy == x)
    assert not np.shares_memory(np.asarray(copy), np.asarray(x))


def test_changing_the_order_rearranges_memory_and_strides():
    by_columns = counting((2, 2)).copy(order="F")
    assert (by_columns.shape, by_columns.strides, by_columns.order) == ((2, 2), (1, 2), "F")
    assert in_memory(by_columns) == [1, 3, 2, 4]

    by_rows = by_columns.copy(order="C")
    assert (by_rows.shape, by_rows.strides, by_rows.order) == ((2, 2), (2, 1), "C")
    assert in_memory(by_rows) == [1, 2, 3, 4]
    assert by_columns.dtype == by_rows.dtype == sd.float32


@pytest.mark.parametrize(("order", "strides"), [("C", (50, 10, 1)), ("F", (1, 2, 10))])
def test_a_new_volume_has_the_order_that_was_asked_for(order, strides):
    x = sd.zeros((2, 5, 10), dtype=sd.float64, order=order)
    assert (x.size, x.order, x.strides) == (100, order, strides)


def test_the_layout_and_the_elements_come_out_as_python_values():
    x = floats([[-1, -2], [-3, -4]])
    assert (x.ndim, x.shape, x.strides, x.dtype, x.order) == (2, (2, 2), (2, 1), sd.float32, "C")
    assert [float(element) for element in x.flat] == in_memory(x) == [-1, -2, -3, -4]


def test_extents_can_be_counted_from_the_last_axis():
    x = sd.zeros((2, 5, 7), dtype=sd.float32)
    assert (x.shape[-1], x.shape[-2], x.shape[-3]) == (7, 5, 2)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        pytest.param((1, 5), {"is_vector", "is_row_vector"}, id="row"),
        pytest.param((5, 1), {"is_vector", "is_column_vector"}, id="column"),
        pytest.param((5, 5), {"is_matrix"}, id="square"),
        pytest.param((1, 1), {"is_scalar"}, id="single"),
        pytest.param((5, 5, 5), set(), id="cube"),
    ],
)
def test_the_shape_decides_the_kind_of_array(shape, expected):
    x = sd.zeros(shape, dtype=sd.float32)
    kinds = ("is_scalar", "is_vector", "is_row_vector", "is_column_vector", "is_matrix")
    assert {kind for kind in kinds if getattr(x, kind)} == expected


def test_coordinates_name_the_same_element_in_both_orders():
    by_rows = counting((2, 2))
    by_columns = by_rows.copy(order="F")
    assert (by_rows[1, 0].item(), by_rows[1, 1].item()) == (3, 4)
    assert (by_columns[1, 0].item(), by_columns[1, 1].item()) == (3, 4)

    by_columns[1, 0] = 7
    by_rows[1, 1] = 9
    assert_holds(by_columns, [[1, 2], [7, 4]])
    assert_holds(by_rows, [[1, 2], [3, 9]])


def test_a_flat_write_is_read_back_in_f_order():
    x = sd.zeros((3, 3), dtype=sd.float32, order="F")
    x.flat[4] = 1
    assert x.flat[4].item() == 1
    assert_holds(x, [[0, 0, 0], [0, 1, 0], [0, 0, 0]])


SECOND_OF_FIRST_ROW = [
    pytest.param("C", [0, 1, 0, 0], id="C"),
    pytest.param("F", [0, 0, 1, 0], id="F"),
]


@pytest.mark.parametrize(("order", "memory"), SECOND_OF_FIRST_ROW)
def test_a_flat_index_counts_along_rows_in_both_orders(order, memory):
    x = sd.zeros((2, 2), dtype=sd.float32, order=order)
    x.flat[1] = 1
    assert in_memory(x) == memory


@pytest.mark.parametrize(("order", "memory"), SECOND_OF_FIRST_ROW)
def test_a_write_by_coordinates_follows_the_strides(order, memory):
    x = sd.zeros((2, 2), dtype=sd.float32, order=order)
    x[0, 1] = 1
    assert in_memory(x) == memory


def numbered_rows(start):
    x = sd.zeros((3, 5), dtype=sd.float32, order="F")
    for row, column in np.ndindex(x.shape):
        x[row, column] = start + row
    return x


def test_equality_looks_at_the_values():
    assert sd.all(numbered_rows(0) == numbered_rows(0))
    assert not sd.any(numbered_rows(1) == numbered_rows(0))


@pytest.mark.parametrize("shape", [(2, 4), (1, 15)], ids=["smaller", "same-size"])
def test_arrays_of_unrelated_shapes_are_never_equal(shape):
    x, other = numbered_rows(0), sd.zeros(shape, dtype=sd.float32, order="F")
    assert not np.array_equal(other, x)
    with pytest.raises(sd.ShapeError):
        sd.equal(other, x)


def test_assigning_a_number_fills_the_array():
    x = sd.zeros((1, 10), dtype=sd.float32)
    x.assign(2.0)
    assert_holds(x, [[2] * 10])


def test_an_array_of_equal_size_is_assigned_in_row_major_order():
    x = counting((2, 3), dtype=sd.float64)
    y = sd.asarray([[10.0, 20.0, 30.0], [40.0, 50.0, 60.0]])
    y.reshape_((3, 2))
    x.assign(y, reshape=True)
    assert_holds(x, [[10, 20, 30], [40, 50, 60]], sd.float64)
    x.reshape_((3, 2))
    assert_holds(x, y.tolist(), sd.float64)


def test_swapping_exchanges_contents_and_keeps_shapes():
    square, row = counting((2, 2)), counting((1, 4), start=5)
    sd.swap(square, row)
    assert_holds(square, [[5, 6], [7, 8]])
    assert_holds(row, [[1, 2, 3, 4]])
