import collections
import itertools

import numpy as np
import pytest
import scipy.ndimage
from numpy.testing import assert_array_equal

import strida as sd
from strida.kernel.lib.window import sorting

RNG = np.random.default_rng(0)
NAN = float("nan")


@pytest.mark.parametrize("side", [3, 5, 7, 9])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.slow
def test_the_median_is_scipys_away_from_the_border(side, dtype):
    x, inside = (
        RNG.integers(0, 256, (23, 150, 3)).astype(dtype),
        (slice(side // 2, -(side // 2)),) * 2,
    )
    expected = scipy.ndimage.median_filter(x, (side, side, 1))[inside]
    assert_array_equal(sd.median_pool(x, side, stride=1, layout="HWC"), expected, strict=True)


@pytest.mark.parametrize("side", [2, 3, 5])
def test_the_mode_is_the_smallest_of_the_most_frequent(side):
    x = RNG.integers(0, 4, (side, side, 70 * side), np.uint32) + np.uint32(2**32 - 4)
    counts = [collections.Counter(block.ravel().tolist()) for block in np.split(x, 70, axis=2)]
    expected = [min(each, key=lambda value, each=each: (-each[value], value)) for each in counts]
    assert sd.mode_pool(x, side, layout="DHW").tolist() == [[expected]]


@pytest.mark.parametrize(
    ("row", "options", "median", "mode"),
    [
        ([4, 1, 3, 2], {}, [2], [1]),
        ([9, 7, 7, 5], {"padding": 2}, [7, 5], [7, 5]),
        ([0, 0, 8, 5, 0, 0, 0, 0], {"nodata": 0}, [5, 0], [5, 0]),
        ([1, NAN, 1, 1], {}, [NAN], [NAN]),
        ([3, NAN, NAN, NAN], {"nodata": NAN}, [3], [3]),
        ([1, 2, 2, 1, np.inf], {"ceil_mode": True}, [1, np.inf], [1, np.inf]),
    ],
)
def test_the_rules(row, options, median, mode, device):
    x = sd.asarray(np.float32(row), device=device)
    for pool, expected in ((sd.median_pool, median), (sd.mode_pool, mode)):
        for call in (pool, sd.jit(pool, static_argnames=["window", *options])):
            assert_array_equal(call(x, 4, layout="L", **options), expected)


def test_the_first_element_with_the_median_gets_the_gradient(device):
    x, dy = (sd.asarray(np.float32(row), device=device) for row in ([5, 2, 2, 9, 7], [1, 10, 100]))
    options, expected = {"stride": 1, "layout": "L"}, [0, 11, 0, 0, 100]
    gradient = sd.grad(lambda x: sd.sum(sd.median_pool(x, 3, **options) * dy))
    for dx in (sd.median_pool_grad(x, dy, 3, **options), gradient(x), sd.jit(gradient)(x)):
        assert dx.tolist() == expected


def test_a_second_derivative_of_the_median():
    first = sd.grad(lambda x: sd.sum(sd.median_pool(x, 3, layout="L") ** 3))
    assert sd.grad(lambda x: sd.sum(first(x)))(np.float32([5, 2, 9])).tolist() == [30, 0, 0]


def test_the_mode_takes_bool_and_has_no_gradient():
    assert sd.mode_pool([True, False, True, False], 3, stride=1, layout="L").tolist() == [
        True,
        False,
    ]
    with pytest.raises(sd.TracingError, match="mode_pool has no gradient"):
        sd.grad(lambda x: sd.sum(sd.mode_pool(x, 2, layout="L")))(np.ones(4))


def test_a_window_past_the_limit_is_refused():
    with pytest.raises(sd.ShapeError, match="limit"):
        sd.median_pool(np.broadcast_to(np.uint8(0), (5000, 5000)), 5000, layout="HW")


def test_a_window_too_large_for_lanes():
    x = RNG.normal(size=(301, 301))
    assert sd.median_pool(x, 301, layout="HW").item() == np.median(x)


def test_merging_sorts_all_lines_of_zeros_and_ones(monkeypatch):
    """A network that does so sorts any values."""
    monkeypatch.setattr(sorting, "in_order", lambda a, b: sorted([a, b]))
    for m, n in itertools.product(range(9), range(9)):
        for ones, others in itertools.product(range(m + 1), range(n + 1)):
            a, b = [0] * (m - ones) + [1] * ones, [0] * (n - others) + [1] * others
            assert sorting.merged(a, b) == sorted(a + b)
