"""Arithmetic between arrays of different shapes."""

import pytest

import strida as sd
from tests.functions.worked_examples.helpers import assert_holds, counting


def test_two_arrays_stretch_to_a_common_shape():
    x, y = counting((5, 1, 10)), counting((7, 10))
    assert sd.broadcast_shapes(x.shape, y.shape) == (5, 7, 10)
    wide_x, wide_y = sd.broadcast_arrays(x, y)
    assert_holds(wide_x, [plane * 7 for plane in x.tolist()])
    assert_holds(wide_y, [y.tolist()] * 5)


def test_evenly_spaced_numbers_are_added_to_each_row():
    x, ramp = sd.zeros((5, 5), dtype=sd.float32), sd.linspace(1, 5, 5, dtype=sd.float32)
    assert_holds(ramp, [1, 2, 3, 4, 5])
    x += sd.broadcast_along(ramp, x.shape, axes=(1,))
    assert_holds(x, [[1, 2, 3, 4, 5]] * 5)


def test_a_row_of_biases_is_laid_along_the_channel_axis():
    x, bias = sd.zeros((2, 3, 2, 2), dtype=sd.float64), counting((1, 3), dtype=sd.float64)
    x += sd.broadcast_along(bias, x.shape, axes=(1,))
    sample = [[[1, 1], [1, 1]], [[2, 2], [2, 2]], [[3, 3], [3, 3]]]
    assert_holds(x, [sample, sample], sd.float64)


def operands(left, right, start=10):
    """The left one counts up from `start`, and the right one from 1."""
    return counting(left, start=start, dtype=sd.float64), counting(right, dtype=sd.float64)


