from operator import getitem

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import strida as sd
from strida.functions.indexing import index
from tests.support.keys import random_key

GRID = np.arange(12).reshape(3, 4)


@pytest.mark.parametrize("select", [getitem, index])
@pytest.mark.parametrize("seed", range(5))
def test_random_keys_select_what_numpy_selects(select, seed):
    rng = np.random.default_rng(seed)
    for _ in range(400):
        source = rng.random(rng.integers(0 if seed == 0 else 1, 5, rng.integers(5)))
        source = np.asarray(source)
        key = random_key(rng, source.shape, arrays=True)
        ours = tuple(sd.asarray(entry) if isinstance(entry, np.ndarray) else entry for entry in key)
        result, expected = select(sd.asarray(source), ours), np.asarray(source[key])
        assert_array_equal(np.asarray(result), expected, strict=True, err_msg=str(key))
        if expected.size:
            assert result.is_view == np.shares_memory(expected, source), key


@pytest.mark.parametrize(
    ("key", "error", "cause"),
    [
        (3, sd.BoundsError, r"index 3 is out of range for axis 0 of shape \(3, 4\)"),
        (np.s_[..., -5], sd.BoundsError, "index -5 is out of range for axis 1"),
        (2**70, sd.BoundsError, "out of range"),
        ((0, 0, 0), sd.BoundsError, r"3 indices for shape \(3, 4\)"),
        ((..., ...), sd.BoundsError, "only one ellipsis"),
        ([0, 3], sd.BoundsError, "index 3 is out of bounds"),
        (1.0, sd.BoundsError, "not 1.0"),
        ("a", sd.BoundsError, "not 'a'"),
        (sd.ones(2), sd.BoundsError, "not an array of float64"),
        (np.ones(4, bool), sd.BoundsError, r"mask of shape \(4,\) does not fit"),
        (([0, 1], [0, 1, 2]), sd.ShapeError, "do not broadcast"),
        (np.s_[::0], sd.ShapeError, "step cannot be zero"),
        (np.s_[0.5:], sd.DTypeError, "slice must be an integer"),
    ],
)
def test_a_bad_key_is_explained(key, error, cause):
    with pytest.raises(error, match=f"^index: .*{cause}"):
        sd.asarray(GRID)[key]


def test_a_single_element_is_a_copy_so_that_swapping_two_works():
    x = sd.asarray([1, 2])
    x[0], x[1] = x[1], x[0]
    assert x.tolist() == [2, 1]


def test_take():
    assert sd.take(GRID, [3, -4], axis=1).tolist() == [[3, 0], [7, 4], [11, 8]]
    assert sd.take(GRID[0], []).shape == (0,)
    assert sd.take_along_axis(GRID, [[3], [0], [1]]).tolist() == [[3], [4], [9]]
    with pytest.raises(sd.ArgumentError, match=r"take: .*needs `axis`"):
        sd.take(GRID, [0])
