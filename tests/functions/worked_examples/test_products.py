"""Products of vectors, matrices, stacks of matrices and tensors."""

import numpy as np
import pytest

import strida as sd
from tests.functions.worked_examples.helpers import assert_holds, counting, floats, in_memory


def from_memory(values, shape, order):
    return sd.asarray(np.array(values, np.float32).reshape(shape, order=order))


def test_two_rows_have_a_dot_product():
    x, y = floats([[1, 2, 3]]), floats([[2, 4, 6]])
    assert_holds(sd.vecdot(x, y), [28])
    assert_holds(x @ y.T, [[28]])


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        pytest.param("C", [[28], [64], [100], [136], [172]], id="C"),
        pytest.param("F", [[92], [104], [116], [128], [140]], id="F"),
    ],
)
def test_a_matrix_times_a_column(order, expected):
    matrix = from_memory(range(1, 16), (5, 3), order)
    assert_holds(matrix @ floats([[2], [4], [6]]), expected)


def test_a_row_times_a_matrix_in_f_order():
    matrix = from_memory(range(1, 16), (5, 3), "F")
    assert_holds(floats([[2, 4, 6, 8, 10]]) @ matrix, [[110, 260, 410]])


@pytest.mark.parametrize(
    ("left", "right", "memory"),
    [
        pytest.param("C", "C", [7, 21, 35, 10, 28, 46, 13, 35, 57], id="C-C"),
        pytest.param("F", "C", [7, 14, 21, 12, 21, 30, 17, 28, 39], id="F-C"),
        pytest.param("F", "F", [39, 54, 69, 9, 18, 27, 9, 12, 15], id="F-F"),
    ],
)
def test_the_same_memory_multiplies_according_to_its_order(left, right, memory):
    x = from_memory([1, 2, 3, 4, 5, 6], (3, 2), left)
    y = from_memory([7, 8, 9, 0, 1, 2], (2, 3), right)
    target = sd.zeros((3, 3), dtype=sd.float32, order="F")
    target.assign(x @ y)
    assert in_memory(target) == memory


@pytest.mark.parametrize("order", ["C", "F"])
def test_matrices_multiply_after_their_axes_are_swapped(order):
    x, y = counting((6, 3), order=order), counting((3, 6), order=order)
    x.permute_((1, 0))
    y.permute_((1, 0))
    assert_holds(x @ y, [[231, 537, 843], [252, 594, 936], [273, 651, 1029]])


@pytest.mark.parametrize("order", ["C", "F"])
def test_permuted_tensors_multiply_once_folded_into_matrices(order):
    x, y = counting((2, 2, 2, 3, 2, 2)), counting((2, 3, 2, 2), order=order)
    x.permute_((0, 3, 4, 5, 1, 2)).reshape_((8, 12))
    y.permute_((3, 2, 1, 0)).reshape_((12, 2))
    columns = [
        [1624, 1858, 2092, 2326, 5368, 5602, 5836, 6070],
        [4504, 5170, 5836, 6502, 15160, 15826, 16492, 17158],
    ]
    assert_holds((x @ y).T, columns)


@pytest.mark.parametrize(
    ("left", "right", "dtype", "expected"),
    [
        pytest.param(
            (2, 3, 4),
            (2, 4, 3),
            sd.float32,
            [
                [[70, 80, 90], [158, 184, 210], [246, 288, 330]],
                [[1030, 1088, 1146], [1310, 1384, 1458], [1590, 1680, 1770]],
            ],
            id="matrices",
        ),
        pytest.param(
            (3, 4, 1),
            (3, 1, 5),
            sd.float32,
            [
                [[1, 2, 3, 4, 5], [2, 4, 6, 8, 10], [3, 6, 9, 12, 15], [4, 8, 12, 16, 20]],
                [
                    [30, 35, 40, 45, 50],
                    [36, 42, 48, 54, 60],
                    [42, 49, 56, 63, 70],
                    [48, 56, 64, 72, 80],
                ],
                [
                    [99, 108, 117, 126, 135],
                    [110, 120, 130, 140, 150],
                    [121, 132, 143, 154, 165],
                    [132, 144, 156, 168, 180],
                ],
            ],
            id="columns-by-rows",
        ),
        pytest.param(
            (2, 5, 4),
            (2, 4, 1),
            sd.float64,
            [[[30], [70], [110], [150], [190]], [[590], [694], [798], [902], [1006]]],
            id="matrices-by-columns",
        ),
    ],
)
def test_stacks_multiply_pair_by_pair(left, right, dtype, expected):
    assert_holds(counting(left, dtype=dtype) @ counting(right, dtype=dtype), expected, dtype)


