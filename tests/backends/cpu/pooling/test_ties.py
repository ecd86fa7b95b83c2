"""Each schedule reduces the axes in its own order, and must still find the row-major first."""

import itertools

import numpy as np
import pytest

import strida as sd
from strida.ops.pooling.attributes import Pooling


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("channels", [1, 3, 32])
@pytest.mark.parametrize(("window", "stride"), [(3, 1), (3, 2), ((2, 13, 18), 1), (5, 5)])
@pytest.mark.slow
def test_the_first_of_many_ties_wins(order, channels, window, stride):
    sizes = np.array([5, 14, 19])[list(order)]
    stored = np.random.default_rng(0).random((*sizes, channels)) < 0.1
    x = stored.astype(np.float32).transpose(*np.argsort(order), 3)
    config = sd.PoolConfig(window, stride=stride, padding="same", layout="DHWC")
    pooling = Pooling("max", config, return_indices=True)
    _, expected = sd.ops.get("max_pool").reference([x], pooling)
    np.testing.assert_array_equal(sd.max_pool(x, config, return_indices=True)[1], expected)