@pytest.mark.parametrize(
    ("left", "right", "start", "expected"),
    [
        pytest.param(
            (3, 1, 2),
            (2, 1),
            1,
            [[[2, 3], [3, 4]], [[4, 5], [5, 6]], [[6, 7], [7, 8]]],
            id="3x1x2-2x1",
        ),
        pytest.param(
            (3, 2, 1),
            (1, 2),
            1,
            [[[2, 3], [3, 4]], [[4, 5], [5, 6]], [[6, 7], [7, 8]]],
            id="3x2x1-1x2",
        ),
        pytest.param(
            (3, 1, 2),
            (4, 1),
            10,
            [
                [[11, 12], [12, 13], [13, 14], [14, 15]],
                [[13, 14], [14, 15], [15, 16], [16, 17]],
                [[15, 16], [16, 17], [17, 18], [18, 19]],
            ],
            id="3x1x2-4x1",
        ),
    ],
)
def test_sums_stretch_axes_of_extent_one(left, right, start, expected):
    x, y = operands(left, right, start)
    assert_holds(x + y, expected, sd.float64)


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        pytest.param(
            (3, 4, 2),
            (4, 1),
            [
                [[9, 10], [10, 11], [11, 12], [12, 13]],
                [[17, 18], [18, 19], [19, 20], [20, 21]],
                [[25, 26], [26, 27], [27, 28], [28, 29]],
            ],
            id="3x4x2-4x1",
        ),
        pytest.param(
            (3, 2, 1),
            (1, 2, 4),
            [
                [[9, 8, 7, 6], [6, 5, 4, 3]],
                [[11, 10, 9, 8], [8, 7, 6, 5]],
                [[13, 12, 11, 10], [10, 9, 8, 7]],
            ],
            id="3x2x1-1x2x4",
        ),
        pytest.param(
            (3, 2, 1),
            (2, 4),
            [
                [[9, 8, 7, 6], [6, 5, 4, 3]],
                [[11, 10, 9, 8], [8, 7, 6, 5]],
                [[13, 12, 11, 10], [10, 9, 8, 7]],
            ],
            id="3x2x1-2x4",
        ),
        pytest.param(
            (3, 1, 2),
            (2, 1),
            [[[9, 10], [8, 9]], [[11, 12], [10, 11]], [[13, 14], [12, 13]]],
            id="3x1x2-2x1",
        ),
        pytest.param(
            (3, 2, 1),
            (1, 2),
            [[[9, 8], [10, 9]], [[11, 10], [12, 11]], [[13, 12], [14, 13]]],
            id="3x2x1-1x2",
        ),
        pytest.param(
            (3, 4, 1),
            (1, 1, 2),
            [
                [[9, 8], [10, 9], [11, 10], [12, 11]],
                [[13, 12], [14, 13], [15, 14], [16, 15]],
                [[17, 16], [18, 17], [19, 18], [20, 19]],
            ],
            id="3x4x1-1x1x2",
        ),
    ],
)
def test_differences_stretch_axes_of_extent_one(left, right, expected):
    x, y = operands(left, right)
    assert_holds(x - y, expected, sd.float64)


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        pytest.param(
            (3, 4, 2),
            (4, 1),
            [
                [[10, 11], [24, 26], [42, 45], [64, 68]],
                [[18, 19], [40, 42], [66, 69], [96, 100]],
                [[26, 27], [56, 58], [90, 93], [128, 132]],
            ],
            id="3x4x2-4x1",
        ),
        pytest.param(
            (3, 2, 1),
            (1, 2, 4),
            [
                [[10, 20, 30, 40], [55, 66, 77, 88]],
                [[12, 24, 36, 48], [65, 78, 91, 104]],
                [[14, 28, 42, 56], [75, 90, 105, 120]],
            ],
            id="3x2x1-1x2x4",
        ),
        pytest.param(
            (3, 2, 1),
            (2, 4),
            [
                [[10, 20, 30, 40], [55, 66, 77, 88]],
                [[12, 24, 36, 48], [65, 78, 91, 104]],
                [[14, 28, 42, 56], [75, 90, 105, 120]],
            ],
            id="3x2x1-2x4",
        ),
        pytest.param(
            (3, 1, 2),
            (2, 1),
            [[[10, 11], [20, 22]], [[12, 13], [24, 26]], [[14, 15], [28, 30]]],
            id="3x1x2-2x1",
        ),
        pytest.param(
            (3, 2, 1),
            (1, 2),
            [[[10, 20], [11, 22]], [[12, 24], [13, 26]], [[14, 28], [15, 30]]],
            id="3x2x1-1x2",
        ),
        pytest.param(
            (3, 4, 1),
            (3, 1, 1),
            [[[10], [11], [12], [13]], [[28], [30], [32], [34]], [[54], [57], [60], [63]]],
            id="3x4x1-3x1x1",
        ),
    ],
)
def test_products_stretch_axes_of_extent_one(left, right, expected):
    x, y = operands(left, right)
    assert_holds(x * y, expected, sd.float64)


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        pytest.param(
            (3, 4, 2),
            (4, 1),
            [
                [[10, 11], [6, 6.5], [4.666667, 5], [4, 4.25]],
                [[18, 19], [10, 10.5], [7.333333, 7.666667], [6, 6.25]],
                [[26, 27], [14, 14.5], [10, 10.333333], [8, 8.25]],
            ],
            id="3x4x2-4x1",
        ),
        pytest.param(
            (3, 2, 1),
            (1, 2, 4),
            [
                [[10, 5, 3.333333, 2.5], [2.2, 1.833333, 1.571429, 1.375]],
                [[12, 6, 4, 3], [2.6, 2.166667, 1.857143, 1.625]],
                [[14, 7, 4.666667, 3.5], [3, 2.5, 2.142857, 1.875]],
            ],
            id="3x2x1-1x2x4",
        ),
        pytest.param(
            (3, 2, 1),
            (2, 4),
            [
                [[10, 5, 3.333333, 2.5], [2.2, 1.833333, 1.571429, 1.375]],
                [[12, 6, 4, 3], [2.6, 2.166667, 1.857143, 1.625]],
                [[14, 7, 4.666667, 3.5], [3, 2.5, 2.142857, 1.875]],
            ],
            id="3x2x1-2x4",
        ),
        pytest.param(
            (3, 1, 2),
            (2, 1),
            [[[10, 11], [5, 5.5]], [[12, 13], [6, 6.5]], [[14, 15], [7, 7.5]]],
            id="3x1x2-2x1",
        ),
        pytest.param(
            (3, 2, 1),
            (1, 2),
            [[[10, 5], [11, 5.5]], [[12, 6], [13, 6.5]], [[14, 7], [15, 7.5]]],
            id="3x2x1-1x2",
        ),
        pytest.param(
            (3, 4, 1),
            (1, 4, 1),
            [
                [[10], [5.5], [4], [3.25]],
                [[14], [7.5], [5.333333], [4.25]],
                [[18], [9.5], [6.666667], [5.25]],
            ],
            id="3x4x1-1x4x1",
        ),
        pytest.param(
            (3, 4, 1),
            (1, 1, 4),
            [
                [
                    [10, 5, 3.333333, 2.5],
                    [11, 5.5, 3.666667, 2.75],
                    [12, 6, 4, 3],
                    [13, 6.5, 4.333333, 3.25],
                ],
                [
                    [14, 7, 4.666667, 3.5],
                    [15, 7.5, 5, 3.75],
                    [16, 8, 5.333333, 4],
                    [17, 8.5, 5.666667, 4.25],
                ],
                [
                    [18, 9, 6, 4.5],
                    [19, 9.5, 6.333333, 4.75],
                    [20, 10, 6.666667, 5],
                    [21, 10.5, 7, 5.25],
                ],
            ],
            id="3x4x1-1x1x4",
        ),
    ],
)
def test_quotients_stretch_axes_of_extent_one(left, right, expected):
    x, y = operands(left, right)
    assert_holds(x / y, expected, sd.float64, atol=1e-6)