@pytest.mark.parametrize(
    ("count", "rows", "first_rows"),
    [
        pytest.param(2, 72, [[10_725, 11_050], [3_401_975, 3_447_300]], id="2x72"),
        pytest.param(
            4,
            75,
            [
                [10_725, 11_050],
                [3_542_600, 3_589_800],
                [11_761_975, 11_856_050],
                [24_668_850, 24_809_800],
            ],
            id="4x75",
        ),
    ],
)
def test_stacks_of_tall_matrices_multiply_within_float32_rounding(count, rows, first_rows):
    # Each row of the left is 25 above the last, which adds 25 times the right's column sums.
    steps = [[15_625, 16_250], [46_875, 47_500], [78_125, 78_750], [109_375, 110_000]][:count]
    expected = np.array(first_rows)[:, None] + np.arange(rows)[:, None] * np.array(steps)[:, None]
    product = counting((count, rows, 25)) @ counting((count, 25, 2))
    # Whole numbers add up exactly until 2**24.
    assert_holds(product, expected, atol=0 if expected.max() < 2**24 else 10)


def test_one_matrix_multiplies_each_of_a_stack():
    matrix, stack = counting((9, 3), dtype=sd.float64), counting((2, 3, 4), dtype=sd.float64)
    expected = [
        [
            [38, 44, 50, 56],
            [83, 98, 113, 128],
            [128, 152, 176, 200],
            [173, 206, 239, 272],
            [218, 260, 302, 344],
            [263, 314, 365, 416],
            [308, 368, 428, 488],
            [353, 422, 491, 560],
            [398, 476, 554, 632],
        ],
        [
            [110, 116, 122, 128],
            [263, 278, 293, 308],
            [416, 440, 464, 488],
            [569, 602, 635, 668],
            [722, 764, 806, 848],
            [875, 926, 977, 1028],
            [1028, 1088, 1148, 1208],
            [1181, 1250, 1319, 1388],
            [1334, 1412, 1490, 1568],
        ],
    ]
    assert_holds(matrix @ stack, expected, sd.float64)


def test_filters_and_images_are_contracted_over_their_channels():
    filters, images = (
        counting((2, 2, 3, 3), dtype=sd.float64),
        counting((2, 2, 2, 2), dtype=sd.float64),
    )
    # A line for each output channel and filter tap, holding both samples' 2x2 pixels.
    lines = [
        [96, 116, 136, 156, 256, 276, 296, 316],
        [102, 124, 146, 168, 278, 300, 322, 344],
        [108, 132, 156, 180, 300, 324, 348, 372],
        [114, 140, 166, 192, 322, 348, 374, 400],
        [120, 148, 176, 204, 344, 372, 400, 428],
        [126, 156, 186, 216, 366, 396, 426, 456],
        [132, 164, 196, 228, 388, 420, 452, 484],
        [138, 172, 206, 240, 410, 444, 478, 512],
        [144, 180, 216, 252, 432, 468, 504, 540],
        [150, 188, 226, 264, 454, 492, 530, 568],
        [156, 196, 236, 276, 476, 516, 556, 596],
        [162, 204, 246, 288, 498, 540, 582, 624],
        [168, 212, 256, 300, 520, 564, 608, 652],
        [174, 220, 266, 312, 542, 588, 634, 680],
        [180, 228, 276, 324, 564, 612, 660, 708],
        [186, 236, 286, 336, 586, 636, 686, 736],
        [192, 244, 296, 348, 608, 660, 712, 764],
        [198, 252, 306, 360, 630, 684, 738, 792],
    ]
    result = sd.tensordot(filters, images, axes=((0,), (1,)))
    assert_holds(result, np.reshape(lines, (2, 3, 3, 2, 2, 2)), sd.float64)
