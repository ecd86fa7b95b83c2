"""Each operator's gradient rule against finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import strida as sd
from strida.core.pool_config import AdaptiveConfig
from strida.ops.pooling.attributes import Pooling
from strida.ops.pooling.unpool import Unpooling
from strida.tensor.dispatch import emit
from tests.support.derivatives import backward_pass

STEP = 1e-6
OVERLAPPING = sd.PoolConfig((3, 2), stride=(2, 1), padding=(1, (0, 1)), ceil_mode=True)
DILATED = sd.PoolConfig(2, stride=1, dilation=2, layout="NHWC")
BINS = AdaptiveConfig((3, 2))
CASES = [
    ("max_pool", Pooling("max", OVERLAPPING)),
    ("max_pool", Pooling("max", DILATED, ties="split")),
    ("min_pool", Pooling("min", OVERLAPPING, ties="all")),
    ("avg_pool", Pooling("avg", OVERLAPPING)),
    ("avg_pool", Pooling("avg", OVERLAPPING, count_include_pad=True)),
    ("sum_pool", Pooling("sum", DILATED)),
    ("lp_pool", Pooling("lp", OVERLAPPING)),
    ("lp_pool", Pooling("lp", DILATED, p=0.5)),
    ("lp_pool", Pooling("lp", OVERLAPPING, p=1.0)),
    ("lp_pool", Pooling("lp", OVERLAPPING, p=np.inf)),
    ("median_pool", Pooling("median", OVERLAPPING)),
    ("adaptive_max_pool", Pooling("max", BINS)),
    ("adaptive_avg_pool", Pooling("avg", BINS)),
]


def distinct_values(shape):
    """Magnitudes far from zero and from each other, so that a small step crosses no kink."""
    rng = np.random.default_rng(0)
    magnitudes = 1 + rng.permutation(np.prod(shape)).reshape(shape) / 10
    return magnitudes * rng.choice([-1, 1], shape)


def assert_rule_matches_differences(name, inputs, attributes):
    def forward(x):
        return np.asarray(emit(name, [x, *inputs[1:]], attributes))

    x = inputs[0]
    y = forward(x)
    dy = np.random.default_rng(1).normal(size=y.shape)
    expected = np.zeros(x.shape)
    for position in np.ndindex(x.shape):
        step = np.zeros(x.shape)
        step[position] = STEP
        expected[position] = np.nansum((forward(x + step) - forward(x - step)) * dy) / (2 * STEP)

    dx, *others = backward_pass(name, inputs, attributes, [dy])
    assert_allclose(dx, expected, atol=1e-6)
    assert others == [None] * (len(inputs) - 1)


@pytest.mark.parametrize(("name", "pooling"), CASES)
def test_pooling(name, pooling):
    assert_rule_matches_differences(name, [distinct_values((1, 3, 4, 5))], pooling)


@pytest.mark.parametrize("reducer", ["max", "avg", "sum", "lp", "median"])
def test_pooling_with_nodata(reducer):
    x = distinct_values((1, 2, 4, 5))
    x[..., :2, :2] = np.nan
    pooling = Pooling(reducer, OVERLAPPING, nodata=np.nan)
    assert_rule_matches_differences(f"{reducer}_pool", [x], pooling)


def test_unpooling_with_repeated_and_skipped_indices():
    indices = np.array([[[4, 0, 4, -1], [1, 2, 3, 1]]])
    inputs = [distinct_values(indices.shape), indices]
    assert_rule_matches_differences("max_unpool", inputs, Unpooling(5))


def test_every_rule_is_covered():
    with_rules = {name for name in sd.ops.names() if "pool" in name and sd.ops.get(name).gradient}
    forward = {name for name, _ in CASES} | {"max_unpool"}
    # The rules of the gradients themselves are tested as second derivatives, in tests/transforms.
    assert with_rules == forward | {f"{name}_grad" for name in forward}
