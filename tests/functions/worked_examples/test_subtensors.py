"""Views of a part of an array: rows, ranges and diagonals."""

import pytest

import strida as sd
from tests.functions.worked_examples.helpers import assert_holds, counting


@pytest.mark.parametrize("shape", [(3, 3), (3, 5)], ids=["square", "wide"])
def test_each_row_is_a_subtensor(shape):
    x = counting(shape)
    rows = x.subtensors((1,))
    assert len(rows) == 3
    assert [row.tolist() for row in rows] == x.tolist()


def test_filling_a_row_changes_its_matrix():
    x = sd.zeros((3, 3), dtype=sd.float32)
    row = x.subtensors((1,))[1]
    assert (row.is_view, row.shape) == (True, (3,))
    row.assign(1.0)
    assert sd.sum(x).item() == 3
    assert_holds(x, [[0, 0, 0], [1, 1, 1], [0, 0, 0]])


def test_single_writes_to_a_row_reach_its_matrix():
    x = sd.zeros((4, 3), dtype=sd.float32)
    row = x.subtensors((1,))[1]
    assert (row.is_view, row.shape) == (True, (3,))
    row.flat[1] = 1
    row.flat[2] = 1
    assert_holds(x, [[0, 0, 0], [0, 1, 1], [0, 0, 0], [0, 0, 0]])


def test_a_range_of_rows_keeps_every_column():
    part = counting((5, 5), start=0)[2:4, :]
    assert part.is_view
    assert part.flat[0].item() == 10
    assert_holds(part, [[10, 11, 12, 13, 14], [15, 16, 17, 18, 19]])


def test_flat_indices_skip_what_a_range_leaves_out():
    part = counting((2, 5, 4, 4), start=0)[:, 2:4, :, :]
    assert (part.shape, part.size, part.is_view) == ((2, 2, 4, 4), 64, True)
    assert [element.item() for element in part.flat] == [*range(32, 64), *range(112, 144)]


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("form", ["row", "column"])
@pytest.mark.parametrize(
    ("shape", "diagonal"),
    [
        pytest.param((1, 1), [1], id="1x1"),
        pytest.param((1, 5), [1], id="1x5"),
        pytest.param((5, 1), [1], id="5x1"),
        pytest.param((2, 2), [1, 4], id="2x2"),
        pytest.param((2, 3), [1, 5], id="2x3"),
        pytest.param((3, 3), [1, 5, 9], id="3x3"),
        pytest.param((2, 2, 2), [1, 8], id="2x2x2"),
        pytest.param((3, 3, 4), [1, 18, 35], id="3x3x4"),
    ],
)
def test_the_main_diagonal_steps_along_every_axis(shape, diagonal, form, order):
    view = sd.main_diagonal(counting(shape, order=order), form=form)
    assert view.is_view
    assert_holds(view, [diagonal] if form == "row" else [[value] for value in diagonal])
