"""Singular value decompositions of a tall and a wide matrix."""

import numpy as np
import pytest

import strida as sd
from tests.functions.worked_examples.helpers import assert_holds, counting


def assert_rows_up_to_sign(x, expected):
    """A singular vector is as good as its negative."""
    signs = sd.sign(sd.vecdot(x, sd.asarray(expected)))
    assert_holds(x * signs[:, None], expected, sd.float64, atol=1e-6)


def test_the_factors_of_a_tall_matrix():
    x = counting((4, 2), dtype=sd.float64)
    u, s, vh = sd.linalg.svd(x, full_matrices=False)
    assert_holds(s, [14.269095, 0.626828], sd.float64, atol=1e-6)
    assert_rows_up_to_sign(
        u.T, [[0.152483, 0.349918, 0.547354, 0.744789], [-0.822647, -0.421375, -0.020103, 0.381169]]
    )
    assert_rows_up_to_sign(vh, [[0.641423, 0.767187], [0.767187, -0.641423]])
    assert_holds((u * s) @ vh, x.tolist(), sd.float64, atol=1e-12)


def test_the_factors_of_a_wide_matrix_include_its_null_space():
    x = counting((2, 3), dtype=sd.float64)
    u, s, vh = sd.linalg.svd(x)
    assert_holds(s, [9.508032, 0.772870], sd.float64, atol=1e-6)
    assert_rows_up_to_sign(u.T, [[-0.386318, -0.922366], [-0.922366, 0.386318]])
    assert_rows_up_to_sign(
        vh,
        [
            [-0.428667, -0.566307, -0.703947],
            [0.805964, 0.112382, -0.581199],
            [0.408248, -0.816497, 0.408248],
        ],
    )
    assert_holds((u * s) @ vh[:2], x.tolist(), sd.float64, atol=1e-12)
    assert_holds(x @ vh[2], [0, 0], sd.float64, atol=1e-12)


@pytest.mark.parametrize(
    ("shape", "full_matrices"), [((4, 2), False), ((2, 3), True)], ids=["tall", "wide"]
)
def test_singular_vectors_are_orthonormal(shape, full_matrices):
    u, _, vh = sd.linalg.svd(counting(shape, dtype=sd.float64), full_matrices=full_matrices)
    assert_holds(u.T @ u, np.eye(2), sd.float64, atol=1e-12)
    assert_holds(vh.T @ vh, np.eye(shape[1]), sd.float64, atol=1e-12)
    assert_holds(vh @ vh.T, np.eye(shape[1]), sd.float64, atol=1e-12)
